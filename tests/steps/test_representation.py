import anndata as ad
import numpy as np
import pytest
from sklearn.decomposition import PCA

from cellferry._anndata.cells import Cells
from cellferry._anndata.space import Representation


@pytest.mark.parametrize("shape", [(40, 300), (520, 1100), (300, 80), (700, 600)])
def test_the_pcs_are_scikit_learns_with_few_cells_or_many(shape):
    rng = np.random.default_rng(0)
    x = (rng.normal(size=(shape[0], 8)) * np.arange(8, 0, -1)) @ rng.normal(size=(8, shape[1])) + rng.normal(size=shape)
    _, points = Representation(n_pcs=5).fit(Cells.of(ad.AnnData(x)), np.zeros(len(x), int))
    np.testing.assert_allclose(np.abs(points), np.abs(PCA(5, svd_solver="full").fit_transform(x)), atol=0.02)
