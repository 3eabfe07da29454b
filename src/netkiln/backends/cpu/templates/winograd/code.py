"""Code for the Winograd template."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable
from typing import NamedTuple

from netkiln.backends.cpu.llvm.denormals import flushing_denormals
from netkiln.backends.cpu.llvm.emit import Function
from netkiln.backends.cpu.llvm.sharing import subroutine
from netkiln.backends.cpu.llvm.spans import Span, digits, each_piece, each_stretch
from netkiln.backends.cpu.llvm.values import ADDRESS, F32, I64, LINE, U8, Int, Ptr, Val, least, parts, select
from netkiln.backends.cpu.micro.multiply import Ahead, Panels, Rows, Sums, form_number, forms_by_height, multiply
from netkiln.backends.cpu.micro.tile import MAX_ROWS, Tile
from netkiln.backends.cpu.templates.calls import Call, Passed
from netkiln.backends.cpu.templates.epilogue import Block, Epilogue, pass_epilogue
from netkiln.backends.cpu.templates.rows import Walk, fill_table, pass_axis
from netkiln.backends.cpu.templates.winograd.plan import PADDING, PANELS, SOURCE, Winograd, product_plane
from netkiln.backends.cpu.templates.winograd.transforms import Transform, inward, outward, separably
from netkiln.plan.template import Scheduled

_PATCHES_IN_TURN = 8
"""So many are transformed back before their epilogue. Their results stay in L1."""
_USUAL_ROOM = 16
"""The points that a signal's patch has room for, however few it needs."""


class _Layer(NamedTuple):
    """A `Winograd` in generated code. Its Python values are compiled in, and the rest are the call's arguments."""

    tile: Tile
    patch_shape: tuple[Int, ...]
    """The outputs of a patch along each spatial axis."""
    patch_room: int
    """At least as many as a patch has points."""
    source: Ptr
    offset: Int
    padding: Ptr
    weights: Ptr
    axes: tuple[Walk, ...]
    patch_counts: tuple[Int, ...]
    depth: Int
    columns: Int
    row_floats: Int
    input_plane: Int
    block_tiles: Int
    transform_in: Passed
    multiply: Passed
    transform_out: Passed
    epilogue: Epilogue


def emit_winograd(call: Call, kernel: Scheduled, p: Winograd) -> None:
    # Signals come with windows of many lengths, which share one function. Images have few kinds of patch.
    size: Callable[[int], Int] = call.word if len(p.transforms) == 1 else int
    points = math.prod(transform.length for transform in p.transforms)
    line_floats = _PATCHES_IN_TURN * p.transforms[-1].outputs * p.tile.columns
    axes = [pass_axis(call, p.axes[0])]
    for axis, transform in zip(p.axes[1:], p.transforms, strict=True):
        # Most layers have no dilation, and knowing so spares divisions for each patch.
        walk = pass_axis(call, axis)._replace(taps=size(transform.length), step=1)
        axes.append(walk._replace(dilation=1) if axis.dilation == 1 else walk)
    layer = _Layer(
        tile=p.tile,
        patch_shape=tuple(size(transform.outputs) for transform in p.transforms),
        patch_room=max(points, _USUAL_ROOM),
        source=call.buffer(SOURCE, F32),
        offset=call.word(p.offset),
        padding=call.buffer(PADDING, F32),
        weights=call.buffer(PANELS, U8),
        axes=tuple(axes),
        patch_counts=tuple(map(call.word, p.patch_counts)),
        depth=call.word(p.depth),
        columns=call.word(p.columns),
        row_floats=call.word(p.row_floats),
        input_plane=call.word(p.input_plane),
        block_tiles=call.word(p.block_tiles),
        transform_in=call.pass_subroutine(_transform_in, (p.transforms, p.depth % p.tile.lanes != 0)),
        multiply=call.pass_subroutine(multiply, *forms_by_height(p.tile, None, 4, math.inf)),
        transform_out=call.pass_subroutine(_transform_out, (p.transforms, p.tile, line_floats)),
        epilogue=pass_epilogue(call, kernel, len(axes) - 1, p.tile.columns, 2 if len(p.transforms) == 1 else None),
    )
    call.continue_with(_convolve_region, layer)


def _convolve_region(call: Call, layer: _Layer) -> None:
    k, stages = call.k, _Stages(call, layer)
    with each_piece(k, call.rows, layer.block_tiles, layer.tile.rows) as block:  # its transformed patches stay in L2
        with flushing_denormals(k), k.loop(block.start, block.stop) as patch:
            stages.transform_in(block, patch)
        with k.loop(*call.columns) as panel:
            with flushing_denormals(k):
                stages.multiply(block, panel)
            with each_stretch(k, block, _PATCHES_IN_TURN) as turn:
                with flushing_denormals(k), k.loop(turn.start, turn.stop) as patch:
                    stages.transform_out(block, turn, patch)
                stages.finish(turn, panel)


class _Stages:
    """Scratch has a plane of inputs for each point, and then one of products. A patch is a row in each."""

    def __init__(self, call: Call, layer: _Layer) -> None:
        self.call, self.k, self.layer, self.tile = call, call.k, layer, layer.tile
        self.points: Int = functools.reduce(operator.mul, (axis.taps for axis in layer.axes[1:]))
        self.inputs = call.scratch.of(F32)
        self.products = self.inputs + self.points * layer.input_plane
        self.table = call.k.stack(I64, max(layer.patch_room, MAX_ROWS))

        # A turn's results lie as they do in the image: line by line, with the patches side by side.
        *heights, self.patch_width = layer.patch_shape
        self.patch_height: Int = heights[0] if heights else 1
        self.line_floats = _PATCHES_IN_TURN * self.patch_width * self.tile.columns
        self.results = call.k.stack(F32, layer.patch_room * _PATCHES_IN_TURN * self.tile.columns)

    def _corner(self, patch: Int) -> list[Int]:
        """The coordinates of a patch's first output."""
        layer = self.layer
        sample, *numbers = digits(patch, layer.patch_counts)
        corner = [sample]
        for number, axis, outputs in zip(numbers, layer.axes[1:], layer.patch_shape, strict=True):
            stretch, phase = digits(number, [0, axis.dilation])
            corner.append(stretch * (outputs * axis.dilation) + phase)
        return corner

    def transform_in(self, block: Span, patch: Val) -> None:
        layer = self.layer
        starts = [axis.first_tap(at) for axis, at in zip(layer.axes, self._corner(patch), strict=True)]
        fill_table(self.table, layer.axes, starts, layer.source + layer.offset, layer.padding)
        row = self.inputs + (patch - block.start) * layer.row_floats
        self.call.run(layer.transform_in, self.table, layer.depth, row, layer.input_plane)

    def multiply(self, block: Span, panel: Val) -> None:
        k, layer, tile = self.k, self.layer, self.tile
        tiles, tap_bytes = parts(block.size, tile.rows), layer.depth * tile.step_bytes
        fetched_per_step = parts(tile.step_bytes, tiles)  # the tiles of one point together fetch the next one's weights
        row_offsets = k.vector(range(MAX_ROWS), I64) * layer.row_floats
        fetcher = (
            _SignalFetcher(self.call, layer, self._corner(block.start), block, panel, self.points)
            if len(layer.axes) == 2
            else None
        )
        with k.loop(self.points) as point:
            weights = layer.weights + (panel * self.points + point) * tap_bytes
            if fetcher:
                fetcher.fetch_share(point)
            with k.loop(tiles) as nth:
                row = nth * tile.rows
                first = self.inputs + (point * layer.input_plane + row * layer.row_floats)
                self.table.store((first + row_offsets).address.to(I64))
                rows = Rows(least(block.size - row, tile.rows), self.table, 1, layer.depth, step_bytes=4)
                sums = Sums(self.products + (point * product_plane(tile) + row * tile.columns), tile.columns)
                ahead = Ahead(weights + (tap_bytes + nth * layer.depth * fetched_per_step), fetched_per_step)
                self.call.run(layer.multiply, rows, Panels(weights), sums, ahead, nth=form_number(k, tile, rows.height))

    def transform_out(self, block: Span, turn: Span, patch: Val) -> None:
        products = self.products + (patch - block.start) * self.tile.columns
        results = self.results + (patch - turn.start) * (self.patch_width * self.tile.columns)
        self.call.run(self.layer.transform_out, products, results)

    def finish(self, turn: Span, panel: Val) -> None:
        """Runs the epilogue on each line of each run of patches that lie side by side in the image."""
        k, layer, tile = self.k, self.layer, self.tile
        *outer_axes, along = layer.axes
        columns, cursor = Span(panel, panel + 1).times(tile.columns, layer.columns), k.var(turn.start)
        with k.forever():
            patch = cursor.get()
            k.leave(patch >= turn.stop)
            *outer, left = self._corner(patch)
            # Patches at the edge may reach past the image, and a dilated one may even start past it.
            room = select(k.int(left) < along.extent, parts(along.extent - left, along.dilation), 0)
            patches = least(turn.stop - patch, parts(room, self.patch_width)) if isinstance(along.dilation, int) else 1
            with k.loop(self.patch_height) as line:
                others = (
                    outer[0],
                    *(top + line * axis.dilation for top, axis in zip(outer[1:], outer_axes[1:], strict=True)),
                )
                inside = (k.int(at) < axis.extent for at, axis in zip(others, outer_axes, strict=True))
                results = self.results + (
                    line * self.line_floats + (patch - turn.start) * self.patch_width * tile.columns
                )
                with k.when(functools.reduce(operator.and_, inside)):
                    block = Block(left, least(patches * self.patch_width, room), columns, others, along.dilation)
                    layer.epilogue.finish(block, results, tile.columns)
            cursor.set(patch + patches)


class _SignalFetcher:
    """A signal's patches are a stretch of memory. This fetches what their epilogue, and the next block, will read."""

    def __init__(self, call: Call, layer: _Layer, corner: list[Int], block: Span, panel: Val, shares: Int) -> None:
        self.call, self.layer, (self.sample, self.start) = call, layer, corner
        self.moments = block.size * layer.patch_shape[0]
        self.moments_in_share = parts(self.moments, shares)
        self.columns = Span(panel * layer.tile.columns, (panel + 1) * layer.tile.columns)

    def fetch_share(self, number: Val) -> None:
        k, layer, (batch, time) = number.k, self.layer, self.layer.axes
        count = self.moments_in_share
        first = self.start + number * count
        layer.epilogue.prefetch(self.call, Block(first, count, self.columns, (self.sample,)))
        newest = time.first_tap(first + self.moments) + (time.taps - layer.patch_shape[0]) * time.dilation
        with k.loop(newest, newest + count) as moment, k.loop(0, 4 * layer.depth, LINE) as offset:
            row = layer.source + (layer.offset + self.sample * batch.stride + moment * time.stride)
            (row.of(U8) + offset).prefetch(2)


@subroutine
def _transform_in(
    k: Function, form: tuple[tuple[Transform, ...], bool], table: Ptr, channels: Int, row: Ptr, plane: Int
) -> None:
    """Transforms each channel of the patch whose pixels are in the table, into one row of each point's plane."""
    (transforms, is_masked), lanes = form, k.target.lanes
    with k.loop(0, channels, lanes) as channel:
        mask = k.first_lanes(channels - channel, lanes) if is_masked else None

        def load(pixel: int) -> Val:
            return (Ptr(table[pixel].to(ADDRESS), F32) + channel).load(lanes, mask)

        cursor = row + channel
        for _, value in separably(inward, transforms, load):
            cursor.store(value)
            cursor += plane


@subroutine
def _transform_out(k: Function, form: tuple[tuple[Transform, ...], Tile, int], products: Ptr, results: Ptr) -> None:
    """Transforms one panel's columns of one patch back into pixels."""
    transforms, tile, line_floats = form
    with k.loop(0, tile.columns, tile.lanes) as column:
        first_product, first_result = products + column, results + column

        def load(point: int) -> Val:
            return (first_product + point * product_plane(tile)).load(tile.lanes)

        for output, value in separably(outward, transforms, load):
            line, pixel = divmod(output, transforms[-1].outputs)
            (first_result + (line * line_floats + pixel * tile.columns)).store(value)
