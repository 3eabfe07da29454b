"""What calibration learns about tensors, in one pass and in constant memory."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterable, Iterator
from typing import Literal, TypeAlias, get_args

import numpy as np

from netkiln import api, ir
from netkiln.errors import InputError, in_file
from netkiln.ir import F64, Array, Graph, Value
from netkiln.quantize.samples import Sample

RangeMethod: TypeAlias = Literal["minmax", "percentile", "mse"]

_BINS = 8192
_CANDIDATES = np.linspace(1, 0.02, 99)[:, None]


def check_range_method(method: RangeMethod, percentile: float) -> None:
    if method not in get_args(RangeMethod):
        raise InputError(f"ranges are found by one of {get_args(RangeMethod)}, not by {method!r}")
    if not 50 < percentile <= 100:
        raise InputError(f"the percentile must be above 50 and at most 100, not {percentile}")


class Histogram:
    """Counts the finite values other than 0, which every scale holds exactly. The bins double in width as needed."""

    def __init__(self) -> None:
        self.counts = np.zeros(_BINS)
        self.limit = self.least = self.most = 0.0

    def add(self, array: Array, share: float = 1) -> None:
        """Each value stands for `share` of them."""
        values = array[(array != 0) & np.isfinite(array)].astype(F64)
        if not values.size:
            return
        self.least, self.most = min(self.least, float(values.min())), max(self.most, float(values.max()))
        peak = max(-self.least, self.most)
        self.limit = self.limit or peak
        while self.limit < peak:
            self.counts = np.pad(self.counts.reshape(-1, 2).sum(1), _BINS // 4)
            self.limit *= 2
        bins = ((values / self.limit + 1) * (_BINS / 2)).astype(np.intp)
        self.counts += share * np.bincount(np.minimum(bins, _BINS - 1), minlength=_BINS)

    def range(self, method: RangeMethod, percentile: float, steps: int) -> tuple[float, float]:
        """The interval, always holding 0, to divide into this many steps."""
        if method == "minmax" or not self.limit:
            return self.least, self.most
        edges = np.linspace(-self.limit, self.limit, _BINS + 1)
        if method == "mse":
            used = self.counts > 0
            return self._least_squares((edges[:-1] + edges[1:])[used] / 2, self.counts[used], steps)
        outside = self.counts.sum() * (1 - percentile / 100)
        below, above = (np.searchsorted(np.cumsum(c), outside, "right") for c in (self.counts, self.counts[::-1]))
        return float(np.clip(edges[below], self.least, 0)), float(np.clip(edges[-1 - above], 0, self.most))

    def _least_squares(self, centres: Array, counts: Array, steps: int) -> tuple[float, float]:
        def best(low: Array | float, high: Array | float) -> int:
            clipped = centres - np.clip(centres, low, high)
            rounding = np.square(np.subtract(high, low) / steps) / 12
            return int(np.argmin(np.where(clipped == 0, rounding, clipped**2) @ counts))

        lows, highs, low, high = self.least * _CANDIDATES, self.most * _CANDIDATES, self.least, self.most
        for _ in range(2):
            high = highs[best(low, highs)].item()
            low = lows[best(lows, high)].item()
        return low, high


class Moments:
    """Each channel's mean and mean square."""

    def __init__(self, axis: int | None) -> None:
        self.axis, self.count = axis, 0
        self.sums: Array = np.zeros((2, 1))

    def add(self, array: Array) -> None:
        others = tuple(axis for axis in range(array.ndim) if axis != self.axis)
        self.sums = self.sums + np.stack([array.sum(others, F64), np.square(array, dtype=F64).sum(others)])
        self.count += math.prod(array.shape[axis] for axis in others)

    def means(self) -> Array:
        return self.sums / max(self.count, 1)


def observe(
    graph: Graph, values: Iterable[Value], samples: Iterable[Sample]
) -> Iterator[tuple[Sample, dict[Value, Array]]]:
    """Run the graph on each sample, and yield what these values held."""
    probes = {f"probe{at}": value for at, value in enumerate(dict.fromkeys(values))}
    model = api.compile(ir.rebuild(dataclasses.replace(graph, outputs=probes)))
    for sample in samples:
        with in_file(sample.label):
            arrays = model.run(sample.inputs)
        yield sample, {value: arrays[name] for name, value in probes.items()}


def snr(pairs: Iterable[tuple[Array, Array]]) -> float:
    """The signal-to-noise ratio in dB over pairs of a true tensor and an approximate one."""
    signal = noise = 0.0
    for true, approximate in pairs:
        if true.shape != approximate.shape:
            return -math.inf
        finite = np.isfinite(true)
        wanted = true[finite].astype(F64)
        signal += float(np.square(wanted).sum())
        noise += float(np.square(approximate[finite].astype(F64) - wanted).sum())
    if noise == 0:
        return math.inf
    return 10 * math.log10(signal / noise) if signal and math.isfinite(noise) else -math.inf
