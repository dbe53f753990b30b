import numpy as np
import pytest
from helpers import state_of
from matplotlib import pyplot as plt
from scipy.spatial.distance import pdist
from treatments import trial

import cellferry as cf


@pytest.fixture(scope="module")
def predicted():
    train, unseen = trial(), trial(1, seed=5)
    for adata in (train, unseen):
        adata.var_names = ["$x^$", *adata.var_names[1:]]
    unseen.obs["type"] = unseen.obs["type"].cat.rename_categories(["$t^$", "_hidden", "T"])
    cf.tl.predict_response(train, unseen, "condition", control="control", method="factored", write_genes=True)
    return unseen


def test_the_prediction_is_drawn_where_the_observed_cells_are(predicted):
    before = state_of(predicted)
    axes = cf.pl.response(predicted, color=["type", "response_size"], show=False)
    axes[0, 0].figure.canvas.draw()
    assert [ax.get_title() for ax in axes[0]] == ["control", "predicted", "observed"]
    assert len({(ax.get_xlim(), ax.get_ylim()) for ax in axes.flat}) == 1
    to_predicted, to_observed, between = pdist([ax.collections[1].get_offsets().mean(0) for ax in axes[0]])
    assert between < 0.2 * min(to_predicted, to_observed)
    assert [text.get_text() for text in axes[0, 2].get_legend().get_texts()] == ["$t^$", "_hidden", "T"]
    assert state_of(predicted) == before


def test_without_observed_cells_on_given_axes(predicted):
    control, given = predicted[predicted.obs["condition"] == "control"], plt.subplots(1, 2)[1]
    axes = cf.pl.response(control, max_cells=20, ax=given, show=False)
    assert [len(ax.collections[1].get_offsets()) for ax in axes.flat] == [20, 20]
    assert list(cf.pl.response_genes(control, n_genes=2, ax=plt.subplots(1, 2)[1], show=False)[0].lines)[2:] == []


def test_the_dots_are_the_means(predicted):
    axes = cf.pl.response_genes(predicted, n_genes=2, label_key="type", show=False)
    axes[0].figure.canvas.draw()
    assert [ax.get_ylabel() for ax in axes] == ["$x^$", "g1"]
    control, kinds = (predicted.obs["condition"] == "control").to_numpy(), predicted.obs["type"].cat.codes.to_numpy()
    stages = (predicted.X, control), (predicted.layers["response"], control), (predicted.X, ~control)
    expected = [values[rows & (kinds == kind), 1].mean() for values, rows in stages for kind in range(3)]
    np.testing.assert_allclose([line.get_ydata()[0] for line in axes[1].lines], expected, atol=1e-4)


def test_bad_calls_draw_nothing(predicted):
    with pytest.raises(KeyError, match="lack 'CD3E'"):
        cf.pl.response_genes(predicted, ["g1", "CD3E"])
    with pytest.raises(ValueError, match="basis"):
        cf.pl.response(predicted, basis="tsne")
    with pytest.raises(KeyError, match="no cellferry result"):
        cf.pl.response(predicted, "drug")
    assert not plt.get_fignums()
