"""Rules for values that a loop carries without need."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from netkiln import ir
from netkiln.ir import Node, Value
from netkiln.ops.convolution import Conv, ConvTranspose
from netkiln.ops.indexing import ScatterND, checked
from netkiln.rewrite.engine import loop_rule
from netkiln.rewrite.loops.parts import LoopParts, StandIn

_PRODUCTS = (ir.MatMul, ir.Contract, Conv, ConvTranspose)


def _origin_of_copy(value: Value) -> tuple[Value, bool]:
    """What the value is a copy of, and whether a 0 was added on the way, which is how Paddle spells a copy."""
    adds_zero = False
    while (node := value.node) is not None:
        others = [x for x in node.operands if ir.scalar_of(x) != 0]
        if isinstance(node.op, ir.Add) and len(others) == 1 and value.dtype in ir.FLOATS - ir.dtypes.TINY_FLOATS:
            (zero,) = set(node.operands) - set(others)
            adds_zero |= not any(zero.constant().tobytes())  # adding -0 changes nothing at all
        elif not isinstance(node.op, ir.Reshape):
            break
        value = others[0] if isinstance(node.op, ir.Add) else node.operands[0]
    return value, adds_zero


def _plus_zero_if(condition: Value, x: Value) -> Value:
    """x + 0, which turns -0 into 0, or else x."""
    return x + ir.where(condition, ir.constant(0.0, x.dtype), ir.constant(-0.0, x.dtype))


@loop_rule()
def uncarry_unchanging_values(node: Node) -> Sequence[Value] | None:
    """A value that the body hands on as it came is an outer value. If it is a weight, it is then a constant."""
    loop = LoopParts(node)
    uncarried, finals, plus_zero = dict[Value, StandIn](), dict[Value, Value](), dict[Value, Value]()
    for x, first in loop.initial.items():
        origin, adds_zero = _origin_of_copy(loop.following[x])
        is_reset = loop.outer.get(origin) is first or (origin.is_constant and origin.op == first.op and _is_leaf(first))
        if not (origin is x or is_reset) or not x.type == first.type == loop.following[x].type:
            continue
        if adds_zero:
            plus_zero[x], finals[x] = first, _plus_zero_if(loop.runs(), first)
            uncarried[x] = StandIn([loop.iteration], lambda at, first=first: [_plus_zero_if(at > 0, first)])
        else:
            uncarried[x], finals[x] = _outer(first), first
    if not uncarried:
        return None
    carried, collected = loop.rebuilt(_products_of_outer_values(loop, plus_zero), uncarried)
    return [*((finals | carried)[x] for x in loop.initial), *collected]


def _outer(value: Value) -> StandIn:
    return StandIn([], lambda: [value])


def _is_leaf(value: Value) -> bool:
    return isinstance(value.op, ir.Constant)


def _products_of_outer_values(loop: LoopParts, outer: dict[Value, Value]) -> dict[Node, StandIn]:
    """A sum of products does not heed the sign of a zero, so it can read the outer value and not that plus 0."""
    outer, stand_ins = dict(outer), {}

    def product(node: Node, *own: Value) -> Sequence[Value]:
        given = iter(own)
        inputs = [None if x is None else outer[x] if x in outer else next(given) for x in node.inputs]
        return ir.current_builder().add(node.op, inputs, node.compute, node.implementation)

    for node in loop.body.nodes:
        if outer.keys().isdisjoint(node.operands) or not node.op.symbols.isdisjoint(loop.inner_symbols):
            continue
        if isinstance(node.op, ir.Transpose):
            outer[node.output] = node.op(outer[node.operands[0]])
        elif isinstance(node.op, _PRODUCTS):
            stand_ins[node] = StandIn([x for x in node.operands if x not in outer], functools.partial(product, node))
    return stand_ins


@loop_rule(for_compiling=True)
def collect_written_rows(node: Node) -> Sequence[Value] | None:
    """A list that gains a row on each iteration, and is not read, is written once afterwards, not copied each time."""
    loop = LoopParts(node)
    writes = {x: write for x in loop.initial if (write := _row_write(loop, x)) is not None}
    if not writes:
        return None

    def check_index(length: ir.Dim, index: Value) -> list[Value]:
        return [checked(index.reshape(), length)]

    # Each write gives way to a check of its index, so that a bad one still stops the loop there and then.
    stand_ins = {w: StandIn([w.operands[1]], functools.partial(check_index, x.shape[0])) for x, w in writes.items()}
    indices_and_rows = [y for write in writes.values() for y in (write.output, write.operands[2])]
    finals, collected = loop.rebuilt(stand_ins, {x: _outer(loop.initial[x]) for x in writes}, indices_and_rows)
    extra = iter(collected[len(loop.collected) :])
    for x, write in writes.items():
        assert isinstance(write.op, ir.Scatter | ScatterND) and write.op.combiner != "mean"
        indices, rows = next(extra), next(extra)
        finals[x] = ir.Scatter(write.op.combiner)(loop.initial[x], indices, rows.reshape(indices.size, *x.shape[1:]))
    return [*(finals[x] for x in loop.initial), *collected[: len(loop.collected)]]


def _row_write(loop: LoopParts, rows: Value) -> Node | None:
    """The node that writes one row of a carried value, at a counter, if nothing else touches that value."""
    write = loop.following[rows].node
    if write is None or not isinstance(write.op, ir.Scatter | ScatterND) or write.op.combiner == "mean":
        return None
    target, index, row = write.operands
    if target is not rows or rows in (index, row) or index.size != 1:
        return None
    is_private = loop.readers(rows) == [write] and loop.readers(write.output) == [None]
    is_regular = loop.has_outer_shape(rows) and loop.has_outer_shape(row)
    return write if is_private and is_regular and index in loop.counting_values() else None


@loop_rule(for_compiling=True)
def collect_appended_rows(node: Node) -> Sequence[Value] | None:
    """A list or a tensor that grows at its end, and is not read, is joined once afterwards, not copied each time."""
    loop = LoopParts(node)
    joins = {x: join for x in loop.initial if (join := _appending(loop, x)) is not None}
    if not joins:
        return None
    parts = [join.operands[1] for join in joins.values()]
    finals, collected = loop.rebuilt({}, {x: _outer(loop.initial[x]) for x in joins}, parts)
    for (x, join), stack in zip(joins.items(), collected[len(loop.collected) :], strict=True):
        assert isinstance(join.op, ir.Concat)
        axis, shape = x.axis(join.op.axis), stack.shape[1:]
        joined = stack.moveaxis(0, axis).reshape(*ir.with_size(shape, axis, stack.shape[0] * shape[axis]))
        finals[x] = ir.concat([loop.initial[x], joined], axis)
    return [*(finals[x] for x in loop.initial), *collected[: len(loop.collected)]]


def _appending(loop: LoopParts, rows: Value) -> Node | None:
    """The node that adds a part of one shape to a carried value, if nothing else needs that value or its length."""
    join = loop.following[rows].node
    if join is None or not isinstance(join.op, ir.Concat) or len(join.operands) != 2 or join.operands[0] is not rows:
        return None
    part, axis = join.operands[1], rows.axis(join.op.axis)
    if loop.readers(rows) != [join] or loop.readers(join.output) != [None] or not loop.has_outer_shape(part):
        return None
    length = ir.symbols_of([rows.shape[axis]]) & loop.inner_symbols
    is_measured = any(not length.isdisjoint(node.op.symbols) for node in loop.body.nodes)
    return join if ir.with_size(rows.shape, axis) == ir.with_size(part.shape, axis) and not is_measured else None
