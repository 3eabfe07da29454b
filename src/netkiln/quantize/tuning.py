"""The static mode's default: balance the channels, choose ranges, and round the weights against the data."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import numpy as np

from netkiln import ir
from netkiln.ir import F32, Array, Graph, Value
from netkiln.ops.convolution import Conv, ConvTranspose
from netkiln.quantize.balancing import Balancing
from netkiln.quantize.bodies import Probe, with_probes
from netkiln.quantize.calibration import STEPS, Settings, Watcher, covering, make_room_for_bias, short, watch
from netkiln.quantize.gains import choose_balance
from netkiln.quantize.layers import Layer, Wiring, find_layers
from netkiln.quantize.moves import Moves
from netkiln.quantize.parameters import LayerParameters, Parameters, TensorParameters, pack_offsets
from netkiln.quantize.rounding import compensating_offsets, mean_error
from netkiln.quantize.samples import Sample
from netkiln.quantize.sketches import Channels, Patches
from netkiln.quantize.statistics import Histogram
from netkiln.quantize.weights import largest_code, round_weights
from netkiln.runtime.progress import counted

_FEW_CHANNELS = 4
_HEAVY_WEIGHTS = 8000
"""With so many, even a layer of few channels does enough arithmetic to gain by bytes."""


class Tuning:
    """Reads the data once, on the unbalanced model. Parameters then follow from its sketches alone."""

    def __init__(self, graph: Graph, samples: Iterable[Sample], settings: Settings) -> None:
        self.graph, self.settings, self.wiring = graph, settings, Wiring(graph)
        self.layers = find_layers(graph, self.wiring)
        self.moves = Moves(self.wiring, self.layers)
        self.channels, self.patches, self.work = _sketch(graph, self.wiring, self.moves, self.layers, samples)

    def parameters(self, is_bold: bool) -> Parameters:
        """A bold balance raises channels that other data may find louder: less rounding noise, but more clipping."""
        choices = _choices(self.layers, self.settings)
        parameters, families = Parameters(placement="sources"), []
        for family in self.moves.families(self.graph):
            static = (layer for layer, choice in choices.items() if choice.input == "static")
            if readers := {layer: choices[layer] for layer in static if layer.input in family}:
                families.append(family)
                balances = choose_balance(family, self.channels, readers, self.moves, self.wiring, is_bold)
                parameters.balance.update({self.wiring.names[x]: each for x, each in balances.items()})
        balancing = Balancing(self.graph, parameters.balance)
        balanced = ir.rebuild(self.graph, replay=balancing) if parameters.balance else self.graph
        tensors = dict[Value | None, TensorParameters]()
        for family in families:
            tensors.update(dict.fromkeys(family, self._range(family, balancing)))

        wiring = Wiring(balanced)
        layers = find_layers(balanced, wiring)
        moves, originals = Moves(wiring, layers), {layer.name: layer for layer in self.layers}
        for layer in counted(layers, "Rounding", self.settings.progress):
            original = originals[layer.name]
            choice = parameters.layers[layer.name] = choices[original]
            if layer.input is None:
                continue
            taken = balancing.taken_by(original)
            if original.input in balancing.balanced and not taken:
                choice.input = "float"
            choice.scales = short(round_weights(layer, choice).scales)
            if choice.input == "static":
                make_room_for_bias(layer, choice, tensors[original.input])
                for name in sorted(wiring.names[x] for x in moves.upstream([layer.input])):
                    parameters.tensors[name] = tensors[original.input].model_copy()
            if (seen := self.patches.get(original)) and seen.count:
                seen = seen.balanced(taken.gains, taken.shifts) if taken else seen
                _round(layer, choice, seen, self.settings.bias_correction)
        return parameters

    def _range(self, family: Sequence[Value], balancing: Balancing) -> TensorParameters:
        histogram = Histogram()
        for source in family:
            if source in self.channels:
                self.channels[source].count_into(histogram, *balancing.numbers.get(source, ()))
        return covering(*histogram.range(self.settings.ranges, self.settings.percentile, STEPS))


def _choices(layers: Sequence[Layer], settings: Settings) -> dict[Layer, LayerParameters]:
    products = [layer for layer in layers if layer.input is not None]
    static = [layer for layer in products if _is_faster_on_bytes(layer)] or products
    choices = {layer: LayerParameters(weights="i8", per_channel=settings.per_channel) for layer in layers}
    for layer in static:
        choices[layer].input = "static"
        if settings.weight_bits == 7 and not layer.is_depthwise:
            choices[layer].weights = "i7"
    return choices


def _is_faster_on_bytes(layer: Layer) -> bool:
    """Rounding its input gains nothing if a layer reads an image's few colours, or a single pixel as a gate does."""
    assert layer.input is not None
    if layer.is_matrix:
        return True
    channels, *sizes = layer.input.shape[1:]
    is_light = int(channels) <= _FEW_CHANNELS and int(layer.weights.size) < _HEAVY_WEIGHTS
    is_thin = is_light or all(size == 1 for size in sizes)
    return not is_thin and not isinstance(layer.node.op, ConvTranspose)


def _sketch(
    graph: Graph, wiring: Wiring, moves: Moves, layers: Sequence[Layer], samples: Iterable[Sample]
) -> tuple[dict[Value, Channels], dict[Layer, Patches], dict[str, float]]:
    sources = {x: Probe(x, axis) for x, axis in moves.axes.items() if x not in moves.parts}
    inputs = {layer: Probe(layer.input, layer.input_axis) for layer in layers if layer.input is not None}
    probed, found = with_probes(graph, dict.fromkeys([*sources.values(), *inputs.values()]))

    def axis_of(probe: Probe) -> int:
        return found[probe].axis or 0

    channels = {x: Channels(int(x.shape[moves.axes[x]]), axis_of(probe)) for x, probe in sources.items()}
    # A probe from inside a body has lost its spatial axes, so a convolution there has no windows to look at.
    outermost = set(graph.nodes)
    patches = {
        layer: Patches(layer, axis_of(probe))
        for layer, probe in inputs.items()
        if layer.is_matrix or (isinstance(layer.node.op, Conv) and layer.node in outermost)
    }
    sizes = {layer: _MeanSize() for layer in inputs}
    watchers: list[tuple[Probe, Watcher]] = [
        *((sources[x], each) for x, each in channels.items()),
        *((inputs[layer], each) for layer, each in patches.items()),
        *((inputs[layer], each) for layer, each in sizes.items()),
    ]
    watch(probed, found, watchers, samples, wiring)
    return channels, patches, {layer.name: layer.work(size.total / size.count) for layer, size in sizes.items()}


class _MeanSize:
    total = count = 0

    def add(self, array: Array) -> None:
        self.total, self.count = self.total + array.size, self.count + 1


def _round(layer: Layer, choice: LayerParameters, patches: Patches, corrects: bool) -> None:
    """Note in the choice how each weight is rounded, and the bias that makes up for the mean error."""
    weights = layer.weights.constant()
    shape = [-1 if axis == layer.channel_axis else 1 for axis in range(weights.ndim)]
    scales = np.array(choice.scales, F32).reshape(shape)
    choice.offsets = pack_offsets(
        compensating_offsets(layer, weights / scales, largest_code(choice), patches, corrects)
    )
    if corrects:
        choice.bias_shifts = short(mean_error(layer, weights - round_weights(layer, choice).q * scales, patches))
