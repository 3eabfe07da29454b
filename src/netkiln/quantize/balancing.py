"""Multiplies channels by gains and divides their readers' weights by the same, which keeps a model's meaning.

A gain goes into the weights of the layer that makes the channel, if only transposes and Relus lie between. That is
cross-layer equalisation. Otherwise it is one more multiplication, which a compiled kernel does as it rounds.
A shift, which brings a channel's range to the middle, goes into biases likewise.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from netkiln import ir
from netkiln.errors import InputError
from netkiln.ir import F32, F64, Array, Graph, Node, Value
from netkiln.ops.activations import LeakyRelu, PRelu, Relu
from netkiln.ops.convolution import Conv, ConvTranspose
from netkiln.ops.shapes import along
from netkiln.quantize.layers import Layer, Wiring, find_layers
from netkiln.quantize.moves import Moves
from netkiln.quantize.parameters import Balance


class Balanced(NamedTuple):
    """A tensor of the new graph that stands for an old one times the gains, plus the shifts."""

    value: Value
    gains: Array
    shifts: Array


class Balancing(ir.Replay):
    """Each node gives its old meaning, and the balanced tensors stand beside those. What nothing reads is dropped."""

    def __init__(self, graph: Graph, balances: Mapping[str, Balance]) -> None:
        super().__init__()
        self.wiring = Wiring(graph)
        layers = find_layers(graph, self.wiring)
        self.moves = Moves(self.wiring, layers)
        self.layers = {layer.node: layer for layer in layers if layer.input is not None}
        sources = {self.wiring.names[x]: x for x in self.moves.axes if x not in self.moves.parts}
        self.numbers: dict[Value, tuple[Array, Array]] = {}
        """The sources' gains and shifts."""
        for name, given in balances.items():
            if name not in sources:
                raise InputError(f'the model has no tensor called "{name}" to balance; are these its parameters?')
            x = sources[name]
            gains, shifts = np.array(given.gains, F32), np.array(given.shifts or [0] * len(given.gains), F32)
            if not (count := x.shape[self.moves.axes[x]]) == len(gains) == len(shifts):
                raise InputError(f'"{name}" has {count} channels, and needs a gain, and a shift if any, for each')
            self.numbers[x] = gains, shifts
        self.early = {y: x for x in self.numbers for y in self._back_to_weights(x)}
        """The tensors that already carry a source's balance, from the weights of a convolution; and that source."""
        self.balanced: dict[Value, Balanced] = {}

    def _back_to_weights(self, source: Value) -> list[Value]:
        """The source and the tensors before it, back to a convolution that can take its gains. Empty if none can."""
        path, axis = [source], self.moves.axes[source]
        is_shifted = self.numbers[source][1].any()
        passable = ir.Transpose if is_shifted else ir.Transpose | Relu | LeakyRelu | PRelu
        while source in self.moves.shared and (node := path[-1].node):
            if node in self.layers and isinstance(node.op, Conv):
                return path if axis == 1 else []
            if not isinstance(node.op, passable):
                break
            x = node.operands[0]
            if self.wiring.only_reader(x) is not node or x in self.moves.axes or x.size != node.output.size:
                break
            axis = node.op.order[axis] if isinstance(node.op, ir.Transpose) else axis
            path.append(x)
        return []

    def inline(self, graph: Graph, arguments: Sequence[Value]) -> list[Value]:
        pairs = zip(graph.inputs.values(), arguments, strict=True)
        return super().inline(graph, [self._with_balance(old, new) for old, new in pairs])

    def emit(self, node: Node, inputs: Sequence[Value | None]) -> Sequence[Value]:
        if node in self.layers:
            inputs = self._layer_inputs(self.layers[node], inputs)
        results = super().emit(node, inputs)
        if node.outputs and node.outputs[0] in self.moves.parts:
            return [self._moved(node, inputs, results[0])]
        return [self._with_balance(old, new) for old, new in zip(node.outputs, results, strict=True)]

    def taken_by(self, layer: Layer) -> Balanced | None:
        """The balanced form of the layer's input, if the layer can undo the balance with its weights and its bias."""
        if layer.input not in self.balanced or self.moves.axes[layer.input] != layer.input_axis:
            return None
        found = self.balanced[layer.input]
        return found if layer.takes_shifts or not found.shifts.any() else None

    def _layer_inputs(self, layer: Layer, inputs: Sequence[Value | None]) -> list[Value | None]:
        x, weights, bias = (*inputs, None)[:3]
        assert weights is not None
        if found := self.taken_by(layer):
            x, weights = found.value, weights / _along_inputs(layer, found.gains)
            if found.shifts.any():
                # In float64, since the terms are large and cancel.
                terms = weights.constant().astype(F64) * _along_inputs(layer, found.shifts)
                bias = _plus(bias, -terms.reshape(len(terms), -1).sum(1).astype(F32))
        if (source := self.early.get(layer.node.output)) is not None:
            gains, shifts = self.numbers[source]
            weights = weights * along(0, weights.rank, ir.constant(gains))
            bias = _plus(None if bias is None else bias * gains, shifts)
        return [x, weights] if bias is None else [x, weights, bias]

    def _with_balance(self, old: Value, new: Value) -> Value:
        if old.node is not None and not old.is_constant:
            new.name = self.wiring.names[old]  # a layer's name must not depend on the nodes that are added
        if old not in self.numbers:
            return new
        gains, shifts = self.numbers[old]
        if old in self.early:
            return self._noted(old, Balanced(new, gains, shifts), new)
        balanced = self._affine(old, new, gains, shifts)
        if balanced is not new:
            balanced.name = f"{self.wiring.names[old]}/balanced"
        return self._noted(old, Balanced(balanced, gains, shifts), new)

    def _moved(self, node: Node, inputs: Sequence[Value | None], plain: Value) -> Value:
        old, parts = node.output, self.moves.parts[node.output]
        plain.name = self.wiring.names[old]
        if not any(x in self.balanced for x in parts) or not self.moves.keeps_channels(old):
            return plain
        found = [self._part(x, new) for x, new in zip(parts, inputs, strict=False) if new is not None]
        gains = self.moves.per_channel(old, [part.gains for part in found])
        shifts = self.moves.per_channel(old, [part.shifts for part in found])
        if isinstance(node.op, ir.Pad) and shifts.any():
            return plain
        (moved,) = super().emit(node, [*(part.value for part in found), *inputs[len(parts) :]])
        moved.name = f"{plain.name}/balanced"
        return self._noted(old, Balanced(moved, gains, shifts), plain)

    def _part(self, old: Value, new: Value) -> Balanced:
        count = int(old.shape[self.moves.axes[old]])
        return self.balanced.get(old) or Balanced(new, np.ones(count, F32), np.zeros(count, F32))

    def _noted(self, old: Value, balanced: Balanced, plain: Value) -> Value:
        """What the readers see that cannot take the balanced tensor."""
        self.balanced[old] = balanced
        if old not in self.moves.shared:
            return plain
        # It follows from the balanced tensor, so that only the bytes of that need be stored.
        restored = self._affine(old, balanced.value, 1 / balanced.gains, -balanced.shifts / balanced.gains)
        if restored is not balanced.value:
            restored.name = f"{self.wiring.names[old]}/restored"
        return restored

    def _affine(self, old: Value, new: Value, gains: Array, shifts: Array) -> Value:
        axis = self.moves.axes[old]
        if (gains != 1).any():
            new = new * along(axis, old.rank, ir.constant(gains))
        return new + along(axis, old.rank, ir.constant(shifts)) if shifts.any() else new


def _plus(bias: Value | None, shifts: Array) -> Value | None:
    if not shifts.any():
        return bias
    return ir.constant(shifts) if bias is None else bias + shifts


def _along_inputs(layer: Layer, gains: Array) -> Array:
    """A number for each input channel, in a shape that broadcasts to the layer's weights."""
    op, shape = layer.node.op, [int(size) for size in layer.weights.shape]
    taps = (1,) * (len(shape) - 2)
    if layer.is_matrix or isinstance(op, ConvTranspose):
        return gains.reshape(-1, 1, *taps)
    assert isinstance(op, Conv)
    by_group = gains.reshape(op.groups, shape[1], *taps)
    return by_group if op.groups == 1 else by_group.repeat(shape[0] // op.groups, axis=0)


def balance(graph: Graph, balances: Mapping[str, Balance]) -> Graph:
    """The float graph with the channels of these tensors balanced."""
    return ir.rebuild(graph, replay=Balancing(graph, balances)) if balances else graph
