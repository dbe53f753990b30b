"""What turns a pipeline into a scanpy-style function."""

from typing import Any

from .._anndata.cells import Data, Keys, copy_of
from ..pipelines._base import Pipeline


def run_pipeline(kind: type[Pipeline], *, adata: Data, batch_key: Keys, copy: bool, **options: Any) -> Data | None:
    """Build the pipeline and fit it, in place or on a copy."""
    adata = copy_of(adata) if copy else adata
    kind(**options).fit(adata, batch_key)
    return adata if copy else None
