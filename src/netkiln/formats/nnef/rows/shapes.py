"""Operators that make tensors, and those that move their elements."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from netkiln import ir
from netkiln.errors import ModelError
from netkiln.formats import lowerings
from netkiln.formats.nnef.emitter import Call, Emitter, Spelling
from netkiln.formats.nnef.rows.elementwise import GENERIC_TYPES
from netkiln.formats.nnef.table import BOTH, KHRONOS, TRACT, Site, chosen, lowers, reads, writes
from netkiln.formats.nnef.values import MAX_TENSORS, Unbound, as_tensor, counted, one_type
from netkiln.ir import F32, I64, Dim, Value, dims
from netkiln.ops import shapes

# tract spells "replicate" with a d.
_BORDERS: dict[str, shapes.PadMode] = {
    "replicate": "edge",
    "replicated": "edge",
    "reflect": "reflect",
    "reflect-even": "symmetric",
}
_KHRONOS_MAX_RANK = 5
"""Of the operators that its interpreter unrolls by rank."""


def _has_few_axes(node: ir.Node) -> bool:
    return node.output.rank <= _KHRONOS_MAX_RANK


@lowers(KHRONOS, ir.Transpose, ir.Slice, ir.Broadcast)
def _in_few_axes(op: ir.Transpose | ir.Slice | ir.Broadcast, x: Value) -> Value | None:
    if len(op.infer(x).shape) <= _KHRONOS_MAX_RANK:
        return None
    if isinstance(op, ir.Slice):
        return lowerings.in_three_axes(x, x.axis(op.axis), op.replace(axis=1))
    if isinstance(op, ir.Broadcast):
        return lowerings.broadcast_in_three_axes(op, x)
    return lowerings.transpose_in_four_axes(op, x)


@reads()
def constant(site: Site, shape: list[Dim], value: object) -> Value:
    if any(isinstance(size, int) and size > dims.MAX_SYMBOL for size in shape):
        raise ModelError(f"the shape {shape} is too large")
    items = as_tensor(value, chosen("type", site.generic, GENERIC_TYPES) if site.generic else None)
    return ir.full(shape, items.reshape()) if items.size == 1 else items.reshape(*shape)


@reads()
def update(variable: Value, value: Value) -> Value:
    """Runs keep no state, so the variable keeps its stored value."""
    return value.reshape(*variable.shape)


@reads()
def tract_core_shape_of(input: Value) -> Value:
    return ir.dims_value(input.shape)


@writes(TRACT, ir.Dims)
def _write_dims(out: Emitter, op: ir.Dims) -> Spelling:
    listed = np.array(op.elements, object).reshape(op.shape).tolist()
    items = out.cast(out.measured(listed, op.symbols), I64)
    return items if op.dtype == I64 else out.cast(items, op.dtype)


@reads()
def tract_core_range(start: object, end: object, step: object) -> Value:
    return shapes.arange(*one_type(start, end, step))


@writes(TRACT, ir.Iota)
def _write_iota(out: Emitter, op: ir.Iota) -> Spelling:
    return counting(out, op.size)


def counting(out: Emitter, size: Dim) -> Call:
    if ir.symbols_of([size]).isdisjoint(out.rulers):
        return out.call("tract_core_range", 0, size, 1)
    # tract gives this range's length a symbol of its own, which the broadcast renames.
    steps = out.call("tract_core_range", out.measured(0, ir.symbols_of([size])), size, 1)
    return out.call("tract_core_broadcast", steps, shape=[size])


@reads()
def reshape(input: Value, shape: list[Dim], axis_start: int = 0, axis_count: int = -1) -> Value:
    stop = input.rank if axis_count == -1 else axis_start + axis_count
    if not 0 <= axis_start <= stop <= input.rank:
        raise ModelError(f"{input.type} has no {axis_count} axes from axis {axis_start}")
    sizes = [input.shape[axis] if size == 0 else size for axis, size in enumerate(shape, axis_start)]
    if sizes.count(-1) == 1:
        sizes[sizes.index(-1)] = dims.product(input.shape[axis_start:stop]) // -dims.product(sizes)
    return input.reshape(*input.shape[:axis_start], *sizes, *input.shape[stop:])


@reads()
def squeeze(input: Value, axes: list[int]) -> Value:
    return input.squeeze(*axes)


@reads()
def unsqueeze(input: Value, axes: list[int]) -> Value:
    return input.unsqueeze(*axes)


@writes(BOTH, ir.Reshape, when=lambda node: 0 not in node.output.shape)  # NNEF's 0 copies a size
def _write_reshape(out: Emitter, op: ir.Reshape, x: Value) -> Spelling:
    old, new = x.shape, out.results[0].shape
    for name, axes in (("unsqueeze", lowerings.added_units(old, new)), ("squeeze", lowerings.added_units(new, old))):
        if axes is not None:
            return out.call(name, x, axes=[*axes]) if axes else x
    if x.size != (volume := dims.product(new)):  # tract wants a proof, but takes a broadcast's word
        flat = out.call("reshape", x, shape=[x.size]) if x.rank else x
        flat = out.call("tract_core_broadcast", flat, shape=[volume])
        return out.call("reshape", flat, shape=[*new]) if new else out.call("squeeze", flat, axes=[0])
    start = 0
    while old[0] == new[0] and min(len(old), len(new)) > 1:
        start, old, new = start + 1, old[1:], new[1:]
    while old[-1] == new[-1] and min(len(old), len(new)) > 1:
        old, new = old[:-1], new[:-1]
    return out.call("reshape", x, shape=[*new], axis_start=start, axis_count=len(old))


@lowers(TRACT, ir.Reshape)
def _empty(op: ir.Reshape, x: Value) -> Value | None:
    shape = op.infer(x).shape
    return ir.full(shape, shapes.zero_of(x.dtype)) if 0 in shape else None


@reads()
def transpose(input: Value, axes: list[int]) -> Value:
    return ir.Transpose((*axes, *range(len(axes), input.rank)))(input)


@writes(TRACT, ir.Transpose)
@writes(KHRONOS, ir.Transpose, when=_has_few_axes)
def _write_transpose(out: Emitter, op: ir.Transpose, x: Value) -> Spelling:
    return out.call("transpose", x, axes=[*op.order])


@reads()
def concat(values: list[object], axis: int) -> Value:
    parts = one_type(*values)
    return ir.concat(parts, parts[0].axis(axis))


@writes(BOTH, ir.Concat)
def _write_concat(out: Emitter, op: ir.Concat, *parts: Value) -> Spelling:
    return out.call("concat", [*parts], axis=parts[0].axis(op.axis))


@reads()
def stack(values: list[object], axis: int) -> Value:
    return ir.stack(one_type(*values), axis)


@reads()
def split(value: Value, axis: int, ratios: list[int]) -> list[Value]:
    counted(len(ratios), MAX_TENSORS)
    share = value.shape[value.axis(axis)] // sum(ratios)
    return shapes.split(value, [share * ratio for ratio in ratios], axis)


@reads()
def unstack(value: Value, axis: int) -> list[Value]:
    count = counted(value.shape[value.axis(axis)], MAX_TENSORS)
    return [part.squeeze(axis) for part in shapes.split(value, [1] * count, axis)]


@reads("slice")
def _slice(
    site: Site, input: Value, axes: list[int], begin: list[Dim], end: list[Dim], stride: Sequence[int] = ()
) -> Value:
    for axis, start, stop, step in zip(map(input.axis, axes), begin, end, stride or [1] * len(axes), strict=True):
        if site.tract:  # the range first, and then the step from one of its ends
            input = ir.Slice(axis, step=step)(ir.Slice(axis, start, None if stop == 0 else stop)(input))
        else:
            input = ir.Slice(axis, start, None if (stop, step) == (0, 1) else stop, step)(input)
    return input


@reads()
def tract_core_downsample(input: Value, axis: int, stride: int, modulo: int = 0) -> Value:
    return ir.Slice(input.axis(axis), modulo or None, None, stride)(input)


@reads()
def tract_core_dyn_slice(site: Site, input: Value, start: Dim, end: Dim, len: object, axis: int) -> Value:
    part = ir.Slice(input.axis(axis), start, end)(input)
    if isinstance(len, Unbound):
        site.symbols[len.name] = part.shape[axis]
    return part


@writes(TRACT, ir.Slice)
@writes(KHRONOS, ir.Slice, when=_has_few_axes)
def _write_slice(out: Emitter, op: ir.Slice, x: Value) -> Spelling:
    axis = x.axis(op.axis)
    size, count = x.shape[axis], out.results[0].shape[axis]
    first = size if count == 0 else op.span(size)[0]  # an end of 0 would mean the whole axis
    reach = dims.maximum((count - 1) * abs(op.step) + 1, 0) if abs(op.step) > 1 else count
    if not out.tract:
        last = first + reach if op.step > 0 else first - reach - size
        return out.call("slice", x, axes=[axis], begin=[first], end=[last], stride=[op.step])
    begin = first if op.step > 0 or count == 0 else first + 1 - reach
    part = x if (begin, reach) == (0, size) else out.call("slice", x, axes=[axis], begin=[begin], end=[begin + reach])
    return part if op.step == 1 else out.call("tract_core_downsample", part, axis=axis, stride=op.step)


@reads()
def tile(input: Value, repeats: list[Dim]) -> Value:
    if all(1 in pair for pair in zip(input.shape, repeats, strict=True)):
        return input.broadcast_to([size * count for size, count in zip(input.shape, repeats, strict=True)])
    return shapes.Tile(tuple(repeats))(input)


@reads()
def tract_core_broadcast(input: Value, shape: list[Dim]) -> Value:
    return input.broadcast_to(shape)


@writes(TRACT, ir.Broadcast)
@writes(KHRONOS, ir.Broadcast, when=_has_few_axes)
def _write_broadcast(out: Emitter, op: ir.Broadcast, x: Value) -> Spelling:
    shape = out.results[0].shape
    if out.tract:
        return out.call("tract_core_broadcast", out.lifted(x, len(shape)), shape=[*shape])
    sizes = (1,) * (len(shape) - x.rank) + x.shape
    return out.call("tile", out.lifted(x, len(shape)), repeats=[a // b for a, b in zip(shape, sizes, strict=True)])


def bordered(x: Value, pads: shapes.Pads, border: str, fill: Any = 0) -> Value:
    """Pad the last axes; a negative pad crops."""
    if border in ("constant", "ignore"):
        return shapes.pad_or_crop(x, pads, fill)
    outward = ((0, 0),) * (x.rank - len(pads)) + shapes.outward(pads)
    return shapes.crop(shapes.PadFromInside(outward, chosen("border", border, _BORDERS))(x), pads)


@reads()
def pad(input: Value, padding: list[tuple[Dim, Dim]], border: str = "constant", value: float = 0.0) -> Value:
    return bordered(input, (*padding, *[(0, 0)] * (input.rank - len(padding))), border, value)


def _is_plain_pad(node: ir.Node) -> bool:
    x, fill = node.operands[0], ir.scalar_of(node.operands[1])
    return x.dtype == F32 and _has_few_axes(node) and not node.op.symbols and fill is not None and math.isfinite(fill)


@writes(BOTH, ir.Pad, when=_is_plain_pad)
def _write_pad(out: Emitter, op: ir.Pad, x: Value, fill: Value) -> Spelling:
    return out.call("pad", x, padding=[*op.pads], value=ir.scalar_of(fill))


lowers(BOTH, ir.Pad)(lowerings.pad_by_joining)
