"""Code for recurrent layers. For each step: each product for all of a unit's rows, and then the cell for each row."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from netkiln.backends.cpu.llvm.denormals import flushing_denormals
from netkiln.backends.cpu.llvm.emit import Function
from netkiln.backends.cpu.llvm.sharing import subroutine
from netkiln.backends.cpu.llvm.spans import Span, each_piece
from netkiln.backends.cpu.llvm.values import F32, I64, Int, Ptr, Val, fma, least, quotient, select
from netkiln.backends.cpu.micro.tile import Tile
from netkiln.backends.cpu.templates.expressions import Evaluator
from netkiln.backends.cpu.templates.recurrence.plan import MOST_ROWS, SUMS_IN_FLIGHT, Recurrence, bundle_panels
from netkiln.plan.template import Scheduled
from netkiln.plan.terms import Scalar


def emit_recurrence(e: Evaluator, kernel: Scheduled, p: Recurrence) -> None:
    with e.k.loop(*e.columns) as direction, each_piece(e.k, e.rows, MOST_ROWS) as sequences:
        unit = _Unit(e, kernel, p, direction, sequences)
        unit.start()
        with e.k.loop(unit.steps) as done:
            unit.step(done)
        unit.finish()


class _Unit:
    """Some sequences of one direction."""

    def __init__(self, e: Evaluator, kernel: Scheduled, p: Recurrence, direction: Val, sequences: Span) -> None:
        self.e, self.k, self.p, self.steps, self.batch = e, e.k, p, e.dim(p.steps), e.dim(p.batch)
        self.first_row, self.rows = sequences.start, sequences.size

        is_first, count = e.k.int(direction) == 0, kernel.store.slot // len(p.reverses)
        last = kernel.store.slot - count
        pairs = ((e.buffer(at, F32), e.buffer(last + at, F32)) for at in range(count))
        inputs = (Ptr(select(is_first, first.address, second.address), F32) for first, second in pairs)
        self.is_reversed = select(is_first, int(p.reverses[0]), int(p.reverses[-1])) != 0
        self.sums = next(inputs)
        self.first_states = [next(inputs) for _ in p.cell.states]
        self.matrices = [next(inputs) for _ in p.columns]
        self.extras = [next(inputs)] if p.has_extra else []
        self.lengths = next(inputs).of(I64) if p.has_lengths else None
        self.output = e.buffer(kernel.store.slot, F32) + direction * e.dim(p.extents[1]) * self.batch * p.size

        # The first row's arrays in scratch.
        self.operand = e.scratch.of(F32)
        self.states = [self.operand + (1 + at) * p.state_floats for at in range(len(p.cell.states))]
        results = self.states[-1] + p.state_floats
        self.products = [results + sum(p.columns[:at]) for at in range(len(p.columns))]

    @contextmanager
    def _each_row(self) -> Iterator[tuple[Int, Int]]:
        """Gives the row's number in the batch, and how far its arrays in scratch are from the first row's."""
        with self.k.loop(self.rows) as row:
            yield self.first_row + row, row * self.p.row_floats

    def _result(self, step: Int, sequence: Int) -> Ptr:
        return self.output + (step * self.batch + sequence) * self.p.size

    def _copy(self, destination: Ptr, source: Ptr, is_wanted: Val | None = None) -> None:
        """One state, or zeros where it is not wanted."""
        e, unit = self.e, self.p.cell.unit
        for _ in e.vector_loop(unit, 0, self.p.size, is_aligned=True):
            vector = (source + e.value(unit)).load(e.width, e.mask)
            (destination + e.value(unit)).store(vector if is_wanted is None else select(is_wanted, vector, 0), e.mask)

    def start(self) -> None:
        with self._each_row() as (sequence, offset):
            for state, first in zip(self.states, self.first_states, strict=True):
                self._copy(state + offset, first + sequence * self.p.size)

    def step(self, done: Val) -> None:
        k, p = self.k, self.p
        t = select(self.is_reversed, self.steps - 1 - done, done)
        for which, operand in enumerate(p.cell.operands):
            with self._each_row() as (sequence, offset):
                self._evaluate([operand], [self.operand + offset], t, sequence, offset)
            with flushing_denormals(k):
                self._multiply(which, is_backwards=done & 1 != 0)
        with self._each_row() as (sequence, offset):
            is_running = None if self.lengths is None else t < self.lengths[sequence]
            with k.when(True if is_running is None else is_running):
                self._evaluate(p.cell.states, [state + offset for state in self.states], t, sequence, offset)
            self._copy(self._result(t, sequence), self.states[0] + offset, is_running)

    def finish(self) -> None:
        with self._each_row() as (sequence, offset):
            has_run = None if self.lengths is None else self.lengths[sequence] > 0
            for at, state in enumerate(self.states):
                self._copy(self._result(self.steps + at, sequence), state + offset, has_run)

    def _evaluate(self, terms: Sequence[Scalar], places: Sequence[Ptr], t: Val, sequence: Int, offset: Int) -> None:
        """Store the cell's expressions for one row. The places are padded, so they take whole vectors."""
        p = self.p
        sums = self.sums + (t * self.batch + sequence) * (p.gates * p.size)
        slots = [sums, *(array + offset for array in (*self.states, *self.products)), *self.extras]
        cell = self.e.on_arrays(slots)
        for _ in cell.vector_loop(p.cell.unit, 0, p.size, is_aligned=True):
            vectors = [cell.value(term).splat(cell.width) for term in terms]  # all read the old states
            for place, vector in zip(places, vectors, strict=True):
                (place + cell.value(p.cell.unit)).store(vector)

    def _multiply(self, which: int, is_backwards: Val) -> None:
        k, p, tile = self.k, self.p, self.p.tile
        width = bundle_panels(tile) * tile.columns
        bundles, tiles = p.columns[which] // width, quotient(self.rows + tile.rows - 1, tile.rows)
        height = quotient(self.rows + tiles - 1, tiles)
        with k.loop(bundles) as counted, k.loop(0, self.rows, height) as row:
            # Every other step runs backwards, and so starts with the weights that the last one left in cache.
            column = select(is_backwards, bundles - 1 - counted, counted) * width
            left, results = self.operand + row * p.row_floats, self.products[which] + (row * p.row_floats + column)
            weights, count = self.matrices[which] + column * p.size, least(height, self.rows - row)
            _multiply_bundle(k, tile, left, weights, results, count, p.size, p.row_floats)


@subroutine
def _multiply_bundle(
    k: Function, tile: Tile, left: Ptr, weights: Ptr, results: Ptr, count: Int, depth: Int, row_floats: Int
) -> None:
    """Multiplies up to a tile's height of rows by one bundle of panels. A row's sums do not depend on the others."""
    for height in k.switch(k.int(count), range(1, tile.rows + 1)):
        panels = max(SUMS_IN_FLIGHT // (height * tile.vectors), 1)
        places = [(panel, vector * tile.lanes) for panel in range(panels) for vector in range(tile.vectors)]
        with k.loop(0, bundle_panels(tile), panels) as first:
            sums = [[k.var(k.const(0, F32.times(tile.lanes))) for _ in places] for _ in range(height)]
            with k.loop(depth) as at:
                starts = (((first + panel) * depth + at) * tile.columns + column for panel, column in places)
                vectors = [(weights + start).load(tile.lanes) for start in starts]
                for row, own in enumerate(sums):
                    factor = left[row_floats * row + at].splat(tile.lanes)
                    for total, vector in zip(own, vectors, strict=True):
                        total.set(fma(factor, vector, total.get()))
            for row, own in enumerate(sums):
                for total, (panel, column) in zip(own, places, strict=True):
                    (results + (row_floats * row + (first + panel) * tile.columns + column)).store(total.get())
