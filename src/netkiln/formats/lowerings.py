"""Spellings in simpler operators of what several formats lack. Each format's table says when to use them."""

import math
from collections.abc import Callable

from netkiln import ir
from netkiln.ir import Shape, Value, dims, with_size
from netkiln.ops.convolution import Conv, ConvTranspose
from netkiln.ops.shapes import along, pad_or_crop

_MOST_BATCH_AXES = 3


def expm1_by_tanh(op: ir.Op, x: Value) -> Value:
    return ir.tanh(0.5 * x) * (ir.exp(x) + 1)


def log1p_by_log(op: ir.Op, x: Value) -> Value:
    """With Kahan's correction for the rounding of 1 + x."""
    rounded = 1 + x
    return ir.where(ir.equal(rounded, 1) | ir.equal(x, math.inf), x, ir.log(rounded) * (x / (rounded - 1)))


def window_by_gathering(op: ir.Window, x: Value) -> Value:
    axis = x.axis(op.axis)
    places = ir.iota(op.count(x.shape[axis]))[:, None] * op.stride + ir.iota(op.size) * op.dilation
    return ir.take(x, places, axis).moveaxis(axis + 1, -1)


def pad_by_joining(op: ir.Pad, x: Value, fill: Value) -> Value:
    for axis, pads in enumerate(op.pads):
        before, after = ([] if size == 0 else [ir.full(with_size(x.shape, axis, size), fill)] for size in pads)
        x = ir.concat([*before, x, *after], axis)
    return x


def prefix_by_looping(op: ir.Prefix, x: Value) -> Value:
    rows, combine = x.moveaxis(op.axis, 0), ir.combining_map(op.kind, x.dtype)

    def step(at: Value, total: Value) -> ir.Step:
        total = combine(total, ir.take(rows, at))
        return ir.Step([total], [total])

    start = ir.full(rows.shape[1:], ir.identity_of(op.kind, x.dtype), x.dtype)
    return ir.loop(rows.shape[0], [start], step)[1].moveaxis(0, op.axis)


def contraction_by_matrices(op: ir.Contract, a: Value, b: Value) -> Value:
    """One product of two tensors with the same batch, and at most five axes."""
    sizes = dict(zip(op.left + op.right, a.shape + b.shape, strict=True))
    batch, rows, summed, columns = op.roles
    depth = tuple(label for label in summed if label in op.right)
    batches = [(label,) for label in batch] if len(batch) <= _MOST_BATCH_AXES else [batch]

    def arranged(x: Value, labels: tuple[int, ...], *groups: tuple[int, ...]) -> Value:
        order = [label for group in groups for label in group]
        kept = [label for label in labels if label in order]
        x = x.sum([axis for axis, label in enumerate(labels) if label not in order]).transpose(*map(kept.index, order))
        return x.reshape(*(dims.product(sizes[label] for label in group) for group in groups))

    product = arranged(a, op.left, *batches, rows, depth) @ arranged(b, op.right, *batches, depth, columns)
    order = batch + rows + columns
    return product.reshape(*(sizes[label] for label in order)).transpose(*map(order.index, op.result))


def convolution_with_pads_apart(op: Conv | ConvTranspose, x: Value, w: Value, bias: Value | None = None) -> Value:
    bare = op.replace(pads=((0, 0),) * len(op.pads))
    if isinstance(op, Conv):
        return bare(ir.pad(x, op.pads), w, bias)
    y = pad_or_crop(bare(x, w), tuple((-before, -after) for before, after in op.pads))
    return y if bias is None else y + along(1, y.rank, bias)


def around(x: Value, axis: int) -> Value:
    """Three axes: all before this one, itself, and all after it."""
    return x.reshape(dims.product(x.shape[:axis]), x.shape[axis], dims.product(x.shape[axis + 1 :]))


def in_three_axes(x: Value, axis: int, function: Callable[[Value], Value]) -> Value:
    """Applies a function that works along the middle one of three axes."""
    y = function(around(x, axis))
    return y.reshape(*with_size(x.shape, axis, y.shape[1]))


def broadcast_in_three_axes(op: ir.Broadcast, x: Value) -> Value:
    shape = op.infer(x).shape
    x = x.unsqueeze(*range(len(shape) - x.rank))
    for axis, size in enumerate(shape):
        x = in_three_axes(x, axis, ir.Broadcast(with_size(around(x, axis).shape, 1, size)))
    return x


def transpose_in_four_axes(op: ir.Transpose, x: Value) -> Value:
    """Moves one axis at a time to its place."""
    held = list(range(x.rank))
    for place, axis in enumerate(op.order):
        if (source := held.index(axis)) != place:
            parts = x.shape[:place], x.shape[place:source], x.shape[source : source + 1], x.shape[source + 1 :]
            moved = x.reshape(*map(dims.product, parts)).swapaxes(1, 2)
            x = moved.reshape(*parts[0], *parts[2], *parts[1], *parts[3])
            held.insert(place, held.pop(source))
    return x


def added_units(short: Shape, long: Shape) -> tuple[int, ...] | None:
    """The axes of size 1 that turn one shape into the other, if any do."""
    rest, added = list(short), []
    for axis, size in enumerate(long):
        if rest[:1] == [size]:
            del rest[0]
        else:
            added.append(axis)
    return None if rest or any(long[axis] != 1 for axis in added) else tuple(added)
