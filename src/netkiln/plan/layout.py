"""Moves transposes towards the outputs, where they meet their inverses and vanish.

There is no pass that chooses layouts. A convolution's template wants its channels last, so lowering puts a transpose
before it and the inverse one after it. Between two convolutions that gives

    template -> to channels first -> relu -> to channels last -> template

Each node that is built on a transposed operand is built on the untransposed one instead, and its result is transposed.
The first transpose thus sinks past the relu and cancels the second, and the whole network stays channels-last.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Literal, TypeAlias

from netkiln import ir
from netkiln.ir import Node, Value
from netkiln.plan.views import axis_groups, strided_view

Order: TypeAlias = tuple[int, ...]
"""A transpose's permutation: axis i of its result is axis `order[i]` of its source."""

Layout: TypeAlias = Literal["first", "last"]
"""Where an image's channels are in memory: before its pixels, or after them."""

CHANNELS = 1
"""The axis at which operators have their channels, however those lie in memory."""


def layout_of(x: Value) -> Layout:
    """How a value of the shape [batch, channels, ...] lies in memory.

    With one channel or one pixel both layouts are the same bytes, so either answer is right.
    """
    _, view = strided_view(x, contiguous=None)
    return "last" if view.strides[CHANNELS] == 1 else "first"


def in_stored_order(along: Callable[[Value, int], Value], x: Value, axis: int) -> Value:
    """`along(x, axis)`, for work on one axis that keeps the rank, done before any transpose that made x."""
    order = _order_of(x)
    return along(x, axis) if order is None else along(_source(x), order[axis]).transpose(*order)


class TransposeSinker:
    """Serves one lowering, whose builder shows it each new node, those that it builds itself too."""

    def __init__(self) -> None:
        self._settled: set[tuple[Value, ...]] = set()
        """Operands among which this sinker has put a transpose, which must stay before their node.

        Another node with the very same operands then keeps its transposes too, which may cost time but no more.
        """

    def sink(self, node: Node) -> Value | None:
        """The node's output, built again with an operand's transpose done last. None if no transpose can move."""
        if len(node.outputs) != 1 or not node.operands or tuple(node.operands) in self._settled:
            return None
        if isinstance(node.op, ir.Map | ir.Concat):
            return self._sink_past_combination(node, node.op)
        first = node.operands[0]
        if isinstance(node.op, ir.Reshape) and isinstance(first.op, ir.Reshape):
            # A transpose that could not pass the first reshape may be able to pass the two as one.
            return _source(first).reshape(*node.output.shape)
        order = _order_of(first)
        return None if order is None else _sink_past_move(node, _source(first), order)

    def _sink_past_combination(self, node: Node, op: ir.Map | ir.Concat) -> Value | None:
        """The first transposed operand decides the layout, and all the others are brought into it."""
        # An operand that is broadcast is small, so it has no say.
        voters = [x for x in node.operands if isinstance(op, ir.Concat) or x.shape == node.output.shape]
        order = next(filter(None, map(_order_of, voters)), None)
        if order is None:
            return None
        if isinstance(op, ir.Concat):
            is_mixed = any(_order_of(x) != order for x in voters if not x.is_constant)
            keeps_last_axis = order[-1] == len(order) - 1
            if is_mixed and keeps_last_axis:
                return None  # it copies whole rows as it is, and moving the transpose would add a second copy
            op = op.replace(axis=order[op.axis])
        operands = tuple(_in_source_layout(x, order) for x in node.operands)
        if len(operands) > 1:
            # An operand from another layout has just gained a transpose. Sinking that would undo this move, for ever.
            self._settled.add(operands)
        return op(*operands).transpose(*order)


def _sink_past_move(node: Node, source: Value, order: Order) -> Value | None:
    """For a node whose first operand is `source.transpose(*order)`."""
    match node.op:
        case ir.Transpose(second):
            return source.transpose(*(order[axis] for axis in second))
        case ir.Slice() as op:
            return op.replace(axis=order[op.axis])(source).transpose(*order)
        case ir.Gather(axis) if node.operands[1].rank == 1:  # other indices would change the rank
            return ir.Gather(order[axis])(source, node.operands[1]).transpose(*order)
        case ir.Pad(pads):
            return ir.pad(source, [pads[axis] for axis in _inverse(order)], node.operands[1]).transpose(*order)
        case ir.Reduce(kind, axes):
            # The reduced axes are kept until after the transpose, so that its order still fits.
            reduced = ir.Reduce(kind, tuple(sorted(order[axis] for axis in axes)), keep_dims=True)(source)
            return reduced.transpose(*order).reshape(*node.output.shape)
        case ir.Reshape():
            return _reshape_before_transposing(source, order, node.operands[0].shape, node.output.shape)
    return None


def _reshape_before_transposing(source: Value, order: Order, old: ir.Shape, new: ir.Shape) -> Value | None:
    """`source.transpose(*order).reshape(*new)` as a reshape and then a transpose, where that is possible.

    A reshape turns runs of old axes into runs of new ones. Each run of old axes must lie together, and in the same
    order, in the source too. [N, H, W, C] seen as [N, C, H, W] can become [N, C, H * W], but not [N, C * H, W].
    """
    # Pairs of a position in the source, and a new axis whose run of old axes starts there.
    positions: list[tuple[int, int]] = []
    position = -1
    for old_axes, new_axes in axis_groups(old, new):
        in_source = [order[axis] for axis in old_axes if old[axis] != 1]  # axes of size 1 may lie anywhere
        if in_source:
            position = in_source[0]
            if in_source != [axis for axis in range(position, in_source[-1] + 1) if source.shape[axis] != 1]:
                return None
        elif old_axes:
            position = order[old_axes[0]]
        # A new axis of size 1 that comes from no old axis keeps the position of the run before it.
        positions += [(position, axis) for axis in new_axes]

    stored_axes = [axis for _, axis in sorted(positions)]
    if stored_axes == sorted(stored_axes):
        return source.reshape(*new)
    return source.reshape(*(new[axis] for axis in stored_axes)).transpose(*_inverse(stored_axes))


def _inverse(order: Sequence[int]) -> Order:
    return tuple(map(order.index, range(len(order))))


def _order_of(value: Value) -> Order | None:
    """The permutation of the transpose that made the value. None if none did, or for a constant, which is folded."""
    return value.op.order if isinstance(value.op, ir.Transpose) and not value.is_constant else None


def _source(value: Value) -> Value:
    assert value.node is not None
    return value.node.operands[0]


def _in_source_layout(operand: Value, order: Order) -> Value:
    """An operand as it would be before a transpose by `order`. One that was transposed so loses its transpose."""
    if _order_of(operand) == order:
        return _source(operand)
    if operand.size == 1 and operand.rank <= 1:
        return operand
    full_rank = operand.reshape(*(1,) * (len(order) - operand.rank), *operand.shape)
    return full_rank.transpose(*_inverse(order))
