"""The default method gives the right biology."""

import numpy as np
import pytest
from helpers import assert_integrated, blobs, overlap, same_share
from sklearn.neighbors import KNeighborsClassifier

import cellferry as cf


def corrected(adata, **options):
    cf.tl.transport_correct(adata, "batch", **options)
    return adata.obsm["X_transport"]


@pytest.mark.parametrize("refine", [True, False])
def test_real_cells_mix_and_keep_their_types_and_neighbours(refine):
    adata = cf.datasets.kang()
    cf.tl.transport_correct(adata, "condition", refine=refine)
    before, after, obs = adata.obsm["transport_input"], adata.obsm["X_transport"], adata.obs
    assert same_share(before, obs["condition"]).mean() > 0.9
    assert same_share(after, obs["condition"]).mean() < (0.6 if refine else 0.7)
    assert same_share(after, obs["cell_type"]).mean() > same_share(before, obs["cell_type"]).mean() - 0.03
    kept = np.mean(
        [overlap(before[rows], after[rows]) for rows in obs.groupby("condition", observed=True).indices.values()]
    )
    assert kept > 0.9
    record = adata.uns["transport"]
    assert record["neighbors_kept"] == pytest.approx(kept, abs=0.015)
    assert record["mixing_after"] == pytest.approx(2 * (1 - same_share(after, obs["condition"]).mean()), abs=0.04)
    assert (obs["transport_matched"] > 0.5).mean() > 0.85


def test_a_real_type_that_one_batch_lacks_stays_apart_and_is_flagged():
    adata = cf.datasets.kang()
    is_b = adata.obs["cell_type"].str.startswith("B")
    adata = adata[~(is_b & (adata.obs["condition"] == "control"))].copy()
    cf.tl.transport_correct(adata, "condition")
    is_b = is_b[adata.obs_names].to_numpy()
    assert same_share(adata.obsm["X_transport"], is_b)[is_b].mean() > 0.9
    assert adata.obs["transport_matched"][is_b].median() < 0.1 < 0.7 < adata.obs["transport_matched"][~is_b].median()


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("shift", [0, 0.35, 1.5])
@pytest.mark.parametrize("sizes", [((100, 100, 100),) * 3, ((600, 600, 600), (20, 20, 20))])
def test_weak_and_overwhelming_batch_effects(sizes, shift, seed):
    adata = blobs(sizes, shift=shift, seed=seed)
    assert_integrated(corrected(adata), adata.obs)


@pytest.mark.parametrize("seed", range(3))
def test_opposite_compositions(seed):
    adata = blobs(((240, 30, 30), (30, 30, 240)), seed=seed)
    assert_integrated(corrected(adata), adata.obs)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("reference", [None, "b0", "b1"])
def test_a_private_type_near_a_shared_one(seed, reference):
    adata = blobs(((100, 100, 100, 0), (80, 80, 80, 60)), seed=seed)
    points, private = corrected(adata, reference=reference), (adata.obs["type"] == "t3").to_numpy()
    assert same_share(points, private)[private].mean() > 0.95
    assert adata.obs["transport_matched"][private].max() < 0.2 < 0.8 < adata.obs["transport_matched"][~private].mean()
    assert_integrated(points[~private], adata.obs[~private])


def test_a_private_type_too_rare_for_the_anchors():
    adata = blobs(((5000, 5000, 5000, 0), (200, 200, 200, 25)), genes=40)
    points, private = corrected(adata), (adata.obs["type"] == "t3").to_numpy()
    ideal = blobs(((5000, 5000, 5000, 0), (200, 200, 200, 25)), genes=40, shift=0).X
    assert same_share(points, private)[private].mean() > same_share(ideal, private)[private].mean() - 0.05
    assert adata.obs["transport_matched"][private].mean() < 0.2 < 0.8 < adata.obs["transport_matched"][~private].mean()


def test_a_sorted_batch_of_a_type_that_no_other_has_stays_apart():
    adata = blobs(((150, 150, 0), (150, 150, 0), (0, 0, 150)))
    assert_integrated(corrected(adata), adata.obs)
    assert adata.obs["transport_matched"][adata.obs["batch"] == "b2"].max() < 0.1


@pytest.mark.parametrize("sizes", [((300, 0), (0, 200)), ((300, 0), (100, 0), (0, 200))])
def test_batches_of_one_type_each_are_not_merged(sizes):
    adata = blobs(sizes, shift=0.05)
    with pytest.warns(UserWarning, match="No cell of .* has a match"):
        assert same_share(corrected(adata), adata.obs["type"]).min() == 1


def test_batches_of_one_and_the_same_type_are_mixed():
    adata = blobs(((300,), (200,)), shift=0.15)
    assert_integrated(corrected(adata), adata.obs)


def test_batches_linked_only_through_a_third():
    adata = blobs(((200, 0), (0, 200), (100, 100)))
    assert_integrated(corrected(adata), adata.obs)


def test_a_noisier_batch_is_evened_out():
    adata = blobs(shift=0)
    noisy = (adata.obs["batch"] == "b1").to_numpy()
    adata.X[noisy] += np.random.default_rng(0).normal(0, 0.15, adata.X[noisy].shape)
    coarse, fine = (same_share(corrected(adata, refine=refine), noisy)[noisy].mean() for refine in (False, True))
    assert abs(fine - noisy.mean()) < abs(coarse - noisy.mean()) / 2


def test_the_reference_stays_and_otherwise_batches_meet_in_the_middle():
    adata = blobs(((100, 100, 100),) * 2)
    first = (adata.obs["batch"] == "b0").to_numpy()
    moves = corrected(adata) - adata.obsm["transport_input"]
    assert np.linalg.norm(moves.mean(0)) < 0.1 * np.linalg.norm(moves[first].mean(0))
    np.testing.assert_array_equal(corrected(adata, reference="b0")[first], adata.obsm["transport_input"][first])
    assert_integrated(adata.obsm["X_transport"], adata.obs)


def test_many_tiny_batches():
    adata = blobs([(4, 4, 4)] * 60)
    with pytest.warns(UserWarning, match="fewer than 15 cells"):
        assert_integrated(corrected(adata), adata.obs)


def test_labels_keep_types_apart_that_would_be_taken_for_one():
    adata = blobs(((100, 100, 100, 0), (0, 100, 100, 100)))
    adata.obs["known"] = adata.obs["type"].where(np.arange(adata.n_obs) % 10 > 0)
    points = corrected(adata, label_key="known")
    assert_integrated(points, adata.obs)
    rows, columns = adata.obsp["transport_coupling"].nonzero()
    known = adata.obs["known"].cat.codes.to_numpy()
    assert not ((known[rows] != known[columns]) & (known[rows] >= 0) & (known[columns] >= 0)).any()
    assert (known[rows] < 0).any()


@pytest.mark.parametrize("sizes", [((100, 100, 100),) * 3, ((900, 900, 900), (30, 30, 30))])
def test_the_coupling_joins_like_cells_of_different_batches(sizes):
    adata = blobs(sizes)
    corrected(adata)
    graph, obs = adata.obsp["transport_coupling"], adata.obs
    rows, columns = graph.nonzero()
    assert (obs["batch"].to_numpy()[rows] != obs["batch"].to_numpy()[columns]).all()
    assert (obs["type"].to_numpy()[rows] == obs["type"].to_numpy()[columns]).all()
    np.testing.assert_allclose(graph.sum(1).A1, obs["transport_matched"], atol=1e-5)
    assert obs["transport_matched"].between(0, 1).all()
    assert obs["transport_matched"].mean() > 0.8


@pytest.mark.parametrize("options", [{}, {"reference": "b1"}, {"use_rep": "X", "refine": False}, {"matching": "exact"}])
def test_a_known_gene_shift_is_removed(options):
    adata = blobs(((100, 100, 100),) * 2, shift=0)
    clean, shifted = adata.X.copy(), (adata.obs["batch"] == "b0").to_numpy()
    adata.X[shifted, :10] += 1
    given = adata.X.copy()
    corrected(adata, write_genes=True, **options)
    layer = adata.layers["transport"]
    np.testing.assert_array_equal(adata.X, given)
    for kind in adata.obs["type"].unique():
        own = (adata.obs["type"] == kind).to_numpy()
        assert np.abs(layer[own & shifted].mean(0) - layer[own & ~shifted].mean(0)).max() < 0.15
    assert np.corrcoef(layer[:, 10:].ravel(), clean[:, 10:].ravel())[0, 1] > 0.9
    if "reference" in options:
        np.testing.assert_allclose(layer[~shifted], given[~shifted], atol=1e-5)


@pytest.mark.parametrize("kind", ["B", "NK"])
@pytest.mark.parametrize("condition", ["control", "stimulated"])
def test_a_sorted_batch_of_real_cells_stays_on_its_type(kind, condition):
    adata = cf.datasets.kang()
    own = (adata.obs["cell_type"] == kind) & (adata.obs["condition"] == condition) & (np.arange(3000) % 2 == 1)
    atlas, query = adata[(adata.obs["condition"] == "control") & ~own].copy(), adata[own].copy()
    cf.tl.transport_correct([atlas, query])
    votes = KNeighborsClassifier(15).fit(atlas.obsm["X_transport"], atlas.obs["cell_type"])
    assert (votes.predict(query.obsm["X_transport"]) == kind).mean() > 0.8


@pytest.mark.parametrize("blank", [np.nan, "Unknown"])
def test_a_labelled_reference_and_an_unlabelled_query(blank):
    adata = cf.datasets.kang()
    adata.obs["known"] = adata.obs["cell_type"].astype(object).where(adata.obs["condition"] == "control", blank)
    cf.tl.transport_correct(adata, "condition", label_key="known")
    assert same_share(adata.obsm["X_transport"], adata.obs["condition"]).mean() < 0.62
    assert adata.obs["transport_matched"].mean() > 0.8


def test_a_few_dozen_real_cells_of_a_small_batch_stay_apart_while_the_type_beside_theirs_mixes():
    kang, purities, own_batch, matched = cf.datasets.kang(), [], [], []
    stimulated, private = (kang.obs["condition"] == "stimulated").values, (kang.obs["cell_type"] == "CD16 Mono").values
    for quarter in range(4):
        kept = np.where(stimulated, np.arange(3000) % 4 == quarter, ~private)
        adata, is_small, own = kang[kept].copy(), stimulated[kept], private[kept]
        cf.tl.transport_correct(adata, "condition")
        before = same_share(adata.obsm["transport_input"][is_small], own[is_small])[own[is_small]].mean()
        purities.append(same_share(adata.obsm["X_transport"], own)[own].mean() / before)
        beside = (adata.obs["cell_type"] == "CD14 Mono").values
        own_batch.append(same_share(adata.obsm["X_transport"], is_small)[beside & is_small].mean())
        matched.append((adata.obs["transport_matched"][beside] > 0.5).mean())
    assert np.mean(purities) > 0.5
    assert np.mean(matched) > 0.9
    assert np.mean(own_batch) < 0.4  # 0.99 before, and 0.19 if evenly mixed


def test_a_small_batch_of_all_types_with_a_narrower_range_is_not_taken_for_a_sorted_one():
    adata = cf.datasets.kang()
    cf.tl.transport_correct(adata, "condition")
    points, is_small = adata.obsm["X_transport"].copy(), np.arange(len(adata)) % 7 == 0
    points[is_small] *= 0.7
    adata.obsm["pcs"], adata.obs["batch"] = points, is_small
    assert same_share(corrected(adata, use_rep="pcs"), is_small)[is_small].mean() < 0.35


def sorted_beside(kind, lacking):
    """Half of the control cells of one real type as a batch, beside the other control cells less those `lacking`."""
    adata = cf.datasets.kang()
    adata = adata[adata.obs["condition"] == "control"].copy()
    own = adata.obs["cell_type"].str.startswith(kind).values & (np.arange(len(adata)) % 2 == 1)
    adata.obs["batch"] = np.where(own, "sorted", "whole")
    kept = own | ~adata.obs["cell_type"].isin(lacking).values
    return adata[kept].copy(), own[kept]


def test_a_sorted_batch_on_its_own_type_is_not_flagged():
    adata, own = sorted_beside("B", [])
    corrected(adata)
    assert (adata.obs["transport_matched"][own] > 0.5).mean() > 0.7


def test_a_sorted_batch_of_a_real_type_that_the_others_lack_is_not_put_on_another():
    adata, own = sorted_beside("B", ["B", "B Activated"])
    assert same_share(corrected(adata), own)[own].mean() > 0.9
    assert adata.obs["transport_matched"][own].median() < 0.2


def test_a_sorted_reference_stays_still_and_the_others_come_to_it():
    adata = blobs(((300, 300, 300), (0, 80, 0)))
    points, is_sorted = corrected(adata, reference="b1"), (adata.obs["batch"] == "b1").to_numpy()
    np.testing.assert_allclose(points[is_sorted], adata.obsm["transport_input"][is_sorted], atol=1e-5)
    assert_integrated(points, adata.obs)
