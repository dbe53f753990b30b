import numpy as np
import pytest
import scanpy as sc
from helpers import run_python, same_share, state_of
from matplotlib import pyplot as plt
from matplotlib.colors import to_rgba, to_rgba_array
from scipy.spatial import KDTree
from sklearn.decomposition import PCA
from sklearn.neighbors import kneighbors_graph

import cellferry as cf


def drawn(ax):
    return np.asarray(ax.collections[0].get_offsets())


def cells_in(ax, xy):
    distances, rows = KDTree(xy).query(drawn(ax))
    assert distances.max() < 1e-4
    return rows


def entries(ax):
    return [text.get_text() for text in ax.get_legend().get_texts()]


def test_each_panel_shows_each_cell_in_its_colour(result):
    adata = result()
    adata.uns["type_colors"] = ["red", "#00ff00", "navy"]
    state = state_of(adata)
    axes = cf.pl.integration(adata, label_key="type", show=False)
    assert state_of(adata) == state
    assert axes.shape == (3, 2)
    assert [ax.get_title() for ax in axes[0]] == ["before", "after"]
    for (by_batch, by_type, by_score), key in zip(axes.T, ("transport_input", "X_transport"), strict=True):
        rows = cells_in(by_batch, adata.obsm[key])
        obs = adata.obs.iloc[rows]
        assert sorted(rows) == list(range(120))
        assert 0.3 < np.mean(rows[60:] >= 60) < 0.7, "no batch may be painted over the other"
        for ax, column, palette in ((by_batch, "batch", ["C0", "C1"]), (by_type, "type", adata.uns["type_colors"])):
            expected = to_rgba_array(palette)[obs[column].cat.codes]
            np.testing.assert_array_equal(ax.collections[0].get_facecolors(), expected)
        np.testing.assert_array_equal(by_score.collections[0].get_array(), obs["transport_matched"])
        assert by_score.collections[0].get_clim() == (0, 1)


def test_names_are_literal(result):
    adata = result()
    adata.obs["$a^$"], adata.obs["$b^$"], adata.obsm["$c^$"] = adata.obs["type"], 1.5, adata.obsm["X_transport"]
    axes = cf.pl.integration(adata, color=["$a^$", "$b^$"], basis=("X_transport", "$c^$"), show=False)
    axes[0, 0].figure.canvas.draw()  # as a formula, each of these would raise
    assert entries(axes[0, 1]) == ["$x^$", "_hidden", "T"]
    assert axes[0, 1].get_legend().get_title().get_text() == "$a^$"


def test_missing_labels_are_grey_and_unused_categories_keep_their_colour(result):
    adata = result()
    adata.obs.loc[adata.obs["type"] == "$x^$", "type"] = np.nan
    ax = cf.pl.integration(adata, color="type", show_before=False, show=False)[0, 0]
    assert entries(ax) == ["_hidden", "T", "NA"]
    palette = to_rgba_array(["lightgray", "C1", "C2"])
    assert [to_rgba(h.get_color()) for h in ax.get_legend().legend_handles] == [tuple(palette[i]) for i in (1, 2, 0)]
    expected = palette[cells_in(ax, adata.obsm["X_transport"]) % 3]
    np.testing.assert_array_equal(ax.collections[0].get_facecolors(), expected)


@pytest.mark.parametrize("n_batches", [15, 50])
def test_colours_are_scanpys_and_legends_fit(result, n_batches):
    adata = result(6, n_batches)
    adata.obs["batch"] = adata.obs["batch"].astype(str)
    axes = cf.pl.integration(adata, label_key="type", show=False)
    figure, legend = axes[0, 0].figure, axes[0, 1].get_legend()
    figure.canvas.draw()
    box, panel = legend.get_window_extent(), axes[0, 1].bbox
    assert panel.x1 <= box.x0 < box.x1 <= figure.bbox.x1
    assert panel.y0 <= box.y0 < box.y1 <= panel.y1
    assert panel.width / figure.dpi > 3
    sc.pl.embedding(adata, "transport", color="batch", show=False)
    assert entries(axes[0, 1]) == list(adata.obs["batch"].cat.categories)
    colors = to_rgba_array([handle.get_color() for handle in legend.legend_handles])
    np.testing.assert_allclose(colors, to_rgba_array(adata.uns["batch_colors"]))


def test_a_legend_of_hundreds_is_cut_short(result):
    assert entries(cf.pl.integration(result(3, 200), show=False)[0, 1])[-1] == "and 129 more"


def test_many_cells_are_thinned_but_a_lone_one_stays(result):
    adata = result(100_000)
    adata.obsm["X_transport"][7] = 30
    ax = cf.pl.integration(adata, color="batch", show_before=False, show=False)[0, 0]
    rows = cells_in(ax, adata.obsm["X_transport"])
    assert len(rows) < 20_000
    assert 7 in rows
    assert np.mean(rows < 100_000) == pytest.approx(0.5, abs=0.03)
    assert ax.collections[0].get_rasterized()


@pytest.mark.parametrize(("dims", "basis"), [(8, "pca"), (3, "umap")])
def test_pca(result, dims, basis):
    adata = result(dims=dims)
    ax = cf.pl.integration(adata, basis=basis, show=False)[-1, 1]
    assert ax.get_xlabel() == "PCA"
    expected = PCA(2).fit_transform(adata.obsm["X_transport"])
    np.testing.assert_allclose(np.sort(np.abs(drawn(ax)), 0), np.sort(np.abs(expected), 0), atol=1e-4)


def test_other_components(result):
    adata = result(dims=8)
    points, options = adata.obsm["X_transport"], {"color": "type", "components": (3, 2), "show": False}
    ax = cf.pl.integration(adata, basis="pca", **options)[0, 1]
    assert ax.get_xlabel() == "PCA, components 3 and 2"
    expected = PCA(3).fit_transform(points)[:, [2, 1]]
    np.testing.assert_allclose(np.sort(np.abs(drawn(ax)), 0), np.sort(np.abs(expected), 0), atol=1e-4)
    ax = cf.pl.integration(adata, basis=("transport_input", "X_transport"), **options)[0, 1]
    assert len(cells_in(ax, points[:, [2, 1]])) == adata.n_obs


def test_umap_of_a_sample_and_reuse_of_scanpys(result, recwarn):
    adata = result(150, dims=8)
    state, options = state_of(adata), {"color": "type", "show_before": False, "max_cells": 200, "show": False}
    ax = cf.pl.integration(adata, **options)[0, 0]
    assert state_of(adata) == state
    assert not [w for w in recwarn if issubclass(w.category, UserWarning | FutureWarning)]
    assert ax.get_xlabel() == "UMAP of 200 of 300 cells"
    assert len(drawn(ax)) == 200
    assert same_share(drawn(ax), ax.collections[0].get_facecolors()[:, 0]).mean() > 0.99

    lines = cf.pl.matches(adata, n_matches=20, max_cells=100, show=False).collections[-1].get_segments()
    assert np.isfinite(lines).all()
    assert np.shape(lines) == (20, 2, 2)

    adata.uns["neighbors"] = {"params": {"use_rep": "X_transport"}}
    adata.obsp["connectivities"] = kneighbors_graph(adata.obsm["X_transport"], 10)
    adata.obsm["X_umap"] = 20.0 * np.eye(3, 2)[np.arange(300) % 3] + adata.obsm["X_transport"][:, 3:5] / 2
    assert len(cells_in(cf.pl.integration(adata, **options)[0, 0], adata.obsm["X_umap"])) == 300
    adata.obsm["X_umap"] = adata.obsm["transport_input"][:, :2]  # left over from before the correction
    np.testing.assert_array_equal(drawn(cf.pl.integration(adata, **options)[0, 0]), drawn(ax))


def test_several_objects_and_no_shared_space(result):
    adata = result()
    del adata.obsm["transport_input"], adata.uns["transport"]["params"]["batch_key"]
    parts = {"rna": adata[:60].copy(), "atac": adata[60:].copy()}
    del parts["atac"].obs["type"]
    axes = cf.pl.integration(parts, label_key="type", show=False)
    assert axes.shape == (3, 1)
    assert (entries(axes[0, 0]), entries(axes[1, 0])) == (["atac", "rna"], ["$x^$", "T", "_hidden", "NA"])
    rows = cells_in(axes[2, 0], adata.obsm["X_transport"])
    np.testing.assert_array_equal(axes[2, 0].collections[0].get_array(), adata.obs["transport_matched"].iloc[rows])


def test_ax_and_show(result, monkeypatch, request):
    adata, shown = result(), []
    request.addfinalizer(lambda old=sc.settings.autoshow: setattr(sc.settings, "autoshow", old))
    monkeypatch.setattr(plt, "show", lambda: shown.append(True))
    figure, own = plt.subplots(1, 2, figsize=(5, 2))
    sc.settings.autoshow = False
    assert list(cf.pl.integration(adata, color="batch", size=7, ax=own).flat) == list(own)
    assert (plt.get_fignums(), figure.get_figwidth(), shown) == ([figure.number], 5, [])
    assert own[0].collections[0].get_sizes() == [7]
    sc.settings.autoshow = True
    assert cf.pl.integration(adata) is None
    assert shown == [True]


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"ax": [1, 2]}, ValueError, "ax must be 2 × 2"),
        ({"components": (2, 3)}, ValueError, 'basis="pca"'),
        ({"components": (0, 1), "basis": "pca"}, ValueError, "from 1 to 2"),
        ({"basis": "tsne"}, ValueError, "'umap', 'pca'"),
        ({"basis": ("X_transport", "X_tsne")}, KeyError, "'X_tsne' is not in obsm"),
        ({"label_key": "kind"}, KeyError, "'kind' is not in obs"),
        ({"key": "mnn"}, KeyError, "no cellferry result"),
        ({"size": -1}, ValueError, "size must be"),
    ],
)
def test_bad_input(result, options, error, message):
    with pytest.raises(error, match=message):
        cf.pl.integration(result(), **options)


def test_importing_loads_no_plotting_library():
    code = "import sys, cellferry as cf; cf.pl, cf.metrics; print({'matplotlib', 'scanpy', 'umap'} & set(sys.modules))"
    assert run_python(code).strip() == "set()"
