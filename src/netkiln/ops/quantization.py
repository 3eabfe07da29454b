"""Tensors held as narrow integers or floats with a scale, and the products that work on them directly."""

from __future__ import annotations

from netkiln import ir
from netkiln.errors import ModelError
from netkiln.ir import F32, F64, FLOATS, I8, I32, I64, INTEGERS, NUMBERS, U8, Dim, DType, Op, TensorType, Value
from netkiln.ir.dims import ceildiv
from netkiln.ir.dtypes import bit_width, limits, working_type
from netkiln.ir.lazy_dtypes import TypeSet
from netkiln.ops.convolution import Conv
from netkiln.ops.recurrent import Activation, Lstm

BYTES = TypeSet("u8", "i8")
BLOCK_WEIGHTS = BYTES | TypeSet("u4", "i4")


def spread(parameter: Value, x: Value, axis: int | None, block_size: int = 0) -> Value:
    """A scale or a zero point, in a shape that broadcasts to the tensor it describes."""
    if parameter.size == 1:
        return parameter.reshape()
    message = f"the scales or zero points {parameter.type} do not suit {x.type}"
    if axis is None or parameter.rank != (x.rank if block_size else 1) or block_size < 0:
        raise ModelError(message)
    axis = x.axis(axis)
    if not block_size:
        along = parameter.reshape(-1, *(1,) * (x.rank - axis - 1))
        along.broadcast_to(x.shape)
        return along
    blocks = ir.require_equal(parameter.shape[axis], ceildiv(x.shape[axis], block_size), message)
    if blocks == 1:
        return parameter.broadcast_to(x.shape)
    repeated = parameter.unsqueeze(axis + 1).broadcast_to(ir.with_size(x.shape, axis, blocks, block_size))
    return ir.Slice(axis, 0, x.shape[axis])(repeated.reshape(*ir.with_size(x.shape, axis, blocks * block_size)))


class Quantize(Op):
    """`x / scale`, rounded half to even, plus the zero point, saturated to `dtype`.

    The scale and the zero point have one element, or are 1-D along `axis`, or with a `block_size` have x's shape but
    for one element per block of `axis`.
    """

    dtype: DType
    axis: int | None = None
    block_size: int = 0
    saturate: bool = True
    """Whether a float `dtype` stops at its largest finite value. Integers always do."""

    dtypes = FLOATS

    def expand(self, x: Value, scale: Value, zero_point: Value | None = None) -> Value:
        ir.require_same_dtype(self.name, x, scale)
        wide = F64 if bit_width(self.dtype) > 16 else working_type(x.dtype)
        steps = (x if ir.scalar_of(scale) == 1 else x / spread(scale, x, self.axis, self.block_size)).astype(wide)
        if self.dtype in INTEGERS:
            steps = ir.round_even(steps)
        if zero_point is not None:
            steps = steps + spread(zero_point, x, self.axis, self.block_size).astype(wide)
        if self.saturate or self.dtype in INTEGERS:
            least, most = limits(self.dtype)
            steps = ir.minimum(ir.maximum(steps, float(least)), float(most))
        return steps.astype(self.dtype)


class Dequantize(Op):
    """`(q - zero_point) * scale`, in the scale's type. The parameters are laid out as Quantize's."""

    axis: int | None = None
    block_size: int = 0

    dtypes = NUMBERS
    folds = False

    def expand(self, q: Value, scale: Value, zero_point: Value | None = None) -> Value:
        return scaled(q, *(spread(y, q, self.axis, self.block_size) for y in (scale, zero_point) if y is not None))


def scaled(q: Value, scale: Value, zero_point: Value | None = None) -> Value:
    """Dequantize's arithmetic, with parameters that broadcast."""
    if scale.dtype not in FLOATS:
        raise ModelError(f"a scale must be a float, not {scale.type}")
    wide = working_type(scale.dtype)
    if zero_point is not None:
        exact = I64 if q.dtype in INTEGERS and bit_width(q.dtype) > 16 else wide
        q = q.astype(exact) - zero_point.astype(exact)
    return (q.astype(wide) * scale.astype(wide)).astype(scale.dtype)


def is_palettised(w: Value) -> bool:
    """Whether it is a constant whose elements are chosen from a much shorter list of floats."""
    if not (w.is_constant and w.node and isinstance(w.op, ir.Gather) and w.dtype in FLOATS):
        return False
    palette = w.node.operands[0]
    return palette.axis(w.op.axis) == 0 and palette.shape[0] == palette.size and 4 * int(palette.size) <= int(w.size)


class DynamicQuantize(Op):
    """x as u8 over its own range, which is stretched to hold 0. Gives the integers, the scale and the zero point."""

    dtypes = frozenset([F32])

    def expand(self, x: Value) -> tuple[Value, Value, Value]:
        least, most = ir.minimum(x.min(), 0), ir.maximum(x.max(), 0)
        scale = ir.where(ir.equal(least, most), 1, (most - least) / 255)
        zero_point = Quantize(U8)(-least, scale)
        return Quantize(U8)(x, scale, zero_point), scale, zero_point


def _centred(q: Value, zero_point: Value | None) -> Value:
    if q.dtype not in BYTES:
        raise ModelError(f"an integer product takes u8 or i8, not {q.type}")
    ir.require_same_dtype("a zero point with its tensor", q, zero_point)
    return q.astype(I32) if zero_point is None else q.astype(I32) - zero_point.astype(I32).broadcast_to(q.shape)


class IntegerMatMul(Op):
    """`(a - a_zero) @ (b - b_zero)` on bytes, exact in i32.

    A zero point broadcasts to its operand: it is a scalar, or [..., M, 1] for a, or [N] or [..., 1, N] for b.
    """

    def expand(self, a: Value, b: Value, a_zero: Value | None = None, b_zero: Value | None = None) -> Value:
        for zero, depth in ((a_zero, -1), (b_zero, -min(b.rank, 2))):
            if zero is not None and zero.rank >= -depth > 0:
                ir.require_equal(zero.shape[depth], 1, f"the zero points {zero.type} vary along the summed axis")
        return _centred(a, a_zero) @ _centred(b, b_zero)


class IntegerConv(Op):
    """Conv of `x - x_zero` by `w - w_zero` on bytes, exact in i32. So padding stands for x_zero.

    x_zero is a scalar; w_zero is a scalar or has one element per output channel.
    """

    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    pads: tuple[tuple[Dim, Dim], ...]
    groups: int = 1

    def expand(self, x: Value, w: Value, x_zero: Value | None = None, w_zero: Value | None = None) -> Value:
        x = _centred(x, None if x_zero is None else spread(x_zero, x, None))
        w = _centred(w, None if w_zero is None else spread(w_zero, w, 0))
        return Conv(self.strides, self.dilations, self.pads, self.groups)(x, w)


def dynamic_product(x: Value, w: Value, w_scale: Value, w_zero: Value | None = None) -> Value:
    """x times weights held as bytes, with x quantised over its own range."""
    q, scale, zero_point = DynamicQuantize().apply(x)
    return IntegerMatMul()(q, w, zero_point, w_zero).astype(F32) * (scale * w_scale)


class DynamicLstm(Op):
    """Lstm by dynamic products: w[I, 4 * H] and r[H, 4 * H] are bytes, each followed by its scales and zero points."""

    activations: tuple[Activation, ...]
    reverse: bool = False
    clip: float | None = None
    coupled: bool = False

    dtypes = frozenset([F32])

    def expand(
        self,
        x: Value,
        w: Value,
        w_scale: Value,
        w_zero: Value,
        r: Value,
        r_scale: Value,
        r_zero: Value,
        *rest: Value | None,
    ) -> list[Value]:
        bias, lengths, hidden, state, peepholes = (rest + (None,) * 5)[:5]
        projected = dynamic_product(x, w, w_scale, w_zero)
        projected = projected if bias is None else projected + bias
        return Lstm(**self.attributes()).scan(
            projected, lambda _, h: dynamic_product(h, r, r_scale, r_zero), lengths, [hidden, state], peepholes
        )


def round_blocks(x: Value, size: int) -> tuple[Value, Value]:
    """x[..., K] as bytes [..., blocks, size], each block reaching 127 at its largest, and their scales."""
    count = ceildiv(x.shape[-1], size)
    blocks = ir.pad(x, [(0, count * size - x.shape[-1])]).reshape(*x.shape[:-1], count, size)
    scales = abs(blocks).max(-1, keep_dims=True) / 127
    return Quantize(I8)(blocks / ir.where(scales > 0, scales, 1), ir.constant(1, x.dtype)), scales


class BlockMatMul(Op):
    """x[..., K] times the weights `(q - zero_points) * scales`, which change scale every `block_size` rows.

    q is [K, N], of 4- or 8-bit integers. The scales are [ceil(K / block_size), N] in x's type. The zero points have
    that shape too, in q's type or in x's; without them they are 0.
    """

    block_size: int
    rounds_input: bool = False
    """Whether x is first rounded to 8 bits, with a scale for each block of each row."""

    dtypes = FLOATS
    widens = True
    folds = False

    def infer(self, x: Value, q: Value, scales: Value, zero_points: Value | None = None) -> TensorType:
        message = f"{x.type} cannot be multiplied by {q.type} in blocks of {self.block_size} with scales {scales.type}"
        if not x.rank or q.rank != 2 or q.dtype not in BLOCK_WEIGHTS or self.block_size < 1:
            raise ModelError(message)
        ir.require_same_dtype(self.name, x, scales)
        depth = ir.require_equal(x.shape[-1], q.shape[0], message)
        for parameter in (scales, scales if zero_points is None else zero_points):
            if parameter.rank != 2 or parameter.dtype not in (q.dtype, x.dtype):
                raise ModelError(message)
            ir.require_equal(parameter.shape[0], ceildiv(depth, self.block_size), message)
            ir.require_equal(parameter.shape[1], q.shape[1], message)
        return TensorType(x.dtype, (*x.shape[:-1], q.shape[1]))

    def expand(self, x: Value, q: Value, scales: Value, zero_points: Value | None = None) -> Value:
        return self.rounded(x) @ Dequantize(0, self.block_size)(q, scales, zero_points)

    def rounded(self, x: Value) -> Value:
        if not self.rounds_input:
            return x
        blocks = scaled(*round_blocks(x, self.block_size))
        return blocks.reshape(*x.shape[:-1], ir.dims.product(blocks.shape[-2:]))[..., : x.shape[-1]]


class UnpackBits(Op):
    """The narrow integers that bytes hold along the last axis, lowest bits first.

    A signed `dtype` is stored with an offset: as 4 bits, 0 means -8 and 15 means 7.
    """

    dtype: DType

    dtypes = frozenset([U8])

    def expand(self, packed: Value) -> Value:
        if self.dtype not in BLOCK_WEIGHTS | TypeSet("u2", "i2") or not packed.rank:
            raise ModelError(f"{packed.type} cannot be unpacked into {self.dtype}")
        bits = bit_width(self.dtype)
        fields = ir.stack([(packed >> shift) & (2**bits - 1) for shift in range(0, 8, bits)], -1)
        fields = fields.reshape(*packed.shape[:-1], packed.shape[-1] * (8 // bits))
        least = limits(self.dtype)[0]
        return (fields.astype(I8) + least if least else fields).astype(self.dtype)
