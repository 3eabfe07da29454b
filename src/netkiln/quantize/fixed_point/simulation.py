"""Calibrates a model, builds its integer graph, and runs that beside the float model."""

from __future__ import annotations

import dataclasses
import itertools
import json
import math
import re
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
from netkiln.ir import F64, Array, Graph, TensorType, Value
from netkiln.numpy_files import write_npz
from netkiln.quantize.fixed_point.arithmetic import FixedPoint, Widths
from netkiln.quantize.fixed_point.lowering import Fixed, LayerBuilder, enter
from netkiln.quantize.fixed_point.steps import Kind, Step, find_steps, in_simple_operators, is_float
from netkiln.quantize.layers import Wiring
from netkiln.quantize.samples import Data, Item, Sample, prepared_like, read_samples
from netkiln.quantize.statistics import Histogram, RangeMethod, check_range_method, observe, snr
from netkiln.rewrite import rewrite

MANIFEST_VERSION = 1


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
        with replacing(Path(folder, "manifest.json")) as staged:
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
) -> Simulation:
    """Choose number formats on `data`, then run in fixed point on `inputs`, or else on the first sample."""
    check_range_method(ranges, percentile)
    settings = settings or FixedPoint()
    source = model if isinstance(model, Graph) else api.load(model)
    samples = read_samples(data, source, progress)
    first = next(samples)
    test = first if inputs is None else next(read_samples(prepared_like(data, inputs), source))
    with in_file(None if isinstance(model, Graph) else model):
        types = {name: TensorType(array.dtype, array.shape) for name, array in test.inputs.items()}
        defaults = {name: x for name, x in source.defaults.items() if name in source.inputs and name not in types}
        graph = in_simple_operators(rewrite(ir.rebuild(source, types=types, values=defaults)))
        wiring = Wiring(graph)
        steps = list(find_steps(graph, wiring))
    makers: dict[Value, Step | None] = dict.fromkeys(graph.inputs.values()) | {step.result: step for step in steps}
    makers = {x: step for x, step in makers.items() if is_float(x)}
    widths = _widths(makers, wiring, settings)

    histograms = {x: Histogram() for x, step in makers.items() if step is None or step.kind is not Kind.MOVE}
    calibration = _shaped_like(test, itertools.chain([first], samples))
    runs = observe(graph, makers, itertools.chain([test], calibration))
    _, references = next(runs)
    for _, arrays in runs:
        for x, histogram in histograms.items():
            histogram.add(arrays[x])
    peaks = {x: _peak(histogram, ranges, percentile, widths[x].activations) for x, histogram in histograms.items()}

    integer_graph, probed, tensors = _lower(graph, steps, settings, widths, peaks)
    _, found = next(observe(probed, probed.outputs.values(), [test]))
    layers = {}
    for x, step in makers.items():
        tensor, format = tensors[x], tensors[x].format
        layers[wiring.names[x]] = SimulatedLayer(
            "input" if step is None else step.node.op.name,
            [] if step is None else [wiring.names[y] for y in step.node.operands if not y.is_constant],
            format.bits,
            float(format.scale),
            int(format.radix),
            found[tensor.q],
            references[x],
            tensor.constants,
            **{name: int(found[counter]) for name, counter in tensor.counters.items()},
        )
    return Simulation(integer_graph, settings, layers)


def _shaped_like(test: Sample, samples: Iterable[Sample]) -> Iterator[Sample]:
    wanted = {name: list(array.shape) for name, array in test.inputs.items()}
    for sample in samples:
        if (got := {name: list(array.shape) for name, array in sample.inputs.items()}) != wanted:
            raise InputError(
                f"a simulation has fixed shapes: {wanted} as in {test.label}, not {got}", file=sample.label
            )
        yield sample


def _widths(makers: Mapping[Value, Step | None], wiring: Wiring, settings: FixedPoint) -> dict[Value, Widths]:
    names = {x: [wiring.names[x]] for x in makers}
    for x, step in makers.items():
        if step is not None and step.node.origin is not None:
            names[x].append(step.node.origin.name)
    if unknown := sorted(set(settings.layers).difference(*names.values())):
        raise InputError(f'no layer is called "{unknown[0]}"; a run without widths for single layers lists them')
    chosen = settings.layers
    return {x: next((chosen[name] for name in own if name in chosen), settings.widths) for x, own in names.items()}


def _peak(histogram: Histogram, ranges: RangeMethod, percentile: float, bits: int) -> float:
    least, most = histogram.range(ranges, percentile, 2 ** (bits if histogram.least and histogram.most else bits - 1))
    return max(-least, most)


def _lower(
    graph: Graph, steps: list[Step], settings: FixedPoint, widths: Mapping[Value, Widths], peaks: Mapping[Value, float]
) -> tuple[Graph, Graph, dict[Value, Fixed]]:
    """The integer graph, the same with every layer and counter as an output, and each float tensor's fixed form."""
    known: dict[Value, Fixed | Value] = {}

    def leave(x: Value) -> Value:
        found = known.get(x, x)
        return found if isinstance(found, Value) else (found.q.astype(F64) / found.format.factor).astype(x.dtype)

    with ir.Builder() as builder:
        for name, x in graph.inputs.items():
            given = builder.input(name, x.type)
            known[x] = enter(given, settings.format_for(peaks[x], widths[x].activations)) if is_float(x) else given
        for step in steps:
            with builder.at(step.node.origin):
                own = widths.get(step.result, settings.widths)
                known[step.result] = LayerBuilder(step, known, settings, own, peaks.get(step.result, 0)).build()
        tensors = {x: found for x, found in known.items() if isinstance(found, Fixed)}
        probes = [y for tensor in tensors.values() for y in (tensor.q, *tensor.counters.values())]
        outputs = {name: leave(y) for name, y in graph.outputs.items()}
        probed = builder.finish({str(at): y for at, y in enumerate(probes)})
        return builder.finish(outputs, name=graph.name, metadata=graph.metadata), probed, tensors
