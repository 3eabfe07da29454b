"""Chooses which values are stored in memory. Each of the rest is computed inside the kernel that uses it."""

from __future__ import annotations

import heapq
from collections import defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

from netkiln import ir
from netkiln.ir import Node, Value, dims
from netkiln.plan.template import Template
from netkiln.plan.views import VIEWS, is_alias

MAX_DEPTH = 40
"""The longest chain of nodes in one kernel, which bounds both the code's size and the tracer's recursion."""

_MAX_FUSED_PARTS = 4
_MAX_CONSTANT_GROWTH = 4
_FREE = (*VIEWS, ir.Pad, ir.Iota, ir.Dims)
FUSIBLE = (*_FREE, ir.Map, ir.Reduce, ir.Gather, ir.Concat)


class _Use(NamedTuple):
    """How the kernel that stores `root` reads a value. Uses that are equal read the same elements."""

    root: Value
    path: tuple[tuple[Node, int], ...] = ()
    """The nodes that moved elements on the way. With none, the value lines up with the root's rows."""
    repeats: bool = False


@dataclass
class Fusion:
    stored: set[Value] = field(default_factory=set)
    epilogues: dict[Value, Node] = field(default_factory=dict)
    """The template node whose kernel goes on to compute and store each of these values."""


def is_weight(value: Value) -> bool:
    """Whether the value is evaluated at compile time. Fills and counts that a kernel makes for free are not."""
    if not value.is_constant or value.node is None:
        return False
    if isinstance(value.op, ir.Broadcast | ir.Iota) and value.dtype != ir.STRING:
        return dims.high(value.size) <= _MAX_CONSTANT_GROWTH * sum(dims.high(x.size) for x in value.node.operands)
    return True


def fuse(graph: ir.Graph) -> Fusion:
    fusion = Fusion({*graph.inputs.values(), *graph.outputs.values()})
    absorbed = _choose_epilogues(graph, fusion)
    uses: defaultdict[Value, dict[_Use, int]] = defaultdict(dict)
    rows: dict[Value, ir.Shape] = {}
    loops: defaultdict[Value, set[Value]] = defaultdict(set)  # the roots and reductions whose loops compute a value
    for node in reversed(graph.nodes):
        if node.outputs and all(map(is_weight, node.outputs)):
            fusion.stored.update(node.outputs)
            continue
        if not isinstance(node.op, FUSIBLE):
            fusion.stored.update(node.operands, () if node in absorbed else node.outputs)
            continue
        value = node.output
        own, within = uses.pop(value, {}), loops.pop(value, set())
        if value not in fusion.stored and node not in absorbed and not _inlines(node, own, len(within)):
            fusion.stored.add(value)
        if value in fusion.stored:
            if is_alias(node) and value not in fusion.epilogues:
                fusion.stored.add(node.operands[0])
                continue
            # An epilogue runs on tiles, so nothing in it lines up with rows.
            own = {_Use(value, ((node, -1),) * (value in fusion.epilogues)): 0}
        for operand in node.operands:
            loops[operand] |= {value} if value in fusion.stored or isinstance(node.op, ir.Reduce) else within
        for use, depth in list(own.items())[:2]:
            for position, operand in enumerate(node.operands):
                passed = _passed_on(use, node, position, rows)
                uses[operand][passed] = max(depth + 1, uses[operand].get(passed, 0))
    return fusion


def _inlines(node: Node, uses: dict[_Use, int], loops: int) -> bool:
    depth = max(uses.values(), default=0)
    is_scalar = isinstance(node.op, ir.Map) and node.output.size == 1  # kernels compute these outside their loops
    if isinstance(node.op, _FREE) or (
        is_scalar and all(isinstance(x.op, ir.Dims | ir.Constant) for x in node.operands)
    ):
        return depth < 2 * MAX_DEPTH
    if len(uses) != 1 or (next(iter(uses)).repeats and not is_scalar) or depth >= MAX_DEPTH:
        return False
    if isinstance(node.op, ir.Reduce):
        # Each pass over a row would sum in its own order, so an element might differ from itself, or from its maximum.
        is_repeated = loops > 1 and _trimmed(node.output.shape) == _trimmed(next(iter(uses)).root.shape)
        return depth < MAX_DEPTH // 2 and not is_repeated
    return not isinstance(node.op, ir.Concat) or len(node.inputs) <= _MAX_FUSED_PARTS


def _trimmed(shape: ir.Shape) -> ir.Shape:
    while shape and shape[-1] == 1:
        shape = shape[:-1]
    return shape


def _passed_on(use: _Use, node: Node, position: int, rows: dict[Value, ir.Shape]) -> _Use:
    """The use of a node's operand that follows from a use of its output."""
    op, operand, shape = node.op, node.operands[position], node.output.shape
    if not use.path:
        # Whole rows and one number for each row stay lined up: the kernel computes the latter once a row.
        whole, own = _trimmed(use.root.shape), _trimmed(operand.shape)
        is_row_reduction = isinstance(op, ir.Reduce) and operand.axes(op.axes) == tuple(
            range(operand.rank - len(op.axes), operand.rank)
        )
        keeps_rows = isinstance(op, ir.Map) and operand.rank == len(shape)
        keeps_rows |= isinstance(op, ir.Reshape) and own == _trimmed(shape)
        if (keeps_rows or is_row_reduction) and own == whole:
            return use
        if keeps_rows and own and own == whole[: len(own)] and rows.setdefault(use.root, own) == own:
            return use
    if isinstance(op, ir.Map) and operand.shape == shape:
        return use
    grows = isinstance(op, ir.Map | ir.Broadcast | ir.Window | ir.Gather) and operand.size != node.output.size
    is_table_or_fill = (type(op), position) in ((ir.Gather, 0), (ir.Pad, 1))
    return _Use(use.root, (*use.path, (node, position)), use.repeats or grows or is_table_or_fill)


def _choose_epilogues(graph: ir.Graph, fusion: Fusion) -> set[Node]:
    """Give each template the longest run of maps that leaves one value. Returns the nodes that are not stored."""
    order = {node: at for at, node in enumerate(graph.nodes)}
    readers: defaultdict[Value, set[int]] = defaultdict(set)
    for node in graph.nodes:
        for operand in node.operands:
            readers[operand].add(order[node])
    for output in graph.outputs.values():
        readers[output].add(len(order))
    taken: set[Node] = set()
    for template in reversed([node for node in graph.nodes if isinstance(node.op, Template)]):
        chain, length = [template], 1
        waiting = {template.output: set(readers[template.output])}
        queue = sorted(readers[template.output]) if isinstance(template.op, Template) and template.op.is_open else []
        while queue and len(chain) < MAX_DEPTH and (at := heapq.heappop(queue)) < len(order):
            node = graph.nodes[at]
            if node is chain[-1]:
                continue
            inner = [x for x in node.operands if x in waiting]
            is_map = isinstance(node.op, ir.Map) and all(x.shape == node.output.shape for x in inner)
            if node in taken or not (is_map or is_alias(node)):
                break
            chain.append(node)
            for operand in inner:
                waiting[operand].discard(at)
            waiting[node.output] = set(readers[node.output])
            for reader in readers[node.output]:
                heapq.heappush(queue, reader)
            if is_map and sum(map(bool, waiting.values())) == 1:
                length = len(chain)
        taken.update(chain[:length])
        fusion.epilogues[chain[length - 1].output] = template
    fusion.stored.update(fusion.epilogues)
    return {node for node in taken if node.output not in fusion.epilogues}
