"""Matching modalities that share few features or none."""

import anndata as ad
import numpy as np
import pandas as pd
import pytest
from helpers import same_share, state_of
from scipy import sparse
from scipy.spatial.distance import cdist

import cellferry as cf

SCALENE = np.array([[0, 0], [12, 0], [-3, 19]])
EQUILATERAL = 14 * np.array([[0, 0], [1, 0], [0.5, np.sqrt(0.75)]])
pytestmark = pytest.mark.filterwarnings("ignore:.*Two different matchings")


def modality(sizes, width, seed, centres=SCALENE, prefix="f"):
    """Three types through a random linear assay."""
    rng, kinds = np.random.default_rng(seed), np.repeat(np.arange(3), sizes)
    cells = np.pad(centres, ((0, 0), (0, 8)))[kinds] + rng.normal(size=(len(kinds), 10))
    values = cells @ np.linalg.qr(rng.normal(size=(width, 10)))[0].T + rng.normal(size=width)
    obs = pd.DataFrame({"type": pd.Categorical(kinds.astype(str))}, index=[f"{seed}_{i}" for i in range(len(kinds))])
    return ad.AnnData(values, obs=obs, var=pd.DataFrame(index=[f"{prefix}{width}_{j}" for j in range(width)]))


def pair(own=(60, 60, 60), other=(50, 50, 50), seed=0, centres=SCALENE):
    return modality(own, 12, 2 * seed, centres), modality(other, 15, 2 * seed + 1, centres)


def worst_accuracy(source, target, key="X_translated", space=None):
    nearest = cdist(source.obsm[key], target.X if space is None else target.obsm[space]).argmin(1)
    right = target.obs["type"].to_numpy()[nearest] == source.obs["type"].to_numpy()
    return pd.Series(right).groupby(source.obs["type"].to_numpy()).mean().min()


@pytest.fixture(scope="module")
def halves():
    """Real cells, seen through two halves of their genes."""
    adata = cf.datasets.kang()
    condition = adata.obs["condition" if "condition" in adata.obs else "batch"]
    adata = adata[condition == "control"][:900]
    genes = np.random.default_rng(0).permutation(adata.n_vars)
    return adata[:, genes[::2]].copy(), adata[:, genes[1::2]].copy()


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("sizes", [((100, 100, 100), (40, 40, 40)), ((240, 30, 30), (30, 30, 240))], ids=str)
def test_types_match_whatever_their_numbers(sizes, seed):
    source, target = pair(*sizes, seed)
    cf.tl.translate(source, target, rng=seed)
    assert worst_accuracy(source, target) > 0.95
    assert not source.uns["translated"]["ambiguous"]


@pytest.mark.parametrize("seed", range(3))
def test_real_cells_find_their_lineage_from_other_genes_and_other_cells(halves, seed):
    rows = np.random.default_rng(seed).permutation(900)
    source, target = halves[0][rows[:500]].copy(), halves[1][rows[500:]].copy()
    coupling = cf.Translation(rng=seed).fit(source, target).coupling_
    myeloid = [part.obs["cell_type"].str.contains("Mono|DC").to_numpy() for part in (source, target)]
    assert np.mean((coupling.barycenters(myeloid[1]) > 0.5) == myeloid[0]) > 0.93
    assert source.obsm["X_translated"].shape == (500, 30)


@pytest.mark.parametrize("seed", range(3))
def test_real_types_match_though_their_shares_differ(halves, seed):
    rng, kinds = np.random.default_rng(seed), halves[0].obs["cell_type"].astype(str).to_numpy()
    myeloid = np.array(["Mono" in kind or "DC" in kind for kind in kinds])
    rows, columns = (rng.random(900) < np.where(rare, 0.5, 1) for rare in (myeloid, ~myeloid))
    coupling = cf.Translation(rng=seed).fit(halves[0][rows].copy(), halves[1][columns].copy()).coupling_
    assert np.mean((coupling.barycenters(myeloid[columns]) > 0.5) == myeloid[rows]) > 0.85


def test_the_missing_modality_is_imputed_and_both_share_an_embedding(halves):
    source, target = (half.copy() for half in halves)
    cf.tl.translate(source, target, impute=True, joint=True)
    counts = target.X.toarray()
    truth = np.log1p(counts / counts.sum(1, keepdims=True) * 1e4)
    imputed, varying = source.obsm["translated_imputed"], np.argsort(-truth.var(0))[:20]
    assert np.mean([np.corrcoef(imputed[:, g], truth[:, g])[0, 1] for g in varying]) > 0.5
    assert imputed.mean() == pytest.approx(truth.mean(), rel=0.05)
    joint = np.concatenate([part.obsm["X_translated_joint"] for part in (source, target)])
    assert same_share(joint, np.repeat([0, 1], 900)).mean() < 0.7
    assert cf.metrics.foscttm(joint[:900], joint[900:]) < 0.2
    names = list(target.var_names[varying[:2]])
    cf.tl.translate(source, target, impute=names)
    np.testing.assert_allclose(source.obsm["translated_imputed"], imputed[:, varying[:2]], atol=1e-4)
    assert list(source.uns["translated"]["imputed_features"]) == names
    assert "X_translated_joint" not in source.obsm


def test_a_symmetric_shape_is_reported_as_ambiguous():
    source, target = pair(centres=EQUILATERAL)
    with pytest.warns(UserWarning, match="Two different matchings fit about equally well"):
        cf.tl.translate(source, target)
    assert source.uns["translated"]["ambiguous"]
    assert source.obs["translated_stability"].min() < 0.7


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("hint", ["labels", "features"])
def test_a_hint_settles_a_symmetric_shape(hint, seed):
    parts, rng = list(pair((90, 60, 30), (30, 60, 90), seed, EQUILATERAL)), np.random.default_rng(seed)
    for side, part in enumerate(parts):
        part.obs["known"] = part.obs["type"].where(np.arange(part.n_obs) % 15 == 0)
        markers = (np.eye(3)[part.obs["type"].cat.codes] + 0.4 * rng.normal(size=(part.n_obs, 3))) * 0.1**side
        parts[side] = ad.AnnData(markers, obs=part.obs, obsm={"own": part.X})
        parts[side].var_names = [f"{'gp'[side]}{j}" for j in range(3)]
    options = {"label_key": "known"} if hint == "labels" else {"shared": {f"g{j}": f"p{j}" for j in range(3)}}
    cf.tl.translate(*parts, use_rep="own", **options)
    assert worst_accuracy(*parts, space="own") > 0.9
    assert not parts[0].uns["translated"]["ambiguous"]


def test_a_labelled_type_that_the_target_lacks_is_flagged():
    source, target = pair(other=(60, 60, 0))
    cf.tl.translate(source, target, label_key="type")
    assert np.isfinite(source.obsm["X_translated"]).all()
    assert source.obs["translated_matched"][120:].max() == 0 < source.obs["translated_matched"][:120].median() - 0.5


def test_the_form_of_the_input_changes_nothing(halves):
    source, target = (half[:300].copy() for half in halves)
    truth = cf.tl.translate(source, target, copy=True).obsm["X_translated"]
    assert "X_translated" not in source.obsm
    order, tolerance = np.random.default_rng(0).permutation(300), 0.02 * truth.std()
    shuffled = cf.tl.translate(source[order], target[order[::-1]], copy=True)
    np.testing.assert_allclose(shuffled.obsm["X_translated"], truth[order], atol=tolerance)
    for convert in (lambda x: x.toarray().astype(int), sparse.csc_matrix):
        view = ad.AnnData(convert(source.X))[:]
        cf.tl.translate(view, ad.AnnData(convert(target.X)))
        np.testing.assert_allclose(view.obsm["X_translated"], truth, atol=tolerance)


@pytest.mark.parametrize("unit", [1e-6, 1e6])
def test_units_change_nothing(unit):
    source, target = pair()
    truth = cf.tl.translate(source, target, copy=True).obsm["X_translated"]
    source.X, target.X = source.X * unit, target.X / unit
    cf.tl.translate(source, target)
    np.testing.assert_allclose(source.obsm["X_translated"] * unit, truth, atol=0.05)


def test_topic_scores_in_whole_numbers_are_not_taken_for_counts():
    source, target = pair()
    target.X = np.rint(1000 * (target.X - target.X.min()) + 400)
    cf.tl.translate(source, target)
    assert worst_accuracy(source, target) > 0.95


def test_cells_beyond_the_sample_are_matched_in_linear_memory(monkeypatch):
    source, target = pair((2000, 1000, 500), (1000, 500, 250))
    source.X = np.exp(source.X / 5)
    monkeypatch.setattr(cf.settings, "memory_budget", 3500 * 1750)
    cf.tl.translate(source, target)
    assert worst_accuracy(source, target) > 0.9


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("values", [np.ones((20, 4)), np.arange(5.0)[:, None] / 3, np.eye(6)[np.arange(30) % 3] - 0.5])
def test_degenerate_shapes_give_finite_results(values):
    for source, target in ((ad.AnnData(values), pair()[1]), (pair()[0], ad.AnnData(values))):
        cf.tl.translate(source, target, joint=True)
        assert all(np.isfinite(result).all() for result in source.obsm.values())


def test_the_result_and_its_coupling_survive_files_and_reordering(tmp_path):
    parts, state = pair(), np.random.get_state()[1].copy()  # noqa: NPY002
    cf.tl.translate(*parts, use_rep=("X", None), rho=(1, None), impute=True, key_added="X_other")
    for side, part in enumerate(parts):
        part[::-1].copy().write_h5ad(tmp_path / f"{side}.h5ad")
    source, target = (ad.read_h5ad(tmp_path / f"{side}.h5ad") for side in (0, 1))
    coupling = cf.get.coupling([source, target], "other", "source", "target")
    np.testing.assert_allclose(coupling.barycenters(target.X), parts[0].obsm["X_other"][::-1], atol=1e-3)
    assert source.uns["other"]["epsilon"] == parts[0].uns["other"]["epsilon"] > 0
    assert np.array_equal(np.random.get_state()[1], state)  # noqa: NPY002


def test_one_target_serves_several_sources_and_translates_back():
    (first, target), second = pair(), pair()[0][::2].copy()
    cf.tl.translate(first, target, joint=True)
    before = state_of(target)
    cf.tl.translate(second, target)
    assert state_of(target) == before
    with pytest.raises(ValueError, match="another key_added"):
        cf.tl.translate(target, first)
    back = pair()[1]
    cf.tl.translate(back, first)
    for source, other in ((first, target), (second, target), (back, first)):
        coupling = cf.get.coupling([source, other], "translated", "source", "target")
        np.testing.assert_allclose(coupling.barycenters(other.X), source.obsm["X_translated"], atol=1e-3)


def test_a_copy_holds_its_coupling_and_the_target_may_be_a_view_of_a_file(tmp_path):
    source, target = pair()
    target.write_h5ad(tmp_path / "atlas.h5ad")
    view = ad.read_h5ad(tmp_path / "atlas.h5ad", backed="r")[5:]
    cf.tl.translate(source, view)
    copied = cf.tl.translate(pair()[0], view, copy=True)
    assert view.is_view
    for data in (source, copied, [copied, view]):
        coupling = cf.get.coupling(data, "translated", "source", "target")
        np.testing.assert_allclose(coupling.barycenters(target.X[5:]), source.obsm["X_translated"], atol=1e-3)
    with pytest.raises(ValueError, match="not renamed, dropped or repeated"):
        cf.get.coupling([source, target[:-5]], "translated", "source", "target")


def test_balanced_labels_hold_when_only_a_sample_of_the_cells_is_refined(monkeypatch):
    monkeypatch.setattr("cellferry.steps._gromov._SAMPLE", 50)
    source, target = pair((60, 60, 60), (60, 60, 60))
    for part in (source, target):
        part.obs["known"] = ["rare", *part.obs["type"][1:]]
    cf.tl.translate(source, target, label_key="known", rho=None, max_iter=20)
    assert source.uns["translated"]["converged"]
    np.testing.assert_allclose(source.obsm["X_translated"][0], target.X[0], atol=1e-3)


def test_a_near_linear_plan_reports_the_pairs_that_it_kept(monkeypatch):
    monkeypatch.setattr("cellferry.steps._gromov._SAMPLE", 200)
    monkeypatch.setattr("cellferry.ot._near_linear._FEWEST_PARTNERS", 200)
    monkeypatch.setattr("cellferry.ot._near_linear._ERROR", 1)
    monkeypatch.setattr(cf.settings, "near_linear_above", 1)
    source, target = pair((300, 300, 300), (300, 300, 300))
    cf.tl.translate(source, target, epsilon=0.05)
    assert cf.get.coupling(source, "translated", "source", "target").convergence.pairs_kept < 1
    assert worst_accuracy(source, target) > 0.95


def test_two_modalities_of_a_mudata():
    mudata = pytest.importorskip("mudata")
    mdata = mudata.MuData(dict(zip(("atac", "rna"), pair(), strict=True)))
    copied = cf.tl.translate("atac", "rna", mdata=mdata, copy=True)
    assert worst_accuracy(copied["atac"], copied["rna"]) > 0.95
    assert "X_translated" not in mdata["atac"].obsm
    with pytest.raises(KeyError, match="'protein' is not in mdata"):
        cf.tl.translate("protein", "rna", mdata=mdata)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"shared": True}, "share no var_names"),
        ({"shared": ["absent"]}, "lack 'absent'"),
        ({"impute": ["absent"]}, "lack 'absent'"),
        ({"alpha": 0.5}, "needs shared"),
        ({"label_key": "absent"}, "not in obs"),
        ({"use_rep": "X_translated"}, "overwrite"),
        ({"use_rep": ("X",)}, "has two"),
        ({"use_rep": ["X", "X"]}, "pass a tuple"),
        ({"impute": None}, "True, False or names"),
        ({"shared": None}, "True, False or names"),
        ({"epsilon": 0}, "epsilon must be positive"),
        ({"rho": -1}, "rho must be"),
        ({"n_starts": 0}, "n_starts"),
        ({"device": "tpu"}, "device"),
    ],
)
def test_a_failed_call_is_explained_and_changes_nothing(options, message):
    source, target = pair()
    before = state_of(source), state_of(target)
    with pytest.raises((KeyError, ValueError), match=message):
        cf.tl.translate(source, target, joint=True, **options)
    assert (state_of(source), state_of(target)) == before


def test_an_unconverged_solve_warns(halves):
    source, target = (half[:200].copy() for half in halves)
    with pytest.warns(cf.ot.ConvergenceWarning, match="max_iter"):
        cf.tl.translate(source, target, max_iter=1, tol=1e-6)
    assert not source.uns["translated"]["converged"]


def test_gw_projects_batches_of_different_features_into_the_reference():
    batches = {name: modality((60, 50, 40), width, width) for name, width in (("a", 12), ("b", 15), ("c", 20))}
    cf.TransportCorrection(matching="gw", reference="b").fit(batches)
    np.testing.assert_allclose(batches["b"].obsm["X_transport"], batches["b"].X)
    assert min(worst_accuracy(batches[name], batches["b"], "X_transport") for name in "ac") > 0.95


@pytest.mark.parametrize("through", ["genes", "cost"])
def test_fgw_uses_what_the_batches_share(through):
    parts = []
    for part in pair((90, 60, 30), (30, 60, 90), centres=EQUILATERAL):
        markers = ad.AnnData(np.eye(3)[part.obs["type"].cat.codes] - 0.5, obs=part.obs)
        parts.append(ad.concat([part, markers], axis=1, merge="same"))
    options = {"cost": {0: cdist(parts[0].X[:, -3:], parts[1].X[:, -3:])}} if through == "cost" else {}
    cf.tl.transport_correct(parts, matching="fgw", reference=1, **options)
    assert worst_accuracy(*parts, "X_transport") > 0.95


@pytest.mark.parametrize("matching", ["gw", "fgw"])
def test_the_stored_coupling_of_one_anndata_is_the_one_that_was_used(matching):
    adata = modality((120, 100, 80), 12, 0)
    adata.obs["batch"] = np.tile(["a", "b"], 150)
    cf.tl.transport_correct(adata, "batch", matching=matching, reference="b")
    coupling = cf.get.coupling(adata, "transport", "a", "b")
    np.testing.assert_allclose(coupling.barycenters(adata.X[1::2]), adata.obsm["X_transport"][::2], atol=0.01)


@pytest.mark.parametrize("options", [{"matching": "gw", "mass": 0.5}, {"matching": "exact", "alpha": 0.5}])
def test_options_of_another_matching_are_refused(options):
    with pytest.raises(ValueError, match="be set with"):
        cf.tl.transport_correct(list(pair()), **options)


def with_a_private_type(size):
    """A fourth type, last in the source, that the target lacks."""
    centres, parts = np.array([[0, 0, 0], [9, 0, 0], [0, 14, 0], [3, 3, 22]]), []
    for seed, (sizes, width) in enumerate([((60, 45, 30, size), 8), ((60, 45, 30), 12)]):
        rng, kinds = np.random.default_rng(seed), np.repeat(np.arange(len(sizes)), sizes)
        cells = (centres[kinds] + rng.normal(size=(len(kinds), 3))) @ np.linalg.qr(rng.normal(size=(width, 3)))[0].T
        parts.append(ad.AnnData(cells + 0.1 * rng.normal(size=cells.shape)))
    return parts


@pytest.mark.parametrize("size", [8, 25, 60])
def test_an_unlabelled_type_that_the_target_lacks_is_left_out(size):
    source, target = with_a_private_type(size)
    cf.tl.translate(source, target)
    matched, kinds = source.obs["translated_matched"].to_numpy(), np.repeat(np.arange(3), (60, 45, 30))
    assert matched[-size:].mean() < 0.2 < 0.8 < matched[:-size].mean()
    assert np.mean(kinds[cdist(source.obsm["X_translated"][:-size], target.X).argmin(1)] == kinds) > 0.95


def test_an_abundant_type_with_few_counterparts_counts_as_matched():
    source, target = modality((240, 30, 30), 12, 0), modality((30, 30, 120), 15, 1)
    cf.tl.translate(source, target)
    cf.tl.transport_correct([source, target], matching="gw", reference=1)
    assert (
        source.obs.groupby("type", observed=True)[["translated_matched", "transport_matched"]].median().min(axis=None)
        > 0.7
    )


@pytest.mark.parametrize("rho", [None, (None, 1)], ids=str)
def test_without_rho_every_cell_has_the_same_mass(rho):
    rows, columns = cf.Translation(rho=rho).fit(*pair((70, 60, 50), (40, 50, 60))).coupling_.marginals
    for masses in (rows, columns) if rho is None else (rows,):
        assert np.abs(masses - 1 / len(masses)).sum() < 0.01


def test_labels_that_leave_no_room_are_refused_at_once():
    source, target = pair((90, 60, 30), (30, 60, 90))
    with pytest.raises(ValueError, match="33% of the cells have no place"):
        cf.tl.translate(source, target, label_key="type", rho=None)
    with pytest.raises(ValueError, match="no label in common"):
        cf.tl.transport_correct([source[:90].copy(), target[30:].copy()], matching="gw", label_key="type")
    cf.tl.translate(*pair(), label_key="type", rho=None)
