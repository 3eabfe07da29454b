"""Keeps tensors within Core ML's five axes.

A primitive on more is done on a view of few, between two reshapes. Reshapes that meet then become one.
"""

from netkiln import ir
from netkiln.formats.coreml.table import MAX_RANK, lowers
from netkiln.formats.lowerings import around, broadcast_in_three_axes, in_three_axes, transpose_in_four_axes
from netkiln.ir import Value, dims


def _is_high(*values: Value) -> bool:
    return any(x.rank > MAX_RANK for x in values)


@lowers(ir.Reshape)
def _reshape(op: ir.Reshape, x: Value) -> Value | None:
    return op(*x.node.operands) if x.node and isinstance(x.op, ir.Reshape) and _is_high(x) else None


@lowers(ir.Transpose)
def _transpose(op: ir.Transpose, x: Value) -> Value | None:
    return transpose_in_four_axes(op, x) if _is_high(x) else None


@lowers(ir.Broadcast)
def _broadcast(op: ir.Broadcast, x: Value) -> Value | None:
    return broadcast_in_three_axes(op, x) if len(op.shape) > MAX_RANK else None


@lowers(ir.Map)
def _map(op: ir.Map, *inputs: Value) -> Value | None:
    if not _is_high(*inputs):
        return None
    shape = ir.broadcast_shapes(*(x.shape for x in inputs))
    flat = (x.reshape() if x.size == 1 else x.broadcast_to(shape).reshape(dims.product(shape)) for x in inputs)
    return op(*flat).reshape(*shape)


@lowers(ir.Slice, ir.Prefix, ir.Sort)
def _along_one_axis(op: ir.Slice | ir.Prefix | ir.Sort, x: Value) -> Value | None:
    return in_three_axes(x, x.axis(op.axis), op.replace(axis=1)) if _is_high(x) else None


@lowers(ir.Reduce)
def _reduce(op: ir.Reduce, x: Value) -> Value | None:
    if not _is_high(x):
        return None
    for axis in x.axes(op.axes):
        x = in_three_axes(x, axis, ir.Reduce(op.kind, (1,), keep_dims=True))
    return x if op.keep_dims else x.squeeze(*op.axes)


@lowers(ir.Concat)
def _concat(op: ir.Concat, *parts: Value) -> Value | None:
    if not _is_high(*parts):
        return None
    axis = parts[0].axis(op.axis)
    return ir.Concat(1)(*(around(x, axis) for x in parts)).reshape(*op.infer(*parts).shape)


@lowers(ir.Gather)
def _gather(op: ir.Gather, x: Value, indices: Value) -> Value | None:
    shape = op.infer(x, indices).shape
    if not _is_high(x) and len(shape) <= MAX_RANK:
        return None
    return ir.take(around(x, x.axis(op.axis)), indices.reshape(indices.size), 1).reshape(*shape)


@lowers(ir.Scatter)
def _scatter(op: ir.Scatter, x: Value, indices: Value, updates: Value) -> Value | None:
    if not _is_high(x):
        return None
    width = dims.product(x.shape[1:])
    return op(x.reshape(x.shape[0], width), indices, updates.reshape(indices.size, width)).reshape(*x.shape)
