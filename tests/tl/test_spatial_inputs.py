import anndata as ad
import numpy as np
import pandas as pd
import pytest
from helpers import state_of
from mapping_data import error, gradients
from scipy import sparse

import cellferry as cf

ENSEMBL = np.array([f"ENSMUSG{j:011d}" for j in range(45)])


def pair():
    cells, tissue, _ = gradients(n=150, m=120)
    cells.X, tissue.X = np.rint(np.expm1(cells.X)), np.rint(np.expm1(tissue.X))
    return cells, tissue


def mapped(cells, tissue, **options):
    cf.tl.spatial_map(cells, tissue, **options)
    return cells.obsm["X_spatial"]


@pytest.fixture(scope="module")
def expected():
    return mapped(*pair())


def put(adata, **values):
    for name, value in values.items():
        setattr(adata, name, value)


def in_layers(cells, tissue):
    put(cells, layers={"counts": cells.X.copy()}, X=cells.X * 0)
    return {"layer": ("counts", None)}


SAME = {
    "csr": lambda c, t: put(c, X=sparse.csr_matrix(c.X)) or put(t, X=sparse.csr_matrix(t.X)),
    "csc integers": lambda c, t: put(c, X=sparse.csc_matrix(c.X.astype(np.int32))) or put(t, X=t.X.astype(int)),
    "layer": in_layers,
    "case": lambda c, t: put(t, var_names=t.var_names.str.upper()),
    "ids in a column": lambda c, t: put(c, var=c.var.assign(gene_ids=ENSEMBL)) or put(t, var_names=ENSEMBL[:15]),
    "symbols in a column": lambda c, t: put(t, var=pd.DataFrame({"symbol": t.var_names}, index=ENSEMBL[:15])),
    "versions": lambda c, t: put(c, var_names=ENSEMBL) or put(t, var_names=[f"{name}.12" for name in ENSEMBL[:15]]),
    "table": lambda c, t: put(t, obsm={"spatial": pd.DataFrame(t.obsm["spatial"], t.obs_names, ["x", "y"])}),
}


@pytest.mark.parametrize("name", SAME)
def test_other_forms_of_the_input_give_the_same(name, expected):
    cells, tissue = pair()
    options = SAME[name](cells, tissue) or {}
    before = state_of(cells)[0]
    np.testing.assert_allclose(mapped(cells, tissue, **options), expected, atol=2e-3)
    assert state_of(cells)[0] == before


def test_order_and_units_do_not_matter(expected):
    cells, tissue = pair()
    rng = np.random.default_rng(0)
    rows = rng.permutation(150)
    tissue.obsm["spatial"] = tissue.obsm["spatial"] * 1e6 + 3e9
    positions = mapped(cells[rows, ::-1], tissue[rng.permutation(120), rng.permutation(15)])
    np.testing.assert_allclose((positions - 3e9) / 1e6, expected[rows], atol=2e-3)
    assert "X_spatial" not in cells.obsm


def test_results_survive_files_and_reordering_but_not_dropping(tmp_path):
    cells, tissue = pair()
    tissue.obs["section"] = np.repeat(["1/a", "2"], 60)
    cf.tl.spatial_map(cells, tissue, slice_key="section", genes=tissue.var_names[:12], rho=(0.2, None))
    wanted = cf.tl.impute_genes(cells, tissue).X
    for name, adata in (("c", cells), ("t", tissue)):
        adata[::-1].copy().write_h5ad(tmp_path / f"{name}.h5ad")
    cells, tissue = (ad.read_h5ad(tmp_path / f"{name}.h5ad", backed="r") for name in "ct")
    np.testing.assert_allclose(cf.tl.impute_genes(cells, tissue).X[::-1], wanted, rtol=1e-5)
    assert sorted(cells.uns["mapping"]["genes"]) == sorted(tissue.var_names[:12])
    with pytest.raises(ValueError, match="not dropped"):
        cf.tl.impute_genes(cells.to_memory()[:100], tissue)
    with pytest.raises(ValueError, match="cells first"):
        cf.tl.impute_genes(tissue, cells)
    cf.tl.spatial_map(cells, other := pair()[1])
    assert error(cells) < 0.2
    assert "mapping" in other.uns
    with pytest.raises(ValueError, match="different results"):
        cf.tl.impute_genes(cells, tissue)


def test_genes_that_differ_only_in_case_stay_apart(expected):
    cells, tissue = pair()
    for adata in (cells, tissue):
        adata.var_names = ["h", "H", *adata.var_names[2:]]
    np.testing.assert_allclose(mapped(cells, tissue[:, ::-1].copy()), expected, atol=2e-3)


def test_constant_genes_empty_rows_and_repeated_points():
    cells, tissue = pair()
    cells.X[:, 0], tissue.X[:, 1], cells.X[:3], tissue.X[:3] = 0, 0, 0, 0
    cells.X[3:30], tissue.obsm["spatial"][3:30] = cells.X[3], tissue.obsm["spatial"][3]
    assert np.isfinite(mapped(cells, tissue)).all()
    assert np.isfinite(cf.tl.impute_genes(cells, tissue).X).all()
    assert error(cells[30:]) < 0.25


def test_a_stray_spot_sets_neither_the_shape_nor_the_size():
    cells, tissue, _ = gradients(n=200, m=150, shared=3)
    clean = error(cf.tl.spatial_map(cells, tissue, copy=True)[0])
    tissue.obsm["spatial"][0] = 1e3
    cf.tl.spatial_map(cells, tissue)
    near = cells.obsm["X_spatial"][:, 0] < 3
    assert near.mean() > 0.98
    assert error(cells[near]) < 1.1 * clean


def test_genes_to_impute_may_come_from_any_iterable():
    mapped(*(both := pair()))
    assert list(cf.tl.impute_genes(*both, iter(["Gene30", "Gene2"])).var_names) == ["Gene30", "Gene2"]


def test_a_given_representation_and_another_key():
    cells, tissue = pair()
    cells.obsm["X_latent"] = cells.obsm["truth"]
    cf.tl.spatial_map(cells, tissue, use_rep="X_latent", key_added="second")
    assert np.linalg.norm(cells.obsm["X_second"] - cells.obsm["truth"], axis=1).mean() < 0.15
    assert cf.tl.impute_genes(cells, tissue, "Gene30", key="second").shape == (120, 1)


def coordinates(value):
    return lambda c, t: t.obsm["spatial"].__setitem__((5, 1), value)


WRONG = {
    "no shared genes": lambda c, t: put(t, var_names=[f"x{j}" for j in range(15)]),
    "tissue name genes by Ensembl": lambda c, t: put(t, var_names=["Gene0", *ENSEMBL[:14]]),
    "'Gene1' are listed twice": lambda c, t: put(c, var_names=["Gene1", *c.var_names[1:]]),
    "name their genes": lambda c, t: (
        put(c, var_names=[*map(str, range(45))]) or put(t, var_names=[*map(str, range(15))])
    ),
    "non-finite coordinates for 1 of 120 rows: 's5'": coordinates(np.nan),
    "missing or non-finite": coordinates(np.inf),
    "'spatial' is not in obsm": lambda c, t: put(t, obsm={}),
    "2 or 3 columns": lambda c, t: put(t, obsm={"spatial": t.X}),
    "same coordinates": lambda c, t: put(t, obsm={"spatial": np.ones((120, 2))}),
    "1 NaN": lambda c, t: t.X.__setitem__((0, 0), np.nan),
    "None of the shared genes varies": lambda c, t: put(t, X=t.X * 0),
    "'lone' has fewer": lambda c, t: put(t, obs=t.obs.assign(s=["lone"] + ["rest"] * 119)) or {"slice_key": "s"},
    "non-negative": lambda c, t: put(t, obs=t.obs.assign(d=-1)) or {"density_key": "d"},
    "tissue lacks the genes 'Gene30'": lambda c, t: {"genes": ["Gene1", "Gene30"]},
    "between 0 and 1": lambda c, t: {"alpha": 2},
    "not from a mapping": lambda c, t: put(c, obsm={"X_spatial": c.obsm["truth"]}),
    "must be another name": lambda c, t: {"key_added": "spatial"},
}


@pytest.mark.parametrize("message", WRONG)
def test_errors_name_the_cause_and_change_nothing(message):
    cells, tissue = pair()
    options = WRONG[message](cells, tissue) or {}
    before = state_of(cells), state_of(tissue)
    with pytest.raises((KeyError, ValueError), match=message):
        cf.tl.spatial_map(cells, tissue, **options)
    assert (state_of(cells), state_of(tissue)) == before


def test_work_past_the_budget_is_refused(small_budget):
    with pytest.raises(cf.MemoryBudgetError, match="Lower n_partners"):
        mapped(*pair())
