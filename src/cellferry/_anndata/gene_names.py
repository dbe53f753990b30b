"""Finds the same genes in objects that may name them differently."""

from collections.abc import Iterator
from itertools import product
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData

from .._log import info
from ..ot._types import Array
from .cells import as_keys, listed
from .expression import unique_genes

_ENSEMBL = r"ENS[A-Z]*G\d{6,}"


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
    in_ensembl = [_in_ensembl(part.var_names) for part in (cells, tissue)]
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


def require_like_names(names: list[pd.Index], n_shared: int) -> None:
    """A few names agree even between two conventions, and would pass for all that the slices share."""
    if n_shared > min(map(len, names)) / 2:
        return
    examples = "; ".join(listed(own[:3]) for own in names[:4])
    if len(set.intersection(*(set(own.str.lower()) for own in names))) > 2 * n_shared:
        raise ValueError(f"The slices' gene names differ in case: {examples}. Write var_names the same way in all.")
    if len({_in_ensembl(own) for own in names}) > 1:
        raise ValueError(f"Only some slices name genes by Ensembl ID: {examples}. Use one kind of identifier.")


def _in_ensembl(names: pd.Index) -> bool:
    return bool(np.mean(names.astype(str).str.match(_ENSEMBL, case=False)) > 0.5)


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
            side.set_axis(side.index.str.replace(rf"({_ENSEMBL})\.\d+$", r"\1", regex=True).str.lower())
            for side in left
        ]
    return np.concatenate([pair[0] for pair in pairs]), np.concatenate([pair[1] for pair in pairs])
