"""Finds few layers whose widening lifts a quantised model to a wanted SNR."""

from __future__ import annotations

import bisect
from collections.abc import Callable, Sequence, Set

import numpy as np

from netkiln import api, ir
from netkiln.errors import InputError
from netkiln.ir import BOOL, FLOATS, Array, Graph, TensorType, Value
from netkiln.quantize.apply import Quantizing
from netkiln.quantize.layers import Layer, stored_tensors
from netkiln.quantize.parameters import LayerParameters, Parameters
from netkiln.quantize.samples import Sample
from netkiln.quantize.statistics import snr
from netkiln.runtime.conventions import as_tensor

_SWITCHES = "netkiln.quantize.switches"


class Judge:
    """Measures a model against the float one: the SNR of its worst float output, over all the samples."""

    def __init__(self, graph: Graph, samples: Sequence[Sample]) -> None:
        model = api.compile(graph)
        self.samples, self.truths = samples, [_tensors(model.run(sample.inputs)) for sample in samples]
        self.names = [name for name, y in self.truths[0].items() if isinstance(y, np.ndarray) and y.dtype in FLOATS]

    def __call__(self, run: Callable[[dict[str, Array]], dict[str, Array]]) -> float | None:
        pairs = list(zip(self.truths, [_tensors(run(sample.inputs)) for sample in self.samples], strict=True))
        return min((snr((true[name], got[name]) for true, got in pairs) for name in self.names), default=None)


def _tensors(outputs: dict[str, Array]) -> dict[str, Array]:
    return {name: as_tensor(y) for name, y in outputs.items()}


class _Switching(Quantizing):
    """Holds every layer both narrow and wide, chosen by an input, so that one compile serves the whole search."""

    def __init__(self, graph: Graph, narrow: Parameters, wide: dict[str, LayerParameters]) -> None:
        super().__init__(graph, narrow)
        self.wide = wide
        self.places = {
            item: at for at, item in enumerate([*self.choices, *(x for x in self.tensors if x in self.stored)])
        }

    def inline(self, graph: Graph, arguments: Sequence[Value]) -> list[Value]:
        builder = ir.current_builder()
        if builder.parent is None and _SWITCHES not in builder.inputs:
            self.switches = builder.input(_SWITCHES, TensorType(BOOL, (len(self.places),)))
        return super().inline(graph, arguments)

    def read(self, old: Value, new: Value) -> Value:
        return ir.where(self.switches[self.places[old]], super().read(old, new), new) if old in self.places else new

    def emit_layer(self, layer: Layer, choice: LayerParameters, inputs: Sequence[Value | None]) -> Value:
        narrow = super().emit_layer(layer, choice, inputs)
        if layer.name not in self.wide:
            return narrow
        wide = super().emit_layer(layer, self.wide[layer.name], inputs)
        return ir.where(self.switches[self.places[layer]], narrow, wide)

    def setting(self, widened: Set[str]) -> Array:
        narrow = [layer for layer in self.choices if layer.name not in widened]
        on = {*narrow, *stored_tensors(layer for layer in narrow if self.choices[layer].input == "static")}
        return np.array([item in on for item in self.places])


def widen(graph: Graph, parameters: Parameters, judge: Judge, target: float) -> tuple[Parameters, list[str]]:
    """Parameters that reach the target, and the layers changed. 4 bits widen to 8 if that is enough, else to float."""
    if not judge.names:
        raise InputError("the model has no float output, so it has no SNR to aim for")

    def reached(wide: dict[str, LayerParameters]) -> Parameters | None:
        trial = parameters.model_copy(update={"layers": parameters.layers | wide})
        measured = judge(api.compile(ir.rebuild(graph, replay=Quantizing(graph, trial))).run)
        return trial if measured is not None and measured >= target else None

    if reached({}):
        return parameters, []
    wide = {
        name: layer.model_copy(update={"weights": "i8", "scales": None})
        for name, layer in parameters.layers.items()
        if layer.weights == "i4"
    }
    if not wide or not reached(wide):
        wide = {name: LayerParameters() for name, layer in parameters.layers.items() if layer != LayerParameters()}
    switching = _Switching(graph, parameters, wide)
    model = api.compile(ir.rebuild(graph, replay=switching))

    def measure(widened: Set[str]) -> float:
        switches = {_SWITCHES: switching.setting(widened)}
        return judge(lambda inputs: model.run(inputs | switches)) or 0.0

    chosen, spare = _fewest(list(wide), measure, target)
    # The switched graph is fused differently, so it may round a tie the other way: the real one has the last word.
    while not (result := reached({name: wide[name] for name in chosen})):
        if not spare:
            raise InputError(f"an SNR of {target} dB is out of reach, even with every layer widened")
        chosen.append(spare.pop(0))
    return result, chosen


def _fewest(names: list[str], measure: Callable[[Set[str]], float], target: float) -> tuple[list[str], list[str]]:
    """The layers to widen and the others, each list with the noisiest first."""
    ranked = sorted(names, key=lambda name: measure(set(names) - {name}))
    count = bisect.bisect_left(range(len(ranked)), True, key=lambda count: measure(set(ranked[:count])) >= target)
    chosen = ranked[:count]
    for name in reversed(ranked[:count]):
        if measure(set(chosen) - {name}) >= target:
            chosen.remove(name)
    return chosen, [name for name in ranked if name not in chosen]
