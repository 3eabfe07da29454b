"""Ranges of positions in generated code, and loops that cut them up."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from netkiln.backends.cpu.llvm.emit import Function
from netkiln.backends.cpu.llvm.values import Int, evenly, least, parts, quotient


class Span(NamedTuple):
    start: Int
    stop: Int

    @property
    def size(self) -> Int:
        return self.stop - self.start

    def times(self, factor: Int, limit: Int) -> Span:
        """The same span in units that are so many times finer, of which there are only `limit`."""
        return Span(self.start * factor, least(self.stop * factor, limit))


@contextmanager
def each_stretch(k: Function, span: Span, size: Int) -> Iterator[Span]:
    """A loop over stretches of one size. The last may be shorter."""
    with k.loop(span.start, span.stop, size) as start:
        yield Span(start, least(start + size, span.stop))


@contextmanager
def each_piece(k: Function, span: Span, limit: Int, grain: int = 1) -> Iterator[Span]:
    """A loop over the fewest pieces of at most `limit` grains. They are nearly equal, so none is wastefully small."""
    with each_stretch(k, span, evenly(parts(span.size, grain), limit) * grain) as piece:
        yield piece


@contextmanager
def each_period(k: Function, span: Span, period: Int) -> Iterator[tuple[Int, Span]]:
    """A loop over the periods that a span touches, such as the lines of an image whose pixels it counts.

    Gives each period's number, and the part of it that is in the span, counted from the period's start.
    """
    first, start = digits(span.start, [0, period])
    number, begin = k.var(first), k.var(start)
    with k.forever():
        base = number.get() * period
        k.leave(base + begin.get() >= span.stop)
        yield number.get(), Span(begin.get(), least(span.stop - base, period))
        number.set(number.get() + 1)
        begin.set(0)


def digits(number: Int, radices: Sequence[Int]) -> list[Int]:
    """The position that a flat number has among nested counts, the last of them the fastest. The first is not used."""
    found: list[Int] = []
    for radix in reversed(radices[1:]):
        higher = quotient(number, radix)
        found.append(number - higher * radix)
        number = higher
    return [number, *reversed(found)][: len(radices)]
