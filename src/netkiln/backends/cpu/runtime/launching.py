"""Writes the instructions that launch kernels: singly, as a chain, or a few samples at a time."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from netkiln import ir
from netkiln.backends.cpu.kernels import Kernels
from netkiln.backends.cpu.runtime.places import Places
from netkiln.backends.cpu.runtime.program import ALIGNMENT, MOST_THREADS, Code, Site
from netkiln.backends.cpu.runtime.table import Held, Table
from netkiln.backends.cpu.schedule import Job
from netkiln.backends.cpu.templates.calls import Address, Argument, Entry, Routine
from netkiln.ir import Dim, Node, Value, dims
from netkiln.plan.chain import Chain
from netkiln.plan.launch import THREADS, Batches, buffers_of, faults_of, launch_of

_MOST_RESERVED_BYTES = 2 << 20
"""Every thread of a run has scratch for the hungriest kernel. One that needs more than this gets it from the arena."""
_MOST_ARENA_SEATS = 64


class _Samples(NamedTuple):
    """The part of a batch that is being run."""

    total: Dim
    first: int
    stop: int
    """Those two are registers."""
    size: ir.Symbol


class Launcher:
    def __init__(self, table: Table, kernels: Kernels, profile: bool) -> None:
        self._table, self._kernels, self._profile = table, kernels, profile
        self._samples: _Samples | None = None
        self.sites: list[Site] = []
        self.scratch_bytes = ALIGNMENT
        """What each thread of a run needs."""

    def write(self, places: Places, node: Node, conditions: Sequence[int] = ()) -> None:
        """For a Launch or Batches whose outputs have room. It runs if an output from each of the sets is wanted."""
        if isinstance(node.op, Batches):
            with self._table.when_wanted(conditions):
                self._batches(places, node, node.op)
        elif isinstance(kernel := launch_of(node).kernel, Chain):
            self._chain(places, node, kernel, conditions)
        else:
            self._launch(places, node, conditions)

    def _members(self, places: Places, node: Node, members: Sequence[Node]) -> None:
        """Launches them one by one, with buffers of their own for the values that pass between them."""
        deaths = places.liveness.deaths(members, [*node.operands, *node.outputs])
        for member, dead in zip(members, deaths, strict=True):
            for value in member.outputs:
                if value not in places.addresses:
                    self._allocate_private(places, value)
            self.write(places, member)
            places.release(dead)

    def _allocate_private(self, places: Places, value: Value) -> None:
        table, samples = self._table, self._samples
        if samples is None:
            return places.allocate([value])
        # Only these samples have room. Kernels get the address at which the whole batch would start.
        sample_bytes = dims.floordiv(value.size, samples.total) * value.dtype.itemsize
        room = places.owned[value] = table.result(Code.ALLOCATE, table.product(samples.size, sample_bytes))
        shift = table.result(Code.MULTIPLY, samples.first, table.dim(-sample_bytes))
        places.addresses[value] = table.result(Code.ADD, room, shift)

    def _batches(self, places: Places, node: Node, op: Batches) -> None:
        table, total = self._table, self._table.dim(op.samples)
        at_once = table.dim(
            dims.ceildiv(op.samples, dims.ceildiv(op.samples, op.samples_at_once))
        )  # nearly equal parts
        first, size = table.result(Code.SET, 0), ir.fresh_symbol("samples")
        with table.when_less(first, total, repeat=True):
            stop = table.result(Code.MINIMUM, table.result(Code.ADD, first, at_once), total)
            table.bind(size, table.result(Code.ADD, stop, table.result(Code.MULTIPLY, first, table.dim(-1))))
            self._samples = _Samples(op.samples, first, stop, size)
            self._members(places, node, op.members)
            self._samples = None
            table.emit(Code.MOVE, first, stop)

    def _chain(self, places: Places, node: Node, chain: Chain, conditions: Sequence[int]) -> None:
        """The run's sizes and threads decide between the chain and its separate launches."""
        table, samples = self._table, chain.samples
        if self._samples is not None:
            samples = dims.floordiv(samples, self._samples.total) * self._samples.size
        cost, worth = map(table.dim, chain.cost_and_worth(samples))
        with table.when_wanted(conditions):
            with table.when_less(cost, worth):
                self._launch(places, node)
            with table.when_less(worth, table.result(Code.ADD, cost, table.dim(1))):
                self._members(places, node, launch_of(node).members)

    def _launch(self, places: Places, node: Node, conditions: Sequence[int] = ()) -> None:
        table, op, buffers = self._table, launch_of(node), buffers_of(node)
        routine, (ticks, rows, columns) = self._kernels.routine(op.kernel), op.kernel.work
        job: dict[Job, int | Held] = dict.fromkeys(Job, 0)
        del job[Job.ARGUMENTS]
        sizes = {
            Job.RESULT_SIZE: op.kernel.result_size,
            Job.TICKS: ticks,
            Job.ROWS: rows.extent,
            Job.STOP_ROW: rows.extent,
            Job.ROW_GRAIN: rows.grain,
            Job.LEAST_ROWS: rows.least,
            Job.ROW_OVERHEAD: rows.overhead,
            Job.COLUMNS: columns.extent,
            Job.LEAST_COLUMNS: columns.least,
            Job.COLUMN_OVERHEAD: columns.overhead,
            Job.MOST_THREADS: MOST_THREADS,
        }
        job |= {word: table.word(size) for word, size in sizes.items()}
        if self._samples is not None:
            rows_per_sample = table.dim(dims.floordiv(rows.extent, self._samples.total))
            job[Job.FIRST_ROW] = Held(table.combine(Code.MULTIPLY, self._samples.first, rows_per_sample))
            job[Job.STOP_ROW] = Held(table.combine(Code.MULTIPLY, self._samples.stop, rows_per_sample))
        job[Job.FUNCTION] = self._word(places, buffers, routine.function)
        arguments = [self._word(places, buffers, argument) for argument in routine.arguments]

        # Only the launch itself is conditional, so that later nodes can share the sizes computed for it.
        table.poll_before(ticks)
        with self._scratch(routine, rows.extent) as own, table.when_wanted(conditions), self._timed(places, node):
            table.launch([*(job | own).values(), *arguments], faults_of(node))

    def _word(self, places: Places, buffers: Sequence[Value], argument: Argument) -> int | Held:
        if isinstance(argument, Address):
            return Held(places.address(buffers[argument.slot]))
        if isinstance(argument, Entry):
            return Held(self._table.unchanging(Code.FUNCTION, self._kernels.number(argument)))
        return self._table.word(argument)

    @contextmanager
    def _scratch(self, routine: Routine, rows: Dim) -> Iterator[dict[Job, int | Held]]:
        """Gives the words of a job that say where its scratch is, if that may be the arena."""
        table, needed = self._table, routine.scratch_bytes
        if isinstance(needed, int) and needed <= _MOST_RESERVED_BYTES:
            self.scratch_bytes = max(self.scratch_bytes, needed + -needed % ALIGNMENT)
            yield {}
            return
        # The run's own scratch is better if it is enough, since it stays in each thread's cache from kernel to kernel.
        reserved = min(routine.usual_scratch_bytes, _MOST_RESERVED_BYTES) // ALIGNMENT * ALIGNMENT
        self.scratch_bytes = max(self.scratch_bytes, reserved)
        stride = table.dim((dims.floordiv(needed, ALIGNMENT) + 1) * ALIGNMENT)
        excess = table.result(Code.ADD, stride, table.dim(-reserved))
        overflows = table.result(Code.MINIMUM, table.result(Code.MAXIMUM, excess, table.dim(0)), table.dim(1))
        seats = table.combine(Code.MINIMUM, table.dim(THREADS), table.dim(_MOST_ARENA_SEATS), table.dim(rows))
        room = table.result(Code.ALLOCATE, table.combine(Code.MULTIPLY, overflows, seats, stride))
        address = table.result(Code.MULTIPLY, room, overflows)
        yield {Job.OWN_SCRATCH: Held(address), Job.OWN_SCRATCH_BYTES: Held(stride), Job.MOST_THREADS: Held(seats)}
        table.emit(Code.RELEASE, room)

    @contextmanager
    def _timed(self, places: Places, node: Node) -> Iterator[None]:
        if not self._profile:
            yield
            return
        table, op = self._table, launch_of(node)
        calls, time, flops, traffic = (table.on_entry(Code.SET) for _ in range(4))
        began = table.result(Code.MULTIPLY, table.result(Code.CLOCK), table.dim(-1))
        yield
        elapsed = table.result(Code.ADD, table.result(Code.CLOCK), began)
        size = sum(x.size * x.dtype.itemsize for x in (*node.operands, *node.outputs))
        amounts = [(calls, table.dim(1)), (time, elapsed)]
        amounts += [(flops, table.dim(self._covered(op.kernel.flops))), (traffic, table.dim(self._covered(size)))]
        for total, amount in amounts:
            table.emit(Code.ADD, total, total, amount)
        names = tuple(dict.fromkeys(origin.name for origin in op.origins))
        operators = tuple(dict.fromkeys(origin.operator for origin in op.origins))
        self.sites.append(Site(op.kernel.kind, names, calls, time, flops, traffic, operators))

    def _covered(self, amount: Dim) -> Dim:
        """The part of a launch's amount that falls to the samples that are being run."""
        return amount if self._samples is None else dims.floordiv(amount, self._samples.total) * self._samples.size
