"""Reads expression a block of cells at a time, from memory, a backed file or dask, on the log scale."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import reduce
from importlib.util import find_spec
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy import sparse

from .._log import info
from .._settings import settings
from ..ot._types import Array
from ..steps._representation import dense
from .cells import Cells, listed
from .source import Source, matrix_of, stays_lazy

# Counts per 10,000 suit a transcriptome; for a panel of fewer genes they would blow up the gap from 0 to 1.
PANEL_GENES, _TRANSCRIPTOME_TOTAL = 500, 1e4
_TAIL = 25  # the largest value over the mean positive one; logged data stay under about 10
LARGEST_LOG = 20
_LARGEST_LEAST_COUNT = 100  # whole numbers that never come near zero are scores or intensities
_CHECKED_CELLS, _SCALE_TOLERANCE = 100, 1.5


def shared_genes(parts: tuple[AnnData, ...]) -> pd.Index:
    """The genes that every object has."""
    if all(part.var_names.equals(parts[0].var_names) for part in parts):
        return parts[0].var_names
    return reduce(pd.Index.intersection, map(unique_genes, parts)).sort_values()


def unique_genes(part: AnnData) -> pd.Index:
    """The names by which genes are matched."""
    if part.var_names.has_duplicates:
        raise ValueError(
            f"Genes cannot be matched by name, since {listed(part.var_names[part.var_names.duplicated()].unique())} "
            "are listed twice. Call var_names_make_unique() first."
        )
    return part.var_names


def positions(part: AnnData, genes: pd.Index) -> Array:
    """Where these genes are in one object."""
    return np.arange(len(genes)) if part.var_names.equals(genes) else unique_genes(part).get_indexer(genes)


@dataclass(frozen=True)
class Expression:
    """Cells × genes across all objects. Counts are scaled to `target_sum` a cell, and then log1p is taken."""

    cells: Cells
    genes: pd.Index
    sources: tuple[Source, ...]
    target_sum: float
    """0 where the values are neither counts nor their logarithms."""

    @classmethod
    def of(
        cls, cells: Cells, genes: pd.Index, layer: str | None, target_sum: float = 0, *, as_given: bool = False
    ) -> Self:
        """Check the values of these genes, and decide for each object whether they are counts."""
        where = "X" if layer is None else f"layers[{layer!r}]"
        if not len(genes):
            examples = "; ".join(listed(part.var_names[:3]) for part in cells.parts[:4])
            raise ValueError(f"There are no shared genes. The objects' var_names begin: {examples}.")
        sources = [Source(matrix_of(part, layer), positions(part, genes)) for part in cells.parts]
        totals = [_count_totals(source, where) for source in sources]
        if as_given:
            return cls(cells, genes, tuple(sources), 0.0)
        # Counts must come to the total that the logged values had.
        logged = (_logged_total(source) for source, total in zip(sources, totals, strict=True) if total is None)
        target_sum = target_sum or next(filter(None, logged), 0.0)
        if not (counted := [total[total > 0] for total in totals if total is not None]):
            return cls(cells, genes, tuple(sources), target_sum)
        if not target_sum:
            many = len(genes) > PANEL_GENES
            target_sum = _TRANSCRIPTOME_TOTAL if many else float(np.median(np.concatenate(counted)))
        info(f"{where} holds counts: using log1p of counts per {target_sum:g} ({where} itself is unchanged)")
        sources = [
            source if total is None else replace(source, factors=target_sum / np.where(total > 0, total, 1))
            for source, total in zip(sources, totals, strict=True)
        ]
        return cls(cells, genes, tuple(sources), target_sum)

    def require_scale(self, target_sum: float) -> None:
        """Refuse new cells that cannot be on the scale of those that a model was fitted to."""
        for source in self.sources:
            _require_same_scale(source, target_sum)

    def select(self, columns: Array) -> Self:
        """Some of the genes, normalised as before."""
        sources = tuple(replace(source, columns=source.columns[columns]) for source in self.sources)
        return replace(self, genes=self.genes[columns], sources=sources)

    def read(
        self, job: Callable[..., Any] | None = None, *per_cell: Array, costly: bool = False
    ) -> Iterator[tuple[slice, Any]]:
        """As `steps._representation.Blocks`."""
        for source, part in zip(self.sources, self.cells.slices, strict=True):
            for rows, result in source.read(job, *(values[part] for values in per_cell), costly=costly):
                yield slice(part.start + rows.start, part.start + rows.stop), result

    def layers(
        self, change: Callable[..., Array] | None = None, *per_cell: Array, may_be_lazy: bool = True
    ) -> list[Any]:
        """Each object's values for all of its own genes, with `change(block, *per_cell)` applied to these ones."""
        lazy = require_room_for_layers([source.matrix for source in self.sources], may_be_lazy)
        return [
            source.layer(change, tuple(values[part] for values in per_cell), lazy=is_left)
            for source, part, is_left in zip(self.sources, self.cells.slices, lazy, strict=True)
        ]


def require_room_for_layers(matrices: list[Any], may_be_lazy: bool) -> list[bool]:
    """Which of their dense layers are left to Dask. Refuses the others if they pass the budget."""
    lazy = [may_be_lazy and stays_lazy(sum(other.shape[0] for other in matrices), matrix) for matrix in matrices]
    size = 4.0 * sum(np.prod(matrix.shape) for matrix, is_left in zip(matrices, lazy, strict=True) if not is_left)
    remedy = "Subset the genes" + (", read the file backed or lazily" if may_be_lazy else "")
    settings.require_memory(size, "A dense layer of corrected genes", remedy)
    if any(lazy) and find_spec("dask") is None:
        raise ImportError('A layer past the memory budget is a Dask array: pip install "cellferry[dask]".')
    return lazy


def _require_same_scale(source: Source, target_sum: float) -> None:
    """Counts are brought to the fitted cells' scale, if those have one. Other values must be on it already."""
    remedy = "Pass counts for both, or normalise both alike."
    if source.factors is not None and not target_sum:
        raise ValueError(f"The new cells hold counts, but the fitted cells were scaled or corrected. {remedy}")
    if source.factors is None and target_sum:
        with np.errstate(over="ignore", invalid="ignore"):
            totals = np.expm1(dense(source.sample()[:_CHECKED_CELLS])).sum(1, dtype=float)
            # Unequal totals are of some genes only, and differ between types.
            are_equal = len(totals := totals[totals > 0]) > 1 and np.ptp(totals) < 0.01 * totals[0]
        if are_equal and not 1 / _SCALE_TOLERANCE < totals[0] / target_sum < _SCALE_TOLERANCE:
            raise ValueError(
                f"The new cells were normalised to {totals[0]:.0f} counts, but the fitted cells to {target_sum:.0f}. "
                + remedy
            )


def _count_totals(source: Source, where: str) -> Array | None:
    """Each cell's total, if the values are counts. Refuses values that are not finite.

    Counts may be fractions, after ambient RNA is removed or cells are scaled. They show by being mostly
    zeros, with a tail that no logarithm has.
    """
    parts = [part for _, part in source.read(_Summary.of)]
    n_nan, n_inf = sum(part.n_nan for part in parts), sum(part.n_inf for part in parts)
    if n_nan or n_inf:
        raise ValueError(f"{where} must be finite, but has {n_nan} NaN and {n_inf} inf.")
    lowest, highest = min(part.lowest for part in parts), max(part.highest for part in parts)
    if not (0 <= lowest <= _LARGEST_LEAST_COUNT and highest > 0):
        return None
    totals, n_positive = np.concatenate([part.totals for part in parts]), sum(part.n_positive for part in parts)
    long_tailed = n_positive < len(totals) * len(source.columns) / 2 and highest > _TAIL * totals.sum() / n_positive
    # From 2**23 on, every float32 is a whole number.
    return totals if (all(part.is_whole for part in parts) and highest < 2**23) or long_tailed else None


class _Summary(NamedTuple):
    """Of a block of values. What follows the first field that rules out counts is not computed."""

    n_nan: int
    n_inf: int
    lowest: float
    highest: float
    is_whole: bool = False
    n_positive: int = 0
    totals: Any = None

    @classmethod
    def of(cls, block: Any) -> _Summary:
        values = block.data if sparse.issparse(block) else block
        lowest = values.min(initial=0 if values.size < np.prod(block.shape) else np.inf)
        highest = values.max(initial=0)
        if not np.isfinite([lowest, highest]).all():
            return cls(np.isnan(values).sum(), np.isinf(values).sum(), lowest, highest)
        if lowest < 0:
            return cls(0, 0, lowest, highest)
        is_whole, n_positive = np.array_equal(values, np.rint(values)), int(np.count_nonzero(values != 0))
        return cls(0, 0, lowest, highest, is_whole, n_positive, block @ np.ones(block.shape[1]))


def _logged_total(source: Source) -> float:
    """The median total behind values that could be log1p of counts, and otherwise 0."""
    block = source.sample()
    if block.min() < 0 or block.max() > LARGEST_LOG:
        return 0.0
    return float(np.median((block.expm1() if sparse.issparse(block) else np.expm1(block)) @ np.ones(block.shape[1])))
