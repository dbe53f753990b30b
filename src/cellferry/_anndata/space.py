"""The space in which cells are compared: how it is found, stored, and entered by new cells."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pandas as pd

from .._log import info, warn
from .._settings import settings
from ..ot._checks import as_dense, require_count, require_finite
from ..ot._types import Array
from ..steps._representation import PrincipalAxes, dense, variable_genes
from .cells import Cells, lookup
from .expression import Expression, positions, shared_genes
from .source import in_memory

_FEW_FEATURES = 50
VARIABLE_GENES = 2000
N_PCS = 30


@dataclass(frozen=True)
class Representation:
    """Where a pipeline reads its coordinates; the fields are the options of the `tl` functions."""

    use_rep: str | None = None
    layer: str | None = None
    mask_var: str | Array | None = None
    n_pcs: int | None = None

    def fit(self, cells: Cells, codes: Array) -> tuple[Space, Array]:
        """The space, and the cells' coordinates in it."""
        if self.n_pcs is not None:
            require_count(self.n_pcs, "n_pcs")
            if self.use_rep == "X":
                raise ValueError("use_rep='X' takes the features as they are, so n_pcs cannot apply.")
        if self.use_rep not in (None, "X"):
            if self.mask_var is not None:
                raise ValueError(f"mask_var selects genes, so it cannot apply to use_rep={self.use_rep!r}.")
            points = _embedding(cells, self.use_rep, self.n_pcs)
            return Space(self.use_rep, points.shape[1]), points
        whole = Expression.of(cells, shared_genes(cells.parts), self.layer, as_given=self.use_rep == "X")
        used = np.zeros(len(whole.genes), bool)
        used[self._columns(whole, codes)] = True
        chosen = whole.select(np.flatnonzero(used))
        width = len(chosen.genes)
        if self.use_rep == "X" or (width <= _FEW_FEATURES and self.n_pcs is None):
            info(f"using the {width} features without PCA")
            axes, points = None, _features(chosen)
        else:
            axes = PrincipalAxes.fit(chosen.read, (len(cells), width), self.n_pcs or N_PCS)
            points = axes.project(chosen.read)
            info(f"using {points.shape[1]} PCs of {width} genes")
        return Space(self.use_rep, points.shape[1], whole.genes, used, whole.target_sum, axes), points

    def _columns(self, expression: Expression, codes: Array) -> Array:
        parts, genes, mask = expression.cells.parts, expression.genes, self.mask_var
        if mask is None and self.use_rep is None and all("highly_variable" in part.var for part in parts):
            mask = "highly_variable"
        if mask is None:
            few = len(genes) <= VARIABLE_GENES or self.use_rep == "X"
            return np.arange(len(genes)) if few else variable_genes(expression.read, codes, len(genes), VARIABLE_GENES)
        marked = np.zeros(len(genes), bool)
        for part in parts:
            flags = np.asarray(lookup(part.var, mask, "var") if isinstance(mask, str) else mask)
            if flags.dtype != bool or flags.shape != (part.n_vars,):
                raise ValueError(f"mask_var must be True or False for each of the {part.n_vars} genes.")
            marked |= flags[positions(part, genes)]
        if not marked.any():
            raise ValueError("mask_var selects none of the shared genes.")
        return np.flatnonzero(marked)


@dataclass(frozen=True)
class Space:
    """A fitted representation."""

    use_rep: str | None
    n_dims: int
    genes: pd.Index | None = None
    """The genes over which counts are totalled; None where the coordinates come from obsm."""
    used: Array | None = None
    """Which of them the coordinates come from."""
    target_sum: float = 0.0
    axes: PrincipalAxes | None = None

    def place(self, cells: Cells, layer: str | None = None) -> Array:
        """The coordinates of new cells. A gene that they lack counts as average."""
        if self.genes is None or self.used is None:
            return _embedding(cells, self.use_rep, self.n_dims)
        genes = shared_genes(cells.parts)
        present = np.ones(len(genes), bool) if genes.equals(self.genes) else self.genes.isin(genes)
        found, needed = np.count_nonzero(present & self.used), np.count_nonzero(self.used)
        if found < (needed if self.axes is None else needed / 2):
            raise ValueError(f"The new cells have only {found} of the {needed} genes that the model uses.")
        if found < needed:
            warn(
                f"The new cells lack {needed - found} of the {needed} genes that the model uses; they count as average."
            )
        expression = Expression.of(cells, self.genes[present], layer, self.target_sum, as_given=self.use_rep == "X")
        expression.require_scale(self.target_sum)
        chosen, kept = expression.select(np.flatnonzero(self.used[present])), present[self.used]
        if self.axes is None:
            return _features(chosen)
        return PrincipalAxes(self.axes.mean[kept], self.axes.components[kept]).project(chosen.read)

    def to_uns(self) -> dict[str, Any]:
        """As types that h5ad and zarr hold."""
        fields: dict[str, Any] = {"use_rep": self.use_rep, "n_dims": self.n_dims, "target_sum": self.target_sum}
        if self.genes is not None:
            fields |= {"genes": self.genes.to_numpy(object), "used": self.used}
        if self.axes is not None:
            fields |= {"mean": self.axes.mean, "components": self.axes.components}
        return {name: value for name, value in fields.items() if value is not None}

    @classmethod
    def from_uns(cls, fields: dict[str, Any]) -> Self:
        """The inverse of `to_uns`."""
        genes = pd.Index(fields["genes"]) if "genes" in fields else None
        axes = PrincipalAxes(fields["mean"], fields["components"]) if "mean" in fields else None
        return cls(fields.get("use_rep"), int(fields["n_dims"]), genes, fields.get("used"), fields["target_sum"], axes)


def _embedding(cells: Cells, key: str | None, n_dims: int | None) -> Array:
    parts = [dense_checked(lookup(part.obsm, key, "obsm"), f"obsm[{key!r}]") for part in cells.parts]
    if len({tuple(getattr(part.obsm[key], "columns", ())) for part in cells.parts} - {()}) > 1:
        raise ValueError(f"obsm[{key!r}] must have the same columns, in the same order, in every object.")
    widths = {part.shape[1] for part in parts}
    if len(widths) > 1 if n_dims is None else min(widths) < n_dims:
        raise ValueError(f"obsm[{key!r}] must have {n_dims or 'equally many'} columns, but has {sorted(widths)}.")
    return np.concatenate([part[:, :n_dims] for part in parts])


def dense_checked(values: Any, name: str) -> Array:
    """A finite 2-D array of floats."""
    values = in_memory(values)
    values = values if isinstance(values, np.ndarray) else as_dense(values, name)
    require_finite(values, name)
    return values.reshape(len(values), -1)


def _features(expression: Expression) -> Array:
    shape = len(expression.cells), len(expression.genes)
    settings.require_memory(
        4.0 * shape[0] * shape[1], f"A dense {shape[0]} × {shape[1]} X", "Leave use_rep out to use PCs"
    )
    return np.concatenate([dense(block) for _, block in expression.read()])
