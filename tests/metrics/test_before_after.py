import anndata as ad
import numpy as np
import pandas as pd
import pytest
from helpers import blobs, state_of

import cellferry as cf


@pytest.fixture(scope="module")
def corrected():
    return cf.tl.transport_correct(blobs(), "batch", copy=True)


def test_the_table_holds_each_score(corrected):
    adata = corrected.copy()
    adata.obs.loc[adata.obs_names[::5], "type"] = np.nan
    state, batches, types = state_of(adata), adata.obs["batch"], adata.obs["type"]
    table = cf.metrics.before_after(adata, label_key="type")
    assert state_of(adata) == state
    assert list(table.columns) == ["before", "after"]
    for when, key in zip(table.columns, ("transport_input", "X_transport"), strict=True):
        points = adata.obsm[key]
        assert table[when].drop("batch_lisi_shuffled").to_dict() == {
            "batch_lisi": cf.metrics.batch_lisi(points, batches),
            "label_lisi": cf.metrics.label_lisi(points, types),
            "label_transfer": cf.metrics.label_transfer_accuracy(points, types, batches),
            "label_transfer_balanced": cf.metrics.label_transfer_accuracy(points, types, batches, balanced=True),
            "neighbors_kept": cf.metrics.neighbors_kept(adata.obsm["transport_input"], points, batches),
        }
    assert table.loc["batch_lisi", "before"] < 0.05
    assert table.loc["batch_lisi", "after"] > 0.7


def test_a_perfect_mix_of_many_batches_scores_as_shuffled_batches_do():
    rng = np.random.default_rng(0)
    adata = ad.AnnData(obs=pd.DataFrame({"batch": np.arange(1500) % 50}, index=np.arange(1500).astype(str)))
    adata.obsm["X_own"] = rng.normal(size=(1500, 3))
    adata.obsm["own_input"] = adata.obsm["X_own"] + 100 * adata.obs[["batch"]].to_numpy()
    table = cf.metrics.before_after(adata, "own", batch_key="batch")
    assert table.loc["batch_lisi", "after"] == pytest.approx(table.loc["batch_lisi_shuffled", "after"], rel=0.1)
    assert table.loc["batch_lisi", "before"] < 0.01 < 0.1 < table.loc["batch_lisi_shuffled", "before"] < 0.5


def test_shuffled_batches_are_no_upper_bound():
    """Most cells are of a type that two batches share evenly, and the rest are all in the first."""
    obs = pd.DataFrame({"batch": np.append(np.arange(700) % 2, np.zeros(500, int))}, np.arange(1200).astype(str))
    points = np.random.default_rng(0).normal(size=(1200, 3)) + 20 * (np.arange(1200) >= 700)[:, None]
    scores = cf.metrics.before_after(ad.AnnData(obs=obs, obsm={"X_own": points}), "own", batch_key="batch")["after"]
    assert scores["batch_lisi"] > scores["batch_lisi_shuffled"] + 0.05


def test_saving_reordering_and_splitting_change_nothing(corrected, tmp_path):
    expected = cf.metrics.before_after(corrected, label_key="type", max_cells=100)
    corrected[::-1].copy().write_h5ad(tmp_path / "a.h5ad")
    parts = [corrected[corrected.obs["batch"] == batch] for batch in ("b0", "b1")]
    for data in (ad.read_h5ad(tmp_path / "a.h5ad", backed="r"), parts):
        pd.testing.assert_frame_equal(cf.metrics.before_after(data, label_key="type", max_cells=100), expected)


def test_without_a_shared_space_there_is_no_before(corrected):
    adata = corrected.copy()
    del adata.obsm["transport_input"]
    table = cf.metrics.before_after(adata)
    assert (list(table.index), list(table.columns)) == (["batch_lisi", "batch_lisi_shuffled"], ["after"])


def test_labels_that_no_batches_share(corrected):
    with pytest.warns(UserWarning, match="label transfer was not scored"):
        assert cf.metrics.before_after(corrected, label_key="batch").notna().all(axis=None)


def test_errors_name_the_cause(corrected):
    with pytest.raises(KeyError, match="no cellferry result under 'mnn'"):
        cf.metrics.before_after(corrected, "mnn")
    with pytest.raises(KeyError, match="'kind' is not in obs"):
        cf.metrics.before_after(corrected, label_key="kind")
    alone = corrected.copy()
    del alone.uns["transport"]["params"]["batch_key"]
    with pytest.raises(ValueError, match="Pass batch_key"):
        cf.metrics.before_after(alone)
