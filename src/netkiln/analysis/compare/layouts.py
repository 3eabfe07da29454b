"""Brings a tensor into the layout that the other side has for it."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from netkiln.analysis.distance import distance
from netkiln.ir import Array, Dim

_MOST_AXES = 6
_MOST_ORDERS = 24


def fits(ours: Sequence[Dim], theirs: Sequence[Dim]) -> bool:
    """Whether two shapes may be equal."""
    pairs = zip(ours, theirs, strict=False)
    return len(ours) == len(theirs) and all(a == b or not (isinstance(a, int) and isinstance(b, int)) for a, b in pairs)


def fits_in_some_order(ours: Sequence[Dim], theirs: Sequence[Dim]) -> bool:
    """Whether two shapes may be equal but for the order of their axes, and for axes of size 1."""

    def unmatched(shape: Sequence[Dim], other: Sequence[Dim]) -> int:
        fixed = [size for size in shape if isinstance(size, int) and size != 1]
        for size in other:
            if size in fixed:
                fixed.remove(size)
        return len(fixed) - sum(not isinstance(size, int) for size in other)

    return unmatched(ours, theirs) <= 0 and unmatched(theirs, ours) <= 0


def channel_moves(array: Array) -> list[Array]:
    """The array with its channels moved from last to first, and from first to last."""
    return [np.moveaxis(array, -1, 1), np.moveaxis(array, 1, -1)] if array.ndim > 2 else []


def laid_out_like(got: Array, wanted: Array) -> Array:
    """`wanted`, with its axes in the order that brings it nearest to `got`. It stays as it is if none fits."""
    if wanted.shape != got.shape:
        orders = itertools.islice(_reordered(wanted, got.shape), _MOST_ORDERS)
        return min(orders, key=lambda array: distance(got, array), default=wanted)
    # The shape shows no difference, so only a much better fit is evidence of one.
    moved = [array for array in channel_moves(wanted) if array.shape == got.shape]
    return next((array for array in moved if 2 * distance(got, array) < distance(got, wanted)), wanted)


def _reordered(array: Array, shape: tuple[int, ...]) -> Iterator[Array]:
    core, sizes = array.squeeze(), tuple(size for size in shape if size != 1)
    if core.ndim <= _MOST_AXES:
        for order in itertools.permutations(range(core.ndim)):
            if core.transpose(order).shape == sizes:
                yield core.transpose(order).reshape(shape)


def with_channels_as_in(shape: Sequence[Dim], content: Any) -> Any:
    """A model's input or output with its channels moved, if only that makes it fit the shape."""
    if not isinstance(content, np.ndarray) or fits(shape, content.shape):
        return content
    return next((np.ascontiguousarray(x) for x in channel_moves(content) if fits(shape, x.shape)), content)
