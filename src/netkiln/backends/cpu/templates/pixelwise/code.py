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

import struct
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

from netkiln import ir
from netkiln.backends.cpu.llvm import scalar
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
from netkiln.backends.cpu.templates.calls import Call, Passed
from netkiln.backends.cpu.templates.channelwise.code import combined
from netkiln.backends.cpu.templates.epilogue import Block, Epilogue, pass_epilogue
from netkiln.backends.cpu.templates.pixelwise.plan import (
    PLANE_WORDS,
    SOURCE,
    WEIGHTS,
    PixelTile,
    Pixelwise,
    halo_of,
    phases_of,
)
from netkiln.backends.cpu.templates.pixelwise.staging import (
    Planes,
    Source,
    stage_channels_first,
    stage_channels_last,
    transpose,
)
from netkiln.backends.cpu.templates.settings import Combine
from netkiln.plan.loops import SHORT_STRIDE
from netkiln.plan.template import Scheduled
from netkiln.plan.windows import Axis

_ENDLESS = 2**48
"""More than there is of anything, for a loop that should run once."""
_ROW_AXIS = 3
"""The coordinate along which a block of the epilogue has its rows: the image's rows, or channels-last its columns."""


class _Axis(NamedTuple):
    """A spatial `Axis` in generated code."""

    extent: Int
    stride: Int
    taps: Int
    step: Int
    dilation: Int
    before: Int
    places: Int
    phases: Int
    """How many planes it takes. Each tap of the slices has its own."""
    halo: Int


class _Layer(NamedTuple):
    """A `Pixelwise` in generated code. It is all arguments, so one function serves every layer."""

    channels_last: Val
    outer_shares: Int
    """So many shares go outside the bands at a time."""
    source: Ptr
    offset: Int
    sample_stride: Int
    channel_stride: Int
    axes: tuple[_Axis, ...]
    """The slices, the rows and the columns."""
    fill_bits: Val
    weighs: Val
    weights: Ptr
    """A pool has none, and never reads these."""
    depth: Int
    outputs: Int
    padded_outputs: Int
    block: Int
    """The outputs of a register tile."""
    share_groups: Int
    share_outputs: Int
    slab: Int
    output_shares: Int
    last_first_group: Int
    rows_per_image: Int
    pixels_per_row: Val
    """0 unless the image is one row."""
    band: Int
    widest_vectors: Int
    turn: Int
    plane: Int
    sums_plane: Int
    stage_floats: Int
    sums_floats: Int
    transposed_floats: Int
    padded_channels: Int
    pixels_transposed: Int
    result: Ptr
    result_offset: Int
    result_strides: tuple[Int, ...]
    """Those two are in bytes, and serve only to fetch ahead. The channels' stride is the last."""
    stage: Passed
    sweep: Passed
    transpose: Passed
    epilogue: Epilogue


def emit_pixelwise(call: Call, kernel: Scheduled, p: Pixelwise) -> None:
    word, (batch, slices, rows, columns) = call.word, p.axes
    place, size = kernel.store.index, kernel.store.value.dtype.itemsize
    sample, *others = kernel.coordinates
    coordinates = kernel.coordinates if p.channels_last else (sample, *others[1:], others[0])
    phases = (slices, slices.taps), (rows, phases_of(rows)), (columns, phases_of(columns))
    layer = _Layer(
        channels_last=word(int(p.channels_last)),
        outer_shares=word(_ENDLESS if p.channels_last or p.reads_channels_last else p.output_shares),
        source=call.buffer(SOURCE, scalar.storage_type(p.source_dtype)),
        offset=word(p.offset),
        sample_stride=word(batch.stride),
        channel_stride=word(p.channel_stride),
        axes=tuple(_pass_axis(call, axis, count) for axis, count in phases),
        fill_bits=word(int.from_bytes(struct.pack("<f", p.fill), "little")),
        weighs=word(int(p.combine == "weigh")),
        weights=call.buffer(WEIGHTS, F32),
        depth=word(p.depth),
        outputs=word(p.outputs),
        padded_outputs=word(p.outputs + -p.outputs % p.tile.outputs),
        block=word(p.tile.outputs),
        share_groups=word(p.share.groups),
        share_outputs=word(p.share.outputs),
        slab=word(p.share.slab),
        output_shares=word(p.output_shares),
        last_first_group=word(p.groups - p.share.groups),
        rows_per_image=word(p.rows_per_image),
        pixels_per_row=word(p.pixels_per_row if p.is_one_row else 0),
        band=word(p.band),
        widest_vectors=word(p.widest_band // p.lanes),
        turn=word(p.turn or _ENDLESS),
        plane=word(p.plane),
        sums_plane=word(p.sums_plane),
        stage_floats=word(p.stage_floats),
        sums_floats=word(p.sums_floats),
        transposed_floats=word(p.transposed_floats),
        padded_channels=word(p.padded_channels),
        pixels_transposed=word(p.pixels_transposed),
        result=call.buffer(kernel.store.slot, U8),
        result_offset=word(place.offset * size),
        result_strides=tuple(word((place.stride(var) or 0) * size) for var in coordinates),
        stage=_pass_staging(call, p),
        sweep=call.pass_subroutine(_sweep, (p.combine, p.tile)),
        transpose=call.pass_subroutine(_transpose_sums, p.padded_channels if p.channels_last else None),
        epilogue=pass_epilogue(call, kernel, _ROW_AXIS, _grain_of(p)),
    )
    call.continue_with(_compute_region, layer)


def _pass_axis(call: Call, axis: Axis, phases: int) -> _Axis:
    window = axis.taps, axis.step, axis.dilation, axis.before, axis.places or 0
    return _Axis(*map(call.word, (axis.extent, axis.stride, *window, phases, halo_of(axis))))


def _pass_staging(call: Call, p: Pixelwise) -> Passed:
    if p.reads_channels_last:
        return call.pass_subroutine(stage_channels_last, p.share.groups * p.share.slab)
    distance = p.axes[3].stride * p.axes[3].step
    short_stride = distance if isinstance(distance, int) and 0 < distance <= SHORT_STRIDE else 0
    return call.pass_subroutine(stage_channels_first, short_stride)


def _grain_of(p: Pixelwise) -> int:
    """Of the stretches of the last coordinate that the epilogue is given."""
    has_all_channels = p.groups == p.share.groups and p.outputs == p.share.outputs
    is_aligned = (p.groups == 1 or p.outputs % p.lanes == 0) and p.share.outputs % p.lanes == 0
    return p.lanes if not p.channels_last or has_all_channels or is_aligned else 1


def _compute_region(call: Call, layer: _Layer) -> None:
    k, work = call.k, _Work(call, layer)
    work.describe_planes()
    work.find_distances()
    with work.each_band() as (band, output_shares), k.loop(*output_shares) as share, work.each_turn(band) as turn:
        outputs = Span(share, share + 1).times(layer.share_outputs, layer.outputs)
        with k.loop(0, layer.depth, layer.slab) as first_input:
            staged = least(first_input, layer.depth - layer.slab)  # a short last slab is staged as a whole one
            # If the slab is the whole depth, one copy serves all the band's shares and turns.
            with k.when((share == output_shares.start) & (k.int(turn.start) == 0) | (layer.slab < layer.depth)):
                work.stage(band, staged)
            work.add_slab(band, outputs, turn, first_input, skipped=first_input - staged)
        with k.when(layer.channels_last != 0) as otherwise:
            work.finish_channels_last(band, outputs, turn)
            otherwise()
            work.finish_channels_first(band, outputs)


class _Band(NamedTuple):
    """A rectangle of one image's result, in some groups of channels."""

    sample: Int
    slice: Int
    rows: Span
    columns: Span
    first_group: Int


class _Work:
    """Scratch holds the band's planes, the planes of sums, some sums transposed, and then two tables."""

    def __init__(self, call: Call, layer: _Layer) -> None:
        self.call, self.k, self.layer = call, call.k, layer
        (slices, rows, columns), lanes = layer.axes, call.k.target.lanes
        self.taps = slices.taps * rows.taps * columns.taps
        self.planes_per_channel = slices.phases * rows.phases * columns.phases
        self.channel_floats = self.planes_per_channel * layer.plane
        self.planes = call.scratch.of(F32)
        self.sums = self.planes + layer.stage_floats
        self.transposed = self.sums + layer.sums_floats
        self.records = (self.transposed + layer.transposed_floats).of(I64)
        self.distances = (self.records + self.planes_per_channel * PLANE_WORDS).of(I32)

        # All the region's bands have one width, and so one set of distances.
        self.is_one_row = layer.pixels_per_row != 0
        width = select(self.is_one_row, least(columns.extent, call.rows.size * layer.pixels_per_row), columns.extent)
        self.width = least(evenly(parts(width, lanes), layer.widest_vectors) * lanes, width)
        self.pitch = self.width + columns.halo

    @contextmanager
    def each_band(self) -> Iterator[tuple[_Band, Span]]:
        """Gives each band of the region, with the shares of its groups' outputs that are in the region."""
        call, k, layer, is_one_row = self.call, self.k, self.layer, self.is_one_row
        slices, rows, columns = layer.axes
        tallest = most(quotient(layer.band, most(self.pitch, 1)) - rows.halo, 1)
        with ExitStack() as loops:
            image, own = loops.enter_context(each_period(k, call.rows, layer.rows_per_image))
            sample, slice = digits(image, [0, slices.extent])
            # The rows of the work are the image's, unless it has only one. They are then runs of its pixels.
            run = own.times(layer.pixels_per_row, columns.extent)
            own_rows = Span(select(is_one_row, 0, own.start), select(is_one_row, 1, own.stop))
            own_columns = Span(run.start, select(is_one_row, run.stop, columns.extent))
            outer, shares = loops.enter_context(each_period(k, call.columns, layer.outer_shares))
            shares = Span(*(outer * layer.outer_shares + share for share in shares))
            band_rows = loops.enter_context(each_piece(k, own_rows, tallest))
            band_columns = loops.enter_context(each_stretch(k, own_columns, self.width))
            group_share, output_shares = loops.enter_context(each_period(k, shares, layer.output_shares))
            # A last share that would be short overlaps the one before, and writes the same values again.
            first_group = least(group_share * layer.share_groups, layer.last_first_group)
            yield _Band(sample, slice, band_rows, band_columns, first_group), output_shares

    @contextmanager
    def each_turn(self, band: _Band) -> Iterator[Span]:
        """Gives ranges of places in a plane. Those between one row's end and the next one's start are computed too."""
        places = Span(0, (band.rows.size - 1) * self.pitch + band.columns.size)
        with each_stretch(self.k, places, self.layer.turn) as turn:
            yield turn

    def describe_planes(self) -> None:
        """Writes a record for each of a channel's planes, which spares every band the divisions by the steps.

        It has the first and the end of the positions that lie inside the image, for each axis. Its last word is the
        place in the source that the positions count from.
        """
        k, axes = self.k, self.layer.axes
        with k.loop(self.planes_per_channel) as plane:
            slice_tap, *phases = digits(plane, [axis.phases for axis in axes])
            record = self.records + plane * PLANE_WORDS
            origin: Int = 0
            for nth, (axis, shift) in enumerate(zip(axes, (slice_tap * axes[0].dilation, *phases), strict=True)):
                rounded_up = axis.before - shift + axis.step - 1
                record[2 * nth] = quotient(most(rounded_up, 0), axis.step)
                # Even with no padding, the last element of some phases may lie past the image's end.
                record[2 * nth + 1] = quotient(most(rounded_up + axis.places, 0), axis.step)
                origin += (shift - axis.before) * axis.stride
            record[PLANE_WORDS - 1] = origin

    def find_distances(self) -> None:
        """For each term of a slab, how far into the planes its first pixel lies."""
        k, layer, (slices, rows, columns) = self.k, self.layer, self.layer.axes
        with k.loop(slices.taps) as slice_tap, k.loop(rows.taps) as row_tap:
            down, row_phase = digits(row_tap * rows.dilation, [0, rows.step])
            with k.loop(columns.taps) as column_tap:
                across, column_phase = digits(column_tap * columns.dilation, [0, columns.step])
                plane = (slice_tap * rows.phases + row_phase) * columns.phases + column_phase
                distance = plane * layer.plane + down * self.pitch + across
                tap = (slice_tap * rows.taps + row_tap) * columns.taps + column_tap
                with k.loop(layer.slab) as channel:
                    self.distances[channel * self.taps + tap] = (channel * self.channel_floats + distance).to(I32)

    def stage(self, band: _Band, first_input: Int) -> None:
        """Copies one slab of the band's inputs into the planes."""
        k, layer, (_, rows, columns) = self.k, self.layer, self.layer.axes
        first_channel = band.first_group * layer.depth + first_input
        image = layer.source + (layer.offset + band.sample * layer.sample_stride + first_channel * layer.channel_stride)
        height = band.rows.size + rows.halo
        wanted = (band.slice, 1), (band.rows.start, height), (band.columns.start, band.columns.size + columns.halo)
        with k.loop(self.planes_per_channel) as plane:
            record = self.records + plane * PLANE_WORDS
            start, inside = image + record[PLANE_WORDS - 1], []
            for nth, (axis, (first, count)) in enumerate(zip(layer.axes, wanted, strict=True)):
                skipped = least(most(record[2 * nth] - first, 0), count)
                inside.append(Span(skipped, most(least(record[2 * nth + 1] - first, count), skipped)))
                start += (first + skipped) * (axis.step * axis.stride)
            deep, down, across = inside
            real_rows = select(k.int(deep.size * across.size) > 0, down.size, 0)
            strides = layer.channel_stride, rows.step * rows.stride, columns.step * columns.stride
            source = Source(start, *strides, real_rows, across.size)
            place = down.start * self.pitch + across.start
            planes = Planes(
                self.planes + plane * layer.plane, self.channel_floats, self.pitch, place, height * self.pitch
            )
            padding = layer.fill_bits.to(I32).bits_as(F32)
            self.call.run(layer.stage, source, planes, layer.share_groups * layer.slab, padding)

    def add_slab(self, band: _Band, outputs: Span, turn: Span, first_input: Val, skipped: Int) -> None:
        """The slab's first channels are `skipped` if the slab before has added them."""
        k, layer, taps = self.k, self.layer, self.taps
        results = self._results_ahead(band, outputs, turn)
        with (
            flushing_denormals(k, layer.weighs),
            k.loop(layer.share_groups) as group,
            k.loop(0, outputs.size, layer.block) as output,
        ):
            planes = self.planes + (group * (layer.slab * self.channel_floats) + turn.start)
            first_row = (band.first_group + group) * layer.padded_outputs + outputs.start + output
            weights = layer.weights + (first_row * layer.depth + first_input * layer.block) * taps
            terms = _Terms(planes, self.distances + skipped * taps, (layer.slab - skipped) * taps, weights)
            channel = group * layer.share_outputs + output
            sums = _Sums(self.sums + channel * layer.sums_plane, layer.sums_plane, resumes=first_input > 0)
            own_results = results._replace(start=results.start + channel * results.apart)
            self.call.run(layer.sweep, turn.size, terms, sums, own_results)

    def _results_ahead(self, band: _Band, outputs: Span, turn: Span) -> _Results:
        """For the share's first channel."""
        layer = self.layer
        row, column = digits(turn.start, [0, self.pitch])
        first_channel = band.first_group * layer.outputs + outputs.start
        place = band.sample, band.slice, band.rows.start + row, band.columns.start + column, first_channel
        strides = zip(place, layer.result_strides, strict=True)
        offset = sum((at * stride for at, stride in strides), layer.result_offset)
        # With channels last, the turn's results are one stretch of memory, of which each channel fetches a part.
        apart = layer.result_strides[-1] * select(layer.channels_last != 0, turn.size, 1)
        return _Results(layer.result + offset, apart)

    def finish_channels_first(self, band: _Band, outputs: Span) -> None:
        layer = self.layer
        first_channel = band.first_group * layer.outputs + outputs.start
        with self.k.loop(layer.share_groups * outputs.size) as channel:
            others = band.sample, first_channel + channel, band.slice
            block = Block(band.rows.start, band.rows.size, band.columns, others)
            layer.epilogue.finish(block, self.sums + channel * layer.plane, self.pitch)

    def finish_channels_last(self, band: _Band, outputs: Span, turn: Span) -> None:
        """Transposes some pixels at a time, so that each has its channels side by side."""
        k, layer, pitch = self.k, self.layer, self.pitch
        start, count = band.first_group * layer.outputs + outputs.start, layer.share_groups * outputs.size
        with k.loop(quotient(turn.start, pitch), parts(turn.stop, pitch)) as row:
            # A turn begins and ends anywhere in a row, and the places past the row's width hold nothing of use.
            real = Span(most(turn.start - row * pitch, 0), least(turn.stop - row * pitch, band.columns.size))
            with each_stretch(k, real, layer.pixels_transposed) as pixels:
                sums = self.sums + (row * pitch + pixels.start - turn.start)
                self.call.run(layer.transpose, sums, layer.sums_plane, count, pixels.size, self.transposed)
                others = band.sample, band.slice, band.rows.start + row
                block = Block(band.columns.start + pixels.start, pixels.size, Span(start, start + count), others)
                layer.epilogue.finish(block, self.transposed, layer.padded_channels)


@subroutine
def _transpose_sums(
    k: Function, padded_channels: int, sums: Ptr, plane: Int, channels: Int, pixels: Int, transposed: Ptr
) -> None:
    transpose(k, sums, plane, channels, pixels, transposed, padded_channels)


class _Terms(NamedTuple):
    planes: Ptr
    distances: Ptr
    number: Int
    weights: Ptr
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
            weights = terms.weights + term * tile.outputs if combine == "weigh" else None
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
