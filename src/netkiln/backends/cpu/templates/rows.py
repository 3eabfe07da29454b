"""Finds the rows of a source that windows read, and lists their addresses in a table.

Padding, strides and dilation change only that table, so the loops that multiply know nothing of them. Where a tap falls
outside the source, its entry is the address of a row of padding.
"""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import ExitStack
from typing import NamedTuple

from netkiln.backends.cpu.llvm.spans import digits
from netkiln.backends.cpu.llvm.values import I64, U64, Int, Ptr, Truth, Val, least, select
from netkiln.backends.cpu.micro.tile import MAX_ROWS
from netkiln.backends.cpu.templates.calls import Call
from netkiln.plan.windows import Axis

_NO_LIMIT = 2**62


class Walk(NamedTuple):
    """An `Axis` in generated code."""

    extent: Int
    stride: Int
    taps: Int = 1
    step: Int = 1
    dilation: Int = 1
    before: Int = 0
    length: Int | None = None
    """None if no tap can fall outside."""

    def first_tap(self, position: Int) -> Int:
        return position * self.step - self.before


def pass_axis(call: Call, axis: Axis) -> Walk:
    """The axis as arguments. All windows are passed alike, padded or not, so that their layers share one function."""
    if axis.is_plain:
        return Walk(call.word(axis.extent), call.word(axis.stride))
    length = _NO_LIMIT if axis.length is None else axis.length
    return Walk(*map(call.word, (axis.extent, axis.stride, axis.taps, axis.step, axis.dilation, axis.before, length)))


def first_taps(axes: Sequence[Walk], number: Int) -> list[Int]:
    """Where along each axis the first tap of a numbered window lies."""
    positions = digits(number, [axis.extent for axis in axes])
    return [axis.first_tap(position) for axis, position in zip(axes, positions, strict=True)]


def first_taps_of_tile(axes: Sequence[Walk], first: Val, count: Int) -> list[Int]:
    """The `first_taps` of MAX_ROWS consecutive windows, each as a vector. Lanes past the count repeat the last."""
    k = first.k
    carry = k.int(least(k.vector(range(MAX_ROWS), I64), count - 1))
    found: list[Int] = []
    for axis, position in reversed(list(zip(axes, digits(first, [axis.extent for axis in axes]), strict=True))):
        lanes, laps = k.var(carry + position), k.var(k.const(0, carry.ty))
        if axis is not axes[0]:
            # Dividing a vector takes a division for each lane. Most tiles stay within one line, and need none.
            with k.forever():
                is_past = lanes.get() >= axis.extent
                k.leave(~is_past.any())
                lanes.set(select(is_past, lanes.get() - axis.extent, lanes.get()))
                laps.set(laps.get() + is_past.to(I64))
        found.append(axis.first_tap(lanes.get()))
        carry = laps.get()
    return found[::-1]


def fill_table(
    table: Ptr, axes: Sequence[Walk], starts: Sequence[Int], source: Ptr, padding: Ptr, pitch: Int | None = None
) -> None:
    """For each tap, stores an address or a vector of them. `starts` has the first taps, each a scalar or a vector.

    The taps' entries follow each other, unless they are `pitch` apart.
    """
    k, element_bytes = table.address.k, source.element.bits // 8
    lanes = max((start.ty.lanes for start in starts if isinstance(start, Val)), default=1)
    first: Val = source.address.to(I64)
    for axis, start in zip(axes, starts, strict=True):
        first += start * (axis.stride * element_bytes)

    entry = k.var(table.address)
    offset: Int = 0
    is_inside: Truth = True
    with ExitStack() as nest:
        for axis, start in zip(axes, starts, strict=True):
            has_one_tap = isinstance(axis.taps, int) and axis.taps == 1
            distance = 0 if has_one_tap else nest.enter_context(k.loop(axis.taps)) * axis.dilation
            offset = offset if has_one_tap else distance * (axis.stride * element_bytes) + offset
            if axis.length is not None:  # a negative place is huge when it is unsigned, so one test serves both ends
                is_inside = (k.int(start + distance).to(U64) < k.int(axis.length).to(U64)) & is_inside
        address = first + offset
        if isinstance(is_inside, Val):
            address = select(is_inside, address, padding.address.to(I64))
        place = Ptr(entry.get(), I64)
        place.store(address.splat(lanes))
        entry.set((place + (lanes if pitch is None else pitch)).address)
