"""Sees launches and their buffers as samples of *lines*, which is how a chain moves through them.

A line is a stretch of memory: a row of a channels-last image, a moment of a signal, or a token. A kernel with a window
says what its lines are. An elementwise one would fit any, so it takes its lines from its neighbours.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from netkiln.ir import Dim, Node, Value, dims
from netkiln.plan.estimates import Estimates
from netkiln.plan.launch import buffers_of, launch_of
from netkiln.plan.regions import equal_parts
from netkiln.plan.windows import Axis


class Lines(NamedTuple):
    samples: Dim
    each: Dim
    """How many lines each sample has."""


class Reach(NamedTuple):
    """Line y of a kernel touches `span` lines of a value, from `y * step - before`, and never another sample's."""

    value: Value
    writes: bool
    lines: Dim
    """How many each sample of the value has."""
    step: int = 1
    before: int = 0
    span: int = 1

    def in_finer_lines(self, factor: int) -> Reach:
        scaled = (factor * number for number in (self.step, self.before, self.span))
        return Reach(self.value, self.writes, factor * self.lines, *scaled)


class Lined(NamedTuple):
    """A launch whose rows divide into lines. All the launches of a run agree on each value's lines."""

    node: Node
    lines: Lines
    reaches: list[Reach]
    whole: set[Value]
    """The values of which any line may read anything."""


class Access(NamedTuple):
    """One of a kernel's needs, as `equal_parts` sees it."""

    value: Value
    writes: bool
    parts: Dim
    window: Axis | None

    def reach(self, lines: Lines) -> Reach | None:
        """If the kernel has these lines."""
        if dims.divide_exactly(self.parts, lines.samples * lines.each) is not None:
            return Reach(self.value, self.writes, lines.each)
        window = self.window
        if window is None or Lines(self.parts, window.extent) != lines:
            return None
        if window.length is None or not isinstance(window.before, int):
            return None
        return Reach(self.value, self.writes, window.length, window.step, window.before, window.span)


def accesses_of(node: Node) -> list[Access]:
    """To all but the weights."""
    buffers, needs = buffers_of(node), launch_of(node).kernel.needs
    accesses = [
        Access(value, need.writes, *equal_parts(need.axes, value.size))
        for need in needs
        if not (value := buffers[need.slot]).is_constant
    ]
    described = {need.slot for need in needs}
    others = [value for slot, value in enumerate(buffers) if slot not in described and not value.is_constant]
    return accesses + [Access(value, value in node.outputs, 1, None) for value in others]


def keeps_to_samples(parts: Dim, samples: Dim) -> bool:
    """Whether each of so many equal parts lies within one sample."""
    return dims.divide_exactly(parts, samples) is not None


def mixed_values(node: Node, samples: Dim) -> set[Value]:
    """Those in which one sample's rows of the launch may touch another sample's part."""
    return {access.value for access in accesses_of(node) if not keeps_to_samples(access.parts, samples)}


def in_lines(nodes: Sequence[Node], estimates: Estimates) -> list[Lined | None]:
    """Each launch with its lines, or None for one that has none."""
    finder = _Finder(estimates)
    accesses = {node: accesses_of(node) for node in nodes}
    for node in nodes:
        finder.try_lines(node, accesses[node], finder.from_neighbours(accesses[node], writes=False))
        finder.try_lines(node, accesses[node], _of_windows(accesses[node]))
    for node in reversed(nodes):
        finder.try_lines(node, accesses[node], finder.from_neighbours(accesses[node], writes=True))
    for node in nodes:
        finder.try_lines(node, accesses[node], finder.from_neighbours(accesses[node], writes=False))
        finder.try_lines(node, accesses[node], _finest(accesses[node], estimates.batch))
    return [finder.lined(node, accesses[node]) for node in nodes]


def _of_windows(accesses: Sequence[Access]) -> Iterator[Lines]:
    return (Lines(access.parts, access.window.extent) for access in accesses if access.window is not None)


def _finest(accesses: Sequence[Access], batch: Dim) -> Iterator[Lines]:
    """A line for each row of the result, as suits tokens."""
    rows = next(access.parts for access in accesses if access.writes)
    each = dims.divide_exactly(rows, batch)
    yield Lines(1, rows) if each is None or each == 1 else Lines(batch, each)


def _whole_ratio(finer: Dim, coarser: Dim) -> int | None:
    ratio = dims.divide_exactly(finer, coarser)
    return ratio if isinstance(ratio, int) and ratio > 0 else None


class _Finder:
    def __init__(self, estimates: Estimates) -> None:
        self._estimates = estimates
        self._of_launches: dict[Node, Lines] = {}
        self._of_values: dict[Value, Lines] = {}
        """The finest that any launch sees the value in."""

    def from_neighbours(self, accesses: Sequence[Access], writes: bool) -> Iterator[Lines]:
        """Lines that suit those of the largest value that a launch reads, or writes, if that has any yet."""
        own = [access for access in accesses if access.writes == writes]
        largest = max(own, key=lambda access: self._estimates.bytes(access.value), default=None)
        if largest is None or (known := self._of_values.get(largest.value)) is None:
            return
        if largest.window is not None and largest.parts == known.samples:
            yield Lines(known.samples, largest.window.extent)
        yield known
        # An upsampling has one line for every two of its result's.
        if (each := dims.divide_exactly(largest.parts, known.samples)) is not None and _whole_ratio(known.each, each):
            yield Lines(known.samples, each)

    def try_lines(self, node: Node, accesses: Sequence[Access], candidates: Iterator[Lines]) -> None:
        """Gives the launch the first of the candidates that fits, unless it has lines already."""
        if node in self._of_launches:
            return
        rows = launch_of(node).kernel.work.rows.extent
        largest = max((self._estimates.bytes(access.value) for access in accesses if not access.writes), default=0)
        for lines in candidates:
            if lines.each == 1 or dims.divide_exactly(rows, lines.samples * lines.each) is None:
                continue
            reaches = [access.reach(lines) for access in accesses]
            if any(access.writes and reach is None for access, reach in zip(accesses, reaches, strict=True)):
                continue
            # Lines that the main input does not fit would keep the launch from the lines of its own window.
            fitted = max((self._estimates.bytes(x.value) for x in reaches if x and not x.writes), default=0)
            if fitted < largest and any(x.window and Lines(x.parts, x.window.extent) != lines for x in accesses):
                continue
            self._of_launches[node] = lines
            for reach in filter(None, reaches):
                known = self._of_values.get(reach.value)
                if known is None or (known.samples == lines.samples and _whole_ratio(reach.lines, known.each)):
                    self._of_values[reach.value] = Lines(lines.samples, reach.lines)
            return

    def lined(self, node: Node, accesses: Sequence[Access]) -> Lined | None:
        if (lines := self._of_launches.get(node)) is None:
            return None
        reaches, whole = [], set()
        for access in accesses:
            reach, known = access.reach(lines), self._of_values.get(access.value)
            if reach and known and known.samples == lines.samples and (factor := _whole_ratio(known.each, reach.lines)):
                reaches.append(reach.in_finer_lines(factor))
            elif access.writes:
                return None
            else:
                whole.add(access.value)
        return Lined(node, lines, reaches, whole)
