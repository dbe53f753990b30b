import numpy as np
import pytest
import scanpy as sc
from helpers import state_of
from matplotlib.colors import to_rgba_array
from tissues import series

import cellferry as cf


@pytest.fixture(scope="module")
def done():
    adata = series(("$x^$", "_b"))
    adata.obs["slice"] = adata.obs["slice"].astype("category")
    adata.uns["slice_colors"] = ["red", "blue"]
    return cf.tl.align_slices(adata, "slice", copy=True)


def drawn(ax):
    return np.sort(ax.collections[0].get_offsets(), axis=0)


def test_slices_are_overlaid_before_and_after_in_their_colours(done):
    before = state_of(done)
    axes = cf.pl.slices(done, color="slices_matched", show=False)
    axes[0, 0].figure.canvas.draw()
    assert axes.shape == (2, 2)
    for ax, key in zip(axes[0], ("spatial", "spatial_aligned"), strict=True):
        np.testing.assert_array_equal(drawn(ax), np.sort(done.obsm[key], axis=0))
    assert [text.get_text() for text in axes[0, 1].get_legend().get_texts()] == ["$x^$", "_b"]
    np.testing.assert_array_equal(
        np.unique(axes[0, 1].collections[0].get_facecolors(), axis=0), to_rgba_array(["blue", "red"])
    )
    assert state_of(done) == before


def test_a_list_is_drawn_too(done):
    parts = [done[done.obs["slice"] == name] for name in ("$x^$", "_b")]
    assert len(drawn(cf.pl.slices(parts, color="slice", show=False)[1, 1])) == done.n_obs


def test_a_column_may_be_missing_from_some_slices(done):
    parts = [done[done.obs["slice"] == name].copy() for name in ("$x^$", "_b")]
    parts[0].obs["layer"] = "L1"
    legend = cf.pl.slices(parts, color="layer", show=False)[1, 1].get_legend()
    assert legend.get_texts()[0].get_text() == "L1"


def test_scanpy_draws_the_results(done):
    ax = sc.pl.embedding(done, "spatial_aligned", color="slices_matched", show=False)
    np.testing.assert_array_equal(drawn(ax), np.sort(done.obsm["spatial_aligned"], axis=0))
    assert len(drawn(sc.pl.embedding(cf.tl.consensus_slice(done), "spatial", color="Gene0", show=False))) == 400
