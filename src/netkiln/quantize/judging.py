"""Measures a quantised model against the float one."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import TypeAlias

import numpy as np

from netkiln import api
from netkiln.ir import F64, FLOATS, Array, Graph
from netkiln.quantize.samples import Sample
from netkiln.runtime.conventions import as_tensor

Run: TypeAlias = Callable[[dict[str, Array]], dict[str, Array]]


class Judge:
    """An output's *noise* is its squared error over its own power in all the samples. The SNR is the worst output's."""

    def __init__(self, graph: Graph, samples: Sequence[Sample]) -> None:
        model = api.compile(graph)
        self.samples, self.truths = samples, [_tensors(model.run(sample.inputs)) for sample in samples]
        self.names = [name for name, y in self.truths[0].items() if isinstance(y, np.ndarray) and y.dtype in FLOATS]
        self.powers = np.array([sum(_power(true[name]) for true in self.truths) for name in self.names])
        self.order = list(range(len(samples)))
        """The samples, with the noisiest first once `snr` has been called."""

    def noise(self, run: Run, at: int) -> Array:
        """What one sample adds to each output's noise."""
        true, got = self.truths[at], _tensors(run(self.samples[at].inputs))
        errors = np.array([_squared_error(true[name], got[name]) for name in self.names])
        with np.errstate(divide="ignore", invalid="ignore"):
            return np.where(errors == 0, 0, errors / self.powers)

    def snr(self, run: Run) -> float:
        noises = np.array([self.noise(run, at) for at in range(len(self.samples))])
        self.order.sort(key=lambda at: -noises[at].sum())
        return decibels(noises.sum(0).max())

    def reaches(self, run: Run, target: float) -> bool:
        """Whether the SNR is at least the target. A miss is often plain after the few noisiest samples."""
        total = np.zeros(len(self.names))
        for at in self.order:
            total += self.noise(run, at)
            if decibels(total.max()) < target:
                return False
        return True


def decibels(noise: float) -> float:
    return -10 * math.log10(noise) if noise else math.inf


def _tensors(outputs: dict[str, Array]) -> dict[str, Array]:
    return {name: as_tensor(y) for name, y in outputs.items()}


def _power(true: Array) -> float:
    return float(np.square(true[np.isfinite(true)], dtype=F64).sum())


def _squared_error(true: Array, got: Array) -> float:
    if true.shape != got.shape:
        return math.inf
    finite = np.isfinite(true)
    error = float(np.square(got[finite].astype(F64) - true[finite].astype(F64)).sum())
    return error if math.isfinite(error) else math.inf
