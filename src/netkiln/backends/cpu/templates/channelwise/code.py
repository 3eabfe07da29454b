"""Code for depthwise convolutions and pools on channels-last data. Its loops, outermost first:

line     one line of the result
turn     some runs of that line, whose sums wait in L1 for the epilogue
run      neighbouring pixels, which share most of what they load
vector   one vector of channels, whose sums for the whole run stay in registers
window line   its taps are unrolled
"""

from __future__ import annotations

from typing import NamedTuple

from netkiln import ir
from netkiln.backends.cpu.llvm import scalar
from netkiln.backends.cpu.llvm.denormals import flushing_denormals
from netkiln.backends.cpu.llvm.emit import Function, Variable
from netkiln.backends.cpu.llvm.sharing import subroutine
from netkiln.backends.cpu.llvm.spans import Span, each_period, each_stretch
from netkiln.backends.cpu.llvm.values import (
    ADDRESS,
    BIT,
    F32,
    I32,
    I64,
    LINE,
    U8,
    Int,
    Ptr,
    Val,
    fma,
    least,
    most,
    parts,
    quotient,
    select,
)
from netkiln.backends.cpu.micro.tile import Microkernel
from netkiln.backends.cpu.templates.calls import Call, Passed
from netkiln.backends.cpu.templates.channelwise.plan import (
    PADDING,
    SOURCE,
    TURN_BYTES,
    VECTORS_PER_COLUMN,
    WEIGHTS,
    Channelwise,
    table_piece,
    table_width,
)
from netkiln.backends.cpu.templates.channelwise.quads import interleaved, lines_together
from netkiln.backends.cpu.templates.epilogue import Block, Epilogue, pass_epilogue
from netkiln.backends.cpu.templates.rows import Walk, fill_table, first_taps, pass_axis
from netkiln.backends.cpu.templates.settings import Combine
from netkiln.plan.template import Scheduled
from netkiln.plan.windows import taps_of

_MOST_FETCHES = 32
_ROOM_IN_L1 = 24 << 10


def combined(combine: Combine, total: Val, x: Val, weight: Val | None) -> Val:
    if weight is not None:
        return fma(x, weight, total)
    return total + x if combine == "sum" else scalar.apply_map(ir.Max(), [ir.F32, ir.F32], [total, x])


class _Run(NamedTuple):
    """What shapes the innermost loops."""

    combine: Combine
    pixels: int
    taps: int
    step: int
    dilation: int
    """Those three are along the run."""
    new_lines: int
    """How many lines of the window no earlier line of the result has read."""
    is_masked: bool
    """Whether all the channels fill less than one vector."""
    overlaps: bool
    """Whether the last vector is moved back to end with the channels, which is quicker than a mask."""
    overflows_l1: bool
    quads: Microkernel | None
    lines_together: int
    """How many lines of the window one multiplication takes."""

    @property
    def columns(self) -> list[int]:
        """Those of the source that it reads, counted from the first."""
        pixels, taps = range(self.pixels), range(self.taps)
        return sorted({pixel * self.step + tap * self.dilation for pixel in pixels for tap in taps})

    @property
    def table_width(self) -> int:
        return table_width(len(self.columns))


class _Layer(NamedTuple):
    """A `Channelwise` in generated code. Its Python values are compiled in, and the rest are the call's arguments."""

    table_piece: int
    table_width: Int
    columns: Ptr
    """The run's, with the last one repeated to fill a line of the table."""
    last_column: Int
    pixels: Int
    compute_run: Passed
    source: Ptr
    offset: Int
    padding: Ptr
    weighs: Val
    weights: Ptr
    """A pool has none, and never reads these."""
    outer: tuple[Walk, ...]
    """The axes that number the lines of the result."""
    along: Walk
    """The last axis. Its taps are left to the run."""
    runs: Int
    window_lines: Int
    channels: Int
    table_bytes: Int
    epilogue: Epilogue


def emit_channelwise(call: Call, kernel: Scheduled, p: Channelwise) -> None:
    *outer, last = p.axes
    element, window_lines = scalar.storage_type(p.source_dtype), taps_of(outer)
    new_lines = min(outer[-1].step, outer[-1].taps)
    together = 1 if p.quads is None else lines_together(window_lines)
    ends = p.channels < p.lanes, p.channels > p.lanes and p.channels % p.lanes != 0
    run = _Run(p.combine, p.pixels, last.taps, last.step, last.dilation, new_lines, *ends, False, p.quads, together)
    read_bytes = window_lines * len(run.columns) * p.channels * element.bits // 8
    # Every column is checked against the edge, padded or not, since the last run may reach past the end.
    extent, stride, before, length = map(call.word, (last.extent, last.stride, last.before, last.places or 0))
    layer = _Layer(
        table_piece=table_piece(len(run.columns)),
        table_width=call.word(run.table_width),
        columns=call.pass_table(run.columns + run.columns[-1:] * (run.table_width - len(run.columns))),
        last_column=call.word(run.columns[-1]),
        pixels=call.word(run.pixels),
        compute_run=call.pass_subroutine(_compute_run, run._replace(overflows_l1=read_bytes > _ROOM_IN_L1)),
        source=call.buffer(SOURCE, element),
        offset=call.word(p.offset),
        padding=call.buffer(PADDING, element),
        weighs=call.word(int(p.combine == "weigh" and p.quads is None)),
        weights=call.buffer(WEIGHTS, F32),
        outer=tuple(pass_axis(call, axis) for axis in outer),
        along=Walk(extent, stride, step=call.word(last.step), before=before, length=length),
        runs=call.word(p.runs.extent),
        window_lines=call.word(window_lines),
        channels=call.word(p.channels),
        table_bytes=call.word(p.table_bytes),
        epilogue=pass_epilogue(call, kernel, row_axis=1, grain=VECTORS_PER_COLUMN * p.lanes),
    )
    call.continue_with(_compute_region, layer)


def _compute_region(call: Call, layer: _Layer) -> None:
    k, lanes = call.k, call.k.target.lanes
    # A last vector that is moved back may start before the region's channels, so each pixel has room for that.
    sums = (call.scratch + layer.table_bytes).of(F32) + lanes
    channels = call.columns.times(VECTORS_PER_COLUMN * lanes, layer.channels)
    pixel_floats = (channels.size + (lanes - 1) & -lanes) + select(k.int(channels.size) < lanes, lanes, 0)
    runs_in_turn = most(quotient(TURN_BYTES // 4, layer.pixels * pixel_floats), 1)
    with each_period(k, call.rows, layer.runs) as (line, runs):
        starts = first_taps(layer.outer, line)
        table = _Table(call, layer, starts)
        with each_stretch(k, runs, runs_in_turn) as turn:
            with flushing_denormals(k, layer.weighs), k.loop(turn.start, turn.stop) as number:
                first_column = layer.along.first_tap(number * layer.pixels)
                table.move_to(first_column)
                own_sums = _Sums(sums + (number - turn.start) * layer.pixels * pixel_floats, pixel_floats)
                window = _Window(table.addresses, layer.window_lines, layer.weights)
                call.run(layer.compute_run, window, channels, own_sums, _next_run(layer, starts, first_column))
            pixels = turn.times(layer.pixels, layer.along.extent)
            layer.epilogue.finish(Block(pixels.start, pixels.size, channels, (line,)), sums, pixel_floats)


class _Table:
    """The addresses that a run reads, as the runs of one line go by."""

    def __init__(self, call: Call, layer: _Layer, starts: list[Int]) -> None:
        self.k, self.layer, self.starts, self.addresses = call.k, layer, starts, call.scratch.of(I64)
        self._was_inside = call.k.var(call.k.const(False, BIT))

    def move_to(self, first_column: Int) -> None:
        k, layer, width, piece = self.k, self.layer, self.layer.table_width, self.layer.table_piece
        assert layer.along.length is not None
        is_inside = (k.int(first_column) >= 0) & (k.int(first_column + layer.last_column) < layer.along.length)
        with k.when(is_inside & self._was_inside.get()) as otherwise:
            # Away from the edges, every line that is not padding just moves along, which is much less work.
            distance = layer.pixels * layer.along.step * layer.along.stride * (layer.source.element.bits // 8)
            with k.loop(0, layer.window_lines * width, piece) as first:
                entries = self.addresses + first
                is_padding = entries[0] == layer.padding.address.to(I64)
                entries.store(entries.load(piece) + select(is_padding, 0, k.int(distance)))
            otherwise()
            axes, source = [*layer.outer, layer.along], layer.source + layer.offset
            with k.loop(0, width, piece) as first:
                places = [*self.starts, (layer.columns + first).load(piece) + first_column]
                fill_table(self.addresses + first, axes, places, source, layer.padding, pitch=width)
        self._was_inside.set(is_inside)


class _Window(NamedTuple):
    table: Ptr
    """For each line of the window, the address of each column that the run reads."""
    lines: Int
    weights: Ptr


class _Sums(NamedTuple):
    start: Ptr
    pixel_floats: Int


class _NextRun(NamedTuple):
    """What the next run will be the first to read."""

    start: Ptr
    """In the last line of its window."""
    line_stride: Int


def _next_run(layer: _Layer, starts: list[Int], first_column: Int) -> _NextRun:
    start = layer.source + (layer.offset + (first_column + layer.last_column + 1) * layer.along.stride)
    for first_tap, axis in zip(starts, layer.outer, strict=True):
        start += (first_tap + (axis.taps - 1) * axis.dilation) * axis.stride
    return _NextRun(start, layer.outer[-1].stride * layer.outer[-1].dilation)


@subroutine
def _compute_run(k: Function, run: _Run, window: _Window, channels: Span, sums: _Sums, following: _NextRun) -> None:
    lanes, element = k.target.lanes, following.start.element
    identity = ir.identity_of("max" if run.combine == "max" else "sum", ir.F32)
    word = F32 if run.quads is None else I32
    stacks = parts(window.lines, run.lines_together) if run.lines_together > 1 else window.lines
    with k.loop(channels.start, channels.stop, lanes) as channel:
        mask = k.first_lanes(channels.stop - channel, lanes) if run.is_masked else None
        first = least(channel, channels.stop - lanes) if run.overlaps else channel
        totals = [k.var(k.const(identity, word.times(lanes))) for _ in range(run.pixels)]
        _fetch_share(run, following, channel)
        with k.loop(stacks) as stack:
            # A last stack that is short repeats the window's last line, with weights of zero.
            top = stack * run.lines_together
            lines = [top, *(least(top + nth, window.lines - 1) for nth in range(1, run.lines_together))]
            tables = [window.table + line * run.table_width for line in lines]
            weights = None
            if run.combine == "weigh":
                weights = window.weights.of(word) + (channel * stacks + stack * lanes) * run.taps
            loaded: dict[int, Val] = {}
            for at, column in enumerate(run.columns):
                places = [Ptr(addresses[at].to(ADDRESS), element) + first for addresses in tables]
                for place in places if run.overflows_l1 else ():  # the next vectors of channels would each wait for L2
                    (place.of(U8) + LINE).prefetch(1)
                x = _operand(run, [place.load(lanes, mask) for place in places])
                _add_column(run, totals, column, x, weights, loaded)
        for pixel, total in enumerate(totals):
            (sums.start + (pixel * sums.pixel_floats + first - channels.start)).store(total.get())


def _operand(run: _Run, lines: list[Val]) -> Val:
    """One column of the source, as the multiplication takes it."""
    if run.quads is None:
        return lines[0].to(F32)
    quads = interleaved(lines)
    # The other type of byte has the same numbers, moved by 128. The zero point makes up for that.
    return quads if lines[0].ty.kind == scalar.storage_type(run.quads.left).kind else quads ^ 0x80808080


def _add_column(
    run: _Run, totals: list[Variable], column: int, x: Val, weights: Ptr | None, loaded: dict[int, Val]
) -> None:
    """Adds one column of the source to every pixel whose window has it. `loaded` keeps each tap's weights."""
    for tap in range(run.taps):
        pixel, between = divmod(column - tap * run.dilation, run.step)
        if between or not 0 <= pixel < run.pixels:
            continue
        if weights is not None and tap not in loaded:
            loaded[tap] = (weights + tap * x.ty.lanes).load(x.ty.lanes)
        total = totals[pixel]
        if run.quads is None:
            total.set(combined(run.combine, total.get(), x, loaded.get(tap)))
        else:
            total.set(run.quads.multiply_add(x, loaded[tap], total.get()))


def _fetch_share(run: _Run, following: _NextRun, channel: Val) -> None:
    """Each vector of channels fetches its share of the next run's new pixels, so that memory is never waited for."""
    pixels, element_bytes = run.pixels * run.step, following.start.element.bits // 8
    share_bytes = pixels * channel.k.target.lanes * element_bytes
    fetches = [(line, offset) for line in range(run.new_lines) for offset in range(0, share_bytes, LINE)]
    for line, offset in fetches[:_MOST_FETCHES]:
        share = following.start + (channel * pixels - line * following.line_stride)
        (share.of(U8) + offset).prefetch(2)
