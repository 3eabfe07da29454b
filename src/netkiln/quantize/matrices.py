"""What the mode "weights" does for matrices with no data: even rows, short scales, and one copy of a tied embedding."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from netkiln import ir
from netkiln.ir import Array, Graph, Value
from netkiln.quantize.layers import Layer, Wiring, find_layers
from netkiln.quantize.parameters import LayerParameters, Parameters

_WIDEST_GAIN = 16


def tune_matrices(graph: Graph, parameters: Parameters) -> None:
    """Changes the choices of the matrices that have groups, and of the tables that are tied to those."""
    layers = find_layers(graph, Wiring(graph))
    matrices = [layer for layer in layers if layer.is_matrix and parameters.layers[layer.name].group_size]
    inner = _feeding_layers(graph, layers)
    for matrix in matrices:
        choice = parameters.layers[matrix.name]
        choice.short_scales = True
        # An output head's large rows meet large inputs, so evening them would multiply its errors.
        choice.evened = matrix.node.output in inner
    for table, matrix in itertools.product(layers, matrices):
        if is_tied(table, matrix):
            # Its errors reach the logits undamped: at 4 bits it does half as much harm as all other layers together.
            parameters.layers[matrix.name].weights, parameters.layers[matrix.name].evened = "i8", False
            parameters.layers[table.name].tied_to = matrix.name


def is_tied(table: Layer, matrix: Layer) -> bool:
    """Exporters often store the transpose as a tensor of its own, so the numbers are compared."""
    if not isinstance(table.node.op, ir.Gather) or matrix.weights.shape != table.weights.shape[::-1]:
        return False
    return np.array_equal(matrix.weights.constant().T, table.weights.constant())


def _feeding_layers(graph: Graph, layers: Sequence[Layer]) -> set[Value]:
    """The values from which some layer's input is computed, in the same body."""
    found = {layer.input for layer in layers if layer.input is not None}
    for node in reversed(list(graph.walk())):
        if not found.isdisjoint(node.outputs):
            found.update(node.operands)
    return found


def row_gains(siblings: Sequence[Layer]) -> Array:
    """The typical size of each row in matrices that share their input, relative to the others of its column.

    A group's scale must cover its largest row, so the others lose steps. Dividing by these gives all rows one size, and
    the input is multiplied by them instead. Large rows mostly meet small inputs, so that evens the input out too.
    """
    shares = []
    for layer in siblings:
        squares = np.square(np.nan_to_num(layer.weights.constant(), posinf=0, neginf=0), dtype=np.float64)
        columns = squares.mean(0)
        shares.append((squares / np.where(columns > 0, columns, 1)).sum(1))
    gains = np.sqrt(sum(shares) / sum(int(layer.weights.shape[1]) for layer in siblings))
    # With few digits they come out the same whatever the order of the sums.
    return np.asarray(np.clip(gains, 1 / _WIDEST_GAIN, _WIDEST_GAIN).astype(np.float16), np.float32)


def evened(layer: Layer, choice: LayerParameters, gains: Array) -> tuple[Layer, LayerParameters]:
    """The layer, and what is known of its input, once that input is multiplied by the gains."""
    update = {}
    for field, factors in (("input_means", gains), ("input_squares", gains * gains)):
        if (moments := getattr(choice, field)) is not None and len(moments) == len(gains):
            update[field] = (moments * factors).tolist()
    weights = ir.constant(layer.weights.constant() / gains[:, None])
    return replace(layer, weights=weights), choice.model_copy(update=update)
