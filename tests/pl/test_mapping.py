import numpy as np
import pytest
import scanpy as sc
from mapping_data import islands

import cellferry as cf


@pytest.fixture(scope="module")
def mapped():
    cells, tissue = islands(in_tissue=(80, 80, 0))
    cells.obs["type"] = cells.obs["type"].cat.rename_categories({"t0": "$x^$", "t1": "_L2/3"})
    tissue.obs["section"] = np.tile(["a", "b"], 80)
    return cf.tl.spatial_map(cells, tissue, slice_key="section", genes=tissue.var_names[1:], copy=True)


def test_measured_beside_imputed(mapped):
    axes = cf.pl.imputed_genes(*mapped, ["Gene0", "Gene1", "Gene50"], show=False)
    axes[0, 0].figure.canvas.draw()
    assert axes.shape == (2, 3)
    imputed = cf.tl.impute_genes(*mapped, "Gene0").X[:, 0]
    np.testing.assert_allclose(axes[0, 0].collections[0].get_array(), np.sort(mapped[1].X[:, 0]))
    np.testing.assert_allclose(axes[1, 0].collections[0].get_array(), np.sort(imputed))
    assert axes[1, 0].get_xlabel() == f"imputed, r = {np.corrcoef(imputed, mapped[1].X[:, 0])[0, 1]:.2f} (held out)"
    assert "fitted" in axes[1, 1].get_xlabel()
    assert not axes[0, 2].collections
    assert len(cf.pl.imputed_genes(*mapped, "Gene50", slices="b", show=False).item().collections[0].get_array()) == 80


def test_where_types_map(mapped):
    axes = cf.pl.mapped_cells(*mapped, "type", show=False)[0]
    axes[0].figure.canvas.draw()
    assert [ax.get_title() for ax in axes] == ["$x^$", "_L2/3", "t2"]
    assert [ax.get_xlabel() for ax in axes] == ["80 cells", "80 cells", "80 cells, 100% absent"]
    assert [np.count_nonzero(ax.collections[0].get_array() > 0.5) for ax in axes] == [80, 80, 0]
    with pytest.raises(KeyError, match="lacks 'B'"):
        cf.pl.mapped_cells(*mapped, "type", groups="B")


def test_scanpy_draws_the_results(mapped):
    cells, imputed = mapped[0].copy(), cf.tl.impute_genes(*mapped)
    for adata, color, key in ((cells, "mapping_status", "X_spatial"), (imputed, "Gene50", "spatial")):
        dots = sc.pl.embedding(adata, "spatial", color=color, sort_order=False, show=False).collections[0]
        np.testing.assert_allclose(dots.get_offsets(), adata.obsm[key])
