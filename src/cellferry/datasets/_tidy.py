"""From the sources' formats to AnnData."""

import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy import sparse

UNSTATED = "The source does not say who made them."


def tidy(values: Any, obs: pd.DataFrame, features: Iterable[str], *, study: str, labels: str) -> AnnData:
    """Float32 values, categorical text, plain NumPy numbers, and the credit in `uns["source"]`."""
    columns = {
        str(name): np.array(column.tolist()) if pd.api.types.is_numeric_dtype(column) else _categories(column)
        for name, column in obs.items()
    }
    return AnnData(
        sparse.csr_matrix(values, dtype=np.float32)
        if sparse.issparse(values)
        else np.array(values, np.float32, order="C"),
        obs=pd.DataFrame(columns, index=[str(name) for name in obs.index]),
        var=pd.DataFrame(index=[str(name) for name in features]),
        uns={"source": {"study": study, "labels": labels}},
    )


def _categories(column: pd.Series) -> pd.Categorical:
    """Of Python's own strings, which every version of anndata can write."""
    found = pd.Categorical(column).remove_unused_categories()
    return pd.Categorical.from_codes(found.codes, [str(name) for name in found.categories], found.ordered)


def numbered(prefix: str, count: int, first: int = 1) -> list[str]:
    """Names for what the source leaves unnamed."""
    return [f"{prefix}{number}" for number in range(first, first + count)]


def read_r(file: Path) -> Any:
    """The one object in an R data file."""
    import rdata

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Missing constructor for R class")  # its slots are all that is needed
        if file.suffix == ".rds":
            return rdata.read_rds(file)
        (content,) = rdata.read_rda(file).values()
        return content


def cells_by_genes(matrix: Any) -> sparse.csr_matrix:
    """The transpose of an R dgCMatrix."""
    return sparse.csr_matrix((matrix.x, matrix.i, matrix.p), shape=tuple(matrix.Dim[::-1]))
