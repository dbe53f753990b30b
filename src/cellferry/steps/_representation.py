"""Variable genes and principal components, from blocks of cells: a sparse matrix is never dense as a whole."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol, Self

import numpy as np
from scipy import linalg, sparse
from scipy.sparse.linalg import eigsh

from .._log import progress
from .._settings import settings
from ..ot._types import Array

_CHEAP = 1e9


class Blocks(Protocol):
    """Reads the data again: runs of rows, and their values as a dense or CSR matrix.

    With `job`, it gives `job(values, *per_cell)` in their place, each array cut to the run. A job may run on
    another machine, so it must pickle.
    """

    def __call__(
        self, job: Callable[..., Any] | None = None, *per_cell: Array, costly: bool = False
    ) -> Iterable[tuple[slice, Any]]: ...


def dense(block: Any) -> Array:
    """A block as an array."""
    return block.toarray() if sparse.issparse(block) else block


def sums_by_code(block: Any, codes: Array, count: int) -> Array:
    """The sum of each code's rows."""
    return dense(sparse.csr_matrix((np.ones(len(codes)), (codes, np.arange(len(codes)))), (count, len(codes))) @ block)


def _batch_moments(block: Any, codes: Array) -> tuple[Array, Array, Array]:
    present, local = np.unique(codes, return_inverse=True)
    if sparse.issparse(block):
        squares = np.bincount(block.indices, np.square(block.data, dtype=float), block.shape[1])
    else:
        squares = np.einsum("ij,ij->j", block, block, dtype=float)
    return present, sums_by_code(block, local, len(present)), squares


def variable_genes(read: Blocks, codes: Array, n_genes: int, count: int) -> Array:
    """The `count` genes whose variance within batches most exceeds that of genes with a like mean."""
    sizes = np.bincount(codes)
    sums, squares = np.zeros((len(sizes), n_genes)), np.zeros(n_genes)
    for _, (present, more_sums, more_squares) in read(_batch_moments, codes):
        sums[present] += more_sums
        squares += more_squares
    means, variances = sums.sum(0), squares - (sums**2 / sizes[:, None]).sum(0)
    varying = np.flatnonzero(variances > 1e-12 * squares)
    if len(varying) <= count:
        return varying if len(varying) else np.arange(min(count, n_genes))
    bins = np.array_split(varying[np.argsort(means[varying], kind="stable")], 40)
    trend = np.array([[np.median(values[genes]) for genes in bins if len(genes)] for values in (means, variances)])
    excess = variances[varying] - np.interp(means[varying], *trend)
    return np.sort(varying[np.argsort(-excess, kind="stable")[:count]])


@dataclass(frozen=True)
class PrincipalAxes:
    """A fitted PCA."""

    mean: Array
    components: Array
    """Genes × components."""

    @classmethod
    def fit(cls, read: Blocks, shape: tuple[int, int], n_comps: int) -> Self:
        """Find the leading axes of the covariance."""
        n, g = shape
        k, size = min(n_comps, g, max(n - 1, 1)), n if 2 * n < g else g
        settings.require_memory(12.0 * size * g, f"The covariance of {g} genes", "Select fewer genes with mask_var")
        mean, largest = np.zeros(g), 0.0
        for _, (part, peak) in read(partial(_mean_and_peak, n)):
            mean, largest = mean + part, max(largest, peak)
        # Where it costs nothing, float64 makes the PCs the same to the last bit however the input is stored.
        unit = (np.float64 if n * g * size < _CHEAP else np.float32)(largest or 1)
        if size < g:  # few cells: their own products have the same spectrum
            centred = np.concatenate([block for _, block in read(partial(_centred, mean, unit))])
            axes = np.linalg.qr((centred.T @ _leading(centred @ centred.T, k, n)).astype(float))[0]
        else:
            scatter = np.zeros((g, g), unit.dtype)
            for _, part in progress(read(partial(_scatter, mean, unit), costly=True), "PCA"):
                scatter += part
            axes = _leading(scatter, k, n)
        axes = axes * np.sign(axes[np.abs(axes).argmax(0), np.arange(k)])
        return cls(mean, np.ascontiguousarray(axes, np.float32))

    def project(self, read: Blocks) -> Array:
        """Cells × components."""
        return np.concatenate([points for _, points in read(self._projected)])

    def _projected(self, block: Any) -> Array:
        axes = self.components.astype(float)
        return (block @ axes - self.mean @ axes).astype(np.float32)


def _mean_and_peak(n: int, block: Any) -> tuple[Array, float]:
    peak = np.abs(block.data if sparse.issparse(block) else block).max(initial=0)
    return block.T @ np.full(block.shape[0], 1 / n), peak


def _leading(products: Array, k: int, n: int) -> Array:
    """The first `k` eigenvectors of a matrix of products that `n` cells gave."""
    size = len(products)
    if size <= max(500, 4 * k) or n <= 4 * k or not products.any():
        return linalg.eigh(products.astype(float), subset_by_index=(size - k, size - 1))[1][:, ::-1]
    return eigsh(products, k, v0=np.sin(np.arange(1, size + 1, dtype=products.dtype)))[1][:, ::-1]


def _centred(mean: Array, unit: np.floating, block: Any) -> Array:
    centred = dense(block).astype(np.result_type(block.dtype, unit), copy=not sparse.issparse(block))
    centred -= mean.astype(centred.dtype)
    centred /= unit
    return centred.astype(unit.dtype, copy=False)


def _scatter(mean: Array, unit: np.floating, block: Any) -> Array:
    centred = _centred(mean, unit, block)
    return centred.T @ centred
