"""The compiled loops. Each fills a strip of rows with exponents in cache, consumes it, and moves on.

Exponents are in base 2. A task is a row of (start, stop, group): a run of rows that share column terms.
The loops allocate nothing and release the GIL, so Python threads run them side by side.
"""

import math
from typing import NamedTuple

import numpy as np
from numba import njit

from .._types import Array
from .simd import (
    FLUSH_BELOW,
    PART_ROWS,
    TILE_BYTES,
    TILE_ROWS,
    above,
    equal_to,
    lane_max,
    multiply_part,
    multiply_row,
    multiply_tile,
    row_dot,
    row_exp2,
    row_max,
    set_bits,
)

STRIP = 24
PRODUCT, ROOT, MATRIX = range(3)
_inner = njit(cache=True, nogil=True, error_model="numpy", no_cpython_wrapper=True, no_cfunc_wrapper=True)
_outer = njit(cache=True, nogil=True, error_model="numpy", no_cfunc_wrapper=True)


class Operands(NamedTuple):
    """The exponent of a pair is its column's term plus, by `form`:

    PRODUCT: gain * left @ right; ROOT: -gain * sqrt(left @ right); MATRIX: -gain * left.
    """

    form: int
    gain: float
    left: Array
    right: Array  # tiles × depth × tile width
    columns: Array  # groups × padded columns; padding is -inf
    row_codes: Array  # bans × rows
    column_codes: Array  # bans × padded columns
    bans_equal: Array


class Scratch(NamedTuple):
    """One thread's work space."""

    strip: Array
    packed: Array  # depth × STRIP
    zeros: Array  # a strip row
    weights: Array  # what normalises each row of the strip
    log_sums: Array
    block: Array  # STRIP × padded values
    columns: Array  # of the candidates in the block's first row


@_outer
def lay_in_tiles(values: Array, out: Array) -> None:
    """Copy columns × values into `out`, which is tiles × values × tile width."""
    width = TILE_BYTES // out.itemsize
    for j in range(len(values)):
        for k in range(values.shape[1]):
            out[j // width, k, j % width] = values[j, k]


@_inner
def _fill(operands: Operands, scratch: Scratch, first: int, count: int, group: int) -> None:
    form, gain, left, right, columns, row_codes, column_codes, bans_equal = operands
    strip, packed = scratch.strip, scratch.packed
    width, stride, depth = TILE_BYTES // strip.itemsize, strip.shape[1], left.shape[1]
    factor = strip.dtype.type(gain)
    if form == MATRIX:
        for r in range(count):
            for j in range(depth):
                strip[r, j] = columns[group, j] - factor * left[first + r, j]
            for j in range(depth, columns.shape[1]):
                strip[r, j] = -np.inf
    else:
        base, base_at = (columns, group * columns.shape[1]) if form == PRODUCT else (scratch.zeros, 0)
        scale = factor if form == PRODUCT else strip.dtype.type(1)
        for r in range(count):
            for k in range(depth):
                packed[k, r] = scale * left[first + r, k]
        for tile in range(right.shape[0]):
            j = tile * width
            for r in range(0, count, TILE_ROWS):
                multiply_tile(
                    strip, r * stride + j, stride, base, base_at + j, 0,
                    packed, r, 1, STRIP, right, j * depth, width, depth,
                )  # fmt: skip
        if form == ROOT:
            for r in range(count):
                for j in range(columns.shape[1]):
                    strip[r, j] = columns[group, j] - factor * math.sqrt(abs(strip[r, j]))
    never = strip.dtype.type(-np.inf)
    for ban in range(len(bans_equal)):
        for r in range(count):
            code, equal = row_codes[ban, first + r], bans_equal[ban]
            if code >= 0:
                for j in range(columns.shape[1]):
                    other = column_codes[ban, j]
                    strip[r, j] = never if (other >= 0) & ((other == code) == equal) else strip[r, j]


@_inner
def _fill_powers(operands: Operands, scratch: Scratch, first: int, count: int, group: int) -> None:
    """Fill the strip with powers, each row scaled to a largest entry of 1, so that nothing can overflow."""
    _fill(operands, scratch, first, count, group)
    strip, length = scratch.strip, operands.columns.shape[1]
    for r in range(count):
        top = row_max(strip, r * strip.shape[1], length)
        total = row_exp2(strip, r * strip.shape[1], length, top)
        scratch.weights[r] = 1 / total if total > 0 else 0
        scratch.log_sums[r] = top if total > 0 else -np.inf
    for r in range(count, STRIP):  # the tiles read these rows too
        scratch.weights[r] = 0
        if r < count + -count % TILE_ROWS:
            row_exp2(strip, r * strip.shape[1], length, np.inf)


@_outer
def sweep(
    operands: Operands,
    scratch: Scratch,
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
    """Row sums, the rows' update and the column sums under it, from one pass."""
    start, stop, group = tasks[task, 0], tasks[task, 1], tasks[task, 2]
    strip, weights, log_mass = scratch.strip, scratch.weights, scratch.log_sums
    length, scale = column_sums.shape[1], -1e300
    for first in range(start, stop, STRIP):
        count = min(STRIP, stop - first)
        _fill_powers(operands, scratch, first, count, group)
        heaviest = scale
        for r in range(count):
            total = -np.inf
            if weights[r] > 0:
                total = log_mass[r] - math.log2(weights[r]) + row_terms[first + r]
                log_mass[r] = log_a[first + r] + total + min(ceiling, -damping * total)
            log_rows[first + r] = total
            heaviest = max(heaviest, log_mass[r])
        if heaviest > scale:  # sums are kept relative to the heaviest row so far
            shrink = 2.0 ** (scale - heaviest - 1)
            for j in range(length):
                column_sums[task, j] *= shrink
            scale = heaviest + 1
        for r in range(count):
            weights[r] *= 2.0 ** (log_mass[r] - scale) if log_mass[r] - scale > FLUSH_BELOW * 0.75 else 0.0
        for j in range(0, length, TILE_BYTES // strip.itemsize):
            at = task * length + j
            multiply_row(column_sums, at, 0, column_sums, at, 0, weights, 0, 0, 1, strip, j, strip.shape[1], count)
    column_scales[task] = scale


@_outer
def average(operands: Operands, scratch: Scratch, tasks: Array, task: int, values: Array, out: Array) -> None:
    """Each row's weighted mean of its group's `values` (groups × padded columns × padded values).

    Values that are too few to pad come in tiles, as `Operands.right` does.
    """
    start, stop, group = tasks[task, 0], tasks[task, 1], tasks[task, 2]
    strip, block = scratch.strip, scratch.block
    width, stride, length, wide = TILE_BYTES // strip.itemsize, strip.shape[1], values.shape[1], values.shape[2]
    for first in range(start, stop, STRIP):
        count = min(STRIP, stop - first)
        _fill_powers(operands, scratch, first, count, group)
        for p in range(wide % width):
            for r in range(count):
                block[r, p] = row_dot(strip, r * stride, length, values, group * length * wide + p * width, wide)
        for p in range(0, wide - wide % width, width):
            for r in range(0, count, TILE_ROWS):
                multiply_tile(
                    block, r * wide + p, wide, scratch.zeros, 0, 0,
                    strip, r * stride, stride, 1, values, group * length * wide + p, wide, length,
                )  # fmt: skip
        for r in range(count):
            weight = scratch.weights[r]
            for p in range(out.shape[1]):
                out[first + r, p] = weight * block[r, p]


@_outer
def spread(operands: Operands, scratch: Scratch, tasks: Array, task: int, values: Array, out: Array) -> None:
    """Share each row's `values` among the columns; `out` is tasks × tiles × values × tile width."""
    start, stop, group = tasks[task, 0], tasks[task, 1], tasks[task, 2]
    strip, block = scratch.strip, scratch.block
    stride, (_, tiles, wide, width) = strip.shape[1], out.shape
    for first in range(start, stop, STRIP):
        count = min(STRIP, stop - first)
        _fill_powers(operands, scratch, first, count, group)
        for r in range(count):
            weight = scratch.weights[r]
            for p in range(values.shape[1]):
                block[r, p] = weight * values[first + r, p]
        for tile in range(tiles):
            j, p = tile * width, 0
            while p < wide:
                at = ((task * tiles + tile) * wide + p) * width
                if wide - p >= TILE_ROWS:
                    multiply_tile(out, at, width, out, at, width, block, p, 1, wide, strip, j, stride, count)
                    p += TILE_ROWS
                elif wide - p >= PART_ROWS:
                    multiply_part(out, at, width, out, at, width, block, p, 1, wide, strip, j, stride, count)
                    p += PART_ROWS
                else:
                    multiply_row(out, at, width, out, at, width, block, p, 1, wide, strip, j, stride, count)
                    p += 1


@_outer
def shares(operands: Operands, scratch: Scratch, tasks: Array, task: int, out: Array) -> None:
    """The rows themselves, each summing to 1."""
    start, stop, group = tasks[task, 0], tasks[task, 1], tasks[task, 2]
    strip = scratch.strip
    for first in range(start, stop, STRIP):
        count = min(STRIP, stop - first)
        _fill_powers(operands, scratch, first, count, group)
        for r in range(count):
            weight = scratch.weights[r]
            for j in range(out.shape[1]):
                out[first + r, j] = weight * strip[r, j]


@_inner
def _lowest_bit(mask: int) -> int:
    return set_bits((mask - 1) & ~mask)


@_inner
def _place(strip: Array, at: int, length: int, value: float) -> int:
    """Where a row first has this value; -1 for that of a forbidden pair."""
    if value > -np.inf:
        for j in range(0, length, TILE_BYTES // strip.itemsize):
            mask = equal_to(strip, at + j, value)
            if mask:
                return j + _lowest_bit(mask)
    return -1


@_inner
def _rank(
    strip: Array, r: int, values: Array, columns: Array, found: int, indices: Array, exponents: Array, i: int
) -> None:
    """Put the best candidates in row i of the outputs. Counting who beats each one has no branch to mispredict."""
    width, k = TILE_BYTES // values.itemsize, indices.shape[1]
    for c in range(found):
        values[0, c] = strip[r, np.uint32(columns[c])]
    for c in range(found, found + -found % width):
        values[0, c] = -np.inf
    for place in range(k):
        indices[i, place] = -1
    for c in range(found):
        place = 0
        for q in range(0, found, width):
            place += set_bits(above(values, q, values[0, c]))
        while place < k and indices[i, place] >= 0:  # a tie
            place += 1
        if place < k:
            indices[i, place], exponents[i, place] = columns[c], values[0, c]


@_outer
def strongest(operands: Operands, scratch: Scratch, tasks: Array, task: int, indices: Array, exponents: Array) -> None:
    """Each row's largest exponents in falling order, ties to the first column. `exponents` arrives as -inf."""
    start, stop, group = tasks[task, 0], tasks[task, 1], tasks[task, 2]
    strip, values, columns = scratch.strip, scratch.block, scratch.columns
    width, length, k = TILE_BYTES // strip.itemsize, operands.columns.shape[1], indices.shape[1]
    parts = values.shape[1] // 3
    for first in range(start, stop, STRIP):
        count = min(STRIP, stop - first)
        _fill(operands, scratch, first, count, group)
        for r in range(count):
            at, i = r * strip.shape[1], first + r
            if k == 1:
                exponents[i, 0] = row_max(strip, at, length)
                indices[i, 0] = _place(strip, at, length, exponents[i, 0])
                continue
            # Split the row into 2k or more parts: a peak that k other peaks beat rules out nearly every entry.
            for p in range(0, parts, width):
                lane_max(values, p, strip, at + p, length - p, parts)
            floor = strip.dtype.type(-np.inf)
            for p in range(parts):
                peak, better = values[0, p], 0
                for q in range(0, parts, width):
                    better += set_bits(above(values, q, peak))
                floor = max(floor, peak if better >= k else floor)
            found = 0
            for j in range(0, length, width):
                mask = above(strip, at + j, floor)
                # The first is taken whether or not there is one, which spares a branch that cannot be predicted.
                columns[found] = j + _lowest_bit(mask)
                found += mask != 0
                mask &= mask - 1
                while mask:
                    columns[found] = j + _lowest_bit(mask)
                    found += 1
                    mask &= mask - 1
                if found > 2 * parts:
                    _rank(strip, r, values, columns, found, indices, exponents, i)
                    for c in range(k):
                        columns[c] = indices[i, c]
                    found, floor = k, exponents[i, k - 1]
            _rank(strip, r, values, columns, found, indices, exponents, i)
