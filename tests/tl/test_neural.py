"""Everything that needs the `neural` extra. The networks are trained for real."""

import numpy as np
import pytest
from helpers import run_python
from treatments import as_adata, gaussians, types, unexplained

import cellferry as cf
from cellferry.steps import BlendedMap, ConvexMap, GaussianMap, MongeGapMap, Sample
from cellferry.steps._response import networks

torch = pytest.importorskip("torch")
each_network = pytest.mark.parametrize("kind", [ConvexMap, MongeGapMap])
briefly = pytest.mark.filterwarnings("ignore:The network was still improving")


def predict(x, y, new, method):
    options = {"control": "control", "method": method, "use_rep": "X_pca", "copy": True}
    return cf.tl.predict_response(as_adata(x, y), as_adata(new), "condition", **options)


@pytest.mark.parametrize("method", ["convex", "monge_gap"])
def test_the_map_between_gaussians_is_recovered(method):
    x, y, new, truth = gaussians(8)
    assert unexplained(predict(x, y, new, method).obsm["X_response"], truth) < 0.05


@briefly
@each_network
def test_training_alone_recovers_it_too(kind, monkeypatch):
    monkeypatch.setattr(networks, "gaussian_map", lambda s: networks.Affine(s.a @ s.x, s.b @ s.y, np.eye(4)))
    x, y, new, truth = gaussians(4)
    fitted = kind(hidden=(16,), max_iter=800).fit(Sample.of(x, y))
    assert unexplained(new - x.mean(0) + y.mean(0), truth) > 0.1
    assert unexplained(fitted.transport(new), truth) < 0.05


@briefly
@each_network
def test_a_response_of_one_type_is_learned(kind):
    x, y, new, truth = types(10)
    errors = [unexplained(m.fit(Sample.of(x, y)).transport(new), truth) for m in (kind(max_iter=900), GaussianMap())]
    assert errors[0] < 0.6 * errors[1]


@briefly
@each_network
def test_kang_is_predicted_three_times_better_than_by_a_shift(kind):
    adata = cf.datasets.kang()
    adata.obs["half"] = np.arange(adata.n_obs) % 2
    options = {"label_key": "cell_type", "hold_out": "half", "method": kind(max_iter=300)}
    scores = cf.metrics.held_out_response(adata, "condition", control="control", **options)
    errors = scores.groupby("prediction")["energy_distance"].sum()
    assert errors["map"] < errors["mean shift"] / 3


@briefly
@each_network
def test_a_stored_network_predicts_without_torch(kind, tmp_path):
    result = predict(*types(10, (50,) * 3, (50,) * 3)[:3], BlendedMap([kind(hidden=(8, 8), max_iter=50)], n_folds=2))
    result.write_h5ad(tmp_path / "map.h5ad")
    code = (
        "import sys; sys.modules['torch'] = None; import anndata, cellferry as cf; a = anndata.read_h5ad('map.h5ad');"
        "cf.tl.apply_response(a, a, key_added='again'); print((a.obsm['X_again'] == a.obsm['X_response']).all())"
    )
    assert run_python(code, cwd=tmp_path).strip() == "True"


@briefly
@each_network
def test_the_seed_decides_and_torch_is_left_alone(kind):
    x, y, new, _ = types(10, (80,) * 3, (80,) * 3)
    state, threads = torch.get_rng_state(), torch.get_num_threads()
    with torch.no_grad():
        runs = [kind(hidden=(8,), max_iter=20).fit(Sample.of(x, y), rng=seed) for seed in (0, 0, 1)]
    np.testing.assert_array_equal(runs[0].transport(new), runs[1].transport(new))
    assert runs[0].errors[-1] != runs[2].errors[-1]
    assert torch.equal(state, torch.get_rng_state())
    assert torch.get_num_threads() == threads


def test_training_stops_early_or_says_that_it_was_cut_short():
    fitted = MongeGapMap(hidden=(8,), patience=100).fit(Sample.of(*gaussians(3, n=200)[:2]))
    assert len(fitted.errors) == fitted.errors.argmin() + 3
    with pytest.warns(cf.ot.ConvergenceWarning, match="max_iter"):
        MongeGapMap(max_iter=200).fit(Sample.of(*types(10)[:2]))


@pytest.mark.parametrize(
    "options", [{"hidden": 64}, {"hidden": [0]}, {"learning_rate": 0}, {"batch_size": 1}, {"n_inner": 0}]
)
def test_bad_options_are_named(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        ConvexMap(**options)
