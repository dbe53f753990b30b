import anndata as ad
import numpy as np
import pandas as pd
import pytest
from helpers import blobs, state_of

import cellferry as cf


def with_hidden_labels(sizes):
    adata = blobs(sizes)
    adata.obs["type"] = adata.obs["type"].cat.rename_categories(lambda name: f"CD4+/{name}")
    adata.obs["known"] = adata.obs["type"].where(adata.obs["batch"] == "b0")
    return adata


@pytest.mark.parametrize(
    ("tool", "options"),
    [
        (cf.tl.transport_correct, {}),
        (cf.tl.transport_correct, {"coupling": "transport"}),
        (cf.tl.mnn_correct, {"coupling": "mnn"}),
        (cf.tl.embed_mnn, {"use_rep": "X_embed_mnn"}),
    ],
)
def test_shared_types_are_found_and_a_new_one_is_unknown(tool, options, tmp_path):
    adata = with_hidden_labels(((100, 100, 100, 0), (70, 70, 70, 60)))
    tool(adata, "batch")
    cf.tl.transfer_labels(adata, "known", **options)
    adata.write_h5ad(tmp_path / "a.h5ad")
    adata = ad.read_h5ad(tmp_path / "a.h5ad")
    expected = adata.obs["type"].astype(str).replace("CD4+/t3", "unknown")
    assert (adata.obs["transferred"].astype(str) == expected).mean() > 0.98
    np.testing.assert_allclose(adata.obsm["transferred_probabilities"].sum(1), 1, rtol=1e-5)
    assert list(adata.uns["transferred"]["labels"]) == ["CD4+/t0", "CD4+/t1", "CD4+/t2"]


@pytest.mark.parametrize("sizes", [((240, 20, 20), (20, 20, 240)), ((15, 15, 15), (900, 900, 900))])
def test_a_type_that_is_merely_rare_among_the_labelled_is_not_unknown(sizes):
    adata = with_hidden_labels(sizes)
    cf.tl.transport_correct(adata, "batch")
    cf.tl.transfer_labels(adata, "known")
    assert (adata.obs["transferred"].astype(str) == adata.obs["type"].astype(str)).mean() > 0.97


def test_the_fringe_of_a_type_that_varies_more_in_the_query_is_not_unknown():
    rng = np.random.default_rng(0)
    known, query = rng.normal(size=(2, 2000, 10))
    query[:, 0] += rng.exponential(2, 2000) - 1
    query[:100, 1] += 12
    obs = pd.DataFrame({"known": ["T"] * 2000 + [None] * 2000}, np.arange(4000).astype(str))
    adata = ad.AnnData(obs=obs, obsm={"X_transport": np.vstack([known, query])})
    cf.tl.transfer_labels(adata, "known")
    unknown = (adata.obs["transferred"] == "unknown").to_numpy()[2000:]
    assert unknown[:100].all()
    assert unknown[100:].mean() < 0.03  # a tenth lie over 3.5 standard deviations out


@pytest.mark.parametrize("copies", [(1, 1), (8, 1), (1, 20)])
def test_a_few_remote_cells_are_unknown_and_copies_of_cells_are_not(copies):
    known, query = np.split(np.random.default_rng(0).normal(size=(600, 10)), [500])
    query[:3, :3] += 30 * np.eye(3)
    atlas, adata = (
        ad.AnnData(obsm={"X_transport": points.repeat(count, 0)})
        for points, count in zip((known, query), copies, strict=True)
    )
    atlas.obs["type"] = "T"
    cf.tl.transfer_labels(adata, "type", labeled=atlas)
    assert np.flatnonzero(adata.obs["transferred"][:: copies[1]] == "unknown").tolist() == [0, 1, 2]


def test_real_cells_between_two_objects():
    adata = cf.datasets.kang()
    control, is_b = adata.obs["condition"] == "control", adata.obs["cell_type"].str.startswith("B")
    atlas, query = adata[control & ~is_b].copy(), adata[~control].copy()
    cf.tl.transport_correct([atlas, query])
    cf.tl.transfer_labels(query, "cell_type", labeled=atlas)
    found, truth, new = query.obs["transferred"].astype(str), query.obs["cell_type"].astype(str), is_b[~control]
    assert (found == truth)[~new].mean() > 0.8
    assert (found == "unknown")[new].mean() > 0.85
    assert (
        query.obs["transferred_probability"][found == truth].mean()
        > query.obs["transferred_probability"][(found != truth) & ~new].mean()
    )


def test_probabilities_are_the_couplings_shares():
    plan = cf.ot.SparseCoupling([[0.7, 0.3, 0], [0.2, 0.2, 0.2], [0, 0, 0], [0, 0, 0.001]])
    query, atlas = ad.AnnData(shape=(4, 0)), ad.AnnData(obs=pd.DataFrame({"label": [7, 8, 9]}, index=list("abc")))
    cf.tl.transfer_labels(query, "label", labeled=atlas, coupling=plan)
    np.testing.assert_allclose(
        query.obsm["transferred_probabilities"], [[0.7, 0.3, 0], [1 / 3] * 3, [1 / 3] * 3, [0, 0, 1]]
    )
    assert list(query.obs["transferred"]) == ["7", "unknown", "unknown", "unknown"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"label_key": "type"}, "already has a label"),
        ({"label_key": "absent"}, "not in obs"),
        ({"use_rep": "X_scvi"}, "not in obsm"),
        ({"key_added": "known"}, "overwrite"),
        ({"coupling": cf.ot.SparseCoupling(np.eye(2))}, "shape"),
        ({"coupling": "mnn", "use_rep": "X"}, "either"),
    ],
)
def test_refusals(options, message):
    adata = with_hidden_labels(((20, 20), (20, 20)))
    before = state_of(adata)
    with pytest.raises((ValueError, KeyError, TypeError), match=message):
        cf.tl.transfer_labels(adata, **{"label_key": "known"} | options)
    assert state_of(adata) == before
