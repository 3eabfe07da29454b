"""Builds the quantised graph that a set of parameters describes."""

from __future__ import annotations

from collections.abc import Sequence, Set

import numpy as np

from netkiln import ir
from netkiln.errors import InputError
from netkiln.ir import F32, I8, I32, Graph, Node, Value
from netkiln.ir.dtypes import BY_NAME, convert, limits
from netkiln.ops.convolution import Conv
from netkiln.ops.quantization import Dequantize, DynamicQuantize, IntegerConv, IntegerMatMul, Quantize, spread
from netkiln.ops.recurrent import Recurrent
from netkiln.quantize.balancing import balance
from netkiln.quantize.layers import Layer, Wiring, find_layers, stored_tensors
from netkiln.quantize.matrices import evened, is_tied, row_gains
from netkiln.quantize.moves import Moves
from netkiln.quantize.parameters import LayerParameters, Parameters, TensorParameters
from netkiln.quantize.weights import RoundedWeights, round_weights


def apply_parameters(graph: Graph, parameters: Parameters) -> Graph:
    balanced = balance(graph, parameters.balance)
    return ir.rebuild(balanced, replay=Quantizing(balanced, parameters))


class Quantizing(ir.Replay):
    """Rounds the tensors and the weights of a graph that is already balanced."""

    def __init__(self, graph: Graph, parameters: Parameters) -> None:
        super().__init__()
        wiring = Wiring(graph)
        layers = find_layers(graph, wiring)
        for kind, given, known in (
            ("layer", parameters.layers, [layer.name for layer in layers]),
            ("tensor", parameters.tensors, wiring.names.values()),
        ):
            if unknown := sorted(given.keys() - known):
                raise InputError(f'the model has no {kind} called "{unknown[0]}"; are these its parameters?')
        self.choices = {layer: parameters.layers.get(layer.name, LayerParameters()) for layer in layers}
        self.layers: dict[Node, list[Layer]] = {}
        for layer in layers:
            self.layers.setdefault(layer.node, []).append(layer)
        self.tensors = {x: parameters.tensors[name] for x, name in wiring.names.items() if name in parameters.tensors}
        self.moves = Moves(wiring, layers) if parameters.placement == "sources" else None
        self.stored = self.stored_without(set())
        self.rounded: dict[Layer, RoundedWeights] = {}
        self.gains: dict[Value | None, ir.Array] = {}

    def stored_without(self, widened: Set[str]) -> set[Value]:
        """The tensors that all readers see rounded, if these layers are left in float."""
        static = {layer for layer, choice in self.choices.items() if choice.input == "static"}
        static = {layer for layer in static if layer.name not in widened}
        return stored_tensors(static) if self.moves is None else self.moves.stored(static, self.choices.keys() - static)

    def emit(self, node: Node, inputs: Sequence[Value | None]) -> Sequence[Value]:
        layers = self.layers.get(node, [])
        if layers and not isinstance(node.op, Recurrent):
            return [self.emit_layer(layers[0], self.choices[layers[0]], inputs)]
        pairs = zip(node.inputs, inputs, strict=True)
        seen = [self.read(old, new) if old is not None and new is not None else new for old, new in pairs]
        for layer in layers:
            seen[layer.position] = self.weights_of(layer, self.choices[layer])
        return super().emit(node, seen)

    def weights_of(self, layer: Layer, choice: LayerParameters) -> Value:
        """The weights of a recurrent layer, whose arithmetic stays in float."""
        return layer.weights if choice.weights == "float" else round_weights(layer, choice).dequantized()

    def read(self, old: Value, new: Value) -> Value:
        """What a node other than a layer sees of a tensor."""
        return round_tensor(new, self.tensors.get(old)) if old in self.stored else new

    def emit_layer(self, layer: Layer, choice: LayerParameters, inputs: Sequence[Value | None]) -> Value:
        x, weights, bias = (*inputs, None)[:3]
        assert x is not None and weights is not None
        if choice.weights != "float" and (shared := self._shared_table(layer, choice)) is not None:
            return _look_up_columns(shared, weights)
        if choice.weights != "float" and choice.evened:
            gains = self._row_gains(layer, choice)
            x = x * gains
            rounded: RoundedWeights | None = round_weights(*evened(layer, choice, gains))
        else:
            rounded = None if choice.weights == "float" else self._rounded(layer, choice)
        if layer.input is None:
            return super().emit(layer.node, inputs)[0] if rounded is None else _look_up(rounded, weights)
        if rounded is not None:
            weights = rounded.dequantized()
            if rounded.bias_shift is not None:
                bias = ir.constant(rounded.bias_shift) if bias is None else bias + rounded.bias_shift
        if choice.input == "dynamic":
            return self._dynamic(layer, x, rounded, bias)
        tensor = self.tensors.get(layer.input) if choice.input == "static" else None
        x = round_tensor(x, tensor)
        if layer.is_matrix:
            return x @ weights if bias is None else x @ weights + bias
        if tensor is not None and rounded is not None and bias is not None:
            bias = _integer_bias(bias, np.float32(tensor.scale) * rounded.scales)
        return super().emit(layer.node, [x, weights, bias])[0]

    def _rounded(self, layer: Layer, choice: LayerParameters) -> RoundedWeights:
        """A tied embedding and its product get the very same arrays, which a file then holds once."""
        if choice is not self.choices[layer]:
            return round_weights(layer, choice)
        if layer not in self.rounded:
            self.rounded[layer] = round_weights(layer, choice)
        return self.rounded[layer]

    def _row_gains(self, layer: Layer, choice: LayerParameters) -> ir.Array:
        """Matrices that share an input share their gains, so that it is multiplied and rounded once."""
        if not layer.is_matrix or choice.input != "float":
            raise InputError(f'"{layer.name}" cannot be evened: that needs a matrix product with a float input')
        if layer.input not in self.gains:
            siblings = [other for other in self.choices if other.is_matrix and other.input is layer.input]
            self.gains[layer.input] = row_gains(siblings)
        return self.gains[layer.input]

    def _shared_table(self, layer: Layer, choice: LayerParameters) -> RoundedWeights | None:
        """The rounded weights of the product that a look-up is tied to, if that has groups of integers."""
        if choice.tied_to is None:
            return None
        matrix = next((other for other in self.choices if other.name == choice.tied_to and other.is_matrix), None)
        if matrix is None or not is_tied(layer, matrix):
            raise InputError(f'"{layer.name}" is no look-up in the weights of a matrix product "{choice.tied_to}"')
        own = self.choices[matrix]
        return None if own.weights == "float" or own.evened or not own.group_size else self._rounded(matrix, own)

    def _dynamic(self, layer: Layer, x: Value, rounded: RoundedWeights | None, bias: Value | None) -> Value:
        op = layer.node.op.substitute(self.dims)
        if rounded is None or rounded.q.dtype != I8 or rounded.layout.block_size or not can_be_dynamic(layer):
            raise InputError("a dynamic input needs a matrix product or a convolution with i8 weights and no groups")
        q, scale, zero_point = DynamicQuantize().apply(x)
        product = IntegerConv(op.strides, op.dilations, op.pads, op.groups) if isinstance(op, Conv) else IntegerMatMul()
        sums, axis = product(q, rounded.q, zero_point), -1 if layer.is_matrix else 1
        y = sums.astype(F32) * (scale * spread(ir.constant(rounded.scales), sums, axis))
        return y if bias is None else y + spread(bias, y, axis)


def can_be_dynamic(layer: Layer) -> bool:
    return layer.is_matrix or isinstance(layer.node.op, Conv)


def round_tensor(x: Value, tensor: TensorParameters | None) -> Value:
    if tensor is None:
        return x
    dtype = BY_NAME[tensor.dtype]
    scale, zero_point = np.float32(tensor.scale), np.array(tensor.zero_point, dtype)
    return Dequantize()(Quantize(dtype)(x, scale, zero_point), scale, zero_point)


def _look_up(table: RoundedWeights, indices: Value) -> Value:
    """Rows are fetched first, so that no engine dequantises the whole table."""
    q = ir.take(convert(table.q, I8), indices)
    return q.astype(F32) * (ir.take(table.scales[:, None], indices) if table.scales.ndim else table.scales)


def _look_up_columns(matrix: RoundedWeights, indices: Value) -> Value:
    q, scales = ir.take(convert(matrix.q, I8), indices, 1), ir.take(matrix.scales, indices, 1)
    return (q.astype(F32) * spread(scales, q, 0, matrix.layout.block_size)).moveaxis(0, -1)


def _integer_bias(bias: Value, scales: ir.Array) -> Value:
    """The bias in the accumulator's units, as integer kernels add it, unless it does not fit."""
    if not bias.is_constant or (scales.ndim and scales.shape != bias.shape):
        return bias
    with np.errstate(all="ignore"):
        steps = np.rint(bias.constant().astype(np.float64) / scales)
    if not (np.abs(steps) < limits(I32)[1] / 2).all():
        return bias
    return Dequantize(0 if scales.ndim else None)(ir.constant(steps.astype(I32)), scales)
