"""Rules that move work between a Dequantize and a Quantize onto the integers. They are for compiling, not saving."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from netkiln import ir
from netkiln.ir import F32, INTEGERS, Value
from netkiln.ir.dims import ceildiv
from netkiln.ir.records import record
from netkiln.ops.convolution import Conv
from netkiln.ops.quantization import (
    BLOCK_WEIGHTS,
    BYTES,
    BlockMatMul,
    Dequantize,
    IntegerConv,
    IntegerMatMul,
    is_palettised,
    scaled,
    spread,
)
from netkiln.rewrite.engine import rule
from netkiln.rewrite.patterns import maker

_MOVES = (ir.Reshape, ir.Transpose, ir.Slice)
_DEEPEST_PRODUCT = 2**31 // 255**2
"""Beyond this many terms, a sum of products of centred bytes could overflow 32 bits."""
_LONGEST_CHAIN = 6


@record
class Integers:
    """What a float tensor was dequantised from. `axis` is None when one scale serves all."""

    q: Value
    scale: Value
    zero: Value | None
    axis: int | None
    block_size: int

    def moved(self, op: ir.Op) -> Integers | None:
        if self.axis is None:
            return replace(self, q=op(self.q))
        if isinstance(op, ir.Reshape) and not self.block_size:
            q = op(self.q)
            axis = axis_after_reshape(self.q.shape, self.axis, q.shape)
            return None if axis is None else replace(self, q=q, axis=axis)
        if not isinstance(op, ir.Transpose):
            return None
        move = op if self.block_size else lambda parameter: parameter
        zero = None if self.zero is None else move(self.zero)
        return Integers(op(self.q), move(self.scale), zero, op.order.index(self.axis), self.block_size)

    def padded(self, pad: ir.Pad) -> Integers | None:
        """With zeros round the floats, which is the zero point round the integers."""
        is_finite = self.scale.is_constant and bool(np.isfinite(self.scale.constant()).all())
        if not is_finite or not self.are_bytes(self.axis) or (self.zero is not None and self.zero.rank):
            return None
        scale = self.scale if self.axis is None else ir.pad(self.scale, [pad.pads[self.axis]], 1)
        if not scale.is_constant:
            return None
        fill = ir.constant(0, self.q.dtype) if self.zero is None else self.zero
        return replace(self, q=pad(self.q, fill), scale=scale)

    def are_bytes(self, along: int | None = None) -> bool:
        """Whether an integer product can take them, given the one axis on which it lets the scale vary."""
        typed = self.q.dtype in BYTES and (self.zero is None or self.zero.dtype == self.q.dtype)
        return typed and not self.block_size and self.axis in (None, along)

    def spread(self, parameter: Value | None) -> Value | None:
        return None if parameter is None else spread(parameter, self.q, self.axis)


def axis_after_reshape(shape: ir.Shape, axis: int, reshaped: ir.Shape) -> int | None:
    """Where a reshape puts an axis that it leaves whole, which it does if it keeps its size and the volume before."""
    size, before = shape[axis], ir.dims.product(shape[:axis])
    found = (at for at, own in enumerate(reshaped) if own == size and ir.dims.product(reshaped[:at]) == before)
    return next(found, None)


def integers_of(x: Value, reach: int = _LONGEST_CHAIN) -> Integers | None:
    """The integers behind x, if it is a Dequantize, perhaps moved about since."""
    node = maker(x)
    if node is None or not reach:
        return None
    if isinstance(node.op, _MOVES):
        inner = integers_of(node.operands[0], reach - 1)
        return inner and inner.moved(node.op)
    if isinstance(node.op, ir.Pad) and ir.scalar_of(node.operands[1]) == 0:
        inner = integers_of(node.operands[0], reach - 1)
        return inner and inner.padded(node.op)
    if not isinstance(node.op, Dequantize) or node.operands[0].dtype not in INTEGERS:
        return None
    q, scale, *given = node.operands
    zero = next((y for y in given if not _is_zero(y)), None)
    if zero is not None and zero.size == 1 and not q.is_constant and not node.op.block_size:
        zero = zero.reshape()  # an activation's one zero point may serve a scale for each channel
    elif zero is not None and (zero.size != scale.size or (zero.size != 1 and zero.shape != scale.shape)):
        return None
    if scale.size == 1 or node.op.axis is None:
        return Integers(q, scale.reshape(), None if zero is None else zero.reshape(), None, 0)
    return Integers(q, scale, zero, q.axis(node.op.axis), node.op.block_size)


def positive_scale(scale: Value) -> float | None:
    """The number in a single float32 scale that is neither negative nor near the ends of its range."""
    number = ir.scalar_of(scale)
    return number if isinstance(number, float) and 1e-30 < number < 1e30 and scale.dtype == F32 else None


def _is_zero(value: Value) -> bool:
    return isinstance(value.op, ir.Constant) and not value.op.array.astype(bool).any()


def _is_shallow(depth: ir.Dim) -> bool:
    return isinstance(depth, int) and depth <= _DEEPEST_PRODUCT


@rule(lambda a, b: a @ b, for_compiling=True)
def multiply_integers(a: Value, b: Value) -> Value | None:
    left, right = integers_of(a), integers_of(b)
    if not left or not right or min(a.rank, b.rank) < 2 or not _is_shallow(a.shape[-1]):
        return None
    if not left.are_bytes(a.rank - 2) or not right.are_bytes(b.rank - 1):
        return None
    sums = IntegerMatMul()(left.q, right.q, left.spread(left.zero), right.zero)
    scale = spread(left.scale, a, left.axis).astype(F32) * right.scale.astype(F32)
    return (sums.astype(F32) * scale).astype(a.dtype) if a.dtype != ir.F64 else None


@rule(lambda conv, x, w, bias: conv(x, w, bias), for_compiling=True)
def convolve_integers(conv: Conv, x: Value, w: Value, bias: Value | None) -> Value | None:
    data, weights = integers_of(x), integers_of(w)
    if not data or not weights or not data.are_bytes() or not weights.are_bytes(0) or x.dtype == ir.F64:
        return None
    if not _is_shallow(ir.dims.product(w.shape[1:])):
        return None
    sums = IntegerConv(conv.strides, conv.dilations, conv.pads, conv.groups)(data.q, weights.q, data.zero, weights.zero)
    y = sums.astype(F32) * spread(data.scale.astype(F32) * weights.scale.astype(F32), sums, 1)
    return (y if bias is None else y + spread(bias.astype(F32), y, 1)).astype(x.dtype)


@rule(lambda x, w: x @ w, for_compiling=True)
def keep_weights_packed(x: Value, w: Value) -> Value | None:
    weights = integers_of(w) if w.is_constant and not x.is_constant and w.rank == 2 and w.size != 0 else None
    if weights is None or weights.q.dtype not in BLOCK_WEIGHTS:
        return None
    (depth, columns), along_depth = map(int, w.shape), weights.axis == 0
    if weights.axis is not None and along_depth != bool(weights.block_size):
        return None
    if weights.zero is not None and weights.zero.dtype not in (weights.q.dtype, x.dtype):
        return None
    size = weights.block_size or depth
    parameters = (
        y.broadcast_to((ceildiv(depth, size), columns)) for y in (weights.scale, weights.zero) if y is not None
    )
    return BlockMatMul(size)(x, weights.q, *parameters)


@rule(lambda gather, table, indices: gather(table, indices), for_compiling=True)
def gather_integers(gather: ir.Gather, table: Value, indices: Value) -> Value | None:
    found = integers_of(table) if table.is_constant and not indices.is_constant else None
    if found is None:
        return None
    axis, rows = table.axis(gather.axis), gather(found.q, indices)

    def gathered(parameter: Value) -> Value:
        if found.axis is None:
            return parameter
        if found.axis != axis:
            own_axis = found.axis if found.axis < axis else found.axis + indices.rank - 1
            return spread(
                gather(parameter, indices) if found.block_size else parameter, rows, own_axis, found.block_size
            )
        if found.block_size:
            return gather(parameter, indices.astype(ir.I64) % table.shape[axis] // found.block_size)
        return ir.take(spread(parameter, table, axis), indices)

    return scaled(rows, *(gathered(y) for y in (found.scale, found.zero) if y is not None))


@rule(lambda gather, table, indices: gather(table, indices), for_compiling=True)
def gather_codes(gather: ir.Gather, table: Value, indices: Value) -> Value | None:
    """A look-up in a palettised table finds the codes first, and then their colours."""
    moves = []
    while (node := maker(table)) and isinstance(node.op, _MOVES):
        moves.append(node.op)
        table = node.operands[0]
    if node is None or indices.is_constant or not is_palettised(table):
        return None
    palette, codes = node.operands
    codes = codes.reshape(*table.shape)
    if (stored := codes.constant()).min() < 0 or stored.max() >= min(int(palette.size), 2**16):
        return None
    for move in reversed(moves):
        codes = move(codes)
    return ir.take(palette.reshape(-1), gather(codes.astype(np.min_scalar_type(stored.max())), indices))
