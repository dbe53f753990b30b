import anndata as ad
import numpy as np
import pytest
from helpers import assert_integrated, blobs, same_share, state_of

import cellferry as cf


@pytest.fixture
def split():
    adata = blobs(((100, 100, 100, 0), (90, 90, 90, 0), (60, 60, 60, 50)))
    new = adata.obs["batch"] == "b2"
    return adata[~new].copy(), adata[new].copy()


@pytest.mark.parametrize("suffix", ["h5ad", "zarr"])
def test_a_reloaded_model_maps_a_new_batch_and_flags_its_new_type(split, tmp_path, suffix):
    old, new = split
    model = cf.TransportCorrection().fit(old, "batch")
    getattr(old, f"write_{suffix}")(tmp_path / f"old.{suffix}")
    reloaded, fitted = getattr(ad, f"read_{suffix}")(tmp_path / f"old.{suffix}"), old.obsm["X_transport"].copy()
    again = cf.tl.transport_map(new[:, ::-1], reloaded, copy=True)
    model.transform(new)
    np.testing.assert_allclose(again.obsm["X_transport"], new.obsm["X_transport"], atol=1e-3)
    np.testing.assert_array_equal(reloaded.obsm["X_transport"], fitted)
    np.testing.assert_array_equal(old.obsm["X_transport"], fitted)
    both = ad.concat([old, new])
    private = (both.obs["type"] == "t3").to_numpy()
    assert_integrated(both.obsm["X_transport"][~private], both.obs[~private])
    assert same_share(both.obsm["X_transport"], private)[private].mean() > 0.9
    assert both.obs["transport_matched"][private].mean() < 0.2
    new.write_h5ad(tmp_path / "new.h5ad")


def test_real_counts_with_missing_genes():
    adata = cf.datasets.kang()
    adata.obs["batch"] = np.arange(adata.n_obs) % 2
    control = adata.obs["condition"] == "control"
    old, new = adata[control].copy(), adata[~control, :1400].copy()
    cf.tl.transport_correct(old, "batch")
    with pytest.warns(UserWarning, match="lack 100 of the 1500 genes"):
        cf.tl.transport_map(new, old)
    both = ad.concat([old, new])
    assert same_share(both.obsm["X_transport"], both.obs["condition"]).mean() < 0.65
    assert same_share(both.obsm["X_transport"], both.obs["cell_type"]).mean() > 0.75


def test_refusals_leave_the_new_cells_alone(split):
    old, new = split
    before = state_of(new)
    with pytest.raises(KeyError, match="no cellferry result"):
        cf.tl.transport_map(new, old)
    with pytest.raises(ValueError, match="not fitted"):
        cf.TransportCorrection().transform(new)
    cf.tl.transport_correct(old, "batch")
    with pytest.raises(ValueError, match="only 20 of the 80 genes"):
        cf.tl.transport_map(new[:, :20], old)
    old.uns["transport"]["schema_version"] = 99
    with pytest.raises(ValueError, match="newer cellferry"):
        cf.tl.transport_map(new, old)
    assert state_of(new) == before


def test_new_cells_on_another_scale_are_refused():
    fitted, new = cf.datasets.kang()[:600].copy(), cf.datasets.kang()[600:900].copy()
    cf.tl.transport_correct(fitted, "condition", refine=False)
    counts = new.X.toarray()
    new.X = np.log1p(counts / counts.sum(1, keepdims=True) * 1e6)
    with pytest.raises(ValueError, match="normalised to 1000000 counts, but the fitted cells to 10000"):
        cf.tl.transport_map(new, fitted)
