"""Transport to a reference, then barycentric projection."""

import anndata as ad
import numpy as np
import ot as pot
import pytest
from helpers import blobs, same_share
from scipy.spatial.distance import cdist

import cellferry as cf


def sides(adata):
    source = (adata.obs["batch"] == "b1").to_numpy()
    return (
        source,
        adata.obsm["transport_input"][source].astype(float),
        adata.obsm["transport_input"][~source].astype(float),
    )


ORACLES = {
    "exact": lambda a, b, c: pot.emd(a, b, c),
    "entropic": lambda a, b, c: pot.sinkhorn(a, b, c, 0.05),
    "unbalanced": lambda a, b, c: pot.sinkhorn_unbalanced(a, b, c, 0.05, 0.1, reg_type="kl"),
    "partial": lambda a, b, c: pot.partial.partial_wasserstein(a, b, c, m=0.8),
}


@pytest.mark.parametrize("matching", ORACLES)
@pytest.mark.parametrize("metric", ["sqeuclidean", "cosine"])
def test_equals_projection_through_pots_plan(matching, metric, tmp_path):
    adata, blur = blobs(), {"epsilon": 0.05} if matching in ("entropic", "unbalanced") else {}
    cf.tl.transport_correct(adata, "batch", matching=matching, metric=metric, reference="b0", **blur)
    source, x, y = sides(adata)
    cost = cdist(x, y, metric)
    plan = ORACLES[matching](pot.unif(len(x)), pot.unif(len(y)), cost / cost.mean())
    moved = plan.sum(1) > 0.05 / len(x)
    np.testing.assert_allclose(
        adata.obsm["X_transport"][source][moved], (plan @ y)[moved] / plan.sum(1)[moved, None], atol=0.02
    )
    np.testing.assert_array_equal(adata.obsm["X_transport"][~source], y)

    adata[::-1].copy().write_h5ad(tmp_path / "reversed.h5ad")
    stored = ad.read_h5ad(tmp_path / "reversed.h5ad")
    assert np.abs(cf.get.coupling(stored, "transport", "b1", "b0").to_dense() - plan[::-1, ::-1]).sum() < 0.005
    assert np.abs(cf.get.coupling(stored, "transport", "b0", "b1").to_dense() - plan[::-1, ::-1].T).sum() < 0.005
    kept = np.sort(plan)[:, -30:].sum() / plan.sum()
    assert stored.uns["transport"]["coupling_mass_kept"] == pytest.approx(kept, abs=0.005)
    with pytest.raises(ValueError, match="before you subset"):
        cf.get.coupling(stored[1:], "transport", "b1", "b0")


@pytest.mark.parametrize("options", [{"matching": "partial", "mass": 0.7}, {"matching": "unbalanced", "rho": 0.02}])
def test_a_cell_left_behind_is_not_projected(options):
    adata = blobs(((150, 150, 0), (100, 100, 60)))
    cf.tl.transport_correct(adata, "batch", reference="b0", **options)
    private = (adata.obs["type"] == "t2").to_numpy()
    assert adata.obs["transport_matched"][private].max() < 0.01
    assert same_share(adata.obsm["X_transport"], private)[private].min() == 1


@pytest.mark.parametrize("matching", ORACLES)
def test_labels_forbid_matches_despite_opposite_compositions(matching):
    adata = blobs(((160, 20, 20, 0), (20, 20, 120, 20)))
    adata.obs["known"] = adata.obs["type"].where((np.arange(adata.n_obs) % 9 > 0) | (adata.obs["batch"] == "b0"))
    cf.tl.transport_correct(adata, "batch", matching=matching, label_key="known", reference="b0")
    rows, columns = adata.obsp["transport_coupling"].nonzero()
    known = adata.obs["known"].cat.codes.to_numpy()
    assert ((known[rows] == known[columns]) | (known[rows] < 0)).all()
    assert (known[rows] < 0).any()
    assert (adata.obs["transport_matched"][adata.obs["known"] == "t3"] == 0).all()


def test_a_cost_matrix_joins_objects_with_no_shared_genes():
    rna = blobs(((40, 40, 40),))
    order = np.random.default_rng(0).permutation(120)
    atac = ad.AnnData(np.random.default_rng(1).random((120, 7)))
    cost = 1.0 - (order[:, None] == np.arange(120))
    cf.tl.transport_correct({"rna": rna, "atac": atac}, matching="exact", reference="rna", cost={"atac": cost})
    np.testing.assert_allclose(atac.obsm["X_transport"], rna.obsm["X_transport"][order], atol=1e-5)


def test_a_users_function_is_a_matching():
    adata = blobs()
    cf.tl.transport_correct(
        adata, "batch", reference="b0", matching=lambda x, y: cdist(x, y) == cdist(x, y).min(1)[:, None]
    )
    source, x, y = sides(adata)
    np.testing.assert_allclose(adata.obsm["X_transport"][source], y[cdist(x, y).argmin(1)], atol=1e-5)


def test_an_unconverged_pair_is_named():
    with pytest.warns(cf.ot.ConvergenceWarning, match="'b1' to 'b0'.*Sinkhorn.*residual.*max_iter"):
        cf.tl.transport_correct(blobs(), "batch", matching=cf.steps.Transport(max_iter=2, tol=1e-9))
