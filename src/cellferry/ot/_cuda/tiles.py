"""One tile of exponents, in registers.

Every pass computes a pair's exponent by the same instructions, so that rows and columns agree on its rounding.
"""

from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import torch
import triton
import triton.language as tl

# Triton warns if a launch leaves this open, since its default is to change.
FUSED = {"enable_fp_fusion": True}


class Operands(NamedTuple):
    """The exponent of a pair is its column's term plus, by form, with s its row's scale and t its column's:

    product: s t left @ right; root: -sqrt(|s t left @ right|); matrix: -s left.
    All but a matrix are padded, so that a tile may run past the last point.
    """

    left: torch.Tensor  # points × chunks × (halves ×) chunk depth
    right: torch.Tensor
    row_scales: torch.Tensor
    column_scales: torch.Tensor
    row_codes: torch.Tensor  # points × bans
    column_codes: torch.Tensor


@dataclass(frozen=True, eq=False)
class Variant:
    """All that a pass is compiled for. It holds no size of a problem, so a new shape compiles nothing."""

    form: tl.constexpr
    double: tl.constexpr
    depth: tl.constexpr  # of one chunk of the factors
    chunked: tl.constexpr
    bans: tl.constexpr
    bans_equal: tl.constexpr  # a bit for each
    height: tl.constexpr
    width: tl.constexpr

    @staticmethod
    @cache
    def of(*fields: str | int) -> Variant:
        """One object for each variant, which a launch then finds by identity."""
        return Variant(*map(tl.constexpr, fields))


@triton.jit
def _products(left: tl.tensor, right: tl.tensor, i: tl.tensor, j: tl.tensor, V: tl.constexpr) -> tl.tensor:
    """Of the chunks `i` on the left and `j` on the right."""
    k = tl.arange(0, V.depth)
    if V.double:
        x, y = left + i[:, None] * V.depth + k[None, :], right + j[None, :] * V.depth + k[:, None]
        products = tl.dot(tl.load(x), tl.load(y), out_dtype=tl.float64)
    else:
        x, y = left + i[:, None] * (2 * V.depth) + k[None, :], right + j[None, :] * (2 * V.depth) + k[:, None]
        x_high, x_low, y_high, y_low = tl.load(x), tl.load(x + V.depth), tl.load(y), tl.load(y + V.depth)
        # The matrix units truncate their sums, so the small terms go first.
        products = tl.dot(x_high, y_high, tl.dot(x_high, y_low, tl.dot(x_low, y_high)))
    return products


@triton.jit
def exponents(
    cost: Operands, stride: tl.tensor, terms: tl.tensor, i: tl.tensor, stop: tl.tensor, j: tl.tensor, V: tl.constexpr
) -> tl.tensor:
    """In base 2, for rows `i` and columns `j`. Those of the rows from `stop` on mean nothing.

    `stride` counts the chunks of a factor, or the columns of a matrix. `terms` is padded with -inf.
    """
    base, scales = tl.load(terms + j)[None, :], tl.load(cost.row_scales + i)[:, None]
    if V.form == "matrix":
        inside = (i[:, None] < stop) & (j[None, :] < stride)
        tile = tl.fma(tl.load(cost.left + i[:, None] * stride + j[None, :], inside, 0.0), -scales, base)
    else:
        if V.chunked:
            core = tl.zeros([V.height, V.width], base.dtype)
            for chunk in range(stride):
                core += _products(cost.left, cost.right, i * stride + chunk, j * stride + chunk, V)
        else:
            core = _products(cost.left, cost.right, i, j, V)
        if not V.double:
            core *= tl.load(cost.column_scales + j)[None, :]
        tile = base - tl.sqrt(tl.abs(core * scales)) if V.form == "root" else tl.fma(core, scales, base)
    for ban in tl.static_range(V.bans):
        own = tl.load(cost.row_codes + i * V.bans + ban)[:, None]
        other = tl.load(cost.column_codes + j * V.bans + ban)[None, :]
        covered = own == other if (V.bans_equal >> ban) & 1 else (own != other) & (other >= 0)
        tile = tl.where(covered & (own >= 0), -float("inf"), tile)
    return tile
