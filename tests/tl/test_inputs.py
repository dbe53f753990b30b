"""Input as users have it, for every integration."""

import logging
import tracemalloc

import anndata as ad
import numpy as np
import pandas as pd
import pytest
import scanpy as sc
from helpers import assert_integrated, blobs, overlap, same_share, state_of
from scipy import sparse

import cellferry as cf

METHODS = {"transport": cf.tl.transport_correct, "mnn": cf.tl.mnn_correct, "embed_mnn": cf.tl.embed_mnn}
SAME = 0.8  # share of neighbours in common; UMAP magnifies rounding


@pytest.fixture(params=METHODS)
def key(request):
    return request.param


@pytest.fixture
def run(key):
    def run(adata, batch_key="batch", **options):
        assert METHODS[key](adata, batch_key, **options) is None
        return adata.obsm[f"X_{key}"] if isinstance(adata, ad.AnnData) else None

    return run


def with_x(change):
    adata = blobs()
    return ad.AnnData(change(adata.X), obs=adata.obs, var=adata.var)


@pytest.mark.parametrize(
    "change",
    [
        sparse.csr_matrix,
        sparse.csc_matrix,
        sparse.csr_array,
        np.asfortranarray,
        np.float64,
        lambda x: x * 1e12,
        lambda x: x * 1e-12,
    ],
)
def test_storage_and_units_do_not_matter(run, change):
    adata = with_x(change)
    before = state_of(adata)[0]
    assert overlap(run(adata), run(blobs())) > SAME
    assert state_of(adata)[0] == before


def test_row_order_and_batch_names_change_nothing_at_all(run, key):
    adata = blobs(((100, 100, 100),) * 3, genes=20)
    order = np.random.default_rng(0).permutation(adata.n_obs)
    other = adata[order].copy()
    other.obs["batch"] = pd.Categorical(
        other.obs["batch"].map({"b0": "z/é", "b1": "10", "b2": "2"}), ["unused", "2", "z/é", "10"]
    )
    np.testing.assert_array_equal(run(other), run(adata)[order])
    assert (other.obsp[f"{key}_coupling"] != adata.obsp[f"{key}_coupling"][order][:, order]).nnz == 0


@pytest.mark.parametrize("names", [(True, False), (7, 3), (0.5, 1.5), ("a/b", "")])
def test_any_labels_survive_saving(run, key, names, tmp_path):
    adata = blobs()
    adata.obs["batch"] = np.array(names)[adata.obs["batch"].cat.codes]
    adata.obs_names = ["same"] * adata.n_obs
    points = run(adata)
    adata.write_h5ad(tmp_path / "a.h5ad")
    with pytest.warns(UserWarning, match="not unique"):
        stored = ad.read_h5ad(tmp_path / "a.h5ad")
    np.testing.assert_array_equal(stored.obsm[f"X_{key}"], points)
    assert cf.get.coupling(stored, key, *names).shape == (300, 270)
    assert stored.uns[key]["params"]["rng"] == 0


@pytest.mark.parametrize("form", [np.int32, np.uint16, np.float32, sparse.csc_matrix])
def test_counts_give_what_scanpys_normalisation_gives(form):
    adata = with_x(lambda x: form(np.random.default_rng(0).poisson(np.exp(x))))
    cf.tl.transport_correct(adata, "batch", n_pcs=3)
    logged = ad.AnnData(adata.X.astype(float))
    sc.pp.normalize_total(logged)
    sc.pp.log1p(logged)
    np.testing.assert_allclose(np.abs(adata.obsm["transport_input"]), np.abs(sc.pp.pca(logged.X, 3)), atol=2e-3)


def test_pcs_of_many_genes_equal_scanpys():
    adata = cf.datasets.kang()
    cf.tl.transport_correct(adata, "condition", refine=False)
    sc.pp.normalize_total(adata, target_sum=1e4)
    sc.pp.log1p(adata)
    np.testing.assert_allclose(
        np.abs(adata.obsm["transport_input"]), np.abs(sc.pp.pca(adata.X.astype(float), 30)), atol=0.02
    )


def test_variable_genes_are_chosen_or_taken_from_var():
    adata = blobs()
    noise = np.random.default_rng(0).normal(np.linspace(0, 6, 2400), 0.2, (adata.n_obs, 2400)).astype("f4")
    adata = ad.AnnData(np.hstack([noise, adata.X]), obs=adata.obs)
    cf.tl.transport_correct(adata, "batch")
    used = adata.uns["transport"]["space"]["used"]
    assert used.sum() == 2000
    assert used[2400:].all()
    adata.var["highly_variable"] = np.arange(2480) >= 2400
    cf.tl.transport_correct(adata, "batch")
    np.testing.assert_array_equal(adata.uns["transport"]["space"]["used"], adata.var["highly_variable"])


def test_a_sparse_matrix_is_never_dense_as_a_whole():
    rng = np.random.default_rng(0)
    n, genes = 20_000, 20_000
    x = sparse.csr_matrix((np.ones(n * 50, "f4"), rng.integers(genes, size=n * 50), np.arange(n + 1) * 50), (n, genes))
    adata = ad.AnnData(x, obs={"batch": rng.integers(2, size=n)})
    tracemalloc.start()
    cf.tl.transport_correct(adata, "batch", refine=False)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 120e6  # the 2000 chosen genes alone would take 160e6


@pytest.mark.parametrize("form", [np.asarray, sparse.csr_matrix, sparse.csc_matrix])
def test_backed(run, form, tmp_path):
    with_x(form).write_h5ad(tmp_path / "a.h5ad")
    backed = ad.read_h5ad(tmp_path / "a.h5ad", backed="r")
    assert overlap(run(backed), run(blobs())) > SAME
    with pytest.raises(ValueError, match="view of a backed"):
        run(backed[:400])


def test_a_view_leaves_its_parent_alone(run, key):
    parent = blobs()
    parent.uns[key] = {"mine": 1}
    before = state_of(parent)
    np.testing.assert_array_equal(run(parent[:500]), run(parent[:500].copy()))
    assert state_of(parent) == before
    assert parent.uns[key] == {"mine": 1}


def test_copy_and_key_added(key):
    adata = blobs()
    before = state_of(adata)
    result = METHODS[key](adata, "batch", copy=True, key_added="X_mine")
    assert state_of(adata) == before
    assert {"X_mine", "mine_input"} == set(result.obsm)
    assert "mine_matched" in result.obs


@pytest.mark.parametrize("container", [list, lambda parts: dict(zip("xy", parts, strict=True))])
def test_objects_with_differing_genes(run, key, container):
    adata = blobs()
    first = (adata.obs["batch"] == "b0").to_numpy()
    parts = [adata[first, :70].copy(), adata[~first, :9:-1].copy()]
    run(container(parts), None)
    joint = run(adata[:, 10:70].copy())
    assert (
        overlap(
            np.concatenate([part.obsm[f"X_{key}"] for part in parts]), np.concatenate([joint[first], joint[~first]])
        )
        > SAME
    )


def test_corrected_genes_of_several_objects_keep_their_own_order():
    adata = blobs(((100, 100, 100),) * 2)
    first = (adata.obs["batch"] == "b0").to_numpy()
    a, b = adata[first, :70].copy(), adata[~first, :9:-1].copy()
    cf.tl.transport_correct([a, b], write_genes=True, reference=0)
    shared = adata.var_names[10:70]
    np.testing.assert_allclose(b[:, shared].layers["transport"].mean(0), a[:, shared].X.mean(0), atol=0.05)
    np.testing.assert_array_equal(b.layers["transport"][:, :10], b.X[:, :10])


def test_several_columns_combine(run):
    adata = blobs(((60, 60, 60),) * 4)
    adata.obs["site"], adata.obs["kit"] = np.divmod(adata.obs["batch"].cat.codes, 2)
    np.testing.assert_array_equal(run(adata, ["site", "kit"]), run(adata.copy()))


def test_outliers_copies_and_empty_cells(run):
    adata = blobs()
    adata.X[0, 3] += 1000 * adata.X[:, 3].std()
    adata.X[1:10], adata.X[10:60], adata.X[:, :3] = 0, adata.X[10], 2
    points = run(adata)
    assert np.isfinite(points).all()
    assert_integrated(points[60:], adata.obs[60:], mixed=0.6)


def test_identical_cells_only(run):
    assert np.isfinite(run(with_x(lambda x: np.full_like(x, 0.5)))).all()


def test_tiny_batches_are_named(run):
    adata = blobs(((100, 100, 100), (1, 1, 0), (0, 0, 1)))
    with pytest.warns(UserWarning, match="'b1', 'b2' have fewer"):
        assert same_share(run(adata), adata.obs["type"]).min() > 0.9


def test_a_single_batch_warns_and_is_unchanged():
    adata = blobs(((50, 50),))
    with pytest.warns(UserWarning, match="only one batch"):
        cf.tl.transport_correct(adata, "batch", write_genes=True)
    np.testing.assert_array_equal(adata.obsm["X_transport"], adata.obsm["transport_input"])
    np.testing.assert_allclose(adata.layers["transport"], adata.X, atol=1e-5)


def test_the_seed_decides_and_global_state_is_untouched(run):
    state = np.random.get_state()[1].copy()  # noqa: NPY002
    np.testing.assert_array_equal(run(blobs(), rng=3), run(blobs(), rng=np.random.default_rng(3)))
    np.testing.assert_array_equal(np.random.get_state()[1], state)  # noqa: NPY002


def test_a_second_run_drops_the_layer_of_the_first():
    adata = blobs()
    cf.tl.transport_correct(adata, "batch", write_genes=True)
    cf.tl.transport_correct(adata, "batch")
    assert "transport" not in adata.layers


def test_the_log_follows_scanpys_verbosity(monkeypatch):
    lines = []
    handler = logging.Handler()
    handler.emit = lambda record: lines.append(record.getMessage())
    monkeypatch.setattr(sc.settings._root_logger, "handlers", [handler])
    adata = cf.datasets.kang()[:600].copy()
    cf.tl.transport_correct(adata, "condition")
    assert not lines
    with sc.settings.override(verbosity="info"):
        cf.tl.transport_correct(adata, "condition")
    for words in ("holds counts", "30 PCs", "before", "obsm['X_transport']"):
        assert words in "\n".join(lines)


def spoil(adata, how):
    if how in ("nan", "inf"):
        adata.X[3, 4] = float(how)
    elif how == "label":
        adata.obs.loc["c3", "batch"] = np.nan
    elif how == "rep":
        adata.obsm["X_pca"] = np.full((adata.n_obs, 3), np.nan)
    elif how == "unique":
        adata.obs["batch"] = np.arange(adata.n_obs) / 7
    return adata[:0].copy() if how == "empty" else adata


@pytest.mark.parametrize(
    ("how", "options", "message"),
    [
        ("nan", {}, "1 NaN"),
        ("inf", {}, "1 inf"),
        ("label", {}, r"obs\['batch'\] is missing \(NaN\) for 1 cells"),
        ("rep", {"use_rep": "X_pca"}, "X_pca.*finite"),
        ("empty", {}, "empty"),
        ("unique", {}, "Every cell has its own"),
        ("", {"batch_key": "bach"}, "'bach' is not in obs, which has 'batch'"),
        ("", {"batch_key": None}, "needs a batch_key"),
        ("", {"use_rep": "X_scvi"}, "not in obsm"),
        ("", {"layer": "counts"}, "not in layers"),
        ("", {"label_key": "kind"}, "not in obs"),
        ("", {"mask_var": np.zeros(80, bool)}, "selects none"),
        ("", {"n_pcs": 0}, "n_pcs"),
        ("", {"matching": "best"}, "matching must be one of"),
        ("", {"key_added": "a/b"}, "without '/'"),
        ("", {"device": "tpu"}, "device"),
    ],
)
def test_bad_input_is_named_and_changes_nothing(run, how, options, message):
    adata = spoil(blobs(), how)
    before = state_of(adata)
    with pytest.raises((ValueError, KeyError, TypeError), match=message):
        run(adata, **options)
    assert state_of(adata) == before


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"reference": "b7"}, "'b7' is not one of the batches"),
        ({"epsilon": 0.1}, "epsilon cannot be set with matching='hubs'"),
        ({"matching": "exact", "cost": np.ones((2, 2))}, "dict"),
        ({"matching": "exact", "reference": "b0", "cost": {"b1": np.ones((2, 2))}}, "must be its 270 cells"),
        ({"use_rep": "X_transport"}, "overwrite its own input"),
    ],
)
def test_bad_transport_options(options, message):
    with pytest.raises((ValueError, KeyError, TypeError), match=message):
        cf.tl.transport_correct(blobs(), "batch", **options)


def test_genes_that_cannot_be_matched(run):
    a, b = blobs(), blobs()
    b.var_names = b.var_names.str.upper()
    with pytest.raises(ValueError, match=r"no shared genes.*'g0'.*'G0'"):
        run([a, b], None)
    b.var_names = ["g0", *a.var_names[:-1]]
    with pytest.raises(ValueError, match="'g0' are listed twice"):
        run([a, b], None)
    assert not a.obsm


def test_a_layer_past_the_budget_is_refused(small_budget):
    adata = blobs()
    with pytest.raises(cf.MemoryBudgetError, match="corrected genes"):
        cf.tl.transport_correct(adata, "batch", write_genes=True)
    assert not adata.obsm


@pytest.mark.parametrize("target_sum", [None, 1e4, 1e6])
def test_counts_are_brought_to_the_total_of_a_logged_object(target_sum):
    counts, logged, model = (cf.datasets.kang()[:600].copy() for _ in range(3))
    for adata in (logged, model):
        sc.pp.normalize_total(adata, target_sum=target_sum)
        sc.pp.log1p(adata)
    cf.tl.transport_correct([counts, logged])
    np.testing.assert_allclose(counts.obsm["transport_input"], logged.obsm["transport_input"], atol=0.01)
    cf.tl.transport_correct(model, "condition")
    mapped = cf.tl.transport_map(cf.datasets.kang()[:600], model, copy=True)
    np.testing.assert_allclose(mapped.obsm["transport_input"], model.obsm["transport_input"], atol=0.01)


def test_fractional_counts_are_counts():
    whole, fractional = cf.datasets.kang()[:600].copy(), cf.datasets.kang()[:600].copy()
    fractional.X = fractional.X * 0.93
    for adata in (whole, fractional):
        cf.tl.transport_correct(adata, "condition")
    np.testing.assert_allclose(fractional.obsm["transport_input"], whole.obsm["transport_input"], atol=0.01)


def test_one_tool_does_not_overwrite_anothers_result():
    adata = blobs()
    cf.tl.transport_correct(adata, "batch")
    before = state_of(adata)
    for call in (
        lambda: cf.tl.mnn_correct(adata, "batch", key_added="transport"),
        lambda: cf.tl.transport_map(adata, adata),
    ):
        with pytest.raises(ValueError, match="holds a result of TransportCorrection"):
            call()
    assert state_of(adata) == before


def test_a_data_frame_of_nullable_floats_is_a_representation(run):
    adata = blobs(genes=10)
    adata.obsm["frame"] = adata.to_df().astype("Float64")
    adata.obsm["array"] = adata.X.astype(float)
    np.testing.assert_array_equal(run(adata, use_rep="frame"), run(adata.copy(), use_rep="array"))
