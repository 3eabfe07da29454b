"""Follows views without spreading anything out.

A *narrow* value stands for a larger one of the same rank: where that only repeats along an axis, it has a size of 1.
"""

from __future__ import annotations

from typing import NamedTuple

from netkiln import ir
from netkiln.ir import Dim, Node, Value, dims


def broadcasts_plainly(source: ir.Shape, shape: ir.Shape) -> bool:
    """Whether it is known now which axes repeat. A symbolic size may turn out to be 1."""
    return all(own in (1, size) for own, size in zip(reversed(source), reversed(shape), strict=False))


class Move(NamedTuple):
    """A view that keeps its source's axes apart, and in their order."""

    source_axes: tuple[int | None, ...]
    """For each axis of the result. None stands for a new one."""
    starts: tuple[Dim, ...]
    """For each axis of the result, the source's index at which it starts."""
    slice: ir.Slice | None = None

    def of(self, narrow: Value) -> Value:
        if self.slice is not None:
            return narrow if narrow.shape[self.slice.axis] == 1 else self.slice(narrow)
        return narrow.reshape(*(1 if axis is None else narrow.shape[axis] for axis in self.source_axes))


def spreading(source: ir.Shape, rank: int) -> Move:
    """The move of a broadcast."""
    return Move((*[None] * (rank - len(source)), *range(len(source))), (0,) * rank)


def move_of(node: Node) -> Move | None:
    if not isinstance(node.op, ir.Broadcast | ir.Reshape | ir.Slice):
        return None
    source, shape = node.operands[0].shape, node.output.shape
    if isinstance(node.op, ir.Broadcast):
        return spreading(source, len(shape)) if broadcasts_plainly(source, shape) else None
    if isinstance(node.op, ir.Slice):
        if node.op.step != 1:
            return None
        axis = node.output.axis(node.op.axis)
        starts = ir.with_size((0,) * len(shape), axis, _first_index(node.op, source[axis], shape[axis]))
        return Move(tuple(range(len(shape))), starts, node.op)
    if [size for size in source if size != 1] != [size for size in shape if size != 1]:
        return None
    long_axes = (axis for axis, size in enumerate(source) if size != 1)
    return Move(tuple(None if size == 1 else next(long_axes) for size in shape), (0,) * len(shape))


def _first_index(op: ir.Slice, size: Dim, count: Dim) -> Dim:
    """If the slice is as long as its bounds say, they were not clamped, which gives a simpler formula."""
    if op.start is not None and op.stop is not None and dims.low(op.start) >= 0 and op.stop - op.start == count:
        return op.start
    return op.span(size)[0]
