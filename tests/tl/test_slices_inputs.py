"""Input as users have it, and what can be done with a stored alignment."""

import anndata as ad
import numpy as np
import pandas as pd
import pytest
from helpers import state_of
from scipy import sparse
from tissues import error, expression, grid, scattered, section, series, turned

import cellferry as cf
from cellferry.steps._slices.partners import Candidates

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


@pytest.fixture(scope="module")
def done():
    return cf.tl.align_slices(series(), "slice", copy=True)


def plan_of(adata, source="a", target="b"):
    names = [adata.obs_names[adata.obs["slice"] == name] for name in (source, target)]
    table = pd.DataFrame(cf.get.coupling(adata, "slices", source, target).to_dense(), *names)
    return table.sort_index().sort_index(axis=1)


def test_row_order_and_the_given_pose_change_nothing(done):
    other = series()[::-1].copy()
    last = (other.obs["slice"] != "a").to_numpy()
    other.obsm["spatial"][last] = turned(other.obsm["spatial"][last], 33) + 1e6
    cf.tl.align_slices(other, "slice")
    np.testing.assert_allclose(other.obsm["spatial_aligned"][::-1], done.obsm["spatial_aligned"], atol=1e-4)
    np.testing.assert_allclose(plan_of(other), plan_of(done), atol=1e-5)


@pytest.mark.parametrize(
    ("labels", "kind"),
    [
        (["s1", "s2", "s10"], object),
        (["s1", "s2", "s10"], "category"),
        (["-0.3", "-0.25", "0.1"], "category"),
        ([2, 10, 30], int),
        (["top", "mid/dle", "bottom"], pd.CategoricalDtype(["unused", "top", "mid/dle", "bottom"])),
    ],
)
def test_slices_are_ordered_by_label(labels, kind):
    adata = series(labels, n=200)
    adata.obs["slice"] = adata.obs["slice"].astype(kind)
    cf.tl.align_slices(adata, "slice")
    assert list(adata.uns["slices"]["names"]) == [str(label) for label in labels]
    assert error(adata) < 0.03


def test_a_dict_keeps_its_order_and_may_differ_in_genes(done):
    parts = {new: series()[done.obs["slice"] == old].copy() for new, old in zip("zyx", "abc", strict=True)}
    parts["y"] = parts["y"][:, :2:-1].copy()
    cf.tl.align_slices(parts)
    assert list(parts["x"].uns["slices"]["names"]) == ["z", "y", "x"]
    assert max(map(error, parts.values())) < 0.02
    assert cf.get.coupling(parts, "slices", "y", "x").shape == (430, 460)
    assert cf.tl.consensus_slice(parts).shape == (400, 17)


def test_sparse_counts_integer_coordinates_and_backed_files(tmp_path):
    adata = series(("a", "b"))
    adata.X = sparse.csr_matrix(np.random.default_rng(0).poisson(3 * np.exp(adata.X)))
    adata.obsm["spatial"], adata.obsm["truth"] = (
        np.rint(1e4 * adata.obsm["spatial"]).astype(int),
        1e4 * adata.obsm["truth"],
    )
    adata.write_h5ad(tmp_path / "in.h5ad")
    backed, before = ad.read_h5ad(tmp_path / "in.h5ad", backed="r"), state_of(adata)
    cf.tl.align_slices(backed, "slice")
    cf.tl.align_slices(view := adata[:], "slice")
    assert state_of(adata) == before
    assert error(view) < 200
    np.testing.assert_allclose(backed.obsm["spatial_aligned"], view.obsm["spatial_aligned"])


def test_stray_spots_repeated_positions_and_a_depth():
    truth = np.repeat(grid(15), 20, axis=0)
    depth = np.random.default_rng(0).uniform(0, 0.01, len(truth))
    pair = [section(scattered(500, 0)), section(truth, np.column_stack([turned(truth, 50), depth]), 1)]
    pair[0].obsm["spatial"][0] = 1e4
    cf.tl.align_slices(pair)
    assert error(pair[1]) < 0.02
    np.testing.assert_array_equal(pair[1].obsm["spatial_aligned"][:, 2], depth)
    assert np.isfinite(cf.tl.consensus_slice(pair).X).all()


def test_one_extreme_spot_changes_little(done):
    adata = series()
    adata.X[3] *= 1e4
    cf.tl.align_slices(adata, "slice")
    assert error(adata) < 0.005
    assert np.abs(adata.obs["slices_matched"] - done.obs["slices_matched"]).mean() < 0.02


def test_the_device_reaches_the_search_for_partners(monkeypatch):
    asked = []

    def on_the_cpu(x, y, k, device):
        asked.append(device)
        return cf.ot.nearest_neighbors(x, y, k=k)

    monkeypatch.setattr("cellferry.steps._slices.partners.nearest_neighbors", on_the_cpu)
    for first, second in ((grid(12), grid(12) + 0.01), (scattered(14, 0), scattered(300, 1))):
        tree, kernel = (Candidates.of(first, second, 0.1, device) for device in ("cpu", "cuda"))
        np.testing.assert_array_equal(kernel.distances.toarray(), tree.distances.toarray())
        np.testing.assert_array_equal(np.concatenate(kernel.overlapping), np.concatenate(tree.overlapping))
    assert asked == ["cuda"] * 4


def renamed(names):
    return lambda part: setattr(part, "var_names", names)


def placed(change):
    return lambda part: part.obsm.update(spatial=change(part.obsm["spatial"]))


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (renamed([f"other{j}" for j in range(20)]), "no shared genes"),
        (renamed(["Gene0", *(f"GENE{j}" for j in range(1, 20))]), "differ in case"),
        (renamed(["Gene0", *(f"ENSG{j:011}" for j in range(19))]), "Ensembl"),
        (renamed(["Gene1", *(f"Gene{j}" for j in range(1, 20))]), "'Gene1' are listed twice"),
        (lambda part: part.X.fill(0.5), "varies in both"),
        (lambda part: part.obsm.pop("spatial"), "spatial_key"),
        (placed(lambda p: np.where(p == p.max(), np.nan, p)), "non-finite"),
        (placed(lambda p: np.where(p == p.max(), np.inf, p)), "non-finite"),
        (placed(lambda p: 0 * p), "slice '1' has 1 distinct"),
        (placed(lambda p: p[:, [0, 0]]), "on a line"),
        (placed(lambda p: np.column_stack([p, p[::-1, 0]])), "volume"),
    ],
)
def test_bad_input_is_named_and_changes_nothing(spoil, message):
    pair = [section(scattered(100, 0)), section(scattered(100, 1), seed=1)]
    spoil(pair[1])
    before = list(map(state_of, pair))
    with pytest.raises((ValueError, KeyError), match=message):
        cf.tl.align_slices(pair)
    assert list(map(state_of, pair)) == before


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"slice_key": None}, "only one slice"),
        ({"reference": "z"}, "not one of the slices"),
        ({"transform": "warp"}, "transform must be"),
        ({"pairing": "star"}, "pairing must be"),
        ({"rho": None}, "rho must be"),
        ({"alpha": 2}, "alpha must be"),
        ({"spatial_key": "spatial_aligned"}, "overwrite"),
        ({"key_added": "spatial"}, "keep images"),
    ],
)
def test_bad_options_are_named(done, options, message):
    with pytest.raises((ValueError, KeyError), match=message):
        cf.tl.align_slices(done, **{"slice_key": "slice"} | options)


def test_a_warp_survives_a_file_reordering_and_subsetting(tmp_path):
    adata = cf.tl.align_slices(series(), "slice", transform="nonrigid", copy=True)
    cf.tl.stack_slices(adata)
    adata.write_h5ad(tmp_path / "out.h5ad")
    back = ad.read_h5ad(tmp_path / "out.h5ad")[::-1].copy()
    pd.testing.assert_frame_equal(
        plan_of(back, "c", "b"), plan_of(adata, "c", "b"), check_index_type=False, check_column_type=False
    )
    last = back[back.obs["slice"] == "c"]
    np.testing.assert_allclose(cf.tl.transform_points(last, last.obsm["spatial"], "c"), last.obsm["spatial_aligned"])
    cf.tl.stack_slices(last, z=3)
    assert set(last.obsm["spatial_aligned_3d"][:, 2]) == {6}
    with pytest.raises(ValueError, match="dropped"):
        cf.get.coupling(back[100:], "slices", "a", "b")


@pytest.mark.parametrize(
    ("z", "heights"), [(10, [0, 10, 20]), ([5, 1, 2], [5, 1, 2]), ({"c": 3, "a": 1, "b": 2}, [1, 2, 3])]
)
def test_a_stack_has_the_heights_asked_for(done, z, heights):
    stack = cf.tl.stack_slices(done, z=z, copy=True).obsm["spatial_aligned_3d"]
    np.testing.assert_array_equal(stack[:, :2], done.obsm["spatial_aligned"])
    np.testing.assert_array_equal(stack[:, 2], done.obs["slice"].map(dict(zip("abc", heights, strict=True))))
    with pytest.raises(ValueError, match="a height for each"):
        cf.tl.stack_slices(done, z={"a": 0})


def test_a_new_alignment_drops_the_old_stack_and_another_key_keeps_it(done):
    adata = cf.tl.stack_slices(done, copy=True)
    cf.tl.align_slices(adata, "slice", key_added="again", spatial_key="spatial_aligned")
    assert error(adata, "again_aligned") < 0.02
    assert "spatial_aligned_3d" in adata.obsm
    cf.tl.align_slices(adata, "slice", reference="b")
    assert "spatial_aligned_3d" not in adata.obsm


def test_the_consensus_is_less_noisy_than_a_slice_and_counts_its_sources(done):
    centre, first = cf.tl.consensus_slice(done), done[done.obs["slice"] == "a"]
    assert list(centre.obs_names) == list(first.obs_names)
    np.testing.assert_array_equal(centre.obsm["spatial"], first.obsm["spatial"])
    x = first.obsm["truth"][:, 0]
    assert centre.obs["n_slices"][x < 0.03].mean() == pytest.approx(1, abs=0.1)
    assert centre.obs["n_slices"][x > 0.4].mean() == pytest.approx(3, abs=0.3)
    clean = expression(first.obsm["truth"])
    assert np.mean((centre.X - clean)[x > 0.4] ** 2) < 0.6 * np.mean((first.X - clean) ** 2)
    np.testing.assert_allclose(cf.tl.consensus_slice(done[::-1]).X[::-1], centre.X, atol=1e-4)


def test_the_consensus_names_a_slice_that_it_cannot_reach():
    parts = [section(scattered(600, k, 0.6 * k), seed=k) for k in range(3)]
    cf.tl.align_slices(parts)
    with pytest.warns(UserWarning, match="leaves out '2'"):
        assert cf.tl.consensus_slice(parts).obs["n_slices"].max() < 2.01
    assert cf.tl.consensus_slice(parts, reference=1).obs["n_slices"].mean() > 1.7


def test_a_barycenter_on_listed_pairs_equals_one_on_all_if_all_are_listed():
    spaces = [scattered(25, seed) for seed in range(2)]
    features, everything = [expression(space) for space in spaces], [sparse.csr_matrix(np.ones((25, 25)))] * 2
    listed = cf.ot.gromov_barycenter(spaces, features, supports=everything, alpha=0.2)
    np.testing.assert_allclose(
        listed.features, cf.ot.gromov_barycenter(spaces, features, alpha=0.2).features, atol=0.05
    )
    with pytest.raises(ValueError, match="supports"):
        cf.ot.gromov_barycenter(spaces, features, supports=everything[:1])
