"""Multiplies a float32 value by a constant for nothing, by changing the scales that it was computed with."""

from __future__ import annotations

import numpy as np

from netkiln import ir
from netkiln.ir import F32, F64, Array, Node, Value
from netkiln.ops.activations import Clip, LeakyRelu, PRelu, Relu
from netkiln.ops.quantization import Dequantize, spread
from netkiln.rewrite.engine import readers
from netkiln.rewrite.patterns import maker
from netkiln.rewrite.quantized import integers_of


def rescaled(x: Value, factor: Array, reach: int) -> Value | None:
    """x times a constant that broadcasts to it, if that costs nothing at run time."""
    if x.is_constant:
        return (x.astype(F64) * factor).astype(F32)
    node = maker(x)
    if node is None or not reach:
        return None
    op, rest = node.op, node.inputs[1:]
    if integers_of(x) is not None:
        return rescaled_dequantize(x, factor)
    if readers(x) > 1:
        return None  # it would be computed twice
    if isinstance(op, ir.Mul):
        return _rescaled_product(node, factor, reach - 1)
    is_positive = are_plain_scales(factor)
    if isinstance(op, ir.Add | ir.Sub) or (isinstance(op, Clip) and is_positive and factor.size == 1):
        if any(y.shape != x.shape and not y.is_constant for y in node.operands):
            return None
        parts = [None if y is None else rescaled(y, factor, reach - 1) for y in node.inputs]
        return op(*parts) if sum(y is not None for y in parts) == len(node.operands) else None
    if isinstance(op, Relu | LeakyRelu | PRelu):
        before = factor if is_positive and node.operands[0].shape == x.shape else None
    else:
        before = _before_move(node, factor)
    inner = None if before is None else rescaled(node.operands[0], before, reach - 1)
    return None if inner is None else op(inner, *rest)


def are_plain_scales(numbers: Array) -> bool:
    return bool(((numbers > 1e-30) & (numbers < 1e30)).all())


def _before_move(node: Node, factor: Array) -> Array | None:
    """The factor as it meets the node's source, if the node is a move that it can pass."""
    if isinstance(node.op, ir.Transpose):
        whole = factor.reshape((1,) * (node.output.rank - factor.ndim) + factor.shape)
        return whole.transpose(np.argsort(node.op.order))
    return factor.reshape(()) if isinstance(node.op, ir.Reshape) and factor.size == 1 else None


def rescaled_dequantize(x: Value, factor: Array) -> Value | None:
    """Dequantised integers times a constant, as one Dequantize."""
    found = integers_of(x)
    if found is None or found.block_size or not found.scale.is_constant or found.scale.dtype != F32:
        return None
    scales = spread(found.scale, found.q, found.axis).constant() * factor
    axes = [axis for axis, size in enumerate(scales.shape, x.rank - scales.ndim) if size != 1]
    if len(axes) > 1 or not are_plain_scales(np.abs(scales)):
        return None
    return Dequantize(*axes)(found.q, scales.reshape(-1 if axes else ()).astype(F32), found.zero)


def _rescaled_product(node: Node, factor: Array, reach: int) -> Value | None:
    a, b = node.operands[::-1] if node.operands[0].is_constant else node.operands
    if b.is_constant:
        both = b.constant().astype(F64) * factor
        earlier = rescaled(a, both, reach) if a.shape == node.output.shape else None
        return a * both.astype(F32) if earlier is None else earlier
    for kept, other in ((a, b), (b, a)):
        if other.shape == node.output.shape and (scaled := rescaled(other, factor, reach)) is not None:
            return kept * scaled
    return None
