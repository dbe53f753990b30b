"""The loaders, on the sources' real files."""

import warnings

import numpy as np
import pandas as pd
import pytest
from anndata import read_h5ad
from public_data import cached_or_skipped

import cellferry as cf
from cellferry.datasets._cache import REGISTRY

LINES = {"BJ": 201, "GM": 324, "H1": 379, "K562": 143}
# The shape, a column of obs, and how many cells have some of its values.
EXPECTED = {
    "breast_slices": ((1031, 6397), "slice", {"1": 254, "2": 251, "3": 264, "4": 262}),
    "cell_lines": ((9478, 20), "batch", {"half": 3364, "jurkat": 3255, "t293": 2859}),
    "drosophila_embryo": ((3039, 84), None, {}),
    "guo_embryo": ((437, 48), "time", {0: 9, 3: 43, 6: 159}),
    "kidney": ((24227, 14), "condition", {">60": 16699, "30-60": 5824, "<30": 1704}),
    "melanoma": ((16291, 10), "condition", {"NR": 10727, "R": 5564}),
    "pbmc": ((1200, 1767), "batch", {"3pv2": 480, "5p": 430, "3pv1": 290}),
    "snare_atac": ((1047, 19), "cell_type", LINES),
    "snare_rna": ((1047, 10), "cell_type", LINES),
    "weinreb_clones": ((781, 2481), "time", {2: 34, 4: 316, 6: 431}),
    "worm_embryo": ((1805, 10000), "time", {210: 78, 390: 346, 650: 195}),
}


def load(name):
    with cached_or_skipped(), warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        return getattr(cf.datasets, name)()


def test_every_file_is_pinned():
    registry = pd.read_csv(REGISTRY, sep="\t")
    assert set(registry["set"]) == set(EXPECTED)
    assert registry["path"].str.match(r"[^/]+/[^/]+/[0-9a-f]{40}/").all()
    assert registry["sha256"].str.fullmatch("[0-9a-f]{64}").all()


@pytest.mark.parametrize("name", EXPECTED)
def test_is_tidy_credited_and_can_be_saved(name, tmp_path):
    adata, (shape, column, counts) = load(name), EXPECTED[name]
    assert adata.shape == shape
    assert {value: (adata.obs[column] == value).sum() for value in counts} == counts
    assert adata.X.dtype == np.float32
    assert np.isfinite(adata.X.sum())
    assert adata.obs_names.is_unique
    assert adata.var_names.is_unique
    for _, values in adata.obs.items():
        assert values.dtype.kind in "if" or values.nunique() == len(values.cat.categories)
    adata.write_h5ad(tmp_path / "saved.h5ad")
    saved = read_h5ad(tmp_path / "saved.h5ad")
    pd.testing.assert_frame_equal(saved.obs, adata.obs)
    assert saved.uns["source"]["study"]
    assert saved.uns["source"]["labels"]


def test_labels_belong_to_their_cells():
    adata = load("pbmc")
    means = adata.to_df().groupby(adata.obs["cell_type"], observed=True).mean()
    assert means[["MS4A1", "CD14", "GNLY"]].idxmax().tolist() == ["B", "Mono_CD14", "NK"]


def test_positions_belong_to_their_spots():
    adata = load("breast_slices")
    named = [name.split("_")[1].split("x") for name in adata.obs_names]
    np.testing.assert_allclose(adata.obsm["spatial"], np.array(named, float))


def test_patients_and_clones():
    assert load("melanoma").obs.groupby("patient", observed=True)["sample"].nunique()["P1"] == 3
    times = load("weinreb_clones").obs.groupby("clone", observed=True)["time"].nunique()
    assert (len(times), (times > 1).sum()) == (339, 126)


def test_guos_markers_are_high_in_their_lineages():
    with cached_or_skipped():
        adata = cf.datasets.guo_embryo()
    means = adata.to_df().groupby(adata.obs["cell_type"], observed=True).mean().loc[["64 TE", "64 EPI", "64 PE"]]
    assert list(means[["Cdx2", "Sox2", "Gata4"]].idxmax()) == ["64 TE", "64 EPI", "64 PE"]
