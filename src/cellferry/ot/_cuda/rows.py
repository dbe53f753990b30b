"""The work on each row between two passes, in float64. Results replace the first part of `tops` and `sums`."""

import math

import triton
import triton.language as tl

_ROWS = tl.constexpr(128)
_LOG2 = tl.constexpr(math.log(2))
_per_row = triton.jit(do_not_specialize=["parts", "n"])


def grid(n: int) -> tuple[int]:
    """The programs for `n` rows."""
    return (-(-n // _ROWS.value),)


@triton.jit
def _merge(tops: tl.tensor, sums: tl.tensor, parts: tl.tensor, n: tl.tensor) -> tuple[tl.tensor, ...]:
    i = tl.program_id(0).to(tl.int64) * _ROWS + tl.arange(0, _ROWS)
    top, total = tl.load(tops + i, i < n, 0.0), tl.load(sums + i, i < n, 0.0).to(tl.float64)
    for part in range(1, parts):
        other = tl.load(tops + part * n + i, i < n, 0.0)
        raised = tl.maximum(top, other)
        total = total * tl.exp2(top - raised) + tl.load(sums + part * n + i, i < n, 0.0) * tl.exp2(other - raised)
        top = raised
    tl.store(tops + i, top, i < n)
    allowed = total > 0
    total = tl.where(allowed, total, 1.0)
    tl.store(sums + i, tl.where(allowed, 1 / total, 0.0), i < n)
    return i, top, total, allowed


@_per_row
def normalize(tops: tl.tensor, sums: tl.tensor, parts: tl.int32, n: tl.int64) -> None:
    """Join the parts into each row's top, and the weight that makes it sum to 1."""
    _merge(tops, sums, parts, n)


@_per_row
def update(
    tops: tl.tensor,
    sums: tl.tensor,
    parts: tl.int32,
    n: tl.int64,
    row_terms: tl.tensor,
    peak: tl.float64,
    log_a: tl.tensor,
    damping: tl.float64,
    ceiling: tl.float64,
    log_rows: tl.tensor,
    log_masses: tl.tensor,
) -> None:
    """`normalize`, and each row's log sum before and after a `RowRule`."""
    i, top, total, allowed = _merge(tops, sums, parts, n)
    logs = top.to(tl.float64) * _LOG2 + tl.log(total) + (tl.load(row_terms + i, i < n, 0.0) + peak)
    masses = tl.load(log_a + i, i < n, 0.0) + logs + tl.minimum(-logs * damping, tl.full([_ROWS], ceiling, tl.float64))
    tl.store(log_rows + i, tl.where(allowed, logs, -float("inf")), i < n)
    # Finite, so that the heaviest can be subtracted even where no row has mass.
    tl.store(log_masses + i, tl.where(allowed & (masses > -1e300), masses, -1e300), i < n)
