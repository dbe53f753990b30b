"""Reads the positions of spots or cells in a tissue."""

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy import sparse

from ..ot._types import Array
from .cells import listed, lookup


def read_coordinates(adata: AnnData, spatial_key: str) -> Array:
    """A float64 copy of `obsm[spatial_key]`: two or three finite coordinates for each row."""
    where = f"obsm[{spatial_key!r}]"
    values = lookup(adata.obsm, spatial_key, "obsm (spatial_key names the coordinates)")
    if hasattr(values, "columns"):  # nullable columns hold pd.NA, and lazy ones are read here
        values = np.column_stack([np.asarray(values[name]) for name in values.columns])
    values = values.toarray() if sparse.issparse(values) else np.asarray(values)
    if values.ndim != 2 or values.shape[1] not in (2, 3):
        raise ValueError(f"{where} must have 2 or 3 columns of coordinates, but has shape {values.shape}.")
    try:
        # Not through float32, which would round the large integers of pixel or nanometre coordinates.
        points = np.where(pd.isna(values), np.nan, values).astype(np.float64)
    except (TypeError, ValueError) as error:
        raise TypeError(f"{where} must hold numbers: {error}.") from None
    if (bad := ~np.isfinite(points).all(1)).any():
        raise ValueError(
            f"{where} has missing or non-finite coordinates for {np.count_nonzero(bad)} of {len(points)} rows: "
            f"{listed(adata.obs_names[bad], 5)}. Drop those rows."
        )
    return points
