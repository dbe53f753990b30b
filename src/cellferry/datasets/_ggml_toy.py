"""The toy problem of global ground metric learning."""

import numpy as np
import pandas as pd
from anndata import AnnData

from ..ot._checks import require_count
from ..ot._types import Seed


def ggml_toy(*, n_samples: int = 10, n_cells: int = 100, n_dims: int = 2, rng: Seed = 0) -> AnnData:
    """Three classes of `n_samples` samples, which only a learned ground metric tells apart.

    Each sample has `n_cells` cells in three clusters along the first feature. The classes differ only in where the
    middle cluster lies on it. Along the other `n_dims` - 1 features, each sample's clusters are shifted at random,
    by far more. `obs` has "sample", "condition" and "cluster".
    """
    require_count(n_samples, "n_samples")
    require_count(n_cells, "n_cells")
    require_count(n_dims, "n_dims")
    generator = np.random.default_rng(rng)
    sample, cell = np.divmod(np.arange(3 * n_samples * n_cells), n_cells)
    condition, cluster = sample // n_samples, cell % 3
    centres = generator.normal(0, 15, (3 * n_samples, 3, n_dims))[sample, cluster]
    centres[:, 0] = 20 * (cluster - 1) + 5 * (condition - 1) * (cluster == 1)
    obs = {
        "sample": pd.Categorical.from_codes(sample, [f"s{k}" for k in range(3 * n_samples)]),
        "condition": pd.Categorical.from_codes(condition, ["control", "acute", "chronic"]),
        "cluster": pd.Categorical.from_codes(cluster, ["left", "middle", "right"]),
    }
    adata = AnnData(generator.normal(centres).astype(np.float32), pd.DataFrame(obs, np.arange(len(cell)).astype(str)))
    adata.var_names = ["signal", *(f"noise{k}" for k in range(1, n_dims))]
    return adata
