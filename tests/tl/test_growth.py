import anndata as ad
import numpy as np
import pandas as pd
import pytest
from helpers import state_of
from scipy import sparse, stats

import cellferry as cf
from cellferry.tl._gene_sets import APOPTOSIS, PROLIFERATION


def cells():
    """A third divide, a third die."""
    genes = pd.Index(PROLIFERATION).union(APOPTOSIS)
    state = np.arange(300) % 3
    means = 1 + 3 * np.outer(state == 0, genes.isin(PROLIFERATION)) + 3 * np.outer(state == 2, genes.isin(APOPTOSIS))
    values = np.log1p(np.random.default_rng(0).poisson(means))
    return ad.AnnData(values, {"state": state}, pd.DataFrame(index=genes))


def rates(adata, **options):
    return cf.tl.growth_prior(adata, copy=True, **options).obs["growth_rate"].to_numpy()


def test_rates_follow_the_published_model():
    adata = cells()
    p, s = (np.clip(stats.zscore(adata[:, genes].X), -5, 5).mean(1) for genes in (PROLIFERATION, APOPTOSIS))
    birth, death = 0.3 + 1.4 / (1 + np.exp(-8 * (p - 0.25))), 0.3 + 1.4 / (1 + np.exp(-20 * (s - 0.1)))
    np.testing.assert_allclose(rates(adata), np.exp(birth - death), rtol=1e-5)
    np.testing.assert_allclose(rates(adata, days_per_unit=1 / 24) ** 24, rates(adata))
    assert rates(adata)[0::3].min() > 2
    assert rates(adata)[2::3].max() < 0.5


def test_markers_are_found_however_they_are_named(tmp_path):
    adata = cells()
    expected = rates(adata)
    mouse = ad.AnnData(sparse.csr_matrix(adata.X), var=pd.DataFrame(index=adata.var_names.str.capitalize()))
    mouse.var_names = mouse.var_names.str.replace("Hn1", "Jpt1")
    np.testing.assert_allclose(rates(mouse), expected)
    np.testing.assert_allclose(rates(adata, proliferation=[*PROLIFERATION, "mki67"]), expected)
    twice = ad.AnnData(np.hstack([adata.X, adata.X[:, :9]]), var={"symbol": [*adata.var_names, *adata.var_names[:9]]})
    np.testing.assert_allclose(rates(twice, gene_symbols="symbol"), expected)
    few = adata[:, :40].copy()
    few.raw = adata
    cf.tl.growth_prior(few)
    few.write_h5ad(tmp_path / "a.h5ad")
    record = ad.read_h5ad(tmp_path / "a.h5ad").uns["growth"]
    assert (record["matrix"], len(record["proliferation_genes"]), len(record["apoptosis_genes"])) == ("raw.X", 97, 161)
    np.testing.assert_allclose(few.obs["growth_rate"], expected)
    with pytest.warns(UserWarning, match=r"found \d+ of \d+ \w+ markers in X"):
        rates(few, use_raw=False)


def test_no_marker_is_an_error():
    adata = cells()
    adata.var_names = [f"ENSG{j:011}" for j in range(adata.n_vars)]
    before = state_of(adata)
    with pytest.raises(ValueError, match=r"found 0 of 97 proliferation markers in X.*gene_symbols"):
        cf.tl.growth_prior(adata)
    assert state_of(adata) == before
