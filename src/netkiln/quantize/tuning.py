"""The static mode's default: balance the channels, choose ranges, and round the weights against the data."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence

import numpy as np

from netkiln import ir
from netkiln.ir import Array, Graph, Value
from netkiln.ops.convolution import Conv, ConvTranspose
from netkiln.quantize.balancing import Balancing
from netkiln.quantize.bodies import Probe, with_probes
from netkiln.quantize.calibration import STEPS, Settings, covering, make_room_for_bias, short, watch
from netkiln.quantize.gains import choose_gains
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


def tuned_parameters(
    graph: Graph, samples: Iterable[Sample], settings: Settings
) -> tuple[Parameters, dict[str, float]]:
    """The parameters, and each layer's work on a mean sample. The data is read once, on the unbalanced model."""
    wiring = Wiring(graph)
    layers = find_layers(graph, wiring)
    moves = Moves(wiring, layers)
    choices = _choices(layers, settings)
    channels, patches, work = _sketch(graph, wiring, moves, layers, samples)

    families, gains = [], dict[Value, Array]()
    in_order = [
        *(x for each in _graphs(graph) for x in each.inputs.values()),
        *(y for n in graph.walk() for y in n.outputs),
    ]
    for family in moves.families(in_order):
        readers = {
            layer: choice for layer, choice in choices.items() if choice.input == "static" and layer.input in family
        }
        if readers:
            families.append(family)
            gains |= choose_gains(family, channels, readers, moves, wiring)
    parameters = Parameters(placement="sources", gains={wiring.names[x]: short(each) for x, each in gains.items()})

    balancing = Balancing(graph, parameters.gains)
    balanced = ir.rebuild(graph, replay=balancing) if gains else graph
    for family in families:
        histogram = Histogram()
        for x in family:
            if x in channels:
                channels[x].count_into(histogram, gains.get(x, 1.0))
        tensor = covering(*histogram.range(settings.ranges, settings.percentile, STEPS))
        for x in family:
            name = balancing.balanced[x].value.name if x in balancing.balanced else wiring.names[x]
            parameters.tensors[str(name)] = tensor.model_copy()

    new_wiring = Wiring(balanced)
    originals = {layer.name: layer for layer in layers}
    for layer in counted(find_layers(balanced, new_wiring), "Rounding", settings.progress):
        original = originals[layer.name]
        choice = parameters.layers[layer.name] = choices[original]
        if layer.input is not None and original.input is not None:
            found = balancing.balanced.get(original.input) if moves.axes[original.input] == layer.input_axis else None
            rounded = parameters.tensors.get(new_wiring.names[layer.input]) if choice.input == "static" else None
            _round(layer, choice, rounded, patches.get(original), found.gains if found else None, settings)
    return parameters, work


def _graphs(graph: Graph) -> list[Graph]:
    return [graph, *(body for node in graph.walk() for body in node.op.bodies())]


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
    is_thin = int(channels) <= _FEW_CHANNELS or all(size == 1 for size in sizes)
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
    watchers = [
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


def _round(
    layer: Layer,
    choice: LayerParameters,
    tensor: TensorParameters | None,
    patches: Patches | None,
    input_gains: Array | None,
    settings: Settings,
) -> None:
    """Note in the choice the scales, how each weight is rounded, and the bias that makes up for the mean error."""
    choice.scales = short(round_weights(layer, choice).scales)
    if tensor is not None:
        make_room_for_bias(layer, choice, tensor)
    if patches is None or not patches.count:
        return
    taps = math.prod(map(int, layer.weights.shape[2:]))
    gains = np.ones(patches.sums.shape) if input_gains is None else input_gains.repeat(taps).reshape(patches.sums.shape)
    weights = layer.weights.constant()
    scales = np.float32(choice.scales).reshape([-1 if at == layer.channel_axis else 1 for at in range(weights.ndim)])
    offsets = compensating_offsets(
        layer, weights / scales, largest_code(choice), patches, gains, settings.bias_correction
    )
    choice.offsets = pack_offsets(offsets)
    if settings.bias_correction:
        lost = weights - round_weights(layer, choice).q * scales
        choice.bias_shifts = short(mean_error(layer, lost, patches, gains))
