"""The genes that dissociated cells share with a tissue, on one scale."""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from anndata import AnnData
from pandas.api.types import is_numeric_dtype
from scipy import sparse

from .._log import info
from .._settings import settings
from ..ot._types import Array
from ..steps._representation import dense, variable_genes
from .cells import Cells
from .expression import LARGEST_LOG, PANEL_GENES, Expression
from .source import log_normalized

_MOST_GENES = 1000
FEWEST_FOR_TOTALS = 10  # the total of fewer genes is signal, not depth
_ROUNDING, _ALIKE = 1e-3, 1.05  # on the log scale, and a ratio of spreads
_TYPICAL = 5  # the mean that intensities are scaled to, as if they were counts


def whole_expression(adata: AnnData, layer: str | None) -> Expression:
    """All genes; counts are normalised over all of them."""
    return Expression.of(Cells.of(adata), adata.var_names, layer)


def stacked(expression: Expression) -> Any:
    """The values in memory, as sparse as they came."""
    parts = []
    for rows, block in expression.read():
        if not rows.start and not sparse.issparse(block):
            settings.require_memory(
                4.0 * len(expression.cells) * block.shape[1], "A copy of these genes", "Store X as a sparse matrix"
            )
        parts.append(block.astype(np.float32, copy=False))
    return sparse.vstack(parts, format="csr") if sparse.issparse(parts[0]) else np.concatenate(parts)


@dataclass(frozen=True)
class Panel:
    """The shared genes, on the log scale."""

    columns: Array
    """Where they are among the cells' genes."""
    cells: Any
    spots: Any
    by_own_totals: bool = False
    """Whether both sides must be normalised over these genes, because the tissue has no other measure of depth."""

    @classmethod
    def of(cls, cells: Expression, tissue: Expression, own: Array, other: Array) -> Self:
        """Read the paired genes or, of very many, those that vary most among the cells."""
        if len(own) > _MOST_GENES:
            kept = variable_genes(cells.select(own).read, np.zeros(len(cells.cells), int), len(own), _MOST_GENES)
            own, other = own[kept], other[kept]
        is_panel = len(tissue.genes) <= PANEL_GENES
        totalled = tissue.sources[0].factors is not None
        if len(tissue.genes) < FEWEST_FOR_TOTALS and totalled:
            tissue = replace(tissue, sources=(replace(tissue.sources[0], factors=np.ones(len(tissue.cells))),))
        sides = [stacked(side.select(columns)) for side, columns in ((cells, own), (tissue, other))]
        restored = [_unscaled(*side) for side in zip(sides, (cells, tissue), (own, other), strict=True)]
        if all(side.min() >= 0 for side in restored):
            sides = restored
        if linear := [side for side in (0, 1) if sides[side].min() >= 0 and sides[side].max() > LARGEST_LOG]:
            info("taking log1p of values that look like intensities")
        for side in linear:
            sides[side] = log_normalized(sides[side], np.full(sides[side].shape[0], _TYPICAL / sides[side].mean()))
        logged = all(side.min() >= 0 for side in sides)
        unequal = logged and is_panel and (totalled or 1 in linear or _has_equal_totals(tissue))
        return cls(own, sides[0], sides[1], unequal)

    def values(self, genes: Array | slice = slice(None)) -> tuple[Any, Any]:
        """The cells' and the spots' values of some of the genes, as they are to be compared."""
        sides = self.cells[:, genes], self.spots[:, genes]
        if not self.by_own_totals or sides[0].shape[1] < FEWEST_FOR_TOTALS:
            return sides
        counts = [unlogged(side) for side in sides]
        totals = [side @ np.ones(side.shape[1]) for side in counts]
        target = np.median(totals[1][totals[1] > 0]) if totals[1].any() else 1.0
        own, other = (
            log_normalized(side, target / np.where(t > 0, t, 1)) for side, t in zip(counts, totals, strict=True)
        )
        return own, other


def unlogged(values: Any) -> Any:
    """The inverse of log1p, dense or sparse."""
    return values.expm1() if sparse.issparse(values) else np.expm1(values)


def _unscaled(values: Any, expression: Expression, columns: Array) -> Any:
    """As they were before centring or scaling, if that can be told. The genes' levels say which types are there."""
    if values.min() >= 0:
        return values
    scaled, var = dense(values), expression.cells.parts[0].var
    lowest, spreads = scaled.min(0), scaled.std(0, dtype=float)
    if all(key in var.columns and is_numeric_dtype(var[key].dtype) for key in ("mean", "std")):  # from sc.pp.scale
        mean, std = (np.asarray(var[key], np.float32)[columns] for key in ("mean", "std"))
        if (lowest * std + mean >= -_ROUNDING).all():
            restored = scaled * std + mean
            return restored * (restored > _ROUNDING)
    # After centring alone, the zeros are each gene's lowest value. Spreads that are alike were scaled too.
    middle, wide = np.quantile(spreads[spreads > 0], [0.5, 0.9]) if spreads.any() else (0, 0)
    is_centred = (np.abs(scaled.mean(0, dtype=float)) < _ROUNDING).all() and wide > _ALIKE * middle
    has_zeros = np.median(np.count_nonzero(scaled == lowest, axis=0)) > max(len(scaled) / 100, 1)
    return scaled - lowest if is_centred and has_zeros else values


def _has_equal_totals(expression: Expression) -> bool:
    """Whether these are logarithms of counts that were normalised over just these genes."""
    totals = np.expm1(np.minimum(dense(expression.sources[0].sample()), LARGEST_LOG)).sum(1)
    return bool((totals > 0).any() and np.ptp(totals[totals > 0]) < 0.01 * totals.max())
