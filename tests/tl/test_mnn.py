"""mnn_correct and embed_mnn."""

import anndata as ad
import numpy as np
import pytest
import scanpy as sc
from helpers import assert_integrated, blobs, overlap, same_share
from scipy.spatial.distance import cdist
from sklearn.metrics import adjusted_rand_score

import cellferry as cf

METHODS = {"mnn": cf.tl.mnn_correct, "embed_mnn": cf.tl.embed_mnn}
each_method = pytest.mark.parametrize("key", METHODS)


def integrated(adata, key, **options):
    METHODS[key](adata, "batch", **options)
    return adata.obsm[f"X_{key}"]


@each_method
def test_real_cells(key):
    adata = cf.datasets.kang()
    METHODS[key](adata, "condition")
    before, after, obs = adata.obsm[f"{key}_input"], adata.obsm[f"X_{key}"], adata.obs
    assert same_share(after, obs["condition"]).mean() < 0.62
    assert same_share(after, obs["cell_type"]).mean() > same_share(before, obs["cell_type"]).mean() - 0.03
    kept = [overlap(before[rows], after[rows]) for rows in obs.groupby("condition", observed=True).indices.values()]
    assert np.mean(kept) > (0.85 if key == "mnn" else 0.2)
    assert cf.metrics.before_after(adata, key).loc["batch_lisi", "after"] > 0.7


@each_method
@pytest.mark.parametrize(
    "sizes",
    [
        ((240, 30, 30), (30, 30, 240)),
        ((300, 0), (0, 250), (100, 100)),  # the second shares its type only with the last
        ((200, 200, 0), (0, 0, 150), (0, 60, 60)),
        [(20, 20, 20)] * 20,
    ],
)
def test_awkward_designs(key, sizes):
    adata = blobs(sizes)
    assert_integrated(integrated(adata, key), adata.obs)


@each_method
def test_a_private_type_stays_apart_and_is_flagged(key):
    adata = blobs(((100, 100, 100, 0), (70, 70, 70, 60)))
    points, private = integrated(adata, key), (adata.obs["type"] == "t3").to_numpy()
    assert same_share(points, private)[private].mean() > 0.95
    assert adata.obs[f"{key}_matched"][private].max() < 0.2 < 0.8 < adata.obs[f"{key}_matched"][~private].mean()


@each_method
def test_a_batch_with_no_match_is_named(key):
    adata = blobs(((150, 150, 0), (150, 150, 0), (0, 0, 100)))
    with pytest.warns(UserWarning, match="No cell of 'b2' has a match"):
        assert_integrated(integrated(adata, key), adata.obs)


def test_the_textbook_method_lands_on_the_mean_of_the_mutual_neighbours():
    adata = blobs()
    points = integrated(adata, "mnn", prealign=False, smoothing=0, k=5, reference="b0")
    start, source = adata.obsm["mnn_input"], (adata.obs["batch"] == "b1").to_numpy()
    distances = cdist(start[source], start[~source])
    mutual = (distances.argsort(1).argsort(1) < 5) & (distances.argsort(0).argsort(0) < 5)
    matched = mutual.any(1)
    np.testing.assert_allclose(
        points[source][matched], mutual[matched] @ start[~source] / mutual[matched].sum(1)[:, None], atol=1e-4
    )
    np.testing.assert_array_equal(points[~source], start[~source])
    vectors = (points - start)[source]
    assert cdist(vectors[~matched], vectors[matched]).min(1).max() < 1e-4
    np.testing.assert_array_equal(cf.get.coupling(adata, "mnn", "b1", "b0").to_dense() > 0, mutual)


def test_genes_move_onto_the_reference():
    adata = blobs(((100, 100, 100),) * 2)
    integrated(adata, "mnn", write_genes=True)
    reference, layer = (adata.obs["batch"] == adata.uns["mnn"]["reference"]).to_numpy(), adata.layers["mnn"]
    np.testing.assert_allclose(layer[reference], adata.X[reference], atol=1e-5)
    np.testing.assert_allclose(layer[~reference].mean(0), adata.X[reference].mean(0), atol=0.08)


@pytest.mark.parametrize("matching", ["bbknn", "mnn", "entropic"])
def test_the_strongest_match_in_each_batch_has_weight_one(matching):
    adata = blobs(((50, 50, 50),) * 3)
    integrated(adata, "embed_mnn", matching=matching, layout=None)
    graph, links = adata.obsp["embed_mnn_connectivities"].toarray(), adata.obsp["embed_mnn_coupling"].toarray()
    np.testing.assert_array_equal(graph, graph.T)
    assert graph.max() <= 1
    assert not graph.diagonal().any()
    for rows in adata.obs.groupby("batch", observed=True).indices.values():
        linked = (links[:, rows] > 0).any(1) | np.isin(np.arange(450), rows)
        assert linked.mean() > 0.9
        np.testing.assert_allclose(graph[linked][:, rows].max(1), 1, atol=1e-6)


def test_scanpy_works_on_the_stored_graph(tmp_path):
    adata = blobs()
    assert integrated(adata, "embed_mnn", n_components=3).shape == (570, 3)
    adata.write_h5ad(tmp_path / "a.h5ad")
    adata = ad.read_h5ad(tmp_path / "a.h5ad")
    sc.tl.leiden(adata, use="obsp.embed_mnn_connectivities", resolution=0.1, flavor="igraph", n_iterations=2)
    assert adjusted_rand_score(adata.obs["leiden"], adata.obs["type"]) == 1
    sc.tl.paga(adata, groups="batch", use="obsp.embed_mnn_connectivities")
    assert adata.uns["paga"]["connectivities"][0, 1] > 0.5
    sc.tl.umap(adata, use="obsp.embed_mnn_connectivities", init_pos="random", maxiter=100)
    assert_integrated(adata.obsm["X_umap"], adata.obs)


def test_a_single_batch_is_still_embedded():
    adata = blobs(((60, 60, 60),))
    with pytest.warns(UserWarning, match="only one batch"):
        points = integrated(adata, "embed_mnn")
    assert points.shape == (180, 2)
    assert same_share(points, adata.obs["type"]).min() == 1


def five_nearest(x, y):
    return cdist(x, y).argsort(1).argsort(1) < 5


@pytest.mark.parametrize("pipeline", [cf.TransportCorrection, cf.MNNCorrection, cf.EmbedMNN])
@pytest.mark.parametrize(
    "matching",
    [
        "mnn",
        "bbknn",
        "exact",
        "entropic",
        "unbalanced",
        "partial",
        cf.steps.MutualNeighbors(60, "cosine"),
        five_nearest,
    ],
)
@pytest.mark.parametrize("label_key", [None, "type"])
def test_any_matching_with_any_last_step(pipeline, matching, label_key):
    adata = blobs(((50, 50, 50),) * 3)
    model = pipeline(matching=matching, label_key=label_key, key_added="result").fit(adata, "batch")
    points, obs = adata.obsm["X_result"], adata.obs
    assert same_share(points, obs["type"]).mean() > 0.97
    assert same_share(points, obs["batch"]).mean() < 0.75  # from 1
    rows, columns = model.coupling_.nonzero()
    assert (obs["batch"].to_numpy()[rows] != obs["batch"].to_numpy()[columns]).all()


def test_a_users_own_last_step():
    def centre(batches):
        return cf.steps.Integration(np.concatenate([cloud - cloud.mean(0) for cloud in batches.clouds]))

    adata = blobs()
    cf.CustomCorrection(step=centre, write_genes=True).fit(adata, "batch")
    assert_integrated(adata.obsm["X_corrected"], adata.obs)
    assert_integrated(adata.layers["corrected"], adata.obs)


@pytest.mark.parametrize(
    ("key", "options", "message"),
    [
        ("mnn", {"k": 0}, "k must be"),
        ("mnn", {"smoothing": -1}, "smoothing"),
        ("mnn", {"matching": "exact", "k": 5}, "k cannot be set"),
        ("mnn", {"matching": lambda x, y: np.ones((2, 2))}, "returned shape"),
        ("embed_mnn", {"n_components": 4}, "n_components"),
        ("embed_mnn", {"layout": "tsne"}, "layout"),
    ],
)
def test_bad_options(key, options, message):
    adata = blobs()
    with pytest.raises(ValueError, match=message):
        integrated(adata, key, **options)
    assert not adata.obsm
