"""Calibrates a model, builds its integer graph, and runs that beside the float model."""

from __future__ import annotations

import dataclasses
import itertools
import json
import math
import re
import warnings
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from netkiln import api, ir
from netkiln.errors import InputError, in_file
from netkiln.files import replacing
from netkiln.ir import Array, Graph, TensorType, Value
from netkiln.numpy_files import write_npz
from netkiln.quantize.bodies import Probe, with_probes
from netkiln.quantize.fixed_point.arithmetic import FixedPoint, Format, Widths
from netkiln.quantize.fixed_point.machine import Machine
from netkiln.quantize.fixed_point.steps import find_steps, in_simple_operators
from netkiln.quantize.fixed_point.stored import MANIFEST_NAME, Manifest
from netkiln.quantize.fixed_point.tensors import Tensor, list_tensors
from netkiln.quantize.fixed_point.tuned import Tuned, tuned
from netkiln.quantize.layers import Wiring
from netkiln.quantize.parameters import Parameters
from netkiln.quantize.samples import Data, Item, Sample, prepared_like, read_samples
from netkiln.quantize.statistics import Histogram, RangeMethod, check_range_method, observe, snr
from netkiln.rewrite import rewrite
from netkiln.rewrite.containers import lower_containers
from netkiln.rewrite.specialise import is_generic, specialise

MANIFEST_VERSION = 1
LIKE_THE_CPU = FixedPoint(accumulator_bits=48, table_bits=16)
"""For a quantised model, where 16 bits stand in for float: their sums must fit, and their tables be exact."""
_UNWANTED_RULES = ("multiply_in_hard_swish",)
"""These only suit a CPU, and would change the layers from those that stored test vectors have."""


@dataclass(frozen=True)
class SimulatedLayer:
    """A layer's output, or one of the model's inputs, on the test input."""

    operator: str
    inputs: list[str]
    bits: int
    scale: float
    radix: int
    integers: Array
    reference: Array
    """The float model's tensor."""
    constants: dict[str, Array]
    """The weights, multipliers, shifts and tables that the layer uses."""
    saturated: int = 0
    accumulator_overflows: int = 0

    @property
    def real(self) -> Array:
        return np.asarray(self.integers / math.ldexp(self.scale, self.radix))

    @property
    def snr(self) -> float:
        return snr([(self.reference, self.real)])


@dataclass(frozen=True)
class Simulation:
    graph: Graph
    """Has the float model's inputs and outputs, with only integers between them."""
    settings: FixedPoint
    layers: dict[str, SimulatedLayer]

    def manifest(self) -> dict[str, Any]:
        """The settings, and all about each layer but its arrays, as plain data."""
        entries = []
        for at, (name, layer) in enumerate(self.layers.items()):
            file = f"{at:04}_{re.sub(r'[^A-Za-z0-9]+', '_', name).strip('_')[:80]}.npz"
            facts = {key: value for key, value in vars(layer).items() if not isinstance(value, np.ndarray | dict)}
            decibels = round(measured, 2) if math.isfinite(measured := layer.snr) else None
            entries.append({"name": name, "file": file, "shape": layer.integers.shape, **facts, "snr": decibels})
        return {"version": MANIFEST_VERSION, "settings": dataclasses.asdict(self.settings), "layers": entries}

    def dump(self, folder: str | PathLike[str]) -> None:
        """Write a .npz file of test vectors for each layer, and then manifest.json."""
        manifest = self.manifest()
        with suppress(OSError):  # the write that follows reports it
            Path(folder).mkdir(parents=True, exist_ok=True)
        with replacing(Path(folder, MANIFEST_NAME)) as staged:
            staged.write_text(json.dumps(manifest, indent=1))
            for entry, layer in zip(manifest["layers"], self.layers.values(), strict=True):
                vectors = {"integers": layer.integers, "real": layer.real, "reference": layer.reference}
                write_npz(staged.with_name(entry["file"]), vectors | layer.constants)


def simulate(
    model: Graph | str | PathLike[str],
    data: Data,
    inputs: Item | None = None,
    *,
    settings: FixedPoint | None = None,
    ranges: RangeMethod = "minmax",
    percentile: float = 99.99,
    progress: bool = False,
    parameters: Parameters | str | PathLike[str] | None = None,
    formats: str | PathLike[str] | None = None,
) -> Simulation:
    """Choose number formats on `data`, then run in fixed point on `inputs`, or else on the first sample.

    With the `parameters` that `quantize` gave, the machine has its weights and its widths. With a folder of test
    vectors as `formats`, it has their number formats, and by default their settings.
    """
    check_range_method(ranges, percentile)
    stored = None if formats is None else Manifest.load(formats)
    usual = FixedPoint() if parameters is None else LIKE_THE_CPU
    settings = settings or (usual if stored is None else stored.settings)
    source = model if isinstance(model, Graph) else api.load(model)
    chosen = None
    if parameters is not None:
        with in_file(None if isinstance(parameters, Parameters) else parameters):
            chosen = tuned(source, parameters if isinstance(parameters, Parameters) else Parameters.load(parameters))
        source = chosen.graph
    samples = read_samples(data, source, progress)
    first = next(samples)
    test = first if inputs is None else next(read_samples(prepared_like(data, inputs), source))
    with in_file(None if isinstance(model, Graph) else model):
        graph = _at_fixed_shapes(source, test)
        wiring = Wiring(graph)
        steps = list(find_steps(graph, wiring))
    tensors = list_tensors(graph, steps)
    for x, tensor in tensors.items():
        if tensor.following is not None and tensor.origin is not None:  # a body's inputs have only numbers for names
            wiring.names[x] = f"{tensor.origin.name}/{wiring.names[x]}"
    widths = _widths(tensors, wiring, settings, chosen)
    if chosen is not None:  # so that the manifest tells each layer's widths
        settings = dataclasses.replace(settings, layers={wiring.names[x]: each for x, each in widths.items()})

    calibration = _shaped_like(test, itertools.chain([first], samples))
    following = [each.following for each in tensors.values() if each.following is not None]
    runs = _watch(graph, [*tensors, *following], itertools.chain([test], calibration))
    references = next(runs)
    histograms = _calibrate(tensors, runs, wiring)
    peaks = {x: _peak(histogram, ranges, percentile, widths[x].activations) for x, histogram in histograms.items()}
    for x, tensor in tensors.items():
        if tensor.following in peaks:  # with one format, a state is rounded only once in each iteration
            peaks[tensor.following] = max(peaks[tensor.following], peaks[x])
    own_formats = {x: settings.format_for(peak, widths[x].activations) for x, peak in peaks.items()}
    if stored is not None:
        with in_file(formats):
            own_formats |= _stored_formats(stored, {wiring.names[x]: x for x in tensors}, own_formats)

    machine = Machine(settings, widths, own_formats, is_watched=True)
    watched = machine.build(graph, steps)
    probes = [y for x in tensors for y in (machine.fixed(x).q, *(counter for _, counter in machine.counters(x)))]
    layers = _layers(tensors, wiring, machine, next(_watch(watched, probes, [test])), references)
    return Simulation(Machine(settings, widths, own_formats).build(graph, steps), settings, layers)


def _stored_formats(stored: Manifest, named: Mapping[str, Value], own: Mapping[Value, Format]) -> dict[Value, Format]:
    formats = {}
    for layer in stored.layers:
        if (x := named.get(layer.name)) is None:
            raise InputError(f'the model has no layer called "{layer.name}"; are these its test vectors?')
        if x in own:
            if layer.bits != own[x].bits:
                raise InputError(f'the layer "{layer.name}" has {layer.bits} bits there, and {own[x].bits} here')
            formats[x] = layer.format
    return formats


def _layers(
    tensors: Mapping[Value, Tensor],
    wiring: Wiring,
    machine: Machine,
    found: Mapping[Value, Array],
    references: Mapping[Value, Array],
) -> dict[str, SimulatedLayer]:
    """`found` is what the machine's values held on the test input, and `references` what the float model's did."""
    layers = {}
    for x, tensor in tensors.items():
        fixed, counts = machine.fixed(x), Counter[str]()
        if tensor.in_body and not found[fixed.q].size:  # the test input does not lead there
            continue
        for name, counter in machine.counters(x):
            counts[name] += int(found[counter].sum())
        layers[wiring.names[x]] = SimulatedLayer(
            tensor.operator,
            [wiring.names[y] for y in tensor.sources],
            fixed.format.bits,
            float(fixed.format.scale),
            int(fixed.format.radix),
            _in_shape(tensor, found[fixed.q]),
            _in_shape(tensor, references[x]),
            machine.constants(x),
            **counts,
        )
    return layers


def _at_fixed_shapes(source: Graph, test: Sample) -> Graph:
    """The model for inputs of the sample's shapes, in the operators that the machine has."""
    types = {name: TensorType(array.dtype, array.shape) for name, array in test.inputs.items()}
    defaults = {name: x for name, x in source.defaults.items() if name in source.inputs and name not in types}
    graph = ir.rebuild(source, types=types, values=defaults)
    if is_generic(graph):
        graph = specialise(graph, test.inputs)
    return in_simple_operators(lower_containers(rewrite(graph, disabled=_UNWANTED_RULES)))


def _watch(graph: Graph, values: Iterable[Value], samples: Iterable[Sample]) -> Iterator[dict[Value, Array]]:
    """What the values hold on each sample. One in a body holds, flat, the elements of every time that it ran."""
    distinct = dict.fromkeys(values)
    constants = {x: x.constant() for x in distinct if x.is_constant}
    probed, found = with_probes(graph, [Probe(x, None) for x in distinct if x not in constants])
    for _, arrays in observe(probed, probed.outputs.values(), samples):
        yield constants | {probe.value: arrays[seen.value] for probe, seen in found.items()}


def _calibrate(
    tensors: Mapping[Value, Tensor], runs: Iterable[Mapping[Value, Array]], wiring: Wiring
) -> dict[Value, Histogram]:
    histograms = {x: Histogram() for x, tensor in tensors.items() if tensor.has_own_format}
    unreached = [x for x in histograms if tensors[x].in_body]
    for arrays in runs:
        for x, histogram in histograms.items():
            histogram.add(arrays[x])
            if (following := tensors[x].following) is not None:
                histogram.add(arrays[following])
                for first in () if arrays[x].size else tensors[x].sources:  # a loop that never runs gives these
                    histogram.add(arrays[first])
        unreached = [x for x in unreached if not arrays[x].size]
    if unreached:
        more = f" and {len(unreached) - 1} more layers in branches or loops" * (len(unreached) > 1)
        warnings.warn(
            f'no sample reaches "{wiring.names[unreached[0]]}"{more}, so the peak there is taken to be 1', stacklevel=3
        )
    return histograms


def _in_shape(tensor: Tensor, array: Array) -> Array:
    """A tensor from a loop gets a first axis for its runs. It stays flat if its sizes depend on data."""
    if not tensor.in_body:
        return array
    sizes = [size for size in tensor.value.shape if isinstance(size, int)]
    if len(sizes) < tensor.value.rank or not array.size:
        return array.ravel()
    return array.reshape([-1, *sizes] if tensor.in_loop else sizes)


def _shaped_like(test: Sample, samples: Iterable[Sample]) -> Iterator[Sample]:
    wanted = {name: list(array.shape) for name, array in test.inputs.items()}
    for sample in samples:
        if (got := {name: list(array.shape) for name, array in sample.inputs.items()}) != wanted:
            raise InputError(
                f"a simulation has fixed shapes: {wanted} as in {test.label}, not {got}", file=sample.label
            )
        yield sample


def _widths(
    tensors: Mapping[Value, Tensor], wiring: Wiring, settings: FixedPoint, chosen: Tuned | None
) -> dict[Value, Widths]:
    names = {x: [wiring.names[x]] for x in tensors}
    for x, tensor in tensors.items():
        if tensor.origin is not None:
            names[x].append(tensor.origin.name)
    if unknown := sorted(set(settings.layers).difference(*names.values())):
        raise InputError(f'no layer is called "{unknown[0]}"; a run without widths for single layers lists them')
    widths = {}
    for x, own in names.items():
        usual = settings.widths if chosen is None else chosen.widths(own)
        widths[x] = next((settings.layers[name] for name in own if name in settings.layers), usual)
    return widths


def _peak(histogram: Histogram, ranges: RangeMethod, percentile: float, bits: int) -> float:
    least, most = histogram.range(ranges, percentile, 2 ** (bits if histogram.least and histogram.most else bits - 1))
    return max(-least, most)
