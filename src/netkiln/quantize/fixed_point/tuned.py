"""Gives the simulator the weights and the widths that `quantize` chose."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from netkiln import ir
from netkiln.errors import UnsupportedError
from netkiln.ir import Graph, Value
from netkiln.ops.activations import Clip, Relu
from netkiln.quantize.apply import Quantizing
from netkiln.quantize.balancing import balance
from netkiln.quantize.fixed_point.arithmetic import Widths
from netkiln.quantize.layers import Layer, Wiring
from netkiln.quantize.parameters import LayerParameters, Parameters
from netkiln.quantize.quantizer import as_calibrated
from netkiln.quantize.weights import round_weights
from netkiln.rewrite import rewrite

_WEIGHT_BITS = {"i4": 4, "i7": 7, "i8": 8, "float": 16}
_WIDE = 16
"""What stands in for float."""


@dataclass(frozen=True)
class Tuned:
    graph: Graph
    """A float graph whose weights are balanced, and lie on their integers' grid."""
    bytes: set[str]
    """The tensors that have 8 bits."""
    weight_bits: Mapping[str, int]
    """By the names that a layer may have in the simulator."""

    def widths(self, names: Sequence[str]) -> Widths:
        """For a tensor, given its own name and then its node's."""
        weights = next((self.weight_bits[name] for name in names if name in self.weight_bits), _WIDE)
        return Widths(8 if names[0] in self.bytes else _WIDE, weights)


def tuned(source: Graph, parameters: Parameters) -> Tuned:
    graph = balance(as_calibrated(rewrite(source), parameters.distinct_dims), parameters.balance)
    wiring, plan = Wiring(graph), Quantizing(graph, parameters)
    for layer, choice in plan.choices.items():
        if choice.input == "dynamic" or choice.group_size or choice.evened or choice.tied_to:
            raise UnsupportedError(
                f'the simulator needs parameters of the mode "static"; those of "{layer.name}" are not'
            )
    # The machine has no private copies, so a tensor has 8 bits only if every reader sees it so.
    rounding = {layer.node for layer, choice in plan.choices.items() if choice.input == "static"}
    narrow = {
        wiring.names[x]
        for x, tensor in plan.tensors.items()
        if tensor.dtype in ("u8", "i8") and (x in plan.stored or rounding.issuperset(wiring.readers[x]))
    }
    bits = {
        name: _WEIGHT_BITS[choice.weights] for layer, choice in plan.choices.items() for name in _names(layer, wiring)
    }
    return Tuned(ir.rebuild(graph, replay=_RoundingWeights(plan.choices, wiring)), narrow, bits)


def _names(layer: Layer, wiring: Wiring) -> Iterator[str]:
    """The simulator joins a bias and a clamp to their layer, and then calls it by their result."""
    if layer.node.origin is not None:
        yield layer.node.origin.name
    yield wiring.names[y := layer.node.outputs[0]]
    while (node := wiring.only_reader(y)) and isinstance(node.op, ir.Add | ir.Mul | Relu | Clip):
        yield wiring.names[y := node.output]


class _RoundingWeights(ir.Replay):
    def __init__(self, choices: Mapping[Layer, LayerParameters], wiring: Wiring) -> None:
        super().__init__()
        self.wiring = wiring
        self.layers: dict[ir.Node, dict[Layer, LayerParameters]] = {}
        for layer, choice in choices.items():
            if choice.weights != "float":
                self.layers.setdefault(layer.node, {})[layer] = choice

    def emit(self, node: ir.Node, inputs: Sequence[Value | None]) -> Sequence[Value]:
        inputs, added = list(inputs), None
        for layer, choice in self.layers.get(node, {}).items():
            rounded = round_weights(layer, choice)
            inputs[layer.position] = ir.constant(np.asarray(rounded.dequantized().constant()))
            if layer.is_matrix:
                added = rounded.bias_shift
            elif rounded.bias_shift is not None:
                bias = (*inputs, None)[2]
                inputs[2:] = [ir.constant(rounded.bias_shift) if bias is None else bias + rounded.bias_shift]
        results = super().emit(node, inputs) if added is None else [super().emit(node, inputs)[0] + added]
        for old, new in zip(node.outputs, results, strict=True):
            if not old.is_constant:
                new.name = self.wiring.names[old]
        return results
