"""Known transforms are recovered, and doubtful fits are loud."""

import pickle
import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from public_data import cached_or_skipped
from tissues import error, expression, grid, scattered, section, series, turned

import cellferry as cf
from cellferry.ot import ConvergenceWarning

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def aligned(fixed, truth, moved, **options):
    """The second slice after alignment, and its row of the table."""
    pair = [section(fixed), section(truth, moved, 1)]
    row = cf.SliceAlignment(**options).fit(pair).pairs_.iloc[0]
    np.testing.assert_array_equal(pair[0].obsm["spatial_aligned"], fixed)
    return pair[1], row


@settings(max_examples=8)
@given(st.floats(-179, 179), st.sampled_from([1e-6, 0.5, 1, 1000]), st.sampled_from([0, 0.4]))
def test_any_rotation_units_and_overlap(degrees, unit, shift):
    truth = scattered(500, 1, shift)
    result, row = aligned(scattered(900, 0), truth, unit * (turned(truth, -degrees) + 40))
    assert error(result) < 0.02
    assert abs((row["degrees"] - degrees + 180) % 360 - 180) < 2
    assert row["scale"] * unit == pytest.approx(1, abs=1e-9 if unit == 1 else 0.03)
    assert row["overlap"] == pytest.approx(1 - shift, abs=0.1)
    assert row["converged"]
    assert not row["reflected"]


@pytest.mark.parametrize("degrees", [90, 180])
def test_a_square_grid_of_gradients_in_other_units(degrees):
    pair = [section(grid(15))[:, :2].copy(), section(grid(15), 1000 * turned(grid(15), degrees), 1)[:, :2].copy()]
    for part in pair:
        part.X = np.rint(part.obsm["truth"] * [14, 28])
    cf.tl.align_slices(pair)
    assert error(pair[1]) < 0.005
    assert pair[1].uns["slices"]["pairs"]["units"][0] == "spacing"
    np.testing.assert_array_equal(cf.get.coupling(pair, "slices", 0, 1).to_dense().argmax(1), np.arange(225))


@pytest.mark.parametrize(
    ("fixed", "truth", "unit"),
    [
        (scattered(2000, 0), 0.45 * scattered(400, 1) + 0.3, 1),
        (0.45 * scattered(400, 1) + 0.3, scattered(2000, 0), 1),
        (3 * scattered(4000, 0), scattered(450, 1) + 1, 70),
        (grid(30), grid(16), 1),
        (scattered(6000, 0), grid(14), 3),
        (scattered(1000, 0) * [2, 0.1], scattered(1000, 1, 0.2) * [2, 0.1], 1),
    ],
    ids=["piece", "whole on a piece", "piece in other units", "coarser array", "spots on cells", "strip"],
)
def test_neither_extent_nor_spacing_misleads_the_scale(fixed, truth, unit):
    result, row = aligned(fixed, truth, unit * turned(truth, 70))
    assert row["scale"] * unit == pytest.approx(1, abs=1e-9 if unit == 1 else 0.03)
    assert error(result) < 0.02


def test_rescale_overrules_the_choice_of_units():
    fixed, truth = scattered(900, 0), scattered(900, 1)
    assert aligned(fixed, truth, 1.02 * truth, rescale=True)[1]["scale"] == pytest.approx(1 / 1.02, abs=0.01)
    assert aligned(fixed, truth, 1.2 * truth, rescale=False)[1]["scale"] == pytest.approx(1)
    with pytest.raises(ValueError, match=r"times as wide.*units"):
        aligned(fixed, truth, 1000 * truth, rescale=False)


def test_a_mirror_image_is_reported_and_used_only_if_allowed():
    fixed, truth = scattered(600, 0), scattered(1000, 1)
    moved = turned(truth * [1, -1], 40)
    with pytest.warns(UserWarning, match="'1' on '0'.*allow_reflection"):
        _, row = aligned(fixed, truth[::2], moved[::2])
    assert row["doubtful"]
    assert not row["reflected"]
    result, row = aligned(fixed, truth[::2], moved[::2], allow_reflection=True)
    assert row["reflected"]
    left_out = np.column_stack([moved[1::2], np.ones(500)]) @ result.uns["slices"]["matrices"][1].T
    np.testing.assert_allclose(left_out[:, :2], truth[1::2], atol=0.02)
    assert not aligned(fixed, truth, turned(truth, 40), allow_reflection=True)[1]["reflected"]


@pytest.mark.parametrize(
    ("kind", "simpler", "distort"),
    [
        ("affine", "rigid", lambda p: p @ [[1.2, 0.2], [0, 0.85]]),
        ("nonrigid", "affine", lambda p: p + 0.05 * np.sin(6 * p[:, ::-1])),
    ],
)
def test_richer_transforms_undo_distortions(kind, simpler, distort):
    fixed, truth, others = scattered(1500, 0), scattered(1500, 1), scattered(200, 2)
    result, _ = aligned(fixed, truth, 50 * turned(distort(truth), 120), transform=kind)
    assert error(result) < 0.01 < 0.025 < error(aligned(fixed, truth, distort(truth), transform=simpler)[0])
    carried = cf.tl.transform_points(result, 50 * turned(distort(others), 120), 1)
    assert np.linalg.norm(carried - others, axis=1).mean() < 0.01


@pytest.mark.parametrize(("pairing", "parents"), [("consecutive", ["b", "c", "c"]), ("reference", ["c", "c", "c"])])
def test_a_series_lands_in_the_frame_of_any_reference(pairing, parents):
    adata = series(("a", "b", "c", "d"))
    cf.tl.align_slices(adata, "slice", reference="c", pairing=pairing)
    adata.obsm["truth"] = turned(adata.obsm["truth"], 200) + 10
    assert error(adata) < 0.015
    record, first = adata.uns["slices"], adata[adata.obs["slice"] == "a"]
    assert list(record["pairs"]["aligned_to"]) == parents
    by_matrix = first.obsm["spatial"] @ record["matrices"][0][:2, :2].T + record["matrices"][0][:2, 2]
    np.testing.assert_allclose(by_matrix, first.obsm["spatial_aligned"])


def test_the_coupling_joins_true_neighbours_and_leaves_out_the_rest_despite_a_batch_effect():
    pair = [section(scattered(900, 0)), section(scattered(700, 1, 0.4), seed=1)]
    pair[1].X += np.random.default_rng(0).normal(0, 2, 20)
    cf.tl.align_slices(pair)
    plan, (own, other) = cf.get.coupling(pair, "slices", 0, 1), (part.obsm["truth"] for part in pair)
    assert plan.marginals[0].sum() == pytest.approx(1)
    assert (plan.to_dense() * np.linalg.norm(own[:, None] - other, axis=2)).sum() < 0.05
    matched = pair[0].obs["slices_matched"]
    assert matched[own[:, 0] < 0.25].max() < 0.05
    assert matched[own[:, 0] > 0.45].mean() > 0.8


def test_slices_with_nothing_in_common_and_symmetric_ones_warn():
    pair = [section(scattered(500, 0)), section(scattered(500, 1), seed=1)]
    pair[1].X = np.random.default_rng(0).permutation(pair[1].X)
    with pytest.warns(UserWarning, match="unrelated"):
        cf.tl.align_slices(pair)
    assert pair[0].uns["slices"]["pairs"]["doubtful"][0]
    pair = [section(grid(20)), section(grid(20), seed=1)]
    for part in pair:
        part.X = expression(np.abs(grid(20) - 0.5))
    with pytest.warns(UserWarning, match="symmetric"):
        cf.tl.align_slices(pair)


@pytest.mark.parametrize("gains", [1000, np.exp(np.random.default_rng(0).normal(0, 1.5, 20))], ids=["all", "each"])
def test_a_stain_of_another_strength_keeps_the_pose_and_most_of_the_coupling(gains):
    truth, plans = scattered(700, 1, 0.3), []
    for factors in (1, gains):
        pair = [section(scattered(700, 0)), section(truth, turned(truth, 80), 1)]
        pair[1].X *= factors
        cf.tl.align_slices(pair)
        assert error(pair[1]) < 0.006
        plans.append(cf.get.coupling(pair, "slices", 0, 1).to_dense())
    assert np.minimum(*plans).sum() > 0.6


@pytest.mark.parametrize("offset", [0, 0.1])
def test_cropped_slices_of_a_plain_gradient_are_placed_by_their_levels(offset):
    rng = np.random.default_rng(0)
    slopes, truths = rng.normal(0, 2, (2, 20)), (scattered(600, 0), scattered(600, 1, 0.3))
    parts = [section(truth, turned(truth, 130 * k)) for k, truth in enumerate(truths)]
    for part, truth in zip(parts, truths, strict=True):
        part.X = truth @ slopes + rng.normal(0, 0.3, (600, 20)) + rng.normal(0, offset, 20)
    with pytest.warns(UserWarning, match="plain gradient"):
        cf.tl.align_slices(parts)
    assert error(parts[1]) < 0.04


def test_tissue_in_several_pieces_of_which_one_was_lost():
    fixed, truth = (
        np.concatenate([0.2 * scattered(300, seed + k) + corner for k, corner in enumerate(corners)])
        for seed, corners in ((0, [(0, 0), (0.8, 0.1), (0.3, 0.9)]), (5, [(0, 0), (0.8, 0.1)]))
    )
    assert error(aligned(fixed, truth, turned(truth, 140))[0]) < 0.01


def intermingled(strength, fineness):
    """Each cell has one of twenty types at random. Only their odds vary across the tissue."""
    rng, pair = np.random.default_rng(0), []
    profiles = np.exp(rng.normal(0, 1, (20, 20)))
    for seed, shift in enumerate((0, 0.2)):
        truth = scattered(3000, 10 + seed, shift)
        types = (strength * expression(fineness * truth) + rng.gumbel(size=(3000, 20))).argmax(1)
        pair.append(section(truth, turned(truth, 130 * seed), seed))
        pair[-1].X = rng.poisson(profiles[types])
    return pair


@pytest.mark.parametrize("fineness", [2, 8])
def test_intermingled_cell_types_are_aligned_by_their_proportions(fineness):
    assert error(cf.tl.align_slices(intermingled(3, fineness), copy=True)[1]) < 0.01


def test_a_pose_that_is_found_but_loosely_held_warns():
    with pytest.warns(UserWarning, match="'1' on '0'.*rough"):
        row = cf.SliceAlignment().fit(intermingled(2.5, 0.4)).pairs_.iloc[0]
    assert row["error"] > 0.1
    assert row["doubtful"]


@pytest.mark.parametrize("noise", [0.3, 1.0])
def test_the_standard_error_has_the_size_of_the_true_one(noise):
    stated, true = [], []
    for seed in range(0, 12, 2):
        pair = [section(scattered(400, seed + k, 0.2 * k), seed=seed + k, noise=noise) for k in range(2)]
        stated.append(cf.SliceAlignment(rescale=False).fit(pair).pairs_["error"][0])
        true.append(error(pair[1]) / np.sqrt(pair[1].obsm["truth"].var(0).sum()))
    assert 0.7 < np.mean(stated) / np.mean(true) < 2.5


def test_the_breast_slices_converge_and_agree_around_a_loop():
    with cached_or_skipped():
        adata = cf.datasets.breast_slices()
    assert cf.SliceAlignment().fit(adata, "slice").pairs_["converged"].all()
    adata.obsm["truth"] = adata.obsm["spatial_aligned"]
    cf.tl.align_slices(adata, "slice", pairing="reference")
    assert error(adata) < 0.7  # of a spot's pitch


def test_bins_of_two_sizes_numbered_by_row_and_column_are_not_taken_for_one_array():
    _, row = aligned(grid(30), grid(20), grid(20) * 19 / 29)
    assert row["scale"] == pytest.approx(29 / 19, rel=0.03)


def test_a_refinement_that_stops_short_names_the_pair():
    truth = scattered(900, 1)
    with pytest.warns(ConvergenceWarning, match="'1' on '0'.*max_iter"):
        _, row = aligned(scattered(900, 0), truth, truth @ [[1.2, 0.2], [0, 0.85]], transform="affine", max_iter=1)
    assert not row["converged"]


def test_pairs_can_go_to_other_processes(monkeypatch):
    def through_pickles(function, problems, description):
        return [pickle.loads(pickle.dumps(function(pickle.loads(pickle.dumps(one))))) for one in problems]

    monkeypatch.setattr("cellferry.pipelines._slices.solve_each", through_pickles)
    assert error(cf.tl.align_slices(series(), "slice", copy=True)) < 0.015


def test_memory_is_linear():
    pair = [section(scattered(20_000, 0)), section(scattered(20_000, 1, 0.2), seed=1)]
    tracemalloc.start()
    cf.tl.align_slices(pair)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2**31 / 10
    assert error(pair[1]) < 0.002
