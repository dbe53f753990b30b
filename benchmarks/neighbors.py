"""Where pynndescent overtakes the exact search."""

import sys
from functools import partial

import numpy as np
from common import many_cells, timed

from cellferry.ot import nearest_neighbors
from cellferry.steps._search import _descend

if __name__ == "__main__":
    warm = many_cells(5000, 1).obsm["X_pca"]
    _descend(warm, warm, 20, "euclidean", ())
    for n in map(int, sys.argv[1:] or (20_000, 100_000, 300_000)):
        x, y = np.split(many_cells(2 * n, 1).obsm["X_pca"], 2)
        exact, (truth, _) = timed(partial(nearest_neighbors, x, y, k=20), 1)
        rough, (found, _) = timed(partial(_descend, x, y, 20, "euclidean", ()), 1)
        recall = (found[:5000, :, None] == truth[:5000, None]).any(2).mean()
        print(f"{n} × {n}: exact {exact:.2f} s, pynndescent {rough:.2f} s with recall {recall:.3f}", flush=True)
