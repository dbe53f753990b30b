"""One matrix of expression, in memory, backed or lazy, as runs of rows."""

from collections.abc import Callable, Iterator
from contextlib import nullcontext
from copy import copy
from dataclasses import dataclass
from functools import partial
from itertools import islice, pairwise
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData
from anndata.experimental import read_elem_lazy
from scipy import sparse

from .._settings import settings
from .._workers import active_client, stream
from ..ot._threads import blocks, run_all, serial_blas
from ..ot._types import Array
from ..steps._representation import dense
from .cells import lookup

_BLOCK_VALUES, _BLOCKS_AT_ONCE = 2**24, 4
_LAZY_PARTS = 4  # each of Dask's threads holds several copies of a block of a lazy layer


def in_memory(values: Any) -> Any:
    """Any matrix that AnnData holds, as an array or CSR matrix of floats. It may share memory with the input."""
    if hasattr(values, "columns"):  # a DataFrame, perhaps lazy or of nullable types
        values = pd.DataFrame({name: np.asarray(values[name]) for name in values.columns}).infer_objects().to_numpy()
    values = values.compute() if is_lazy(values) else values
    if type(values) is not sparse.csr_matrix:
        values = sparse.csr_matrix(values) if sparse.issparse(values) else np.asarray(values)
    if values.dtype.kind not in "biuf":
        raise TypeError(f"Expected numbers, but got values of type {values.dtype}.")
    if sparse.issparse(values) and not values.has_canonical_format:
        values = values.copy()
        values.sum_duplicates()
    return values if values.dtype == np.float64 else values.astype(np.float32, copy=False)


def is_lazy(values: Any) -> bool:
    """Whether these are a Dask array."""
    return hasattr(values, "compute")


def is_in_memory(matrix: Any) -> bool:
    """Whether this is neither backed nor lazy."""
    return sparse.issparse(matrix) or isinstance(matrix, np.ndarray)


def matrix_of(part: AnnData, layer: str | None) -> Any:
    """X or a layer, in a form from which rows are quick to cut."""
    matrix = part.X if layer is None else lookup(part.layers, layer, "layers")
    if matrix is None:
        raise ValueError("X is empty. Pass use_rep or layer.")
    if getattr(matrix, "format", "csr") == "csr":
        return matrix
    if not sparse.issparse(matrix):
        size = 16.0 * matrix.group["data"].shape[0]
        settings.require_memory(size, "A backed matrix that is stored by columns", "Store it as CSR, which streams")
    return sparse.csr_matrix(matrix if sparse.issparse(matrix) else matrix.to_memory())


def stays_lazy(cells: int, matrix: Any) -> bool:
    """Whether a dense layer of this matrix, with as many cells in all, is left to Dask."""
    return is_lazy(matrix) or (not is_in_memory(matrix) and 4.0 * cells * matrix.shape[1] > settings.memory_budget)


@dataclass(frozen=True)
class Source:
    """Some columns of a matrix."""

    matrix: Any
    columns: Array
    factors: Array | None = None
    """What brings each cell to the common total, where the values are counts."""

    def read(
        self, job: Callable[..., Any] | None = None, *per_cell: Array, costly: bool = False
    ) -> Iterator[tuple[slice, Any]]:
        """As `steps._representation.Blocks`."""
        matrix, (n, width) = self.matrix, self.matrix.shape
        columns = None if np.array_equal(self.columns, np.arange(width)) else self.columns
        # Of a sparse block, only the chosen columns can become dense.
        runs = _runs(matrix, max(len(self.columns), 4 * matrix.nnz // n) if sparse.issparse(matrix) else width)
        jobs = ((self._job(rows, columns, job, per_cell), _cut(matrix, rows)) for rows in runs)
        # Sending a block away costs more than a light job on it.
        if is_lazy(matrix) or (costly and active_client() is not None):
            return zip(runs, stream(jobs), strict=True)
        # A costly job makes its block dense, and has BLAS's threads.
        at_once = _BLOCKS_AT_ONCE if is_in_memory(matrix) and not costly else 1
        return zip(runs, _on_threads(jobs, at_once), strict=True)

    def sample(self) -> Any:
        """Evenly spaced rows, as they are stored."""
        n, width = self.matrix.shape
        return in_memory(self.matrix[:: 1 + n // min(2000, 1 + _BLOCK_VALUES // width)])[:, self.columns]

    def layer(self, change: Callable[..., Array] | None, per_cell: tuple[Array, ...], *, lazy: bool) -> Any:
        """All of the matrix as dense float32, with `change` applied to this source's columns."""
        job, (n, width) = partial(_changed, change, self.columns), self.matrix.shape
        if not lazy:
            out = np.empty((n, width), np.float32)
            for rows in _runs(self.matrix, width):
                out[rows] = self._job(rows, None, job, per_cell)(self.matrix[rows])
            return out
        import dask
        import dask.array as da

        matrix = self.matrix
        if not is_lazy(matrix):
            matrix = read_elem_lazy(
                getattr(matrix, "group", matrix), chunks=(_runs(matrix, _LAZY_PARTS * width)[0].stop, width)
            )
        tasks = [
            (dask.delayed(self._job(rows, None, job, per_cell), pure=False, traverse=False)(matrix[rows]), rows)
            for rows in _runs(matrix, _LAZY_PARTS * width)
        ]
        return da.concatenate(
            [da.from_delayed(task, (rows.stop - rows.start, width), np.float32) for task, rows in tasks]
        )

    def _job(self, rows: slice, columns: Array | None, job: Any, per_cell: tuple[Array, ...]) -> Callable[[Any], Any]:
        """Holds only what these rows need, since it may be sent to a worker."""
        factors = None if self.factors is None else self.factors[rows]
        return partial(_run, columns, factors, job, tuple(values[rows] for values in per_cell))


def _cut(matrix: Any, rows: slice) -> Any:
    """Some rows; of a sparse matrix too, as a view. scipy's slicing and its constructor would both copy them."""
    if not sparse.issparse(matrix):
        return matrix[rows]
    starts = matrix.indptr[rows.start : rows.stop + 1]
    block = sparse.csr_matrix((len(starts) - 1, matrix.shape[1]), dtype=matrix.dtype)
    block.data, block.indices = (values[starts[0] : starts[-1]] for values in (matrix.data, matrix.indices))
    block.data.flags.writeable = block.indices.flags.writeable = False
    block.indptr = starts - starts[0]
    return block


def _on_threads(jobs: Iterator[tuple[Callable[[Any], Any], Any]], at_once: int) -> Iterator[Any]:
    while wave := list(islice(jobs, at_once)):
        with serial_blas() if len(wave) > 1 else nullcontext():
            results = run_all(lambda job: job[0](job[1]), wave)
        yield from results


def _runs(matrix: Any, values_per_row: int) -> list[slice]:
    n, size = matrix.shape[0], max(1, _BLOCK_VALUES // values_per_row)
    if not is_lazy(matrix):
        return blocks(n, size)
    # A chunk is read whole, so runs end where chunks do, unless one is too large to be dense.
    ends = np.cumsum(matrix.chunks[0])
    bounds = pairwise([0, *ends[np.diff(ends // size, prepend=0) > 0].tolist(), n])
    return [
        slice(start + run.start, start + run.stop) for start, stop in bounds for run in blocks(stop - start, 4 * size)
    ]


def _run(columns: Array | None, factors: Array | None, job: Any, per_cell: tuple[Array, ...], block: Any) -> Any:
    block = in_memory(block)
    block = block if columns is None else block[:, columns]
    block = block if factors is None else log_normalized(block, factors)
    return block if job is None else job(block, *per_cell)


def _changed(change: Callable[..., Array] | None, columns: Array, block: Any, *per_cell: Array) -> Array:
    values = dense(block).astype(np.float32, copy=not sparse.issparse(block))
    if change is None:
        return values
    if np.array_equal(columns, np.arange(values.shape[1])):
        return change(values, *per_cell)
    values[:, columns] = change(values[:, columns], *per_cell)
    return values


def log_normalized(block: Any, factors: Array) -> Any:
    factors = factors.astype(np.float32)
    if not sparse.issparse(block):
        return np.log1p(block.astype(np.float32, copy=False) * factors[:, None])
    logged, data = copy(block), np.repeat(factors, np.diff(block.indptr))
    data *= block.data.astype(np.float32, copy=False)
    logged.data = np.log1p(data, out=data)
    return logged
