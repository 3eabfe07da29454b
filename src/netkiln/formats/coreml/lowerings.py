"""Spells the operators and element types that MIL lacks in those that it has."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

import numpy as np

from netkiln import ir
from netkiln.formats import lowerings
from netkiln.formats.coreml.table import MAX_RANK, WIDE, Values, lowers, must_round, writes
from netkiln.ir import Value, dims, where
from netkiln.ir.dtypes import BY_NAME, bit_width, convert, limits
from netkiln.ops.arithmetic import Sign
from netkiln.ops.convolution import Conv, ConvTranspose
from netkiln.ops.indexing import GatherND
from netkiln.ops.normalization import LayerNorm
from netkiln.ops.pooling import AveragePool, MaxPool, SumPool
from netkiln.ops.shapes import along

if TYPE_CHECKING:
    from netkiln.formats.coreml.emitter import Emitter, Var


class Retype(ir.Cast, abstract=True):
    """A cast of values that the new type holds already."""


class SizeRemainder(ir.Rem, abstract=True):
    """The remainder of numbers that are not negative. What `mod` gives for others is not documented."""


@writes(SizeRemainder)
def _write_remainder(out: Emitter, op: ir.Op, x: Value, y: Value) -> Var:
    return out.result("mod", x=x, y=y)


def _is_direct(node: ir.Node) -> bool:
    old, new = node.operands[0].dtype, node.output.dtype
    if isinstance(node.op, Retype) or new in (ir.BOOL, ir.F16, ir.F32, ir.F64) or new in WIDE - ir.FLOATS:
        return True
    return (
        old in ir.BITS and new in ir.INTEGERS and limits(new)[0] <= limits(old)[0] <= limits(old)[1] <= limits(new)[1]
    )


@writes(ir.Cast, when=_is_direct)
def _write_cast(out: Emitter, op: ir.Cast, x: Value) -> Var:
    rounded = out.cast(out.var(x), ir.F16) if op.dtype == ir.F16 else out.var(x)
    return out.cast(rounded, out.held_as(op.dtype))


@lowers(ir.Cast)
def _narrowing(op: ir.Cast, x: Value) -> Value | None:
    if x.rank > MAX_RANK or op.dtype == BY_NAME["f8e8m0"]:
        return None
    if op.dtype in ir.INTEGERS:
        wide, period = x.astype(ir.I32), 1 << bit_width(op.dtype)
        return Retype(op.dtype)(wide - (wide - limits(op.dtype)[0]) // period * period)
    # Near a power of two the logarithm may be off by one, but there either step rounds alike.
    wide, facts = x.astype(ir.F32), ir.dtypes.facts_of(op.dtype)
    exponent = ir.minimum(ir.maximum(ir.floor(ir.log(abs(wide)) / math.log(2)), facts.minexp), facts.maxexp - 1)
    step, overflow = 2 ** (exponent - facts.nmant), float(convert(np.array(np.inf), op.dtype))
    rounded = ir.round_even(wide / step) * step
    if not np.signbit(float(convert(np.array(-0.0), op.dtype))):  # the type has no negative zero
        rounded = where(ir.equal(rounded, 0), 0, rounded)
    return Retype(op.dtype)(where(abs(rounded) > float(facts.max), Sign()(wide) * overflow, rounded))


@lowers(ir.Map, ir.Reduce, ir.Prefix, ir.Gather, GatherND, ir.Scatter, ir.Sort, ir.MatMul)
def _in_int32(op: ir.Op, *inputs: Value) -> Value | None:
    dtype = inputs[0].dtype
    is_bitwise = isinstance(op, ir.Not | ir.And | ir.Or | ir.Xor | ir.Where | ir.Cast | ir.Bitcast)
    if dtype not in ir.BITS - WIDE or is_bitwise:
        return None
    y = op(*(x.astype(ir.I32) for x in inputs))
    return y if isinstance(op, ir.maps.Comparison | ir.Sort) else y.astype(dtype)


@lowers(ir.Map, ir.Reduce, ir.Prefix, ir.MatMul)
def _in_float32(op: ir.Op, *inputs: Value) -> Value | None:
    if not must_round(op, inputs[0].type) or isinstance(op, ir.maps.Comparison | ir.Bitcast):
        return None
    return op(*(x.astype(ir.F32) if x.dtype == inputs[0].dtype else x for x in inputs)).astype(inputs[0].dtype)


lowers(ir.Expm1)(lowerings.expm1_by_tanh)
lowers(ir.Pad)(lowerings.pad_by_joining)
lowers(ir.Window)(lowerings.window_by_gathering)
lowers(ir.Contract)(lowerings.contraction_by_matrices)


@lowers(ir.Neg)
def _negation(op: ir.Op, x: Value) -> Value:
    return 0 - x if x.dtype in ir.UNSIGNED else x * -1


@lowers(ir.Log1p)
def _log1p(op: ir.Op, x: Value) -> Value | None:
    # Near -1, the float32 that holds a float64 loses all of the argument that matters.
    return None if x.dtype == ir.F64 else lowerings.log1p_by_log(op, x)


@lowers(ir.Div)
def _truncating_division(op: ir.Op, a: Value, b: Value) -> Value | None:
    if a.dtype not in WIDE - ir.FLOATS or max(a.rank, b.rank) > MAX_RANK:
        return None
    quotient = abs(a) // abs(b)
    return where((a < 0) ^ (b < 0), -quotient, quotient)


@lowers(ir.Rem)
def _remainder(op: ir.Op, a: Value, b: Value) -> Value | None:
    if a.dtype not in WIDE or max(a.rank, b.rank) > MAX_RANK:
        return None
    size = SizeRemainder()(abs(a), abs(b))
    return where(a < 0, -size, size)


@lowers(Conv, ConvTranspose)
def _bare_convolution(op: Conv | ConvTranspose, x: Value, w: Value, bias: Value | None = None) -> Value | None:
    """The bias and the pads apart, in case they are what MIL cannot say."""
    if x.dtype in ir.INTEGERS:
        return None
    if bias is not None:
        return op(x, w) + along(1, x.rank, bias)
    return lowerings.convolution_with_pads_apart(op, x, w) if any(pair != (0, 0) for pair in op.pads) else None


@lowers(MaxPool, SumPool)
def _bare_pool(op: MaxPool | SumPool, x: Value) -> Value | None:
    if x.dtype not in ir.FLOATS or x.rank > MAX_RANK or set(op.dilations) != {1}:
        return None
    geometry = op.window, op.strides, op.dilations, ((0, 0),) * len(op.pads)
    if isinstance(op, MaxPool):
        return MaxPool(*geometry)(ir.pad(x, op.pads, -math.inf))
    return AveragePool(*geometry)(ir.pad(x, op.pads)) * math.prod(op.window)


@lowers(LayerNorm)
def _bare_norm(op: LayerNorm, x: Value, scale: Value | None = None, bias: Value | None = None) -> Value | None:
    if scale is None and bias is None:
        return None
    y = op(x) if scale is None else op(x) * scale
    return y if bias is None else y + bias


@lowers(ir.Loop)
def _loop_that_carries_all(op: ir.Loop, limit: Value, condition: Value, *inputs: Value) -> Values | None:
    """What a loop collects fills a buffer if the number of trips is known, and else grows by a row each time."""
    goes_on, *results = op.body.outputs.values()
    collected = results[op.carried :]
    if not collected or not ir.symbols_of(size for y in collected for size in y.shape) <= limit.builder.symbols:
        return None
    trips = limit.known_dims() if ir.scalar_of(condition) and ir.scalar_of(goes_on) else None
    # One that grows starts with a spare row, since Core ML refuses to join an empty tensor.
    buffers = [ir.full((dims.maximum(trips[0], 0) if trips else 1, *y.shape), 0, y.dtype) for y in collected]

    def step(at: Value, *carried: Value) -> ir.Step:
        own = ir.Replay().iterate(op, at, carried[: op.carried], inputs[op.carried :])
        rows = zip(carried[op.carried :], (y[None] for y in own.collected), strict=True)
        filled = (ir.Scatter()(old, at[None], row) if trips else ir.concat([old, row]) for old, row in rows)
        return ir.Step([*own.carried, *filled], goes_on=own.goes_on)

    last = ir.loop(limit, [*inputs[: op.carried], *buffers], step, condition)
    return [*last[: op.carried], *(rows if trips else rows[1:] for rows in last[op.carried :])]
