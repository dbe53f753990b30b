import numpy as np
import pandas as pd
import pytest
from helpers import state_of
from matplotlib import pyplot as plt
from time_courses import course

import cellferry as cf


@pytest.fixture(scope="module")
def adata():
    adata = course()
    adata.obs["type"] = adata.obs["type"].map({"A": "$x^$", "B": "_b", "P": "P"}).astype("category")
    adata.obs["day"] = pd.Categorical.from_codes(adata.obs["day"], ["$a^$", "8h", "1d"], ordered=True)
    adata.var_names = ["$g^$", *adata.var_names[1:]]
    return cf.tl.temporal_coupling(adata, "day", copy=True)


def test_sankey_bars_are_shares_and_ribbons_fill_them(adata):
    before = state_of(adata)
    ax = cf.pl.sankey(adata, "type", min_share=0, show=False)
    ax.figure.canvas.draw()
    np.testing.assert_allclose([bar.get_height() for bar in ax.containers[0]], [2 / 3, 1 / 3])
    ends = [path.vertices[np.isclose(path.vertices[:, 0], 0.07), 1] for path in ax.collections[0].get_paths()]
    assert sum(np.ptp(end) for end in ends if len(end)) == pytest.approx(1)
    assert {text.get_text() for text in ax.get_legend().get_texts()} == {"$x^$", "_b", "P", "NA"}
    assert len(cf.pl.sankey(adata, "type", times=["1d", "$a^$"], show=False).containers) == 2
    assert state_of(adata) == before


def test_the_heatmap_is_the_table(adata):
    ax = cf.pl.transitions(adata, "type", "8h", "1d", normalize="columns", show=False)
    ax.figure.canvas.draw()
    table = cf.tl.transition_table(adata, "type", "8h", "1d", normalize="columns")
    np.testing.assert_allclose(ax.images[0].get_array(), table)
    assert [label.get_text() for label in ax.get_yticklabels()] == list(table.index)
    assert ax.get_xlabel() == "target: type at 1d"


def test_the_trajectory_has_a_panel_for_each_time(adata):
    axes = cf.pl.trajectory(adata, "_b", "type", time="8h", basis="pca", show=False)
    axes[0].figure.canvas.draw()
    assert [ax.get_title() for ax in axes] == ["ancestors at $a^$", "the cells at 8h", "descendants at 1d"]
    heaviest = cf.tl.descendants(adata, "_b", "type", time="8h")[adata.obs["day"] == "1d"].idxmax()
    np.testing.assert_allclose(axes[2].collections[0].get_offsets()[-1], adata[heaviest].obsm["X_pca"][0, :2])


def test_gene_trends_draw_a_line_for_each_label(adata):
    given = plt.subplots(1, 2)[1]
    axes = cf.pl.gene_trends(adata, ["$x^$", "_b"], "type", genes=["$g^$", "g1"], time="1d", ax=given, show=False)
    axes[0].figure.canvas.draw()
    assert axes[1] is given[1]
    expected = cf.tl.gene_trends(adata, "_b", "type", genes="g1", time="1d")["mean"]
    np.testing.assert_allclose(axes[1].lines[1].get_ydata(), expected)
