"""Moves a layout to the GPU, in the form that the tiles read.

A float32 factor is scaled by a power of two and split into two float16 halves. Three products of halves then
give float32's accuracy on the matrix units, whose own float32 mode keeps only 11 bits.
"""

import numpy as np
import torch
import triton
import triton.language as tl

from .._kernel import Layout
from .._types import Array
from .tiles import FUSED, Operands
from .transfers import upload

BLOCK = 128  # no tile is higher or wider
_SPLIT_ROWS = 32


def padded(count: int) -> int:
    """Room for a whole tile that starts at any of `count` points."""
    return count + -count % BLOCK + BLOCK


def chunking(layout: Layout) -> tuple[int, int]:
    """The depth of a chunk of the factors, and how many make a point."""
    if layout.form == "matrix":
        return 0, 1
    depth = layout.left.shape[1]
    size = 32 if depth <= 32 or layout.left.dtype == np.float64 else 64
    return size, max(triton.cdiv(depth, size), 1)


def pack(layout: Layout, gain: float, gpu: torch.device) -> Operands:
    """The operands of the exponents -gain * core."""
    left = upload(layout.left, layout.left.dtype, gpu)
    if layout.form == "matrix":
        right = left
        row_scales = column_scales = left.new_full((padded(len(left)),), gain)
    else:
        prepare = _padded_factors if left.dtype == torch.float64 else _split_factors
        left, row_scales = prepare(left, gain**2 if layout.form == "root" else gain, *chunking(layout))
        right, column_scales = prepare(upload(layout.right, layout.left.dtype, gpu), 1.0, *chunking(layout))
    row_codes = _codes([ban.rows for ban in layout.bans], gpu)
    column_codes = _codes([ban.columns for ban in layout.bans], gpu)
    return Operands(left, right, row_scales, column_scales, row_codes, column_codes)


def _codes(codes: list[Array], gpu: torch.device) -> torch.Tensor:
    if not codes:
        return torch.empty(1, dtype=torch.int32, device=gpu)
    table = np.full((padded(len(codes[0])), len(codes)), -1, np.int32)
    for place, values in enumerate(codes):
        table[: len(values), place] = values
    return upload(table, np.int32, gpu)


def _padded_factors(points: torch.Tensor, gain: float, size: int, chunks: int) -> tuple[torch.Tensor, torch.Tensor]:
    factors = points.new_zeros((padded(len(points)), chunks * size))
    factors[: len(points), : points.shape[1]] = points
    return factors, points.new_full((len(factors),), gain)


def _split_factors(points: torch.Tensor, gain: float, size: int, chunks: int) -> tuple[torch.Tensor, torch.Tensor]:
    count = padded(len(points))
    halves, scales = points.new_empty((count, chunks, 2, size), dtype=torch.float16), points.new_empty(count)
    _split[(count // _SPLIT_ROWS,)](points, halves, scales, gain, *points.shape, chunks, _SPLIT_ROWS, size, **FUSED)
    return halves, scales


@triton.jit(do_not_specialize=["n", "depth", "chunks"])
def _split(
    points: tl.tensor,
    halves: tl.tensor,
    scales: tl.tensor,
    gain: tl.float32,
    n: tl.int64,
    depth: tl.int32,
    chunks: tl.int32,
    HEIGHT: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """Write gain * point as scale * (high + low), with the largest entry near the top of float16's range."""
    i, k = tl.program_id(0).to(tl.int64) * HEIGHT + tl.arange(0, HEIGHT), tl.arange(0, DEPTH)[None, :]
    source, real = points + i[:, None] * depth + k, i[:, None] < n
    largest = tl.full([HEIGHT], 2.0**-100, tl.float32)
    for chunk in range(chunks):
        values = tl.load(source + chunk * DEPTH, real & (chunk * DEPTH + k < depth), 0.0)
        largest = tl.maximum(largest, tl.max(tl.abs(values), 1))
    power = (largest.to(tl.int32, bitcast=True) >> 23) - 14
    tl.store(scales + i, (power << 23).to(tl.float32, bitcast=True) * gain)
    inverse = ((254 - power) << 23).to(tl.float32, bitcast=True)
    for chunk in range(chunks):
        values = tl.load(source + chunk * DEPTH, real & (chunk * DEPTH + k < depth), 0.0) * inverse[:, None]
        high, target = values.to(tl.float16), halves + (i[:, None] * chunks + chunk) * (2 * DEPTH) + k
        tl.store(target, high)
        tl.store(target + DEPTH, (values - high.to(tl.float32)).to(tl.float16))
