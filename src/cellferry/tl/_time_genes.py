"""Genes along a trajectory, and genes that go with a fate."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy import sparse
from scipy.special import stdtr

from .._anndata.cells import Cells, as_keys, listed
from .._anndata.course import TEMPORAL, Course
from .._anndata.expression import Expression, unique_genes
from ..ot._coupling import safe_inverse
from ..ot._types import Array
from ..steps._representation import dense
from ..steps._significance import adjusted
from ._trajectories import masses_of, trajectory_weights

type Genes = str | Sequence[str] | None
_NOISE_DRAWS = 32


def gene_trends(
    adata: AnnData,
    group: Any,
    label_key: str | None = None,
    *,
    genes: Genes = None,
    time: Any = None,
    layer: str | None = None,
    condition: Any = None,
    key: str = TEMPORAL,
) -> pd.DataFrame:
    """Expression over time among some cells' ancestors, the cells themselves, and their descendants.

    Parameters
    ----------
    adata, group, label_key, time, condition, key
        As in `ancestors`.
    genes
        Names of genes; by default all.
    layer
        In place of X. Counts are normalised and logged.

    Returns
    -------
    A row for each `time` and `gene`, with the weighted `mean` and `std`, and the effective `n_cells` behind them.
    """
    course = Course.of(adata, key, condition)
    expression = expression_of(adata, genes, layer)
    weights = trajectory_weights(course, *course.select(group, label_key, time))
    rows = np.flatnonzero(np.isfinite(weights))
    times, strata = np.unique(course.codes[rows], return_inverse=True)
    means, squares = weighted_sums(expression, _by_stratum(weights[rows], strata, rows, adata.n_obs))
    width = len(expression.genes)
    return pd.DataFrame(
        {
            "time": course.times.labels(np.repeat(times, width)),
            "gene": np.tile(expression.genes, len(times)),
            "mean": means.ravel(),
            "std": np.sqrt(np.maximum(squares - means**2, 0)).ravel(),
            "n_cells": np.repeat(1 / np.bincount(strata, weights[rows] ** 2), width),
        }
    )


def driver_genes(
    adata: AnnData,
    group: Any,
    label_key: str | None = None,
    *,
    genes: Genes = None,
    time: Any = None,
    source: Any = None,
    layer: str | None = None,
    condition: Any = None,
    key: str = TEMPORAL,
) -> pd.DataFrame:
    """Genes whose expression in earlier cells goes with the chance of becoming a cell of `group`.

    Cells are compared only within a time and condition, so a gene that merely changes with time does not count.

    Parameters
    ----------
    adata, group, label_key, genes, time, layer, condition, key
        As in `gene_trends`.
    source
        The earlier time to look at. By default, all of them.

    Returns
    -------
    For each gene, highest `score` first: the `correlation`, its t `score`, the `pval` and the Benjamini-Yekutieli
    `pval_adj`. The last two are NaN for a gene that does not vary.
    """
    course = Course.of(adata, key, condition)
    expression, (end, chosen) = expression_of(adata, genes, layer), course.select(group, label_key, time)
    masses = masses_of(course, end, np.column_stack([np.ones(adata.n_obs), chosen]))
    per_mass = np.where(masses[:, 0] > 0, safe_inverse(masses[:, 0]), np.nan)
    fates = masses[:, 1] * per_mass
    if source is None:
        groups = [track.rows(earlier) for track in course.tracks for earlier in track.routes(end, forward=False)]
    else:
        start = course.times.index(source)
        groups = [track.rows(start) for track in course.between(start, end)]
    groups = list({rows[0]: rows for rows in groups}.values())  # a time that conditions share counts once
    groups = [kept for rows in groups if len(kept := rows[np.isfinite(fates[rows])])]
    rows, sizes = np.concatenate(groups), np.array([len(rows) for rows in groups])
    strata, freedom = np.repeat(np.arange(len(groups)), sizes), len(rows) - len(groups) - 1
    y = fates[rows] - (np.bincount(strata, fates[rows]) / sizes)[strata]
    if freedom < 1 or np.abs(y).max() < 1e-6:
        raise ValueError("The chance of this fate is the same for all the earlier cells, so no gene can go with it.")
    weights = sparse.vstack([_by_stratum(y**power, strata, rows, adata.n_obs) for power in range(3)])
    (x, xy, xyy), (xx, _, xxyy) = (np.split(sums, 3) for sums in weighted_sums(expression, weights))
    means, yy = x / sizes[:, None], np.bincount(strata, y**2)[:, None]
    spread = (xx - x * means).sum(0)
    varies = spread > 1e-10 * xx.sum(0)
    spread, covariance = np.where(varies, spread, 0), xy.sum(0)
    # Where a sparse gene meets a rare fate, either the textbook variance or the robust one is far too small.
    variance = np.maximum(spread * yy.sum() / freedom, (xxyy - 2 * means * xyy + means**2 * yy).sum(0))
    # Neighbours have the same descendants, so luck in which of those were sampled does not average out over them.
    luck = masses_of(course, end, _label_noise(course, end, chosen))
    luck *= per_mass[:, None]
    luck[~np.isin(np.arange(adata.n_obs), rows)] = 0
    for own in groups:
        luck[own] -= luck[own].mean(0)
    variance += np.mean(sum(block.T @ luck[run] for run, block in expression.read()) ** 2, axis=1)
    scores = covariance * safe_inverse(np.sqrt(variance)) * varies
    pvals = np.where(varies, 2 * stdtr(freedom, -np.abs(scores)), np.nan)
    correlations = covariance * safe_inverse(np.sqrt(spread * yy.sum()))
    # Each gene helped to place the cells, so a null one is a little too sure for the usual adjustment.
    table = {"correlation": correlations, "score": scores, "pval": pvals, "pval_adj": adjusted(pvals, dependent=True)}
    return pd.DataFrame(table, expression.genes).sort_values("score", ascending=False, kind="stable")


def _label_noise(course: Course, end: int, chosen: Array) -> Array:
    """Cells × draws: what a cell's ancestors do not foretell of its being chosen, with random signs."""
    residuals = np.zeros(len(chosen))
    for track in course.at(end):
        for pair in sorted(pair for pair in track.places if pair[1] == end)[-1:]:
            plan = track.plan(pair)
            own, coupling = chosen[plan.columns], plan.coupling
            expected = coupling.push(coupling.barycenters(own)) * safe_inverse(coupling.marginals[1])
            residuals[plan.columns] = own - expected
    # Dealt by name, so that the order of the rows changes no draw.
    rows = np.flatnonzero(course.codes == end)
    rows = rows[np.asarray(course.adata.obs_names[rows], str).argsort(kind="stable")]
    noise = np.zeros((len(chosen), _NOISE_DRAWS), np.float32)
    noise[rows] = residuals[rows, None] * np.random.default_rng(0).choice([-1, 1], (len(rows), _NOISE_DRAWS))
    return noise


def expression_of(adata: AnnData, genes: Genes, layer: str | None) -> Expression:
    """Some genes or all, normalised over all of them."""
    if genes is None:
        return Expression.of(Cells.of(adata), adata.var_names, layer)
    names = pd.Index(as_keys(genes)).unique()
    columns = unique_genes(adata).get_indexer(names)
    if not len(columns) or columns.min() < 0:
        raise KeyError(f"Expected names of genes, but var_names lacks {listed(names[columns < 0])}.")
    return expression_of(adata, None, layer).select(columns)


def weighted_sums(expression: Expression, weights: sparse.spmatrix) -> tuple[Array, Array]:
    """`weights` times the values, and times their squares."""
    weights, sums = weights.tocsc(), np.zeros((2, weights.shape[0], len(expression.genes)))
    for rows, block in expression.read():
        own, values = (
            weights[:, rows].tocsr(),
            block.astype(float),
        )  # scipy converts the right factor to the left's form
        sums[0] += dense(own @ values)
        sums[1] += dense(own @ (values.power(2) if sparse.issparse(values) else values**2))
    return sums[0], sums[1]


def _by_stratum(values: Array, strata: Array, rows: Array, n_obs: int) -> sparse.csr_matrix:
    return sparse.csr_matrix((values, (strata, rows)), (strata.max() + 1, n_obs))
