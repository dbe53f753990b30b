"""The genes that dissociated cells share with a tissue: how they are found, and put on one scale."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import product
from typing import Any, Self

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy import sparse

from .._log import info
from .._settings import settings
from ..ot._types import Array
from ..steps._representation import dense, variable_genes
from .cells import Cells, as_keys, listed
from .expression import _LARGEST_LOG, _PANEL_GENES, Expression, unique_genes
from .source import _log_normalized

_MOST_GENES = 1000
FEWEST_FOR_TOTALS = 10  # the total of fewer genes is signal, not depth
_TYPICAL = 5  # the mean that intensities are scaled to, as if they were counts
_ENSEMBL = r"(?i)ENS[A-Z]*G\d{6,}"


def paired_genes(cells: AnnData, tissue: AnnData) -> tuple[Array, Array]:
    """The columns of the same genes in both, in the order of the cells' names, whatever their case or Ensembl version.

    If a column of `var` pairs over twice as many genes as `var_names` do, it is taken to hold the identifiers.
    """
    unnamed = all(part.var_names.equals(pd.RangeIndex(part.n_vars).astype(str)) for part in (cells, tissue))
    if unnamed and cells.n_vars != tissue.n_vars:
        raise ValueError("Neither the cells nor the tissue name their genes, so none can be paired. Set var_names.")
    pairings = [
        (_paired(own, other), f"the cells' {first} with the tissue's {second}")
        for (first, own), (second, other) in product(_identifiers(cells), _identifiers(tissue))
    ]
    best = max(pairings, key=lambda pairing: len(pairing[0][0]))
    (own, other), source = best if len(best[0][0]) > 2 * len(pairings[0][0][0]) else pairings[0]
    in_ensembl = [np.mean(part.var_names.astype(str).str.match(_ENSEMBL)) > 0.5 for part in (cells, tissue)]
    examples = (
        f"The cells' var_names begin {listed(cells.var_names[:3])}, and the tissue's {listed(tissue.var_names[:3])}."
    )
    # Where a gene has no symbol its Ensembl ID stands in, so a few are shared by accident.
    if in_ensembl[0] != in_ensembl[1] and len(own) < min(cells.n_vars, tissue.n_vars) / 4:
        raise ValueError(
            f"Only the {'cells' if in_ensembl[0] else 'tissue'} name genes by Ensembl ID. {examples} "
            "Use one kind of identifier, or add the other kind as a column of var."
        )
    if not len(own):
        raise ValueError(
            f"The cells and the tissue have no shared genes. {examples} To map by shape alone, pass alpha=1."
        )
    info(f"paired {len(own)} of the tissue's {tissue.n_vars} genes, by {source}")
    order = np.argsort(cells.var_names[own].to_numpy(object))
    return own[order], other[order]


def paired_among(cells: AnnData, tissue: AnnData, genes: Any) -> tuple[Array, Array]:
    """`paired_genes`, for only these genes of the cells."""
    wanted, (own, other) = find_genes(cells, genes, "cells"), paired_genes(cells, tissue)
    if len(missing := np.setdiff1d(wanted, own)):
        raise KeyError(f"The tissue lacks the genes {listed(cells.var_names[missing])}.")
    kept = np.isin(own, wanted)
    return own[kept], other[kept]


def find_genes(adata: AnnData, genes: Any, role: str) -> Array:
    """The columns of the genes that a user names, in `var_names` or a column of `var`, in any case."""
    wanted = pd.Index(as_keys(genes)).astype(str)
    distinct = wanted.unique()
    columns: dict[str, int] = {}
    for _, names in _identifiers(adata):
        found, places = _paired(distinct, names)
        columns = dict(zip(distinct[found], places, strict=True)) | columns
    if (missing := [name for name in distinct if name not in columns]) or not len(wanted):
        raise KeyError(f"Expected genes of the {role}, but var_names lack {listed(missing)}.")
    return np.array([columns[name] for name in wanted])


def _identifiers(adata: AnnData) -> Iterator[tuple[str, pd.Index]]:
    yield "var_names", unique_genes(adata).astype(str)
    for key in adata.var.columns:
        names = pd.Index(np.asarray(adata.var[key]))
        if not pd.api.types.is_numeric_dtype(names) and names.nunique() > max(len(names) / 2, 2):
            yield f"var[{key!r}]", names.map(str)


def _paired(own: pd.Index, other: pd.Index) -> tuple[Array, Array]:
    """Equal names first, since a fly's `h` and `H` are two genes; then the rest, where only one can be meant."""
    left = [pd.Series(np.arange(len(names)), names) for names in (own, other)]
    pairs = []
    for _ in range(2):
        single = [side[~side.index.duplicated(keep=False)] for side in left]
        common = single[0].index.intersection(single[1].index)
        pairs.append([side[common].to_numpy() for side in single])
        left = [side.drop(common) for side in left]
        left = [
            side.set_axis(side.index.str.replace(rf"({_ENSEMBL[4:]})\.\d+$", r"\1", regex=True).str.lower())
            for side in left
        ]
    return np.concatenate([pair[0] for pair in pairs]), np.concatenate([pair[1] for pair in pairs])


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
        is_panel = len(tissue.genes) <= _PANEL_GENES
        totalled = tissue.sources[0].factors is not None
        if len(tissue.genes) < FEWEST_FOR_TOTALS and totalled:
            tissue = replace(tissue, sources=(replace(tissue.sources[0], factors=np.ones(len(tissue.cells))),))
        sides = [stacked(side.select(columns)) for side, columns in ((cells, own), (tissue, other))]
        if linear := [side for side in (0, 1) if sides[side].min() >= 0 and sides[side].max() > _LARGEST_LOG]:
            info("taking log1p of values that look like intensities")
        for side in linear:
            sides[side] = _log_normalized(sides[side], np.full(sides[side].shape[0], _TYPICAL / sides[side].mean()))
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
            _log_normalized(side, target / np.where(t > 0, t, 1)) for side, t in zip(counts, totals, strict=True)
        )
        return own, other


def unlogged(values: Any) -> Any:
    """The inverse of log1p, dense or sparse."""
    return values.expm1() if sparse.issparse(values) else np.expm1(values)


def _has_equal_totals(expression: Expression) -> bool:
    """Whether these are logarithms of counts that were normalised over just these genes."""
    totals = np.expm1(np.minimum(dense(expression.sources[0].sample()), _LARGEST_LOG)).sum(1)
    return bool((totals > 0).any() and np.ptp(totals[totals > 0]) < 0.01 * totals.max())
