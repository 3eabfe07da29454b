"""Follows the inputs of convolutions back to where their numbers were computed.

A *move* only copies or picks elements: a transpose, a slice, a concat, a max pool and the like. A *source* is a tensor
that reaches a layer through moves alone, and is not itself moved from another. Tensors that moves connect are a
*family*. If a family shares one scale and is rounded at its sources, all of its moves run on bytes.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence

import numpy as np

from netkiln import ir
from netkiln.ir import Array, Graph, Node, Value
from netkiln.ops.pooling import MaxPool
from netkiln.ops.resize import Resize
from netkiln.quantize.layers import Layer, Wiring
from netkiln.rewrite.quantized import axis_after_reshape


class Moves:
    def __init__(self, wiring: Wiring, layers: Sequence[Layer]) -> None:
        self.axes: dict[Value, int] = {}
        """The channel axis of every tensor on the way to a layer."""
        self.parts: dict[Value, list[Value]] = {}
        """What each tensor but the sources is moved from."""
        convolved = [layer.input for layer in layers if layer.input is not None and not layer.is_matrix]
        self._follow(convolved, ())
        # A tensor of which layers read only a slice may hold numbers of quite another size in its other parts.
        partly_read = {
            parts[0]
            for y, parts in self.parts.items()
            if isinstance(y.op, ir.Slice) and not self._all_slices_are_read(parts[0], wiring)
        }
        self._follow(convolved, partly_read)
        self.shared = set(self.axes) - self.upstream(wiring.outputs)
        """Those that may be rounded for all their readers. A model's outputs stay exact, and so do products' inputs."""
        for layer in layers:
            if layer.input is not None:
                self.axes.setdefault(layer.input, layer.input_axis)

    def _follow(self, inputs: Iterable[Value], barred: Collection[Value]) -> None:
        self.axes, self.parts = {}, {}
        pending = [(x, 1) for x in inputs]
        while pending:
            y, axis = pending.pop()
            if y in self.axes:
                continue
            self.axes[y] = axis
            if y.node is None or (before := axis_before(y.node, axis)) is None:
                continue
            parts = y.node.operands if isinstance(y.op, ir.Concat) else y.node.operands[:1]
            if not any(x.is_constant or x in barred or not isinstance(x.shape[before], int) for x in parts):
                self.parts[y] = parts
                pending += [(x, before) for x in parts]

    def _all_slices_are_read(self, x: Value, wiring: Wiring) -> bool:
        slices = [node.output for node in wiring.readers[x] if isinstance(node.op, ir.Slice)]
        return len(slices) > 1 and all(y in self.axes for y in slices)

    def upstream(self, values: Iterable[Value]) -> set[Value]:
        """The values, and all that they are moved from."""
        found, pending = set[Value](), list(values)
        while pending:
            if (y := pending.pop()) not in found:
                found.add(y)
                pending += self.parts.get(y, ())
        return found

    def stored(self, rounding: Iterable[Layer], exact: Iterable[Layer]) -> set[Value]:
        """The tensors that are kept only as bytes, given the layers that round their inputs and those that do not."""
        wanted = self.upstream(layer.input for layer in rounding if layer.input is not None and not layer.is_matrix)
        return (wanted & self.shared) - self.upstream(layer.input for layer in exact if layer.input is not None)

    def families(self, graph: Graph) -> list[list[Value]]:
        """Each family's members, each after those that it is moved from."""
        graphs = [graph, *(body for node in graph.walk() for body in node.op.bodies())]
        order = [x for each in graphs for x in each.inputs.values()]
        order += [y for node in graph.walk() for y in node.outputs]
        family_of = {x: {x} for x in self.axes}
        for y, parts in self.parts.items():
            joined = family_of[y].union(*(family_of[x] for x in parts))
            family_of.update(dict.fromkeys(joined, joined))
        families: dict[int, list[Value]] = {}
        for x in order:
            if x in family_of:
                families.setdefault(id(family_of[x]), []).append(x)
        return list(families.values())

    def keeps_channels(self, y: Value) -> bool:
        """Whether a moved tensor's channels are its parts' channels. Another layer may see those on another axis."""
        assert y.node is not None
        before = axis_before(y.node, self.axes[y])
        is_mixed = isinstance(y.op, ir.Concat) and y.axis(y.op.axis) != before and len(set(self.parts[y])) > 1
        return not is_mixed and all(self.axes[x] == before for x in self.parts[y])

    def per_channel(self, y: Value, of_parts: Sequence[Array]) -> Array:
        """A number for each channel of a moved tensor, from its parts' numbers."""
        op, axis = y.op, self.axes[y]
        if isinstance(op, ir.Concat) and y.axis(op.axis) == axis:
            return np.concatenate(of_parts)
        if isinstance(op, ir.Slice) and y.axis(op.axis) == axis:
            first, count = op.span(len(of_parts[0]))
            return of_parts[0][int(first) + op.step * np.arange(int(count))]
        return of_parts[0]


def axis_before(node: Node, axis: int) -> int | None:
    """Where a move's input has the channels that its output has on this axis. None if the node is no such move."""
    if len(node.outputs) != 1:
        return None
    match node.op:
        case ir.Transpose(order):
            return order[axis]
        case ir.Slice(along, start, stop):
            is_fixed = isinstance(start, int | None) and isinstance(stop, int | None)
            return axis if is_fixed or node.output.axis(along) != axis else None
        case ir.Concat():
            return axis
        case MaxPool() if axis < 2:
            return axis
        case Resize(axes, mode="nearest") if node.op.coordinates != "tf_crop_and_resize":
            return None if axis in node.output.axes(axes) else axis
        case ir.Pad(pads) if pads[axis] == (0, 0) and ir.scalar_of(node.operands[1]) == 0:
            return axis
        case ir.Reshape():
            return axis_after_reshape(node.output.shape, axis, node.operands[0].shape)
    return None
