"""How well a mapping predicts shared genes that it has not seen."""

from collections.abc import Callable
from typing import Any

import numpy as np

from ..._log import progress
from ...ot import SparseCoupling, nearest_neighbors
from ...ot._checks import require_count
from ...ot._coupling import from_rows, safe_inverse
from ...ot._types import Array, Device
from .._batches import canonical_order
from .._representation import dense
from .features import as_features, standard
from .mapping import Mapper, Tissue

_NEIGHBORS = 15
_MOST_CELLS, _MOST_SPOTS, _FEWEST_SPOTS = 10_000, 5000, 500  # the last is of each section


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
    and NaN for a gene that is constant there. Large inputs are scored on a sample.
    """
    require_count(n_folds, "n_folds", 2)
    if n_genes < 2:
        raise ValueError(f"Holding genes out needs at least 2 shared genes, but there are {n_genes}.")
    rng, device = np.random.default_rng(mappers[0].rng), mappers[0].device
    folds, (cells, spots) = rng.permutation(n_genes) % n_folds, values()
    kept, wanted = _sample(context, cells, _MOST_CELLS, rng), np.zeros(spots.shape[0], bool)
    for rows in tissue.sections:
        size = max(_MOST_SPOTS * len(rows) // len(wanted), _FEWEST_SPOTS)
        wanted[rows[_sample(tissue.coordinates[rows], spots[rows], size, rng)]] = True
    tissue, sections = tissue._replace(wanted=wanted), [rows[wanted[rows]] for rows in tissue.sections]
    cells, context, states = cells[kept], context[kept], None if states is None else states[kept]
    scores = np.full((len(mappers) + 1, n_genes), np.nan)
    chosen: list[list[tuple[float, float]]] = [[] for _ in mappers]
    for fold in progress(np.unique(folds), "Folds"):
        hidden, (own, other) = np.flatnonzero(folds == fold), values(np.flatnonzero(folds != fold))
        shown, known, truth = (own[kept], other), cells[:, hidden], spots[:, hidden]
        for place, mapper in enumerate(mappers):
            maps = mapper.map(shown, context, tissue, states)
            chosen[place] += [(one.alpha, one.epsilon) for one in maps]
            scores[place, hidden] = _correlations([(one.plan.coupling.T, one.spots) for one in maps], known, truth)
        own, other = as_features(*shown)
        plans = [(_neighbors(own, other[rows], device), rows) for rows in sections]
        scores[-1, hidden] = _correlations(plans, known, truth)
    settings = np.array([np.median(pairs, axis=0) for pairs in chosen] + [np.full(2, np.nan)])
    return [(alpha, epsilon, row) for (alpha, epsilon), row in zip(settings, scores, strict=True)]


def _sample(points: Array, genes: Any, size: int, rng: np.random.Generator) -> Array:
    """Up to `size` rows, drawn by their values and not by their order."""
    keys = np.column_stack([points, genes @ np.sin(np.arange(1, genes.shape[1] + 1))])
    return np.sort(rng.permutation(canonical_order(keys))[:size])


def _neighbors(cells: Array, spots: Array, device: Device) -> SparseCoupling:
    """Each spot's nearest cells, once every feature has the same mean and spread as among the cells."""
    spreads = cells.std(0)
    found = nearest_neighbors(
        standard(spots) * spreads, standard(cells) * spreads, k=min(_NEIGHBORS, len(cells)), device=device
    )[0]
    return SparseCoupling(from_rows(found, np.ones(found.shape), len(cells)))


def _correlations(plans: list[tuple[SparseCoupling, Array]], known: Any, truth: Any) -> Array:
    """From each section's plan to the cells, and its spots."""
    guesses = np.concatenate([standard(plan.barycenters(known).astype(float)) for plan, _ in plans])
    truths = np.concatenate([standard(dense(truth[spots]).astype(float)) for _, spots in plans])
    sizes = (truths**2).sum(0)
    return np.where(sizes > 0, (guesses * truths).sum(0) * safe_inverse(sizes), np.nan)
