"""Vector primitives for numba, in portable LLVM.

Each takes C-contiguous arrays of one float type, with offsets in elements, and checks no bounds.
Lengths are multiples of `tile_width`.
"""

import platform
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import binding, ir
from numba import config, types
from numba.core import cgutils
from numba.extending import intrinsic

_FEATURES = binding.get_host_cpu_features().flatten() if config.CPU_FEATURES is None else config.CPU_FEATURES
_VECTOR_BYTES = 64 if "+avx512f" in _FEATURES else 32 if "+avx2" in _FEATURES else 16

# A tile is two vectors wide, and as tall as the registers allow: AVX-512 and Arm have 32, the others 16.
TILE_ROWS = 12 if _VECTOR_BYTES == 64 or platform.machine().lower() in ("arm64", "aarch64") else 6
PART_ROWS = TILE_ROWS // 3
TILE_BYTES = 2 * _VECTOR_BYTES

# Powers of two below this become exact zeros, because subnormal arithmetic is very slow.
FLUSH_BELOW = -60.0

_INDEX = ir.IntType(64)
_LANE = ir.IntType(32)


def tile_width(dtype: Any) -> int:
    """Columns in one tile."""
    return TILE_BYTES // np.dtype(dtype).itemsize


class _Vectors:
    """Emits operations on tile-wide vectors, which LLVM splits into the machine's registers."""

    def __init__(self, builder: Any, bits: int) -> None:
        self.builder, self.bits, self.width = builder, bits, 8 * TILE_BYTES // bits
        self.type = ir.VectorType(ir.FloatType() if bits == 32 else ir.DoubleType(), self.width)

    def constant(self, value: float) -> Any:
        return ir.Constant(self.type, [float(value)] * self.width)

    def splat(self, scalar: Any) -> Any:
        first = self.builder.insert_element(ir.Constant(self.type, None), scalar, _LANE(0))
        return self._shuffle(first, [0] * self.width)

    def load(self, pointer: Any) -> Any:
        return self.builder.load(self.builder.bitcast(pointer, self.type.as_pointer()), align=4)

    def store(self, value: Any, pointer: Any) -> None:
        self.builder.store(value, self.builder.bitcast(pointer, self.type.as_pointer()), align=4)

    def at(self, pointer: Any, index: Any, stride: Any = 1) -> Any:
        index, stride = (_INDEX(n) if isinstance(n, int) else n for n in (index, stride))
        return self.builder.gep(pointer, [self.builder.mul(index, stride)])

    def call(self, name: str, *arguments: Any) -> Any:
        signature = ir.FunctionType(self.type, [self.type] * len(arguments))
        name = f"llvm.{name}.v{self.width}f{self.bits}"
        return self.builder.call(cgutils.get_or_insert_function(self.builder.module, signature, name), arguments)

    def maximum(self, x: Any, y: Any) -> Any:
        return self.builder.select(self.builder.fcmp_ordered(">", x, y), x, y)

    def exp2(self, x: Any) -> Any:
        """2**x for x <= 0: a polynomial on the fraction, with the integer part added to the exponent bits."""
        builder = self.builder
        mantissa, degree = (23, 5) if self.bits == 32 else (52, 11)
        integers = ir.VectorType(ir.IntType(self.bits), self.width)
        rounder = self.constant(1.5 * 2**mantissa)  # adding it leaves round(x) in the low bits
        rounded = builder.fadd(x, rounder)
        fraction = builder.fsub(x, builder.fsub(rounded, rounder))
        fit = np.polynomial.Chebyshev.interpolate(np.exp2, degree, [-0.5, 0.5])
        highest, *others = fit.convert(kind=np.polynomial.Polynomial).coef[::-1]
        power = self.constant(highest)
        for coefficient in others:
            power = self.call("fmuladd", power, fraction, self.constant(coefficient))
        exponent = builder.shl(builder.bitcast(rounded, integers), ir.Constant(integers, [mantissa] * self.width))
        power = builder.bitcast(builder.add(builder.bitcast(power, integers), exponent), self.type)
        return builder.select(builder.fcmp_ordered(">", x, self.constant(FLUSH_BELOW)), power, self.constant(0))

    def each(self, length: Any) -> Any:
        """A loop over the vectors of a row; it yields (offset, count)."""
        return cgutils.for_range_slice(self.builder, _INDEX(0), length, _INDEX(self.width))

    def fold(self, length: Any, start: float, combine: Callable[..., Any], term: Callable[[Any], Any]) -> Any:
        """Combine `term(offset)` over a row, then across the lanes."""
        total = cgutils.alloca_once_value(self.builder, self.constant(start))
        with self.each(length) as (offset, _):
            self.builder.store(combine(term(offset), self.builder.load(total)), total)
        lanes, half = self.builder.load(total), self.width // 2
        while half:
            lanes = combine(self._shuffle(lanes, range(half)), self._shuffle(lanes, range(half, 2 * half)))
            half //= 2
        return self.builder.extract_element(lanes, _LANE(0))

    def _shuffle(self, vector: Any, lanes: Any) -> Any:
        return self.builder.shuffle_vector(vector, vector, ir.Constant(ir.VectorType(_LANE, len(lanes)), list(lanes)))


def _primitive(result: Any, arguments: tuple[Any, ...], emit: Callable[..., Any]) -> tuple[Any, Any]:
    """What `intrinsic` wants, for `emit(vectors, *values)`; each array and its offset arrive as one pointer."""
    real = arguments[0].dtype
    kinds = [real if isinstance(kind, types.Float) else kind for kind in arguments]
    kinds = [types.int64 if isinstance(kind, types.Integer) else kind for kind in kinds]

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        vectors, lowered, pairs = _Vectors(builder, real.bitwidth), [], zip(kinds, values, strict=True)
        for kind, value in pairs:
            if isinstance(kind, types.Array):
                value = vectors.at(context.make_array(kind)(context, builder, value).data, next(pairs)[1])
            lowered.append(value)
        return emit(vectors, *lowered)

    return result(*kinds), generate


def _multiplier(height: int) -> Any:
    """out = base + a @ b for `height` rows of a tile, held in registers.

    `*_row` and `*_step` are strides along rows and depth.
    """

    def emit(v: _Vectors, *values: Any) -> None:
        out, out_row, base, base_row, a, a_row, a_step, b, b_step, depth = values
        sums = [cgutils.alloca_once_value(v.builder, v.load(v.at(base, r, base_row))) for r in range(height)]
        with cgutils.for_range(v.builder, depth) as loop:
            column, right = v.at(a, loop.index, a_step), v.load(v.at(b, loop.index, b_step))
            for r, total in enumerate(sums):
                left = v.splat(v.builder.load(v.at(column, r, a_row)))
                v.builder.store(v.call("fmuladd", left, right, v.builder.load(total)), total)
        for r, total in enumerate(sums):
            v.store(v.builder.load(total), v.at(out, r, out_row))

    @intrinsic
    def multiply(
        _: Any,
        out: Any, out_at: Any, out_row: Any,
        base: Any, base_at: Any, base_row: Any,
        a: Any, a_at: Any, a_row: Any, a_step: Any,
        b: Any, b_at: Any, b_step: Any,
        depth: Any,
    ) -> Any:  # fmt: skip
        arguments = (out, out_at, out_row, base, base_at, base_row, a, a_at, a_row, a_step, b, b_at, b_step, depth)
        return _primitive(types.void, arguments, emit)

    return multiply


multiply_tile, multiply_part, multiply_row = map(_multiplier, (TILE_ROWS, PART_ROWS, 1))


@intrinsic
def row_max(_: Any, rows: Any, at: Any, length: Any) -> Any:
    """The largest entry of a row."""

    def emit(v: _Vectors, row: Any, length: Any) -> Any:
        return v.fold(length, -np.inf, v.maximum, lambda offset: v.load(v.at(row, offset)))

    return _primitive(rows.dtype, (rows, at, length), emit)


@intrinsic
def row_exp2(_: Any, rows: Any, at: Any, length: Any, top: Any) -> Any:
    """Replace a row by 2**(row - top), and return its sum."""

    def emit(v: _Vectors, row: Any, length: Any, top: Any) -> Any:
        def power(offset: Any) -> Any:
            value = v.exp2(v.builder.fsub(v.load(v.at(row, offset)), v.splat(top)))
            v.store(value, v.at(row, offset))
            return value

        return v.fold(length, 0, v.builder.fadd, power)

    return _primitive(rows.dtype, (rows, at, length, top), emit)


@intrinsic
def row_dot(_: Any, rows: Any, at: Any, length: Any, other: Any, other_at: Any, spacing: Any) -> Any:
    """The product of a row and another, whose vectors lie `spacing` vectors apart."""

    def emit(v: _Vectors, row: Any, length: Any, other: Any, spacing: Any) -> Any:
        def product(offset: Any) -> Any:
            return v.builder.fmul(v.load(v.at(row, offset)), v.load(v.at(other, offset, spacing)))

        return v.fold(length, 0, v.builder.fadd, product)

    return _primitive(rows.dtype, (rows, at, length, other, other_at, spacing), emit)


def _comparison(sign: str) -> Any:
    """A bit mask of the entries of one vector that compare so with `level`."""

    def emit(v: _Vectors, row: Any, level: Any) -> Any:
        holds = v.builder.fcmp_ordered(sign, v.load(row), v.splat(level))
        return v.builder.zext(v.builder.bitcast(holds, ir.IntType(v.width)), _INDEX)

    @intrinsic
    def compare(_: Any, rows: Any, at: Any, level: Any) -> Any:
        return _primitive(types.int64, (rows, at, level), emit)

    return compare


above, equal_to = map(_comparison, (">", "=="))


@intrinsic
def set_bits(_: Any, mask: Any) -> Any:
    """How many bits of a mask are set."""
    return types.int64(types.int64), lambda context, builder, signature, values: builder.ctpop(values[0])


@intrinsic
def lane_max(_: Any, out: Any, out_at: Any, rows: Any, at: Any, length: Any, step: Any) -> Any:
    """One vector: each lane's largest entry among the vectors of a row that lie `step` apart."""

    def emit(v: _Vectors, out: Any, row: Any, length: Any, step: Any) -> None:
        peaks = cgutils.alloca_once_value(v.builder, v.constant(-np.inf))
        with cgutils.for_range_slice(v.builder, _INDEX(0), length, step) as (offset, _):
            v.builder.store(v.maximum(v.load(v.at(row, offset)), v.builder.load(peaks)), peaks)
        v.store(v.builder.load(peaks), out)

    return _primitive(types.void, (out, out_at, rows, at, length, step), emit)
