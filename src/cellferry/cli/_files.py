"""Reads and writes the command's files."""

import os
import warnings
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

_CHUNK_ROWS = 250


def check_output(output: Path) -> None:
    """Refuse, before any work, a path that cannot or must not be written."""
    if output.suffix not in (".h5ad", ".zarr"):
        raise ValueError(f"The output must end in .h5ad or .zarr, but is {output}.")
    if not output.parent.is_dir():
        raise FileNotFoundError(f"The output's folder {output.parent} does not exist.")
    is_store = any((output / name).exists() for name in ("zarr.json", ".zgroup"))
    if output.exists() and not (is_store if output.suffix == ".zarr" else output.is_file()):
        raise FileExistsError(f"{output} exists and is not {output.suffix} data, so it will not be replaced.")


def read(source: Path, *, lazily: bool) -> Any:
    """An AnnData. Read lazily, its X, layers and raw X are Dask arrays."""
    import anndata  # here, so that --help is instant

    if not source.exists():
        raise FileNotFoundError(f"{source} does not exist.")
    try:
        if lazily:
            return _read_lazily(source)
        return anndata.read_zarr(source) if source.is_dir() else anndata.read_h5ad(source)
    except ImportError as error:
        raise ImportError(f'{error}: pip install "cellferry[dask]".') from error
    except Exception as error:
        raise ValueError(f"{source} cannot be read as AnnData: {error}") from error


def _read_lazily(source: Path) -> Any:
    import anndata
    import h5py
    import zarr
    from anndata.experimental import read_elem_lazy

    def element(path: str, stored: Any) -> Any:
        if path in ("", "/raw", "/layers") and hasattr(stored, "keys"):  # an absent raw is stored as a null array
            return {name: element(f"{path}/{name}", stored[name]) for name in stored}
        is_expression = path in ("/X", "/raw/X") or path.startswith("/layers/")
        return read_elem_lazy(stored) if is_expression else anndata.io.read_elem(stored)

    if source.is_dir():
        return anndata.AnnData(**element("", zarr.open_group(source.resolve(), mode="r")))
    with h5py.File(source.resolve()) as file:
        return anndata.AnnData(**element("", file))


def write(results: dict[Path, Any]) -> None:
    """Write each beside its output and then rename them, so that no reader ever sees half of one."""
    import anndata

    with ExitStack() as stack:
        stack.enter_context(anndata.settings.override(allow_write_nullable_strings=True))  # the input may have them
        moves = []
        for output, adata in results.items():
            # After an error, zarr's threads may still be writing; that must not hide the error.
            scratch = TemporaryDirectory(prefix=".cellferry-", dir=output.resolve().parent, ignore_cleanup_errors=True)
            folder = stack.enter_context(scratch)
            fresh = Path(folder) / f"new{output.suffix}"
            _write_zarr(adata, fresh) if output.suffix == ".zarr" else adata.write_h5ad(fresh)
            moves.append((fresh, output.resolve()))
        for fresh, output in moves:
            _replace(fresh, output)


def _write_zarr(adata: Any, path: Path) -> None:
    """Dense Dask arrays go in chunks of whole rows, as they are computed. zarr's own would be rewritten many times."""
    import anndata
    import zarr

    def by_rows(write: Any, group: Any, name: str, element: Any, *, dataset_kwargs: Any, iospec: Any) -> None:
        if iospec.encoding_type == "array" and hasattr(element, "compute"):
            dataset_kwargs = {**dataset_kwargs, "chunks": (_CHUNK_ROWS, element.shape[1])}
        write(group, name, element, dataset_kwargs=dataset_kwargs)

    adata.strings_to_categoricals()
    root = zarr.open_group(path, mode="w")
    anndata.experimental.write_dispatched(root, "/", adata, callback=by_rows)
    with warnings.catch_warnings(action="ignore"):  # zarr calls it non-standard; anndata's own writer does it too
        zarr.consolidate_metadata(root.store)


def _replace(fresh: Path, output: Path) -> None:
    old = fresh.with_name("old")
    try:
        if output.is_dir():  # a folder cannot be renamed onto another
            os.replace(output, old)
        os.replace(fresh, output)
    finally:
        if old.exists() and not output.exists():
            os.replace(old, output)
