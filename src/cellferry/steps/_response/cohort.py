"""The training cells of one treatment, patient by patient."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Self

import numpy as np

from ..._workers import solve_each
from ...ot._types import Array
from .._batches import canonical_order
from .base import Sample, evenly
from .composition import evened

FEWEST_CELLS = 10
_FLOOR = 100


@dataclass(frozen=True)
class Cohort:
    """Cells and patients are in an order that depends only on coordinates, so row order and names cannot matter."""

    samples: list[Sample]
    rows: tuple[Array, Array]
    """The input's rows of the control cells and of the treated cells, through all samples."""

    @classmethod
    def of(cls, points: Array, pairs: Sequence[tuple[Array, Array]], rho: float | None, max_cells: int | None) -> Self:
        """From each patient's control rows and treated rows."""
        quota = len(points) if max_cells is None else max(max_cells // len(pairs), min(max_cells, _FLOOR))
        kept = [[_chosen(points, rows, quota) for rows in pair] for pair in pairs]
        kept = [kept[k] for k in canonical_order(points[[control[0] for control, _ in kept]])]
        samples = [Sample.of(points[control], points[treated]) for control, treated in kept]
        if rho is not None:
            samples = solve_each(partial(evened, rho=rho), samples, "Matching types")
        control, treated = map(np.concatenate, zip(*kept, strict=True))
        return cls(samples, (control, treated))


def _chosen(points: Array, rows: Array, quota: int) -> Array:
    """A sample of the rows, less the few that lie so far out that they would steer a covariance."""
    rows = rows[canonical_order(points[rows])][evenly(len(rows), quota)]
    radii = np.linalg.norm(points[rows].astype(float) - np.median(points[rows], axis=0), axis=1)
    return rows[radii <= (3 * np.sort(radii)[-3 - len(rows) // 200] or np.inf)]
