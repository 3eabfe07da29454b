"""Looks ahead to the layout in which each convolution's or pool's result will be read.

A value's *wish* is the axis that its readers would like to be contiguous in memory. Wishes flow back from the graph's
outputs, and from the layers that prefer a layout. They only guide the choice of templates.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

from netkiln import ir
from netkiln.backends.cpu.target import Target
from netkiln.backends.cpu.templates import costs
from netkiln.ir import Node, Value, dims
from netkiln.ops.attention import Attention, GatedAttention
from netkiln.ops.convolution import Convolution
from netkiln.ops.pooling import Pool
from netkiln.ops.quantization import IntegerConv
from netkiln.plan.layout import CHANNELS, Layout, layout_of
from netkiln.plan.views import axis_groups

_FEW_INPUTS = 4
_FEW_CHANNELS = 24
_WORTH_FILLING = 0.8
"""Few channels that fill less than this share of their vectors are better computed along the pixels."""


@dataclass
class Wishing(ir.Replay):
    """A replay that tells, while it builds a node, which layout is wished for the node's result."""

    layouts: dict[Node, Layout] = field(default_factory=dict)
    current: Layout | None = None

    def emit(self, node: Node, inputs: Sequence[Value | None]) -> Sequence[Value]:
        self.current = self.layouts.get(node)
        return super().emit(node, inputs)


def layout_changes(
    op: Convolution | IntegerConv | Pool, x: Value, outputs: int, wish: Layout | None, target: Target
) -> float:
    """What it costs, for each output pixel, to bring x to a channels-last template and its result to the readers."""
    has_one_order = x.shape[CHANNELS] == 1 or layout_of(x) == "last"
    inputs = 0 if has_one_order else costs.assumed(x.shape[CHANNELS]) * math.prod(op.strides)
    return costs.layout_change(inputs + outputs * (wish == "first" and outputs > 1), target.lanes)


def wished_layouts(graph: ir.Graph, lanes: int) -> dict[Node, Layout]:
    layouts: dict[Node, Layout] = {}
    wishes = {output: axis for output in graph.outputs.values() if (axis := _innermost(output)) is not None}
    outputs = set(graph.outputs.values())
    for node in reversed(graph.nodes):
        # Attention's heads are its channels. A model that goes on from it moves them after the queries.
        if isinstance(node.op, Attention | GatedAttention) and node.outputs[0] in outputs:
            layouts[node] = "first"
        for body in node.op.bodies():
            layouts |= wished_layouts(body, lanes)
        wish = next((wishes[output] for output in node.outputs if output in wishes), None)
        is_layer = isinstance(node.op, Convolution | IntegerConv | Pool)
        if is_layer and wish is not None:
            layouts[node] = "last" if wish == CHANNELS else "first"
        for operand in node.operands[: 1 if is_layer else None]:
            axis = _wish_of_layer(node, wish, lanes) if is_layer else _passed_back(node, operand, wish)
            # Of two wishes, the one that is not the plain layout comes from a layer, which has more to lose.
            if axis is not None and operand.shape[axis] != 1 and (operand not in wishes or axis != _innermost(operand)):
                wishes[operand] = axis
    return layouts


def _innermost(value: Value, axes: range | None = None) -> int | None:
    """The last axis, of all or of these, that has more than one element."""
    axes = range(value.rank) if axes is None else axes
    return next((axis for axis in reversed(axes) if value.shape[axis] != 1), None)


def _wastes_lanes(channels: ir.Dim, lanes: int) -> bool:
    if not isinstance(channels, int) or not 0 < channels <= _FEW_CHANNELS:
        return False
    return channels < _WORTH_FILLING * (channels + -channels % lanes)


def _wish_of_layer(node: Node, wish: int | None, lanes: int) -> int | None:
    source, channels = node.operands[0], node.outputs[0].shape[1]
    pixels = _innermost(source, range(2, source.rank))
    if pixels is None:
        return None
    if isinstance(node.op, IntegerConv):
        return CHANNELS
    if isinstance(node.op, Convolution) and node.op.groups != source.shape[1]:
        is_narrow = dims.high(source.shape[1]) <= _FEW_INPUTS or _wastes_lanes(channels // node.op.groups, lanes)
        # A wide source comes from a product, which can only write its channels last.
        return pixels if is_narrow and dims.high(source.shape[1]) <= _FEW_CHANNELS else CHANNELS
    # Depthwise layers and pools work in either layout, so they save a change by passing the wish on.
    if wish is None:
        return pixels if _wastes_lanes(channels, lanes) else None
    return CHANNELS if wish == CHANNELS else pixels


def _passed_back(node: Node, operand: Value, wish: int | None) -> int | None:
    if operand.is_constant or not node.outputs:
        return None
    if isinstance(node.op, ir.MatMul | ir.Contract | ir.If | ir.Loop):
        return _innermost(operand)
    if wish is None:
        return None
    if isinstance(node.op, ir.Transpose):
        return node.op.order[wish]
    if isinstance(node.op, ir.Reshape):
        groups = axis_groups(operand.shape, node.output.shape)
        return next((_innermost(operand, old) for old, new in groups if wish in new), None)
    return wish if operand.rank == node.outputs[0].rank and wish < operand.rank else None
