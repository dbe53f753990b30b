"""The exact search beside the search by regions and pynndescent."""

import sys
from functools import partial

import numpy as np
from common import many_cells, timed

from cellferry.ot import nearest_neighbors
from cellferry.steps._search import _descend, search

if __name__ == "__main__":
    warm = many_cells(5000, 1).obsm["X_pca"]
    _descend(warm, warm, 20, "euclidean", ())
    search(np.tile(warm, (3, 1)), np.tile(warm, (3, 1)), 20, "euclidean")
    for n in map(int, sys.argv[1:] or (20_000, 100_000, 300_000)):
        x, y = np.split(many_cells(2 * n, 1).obsm["X_pca"], 2)
        exact, (truth, _) = timed(partial(nearest_neighbors, x, y, k=20), 1)
        for name, function in (("by regions", search), ("pynndescent", _descend)):
            rough, (found, _) = timed(partial(function, x, y, 20, "euclidean", ()), 1)
            recall = (found[:5000, :, None] == truth[:5000, None]).any(2).mean()
            print(f"{n} × {n}: exact {exact:.2f} s, {name} {rough:.2f} s with recall {recall:.3f}", flush=True)
