"""Measures each layer's error, and splits it by running the layer again on the expected side's tensors."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from netkiln import ir
from netkiln.analysis.compare.alignment import align
from netkiln.analysis.compare.layouts import with_channels_as_in
from netkiln.analysis.compare.probing import label, probed, pruned, segment, unused_names
from netkiln.analysis.compare.settling import settle
from netkiln.analysis.compare.sides import Side
from netkiln.analysis.compare.wiring import Wiring
from netkiln.analysis.distance import distance
from netkiln.analysis.names import shortened
from netkiln.errors import InputError
from netkiln.ir import Array, Graph, Value

_LONGEST_TITLE = 48
_ITERATIONS = (3, 32)
"""How many of a loop's are looked into: at first, and if the first difference then lies in the rest of a loop."""

LAYER_HEADINGS = ("layer", "operator", ">SNR dB", ">cosine", ">worst", ">error", ">made", ">inherited")


def decibels(error: float) -> float:
    """The signal-to-noise ratio that a relative distance amounts to."""
    return -20 * math.log10(error) if error else math.inf


@dataclass(frozen=True)
class Layer:
    """The nodes that lead to a tensor which both sides have. Errors are relative L2 distances."""

    name: str
    operator: str
    shape: tuple[int, ...]
    error: float
    made: float | None
    """The error when the layer is given the expected inputs; None if it cannot be."""
    inherited: float | None
    """How far the errors in its inputs move its result."""
    snr: float
    cosine: float
    worst: float
    """The greatest difference in one element."""
    iteration: tuple[int, ...] = ()
    """That of each loop round the layer, the outermost first."""
    twin: str = ""
    """The expected side's name for the layer."""

    @property
    def title(self) -> str:
        return f'"{shortened(self.name, _LONGEST_TITLE)}" ({self.operator}){self._when}'

    @property
    def _when(self) -> str:
        return f" in iteration {', '.join(map(str, self.iteration))}" if self.iteration else ""

    def cells(self) -> list[str]:
        errors = ("-" if x is None else f"{x:.1e}" for x in (self.worst, self.error, self.made, self.inherited))
        return [self.name, self.operator + self._when, f"{self.snr:.1f}", f"{self.cosine:.6f}", *errors]


@dataclass
class Comparison:
    expected: Side
    actual: Side
    tolerance: float
    outputs: dict[str, float]
    """Each output's error, from runs in which nothing is watched."""
    layers: dict[Value, Layer]
    """In order, by the actual side's values."""
    pairs: dict[Value, Value]
    wanted: dict[Value, Array]
    """In the actual side's layout."""
    got: dict[Value, Array]
    twins: dict[Value, Array]
    """The same as `wanted`, by the expected side's values and in its layout."""
    moved: list[str]
    """The outputs whose channels the two sides have in different places."""

    @property
    def first(self) -> Layer | None:
        """The first layer that differs by more than the tolerance."""
        return next((x for x in self.layers.values() if max(x.error, x.made or 0) > self.tolerance), None)

    @property
    def culprit(self) -> Layer | None:
        """The layer that makes the greatest error."""
        return max((x for x in self.layers.values() if x.made), key=lambda x: x.made or 0, default=None)

    @property
    def agrees(self) -> bool:
        return self.first is None and all(error <= self.tolerance for error in self.outputs.values())

    def verdict(self) -> str:
        worst, culprit = max(self.outputs.values(), default=0), self.culprit
        lines = [f"the outputs differ by {worst:.1e}; the tolerance is {self.tolerance:g}"]
        lines += [f'the output "{name}" is compared with its channels moved' for name in self.moved]
        if first := self.first:
            made = "" if first.made is None else f", of which it makes {first.made:.1e}"
            lines.append(f"the first layer that differs is {first.title}, by {first.error:.1e}{made}")
            if first.twin != first.name:
                lines.append(f'the trusted model calls it "{first.twin}"')
        elif self.agrees:
            lines.append(f"all {len(self.layers)} layers that the two share agree")
        else:
            lines.append("no shared layer differs: the cause is an unshared one, or a fusion that watching prevents")
        if culprit and culprit is not first:
            lines.append(f"{culprit.title} makes the most error: {culprit.made:.1e}")
        return "\n".join(lines)

    def named(self, name: str) -> Layer:
        found = [layer for layer in self.layers.values() if layer.name == name]
        if found:  # a node's result is the last that is made for it, and of a loop's iterations the first serves
            return [layer for layer in found if layer.iteration == found[0].iteration][-1]
        raise InputError(f'the two sides share no layer called "{name}"')

    def cut(self, layer: Layer) -> tuple[Graph, dict[str, Any], dict[str, Array]]:
        """One layer as a model of its own, with the inputs and the outputs that the expected side had there."""
        value = next(y for y, each in self.layers.items() if each is layer)
        # A model that is compared with itself is cut from the expected side, which may not have been rewritten.
        itself = self.expected.source is self.actual.source
        side, own = (self.expected, self.pairs) if itself else (self.actual, {y: y for y in self.pairs})
        contents = self.twins if itself else self.wanted
        fitting = [own[y] for y, array in self.wanted.items() if array.shape == self.got[y].shape]
        arrays = {x: _typed(contents[x], x) for x in fitting}
        feeds = unused_names("input", segment(own[value], arrays)[1], side.graph.inputs)
        inputs = side.inputs | {feed: arrays[x] for x, feed in feeds.items()}
        graph = pruned(probed(side.graph, {"output": own[value]}, feeds), inputs)
        return graph, {key: inputs[key] for key in graph.inputs if key in inputs}, {"output": contents[own[value]]}


def compare(expected: Side, actual: Side, tolerance: float) -> Comparison:
    theirs, ours = expected.outputs(), actual.outputs()
    names = _output_twins(ours, theirs)
    outputs = {name: distance(ours[name], _laid_out(ours[name], theirs[twin])) for name, twin in names.items()}
    moved = [name for name, twin in names.items() if _laid_out(ours[name], theirs[twin]) is not theirs[twin]]
    outputs |= dict.fromkeys(theirs.keys() - ours.keys() if len(ours) < len(theirs) else (), math.inf)
    if "onnxruntime" in (expected.way, actual.way):  # it cannot show a tensor from inside a body
        return _compare_layers(expected, actual, tolerance, names, outputs, moved)
    for count in _ITERATIONS:
        result = _compare_layers(expected.opened(count), actual.opened(count), tolerance, names, outputs, moved)
        first = next((y for y, layer in result.layers.items() if layer is result.first), None)
        if first is None or not any(isinstance(node.op, ir.Loop) for node in segment(first, result.pairs)[0]):
            break
    return result


def _compare_layers(
    expected: Side, actual: Side, tolerance: float, names: dict[str, str], outputs: dict[str, float], moved: list[str]
) -> Comparison:
    inputs = _twins(actual.graph.inputs, expected.graph.inputs)
    ends = {actual.graph.inputs[name]: expected.graph.inputs[twin] for name, twin in inputs.items()}
    for name, twin in names.items():
        if name in actual.graph.outputs and twin in expected.graph.outputs:  # a run may gather several into a dict
            ends[actual.graph.outputs[name]] = expected.graph.outputs[twin]
    ours, theirs = (Wiring(side.watchable(), side.iterations) for side in (actual, expected))
    matches = align(ours, theirs, ends)
    contents = expected.watch(dict.fromkeys(y for match in matches for y in match.theirs), {})
    got = actual.watch(dict.fromkeys(x for match in matches for x in match.ours), {})
    twins = settle(matches, ours, got, contents, tolerance)
    pairs, wanted = {y: twin.value for y, twin in twins.items()}, {y: twin.content for y, twin in twins.items()}
    alone: dict[Value, Array] = {}
    with suppress(InputError):  # sizes that depend on data may not suit the other side's tensors
        alone = actual.watch(pairs, {y: _typed(array, y) for y, array in wanted.items() if array.shape == got[y].shape})
    layers = {}
    for y in pairs:
        layer = _measure(label(y), _operator(y, pairs), wanted[y], got[y], alone.get(y))
        layers[y] = replace(layer, iteration=actual.iterations.get(y, ()), twin=label(pairs[y]))
    return Comparison(expected, actual, tolerance, outputs, layers, pairs, wanted, got, contents, moved)


def _twins(ours: Collection[str], theirs: Collection[str]) -> dict[str, str]:
    """By name, and those that are left by their order."""
    spare = (name for name in theirs if name not in ours)
    twins = {name: name if name in theirs else next(spare, None) for name in ours}
    return {name: twin for name, twin in twins.items() if twin is not None}


def _output_twins(ours: Mapping[str, Any], theirs: Mapping[str, Any]) -> dict[str, str]:
    """If the order pairs outputs that cannot be the same, a converter has shuffled them, and the nearest are paired."""

    def gap(name: str, twin: str) -> float:
        return distance(ours[name], _laid_out(ours[name], theirs[twin]))

    twins = _twins(ours, theirs)
    renamed = [name for name, twin in twins.items() if name != twin]
    if any(math.isinf(gap(name, twins[name])) for name in renamed):
        spare = [twins[name] for name in renamed]
        for name in renamed:
            twins[name] = spare.pop(int(np.argmin([gap(name, twin) for twin in spare])))
    return twins


def _laid_out(got: Any, wanted: Any) -> Any:
    return with_channels_as_in(got.shape, wanted) if isinstance(got, np.ndarray) else wanted


def _typed(array: Array, like: Value) -> Array:
    return ir.dtypes.convert(array, like.dtype)


def _operator(value: Value, boundary: Collection[Value]) -> str:
    """The source's operator where it has become several nodes, and otherwise netkiln's, which may stand for several."""
    last, *earlier = segment(value, boundary)[0]
    if last.origin and isinstance(last.op, ir.Primitive) and any(node.origin == last.origin for node in earlier):
        return last.origin.operator
    return last.op.name


def _measure(name: str, operator: str, wanted: Array, got: Array, alone: Array | None) -> Layer:
    error, cosine, worst = distance(got, wanted), math.nan, math.inf
    made, inherited = (None, None) if alone is None else (distance(alone, wanted), distance(got, alone))
    if got.shape == wanted.shape:
        a, b = (x.astype(np.float64).ravel() for x in (got, wanted))
        finite = np.isfinite(a) & np.isfinite(b)
        a, b = a[finite], b[finite]
        with np.errstate(all="ignore"):
            cosine = 1.0 if not error else float(a @ b / (np.linalg.norm(a) * np.linalg.norm(b)))
            worst = float(np.abs(a - b).max(initial=0)) if math.isfinite(error) else math.inf
    return Layer(name, operator, got.shape, error, made, inherited, decibels(error), cosine, worst)
