"""The loops round a microkernel's step. Every product, convolution and attention calls them.

panel    one tile's width of the right operand; the rows stay in L1 while they meet each
tap      a part of the depth for which each row starts at an address of its own
step     one row of the panel, which is multiplied into all the tile's sums
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from netkiln.backends.cpu.llvm.emit import Function, Variable
from netkiln.backends.cpu.llvm.sharing import subroutine
from netkiln.backends.cpu.llvm.values import ADDRESS, I64, LINE, U8, Int, Ptr, Truth, Val, select
from netkiln.backends.cpu.micro.decoding import STREAM_DISTANCE
from netkiln.backends.cpu.micro.tile import MAX_ROWS, Tile
from netkiln.ir import Dim

SHORT_TAP = 8
"""With no more steps than this, a loop over them would cost more than their code."""
_UNROLL = 4
_INDEPENDENT_SUMS = 8
"""A multiply-add takes four cycles, and two can start in each."""
_MOST_PANELS_TOGETHER = 4


class Rows(NamedTuple):
    """The left operand. For each tap, the table has MAX_ROWS addresses.

    An odd height above 1 is rounded up, which halves the code. So one more row must be readable, and have room for
    sums.
    """

    height: Int
    table: Ptr
    taps: Int
    steps: Int
    """In each tap."""
    step_bytes: Int
    skipped: Ptr | None = None
    """A row of zeros. A tap at which every row is this one is left out."""


class Panels(NamedTuple):
    """The right operand."""

    first: Ptr
    number: Int = 1
    """How many the rows meet."""
    apart: Int = 0
    """The bytes from one to the next."""
    palette: Ptr | None = None


class Sums(NamedTuple):
    """Where the product goes: rows that are `stride` elements apart, in which the panels lie side by side."""

    start: Ptr
    stride: Int
    resumes: Truth = False
    """Whether it is added to what is there."""


class Ahead(NamedTuple):
    """Memory that is needed soon. Each step fetches a little of it, so the stream from memory never pauses."""

    start: Ptr
    bytes_per_step: Int


class Form(NamedTuple):
    """What is compiled in. All else is an argument, so that most layers share one function."""

    tile: Tile
    heights: tuple[int, ...]
    steps: int | None
    step_bytes: int | None
    has_one_panel: bool


def _form_of(tile: Tile, steps: Dim | Val | None, step_bytes: Int, has_one_panel: bool) -> Form:
    """For tiles of every height."""
    heights = tuple(sorted({1, *range(2, tile.rows, 2), tile.rows}, reverse=True))
    short_steps = steps if isinstance(steps, int) and 0 < steps <= SHORT_TAP and tile.micro.ticks == 1 else None
    near = step_bytes if isinstance(step_bytes, int) and step_bytes <= LINE else None
    return Form(tile, heights, short_steps, near, has_one_panel)


def forms_by_height(tile: Tile, steps: Dim | None, step_bytes: int, most_rows: float) -> list[Form | None]:
    """The forms for one row, for a few, and for a full tile. None stands for one that so few rows never need.

    Only a full tile has its steps compiled in, so layers of any depth share the other two.
    """
    # Coded weights are always met a panel at a time.
    every = _form_of(tile, steps, step_bytes, has_one_panel=bool(tile.header_bytes))
    single, few = (every._replace(heights=heights, steps=None) for heights in ((1,), every.heights[1:-1]))
    may_be_full = most_rows + (most_rows > 1) >= tile.rows  # an odd height is rounded up
    full = every._replace(heights=(tile.rows,))
    return [single, few if most_rows > 1 and few.heights else None, full if may_be_full else None]


def form_number(k: Function, tile: Tile, height: Int) -> Val:
    """Which of the `forms_by_height` multiplies so many rows."""
    count = k.int(height)
    least_full = tile.rows - 1 | 1  # an odd height is rounded up
    return select(count == 1, 0, select(count >= least_full, 2, 1))


@subroutine
def multiply(k: Function, form: Form, rows: Rows, panels: Panels, sums: Sums, ahead: Ahead | None) -> None:
    rows = rows._replace(steps=form.steps or rows.steps, step_bytes=form.step_bytes or rows.step_bytes)
    panels = panels._replace(number=1) if form.has_one_panel else panels
    heights: Iterable[int] = form.heights
    if len(form.heights) > 1:
        count = k.int(rows.height)
        heights = k.switch(select((count == 1) | (count == form.tile.rows), count, count + 1 & -2), form.heights)
    for height in heights:
        _Multiplication(k, form.tile, height, rows, panels, ahead).store_to(sums)


class _Multiplication:
    """The code for a tile of one height."""

    def __init__(self, k: Function, tile: Tile, height: int, rows: Rows, panels: Panels, ahead: Ahead | None) -> None:
        self.k, self.tile, self.height, self.rows, self.panels, self.ahead = k, tile, height, rows, panels, ahead
        self.fetched = k.var((panels.first if ahead is None else ahead.start).address)

    def store_to(self, sums: Sums) -> None:
        k, tile = self.k, self.tile
        for start, stop, together in self._runs_of_panels():
            with k.loop(start, stop, together) as first:
                totals = tile.micro.new_totals(k, tile, tile.micro.held_rows(self.height) * together * tile.vectors)
                self._accumulate(totals, first, together)
                totals = tile.micro.in_rows(totals, self.height)
                starts = [sums.start + (row * sums.stride + first * tile.columns) for row in range(self.height)]
                places = [start + at for start in starts for at in range(0, together * tile.columns, tile.lanes)]
                with k.when(sums.resumes):  # added last, since short sums round less
                    for place, total in zip(places, totals, strict=True):
                        total.set(total.get() + place.load(tile.lanes))
                for place, total in zip(places, totals, strict=True):
                    place.store(total.get())

    def _runs_of_panels(self) -> list[tuple[Int, Int, int]]:
        """One or two rows have too few sums to keep the multipliers busy, so they meet several panels together."""
        tile, count = self.tile, self.panels.number
        wanted = _INDEPENDENT_SUMS // (self.height * tile.vectors)
        together = min(wanted, tile.rows // self.height, _MOST_PANELS_TOGETHER)
        if together <= 1 or self.height > 2 or tile.micro.ticks > 1 or isinstance(count, int):
            return [(0, count, 1)]
        whole = count - count % together
        return [(0, whole, together), (whole, count, 1)]

    def _runs_of_steps(self) -> list[tuple[Int, Int, int]]:
        """Only a tile of full height runs often enough to be worth unrolling."""
        steps = self.rows.steps
        if self.height < self.tile.rows or self.tile.micro.ticks > 1:
            return [(0, steps, 1)]
        if isinstance(steps, int):
            return [(0, steps, steps)]
        whole = steps & -_UNROLL
        return [(0, whole, _UNROLL), (whole, steps, 1)]

    def _accumulate(self, totals: Sequence[Variable], first_panel: Int, together: int) -> None:
        k, tile, rows, panels = self.k, self.tile, self.rows, self.panels
        cursor = k.var((panels.first + first_panel * panels.apart).address)
        with k.loop(rows.taps) as tap_number:
            addresses = rows.table + tap_number * MAX_ROWS
            starts = [Ptr(addresses[row].to(ADDRESS), U8) for row in range(self.height)]
            header = Ptr(cursor.get(), U8)
            tap = tile.micro.start_tap(tile, totals, header, panels.palette)
            is_needed = self._has_real_rows(addresses)
            passed = 0 if isinstance(is_needed, bool) else select(is_needed, 0, k.int(rows.steps * tile.step_bytes))
            cursor.set((header + (passed + tile.header_bytes)).address)
            for start, stop, unrolled in self._runs_of_steps():
                with k.when(is_needed), k.loop(start, stop, unrolled) as first_step:
                    weights = Ptr(cursor.get(), U8)
                    for step in range(unrolled):
                        offset = (first_step + step) * rows.step_bytes
                        if k.target.is_arm64 and not isinstance(rows.step_bytes, int):
                            offset = k.opaque(offset)  # or LLVM keeps a pointer for each row in each step
                        places = [weights + (step * tile.step_bytes + nth * panels.apart) for nth in range(together)]
                        tap.step([row + offset for row in starts], places, first_step + step)
                        self._fetch_ahead(places)
                    cursor.set((weights + unrolled * tile.step_bytes).address)
            if tile.header_bytes:
                tap.finish([row + rows.steps * rows.step_bytes for row in starts])

    def _has_real_rows(self, addresses: Ptr) -> Truth:
        if self.rows.skipped is None:
            return True
        is_real: Val = addresses.load(MAX_ROWS) != self.rows.skipped.address.to(I64)
        return (is_real & (self.k.vector(range(MAX_ROWS), I64) < self.height)).any()

    def _fetch_ahead(self, weights: Sequence[Ptr]) -> None:
        tile = self.tile
        if self.ahead is None:
            return
        if self.height == 1 or len(weights) > 1 or (self.height < tile.rows and tile.step_bytes > 4 * LINE):
            # So few rows use the weights as fast as memory gives them, so it is these very streams that must run ahead.
            distance = STREAM_DISTANCE if len(weights) == 1 else len(weights) * self.panels.apart
            for stream in weights:
                for line in range(0, tile.step_bytes + tile.header_bytes, LINE):
                    (stream + (distance + line)).prefetch(2)
            return
        place = Ptr(self.fetched.get(), U8)
        place.prefetch(2)
        if tile.step_bytes > 2 * LINE:  # a step's share may then be more than a line
            (place + (self.ahead.bytes_per_step >> 1)).prefetch(2)
        self.fetched.set((place + self.ahead.bytes_per_step).address)
