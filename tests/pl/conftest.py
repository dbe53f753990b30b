import anndata as ad
import numpy as np
import pandas as pd
import pytest
from matplotlib import pyplot as plt
from scipy import sparse


@pytest.fixture(autouse=True)
def close_figures():
    yield
    plt.close("all")


@pytest.fixture
def result():
    """Makes a stored result by hand. Batches lie in runs, and cell i lists its twin in the next batch."""

    def make(size=60, n_batches=2, dims=2):
        rng, n = np.random.default_rng(0), size * n_batches
        batch, kind = np.arange(n) // size, np.arange(n) % size % 3
        obs = {
            "batch": pd.Categorical.from_codes(batch, [f"b{b}" for b in range(n_batches)]),
            "type": pd.Categorical.from_codes(kind, ["$x^$", "_hidden", "T"]),
            "transport_matched": rng.uniform(0.2, 0.8, n),
        }
        adata = ad.AnnData(np.zeros((n, 1)), obs=pd.DataFrame(obs, index=np.arange(n).astype(str)))
        adata.obsm["X_transport"] = rng.normal(size=(n, dims)) + 12 * np.eye(3, dims)[kind]
        adata.obsm["transport_input"] = adata.obsm["X_transport"] + 30 * batch[:, None]
        adata.obsp["transport_coupling"] = sparse.eye(n, k=size, format="csr")
        params = {"batch_key": np.array(["batch"], object)}
        adata.uns["transport"] = {"schema_version": 1, "n_obs": n, "params": params}
        return adata

    return make
