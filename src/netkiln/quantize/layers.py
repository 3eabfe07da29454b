"""Finds the layers that hold weights, and the activations that must be integers for those to run on integers."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

from netkiln.ir import F32, Gather, Graph, MatMul, Node, Reshape, TensorType, Transpose, Value
from netkiln.ops.activations import Clip, Relu
from netkiln.ops.convolution import Conv, ConvTranspose
from netkiln.ops.pooling import MaxPool
from netkiln.ops.recurrent import Recurrent

_WORK_PER_INPUT = 8
"""Storing a float and loading it again takes about as long as so many multiply-adds."""


class Wiring:
    """The tensors of a graph and of its bodies: a unique name for each, and the nodes that read it."""

    def __init__(self, graph: Graph) -> None:
        self.outputs: set[Value] = set()
        self.readers: defaultdict[Value, list[Node]] = defaultdict(list)
        self.names: dict[Value, str] = {}
        self._uses: dict[str, int] = {}
        for name, value in (*graph.inputs.items(), *graph.outputs.items()):
            self._name(value, name)
        self._add(graph)
        for body in [body for node in graph.walk() for body in node.op.bodies()]:
            for name, value in body.inputs.items():
                self._name(value, name)
            self._add(body)

    def _add(self, graph: Graph) -> None:
        self.outputs.update(graph.outputs.values())
        made = [(node, value) for node in graph.nodes for value in node.outputs]
        for node, value in sorted(made, key=lambda pair: not pair[1].name):  # the source model's names come first
            self._name(value, value.name or (f"{node.origin.name}/" if node.origin else "") + node.op.name)
        for node in graph.nodes:
            for value in node.operands:
                self.readers[value].append(node)

    def _name(self, value: Value, wanted: str) -> None:
        if value in self.names:
            return
        name = wanted
        while name in self._uses:
            self._uses[wanted] += 1
            name = f"{wanted}#{self._uses[wanted]}"
        self.names[value], self._uses[name] = name, 1

    def only_reader(self, value: Value) -> Node | None:
        readers = self.readers[value]
        return readers[0] if len(readers) == 1 and value not in self.outputs else None

    def clamp_after(self, value: Value) -> Node | None:
        """The Relu, or the Clip to constant bounds, that is all that reads the value."""
        node = self.only_reader(value)
        if node is None or not isinstance(node.op, Relu | Clip):
            return None
        return node if all(bound.is_constant and bound.size == 1 for bound in node.operands[1:]) else None


@dataclass(frozen=True, eq=False)
class Layer:
    name: str
    node: Node
    input: Value | None
    """The float activation; a look-up has none, and a recurrent layer's stays in float."""
    weights: Value
    channel_axis: int
    """The weights' axis that has a scale for each position."""
    result: Value | None = None
    """A convolution's output, after its clamp. Engines run the convolution on integers only if this is quantised."""
    position: int = 1
    """The weights' place among the node's inputs."""

    @property
    def is_depthwise(self) -> bool:
        return isinstance(op := self.node.op, Conv) and op.groups > 1 and self.weights.shape[1] == 1

    @property
    def takes_shifts(self) -> bool:
        """Whether a constant added to an input channel can be taken out of the bias. Padding would lack it."""
        return isinstance(op := self.node.op, Conv) and all(pads == (0, 0) for pads in op.pads)

    def work(self, input_size: float) -> float:
        """Roughly the multiply-adds that integers would speed up, for an input of so many elements."""
        assert self.input is not None
        if self.is_depthwise:  # its arithmetic is no faster on bytes
            return _WORK_PER_INPUT * input_size
        op = self.node.op
        positions = input_size / int(self.input.shape[self.input_axis])
        positions /= math.prod(op.strides) if isinstance(op, Conv) else 1
        return positions * int(self.weights.size) + _WORK_PER_INPUT * input_size

    @property
    def is_matrix(self) -> bool:
        return isinstance(self.node.op, MatMul)

    @property
    def input_axis(self) -> int:
        assert self.input is not None
        return self.input.rank - 1 if self.is_matrix else 1


def find_layers(graph: Graph, wiring: Wiring) -> list[Layer]:
    layers = []
    for node in graph.walk():
        if isinstance(node.op, Recurrent):
            for position, role in ((1, "input"), (2, "state")):
                if _are_weights(weights := node.operands[position]):
                    name = f"{wiring.names[node.outputs[0]]}/{role}_weights"
                    layers.append(Layer(name, node, None, weights, 0, position=position))
        if not isinstance(node.op, MatMul | Conv | ConvTranspose | Gather) or node.output.is_constant:
            continue
        x, weights, *_ = node.operands
        name = wiring.names[node.output]
        if isinstance(node.op, Gather):
            if _are_weights(x) and x.rank == 2 and x.axis(node.op.axis) == 0:
                layers.append(Layer(name, node, None, x, 0, position=0))
        elif not _are_weights(weights):
            continue
        elif not isinstance(node.op, MatMul):
            result = (wiring.clamp_after(node.output) or node).output
            axis = 0 if isinstance(node.op, Conv) else 1
            layers.append(Layer(name, node, x, weights, axis, result if wiring.readers[result] else None))
        elif weights.rank == 2:
            layers.append(Layer(name, node, x, weights, 1))
    return layers


def _are_weights(value: Value) -> bool:
    return value.is_constant and isinstance(value.type, TensorType) and value.dtype == F32 and value.size != 0


def stored_tensors(layers: Iterable[Layer]) -> set[Value]:
    """The activations round these convolutions, which every reader sees rounded.

    A matrix product rounds its own copy of its input, so that a transformer's residual stream stays in float.
    """
    return {x for layer in layers if not layer.is_matrix for x in (layer.input, layer.result) if x is not None}


def range_source(value: Value, quantised: set[Value]) -> Value:
    """The earliest quantised tensor that the value is only moved or pooled from. They share their parameters."""
    source = value
    while value.node is not None and isinstance(value.op, MaxPool | Reshape | Transpose):
        value = value.node.operands[0]
        source = value if value in quantised else source
    return source
