"""Operators that pad, repeat and count, and sizes that arrive as tensors."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Literal, TypeAlias

import numpy as np

from netkiln import ir
from netkiln.errors import ModelError
from netkiln.ir import I64, Dim, Op, Operand, Value, dims, iota, size_of, where

Pads: TypeAlias = tuple[tuple[Dim, Dim], ...]
"""A (before, after) pair for each axis."""

PadMode = Literal["edge", "reflect", "symmetric", "wrap"]

_MOST_CONSTANT_SIZES = 2**20


def elements_of(vector: Value) -> list[Dim | Value]:
    """Each element of an integer tensor: a dim if it is known at compile time, or else an int64 scalar."""
    elements, pending = list[Dim | Value](), [vector]
    while pending:
        part = pending.pop()
        if (known := _known_elements(part)) is not None:
            elements += known
        elif int(part.size) > ir.literals.FOLD_LIMIT:
            raise ModelError(f"{part.type} is too long to be a list of sizes")
        elif pieces := _pieces_of(part):
            pending += reversed(pieces)
        elif part.size == 1:
            elements.append(part.astype(I64).reshape())
        else:
            elements += (part.astype(I64).reshape(part.size)[at] for at in range(part.size))
    return elements


def _known_elements(vector: Value) -> list[Dim] | None:
    if vector.size == 0:
        return []
    if (known := vector.known_dims()) is None and vector.is_constant and int(vector.size) <= _MOST_CONSTANT_SIZES:
        return list(map(int, vector.constant().flat))
    return known


def _pieces_of(vector: Value) -> list[Value]:
    """The values that hold the same elements in the same order, if the vector only joins, reshapes or widens them."""
    op, operands = vector.op, vector.node.operands if vector.node else []
    joins = isinstance(op, ir.Reshape) or (isinstance(op, ir.Concat) and vector.rank == 1)
    widens = isinstance(op, ir.Cast) and (operands[0].dtype, vector.dtype) == (ir.I32, I64)
    return operands if widens or (joins and all(isinstance(x.size, int) for x in operands)) else []


def sizes_in(vector: Value) -> tuple[Dim, ...]:
    """The elements as dims. One that arrives at run time is a new symbol, and must not be negative."""
    return tuple(size_of(x) if isinstance(x, Value) else x for x in elements_of(vector))


def signed_sizes_in(vector: Value) -> tuple[Dim, ...]:
    """The elements as dims of either sign."""
    return tuple(
        size_of(ir.maximum(x, 0)) - size_of(ir.maximum(-x, 0)) if isinstance(x, Value) else x
        for x in elements_of(vector)
    )


def along(axis: int, rank: int, vector: Value) -> Value:
    """A vector shaped to broadcast along one axis of a tensor of this rank."""
    return vector.reshape(vector.size, *(1,) * (rank - 1 - ir.normal_axis(axis, rank)))


def flip(x: Value, *axes: int) -> Value:
    for axis in axes:
        x = ir.Slice(x.axis(axis), step=-1)(x)
    return x


def split(x: Value, sizes: Sequence[Dim], axis: int) -> list[Value]:
    """Consecutive parts of an axis, which they must cover."""
    axis, bounds = x.axis(axis), list(accumulate(sizes, initial=0))
    for size in sizes:
        ir.require_at_most(0, size, "a part cannot have the size {1}")
    ir.require_equal(bounds[-1], x.shape[axis], "parts of {0} elements in all cannot split an axis of {1}")
    parts = (ir.Slice(axis, start, stop)(x) for start, stop in pairwise(bounds))
    return [part.reshape(*ir.with_size(x.shape, axis, size)) for part, size in zip(parts, sizes, strict=True)]


def crop(x: Value, pads: Pads) -> Value:
    """Cut off what the negative ones among the last axes' pads ask for."""
    for axis, (before, after) in enumerate(pads, x.rank - len(pads)):
        # Spelled with the maxima that `outward` uses, so that they cancel in the size.
        start, stop = dims.maximum(before, 0) - before, x.shape[axis] + after - dims.maximum(after, 0)
        ir.require_at_most(start, stop, f"the pads cut more than the whole of axis {axis}")
        x = ir.Slice(axis, start, stop)(x).reshape(*ir.with_size(x.shape, axis, stop - start))
    return x


def outward(pads: Pads) -> Pads:
    """The pads with 0 for each negative one."""
    return tuple((dims.maximum(before, 0), dims.maximum(after, 0)) for before, after in pads)


def pad_or_crop(x: Value, pads: Pads, fill: Operand = 0) -> Value:
    """Pad the last axes; a negative pad crops."""
    return crop(ir.pad(x, outward(pads), fill), pads)


class PadFromInside(Op):
    """Pads each axis with its own elements: "reflect" mirrors about the edge, and "symmetric" repeats the edge too."""

    pads: Pads
    mode: PadMode

    def expand(self, x: Value) -> Value:
        if len(self.pads) != x.rank:
            raise ModelError(f"{x.type} cannot be padded on {len(self.pads)} axes")
        for axis, (size, (before, after)) in enumerate(zip(x.shape, self.pads, strict=True)):
            if (before, after) != (0, 0):
                x = ir.take(x, folded_index(iota(before + size + after) - before, size, self.mode), axis)
        return x


def folded_index(position: Value, size: Dim | Value, mode: PadMode) -> Value:
    """The element that stands for each position, within an axis or beyond its ends."""
    match mode:
        case "edge":
            return ir.minimum(ir.maximum(position, 0), size - 1)
        case "wrap":
            return position % size
        case "reflect":
            return size - 1 - abs(abs(position) % ir.maximum(2 * size - 2, 1) - (size - 1))
        case "symmetric":
            phase = position % (2 * size)
            return ir.minimum(phase, 2 * size - 1 - phase)


def pad_by_data(
    x: Value, axis: int, before: Value, after: Value, mode: PadMode | Literal["constant"], fill: Operand = 0
) -> Value:
    """Pad or crop one axis by int64 scalars that arrive at run time."""
    size = x.shape[axis]
    places = iota(size_of(before + after + size))
    if mode == "constant":
        framed = ir.pad(x, [(1, 1)] + [(0, 0)] * (x.rank - 1 - axis), fill)
        return ir.take(framed, folded_index(places - before + 1, size + 2, "edge"), axis)
    kept = ir.minimum(before, 0) + ir.minimum(after, 0) + size
    return ir.take(x, folded_index(places - ir.maximum(before, 0), kept, mode) - ir.minimum(before, 0), axis)


class Tile(Op):
    repeats: tuple[Dim, ...]

    def expand(self, x: Value) -> Value:
        if len(self.repeats) != x.rank:
            raise ModelError(f"{x.type} cannot be repeated along {len(self.repeats)} axes")
        pairs = list(zip(self.repeats, x.shape, strict=True))
        spread = x.unsqueeze(*range(0, 2 * x.rank, 2)).broadcast_to([size for pair in pairs for size in pair])
        return spread.reshape(*(count * size for count, size in pairs))


def diagonals(rows: Dim, columns: Dim) -> Value:
    """The matrix of column minus row."""
    return iota(columns) - iota(rows).unsqueeze(1)


def zero_of(dtype: ir.DType) -> Value:
    return ir.constant("") if dtype == ir.STRING else ir.constant(np.zeros((), dtype))


class Trilu(Op):
    """Keeps the upper or the lower triangle of each matrix, from the diagonal that an int64 scalar names."""

    upper: bool = True

    def expand(self, x: Value, diagonal: Value | None = None) -> Value:
        if x.rank < 2:
            raise ModelError(f"{x.type} is not a matrix")
        offsets, edge = diagonals(*x.shape[-2:]), 0 if diagonal is None else diagonal.reshape()
        return where(offsets >= edge if self.upper else offsets <= edge, x, zero_of(x.dtype))


def arange(start: Value, stop: Value, step: Value) -> Value:
    """NumPy's `arange`, of three scalars of one type."""
    ir.require_same_dtype("a range", start, stop, step)
    dtype, wide = start.dtype, ir.dtypes.working_type(start.dtype)
    start, stop, step = (x.reshape().astype(wide) for x in (start, stop, step))
    first, last, stride = map(_whole_number, (start, stop, step))
    if stride == 0:
        raise ModelError("a range's step cannot be 0")
    if first is not None and last is not None and isinstance(stride, int):
        count = dims.maximum(-dims.floordiv(first - last, stride), 0)
    else:
        count = size_of(ir.maximum(_step_count(start, stop, step, first, stride), 0))
    values = iota(count).astype(wide)
    values = values if stride == 1 else values * step
    return (values if first == 0 else values + start).astype(dtype)


def _step_count(start: Value, stop: Value, step: Value, first: Dim | None, stride: Dim | None) -> Value:
    if start.dtype in ir.FLOATS:
        return ir.ceil((stop.astype(ir.F64) - start) / step)
    span = stop.astype(I64) if first == 0 else stop.astype(I64) - start
    return span if stride == 1 else -(-span // step)


def _whole_number(scalar: Value) -> Dim | None:
    """A scalar as a dim, if it is one at compile time, perhaps cast to a float."""
    if scalar.node and isinstance(scalar.op, ir.Cast) and scalar.dtype in (ir.F32, ir.F64):
        scalar = scalar.node.operands[0]
    if isinstance(number := ir.scalar_of(scalar), float):
        return int(number) if number.is_integer() else None
    return known[0] if (known := scalar.known_dims()) else None
