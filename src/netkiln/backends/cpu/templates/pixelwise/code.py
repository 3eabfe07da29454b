"""Code for the pixelwise template. Its loops, outermost first:

band     some rows by some columns of one image, copied into planes that stay in L2
share    the channels whose sums wait in scratch for the epilogue
turn     for a channels-last result, as many of the pixels as keep those sums in L1
slab     a part of the input channels, where all their planes would not fit
block    the output channels of one register tile, whose weights stay in L1
step     the pixels of one register tile
term     one tap of one input channel

If the source and the result are both channels-first, groups of channels go outside the bands. Each channel's image is
then read and written from its start to its end.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

from netkiln import ir
from netkiln.backends.cpu.llvm.denormals import flushing_denormals
from netkiln.backends.cpu.llvm.emit import Function, Variable
from netkiln.backends.cpu.llvm.sharing import subroutine
from netkiln.backends.cpu.llvm.spans import Span, digits, each_period, each_piece, each_stretch
from netkiln.backends.cpu.llvm.values import (
    F32,
    I32,
    I64,
    LINE,
    U8,
    Int,
    Ptr,
    Truth,
    Val,
    evenly,
    least,
    most,
    parts,
    quotient,
    select,
)
from netkiln.backends.cpu.templates.channelwise.code import combined
from netkiln.backends.cpu.templates.epilogue import finish_row
from netkiln.backends.cpu.templates.expressions import Evaluator
from netkiln.backends.cpu.templates.pixelwise.plan import SOURCE, WEIGHTS, PixelTile, Pixelwise, halo_of, phases_of
from netkiln.backends.cpu.templates.pixelwise.staging import Planes, Source, stage, transpose
from netkiln.backends.cpu.templates.settings import Combine
from netkiln.plan.template import Scheduled
from netkiln.plan.windows import Axis, count_of


def emit_pixelwise(e: Evaluator, kernel: Scheduled, p: Pixelwise) -> None:
    k, work = e.k, _Work(e, kernel, p)
    e.hoist(kernel.store)
    work.find_distances()
    with work.each_band() as (band, output_shares):
        if p.share.slab == p.depth:  # one copy then serves all the outputs
            work.stage(band, first_input=0)
        with k.loop(*output_shares) as share, work.each_turn(band) as turn:
            outputs = Span(0, p.outputs)
            if p.share.outputs < p.outputs:
                outputs = Span(share, share + 1).times(p.share.outputs, p.outputs)
            work.compute(band, outputs, turn)
            if p.channels_last:
                work.finish_channels_last(band, outputs, turn)
            else:
                work.finish_channels_first(band, outputs)


class _Band(NamedTuple):
    """A rectangle of one image's result, in some groups of channels."""

    sample: Int
    slice: Int
    rows: Span
    columns: Span
    first_group: Int


class _Inside(NamedTuple):
    """Which of a plane's rows, or columns, lie inside the image."""

    skipped: Int
    length: Int
    start: Int
    """The place of the first of them in the source, in floats."""


class _Work:
    """Scratch holds the planes of the band, then the planes of sums, and then each term's distance into the planes."""

    def __init__(self, e: Evaluator, kernel: Scheduled, p: Pixelwise) -> None:
        self.e, self.k, self.kernel, self.p = e, e.k, kernel, p
        self.planes = e.scratch.of(F32)
        self.sums = self.planes + p.stage_floats
        self.distances = (self.sums + p.sums_floats).of(I32)
        self.channel_floats = p.planes_per_channel * p.plane

        # All the region's bands have one width, and so one set of distances.
        columns = e.dim(p.axes[3].extent)
        columns = least(columns, e.rows.size * p.pixels_per_row) if p.is_one_row else columns
        self.width = least(evenly(parts(columns, p.lanes), p.widest_band // p.lanes) * p.lanes, columns)
        self.pitch = self.width + halo_of(p.axes[3])

    @contextmanager
    def each_band(self) -> Iterator[tuple[_Band, Span]]:
        """Gives each band of the region, with the shares of its groups' outputs that are in the region."""
        e, k, p = self.e, self.k, self.p
        _, slices, _, columns = p.axes
        with ExitStack() as loops:
            image, own = loops.enter_context(each_period(k, e.rows, e.dim(p.rows_per_image)))
            sample, slice = digits(image, [0, e.dim(slices.extent)])
            groups_first = not (p.channels_last or p.reads_channels_last)
            if groups_first:
                group_share, output_shares = loops.enter_context(each_period(k, e.columns, p.output_shares))
            if p.is_one_row:
                rows, pixels = Span(0, 1), own.times(p.pixels_per_row, e.dim(columns.extent))
            else:
                tallest = quotient(p.band, self.pitch) - halo_of(p.axes[2])
                rows, pixels = loops.enter_context(each_piece(k, own, tallest)), Span(0, e.dim(columns.extent))
            pixels = loops.enter_context(each_stretch(k, pixels, self.width))
            if not groups_first:
                group_share, output_shares = loops.enter_context(each_period(k, e.columns, p.output_shares))
            # A last share that would be short overlaps the one before, and writes the same values again.
            last_start = e.dim(p.groups - p.share.groups)
            first_group = 0 if p.groups == p.share.groups else least(group_share * p.share.groups, last_start)
            yield _Band(sample, slice, rows, pixels, first_group), output_shares

    @contextmanager
    def each_turn(self, band: _Band) -> Iterator[Span]:
        """Gives ranges of places in a plane. Those between one row's end and the next one's start are computed too."""
        places = Span(0, (band.rows.size - 1) * self.pitch + band.columns.size)
        with ExitStack() as loop:
            yield loop.enter_context(each_stretch(self.k, places, self.p.turn)) if self.p.turn else places

    def find_distances(self) -> None:
        """For each term of a slab, how far into the planes its first pixel lies."""
        k, p = self.k, self.p
        _, slices, rows, columns = p.axes
        with k.loop(p.taps) as tap:
            slice_tap, row_tap, column_tap = digits(tap, [slices.taps, rows.taps, columns.taps])
            down, row_phase = digits(row_tap * rows.dilation, [0, rows.step])
            across, column_phase = digits(column_tap * columns.dilation, [0, columns.step])
            plane = (slice_tap * phases_of(rows) + row_phase) * phases_of(columns) + column_phase
            distance = plane * p.plane + down * self.pitch + across
            with k.loop(p.share.slab) as channel:
                self.distances[channel * p.taps + tap] = (channel * self.channel_floats + distance).to(I32)

    def _inside(self, axis: Axis, first_output: Int, count: Int, shift: Int) -> _Inside:
        """For so many places, a step apart, of which the first lies `shift` into the first output's window."""
        e = self.e
        first = first_output * axis.step + shift - e.dim(axis.before)
        skipped: Int = 0
        if axis.before != 0:
            skipped = least(quotient(most(axis.step - 1 - first, 0), axis.step), count)
        # Even with no padding, the last element of some phases may lie past the image's end.
        end = least(quotient(most(e.dim(axis.places or 0) - first + axis.step - 1, 0), axis.step), count)
        return _Inside(skipped, most(end - skipped, 0), (first + skipped * axis.step) * e.dim(axis.stride))

    def stage(self, band: _Band, first_input: Int) -> None:
        """Copies one slab of the band's inputs into the planes."""
        e, k, p = self.e, self.k, self.p
        batch, slices, rows, columns = p.axes
        channel_stride = e.dim(p.channel_stride)
        first_channel = band.first_group * p.depth + first_input
        image = e.buffer(SOURCE, F32) + (e.dim(p.offset) + band.sample * e.dim(batch.stride))
        image += first_channel * channel_stride
        height, width = band.rows.size + halo_of(rows), band.columns.size + halo_of(columns)
        with k.loop(p.planes_per_channel) as plane:
            slice_tap, row_phase, column_phase = digits(plane, [slices.taps, phases_of(rows), phases_of(columns)])
            deep = self._inside(slices, band.slice, 1, slice_tap * slices.dilation)
            down = self._inside(rows, band.rows.start, height, row_phase)
            across = self._inside(columns, band.columns.start, width, column_phase)
            real_rows = select(k.int(deep.length * across.length) > 0, down.length, 0)
            strides = channel_stride, e.dim(rows.stride * rows.step), e.dim(columns.stride * columns.step)
            source = Source(image + (deep.start + down.start + across.start), *strides, real_rows, across.length)
            first = down.skipped * self.pitch + across.skipped
            planes = Planes(self.planes + plane * p.plane, self.channel_floats, self.pitch, first, height * self.pitch)
            stage(k, source, planes, p.share.groups * p.share.slab, p.fill, p.reads_channels_last)

    def compute(self, band: _Band, outputs: Span, turn: Span) -> None:
        p = self.p
        if p.share.slab == p.depth:
            self._add_slab(band, outputs, turn, 0, 0)
            return
        with self.k.loop(0, p.depth, p.share.slab) as first_input:
            staged = least(first_input, p.depth - p.share.slab)  # a short last slab is staged as a whole one
            self.stage(band, staged)
            self._add_slab(band, outputs, turn, first_input, first_input - staged)

    def _add_slab(self, band: _Band, outputs: Span, turn: Span, first_input: Int, skipped: Int) -> None:
        """The slab's first channels are `skipped` if the slab before has added them."""
        k, p, block = self.k, self.p, self.p.tile.outputs
        weighs, padded_outputs = p.combine == "weigh", parts(p.outputs, block) * block
        with flushing_denormals(k, weighs), k.loop(p.share.groups) as group, k.loop(0, outputs.size, block) as output:
            planes = self.planes + (group * (p.share.slab * self.channel_floats) + turn.start)
            weights = None
            if weighs:
                first_row = (band.first_group + group) * padded_outputs + outputs.start + output
                weights = self.e.buffer(WEIGHTS, F32) + (
                    first_row * (p.depth * p.taps) + first_input * (p.taps * block)
                )
            terms = _Terms(planes, self.distances + skipped * p.taps, (p.share.slab - skipped) * p.taps, weights)
            channel = group * p.share.outputs + output
            sums = _Sums(self.sums + channel * p.sums_plane, p.sums_plane, resumes=first_input > 0)
            _sweep(k, (p.combine, p.tile), turn.size, terms, sums, self._results_ahead(band, outputs, turn, channel))

    def _results_ahead(self, band: _Band, outputs: Span, turn: Span, channel: Val) -> _Results:
        e, p = self.e, self.p
        first_channel = band.first_group * p.outputs + outputs.start
        row, column = digits(turn.start, [0, self.pitch])
        place = band.slice, band.rows.start + row, band.columns.start + column
        size = self.kernel.store.value.dtype.itemsize
        if p.channels_last:  # the turn's results are one stretch of memory, of which each channel fetches a part
            coordinates, apart = (band.sample, *place, first_channel), turn.size * size
        else:
            coordinates, apart = (band.sample, first_channel, *place), e.dim(count_of(p.axes[1:])) * size
        with e.scope(dict(zip(self.kernel.coordinates, coordinates, strict=True))):
            return _Results(e.element_address(self.kernel.store).of(U8) + channel * apart, apart)

    def finish_channels_first(self, band: _Band, outputs: Span) -> None:
        k, p = self.k, self.p
        first_channel = band.first_group * p.outputs + outputs.start
        with k.loop(p.share.groups * outputs.size) as channel, k.loop(band.rows.size) as row:
            place = band.sample, first_channel + channel, band.slice, band.rows.start + row
            totals = self.sums + (channel * p.plane + row * self.pitch)
            finish_row(self.e, self.kernel, place, band.columns, totals, p.lanes)

    def finish_channels_last(self, band: _Band, outputs: Span, turn: Span) -> None:
        """Transposes one vector's worth of pixels at a time, so that each has its channels side by side."""
        k, p, lanes, pitch = self.k, self.p, self.p.lanes, self.pitch
        start, count = band.first_group * p.outputs + outputs.start, p.share.groups * outputs.size
        padded = -(-p.share.groups * p.share.outputs // lanes) * lanes
        transposed = k.stack(F32, lanes * padded)
        has_all_channels = isinstance(count, int) and isinstance(start, int)
        is_aligned = (p.groups == 1 or p.outputs % lanes == 0) and p.share.outputs % lanes == 0
        grain = lanes if has_all_channels or is_aligned else 1
        with k.loop(quotient(turn.start, pitch), parts(turn.stop, pitch)) as row:
            # A turn begins and ends anywhere in a row, and the places past the row's width hold nothing of use.
            real = Span(most(turn.start - row * pitch, 0), least(turn.stop - row * pitch, band.columns.size))
            with each_stretch(k, real, lanes) as pixels:
                sums = self.sums + (row * pitch + pixels.start - turn.start)
                transpose(k, sums, p.sums_plane, count, lanes, transposed, padded)
                with k.loop(pixels.size) as pixel:
                    place = band.sample, band.slice, band.rows.start + row, band.columns.start + pixels.start + pixel
                    finish_row(
                        self.e, self.kernel, place, Span(start, start + count), transposed + pixel * padded, grain
                    )


class _Terms(NamedTuple):
    planes: Ptr
    distances: Ptr
    number: Int
    weights: Ptr | None
    """For each term, one for each output of the tile."""


class _Sums(NamedTuple):
    start: Ptr
    plane: Int
    resumes: Truth


class _Results(NamedTuple):
    """Where the epilogue will write, which is fetched meanwhile: a start, and the bytes between the outputs' parts."""

    start: Ptr
    apart: Int


@subroutine
def _sweep(
    k: Function, form: tuple[Combine, PixelTile], pixels: Int, terms: _Terms, sums: _Sums, results: _Results
) -> None:
    """The register tile, over all the pixels of a turn, for one block of output channels."""
    (combine, tile), lanes = form, k.target.lanes
    identity = ir.identity_of("max" if combine == "max" else "sum", ir.F32)
    cells = [(output, vector) for output in range(tile.outputs) for vector in range(tile.vectors)]
    with k.loop(0, pixels, tile.vectors * lanes) as first:
        totals = {cell: k.var(k.const(identity, F32.times(lanes))) for cell in cells}
        for output in range(tile.outputs):
            for offset in range(0, 4 * tile.vectors * lanes, LINE):
                (results.start + (output * results.apart + 4 * first + offset)).prefetch(2, write=True)
        start = terms.planes + first
        with k.loop(terms.number) as term:
            weights = terms.weights and terms.weights + term * tile.outputs
            _add_term(combine, tile, totals, start + terms.distances[term].to(I64), weights)

        places = {cell: sums.start + (cell[0] * sums.plane + first + cell[1] * lanes) for cell in cells}
        with k.when(sums.resumes):
            for cell, total in totals.items():
                total.set(total.get() + places[cell].load(lanes))
        for cell, total in totals.items():
            places[cell].store(total.get())


def _add_term(
    combine: Combine, tile: PixelTile, totals: dict[tuple[int, int], Variable], inputs: Ptr, weights: Ptr | None
) -> None:
    lanes = inputs.address.k.target.lanes
    # The fewer of the two kinds of operand stay in registers, while the others pass through one.
    order = list(totals) if tile.vectors <= tile.outputs else sorted(totals, key=lambda cell: cell[1])
    loaded: dict[int, Val] = {}
    spread: dict[int, Val] = {}
    for output, vector in order:
        if vector not in loaded:
            loaded[vector] = (inputs + vector * lanes).load(lanes)
        if weights is not None and output not in spread:
            spread[output] = weights[output].splat(lanes)
        total = totals[output, vector]
        total.set(combined(combine, total.get(), loaded[vector], spread.get(output)))
