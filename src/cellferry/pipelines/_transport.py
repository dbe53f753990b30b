"""Batch correction by optimal transport."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import ArrayLike

from .._anndata.cells import Cells, Data, Design, Keys, lookup
from .._anndata.results import Slots, require_writable, write
from .._anndata.source import in_memory
from .._anndata.space import Representation, Space
from ..ot._solve import Rho
from ..ot._types import Array, Metric
from ..steps import BarycentricProjection, Batches, HubTransport
from ..steps._gromov import GROMOV_PRESETS
from ..steps._matching import MatchingLike, as_matching
from ..steps._transport import PRESETS
from ._base import Correction, LastStep
from ._matchings import named_matching, refuse_options

_SOLVER_OPTIONS = ("epsilon", "rho", "mass", "metric", "cost", "alpha")
_MOST_ATLAS_CELLS = 100_000


@dataclass(kw_only=True)
class TransportCorrection(Correction):
    """Corrects batches by optimal transport. The options are those of `cellferry.tl.transport_correct`.

    >>> model = TransportCorrection(reference="control").fit(adata, "condition")
    >>> model.transform(new_cells)
    """

    default_key: ClassVar[str] = "transport"

    refine: bool = True
    matching: str | MatchingLike | HubTransport = "hubs"
    metric: Metric | None = None
    cost: Mapping[Any, ArrayLike] | None = field(default=None, repr=False)
    epsilon: float | None = None
    rho: Rho = None
    mass: float | None = None
    alpha: float | None = None
    _atlas: tuple[Space, Array] | None = field(default=None, init=False, repr=False, compare=False)

    def last_step(self) -> LastStep:
        """The two-stage correction, or a matching followed by barycentric projection."""
        options = {name: getattr(self, name) for name in _SOLVER_OPTIONS}
        if self.cost is not None and (not isinstance(self.cost, Mapping) or self.reference is None):
            raise TypeError("cost must be a dict from each batch to its cells × the reference's, with reference= set.")
        refuse_options(self.matching, [] if self.refine or self.matching == "hubs" else ["refine"])
        if self.matching != "hubs" and not isinstance(self.matching, HubTransport):
            return BarycentricProjection(
                named_matching(self.matching, self.device, self.rng, also=("hubs",), **options)
            )
        refuse_options(self.matching, [name for name, value in options.items() if value is not None])
        if isinstance(self.matching, HubTransport):
            return self.matching
        return HubTransport(refine=self.refine, rng=self.rng, device=self.device)

    def fit(self, data: Data, batch_key: Keys = None) -> Self:
        """Correct the batches of `data`, write the result into it, and keep what `transform` needs."""
        super().fit(data, batch_key)
        self._atlas = _read_atlas(Cells.of(data), self._slots)
        return self

    @classmethod
    def load(cls, data: Data, key: str = default_key) -> Self:
        """The fitted model that a corrected AnnData holds, ready to `transform` new cells."""
        cells, slots = Cells.of(data), Slots.of(key)
        record = slots.record(cells.parts[0])
        if "space" not in record or record["tool"] == "EmbedMNN":
            raise ValueError(
                f"New cells can be mapped onto corrected ones, but {slots.name!r} is from {record['tool']}."
            )
        params = record["params"]
        model = cls(key_added=slots.name, refine=bool(params.get("refine", True)))
        model._atlas = _read_atlas(cells, slots)
        return model

    def transform(self, data: Data, batch_key: Keys = None, *, layer: str | None = None) -> None:
        """Map new batches onto the fitted cells, which do not move, and write the result into `data`.

        The new cells are projected on the fitted PCs, then corrected by the two-stage method with the fitted
        cells as its reference. Types that those lack stay apart, with a low matched score.
        """
        if self._atlas is None:
            raise ValueError("The model is not fitted: call fit, or TransportCorrection.load on a corrected AnnData.")
        (space, fixed), cells, slots = self._atlas, Cells.of(data), self._slots
        design = Design.of(cells, batch_key)
        require_writable(cells, slots, "transport_map")
        start, n = space.place(cells, layer), len(cells)
        home = "fitted cells" + "_" * max(map(len, design.names))  # longer than any batch's name
        codes = np.append(design.codes, np.full(len(fixed), len(design.names)))
        batches = Design(codes, [*design.names, home], reference=home).batches(np.concatenate([start, fixed]))
        points, matched = HubTransport(refine=self.refine, rng=self.rng, device=self.device).align(batches)
        new = batches.places[:n]
        write(
            cells,
            slots,
            "transport_map",
            {"params": {"refine": self.refine}, "space": space.to_uns(), "n_obs": n},
            obsm={slots.points: points[new], slots.start: start},
            obs={slots.matched: matched[new].astype(np.float32)},
        )

    def _represent(self, cells: Cells, design: Design) -> tuple[Space, Batches]:
        step = self.last_step()
        if (
            not isinstance(step, BarycentricProjection)
            or as_matching(step.matching).needs_shared_space
            or len(cells.parts) == 1
        ):
            return super()._represent(cells, design)
        spaces, clouds = {}, {}
        for part, own in zip(cells.parts, cells.slices, strict=True):
            present, codes = np.unique(design.codes[own], return_inverse=True)
            space, points = self._representation.fit(Cells.of(part), codes)
            for name in (design.names[code] for code in present):
                spaces[name], clouds[name] = space, points[design.rows[name] - own.start]
        batches = replace(Batches.of(clouds, design.rows, design.labels, design.reference), shared_space=False)
        if as_matching(step.matching).needs_shared_features:
            # Each object's use_rep is its own space, so the shared one comes from the genes.
            shared = self._representation if self.use_rep in (None, "X") else Representation(layer=self.layer)
            batches = replace(batches, features=shared.fit(cells, design.codes)[1][batches.rows])
        return spaces[batches.names[batches.home()]], batches

    def _params(self, batch_key: Keys) -> dict[str, Any]:
        preset = (PRESETS | GROMOV_PRESETS).get(self.matching, {}) if isinstance(self.matching, str) else {}
        return preset | super()._params(batch_key)


def _read_atlas(cells: Cells, slots: Slots) -> tuple[Space, Array]:
    """The space, and enough of the corrected cells to stand for all."""
    points = np.concatenate([in_memory(lookup(part.obsm, slots.points, "obsm")) for part in cells.parts])
    if len(points) > _MOST_ATLAS_CELLS:
        order = np.argsort(points[:, 0])
        points = points[order[np.linspace(0, len(order) - 1, _MOST_ATLAS_CELLS).astype(int)]]
    return Space.from_uns(slots.record(cells.parts[0])["space"]), points
