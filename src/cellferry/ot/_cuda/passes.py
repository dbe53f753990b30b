"""The passes over all pairs. A program holds a block of one side, and streams a stretch of the other past it.

It takes one of the `runs` of rows, (start, stop, group, where its column terms begin), and one part of the
columns, `span` long. Each writes its partial result to a place of its own: without atomics, every call gives
the same bits. A row's shares are 2 ** (exponent - top) * weight.
"""

import triton
import triton.language as tl

from .tiles import Operands, exponents

# Triton would otherwise compile again whenever a size is 1, or a multiple of 16.
_pass = triton.jit(do_not_specialize=["stride", "n_runs", "n", "m", "p", "k", "group_stride", "first_row"])
_LOWEST = tl.constexpr(-3e38)  # stands in for -inf where two of them would be subtracted


@triton.jit
def _run(runs: tl.tensor, run: tl.tensor, terms: tl.tensor) -> tuple[tl.tensor, ...]:
    at = runs + 4 * run
    return tl.load(at), tl.load(at + 1), tl.load(at + 2), terms + tl.multiple_of(tl.load(at + 3), 16)


@_pass
def row_sums(
    cost: Operands,
    stride: tl.int64,
    terms: tl.tensor,
    runs: tl.tensor,
    n_runs: tl.int32,
    n: tl.int64,
    m: tl.int64,
    span: tl.int64,
    tops: tl.tensor,
    sums: tl.tensor,
    V: tl.constexpr,
) -> None:
    """Each row's largest exponent, and its sum of powers relative to that; both are parts × n."""
    part = (tl.program_id(0) // n_runs).to(tl.int64)
    start, stop, _, terms = _run(runs, tl.program_id(0) % n_runs, terms)
    i = start + tl.arange(0, V.height)
    top, total = tl.full([V.height], _LOWEST, tops.dtype.element_ty), tl.zeros([V.height], tops.dtype.element_ty)
    for first in range(part * span, tl.minimum((part + 1) * span, m), V.width):
        tile = exponents(cost, stride, terms, i, stop, first + tl.arange(0, V.width), V)
        raised = tl.maximum(top, tl.max(tile, 1))
        total = total * tl.exp2(top - raised) + tl.sum(tl.exp2(tile - raised[:, None]), 1)
        top = raised
    tl.store(tops + part * n + i, top, i < stop)
    tl.store(sums + part * n + i, total, i < stop)


@_pass
def column_sums(
    cost: Operands,
    stride: tl.int64,
    terms: tl.tensor,
    runs: tl.tensor,
    n_runs: tl.int32,
    n: tl.int64,
    m: tl.int64,
    span: tl.int64,
    tops: tl.tensor,
    weights: tl.tensor,
    out: tl.tensor,
    V: tl.constexpr,
) -> None:
    """The column sums of the shares, as runs × m."""
    parts = tl.num_programs(0) // n_runs
    run, j = (tl.program_id(0) // parts).to(tl.int64), tl.program_id(0) % parts * span + tl.arange(0, V.width)
    start, stop, _, terms = _run(runs, run, terms)
    total = tl.zeros([V.height, V.width], out.dtype.element_ty)
    for first in range(start, stop, V.height):
        i = first + tl.arange(0, V.height)
        top, weight = tl.load(tops + i, i < stop, float("inf")), tl.load(weights + i, i < stop, 0.0)
        total += tl.exp2(exponents(cost, stride, terms, i, stop, j, V) - top[:, None]) * weight[:, None]
    tl.store(out + run * m + j, tl.sum(total, 0), j < m)


@triton.jit
def _multiply(a: tl.tensor, b: tl.tensor, V: tl.constexpr) -> tl.tensor:
    """Powers and values span more than float16's range, so their halves are tf32."""
    return tl.dot(a, b, out_dtype=tl.float64) if V.double else tl.dot(a, b, input_precision="tf32x3")


@_pass
def average(
    cost: Operands,
    stride: tl.int64,
    terms: tl.tensor,
    runs: tl.tensor,
    n_runs: tl.int32,
    n: tl.int64,
    m: tl.int64,
    span: tl.int64,
    tops: tl.tensor,
    weights: tl.tensor,
    values: tl.tensor,
    group_stride: tl.int64,
    p: tl.int64,
    out: tl.tensor,
    VALUES: tl.constexpr,
    V: tl.constexpr,
) -> None:
    """shares @ values, as parts × n × p. The grid's second axis takes VALUES of the p at a time."""
    part = (tl.program_id(0) // n_runs).to(tl.int64)
    start, stop, group, terms = _run(runs, tl.program_id(0) % n_runs, terms)
    i, c = start + tl.arange(0, V.height), tl.program_id(1) * VALUES + tl.arange(0, VALUES)[None, :]
    top, total = tl.load(tops + i, i < stop, float("inf")), tl.zeros([V.height, VALUES], out.dtype.element_ty)
    for first in range(part * span, tl.minimum((part + 1) * span, m), V.width):
        j = first + tl.arange(0, V.width)
        block = tl.load(values + group * group_stride + j[:, None] * p + c, (j[:, None] < m) & (c < p), 0.0)
        total += _multiply(tl.exp2(exponents(cost, stride, terms, i, stop, j, V) - top[:, None]), block, V)
    total *= tl.load(weights + i, i < stop, 0.0)[:, None]
    tl.store(out + (part * n + i[:, None]) * p + c, total, (i[:, None] < stop) & (c < p))


@_pass
def spread(
    cost: Operands,
    stride: tl.int64,
    terms: tl.tensor,
    runs: tl.tensor,
    n_runs: tl.int32,
    n: tl.int64,
    m: tl.int64,
    span: tl.int64,
    tops: tl.tensor,
    weights: tl.tensor,
    values: tl.tensor,
    p: tl.int64,
    out: tl.tensor,
    VALUES: tl.constexpr,
    V: tl.constexpr,
) -> None:
    """shares.T @ values, as runs × m × p. The grid's second axis takes VALUES of the p at a time."""
    parts = tl.num_programs(0) // n_runs
    run, j = (tl.program_id(0) // parts).to(tl.int64), tl.program_id(0) % parts * span + tl.arange(0, V.width)
    start, stop, _, terms = _run(runs, run, terms)
    c = tl.program_id(1) * VALUES + tl.arange(0, VALUES)[None, :]
    total = tl.zeros([V.width, VALUES], out.dtype.element_ty)
    for first in range(start, stop, V.height):
        i = first + tl.arange(0, V.height)
        top, weight = tl.load(tops + i, i < stop, float("inf")), tl.load(weights + i, i < stop, 0.0)
        block = tl.load(values + i[:, None] * p + c, (i[:, None] < stop) & (c < p), 0.0)
        tile = tl.exp2(exponents(cost, stride, terms, i, stop, j, V) - top[:, None]) * weight[:, None]
        total += _multiply(tl.trans(tile), block, V)
    tl.store(out + (run * m + j[:, None]) * p + c, total, (j[:, None] < m) & (c < p))


@_pass
def entries(
    cost: Operands,
    stride: tl.int64,
    terms: tl.tensor,
    runs: tl.tensor,
    n_runs: tl.int32,
    n: tl.int64,
    m: tl.int64,
    span: tl.int64,
    tops: tl.tensor | None,
    weights: tl.tensor | None,
    first_row: tl.int64,
    out: tl.tensor,
    V: tl.constexpr,
) -> None:
    """The shares of the rows from `first_row` on or, without `tops` and `weights`, their exponents."""
    start, stop, _, terms = _run(runs, tl.program_id(0) % n_runs, terms)
    i, j = start + tl.arange(0, V.height), tl.program_id(0) // n_runs * span + tl.arange(0, V.width)
    tile = exponents(cost, stride, terms, i, stop, j, V)
    if tops is not None and weights is not None:
        top, weight = tl.load(tops + i, i < stop, float("inf")), tl.load(weights + i, i < stop, 0.0)
        tile = tl.exp2(tile - top[:, None]) * weight[:, None]
    tl.store(out + (i[:, None] - first_row) * m + j[None, :], tile, (i[:, None] < stop) & (j[None, :] < m))


@_pass
def strongest(
    cost: Operands,
    stride: tl.int64,
    terms: tl.tensor,
    runs: tl.tensor,
    n_runs: tl.int32,
    n: tl.int64,
    m: tl.int64,
    span: tl.int64,
    k: tl.int32,
    out_columns: tl.tensor,
    out_exponents: tl.tensor,
    SLOTS: tl.constexpr,
    V: tl.constexpr,
) -> None:
    """Each row's k largest exponents in falling order, ties to the first column, as n × parts × k."""
    part, parts = (tl.program_id(0) // n_runs).to(tl.int64), tl.num_programs(0) // n_runs
    start, stop, _, terms = _run(runs, tl.program_id(0) % n_runs, terms)
    i, lanes = start + tl.arange(0, V.height), tl.arange(0, V.width)
    # A kept entry never moves: it carries its rank, and a newcomer takes the slot of the last.
    ranks = tl.broadcast_to(tl.arange(0, SLOTS)[None, :], [V.height, SLOTS])
    used = (ranks < k) & (i[:, None] < stop)
    kept = tl.where(used, -float("inf"), float("inf")).to(out_exponents.dtype.element_ty)
    columns, floor = tl.full([V.height, SLOTS], -1, tl.int32), tl.min(kept, 1)
    for first in range(part * span, tl.minimum((part + 1) * span, m), V.width):
        tile = exponents(cost, stride, terms, i, stop, first + lanes, V)
        top = tl.max(tile, 1)
        while tl.max((top > floor).to(tl.int32)) > 0:
            lane = tl.min(tl.where(tile == top[:, None], lanes[None, :], V.width), 1)[:, None]
            beaten = kept < top[:, None]
            ranks += beaten.to(tl.int32)
            freed = beaten & (ranks == k)
            ranks = tl.where(freed, k - tl.sum(beaten.to(tl.int32), 1)[:, None], ranks)
            kept, columns = tl.where(freed, top[:, None], kept), tl.where(freed, (first + lane).to(tl.int32), columns)
            tile = tl.where(lanes[None, :] == lane, -float("inf"), tile)
            top, floor = tl.max(tile, 1), tl.min(kept, 1)
    places = (i[:, None] * parts + part) * k + ranks
    tl.store(out_columns + places, columns, used)
    tl.store(out_exponents + places, kept, used)
