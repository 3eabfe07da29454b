"""Plain calibration: ranges for activations, and the nearest integers for weights. `tuning.py` builds on its parts."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, Protocol, TypeAlias

import numpy as np

from netkiln.errors import InputError
from netkiln.ir import Array, Graph, Value
from netkiln.quantize.apply import can_be_dynamic
from netkiln.quantize.bodies import Probe, with_probes
from netkiln.quantize.layers import Layer, Wiring, find_layers, range_source
from netkiln.quantize.parameters import LEAST_SCALE, LayerParameters, Parameters, TensorParameters
from netkiln.quantize.samples import Sample
from netkiln.quantize.statistics import Histogram, Moments, RangeMethod, observe
from netkiln.quantize.weights import round_weights

Mode: TypeAlias = Literal["static", "dynamic", "weights"]

STEPS = 255
_BIAS_STEPS = 2**29


@dataclass(frozen=True)
class Settings:
    """The options of `quantize` that bear on calibration."""

    mode: Mode
    ranges: RangeMethod
    percentile: float
    per_channel: bool
    bias_correction: bool
    weight_bits: int
    group_size: int
    progress: bool


class Watcher(Protocol):
    def add(self, array: Array) -> None: ...


def plain_parameters(graph: Graph, samples: Iterable[Sample] | None, settings: Settings) -> Parameters:
    wiring = Wiring(graph)
    choices = {layer: _choice(layer, settings) for layer in find_layers(graph, wiring)}
    parameters = Parameters(layers={layer.name: choice for layer, choice in choices.items()})
    if samples is not None:
        histograms = _calibrate(graph, wiring, choices, samples, settings.bias_correction)
        tensors = {
            x: covering(*each.range(settings.ranges, settings.percentile, STEPS)) for x, each in histograms.items()
        }
        parameters.tensors = {wiring.names[x]: tensor for x, tensor in tensors.items()}
        for layer, choice in choices.items():
            if choice.input == "static" and layer.input is not None:
                make_room_for_bias(layer, choice, tensors[layer.input])
    return parameters


def _choice(layer: Layer, settings: Settings) -> LayerParameters:
    mode, choice = settings.mode, LayerParameters(weights="i8", per_channel=settings.per_channel)
    if mode == "weights" and layer.is_matrix:
        choice.weights, choice.group_size = "i4" if settings.weight_bits == 4 else "i8", settings.group_size
    elif layer.input is not None:  # a table has a scale for each of its many rows, which would swamp the file
        if mode == "static" or (mode == "dynamic" and can_be_dynamic(layer)):
            choice.input = mode
            choice.weights = "i7" if settings.weight_bits == 7 and not layer.is_depthwise else "i8"
        choice.scales = short(round_weights(layer, choice).scales)
    return choice


def watch(
    probed: Graph,
    found: Mapping[Probe, Probe],
    watchers: Sequence[tuple[Probe, Watcher]],
    samples: Iterable[Sample],
    wiring: Wiring,
) -> None:
    """Run what `with_probes` gave on each sample, and show each watcher its tensor."""
    for sample, arrays in observe(probed, probed.outputs.values(), samples):
        for probe in found:
            if not np.isfinite(arrays[found[probe].value]).all():
                name = wiring.names[probe.value]
                raise InputError(f'it makes the tensor "{name}" infinite or NaN', file=sample.label)
        for probe, watcher in watchers:
            watcher.add(arrays[found[probe].value])


def _calibrate(
    graph: Graph, wiring: Wiring, choices: dict[Layer, LayerParameters], samples: Iterable[Sample], corrects: bool
) -> dict[Value, Histogram]:
    """Note the moments of its input in each layer's choice, and return a histogram for each static activation."""
    static = [layer for layer, choice in choices.items() if choice.input == "static"]
    tensors = [x for layer in static for x in (layer.input, layer.result) if x is not None]
    quantised = set(tensors)
    sources = {x: range_source(x, quantised) for x in tensors}
    histograms = {source: Histogram() for source in sources.values()}
    inputs = dict.fromkeys(Probe(layer.input, layer.input_axis) for layer in choices if layer.input is not None)
    probed, found = with_probes(graph, [*inputs, *(Probe(x, None) for x in histograms)])
    moments = {probe: Moments(found[probe].axis) for probe in inputs}
    watchers: list[tuple[Probe, Watcher]] = [(Probe(x, None), each) for x, each in histograms.items()]
    watchers += moments.items()
    watch(probed, found, watchers, samples, wiring)
    for layer, choice in choices.items():
        if layer.input is not None:
            means, squares = moments[Probe(layer.input, layer.input_axis)].means()
            choice.input_means = short(means) if corrects else None
            choice.input_squares = short(squares) if choice.weights == "i4" else None
    return {x: histograms[source] for x, source in sources.items()}


def make_room_for_bias(layer: Layer, choice: LayerParameters, tensor: TensorParameters) -> None:
    """A channel whose weights are nearly 0 would have a scale too fine for its bias to fit the accumulator."""
    for bias in layer.node.operands[2:]:
        if bias.is_constant and choice.scales is not None:
            least = np.abs(np.nan_to_num(bias.constant())).max() / (tensor.scale * _BIAS_STEPS)
            choice.scales = short(np.maximum(choice.scales, least))


def covering(least: float, most: float) -> TensorParameters:
    scale = (most - least) / STEPS
    if scale <= LEAST_SCALE:
        return TensorParameters(scale=1)
    return TensorParameters(scale=short(np.array(scale))[0], zero_point=round(-least / scale))


def short(array: Array) -> list[float]:
    """The numbers with only the digits that float32 needs."""
    return [float(str(x)) for x in array.astype(np.float32).flat]
