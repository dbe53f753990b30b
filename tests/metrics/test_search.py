import numpy as np
import pytest
from scipy.spatial.distance import cdist

from cellferry.metrics import _search
from cellferry.ot._kernel import Ban


@pytest.mark.parametrize(("spread", "unit"), [(0, 1), (3, 1e-6), (30, 1e6)])
def test_skipping_regions_loses_no_neighbour(monkeypatch, spread, unit):
    """With copies of a cell, a region smaller than k, and regions in which every cell is banned."""
    monkeypatch.setattr(_search, "_ROOT_PER_REGION", 3)
    rng = np.random.default_rng(0)
    batches = rng.integers(4, size=900)
    y = rng.normal(size=(900, 5)) + spread * np.eye(5)[batches] + 100
    y[:3] += 500
    y[10:40] = y[10]
    y *= unit
    for bans in ((), (Ban(batches[:300], batches, equal=True),)):
        squares = cdist(y[:300], y, "sqeuclidean")
        squares[(batches[:300, None] == batches) & bool(bans)] = np.inf
        found, costs = _search.nearest(y[:300], y, 20, *bans)
        np.testing.assert_allclose(costs, np.sort(squares)[:, :20], rtol=1e-9)
        np.testing.assert_allclose(np.take_along_axis(squares, found, 1), costs, rtol=1e-9)


def test_cells_that_are_all_alike(monkeypatch):
    monkeypatch.setattr(_search, "_ROOT_PER_REGION", 1)
    found, costs = _search.nearest(np.ones((5, 2)), np.ones((50, 2)), 4)
    assert (found >= 0).all()
    assert not costs.any()
