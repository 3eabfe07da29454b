"""Lowers Quantize and Dequantize of bytes to the CPU's own maps, and costly functions of one byte to tables."""

from __future__ import annotations

import numpy as np

from netkiln import ir
from netkiln.backends.cpu.llvm.scalar.quantizing import FromByte, ToByte, WholeToInteger
from netkiln.backends.cpu.llvm.scalar.tables import ByteTable, look_up_cost
from netkiln.backends.cpu.target import Target
from netkiln.ir import Array, Node, Value
from netkiln.ops.quantization import BYTES, Dequantize, Quantize, spread

_MOST_TABULATED_NODES = 48
_COSTS: dict[type[ir.Op], int] = {
    **dict.fromkeys((ir.Exp, ir.Expm1, ir.Log, ir.Log1p, ir.Tanh, ir.Erf, ir.Pow, ir.Sin, ir.Cos, ir.Atan), 12),
    **dict.fromkeys((ir.Div, ir.Sqrt, FromByte, ToByte), 3),
    ByteTable: 16,
}
"""In simple instructions, for the maps that take more than one."""


def _parameters(op: Quantize | Dequantize, x: Value, scale: Value, zero: Value | None) -> tuple[Value, Value]:
    """The scale and an int32 zero point, which broadcast to x."""
    point = ir.constant(0, ir.I32) if zero is None else spread(zero, x, op.axis).astype(ir.I32)
    return spread(scale, x, op.axis), point


def _is_plain(op: Quantize | Dequantize, byte: ir.DType, scale: Value, zero: Value | None) -> bool:
    return byte in BYTES and scale.dtype == ir.F32 and not op.block_size and (zero is None or zero.dtype == byte)


def claim_quantize(op: Quantize, x: Value, scale: Value, zero: Value | None = None) -> Value | None:
    if x.dtype != ir.F32 or not _is_plain(op, op.dtype, scale, zero):
        return None
    step, point = _parameters(op, x, scale, zero)
    return ToByte(op.dtype)(x if ir.scalar_of(scale) == 1 else x / step, point)


def claim_dequantize(op: Dequantize, q: Value, scale: Value, zero: Value | None = None) -> Value | None:
    if not _is_plain(op, q.dtype, scale, zero):
        return None
    step, point = _parameters(op, q, scale, zero)
    return FromByte()(q, point, step)


def claim_cast(op: ir.Cast, x: Value) -> Value | None:
    """Sums of bytes that were found in floats need not become integers and then floats again."""
    is_undone = op.dtype == ir.F32 and isinstance(x.op, WholeToInteger)
    return x.node.operands[0] if is_undone and x.node is not None else None


def claim_table(op: ToByte, node: Node, target: Target) -> Value | None:
    """Where the result depends on one byte alone, as after a quantised SiLU, all 256 results are found now."""
    worth, found = look_up_cost(target), _function_of_one_byte(node)
    if worth is None or found is None:
        return None
    source, steps = found
    if sum(_COSTS.get(type(step.op), 1) for step in steps) <= worth or source.shape != node.output.shape:
        return None
    arrays: dict[Value, Array] = {source: np.arange(256, dtype=np.uint8).view(source.dtype)}
    for step in steps:
        assert isinstance(step.op, ir.Map)
        with np.errstate(all="ignore"):
            operands = (arrays[x] if x in arrays else x.constant().reshape(()) for x in step.operands)
            arrays[step.output] = step.op.evaluate(*operands)
    return ByteTable(arrays[node.output].tobytes(), op.dtype)(source)


def _function_of_one_byte(last: Node) -> tuple[Value, list[Node]] | None:
    """A tensor of bytes, and the maps in order that lead from it and from single constants to this node, if any do."""
    steps: dict[Node, None] = {}
    entered, sources = set[Node](), set[Value]()

    def visit(node: Node) -> bool:
        entered.add(node)
        for x in node.operands:
            if (x.is_constant and x.size == 1) or x.node in entered:
                continue
            if x.dtype in BYTES and not x.is_constant and not isinstance(x.op, ByteTable):
                sources.add(x)
            elif (
                x.node is None
                or not isinstance(x.op, ir.Map)
                or len(entered) > _MOST_TABULATED_NODES
                or not visit(x.node)
            ):
                return False
        steps[node] = None
        return True

    return (sources.pop(), list(steps)) if visit(last) and len(sources) == 1 else None
