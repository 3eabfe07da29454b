"""Finds cheap layers whose widening lifts a quantised model to a wanted SNR."""

from __future__ import annotations

import bisect
import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from netkiln import api, ir
from netkiln.ir import Graph
from netkiln.quantize.apply import Quantizing
from netkiln.quantize.judging import Judge
from netkiln.quantize.parameters import LayerParameters, Parameters
from netkiln.quantize.switching import Switching
from netkiln.runtime.progress import counted

_RANKING_WORK = 4e11
"""Ranking uses as many samples as take about this many multiply-adds, but at least two."""
_MOST_RANKING_SAMPLES = 8
_MOST_RETURNS = 8
"""So many of the dearest widened layers are tried narrow again."""
_LEAST_COST = 0.002
"""As a share of the model's work. Without it, many tiny layers would be widened for next to nothing."""
_WORTHWHILE = 3.0
"""When the target is out of reach, layers stay wide only for a gain of so many decibels."""


@dataclass(frozen=True)
class Trial:
    """A quantised model, measured."""

    graph: Graph
    parameters: Parameters
    snr: float
    widened: list[str]


@dataclass
class Widening:
    graph: Graph
    """The float model, balanced."""
    parameters: Parameters
    judge: Judge
    work: Mapping[str, float]
    """Each layer's multiply-adds, as far as they are known."""
    progress: bool

    def trial(self, wide: Mapping[str, LayerParameters]) -> Trial:
        parameters = self.parameters.model_copy(update={"layers": {**self.parameters.layers, **wide}})
        graph = ir.rebuild(self.graph, replay=Quantizing(self.graph, parameters))
        return Trial(graph, parameters, self.judge.snr(api.compile(graph).run), list(wide))

    @cached_property
    def narrow(self) -> Trial:
        return self.trial({})

    def reach(self, target: float, allowance: float, margin: float) -> tuple[Trial, list[str]]:
        """The best trial, and the layers still narrow in it with the most harmful first, if they had to be ranked.

        The widened layers have at most `allowance` of the model's work. A search aims `margin` above the target.
        """
        first = self.narrow
        if first.snr >= target:
            return first, []
        wide = self._wide_forms(target)
        switching = Switching(self.graph, self.parameters, wide)
        harms, costs = self._harms(switching), self._costs(list(wide))
        ranked = sorted(wide, key=lambda name: (-harms[name] / costs[name], costs[name]))
        spent = list(itertools.accumulate(costs[name] for name in ranked))
        affordable = ranked[: bisect.bisect_right(spent, allowance * spent[-1])] if ranked else []

        chosen = self._fewest(switching, affordable, costs, target + margin)
        best = self.trial({name: wide[name] for name in chosen})
        # The switched graph is fused differently, so it may round a tie the other way: the real one has the last word.
        spare, more = [name for name in affordable if name not in chosen], 1
        while best.snr < target and spare:
            chosen, spare, more = chosen + spare[:more], spare[more:], 2 * more
            best = self.trial({name: wide[name] for name in chosen})
        if best.snr < target and not best.snr > first.snr + _WORTHWHILE:
            best = first
        return best, sorted((name for name in wide if name not in best.widened), key=lambda name: -harms[name])

    def _wide_forms(self, target: float) -> dict[str, LayerParameters]:
        """4 bits widen to 8 if that is enough, and otherwise everything goes back to float."""
        layers = self.parameters.layers
        update = {"weights": "i8", "scales": None, "offsets": None, "bias_shifts": None}
        eight = {name: layer.model_copy(update=update) for name, layer in layers.items() if layer.weights == "i4"}
        if eight and self.trial(eight).snr >= target:
            return eight
        return {name: LayerParameters() for name, layer in layers.items() if layer != LayerParameters()}

    def _harms(self, switching: Switching) -> dict[str, float]:
        """The noise that each layer makes when it alone is narrow, on the samples that suffer most."""
        names = set(switching.wide)
        work = len(names) * sum(self.work.values())
        count = min(max(int(_RANKING_WORK / work), 2), _MOST_RANKING_SAMPLES) if work else _MOST_RANKING_SAMPLES
        harms = {}
        for name in counted(list(switching.wide), "Ranking layers", self.progress):
            run = switching.runner(names - {name})
            harms[name] = float(sum(self.judge.noise(run, at).sum() for at in self.judge.order[:count]))
        return harms

    def _costs(self, names: Sequence[str]) -> dict[str, float]:
        """What widening each layer loses. One that computes in float anyway loses only the room that it saved."""
        static = {name: work for name, work in self.work.items() if self.parameters.layers[name].input == "static"}
        total = sum(static.values()) or 1
        return {name: static.get(name, 0) / total + _LEAST_COST for name in names}

    def _fewest(self, switching: Switching, ranked: list[str], costs: Mapping[str, float], target: float) -> list[str]:
        """The shortest start of the ranking that reaches the target, less the layers that it turns out not to need."""

        def reaches(names: Sequence[str]) -> bool:
            return self.judge.reaches(switching.runner(set(names)), target)

        too_few, enough = 0, len(ranked) + 1
        for _ in counted(range(math.ceil(math.log2(enough))), "Widening", self.progress):
            if (count := (too_few + enough) // 2) > too_few:
                too_few, enough = (too_few, count) if reaches(ranked[:count]) else (count, enough)
        if enough > len(ranked):
            return ranked
        chosen = ranked[:enough]
        dearest = sorted(chosen[-2::-1], key=lambda name: -costs[name])[:_MOST_RETURNS]
        for name in counted(dearest, "Narrowing", self.progress):
            if reaches(others := [other for other in chosen if other != name]):
                chosen = others
        return chosen
