import anndata as ad
import numpy as np
import pytest
from helpers import state_of
from scipy.spatial.distance import cdist, pdist
from time_courses import at, course

import cellferry as cf


def drifting(**columns):
    adata = course([{"A": 60, "Z": 60}] * 3, **columns)
    adata.obs["day"] = adata.obs["day"].map({0: 0, 1: 1, 2: 4})
    adata.X[:, 4] += adata.obs["day"].to_numpy(np.float32)
    return adata


def test_transport_beats_random_pairs_and_the_neighbours():
    adata = drifting()
    before = state_of(adata)
    (row,) = cf.metrics.held_out_time(adata, "day", max_cells=500).itertuples()
    x, hidden = at(adata, 0).X, at(adata, 1).X
    assert row.time == 1
    assert row.earlier == pytest.approx(2 * cdist(x, hidden).mean() - pdist(x).mean() - pdist(hidden).mean(), abs=0.01)
    assert row.transport < row.earlier < row.later
    assert row.error < 0.1
    assert cf.metrics.held_out_time(adata, "day", max_cells=500, epsilon=100)["error"][0] == pytest.approx(1, abs=0.2)
    assert state_of(adata) == before


def test_conditions_and_too_few_times():
    adata = ad.concat([drifting(arm="wt"), drifting(seed=1, arm="ko")])
    table = cf.metrics.held_out_time(adata, "day", condition_key="arm", max_cells=200)
    assert list(table["condition"]) == ["ko", "wt"]
    with pytest.raises(ValueError, match="at least three"):
        cf.metrics.held_out_time(adata[adata.obs["day"] < 4], "day")
