"""How well a mapping predicts shared genes that it has not seen."""

from collections.abc import Callable
from typing import Any

import numpy as np

from ..._log import progress
from ...ot import SparseCoupling, nearest_neighbors
from ...ot._checks import require_count
from ...ot._coupling import from_rows, safe_inverse
from ...ot._types import Array, Device
from .._representation import dense
from .features import as_features, standard
from .mapping import Mapper, Tissue

_NEIGHBORS = 15


def held_out_scores(
    values: Callable[..., tuple[Any, Any]],
    n_genes: int,
    context: Array,
    tissue: Tissue,
    states: Array | None,
    mappers: list[Mapper],
    n_folds: int,
) -> list[tuple[float, float, Array]]:
    """For each mapper, and last for nearest-neighbour regression: the alpha and epsilon, and each gene's Pearson r.

    `values` gives the cells' and the spots' values of the genes listed, or of all. A correlation is within sections,
    and NaN for a gene that is constant there.
    """
    require_count(n_folds, "n_folds", 2)
    if n_genes < 2:
        raise ValueError(f"Holding genes out needs at least 2 shared genes, but there are {n_genes}.")
    folds = np.random.default_rng(mappers[0].rng).permutation(n_genes) % n_folds
    (cells, spots), scores = values(), np.full((len(mappers) + 1, n_genes), np.nan)
    chosen: list[list[tuple[float, float]]] = [[] for _ in mappers]
    for fold in progress(np.unique(folds), "Folds"):
        hidden, shown = np.flatnonzero(folds == fold), values(np.flatnonzero(folds != fold))
        known, truth = cells[:, hidden], dense(spots[:, hidden])
        for place, mapper in enumerate(mappers):
            maps = mapper.map(shown, context, tissue, states)
            chosen[place] += [(one.alpha, one.epsilon) for one in maps]
            scores[place, hidden] = _correlations(
                [(one.plan.coupling.T.barycenters(known), truth[one.spots]) for one in maps]
            )
        own, other = as_features(*shown)
        guesses = (_neighbors(own, other[rows], mappers[0].device).barycenters(known) for rows in tissue.sections)
        scores[-1, hidden] = _correlations(
            [(guess, truth[rows]) for guess, rows in zip(guesses, tissue.sections, strict=True)]
        )
    settings = np.array([np.median(pairs, axis=0) for pairs in chosen] + [np.full(2, np.nan)])
    return [(alpha, epsilon, row) for (alpha, epsilon), row in zip(settings, scores, strict=True)]


def _neighbors(cells: Array, spots: Array, device: Device) -> SparseCoupling:
    """Each spot's nearest cells, once every feature has the same mean and spread as among the cells."""
    spreads = cells.std(0)
    found = nearest_neighbors(
        standard(spots) * spreads, standard(cells) * spreads, k=min(_NEIGHBORS, len(cells)), device=device
    )[0]
    return SparseCoupling(from_rows(found, np.ones(found.shape), len(cells)))


def _correlations(sections: list[tuple[Array, Array]]) -> Array:
    guesses, truths = (np.concatenate([standard(pair[side].astype(float)) for pair in sections]) for side in (0, 1))
    sizes = (truths**2).sum(0)
    return np.where(sizes > 0, (guesses * truths).sum(0) * safe_inverse(sizes), np.nan)
