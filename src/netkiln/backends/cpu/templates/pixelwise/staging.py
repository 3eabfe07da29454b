"""Copies a band of an image into the planes that the pixelwise template computes from.

Everything here writes whole vectors, from low addresses to high. So a write may overrun its end, into what the next
one covers, or into the spare floats at the end of a plane. No read overruns.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from netkiln.backends.cpu.llvm.emit import Function
from netkiln.backends.cpu.llvm.sharing import subroutine
from netkiln.backends.cpu.llvm.values import F32, Int, Ptr, Val, least, load_transposed, spaced


class Source(NamedTuple):
    """The part of a band that lies inside the image. Strides count its elements, which are floats or bytes."""

    start: Ptr
    channel_stride: Int
    row_stride: Int
    column_stride: Int
    rows: Int
    columns: Int


class Planes(NamedTuple):
    """Where it goes: into one plane for each channel."""

    start: Ptr
    stride: Int
    pitch: Int
    """The distance between rows."""
    first: Int
    """The place of the first element. All before it is padding, and so is all between and after the rows."""
    size: Int


@subroutine
def stage_channels_first(
    k: Function, short_stride: int, source: Source, planes: Planes, channels: Int, padding: Val
) -> None:
    """`short_stride` is that of the columns, or 0 if it is too long for whole vectors to be loaded and shuffled."""
    source = source._replace(column_stride=short_stride or source.column_stride)
    with k.loop(channels) as channel:
        plane, image = planes.start + channel * planes.stride, source.start + channel * source.channel_stride
        _row_by_row(
            k,
            source,
            planes,
            lambda row, place: _copy_row(k, image + row * source.row_stride, source, plane + place),
            lambda start, stop: _fill(k, plane, start, stop, padding),
        )


@subroutine
def stage_channels_last(k: Function, channels: int, source: Source, planes: Planes, _: Int, padding: Val) -> None:
    def copy(row: Val, place: Val) -> None:
        pixels = source.start + row * source.row_stride
        transpose(k, pixels, source.column_stride, source.columns, channels, planes.start + place, planes.stride)

    def fill(start: Int, stop: Int) -> None:
        with k.when(start < stop), k.loop(channels) as channel:
            _fill(k, planes.start + channel * planes.stride, start, stop, padding)

    _row_by_row(k, source, planes, copy, fill)


def _row_by_row(
    k: Function, source: Source, planes: Planes, copy: Callable[[Val, Val], None], fill: Callable[[Int, Int], None]
) -> None:
    filled = k.var(0)
    with k.loop(source.rows) as row:
        place = row * planes.pitch + planes.first
        fill(filled.get(), place)
        copy(row, place)
        filled.set(place + source.columns)
    fill(filled.get(), planes.size)


def _fill(k: Function, plane: Ptr, start: Int, stop: Int, padding: Val) -> None:
    with k.loop(start, stop, k.target.lanes) as at:
        (plane + at).store(padding.splat(k.target.lanes))


def _copy_row(k: Function, row: Ptr, source: Source, destination: Ptr) -> None:
    lanes, distance, count = k.target.lanes, source.column_stride, source.columns
    for has_vectors in k.either(isinstance(distance, int) and count >= lanes):
        if has_vectors and isinstance(distance, int):
            with k.loop(0, count, lanes) as step:
                at = least(step, count - lanes)  # the last vector overlaps the one before
                (destination + at).store(spaced(row + at * distance, distance, lanes).to(F32))
        elif isinstance(distance, int) and distance == 1:
            destination.store(row.load(lanes, k.first_lanes(count, lanes)).to(F32))
        else:
            with k.loop(count) as at:
                destination[at] = row[at * distance].to(F32)


def transpose(k: Function, source: Ptr, stride: Int, rows: Int, columns: Int, destination: Ptr, apart: Int) -> None:
    """Write each column of the source as a row. Those are `apart` floats apart, and are written in whole vectors.

    If only the run knows the number of columns, they are rounded up to whole vectors.
    """
    lanes = k.target.lanes
    rest = columns % lanes if isinstance(columns, int) else 0
    whole = columns - rest

    def square(places: list[Ptr], first_row: Val, column: Int, width: int) -> None:
        for at, vector in enumerate(load_transposed([place + column for place in places], width)):
            (destination + ((column + at) * apart + first_row)).store(vector.to(F32))

    with k.loop(0, rows, lanes) as first_row:
        places = [source + least(first_row + row, rows - 1) * stride for row in range(lanes)]
        if isinstance(whole, Val) or whole:
            with k.loop(0, whole, lanes) as column:
                square(places, first_row, column, lanes)
        if rest:
            square(places, first_row, whole, rest)
