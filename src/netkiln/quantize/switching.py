"""A graph in which an input chooses, for each layer, between its narrow form and its wide one."""

from __future__ import annotations

from collections.abc import Mapping, Sequence, Set

import numpy as np

from netkiln import api, ir
from netkiln.ir import BOOL, Graph, TensorType, Value
from netkiln.quantize.apply import Quantizing, round_tensor
from netkiln.quantize.judging import Run
from netkiln.quantize.layers import Layer
from netkiln.quantize.parameters import LayerParameters, Parameters
from netkiln.quantize.weights import round_weights

_SWITCHES = "netkiln.quantize.switches"


class Switching(Quantizing):
    """One compile of it serves a whole search."""

    def __init__(self, graph: Graph, narrow: Parameters, wide: Mapping[str, LayerParameters]) -> None:
        super().__init__(graph, narrow)
        self.wide = wide
        switched = [*self.choices, *(x for x in self.tensors if x in self.stored)]
        self.places = {item: at for at, item in enumerate(switched)}
        self._model = api.compile(ir.rebuild(graph, replay=self))

    def runner(self, widened: Set[str]) -> Run:
        """Runs the model with these layers wide."""
        on = {layer for layer in self.choices if layer.name not in widened} | self.stored_without(widened)
        switches = {_SWITCHES: np.array([item in on for item in self.places])}
        return lambda inputs: self._model.run(inputs | switches)

    def inline(self, graph: Graph, arguments: Sequence[Value]) -> list[Value]:
        builder = ir.current_builder()
        if builder.parent is None and _SWITCHES not in builder.inputs:
            self.switches = builder.input(_SWITCHES, TensorType(BOOL, (len(self.places),)))
        return super().inline(graph, arguments)

    def _either(self, item: Layer | Value, narrow: Value, wide: Value) -> Value:
        return narrow if narrow is wide else ir.where(self.switches[self.places[item]], narrow, wide)

    def read(self, old: Value, new: Value) -> Value:
        return self._either(old, super().read(old, new), new) if old in self.places else new

    def weights_of(self, layer: Layer, choice: LayerParameters) -> Value:
        wide = super().weights_of(layer, self.wide.get(layer.name, choice))
        return self._either(layer, super().weights_of(layer, choice), wide)

    def emit_layer(self, layer: Layer, choice: LayerParameters, inputs: Sequence[Value | None]) -> Value:
        wide = self.wide.get(layer.name)
        if wide is None:
            return super().emit_layer(layer, choice, inputs)
        if wide == LayerParameters() and not layer.is_matrix and layer.input is not None and choice.input != "dynamic":
            return self._convolution(layer, choice, inputs)
        return self._either(layer, super().emit_layer(layer, choice, inputs), super().emit_layer(layer, wide, inputs))

    def _convolution(self, layer: Layer, choice: LayerParameters, inputs: Sequence[Value | None]) -> Value:
        """Its operands are switched, and not its result, so that it is computed only once."""
        x, weights, bias = (*inputs, None)[:3]
        assert x is not None and weights is not None and layer.input is not None
        if choice.input == "static":
            x = self._either(layer, round_tensor(x, self.tensors.get(layer.input)), x)
        if choice.weights != "float":
            rounded = round_weights(layer, choice)
            weights = self._either(layer, rounded.dequantized(), weights)
            if rounded.bias_shift is not None:
                shift = self._either(layer, ir.constant(rounded.bias_shift), ir.constant(0, ir.F32))
                bias = shift if bias is None else bias + shift
        return ir.Replay.emit(self, layer.node, [x, weights, bias])[0]
