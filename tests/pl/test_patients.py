import numpy as np
import pytest
from helpers import state_of
from matplotlib.colors import to_rgba
from scipy.spatial.distance import pdist, squareform

import cellferry as cf


@pytest.fixture
def toy():
    adata = cf.datasets.ggml_toy(n_samples=5, n_cells=30)
    adata.obs["condition"] = adata.obs["condition"].cat.rename_categories(["$x^$", "_hidden", "T"])
    adata.obs["age"], adata.uns["condition_colors"] = adata.obs["sample"].cat.codes * 2.0, ["red", "lime", "blue"]
    adata.var_names = ["$a^$", "_b"]
    cf.tl.learn_ground_metric(adata, "sample", "condition")
    return adata


def legend_of(ax):
    ax.figure.canvas.draw()
    return [text.get_text() for text in ax.get_legend().get_texts()]


def test_the_heatmap_groups_the_classes(toy):
    distances, before = cf.tl.sample_distances(toy, "sample", use_rep="X_ggml"), state_of(toy)
    ax = cf.pl.sample_distances(distances, toy, color="condition", show=False)
    names = [label.get_text() for label in ax.get_yticklabels()]
    np.testing.assert_array_equal(ax.images[0].get_array(), distances.loc[names, names])
    assert np.count_nonzero(np.diff([int(name[1:]) // 5 for name in names])) == 2
    assert legend_of(ax) == ["$x^$", "_hidden", "T"]
    cf.pl.sample_distances(distances, toy, color="age", show=False).figure.canvas.draw()
    assert state_of(toy) == before


def test_the_embedding_keeps_flat_distances(toy):
    distances = cf.tl.sample_distances(toy, "sample").iloc[::-1, ::-1].copy()
    distances.iloc[:] = squareform(pdist(np.random.default_rng(0).normal(size=(15, 2))))
    dots = cf.pl.samples(distances, toy, color="condition", annotate=True, show=False).collections[0]
    np.testing.assert_allclose(squareform(pdist(dots.get_offsets())), distances, atol=1e-8)
    assert tuple(dots.get_facecolors()[0]) == to_rgba("blue")
    with pytest.raises(ValueError, match="more than one value"):
        cf.pl.samples(distances, toy, color="cluster")


@pytest.mark.parametrize("rank", [1, 2])
def test_the_metric_its_genes_and_its_training(toy, rank):
    cf.tl.learn_ground_metric(toy, "sample", "condition", rank=rank)
    (ax,) = cf.pl.ground_metric(toy, show=False)
    np.testing.assert_allclose(np.sort(ax.collections[0].get_offsets()[:, 0]), np.sort(toy.obsm["X_ggml"][:, 0]))
    ax = cf.pl.metric_genes(toy, n_genes=1, show=False)
    assert (ax.get_yticklabels()[0].get_text(), legend_of(ax)) == ("$a^$", ["T"])
    assert ax.patches[0].get_facecolor() == to_rgba("blue")
    np.testing.assert_array_equal(cf.pl.training_curve(toy, show=False).lines[0].get_ydata(), toy.uns["ggml"]["loss"])
