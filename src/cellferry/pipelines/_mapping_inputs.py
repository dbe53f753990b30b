"""Reads and checks what a spatial mapping needs of the cells and the tissue."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pandas as pd
from anndata import AnnData

from .._anndata.cells import Cells, Design, listed, lookup
from .._anndata.coordinates import read_coordinates
from .._anndata.expression import Expression
from .._anndata.gene_names import paired_among, paired_genes
from .._anndata.panel import Panel, whole_expression
from .._anndata.space import N_PCS, VARIABLE_GENES, Representation
from ..ot._checks import as_weights, require_count
from ..ot._types import Array
from ..steps._mapping.mapping import Mapper, SectionMap, Tissue
from ..steps._representation import PrincipalAxes, variable_genes

_FEWEST = 5


@dataclass(frozen=True)
class MappingInputs:
    """The arrays that `Mapper.map` takes, and their names."""

    panel: Panel
    gene_names: pd.Index
    context: Array
    states: Array | None
    tissue: Tissue
    section_names: list[str]
    layers: tuple[str | None, str | None]

    @classmethod
    def of(
        cls,
        cells: AnnData,
        tissue: AnnData,
        mapper: Mapper,
        *,
        spatial_key: str,
        slice_key: str | None,
        density_key: str | None,
        genes: Sequence[str] | None,
        layer: Any,
        use_rep: str | None,
        n_pcs: int | None,
    ) -> Self:
        """The options are those of `spatial_map`. The cheap checks come first."""
        if not isinstance(cells, AnnData) or not isinstance(tissue, AnnData):
            raise TypeError(
                "cells and tissue must be AnnData objects. For several sections, concatenate and pass slice_key."
            )
        layers = tuple(layer) if isinstance(layer, tuple | list) else (layer, layer)
        if len(layers) != 2:
            raise ValueError("layer must be a name, or a pair of them for the cells and the tissue.")
        require_count(N_PCS if n_pcs is None else n_pcs, "n_pcs")
        spots, names = _spots(tissue, spatial_key, slice_key, density_key)
        if cells.n_obs < _FEWEST:
            raise ValueError(f"A mapping needs at least {_FEWEST} cells, but there are {cells.n_obs}.")
        mapper.require_room(cells.n_obs, spots.sections)
        own, other = _shared(cells, tissue, genes, mapper.alpha)
        states = (
            None
            if use_rep is None
            else Representation(use_rep, layers[0], None, n_pcs)
            .fit(Cells.of(cells), np.zeros(cells.n_obs, int))[1]
            .astype(float)
        )
        if len(own):
            expression = whole_expression(cells, layers[0])
            panel = Panel.of(expression, whole_expression(tissue, layers[1]), own, other)
        else:
            panel = Panel(own, np.empty((cells.n_obs, 0)), np.empty((tissue.n_obs, 0)))
        if (context := states) is None:
            context = _other_genes(
                expression if len(own) else whole_expression(cells, layers[0]), panel.columns, n_pcs or N_PCS
            )
        return cls(panel, cells.var_names[panel.columns], context, states, spots, names, (layers[0], layers[1]))

    def map(self, mapper: Mapper) -> list[SectionMap]:
        """With all the shared genes."""
        return mapper.map(self.panel.values(), self.context, self.tissue, self.states)


def _spots(
    tissue: AnnData, spatial_key: str, slice_key: str | None, density_key: str | None
) -> tuple[Tissue, list[str]]:
    coordinates, rows = read_coordinates(tissue, spatial_key), Design.of(Cells.of(tissue), slice_key).rows
    rows = dict(sorted(rows.items())) if slice_key is not None else {"tissue": np.arange(tissue.n_obs)}
    density = None
    if density_key is not None:
        density = as_weights(lookup(tissue.obs, density_key, "the tissue's obs"), tissue.n_obs, f"obs[{density_key!r}]")
    sizes = {name: len(spots) if density is None else np.count_nonzero(density[spots]) for name, spots in rows.items()}
    if small := [name for name, size in sizes.items() if size < _FEWEST]:
        raise ValueError(f"A section needs at least {_FEWEST} spots that hold cells, but {listed(small)} has fewer.")
    if flat := [name for name, spots in rows.items() if not np.ptp(coordinates[spots], axis=0).any()]:
        raise ValueError(f"All spots of {listed(flat)} have the same coordinates in obsm[{spatial_key!r}].")
    return Tissue(coordinates, list(rows.values()), density), list(rows)


def _shared(cells: AnnData, tissue: AnnData, genes: Sequence[str] | None, alpha: float | None) -> tuple[Array, Array]:
    """The columns of the genes to map by, on both sides. A bare geometry has none."""
    if alpha == 1 or not tissue.n_vars:
        if genes is not None or alpha not in (None, 1):
            raise ValueError(
                "With alpha=1, or a tissue without genes, only the shapes count: leave out genes and alpha."
            )
        return np.empty(0, int), np.empty(0, int)
    return paired_genes(cells, tissue) if genes is None else paired_among(cells, tissue, genes)


def _other_genes(expression: Expression, shared: Array, n_pcs: int) -> Array:
    """Principal components of the genes that are not compared, whose noise is independent of those that are."""
    n, order = len(expression.cells), np.argsort(expression.genes.to_numpy(object))
    rest = expression.select(order[~np.isin(order, shared)])
    if len(rest.genes) > VARIABLE_GENES:
        rest = rest.select(variable_genes(rest.read, np.zeros(n, int), len(rest.genes), VARIABLE_GENES))
    if not len(rest.genes):
        return np.empty((n, 0))
    return PrincipalAxes.fit(rest.read, (n, len(rest.genes)), n_pcs).project(rest.read).astype(float)
