"""The factored geometry of ranks against brute force."""

import numpy as np
import pytest
from scipy.spatial.distance import cdist

from cellferry.steps._closeness import closeness


@pytest.mark.parametrize("n_landmarks", [600, 300])
def test_it_equals_the_weighted_ranks_of_all_pairs(n_landmarks):
    rng = np.random.default_rng(0)
    points, weights = rng.normal(size=(600, 3)), rng.dirichlet(np.full(600, 3))
    ranks = np.array([(row[:, None] > row) @ weights for row in cdist(points, points)])
    truth = np.exp(-ranks / 0.2) + np.exp(-ranks.T / 0.2)
    truth -= weights @ truth @ weights
    found = closeness(points, np.arange(n_landmarks), weights).to_dense()
    assert np.linalg.norm(found - truth) < 0.15 * np.linalg.norm(truth)
