import numpy as np
import pytest
from helpers import clouds

import cellferry as cf


def hypercube(seed, n=300, d=30):
    x, y = np.random.default_rng(seed).uniform(-1, 1, (2, n, d))
    y[:, :2] += 2 * np.sign(y[:, :2])
    return x, y


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("n_hubs", [4, 10, 20])
def test_fragmented_hypercube_beats_the_plug_in(seed, n_hubs):
    x, y = hypercube(seed)
    estimate = cf.ot.solve_factored(x, y, n_hubs=n_hubs).squared_distance
    assert abs(estimate - 8) < 0.2 * abs(cf.ot.transport_distance(x, y) ** 2 - 8)


def test_the_map_recovers_the_fragmentation_on_unseen_points():
    unseen = hypercube(1)[0]
    unseen = unseen[(np.abs(unseen[:, :2]) > 0.3).all(1)]
    moves = cf.ot.solve_factored(*hypercube(0, 2000), n_hubs=4).transport(unseen) - unseen
    assert np.abs(moves[:, :2] - 2 * np.sign(unseen[:, :2])).mean() < 0.2
    assert np.abs(moves[:, 2:]).mean() < 0.1


def test_hub_weights_are_learned():
    rng = np.random.default_rng(0)
    centres = np.repeat(10 * np.eye(3), [140, 40, 20], axis=0)
    plan = cf.ot.solve_factored(centres + rng.normal(size=(200, 3)), centres + rng.normal(size=(200, 3)) + 1, n_hubs=3)
    np.testing.assert_allclose(np.sort(plan.weights), [0.1, 0.2, 0.7], atol=0.005)
    np.testing.assert_allclose(plan.marginals, 1 / 200, rtol=0.02)
    assert np.linalg.matrix_rank(plan.to_dense()) == 3


def test_one_hub_gives_the_distance_between_the_means():
    x, y = clouds()
    plan = cf.ot.solve_factored(x * 1e-9, y * 1e-9, n_hubs=1)
    assert plan.squared_distance * 1e18 == pytest.approx(((x.mean(0) - y.mean(0)) ** 2).sum())


def test_more_hubs_than_distinct_points():
    plan = cf.ot.solve_factored(np.ones((5, 2)), np.zeros((4, 2)), n_hubs=20)
    assert plan.squared_distance == pytest.approx(2)


def test_stopping_early_is_loud():
    with pytest.warns(cf.ot.ConvergenceWarning, match="factored"):
        assert not cf.ot.solve_factored(*hypercube(0), max_iter=2).converged
