import numpy as np
import pytest
from helpers import state_of
from scipy.spatial import KDTree

import cellferry as cf


def joined(ax, xy):
    """The pairs of cells at the ends of the lines."""
    distances, rows = KDTree(xy).query(np.array(ax.collections[-1].get_segments()))
    assert distances.max() < 1e-4
    return rows


def test_lines_join_matched_cells_and_those_across_labels_are_red(result):
    adata = result()
    adata.obs.loc["0", "type"], adata.obs.loc["1", "type"] = "T", np.nan
    state = state_of(adata)
    ax = cf.pl.matches(adata, label_key="type", show=False)
    assert state_of(adata) == state
    pairs, colors = joined(ax, adata.obsm["transport_input"]), ax.collections[-1].get_colors()
    assert sorted(pairs.tolist()) == [[i, i + 60] for i in range(60)]
    assert pairs[colors[:, 0] > 0.5].tolist() == [[0, 60]]
    assert ax.get_title() == "60 of 60 matches"
    assert [text.get_text() for text in ax.get_legend().get_texts()] == ["b0", "b1", "match", "match across type"]


def test_the_sample_follows_the_mass(result):
    adata = result()
    adata.obsp["transport_coupling"].data[10:] = 1e-9
    ax = cf.pl.matches(adata, n_matches=10, show=False)
    assert sorted(joined(ax, adata.obsm["transport_input"])[:, 0]) == list(range(10))


def test_two_batches_of_many_whichever_lists_the_match(result):
    adata = result(9, 5)
    ax = cf.pl.matches(adata, source="b3", target="b2", show=False)
    assert sorted(joined(ax, adata.obsm["transport_input"]).tolist()) == [[i, i + 9] for i in range(18, 27)]
    assert len(ax.collections[0].get_offsets()) == 18
    assert [text.get_text() for text in ax.get_legend().get_texts()] == ["b2", "b3", "match"]


def test_without_a_shared_space_batches_lie_side_by_side(result):
    adata = result()
    del adata.obsm["transport_input"]
    lines = np.array(cf.pl.matches(adata, show=False).collections[-1].get_segments())
    assert lines[:, 0, 0].max() < lines[:, 1, 0].min()
    np.testing.assert_allclose(np.sort(lines[:, :, 1], None), np.sort(adata.obsm["X_transport"][:, 1]), atol=1e-5)


def test_bad_input(result):
    adata = result(9, 3)
    with pytest.raises(ValueError, match="no matches between these batches"):
        cf.pl.matches(adata, source="b0", target="b2")
    with pytest.raises(KeyError, match="The source 'b7' is not one of the batches"):
        cf.pl.matches(adata, source="b7")
    with pytest.raises(ValueError, match="n_matches must be"):
        cf.pl.matches(adata, n_matches=0)
    with pytest.raises(TypeError, match="one AnnData"):
        cf.pl.matches([adata[:9], adata[9:]])
