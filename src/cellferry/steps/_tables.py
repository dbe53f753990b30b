"""Mass summed by groups of cells."""

import numpy as np
from scipy import sparse

from ..ot import Coupling
from ..ot._coupling import safe_inverse
from ..ot._threads import blocks
from ..ot._types import Array

_BLOCK_VALUES = 2**24


def indicator(labels: Array, count: int) -> sparse.csr_matrix:
    """Cells × labels."""
    return sparse.csr_matrix((np.ones(len(labels)), labels, np.arange(len(labels) + 1)), (len(labels), count))


def summed(coupling: Coupling, rows: Array, columns: Array) -> Array:
    """The mass from each group of sources to each group of targets, where the groups are numbered from 0."""
    senders, receivers = indicator(rows, rows.max() + 1).T, indicator(columns, columns.max() + 1).tocsc()
    parts = blocks(receivers.shape[1], max(1, _BLOCK_VALUES // max(coupling.shape)))
    return np.hstack([senders @ coupling.pull(receivers[:, part]) for part in parts])


def shares(table: Array, axis: int | tuple[int, ...]) -> Array:
    """A table that sums to 1 along these axes, or stays 0."""
    return table * safe_inverse(table.sum(axis, keepdims=True))
