"""A chain: kernels that advance through their lines together, so that the values between them stay in cache.

The chain moves in *steps*. Each step is a fixed number of lines of each kernel and of each value, its `rate`: a layer
with a stride of 2 has half the rate of its input. A thread takes a *band* of a few steps through every kernel in turn.

A window reads lines on both sides of its own, so its producer must stay `ahead` of the band by some lines. When the
thread goes on to the next band, each kernel goes on from where it stopped. Only a thread's first band must also reach
`behind` its start, and so computes again some lines that the thread before it has too. That is the *seam*.

A value that only the chain uses never exists whole. Each thread keeps a *strip* of it in scratch: the band's lines and
those round it. Kernels are given an address at which the whole value would start, so they know nothing of this.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from netkiln import ir
from netkiln.ir import Dim, dims
from netkiln.ir.records import computed_once, record
from netkiln.plan.launch import THREADS, Kernel
from netkiln.plan.regions import Cut, Need, Work

_PERCENT = 100


class Pace(NamedTuple):
    """For the steps from a to b, the lines from `rate * a - behind` to `rate * b + ahead`, within 0 to `lines`."""

    lines: Dim
    rate: int
    behind: int
    ahead: int


class Stage(NamedTuple):
    """One kernel of a chain."""

    kernel: Kernel
    slots: tuple[int, ...]
    """For each of its own slots, the chain's. The strips are numbered after the chain's own slots."""
    pace: Pace
    rows_per_line: Dim


class Strip(NamedTuple):
    pace: Pace
    """All the lines that the stages touch."""
    kept: int
    """Going on at step a, the stages still need the lines from `rate * a + kept`."""
    line_bytes: Dim

    def bytes_for(self, steps: Dim) -> Dim:
        return (self.pace.rate * steps + self.pace.behind + self.pace.ahead) * self.line_bytes


class Prospects(NamedTuple):
    """What chaining gains and loses, beside launching the stages one by one."""

    gain_percent: int
    seam_percent: int
    """The cost of a seam, in hundredths of a step."""


@record
class Chain(Kernel):
    """The rows of its work are the steps of all the samples."""

    stages: tuple[Stage, ...]
    strips: tuple[Strip, ...]
    slot_needs: tuple[Need, ...]
    slot_count: int
    samples: Dim
    steps: Dim
    """In each sample."""
    band: Dim
    """The most steps that a thread takes at once, and that the strips have room for."""
    prospects: Prospects

    @property
    def result_size(self) -> Dim:
        return self.samples * self.steps

    @property
    def symbols(self) -> frozenset[ir.Symbol]:
        return frozenset[ir.Symbol]().union(*(stage.kernel.symbols for stage in self.stages))

    @computed_once
    def work(self) -> Work:
        ticks = sum(stage.kernel.work.ticks for stage in self.stages)
        return Work(ticks, Cut(self.samples * self.steps, least=self.band))

    @property
    def needs(self) -> Sequence[Need]:
        return self.slot_needs

    @property
    def flops(self) -> Dim:
        return sum(stage.kernel.flops for stage in self.stages)

    @property
    def kind(self) -> str:
        return "chain"

    def cost_and_worth(self, samples: Dim) -> tuple[Dim, Dim]:
        """For a run on so many samples, two amounts. The chain beats its separate launches if the first is less.

        With many threads, or few lines, the seams and the threads that have no band cost more than the cache saves.
        """
        steps, further_threads = samples * self.steps, THREADS - 1
        busy_steps = dims.ceildiv(steps, THREADS) * THREADS
        # Each thread reads all the weights, where separate launches could each have shared out their columns.
        weights_ticks = sum(stage.kernel.work.rows.overhead for stage in self.stages)
        weights = dims.floordiv(_PERCENT * weights_ticks * self.samples * self.steps, self.work.ticks + 1)
        cost = _PERCENT * busy_steps + further_threads * (self.prospects.seam_percent + weights)
        return cost, (_PERCENT + self.prospects.gain_percent) * steps
