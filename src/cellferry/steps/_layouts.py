"""Draws a weighted graph in two or three dimensions."""

import numpy as np
from scipy import sparse

from ..ot._types import Array


def first_layout(points: Array, n_components: int, rng: np.random.Generator) -> Array:
    """The leading PCs, with a little noise so that no two cells coincide."""
    centred = points - points.mean(0)
    axes = np.linalg.eigh(centred.T @ centred)[1][:, ::-1][:, :n_components]
    flat = np.pad(centred @ (axes * np.sign(axes.sum(0) + 1e-9)), ((0, 0), (0, n_components - axes.shape[1])))
    flat = np.arcsinh(flat / (np.median(np.abs(flat)) * 3 or 1))  # an outlier must not set the scale
    return (flat + rng.normal(0, 1e-3, flat.shape)).astype(np.float32)


def umap_layout(
    graph: sparse.csr_matrix, start: Array, min_dist: float, rng: np.random.Generator, most_epochs: int = 800
) -> Array:
    """By umap-learn."""
    from umap.umap_ import find_ab_params, simplicial_set_embedding  # slow to import

    # Repulsion takes most of the time. With many cells, fewer and stronger pushes average out as well.
    pushes = 5 if len(start) <= 5000 else 2
    epochs = int(np.clip(1e6 / len(start), 100, most_epochs))  # few suffice, from a start that is already aligned
    a, b = find_ab_params(1.0, min_dist)
    return simplicial_set_embedding(
        data=start,
        graph=graph,
        n_components=start.shape[1],
        initial_alpha=min(0.5, 200 / epochs),  # gentle, so that rounding does not grow into another picture
        a=a,
        b=b,
        gamma=5 / pushes,
        negative_sample_rate=pushes,
        n_epochs=epochs,
        init=start,
        random_state=np.random.RandomState(rng.integers(2**31)),
        metric="euclidean",
        metric_kwds={},
        densmap=False,
        densmap_kwds={},
        output_dens=False,
        optimizer="adam",
    )[0]


def mde_layout(graph: sparse.csr_matrix, start: Array, rng: np.random.Generator) -> Array:
    """By pymde: the edges pull, and as many random pairs push."""
    try:
        import pymde
        import torch
    except ImportError as error:
        raise ImportError(f"layout='mde' needs pymde: install cellferry's `mde` extra ({error}).") from error

    n, edges = len(start), sparse.triu(graph, 1).tocoo()
    first = rng.integers(n, size=max(edges.nnz, n))
    strangers = np.sort(np.column_stack([first, (first + rng.integers(1, n, size=len(first))) % n]))
    pairs = np.concatenate([np.column_stack([edges.row, edges.col]), strangers])
    weights = np.concatenate([edges.data / edges.data.mean(), np.full(len(strangers), -1.0)])
    penalty = pymde.penalties.PushAndPull(
        torch.tensor(weights, dtype=torch.float32), pymde.penalties.Log1p, pymde.penalties.Log
    )
    problem = pymde.MDE(n, start.shape[1], torch.tensor(pairs), penalty, constraint=pymde.Centered())
    return problem.embed(torch.tensor(start - start.mean(0))).numpy()
