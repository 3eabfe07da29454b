"""Multiplies channels by gains and divides their readers' weights by the same, which keeps a model's meaning.

A gain goes into the weights of the layer that makes the channel, if only transposes and Relus lie between. That is
cross-layer equalisation. Otherwise it is one more multiplication, which a compiled kernel does as it rounds.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from netkiln import ir
from netkiln.errors import InputError
from netkiln.ir import F32, Array, Graph, Node, Value
from netkiln.ops.activations import LeakyRelu, PRelu, Relu
from netkiln.ops.convolution import Conv, ConvTranspose
from netkiln.ops.shapes import along
from netkiln.quantize.layers import Layer, Wiring, find_layers
from netkiln.quantize.moves import Moves


class Balanced(NamedTuple):
    """A tensor of the new graph that stands for an old one times the gains."""

    value: Value
    gains: Array


class Balancing(ir.Replay):
    """Each node gives its old meaning, and the balanced tensors stand beside those. What nothing reads is dropped."""

    def __init__(self, graph: Graph, gains: Mapping[str, Sequence[float]]) -> None:
        super().__init__()
        self.wiring = Wiring(graph)
        layers = find_layers(graph, self.wiring)
        self.moves = Moves(self.wiring, layers)
        self.layers = {layer.node: layer for layer in layers if layer.input is not None}
        sources = {self.wiring.names[x]: x for x in self.moves.axes if x not in self.moves.parts}
        self.gains: dict[Value, Array] = {}
        for name, numbers in gains.items():
            if name not in sources:
                raise InputError(f'the model has no tensor called "{name}" to balance; are these its parameters?')
            x = sources[name]
            if (count := x.shape[self.moves.axes[x]]) != len(numbers):
                raise InputError(f'"{name}" needs {count} gains, but the parameters have {len(numbers)}')
            self.gains[x] = np.array(numbers, F32)
        self.early = {y: gains for x, gains in self.gains.items() for y in self._back_to_weights(x)}
        """The tensors that already carry a source's gains, from the weights of a convolution."""
        self.balanced: dict[Value, Balanced] = {}

    def _back_to_weights(self, source: Value) -> list[Value]:
        """The source and the tensors before it, back to a convolution that can take its gains. Empty if none can."""
        path, axis = [source], self.moves.axes[source]
        while source in self.moves.shared and (node := path[-1].node):
            if node in self.layers and isinstance(node.op, Conv):
                return path if axis == 1 else []
            if not isinstance(node.op, ir.Transpose | Relu | LeakyRelu | PRelu):
                break
            x = node.operands[0]
            if self.wiring.only_reader(x) is not node or x in self.moves.axes or x.size != node.output.size:
                break
            axis = node.op.order[axis] if isinstance(node.op, ir.Transpose) else axis
            path.append(x)
        return []

    def inline(self, graph: Graph, arguments: Sequence[Value]) -> list[Value]:
        pairs = zip(graph.inputs.values(), arguments, strict=True)
        return super().inline(graph, [self._with_gains(old, new) for old, new in pairs])

    def emit(self, node: Node, inputs: Sequence[Value | None]) -> Sequence[Value]:
        if node in self.layers:
            inputs = self._layer_inputs(self.layers[node], inputs)
        results = super().emit(node, inputs)
        if node.outputs and node.outputs[0] in self.moves.parts:
            return [self._moved(node, inputs, results[0])]
        return [self._with_gains(old, new) for old, new in zip(node.outputs, results, strict=True)]

    def _layer_inputs(self, layer: Layer, inputs: Sequence[Value | None]) -> list[Value | None]:
        x, weights, *rest = inputs
        assert weights is not None and layer.input is not None
        if (found := self.balanced.get(layer.input)) and self.moves.axes[layer.input] == layer.input_axis:
            x, weights = found.value, weights / _along_inputs(layer, found.gains)
        if (gains := self.early.get(layer.node.output)) is not None:
            weights = weights * along(0, weights.rank, ir.constant(gains))
            rest = [None if bias is None else bias * gains for bias in rest]
        return [x, weights, *rest]

    def _with_gains(self, old: Value, new: Value) -> Value:
        if not old.is_constant:
            new.name = self.wiring.names[old]  # the parameters' names must not depend on the nodes that are added
        if (gains := self.gains.get(old)) is None:
            return new
        if old in self.early:
            return self._noted(old, Balanced(new, gains), new)
        balanced = new * self._spread(old, gains)
        balanced.name = f"{new.name}/balanced"
        return self._noted(old, Balanced(balanced, gains), new)

    def _moved(self, node: Node, inputs: Sequence[Value | None], plain: Value) -> Value:
        old, parts = node.output, self.moves.parts[node.output]
        plain.name = self.wiring.names[old]
        if not any(x in self.balanced for x in parts) or not self.moves.keeps_channels(old):
            return plain
        found = [
            self.balanced.get(x) or Balanced(new, np.ones(int(x.shape[self.moves.axes[x]]), F32))
            for x, new in zip(parts, inputs, strict=False)
            if new is not None
        ]
        (moved,) = super().emit(node, [*(part.value for part in found), *inputs[len(parts) :]])
        moved.name = f"{plain.name}/balanced"
        return self._noted(old, Balanced(moved, self.moves.per_channel(old, [part.gains for part in found])), plain)

    def _noted(self, old: Value, balanced: Balanced, plain: Value) -> Value:
        """What readers that cannot take the gains into weights see."""
        self.balanced[old] = balanced
        if old not in self.moves.shared:
            return plain
        # They follow from the balanced tensor, so that only its bytes need be stored.
        restored = balanced.value * self._spread(old, 1 / balanced.gains)
        restored.name = f"{self.wiring.names[old]}/restored"
        return restored

    def _spread(self, x: Value, gains: Array) -> Value:
        return along(self.moves.axes[x], x.rank, ir.constant(gains))


def _along_inputs(layer: Layer, gains: Array) -> Array:
    """A number for each input channel, in a shape that broadcasts to the layer's weights."""
    op, shape = layer.node.op, [int(size) for size in layer.weights.shape]
    taps = (1,) * (len(shape) - 2)
    if layer.is_matrix or isinstance(op, ConvTranspose):
        return gains.reshape(-1, 1, *taps)
    assert isinstance(op, Conv)
    by_group = gains.reshape(op.groups, shape[1], *taps)
    return by_group if op.groups == 1 else by_group.repeat(shape[0] // op.groups, axis=0)


def balance(graph: Graph, gains: Mapping[str, Sequence[float]]) -> Graph:
    """The float graph with these gains on the channels of the tensors named."""
    return ir.rebuild(graph, replay=Balancing(graph, gains)) if gains else graph
