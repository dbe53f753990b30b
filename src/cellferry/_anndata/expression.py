"""Reads expression a block of cells at a time, from memory, a backed file or dask, on the log scale."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any, Self

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy import sparse

from .._log import info
from ..ot._threads import blocks
from ..ot._types import Array
from .cells import Cells, listed, lookup

_BLOCK_VALUES = 2**24
# Counts per 10,000 suit a transcriptome; for a panel of fewer genes they would blow up the gap from 0 to 1.
_PANEL_GENES, _TRANSCRIPTOME_TOTAL = 500, 1e4
_TAIL = 25  # the largest value over the mean positive one; logged data stay under about 10
_LARGEST_LOG = 20


def in_memory(values: Any) -> Any:
    """Any matrix that AnnData holds, as an array or CSR matrix of floats. It may share memory with the input."""
    if hasattr(values, "columns"):  # a DataFrame, perhaps lazy or of nullable types
        values = pd.DataFrame({name: np.asarray(values[name]) for name in values.columns}).infer_objects().to_numpy()
    values = values.compute() if hasattr(values, "compute") else values
    values = sparse.csr_matrix(values) if sparse.issparse(values) else np.asarray(values)
    if values.dtype.kind not in "biuf":
        raise TypeError(f"Expected numbers, but got values of type {values.dtype}.")
    if sparse.issparse(values) and not values.has_canonical_format:
        values = values.copy()
        values.sum_duplicates()
    return values if values.dtype == np.float64 else values.astype(np.float32, copy=False)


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
class _Source:
    matrix: Any
    columns: Array
    factors: Array | None = None
    """What brings each cell to the common total, where the values are counts."""

    def read(self) -> Iterator[tuple[slice, Any]]:
        n, width = self.matrix.shape
        whole = np.array_equal(self.columns, np.arange(width))
        for rows in blocks(n, _BLOCK_VALUES // width):
            block = in_memory(self.matrix[rows])
            block = block if whole else block[:, self.columns]
            yield rows, block if self.factors is None else _log_normalized(block, self.factors[rows])


@dataclass(frozen=True)
class Expression:
    """Cells × genes across all objects. Counts are scaled to `target_sum` a cell, and then log1p is taken."""

    cells: Cells
    genes: pd.Index
    sources: tuple[_Source, ...]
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
        sources = [_Source(_matrix(part, layer), positions(part, genes)) for part in cells.parts]
        totals = [_count_totals(source, where) for source in sources]
        if as_given:
            return cls(cells, genes, tuple(sources), 0.0)
        # Counts must come to the total that the logged values had.
        logged = (_logged_total(source) for source, total in zip(sources, totals, strict=True) if total is None)
        target_sum = target_sum or next(filter(None, logged), 0.0)
        if not (counted := [total[total > 0] for total in totals if total is not None]):
            return cls(cells, genes, tuple(sources), target_sum)
        if not target_sum:
            many = len(genes) > _PANEL_GENES
            target_sum = _TRANSCRIPTOME_TOTAL if many else float(np.median(np.concatenate(counted)))
        info(f"{where} holds counts: using log1p of counts per {target_sum:g} ({where} itself is unchanged)")
        sources = [
            source if total is None else replace(source, factors=target_sum / np.where(total > 0, total, 1))
            for source, total in zip(sources, totals, strict=True)
        ]
        return cls(cells, genes, tuple(sources), target_sum)

    def select(self, columns: Array) -> Self:
        """Some of the genes, normalised as before."""
        sources = tuple(replace(source, columns=source.columns[columns]) for source in self.sources)
        return replace(self, genes=self.genes[columns], sources=sources)

    def read(self) -> Iterator[tuple[slice, Any]]:
        """Runs of rows, and their values."""
        for source, part in zip(self.sources, self.cells.slices, strict=True):
            for rows, block in source.read():
                yield slice(part.start + rows.start, part.start + rows.stop), block

    def dense_parts(self) -> list[Array]:
        """Each object's values for all of its own genes."""
        parts = [np.empty(source.matrix.shape, np.float32) for source in self.sources]
        for source, out in zip(self.sources, parts, strict=True):
            for rows, block in replace(source, columns=np.arange(out.shape[1])).read():
                out[rows] = block.toarray() if sparse.issparse(block) else block
        return parts


def _matrix(part: AnnData, layer: str | None) -> Any:
    matrix = part.X if layer is None else lookup(part.layers, layer, "layers")
    if matrix is None:
        raise ValueError("X is empty. Pass use_rep or layer.")
    if getattr(matrix, "format", "csr") != "csr":  # rows are slow to cut from other formats
        return sparse.csr_matrix(matrix if sparse.issparse(matrix) else matrix.to_memory())
    return matrix


def _count_totals(source: _Source, where: str) -> Array | None:
    """Each cell's total, if the values are counts. Refuses values that are not finite.

    Counts may be fractions, after ambient RNA is removed or cells are scaled. They show by being mostly
    zeros, with a tail that no logarithm has.
    """
    totals, whole, lowest, highest, n_nan, n_inf, n_positive = [], True, 0.0, 0.0, 0, 0, 0
    for _, block in source.read():
        values = block.data if sparse.issparse(block) else block
        extremes = values.min(initial=0), values.max(initial=0)
        if not np.isfinite(extremes).all():
            n_nan, n_inf = n_nan + np.isnan(values).sum(), n_inf + np.isinf(values).sum()
        elif (lowest := min(lowest, extremes[0])) >= 0:
            highest, n_positive = max(highest, extremes[1]), n_positive + int(np.count_nonzero(values))
            whole = whole and np.array_equal(values, np.rint(values))
            totals.append(block @ np.ones(block.shape[1]))
    if n_nan or n_inf:
        raise ValueError(f"{where} must be finite, but has {n_nan} NaN and {n_inf} inf.")
    if lowest < 0 or not n_positive:
        return None
    summed = np.concatenate(totals)
    long_tailed = n_positive < len(summed) * len(source.columns) / 2 and highest > _TAIL * summed.sum() / n_positive
    # From 2**23 on, every float32 is a whole number.
    return summed if (whole and highest < 2**23) or long_tailed else None


def _logged_total(source: _Source) -> float:
    """The median total behind values that could be log1p of counts, and otherwise 0."""
    n = source.matrix.shape[0]
    block = in_memory(source.matrix[:: 1 + n // 2000])[:, source.columns]
    if block.min() < 0 or block.max() > _LARGEST_LOG:
        return 0.0
    return float(np.median((block.expm1() if sparse.issparse(block) else np.expm1(block)) @ np.ones(block.shape[1])))


def _log_normalized(block: Any, factors: Array) -> Any:
    factors = factors.astype(np.float32)
    if not sparse.issparse(block):
        return np.log1p(block.astype(np.float32, copy=False) * factors[:, None])
    data = np.log1p(block.data.astype(np.float32, copy=False) * np.repeat(factors, np.diff(block.indptr)))
    return sparse.csr_matrix((data, block.indices, block.indptr), block.shape)
