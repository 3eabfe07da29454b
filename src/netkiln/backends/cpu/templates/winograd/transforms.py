"""The transforms of Winograd's convolution, as numbers and as code.

A patch of the source and the weights are both evaluated, as polynomials, at a few *points*. Multiplying point by point
and interpolating back gives several outputs for fewer multiplications than the window has taps.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from netkiln.backends.cpu.llvm.values import Val, fma
from netkiln.ir import Array

ROOTS = {4: (1.0,), 6: (0.625, 1.5), 8: (0.5, 1.0, 2.0), 10: (0.375, 0.75, 1.25, 2.5)}
"""For each length of transform, the points that it uses with both signs, beside zero and infinity."""


class Transform(NamedTuple):
    """F(outputs, taps) along one axis. Its points are 0, each root and its negation, and infinity."""

    outputs: int
    taps: int

    @property
    def length(self) -> int:
        return self.outputs + self.taps - 1

    @property
    def roots(self) -> tuple[float, ...]:
        return ROOTS[self.length]

    @property
    def points(self) -> Array:
        return np.array([0.0, *(sign * root for root in self.roots for sign in (1, -1))])

    def of_inputs(self) -> Array:
        """A row for each point: the polynomial that is zero at all the other finite ones."""
        rows = [np.poly(np.delete(self.points, at))[::-1] for at in range(self.length - 1)]
        return np.array([*(np.append(row, 0) for row in rows), np.poly(self.points)[::-1]])

    def of_weights(self) -> Array:
        rows = [p ** np.arange(self.taps) / np.prod(p - self.points[self.points != p]) for p in self.points]
        return np.array([*rows, np.eye(self.taps)[-1]])


_Line = Callable[[Transform, Sequence[Val]], list[Val]]


def _combination(factors: Iterable[float], values: Sequence[Val]) -> Val:
    """The weighted sum, with no multiplication by 0 or 1."""
    pairs = [(float(factor), x) for factor, x in zip(factors, values, strict=True) if abs(factor) > 1e-9]
    (factor, first), *rest = sorted(pairs, key=lambda pair: pair[0] != 1)
    total = first if factor == 1 else first * factor
    for factor, x in rest:
        total = total + x if factor == 1 else fma(x, factor, total)
    return total


def inward(transform: Transform, x: Sequence[Val]) -> list[Val]:
    """A root and its negation share the even and the odd part of their sums."""
    matrix, results = transform.of_inputs(), []
    for row, root in zip(matrix[1:-1:2], transform.roots, strict=True):
        even, odd = _combination(row[::2], x[::2]), _combination(row[1::2] / root, x[1::2])
        results += [fma(odd, root, even), fma(odd, -root, even)]
    return [_combination(matrix[0], x), *results, _combination(matrix[-1], x)]


def outward(transform: Transform, y: Sequence[Val]) -> list[Val]:
    """The outputs from the points. Even powers meet the sums of opposite roots, and odd ones their differences."""
    pairs = list(zip(y[1:-1:2], y[2:-1:2], strict=True))
    halves = [a + b for a, b in pairs], [a - b for a, b in pairs]
    return [
        _combination(
            [power == 0, *(root**power for root in transform.roots), power == transform.outputs - 1],
            [y[0], *halves[power % 2], y[-1]],
        )
        for power in range(transform.outputs)
    ]


def separably(line: _Line, transforms: Sequence[Transform], load: Callable[[int], Val]) -> Iterator[tuple[int, Val]]:
    """Transform a row-major patch along each axis, giving each result with its place."""
    if len(transforms) == 1:
        yield from enumerate(line(transforms[0], [load(at) for at in range(transforms[0].length)]))
        return
    down, across = transforms
    columns = [line(down, [load(y * across.length + x) for y in range(down.length)]) for x in range(across.length)]
    for y, row in enumerate(zip(*columns, strict=True)):
        results = line(across, row)
        yield from enumerate(results, y * len(results))
