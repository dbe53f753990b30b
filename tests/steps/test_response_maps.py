import numpy as np
import ot
import pytest
from hypothesis import given
from hypothesis import strategies as st
from treatments import gaussians, types, unexplained

import cellferry as cf
from cellferry.steps import BlendedMap, EntropicMap, FactoredMap, FittedMap, GaussianMap, Sample
from cellferry.steps._response import networks
from cellferry.steps._response.composition import RHO, evened

MAPS = [GaussianMap(), EntropicMap(), FactoredMap(), BlendedMap()]
each_map = pytest.mark.parametrize("method", MAPS, ids=lambda method: type(method).__name__)


@each_map
@pytest.mark.parametrize(("d", "stretch"), [(1, (3, 3)), (2, (0.5, 2)), (8, (0.3, 3)), (10, (0.5, 2)), (30, (0.5, 2))])
def test_the_map_between_gaussians_is_recovered(method, d, stretch):
    x, y, new, truth = gaussians(d, stretch=stretch)
    assert unexplained(method.fit(evened(Sample.of(x, y), RHO)).transport(new), truth) < 0.05


def test_the_gaussian_map_is_pots():
    x, y, new, _ = gaussians(5)
    expected = ot.da.LinearTransport().fit(Xs=x, Xt=y).transform(Xs=new)
    np.testing.assert_allclose(GaussianMap().fit(Sample.of(x, y)).transport(new), expected, atol=1e-3)


def test_the_entropic_map_keeps_the_spread_that_a_plain_one_loses():
    x, y, new, truth = gaussians(30, n=600)
    plain, debiased = cf.ot.solve(x, y, epsilon=0.1).transport(new), EntropicMap().fit(Sample.of(x, y)).transport(new)
    assert plain.var(0).sum() < 0.5 * truth.var(0).sum()
    assert debiased.var(0).sum() == pytest.approx(truth.var(0).sum(), rel=0.1)


@pytest.mark.parametrize(("method", "gain"), [(EntropicMap(), 0.8), (FactoredMap(), 0.3), (BlendedMap(), 0.3)])
def test_a_response_of_one_type_is_beyond_the_gaussian_map(method, gain):
    x, y, new, truth = types(10)
    errors = [unexplained(m.fit(Sample.of(x, y)).transport(new), truth) for m in (method, GaussianMap())]
    assert errors[0] < gain * errors[1]


def test_cross_validation_overrules_the_first_map():
    samples = [Sample.of(*types(10, (60,) * 3, (60,) * 3, seed=seed)[:2]) for seed in range(3)]
    blend = BlendedMap([GaussianMap(), FactoredMap()]).fit(samples)
    assert blend.errors.shape == (3, 3)
    assert blend.candidates[blend.chosen] == "FactoredMap"


@pytest.mark.parametrize(
    ("move", "before", "after", "limit"),
    [
        (6, (450, 225, 225), (225, 225, 450), 0.03),
        (3, (720, 90, 90), (90, 90, 720), 0.15),
        (14, (300, 300, 300), (300, 300, 300), 0.05),
        (15, (80, 410, 410), (80, 410, 410), 0.05),
    ],
    ids=["shares double", "shares flip", "a type moves far", "a rare type moves far"],
)
def test_shares_of_types_are_told_from_responses(move, before, after, limit):
    x, y, new, truth = types(move, before, after)
    assert unexplained(FactoredMap().fit(evened(Sample.of(x, y), RHO)).transport(new), truth) < limit


@each_map
@given(st.integers(0, 99), st.sampled_from([1e-6, 1e6]))
def test_units_and_origin_do_not_matter(method, seed, unit):
    x, y, new, _ = gaussians(3, n=40, seed=seed)
    moved = method.fit(Sample.of((x + 50) * unit, (y + 50) * unit)).transport((new + 50) * unit) / unit - 50
    np.testing.assert_allclose(moved, method.fit(Sample.of(x, y)).transport(new), atol=0.05)


@each_map
def test_degenerate_cells_get_the_shift(method):
    equal = evened(Sample.of(np.ones((12, 3)), np.full((11, 3), 3.0)), RHO)
    np.testing.assert_allclose(method.fit(equal).transport(np.ones((2, 3))), 3, atol=1e-3)
    x, y, new, _ = gaussians(40, n=12)
    x[:, 0] = y[:, 0] = new[:, 0] = 0
    moved = method.fit(evened(Sample.of(x, y), RHO)).transport(new)
    assert moved.var(0).sum() < 3 * y.var(0).sum()


@each_map
def test_a_map_is_plain_arrays(method):
    x, y, new, _ = gaussians(3, n=60)
    fitted = method.fit(Sample.of(x, y))
    np.testing.assert_array_equal(FittedMap.from_arrays(fitted.to_arrays()).transport(new), fitted.transport(new))


@given(st.integers(0, 999), st.lists(st.integers(1, 6), min_size=1, max_size=3))
def test_any_weights_give_a_convex_potential_and_its_gradient(seed, hidden):
    rng = np.random.default_rng(seed)
    weights = [rng.normal(size=part.shape) for part in networks.convex_start(3, hidden, rng)]
    x, y = rng.normal(size=(2, 20, 3))
    slopes = networks.potential_gradient(weights, x)
    numeric = [
        (networks.potential(weights, x + h) - networks.potential(weights, x - h)) / 2e-6 for h in 1e-6 * np.eye(3)
    ]
    np.testing.assert_allclose(slopes, np.transpose(numeric), atol=1e-5)
    assert (networks.potential(weights, y) >= networks.potential(weights, x) + (slopes * (y - x)).sum(1) - 1e-9).all()


@pytest.mark.parametrize(
    ("method", "message"),
    [
        (EntropicMap(0), "epsilon"),
        (FactoredMap(n_hubs=0), "n_hubs"),
        (BlendedMap(n_folds=1), "n_folds"),
        (BlendedMap(["gaussian"]), "maps"),
    ],
)
def test_bad_options_are_named(method, message):
    with pytest.raises((TypeError, ValueError), match=message):
        method.fit(Sample.of(*gaussians(2, n=30)[:2]))
