"""Chooses which neighbouring launches become chains. `chain.py` says what a chain is."""

from __future__ import annotations

import math
from collections.abc import Sequence
from fractions import Fraction
from typing import NamedTuple, TypeAlias

from netkiln.ir import Dim, Node, Value, dims
from netkiln.plan.chain import Chain, Pace, Prospects, Stage, Strip
from netkiln.plan.estimates import Estimates
from netkiln.plan.launch import buffers_of, launch_node, launch_of
from netkiln.plan.lines import Lined, Reach, in_lines, mixed_values
from netkiln.plan.regions import Need
from netkiln.plan.runs import Block
from netkiln.plan.windows import Axis

_MOST_STAGES = 10
_SMALLEST_RESULT = 16 << 10
"""In bytes. A launch whose buffers are all smaller has too little traffic to save."""

# The rest were fitted on Zen 3, in ticks. To check one, change it and race the published models.
_USUAL_THREADS = 2
_SHARE_OF_CACHE = 0.6
"""How much of its own cache a thread's band may fill. The rest is for kernels' scratch, and for conflicts."""
_TICKS_PER_SHARED_BYTE = 0.2
"""What a read or a write costs more in the shared cache than in a thread's own."""
_TICKS_PER_FAR_BYTE = 0.5
"""The same for memory."""
_TICKS_PER_MOVED_BYTE = 0.2
_TICKS_PER_BARRIER = 10_000
_TICKS_PER_CALL = 1_000


def with_chains(block: Block) -> list[Node]:
    def may_join(node: Node) -> bool:
        op, buffers = launch_of(node), [value for value in buffers_of(node) if not value.is_constant]
        is_large = max(map(block.estimates.bytes, buffers)) >= _SMALLEST_RESULT
        return is_large and not op.checks and isinstance(op.kernel.scratch_bytes, int) and bool(op.kernel.needs)

    chains: list[tuple[range, Node]] = []
    for run in block.runs(may_join):
        lined = in_lines(block.nodes[run.start : run.stop], block.estimates)
        chains += _best_chains(block, run, [launch and _Candidate.of(launch, block.estimates) for launch in lined])
    return block.replaced(chains)


def _best_chains(block: Block, run: range, candidates: Sequence[_Candidate | None]) -> list[tuple[range, Node]]:
    """Of all the ways to cut a run into chains and single launches, the one that saves the most."""
    # For the first n launches: the most that they can save, and the length of the last chain that does so.
    best: list[tuple[float, int]] = [(0.0, 1)]
    for end in range(1, len(run) + 1):
        best.append((best[end - 1][0], 1))
        draft = _Draft(block, run.start + end)
        for length in range(1, min(end, _MOST_STAGES) + 1):
            if not draft.prepend(candidates[end - length]):
                break
            if length > 1:
                best[end] = max(best[end], (best[end - length][0] + draft.judge().saving, length), key=lambda x: x[0])

    chains, end = [], len(run)
    while end:
        length = best[end][1]
        if length > 1:
            draft = _Draft(block, run.start + end)
            for launch in reversed(candidates[end - length : end]):
                draft.prepend(launch)
            chains.append((draft.positions, draft.launch()))
        end -= length
    return chains[::-1]


class _Margins(NamedTuple):
    """How far past a band's own lines a stage reaches, in its own lines or in a value's."""

    behind: int
    ahead: int
    resumes_at: int = 0
    """For a value: the first line that is touched when a thread goes on from the band before."""

    def in_lines_of(self, reach: Reach) -> _Margins:
        """The margins in a value, of a stage that has these in its own lines."""
        after = reach.span - reach.step - reach.before
        ahead = self.ahead * reach.step
        return _Margins(self.behind * reach.step + reach.before, ahead + after, ahead - reach.before)

    def joined(self, other: _Margins | None) -> _Margins:
        if other is None:
            return self
        resumes_at = min(self.resumes_at, other.resumes_at)
        return _Margins(max(self.behind, other.behind), max(self.ahead, other.ahead), resumes_at)


_Rate: TypeAlias = int | Fraction
"""Most are whole, and Python's integers are far quicker than its fractions."""


class _Candidate(NamedTuple):
    """A launch, with its figures at the usual sizes. Those are found once, since many drafts try it."""

    lined: Lined
    ticks: int
    lines: int
    rows: int
    least_rows: int
    weights_ticks: int
    rereading_ticks: int
    weights: list[Value]
    line_bytes: dict[Value, float]
    """For each value that it reaches."""

    @staticmethod
    def of(lined: Lined, estimates: Estimates) -> _Candidate:
        size, (ticks, rows, columns) = estimates.size, launch_of(lined.node).kernel.work
        samples = size(lined.lines.samples)
        return _Candidate(
            lined,
            ticks=size(ticks),
            lines=max(samples * size(lined.lines.each), 1),
            rows=size(rows.extent),
            least_rows=size(rows.least),
            weights_ticks=size(rows.overhead),
            rereading_ticks=min(size(rows.overhead), size(columns.overhead)),
            weights=[x for x in lined.node.operands if x.is_constant],
            line_bytes={x.value: estimates.bytes(x.value) / max(samples * size(x.lines), 1) for x in lined.reaches},
        )


class _Member(NamedTuple):
    lined: Lined
    rate: _Rate
    margins: _Margins
    least_lines: float
    """How many lines of the last launch go with the fewest rows that its kernel runs well on."""


class _Judgement(NamedTuple):
    saving: float
    """In ticks, at the usual sizes."""
    prospects: Prospects
    room: int
    """The bytes that a band's lines may fill."""


class _Draft:
    """A chain that grows backwards from its last launch, since a stage's margins follow from those of its readers."""

    def __init__(self, block: Block, end: int) -> None:
        self._block, self._size, self.positions = block, block.estimates.size, range(end, end)
        self._members: list[_Member] = []
        """The last first."""
        self._rates: dict[Value, _Rate] = {}
        """In lines for each line of the last launch."""
        self._lines: dict[Value, Dim] = {}
        self._read: dict[Value, _Margins] = {}
        self._touched: dict[Value, _Margins] = {}
        self._whole: set[Value] = set()
        """The values that must be complete before the chain starts."""
        self._scale = 1
        """How many lines of the last launch make a step, such that every stage has a whole number."""

        # Totals over the members, for `judge`.
        self._line_bytes: dict[Value, float] = {}
        self._touches: dict[Value, int] = {}
        self._weights: set[Value] = set()
        self._ticks = self._seam_ticks = self._rereading_ticks = self._weights_ticks = 0.0

    def prepend(self, candidate: _Candidate | None) -> bool:
        """Adds the launch before the others, if it can advance with them. If not, the draft is of no more use."""
        if candidate is None:
            return False
        lined = candidate.lined
        if self._members and lined.lines.samples != self._members[0].lined.lines.samples:
            return False
        writes = [reach for reach in lined.reaches if reach.writes]
        reads = [reach for reach in lined.reaches if not reach.writes]
        shared = next((reach for reach in writes + reads if reach.value in self._rates), None)
        rate: _Rate = 1
        if shared is not None:
            rate = self._rates[shared.value]
            rate = rate // shared.step if rate % shared.step == 0 else Fraction(rate, shared.step)
        elif self._members:
            return False  # it has nothing to do with the others

        self._whole |= lined.whole
        for reach in writes + reads:
            if self._rates.setdefault(reach.value, rate * reach.step) != rate * reach.step:
                self._whole.add(reach.value)
        if not self._whole.isdisjoint(lined.node.outputs):
            return False

        # It must compute every line that a later stage reads.
        wanted = [(self._read[reach.value], reach.step) for reach in writes if reach.value in self._read]
        behind = max([0, *(math.ceil(read.behind / step) for read, step in wanted)])
        ahead = max([0, *(math.ceil(read.ahead / step) for read, step in wanted)])
        if (behind or ahead) and not launch_of(lined.node).kernel.may_overlap:
            return False
        margins = _Margins(behind, ahead)
        for reach in lined.reaches:
            in_value, self._lines[reach.value] = margins.in_lines_of(reach), reach.lines
            self._touched[reach.value] = in_value.joined(self._touched.get(reach.value))
            if not reach.writes:
                self._read[reach.value] = in_value.joined(self._read.get(reach.value))
        least_lines = candidate.least_rows * candidate.lines / (max(candidate.rows, 1) * float(rate))
        self._members.append(_Member(lined, rate, margins, least_lines))
        self._scale = math.lcm(self._scale, rate.denominator)
        self.positions = range(self.positions.start - 1, self.positions.stop)
        self._add_to_totals(candidate, margins)
        return True

    def _add_to_totals(self, candidate: _Candidate, margins: _Margins) -> None:
        self._line_bytes |= candidate.line_bytes
        for value in candidate.line_bytes:
            self._touches[value] = self._touches.get(value, 0) + 1
        self._weights.update(candidate.weights)
        self._ticks += candidate.ticks
        self._seam_ticks += candidate.ticks / candidate.lines * (margins.behind + margins.ahead)
        self._rereading_ticks += candidate.rereading_ticks
        self._weights_ticks += candidate.weights_ticks

    def _is_strip(self, value: Value) -> bool:
        return self._block.is_private(value, self.positions)

    def _ticks_per_byte(self, working_set: float) -> float:
        """For memory that is used again after the threads have together touched so many bytes."""
        caches = self._block.caches
        if working_set <= _USUAL_THREADS * caches.own * 0.75:
            return 0.0
        return _TICKS_PER_SHARED_BYTE if working_set <= caches.shared / 2 else _TICKS_PER_FAR_BYTE

    def judge(self) -> _Judgement:
        size, scale, estimates = self._size, self._scale, self._block.estimates
        last = self._members[0].lined.lines
        steps = max(size(last.samples) * math.ceil(size(last.each) / scale), 1)

        # The band is as tall as the cache allows, but tall enough for every kernel to run well.
        step_bytes = scale * sum(float(self._rates[value]) * each for value, each in self._line_bytes.items())
        kept_bytes = {x: (each.ahead - each.resumes_at) * self._line_bytes[x] for x, each in self._touched.items()}
        budget = _SHARE_OF_CACHE * self._block.caches.own
        room = int(budget - min(sum(map(estimates.bytes, self._weights)), budget / 2))
        fitting = (room - sum(kept_bytes.values())) // max(step_bytes, 1)
        band = max(fitting, math.ceil(max(member.least_lines for member in self._members) / scale), 1)
        band = min(band, math.ceil(steps / _USUAL_THREADS), math.ceil(size(last.each) / scale) or 1)
        bands = steps / band

        # The first touch of a value that outlives the chain costs the same either way. All others now hit the band.
        chained = self._ticks_per_byte(_USUAL_THREADS * (band * step_bytes + sum(kept_bytes.values())))
        gain = (len(self._members) - 1) * _TICKS_PER_BARRIER - bands * len(self._members) * _TICKS_PER_CALL
        for value, count in self._touches.items():
            is_strip, value_bytes = self._is_strip(value), estimates.bytes(value)
            gain += (count - (not is_strip)) * value_bytes * max(self._ticks_per_byte(2 * value_bytes) - chained, 0)
            gain -= bands * kept_bytes[value] * _TICKS_PER_MOVED_BYTE * is_strip

        step_ticks, seam = max(self._ticks / steps, 1), self._seam_ticks
        # The run weighs what each thread reads again, which separate launches pay a part of too.
        gain += self._rereading_ticks
        prospects = Prospects(math.ceil(100 * gain / max(self._ticks, 1)), math.ceil(100 * seam / step_ticks))
        idle = (-steps % _USUAL_THREADS) * step_ticks
        return _Judgement(gain - idle - (_USUAL_THREADS - 1) * (seam + self._weights_ticks), prospects, room)

    def launch(self) -> Node:
        members, scale, judgement = self._members[::-1], self._scale, self.judge()
        nodes, samples = [member.lined.node for member in members], members[0].lined.lines.samples
        values = list(dict.fromkeys(value for node in nodes for value in buffers_of(node)))
        buffers, private = [x for x in values if not self._is_strip(x)], [x for x in values if self._is_strip(x)]
        slot_of = {value: slot for slot, value in enumerate(buffers + private)}

        stages = []
        for lined, rate, margins, _ in members:
            kernel, slots = launch_of(lined.node).kernel, tuple(slot_of[x] for x in buffers_of(lined.node))
            pace = Pace(lined.lines.each, int(rate * scale), margins.behind, margins.ahead)
            stages.append(Stage(kernel, slots, pace, dims.floordiv(kernel.work.rows.extent, samples * pace.lines)))
        strips = {value: self._strip(value, samples, scale) for value in self._touched}

        # The steps must cover every line of what outlives the chain. Lines of a strip that nothing reads are left out.
        lasting = [
            stage for stage, node in zip(stages, nodes, strict=True) if not all(map(self._is_strip, node.outputs))
        ]
        steps = dims.maximum(*(dims.ceildiv(stage.pace.lines, stage.pace.rate) for stage in lasting or stages))
        step_bytes = sum(strip.pace.rate * strip.line_bytes for strip in strips.values())
        kept_bytes = sum((strip.pace.ahead - strip.kept) * strip.line_bytes for strip in strips.values())
        fitting = dims.floordiv(judgement.room - kept_bytes, step_bytes)
        efficient = (dims.ceildiv(x.kernel.work.rows.least, x.pace.rate * x.rows_per_line) for x in stages)
        band = dims.minimum(dims.maximum(1, fitting, *efficient), steps)

        written = {value for node in nodes for value in node.outputs}
        mixed = {value for node in nodes for value in mixed_values(node, samples)}
        needs = [_need(value, slot_of[value], value in written, samples, value in mixed) for value in buffers]
        own_strips = tuple(strips[value] for value in private)
        chain = Chain(tuple(stages), own_strips, tuple(needs), len(buffers), samples, steps, band, judgement.prospects)
        origins = [origin for node in nodes for origin in launch_of(node).origins]
        return launch_node(chain, buffers, written, origins, members=nodes)

    def _strip(self, value: Value, samples: Dim, scale: int) -> Strip:
        margins, lines = self._touched[value], self._lines[value]
        pace = Pace(lines, int(self._rates[value] * scale), margins.behind, margins.ahead)
        return Strip(pace, margins.resumes_at, dims.floordiv(value.size, samples * lines) * value.dtype.itemsize)


def _need(value: Value, slot: int, writes: bool, samples: Dim, mixes_samples: bool) -> Need:
    """Each sample's steps stay within that sample's part of a value, if those of every stage do."""
    if mixes_samples or value.is_constant:
        return Need(slot, (), writes)
    return Need(slot, (Axis(samples, dims.floordiv(value.size, samples)),), writes)
