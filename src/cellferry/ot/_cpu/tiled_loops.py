"""The compiled loops on a tiled support.

Each group of rows gathers its own columns into a small dense problem, runs the dense loop on it, and puts the
result back. A task is a run of such groups.
"""

from typing import NamedTuple

import numpy as np
from numba import njit

from .._kernel import GROUP
from .._types import Array
from . import loops
from .loops import Operands, Scratch

_compiled = njit(cache=True, nogil=True, error_model="numpy", no_cfunc_wrapper=True)


class Support(NamedTuple):
    """Row group g is rows bounds[g]:bounds[g + 1], and sees the column groups groups[starts[g]:starts[g + 1]]."""

    bounds: Array
    starts: Array
    groups: Array
    log_weights: Array


class Gathered(NamedTuple):
    """One thread's flat buffers."""

    right: Array
    columns: Array
    codes: Array
    values: Array
    task: Array


@_compiled
def _copy(source: Array, out: Array, groups: Array, size: int) -> None:
    """Line up the groups' runs of `size` values."""
    for place in range(len(groups)):
        start, at = np.uintp(groups[place] * size), np.uintp(place * size)
        for k in range(np.uintp(size)):
            out[at + k] = source[start + k]


@_compiled
def _add_back(sums: Array, out: Array, groups: Array, size: int, factor: float) -> None:
    """The inverse of `_copy`, which adds, and clears `sums`."""
    weight = out.dtype.type(factor)
    for place in range(len(groups)):
        start, at = np.uintp(groups[place] * size), np.uintp(place * size)
        for k in range(np.uintp(size)):
            out[start + k] += weight * sums[at + k]
            sums[at + k] = 0


@_compiled
def _gather(whole: Operands, support: Support, local: Gathered, g: int) -> tuple[Operands, Array]:
    groups = support.groups[support.starts[g] : support.starts[g + 1]]
    length, (_, depth, width), n_bans = GROUP * len(groups), whole.right.shape, len(whole.bans_equal)
    _copy(whole.right.reshape(-1), local.right, groups, GROUP * depth)
    _copy(whole.columns[0], local.columns, groups, GROUP)
    for place in range(len(groups)):
        for k in range(GROUP):
            local.columns[place * GROUP + k] += support.log_weights[support.starts[g] + place]
    for ban in range(n_bans):
        _copy(whole.column_codes[ban], local.codes[ban * length :], groups, GROUP)
    local.task[0, 0], local.task[0, 1] = support.bounds[g], support.bounds[g + 1]
    right = local.right[: length * depth].reshape(length // width, depth, width)
    columns, codes = local.columns[:length].reshape(1, length), local.codes[: n_bans * length].reshape(n_bans, length)
    return Operands(
        whole.form, whole.gain, whole.left, right, columns, whole.row_codes, codes, whole.bans_equal
    ), groups


@_compiled
def sweep(
    whole: Operands,
    support: Support,
    scratch: Scratch,
    local: Gathered,
    tasks: Array,
    task: int,
    row_terms: Array,
    log_a: Array,
    damping: float,
    ceiling: float,
    log_rows: Array,
    column_sums: Array,
    column_scales: Array,
) -> None:
    scale, total = -1e300, column_sums[task]
    own_scale = column_scales[task : task + 1]
    for g in range(tasks[task, 0], tasks[task, 1]):
        operands, groups = _gather(whole, support, local, g)
        sums = local.values[: GROUP * len(groups)].reshape(1, GROUP * len(groups))
        loops.sweep(operands, scratch, local.task, 0, row_terms, log_a, damping, ceiling, log_rows, sums, own_scale)
        if own_scale[0] > scale:
            shrink = 2.0 ** (scale - own_scale[0] - 1)
            for j in range(len(total)):
                total[j] *= shrink
            scale = own_scale[0] + 1
        _add_back(local.values, total, groups, GROUP, 2.0 ** (own_scale[0] - scale) * (own_scale[0] - scale > -45))
    own_scale[0] = scale


@_compiled
def average(
    whole: Operands,
    support: Support,
    scratch: Scratch,
    local: Gathered,
    tasks: Array,
    task: int,
    values: Array,
    out: Array,
) -> None:
    size = GROUP * values.shape[2]
    for g in range(tasks[task, 0], tasks[task, 1]):
        operands, groups = _gather(whole, support, local, g)
        _copy(values.reshape(-1), local.values, groups, size)
        own = local.values[: len(groups) * size].reshape(1, GROUP * len(groups), values.shape[2])
        loops.average(operands, scratch, local.task, 0, own, out)


@_compiled
def spread(
    whole: Operands,
    support: Support,
    scratch: Scratch,
    local: Gathered,
    tasks: Array,
    task: int,
    values: Array,
    out: Array,
) -> None:
    _, _, wide, width = out.shape
    for g in range(tasks[task, 0], tasks[task, 1]):
        operands, groups = _gather(whole, support, local, g)
        length = GROUP * len(groups)
        sums = local.values[: length * wide].reshape(1, length // width, wide, width)
        loops.spread(operands, scratch, local.task, 0, values, sums)
        _add_back(local.values, out[task].reshape(-1), groups, GROUP * wide, 1.0)


@_compiled
def strongest(
    whole: Operands,
    support: Support,
    scratch: Scratch,
    local: Gathered,
    tasks: Array,
    task: int,
    indices: Array,
    exponents: Array,
) -> None:
    for g in range(tasks[task, 0], tasks[task, 1]):
        operands, groups = _gather(whole, support, local, g)
        loops.strongest(operands, scratch, local.task, 0, indices, exponents)
        for i in range(support.bounds[g], support.bounds[g + 1]):
            for k in range(indices.shape[1]):
                j = indices[i, k]
                if j >= 0:
                    indices[i, k] = groups[j // GROUP] * GROUP + j % GROUP
