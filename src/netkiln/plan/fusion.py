"""Chooses which values are stored in memory. Each stored value gets a kernel, and the rest are computed inside those.

Storing costs a write and a read. Computing a value inside its readers costs nothing, as long as each element is still
computed only once. So the graph is walked from its outputs back, noting for each value how kernels read it, and a value
is stored if it is read in two different ways, or if one way meets an element repeatedly. Nodes that only move elements,
such as transposes and pads, are the exception: they become index arithmetic, however often they are read. So is a
single number, which a kernel works out before its loops. Long runs of nodes, and Concats of many parts, are stored.

A *template* is a kernel with loops of its own, such as a matrix product. Its *epilogue* is the run of elementwise nodes
after it, which it applies to each tile of sums before storing them. `epilogues.py` chooses those first.

Reductions along rows get special care, so that a layer norm is one kernel. In

    centred = x - mean(x);  y = centred / sqrt(mean(centred * centred))

`centred` has two readers, and each mean is broadcast along a row. But y's kernel works a row at a time: it finds each
mean once for the row, and goes over the row again while that is in cache. All such reads count as one and the same way,
which is called *lined up* with the kernel's rows.
"""

from __future__ import annotations

import heapq
import itertools
from collections import defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

from netkiln import ir
from netkiln.ir import Node, Value, dims
from netkiln.plan.epilogues import MAX_DEPTH, Recomputed, choose_epilogues
from netkiln.plan.views import VIEWS, is_alias

MOST_FUSED_PARTS = 4
"""A Concat inside a kernel tests, for each vector, which part it lies in."""
_MAX_CONSTANT_GROWTH = 4
"""A constant Broadcast or Iota that is over this many times as large as its operands is not worth keeping on disk."""
_NO_OPERAND = -1
"""Stands for an operand's position in a move that only marks a way as not lined up."""
_FREE = (*VIEWS, ir.Pad, ir.Iota, ir.Dims)
"""These compute nothing but indices."""
FUSIBLE = (*_FREE, ir.Map, ir.Reduce, ir.Gather, ir.Concat)


@dataclass
class Fusion:
    stored: set[Value] = field(default_factory=set)
    templates: dict[Value, Node] = field(default_factory=dict)
    """For each stored value that a template gives, by itself or through its epilogue, that template's node."""
    aliases: dict[Value, Value] = field(default_factory=dict)
    """For each stored value that is only another shape of an earlier one, and so needs no kernel, that earlier one."""

    def root(self, value: Value) -> Value:
        """The value whose kernel fills this one's memory."""
        while value in self.aliases:
            value = self.aliases[value]
        return value


def is_weight(value: Value) -> bool:
    """Whether the value is evaluated at compile time. A large Broadcast or Iota is left to kernels instead."""
    if not value.is_constant or value.node is None:
        return False
    if isinstance(value.op, ir.Broadcast | ir.Iota) and value.dtype != ir.STRING:
        return dims.high(value.size) <= _MAX_CONSTANT_GROWTH * sum(dims.high(x.size) for x in value.node.operands)
    return True


def fuse(graph: ir.Graph) -> Fusion:
    fuser = _Fuser(graph)
    for node in reversed(graph.nodes):  # so that all of a value's readers come before it
        fuser.visit(node)
    return fuser.fusion


class _Way(NamedTuple):
    """A way in which one kernel reads a value. Equal ways read the same elements at the same time."""

    result: Value
    """The stored value that the kernel computes."""
    moves: tuple[tuple[Node, int], ...] = ()
    """The nodes, each with an operand's position, that changed the indices on the way. With none, it is lined up."""
    repeats: bool = False
    """Whether it may read one element many times, as a broadcast or a window does."""


@dataclass
class _Reading:
    """All that is known of how one value is read."""

    depths: dict[_Way, int] = field(default_factory=dict)
    """For each way, the longest run of nodes from the value to the kernel's result."""
    passes: set[Value] = field(default_factory=set)
    """The results and the reductions whose loops would compute the value. Only whether there are several matters."""


class _Fuser:
    def __init__(self, graph: ir.Graph) -> None:
        self.fusion = Fusion({*graph.inputs.values(), *graph.outputs.values()})
        self._inside_templates: set[Node] = set()
        """The templates and the nodes of epilogues whose outputs only ever exist in registers."""
        for run in choose_epilogues(graph):
            self.fusion.templates[run[-1].output] = run[0]
            self.fusion.stored.add(run[-1].output)
            self._inside_templates.update(run[:-1])
        self._readings: defaultdict[Value, _Reading] = defaultdict(_Reading)
        self._row_shapes: dict[Value, ir.Shape] = {}
        """For each result, the outer axes that number its kernel's rows, once `_stays_lined_up` has settled them."""

    def visit(self, node: Node) -> None:
        """Decides whether the node's output is stored, and notes how its operands are then read."""
        stored = self.fusion.stored
        if node.outputs and all(map(is_weight, node.outputs)):
            stored.update(node.outputs)
            return
        if not isinstance(node.op, FUSIBLE):  # templates, branches and the like find their operands in memory
            stored.update(node.operands)
            if node not in self._inside_templates:
                stored.update(node.outputs)
            return

        value = node.output
        reading = self._readings.pop(value, None) or _Reading()
        if value not in stored and node not in self._inside_templates and not _is_better_inlined(node, reading):
            stored.add(value)
        if value in self.fusion.templates:
            # An epilogue runs on tiles, not on whole rows, so nothing that it reads is lined up.
            reading = _Reading({_Way(value, ((node, _NO_OPERAND),)): 0}, {value})
        elif value in stored and is_alias(node):
            self.fusion.aliases[value] = node.operands[0]
            stored.add(node.operands[0])
            return
        elif value in stored:
            reading = _Reading({_Way(value): 0}, {value})
        self._note_operands(node, reading)

    def _note_operands(self, node: Node, reading: _Reading) -> None:
        # Two of anything already rule out inlining arithmetic, so no more are passed on, and the walk stays linear.
        # The deepest ways are the ones kept, since even index arithmetic is limited in depth.
        passes = {node.output} if isinstance(node.op, ir.Reduce) else set(itertools.islice(reading.passes, 2))
        ways = heapq.nlargest(2, reading.depths.items(), key=lambda way_and_depth: way_and_depth[1])
        for operand in node.operands:
            self._readings[operand].passes |= passes
        for way, depth in ways:
            for position, operand in enumerate(node.operands):
                onward, depths = self._way_to_operand(way, node, position), self._readings[operand].depths
                depths[onward] = max(depth + 1, depths.get(onward, 0))

    def _way_to_operand(self, way: _Way, node: Node, position: int) -> _Way:
        """How a kernel that computes the node's output in this way reads one of its operands."""
        op, operand = node.op, node.inputs[position]
        assert operand is not None
        if not way.moves and self._stays_lined_up(way.result, node, operand):
            return way
        if isinstance(op, ir.Map) and operand.shape == node.output.shape:
            return way
        spreads = isinstance(op, ir.Map | ir.Broadcast | ir.Window | ir.Gather) and operand.size != node.output.size
        is_table_or_fill = (type(op), position) in ((ir.Gather, 0), (ir.Pad, 1))
        return _Way(way.result, (*way.moves, (node, position)), way.repeats or spreads or is_table_or_fill)

    def _stays_lined_up(self, result: Value, node: Node, operand: Value) -> bool:
        """Whether an operand of a lined-up node has the result's whole rows, or else one number for each row."""
        op, whole, own = node.op, _without_trailing_ones(result.shape), _without_trailing_ones(operand.shape)
        if isinstance(op, ir.Reduce):
            last_axes = tuple(range(operand.rank - len(op.axes), operand.rank))
            return operand.axes(op.axes) == last_axes and own == whole
        if isinstance(op, ir.Reshape):
            keeps_axes = own == _without_trailing_ones(node.output.shape)
        else:
            keeps_axes = isinstance(op, ir.Map) and operand.rank == node.output.rank
        if not keeps_axes or own == whole:
            return keeps_axes
        has_outer_axes = bool(own) and own == whole[: len(own)]
        # A kernel has one idea of what a row is, and the first operand with a number for each row settles it.
        return has_outer_axes and self._row_shapes.setdefault(result, own) == own


def _is_better_inlined(node: Node, reading: _Reading) -> bool:
    """Whether the node's output should be computed inside the kernels that read it."""
    depth = max(reading.depths.values(), default=0)
    if _is_gathered_again_and_again(node, reading):
        return False
    is_scalar = isinstance(node.op, ir.Map) and node.output.size == 1  # kernels compute these outside their loops
    follows_from_sizes = is_scalar and all(isinstance(x.op, ir.Dims | ir.Constant) for x in node.operands)
    if isinstance(node.op, (*_FREE, Recomputed)) or follows_from_sizes:
        return depth < 2 * MAX_DEPTH  # storing these is pure waste, so they may run on past the limit for arithmetic
    if len(reading.depths) != 1 or depth >= MAX_DEPTH:
        return False

    (way,) = reading.depths
    if way.repeats and not is_scalar:
        return False
    if isinstance(node.op, ir.Reduce):
        # Suppose that the reduction's result is whole rows, and two passes over a row each computed it. They might sum
        # in different orders, and an element could then differ from itself, or exceed its own maximum.
        gives_whole_rows = _without_trailing_ones(node.output.shape) == _without_trailing_ones(way.result.shape)
        is_computed_twice = gives_whole_rows and len(reading.passes) > 1
        # Half the depth is left for the reduction's operand, which would otherwise be stored at its full size.
        return depth < MAX_DEPTH // 2 and not is_computed_twice
    return not isinstance(node.op, ir.Concat) or len(node.inputs) <= MOST_FUSED_PARTS


def _is_gathered_again_and_again(node: Node, reading: _Reading) -> bool:
    """Whether it moves the last axis of a table that several kernels spread, such as that of rotary positions.

    Each of them would load its vectors an element at a time, once for every head.
    """
    if not isinstance(node.op, ir.Transpose) or is_alias(node) or node.op.order[-1] == node.output.rank - 1:
        return False
    return len({way.result for way in reading.depths if way.repeats}) > 1


def _without_trailing_ones(shape: ir.Shape) -> ir.Shape:
    while shape and shape[-1] == 1:
        shape = shape[:-1]
    return shape
