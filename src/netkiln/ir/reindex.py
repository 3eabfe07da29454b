"""Reindex: the primitives that move elements without looking at them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from netkiln import ir
from netkiln.errors import ModelError
from netkiln.ir import dims
from netkiln.ir.checks import require_at_most, require_equal, require_same_dtype, require_sizes
from netkiln.ir.dims import Dim
from netkiln.ir.dtypes import Array
from netkiln.ir.op import Operand, Primitive
from netkiln.ir.types import Shape, TensorType, show_shape
from netkiln.ir.value import Subscript, Value

_ENDLESS = 2**31 - 1  # exporters write this bound, or a larger one, for "to the end"


class Reindex(Primitive, abstract=True):
    def evaluate_dims(self, *inputs: Array) -> Array | None:
        assert self.evaluate is not None
        return None if self.symbols else np.asarray(self.evaluate(*inputs), object)


class Reshape(Reindex):
    """One size may be -1, which is solved from the volume."""

    shape: tuple[Dim, ...]

    def simplify(self, *inputs: Value) -> Value | None:
        return inputs[0] if inputs[0].shape == self.shape else None

    def infer(self, x: Value) -> TensorType:
        shape = tuple(map(dims.plain, self.shape))
        known = tuple(size for size in shape if size != -1)
        if len(shape) - len(known) > 1:
            raise ModelError(f"the shape {show_shape(shape)} has more than one -1")
        require_sizes(known)
        shape = tuple(dims.floordiv(x.size, dims.product(known)) if size == -1 else size for size in shape)
        if (old := x.size) != (new := dims.product(shape)):
            message = f"{x.type} cannot take the shape {show_shape(self.shape)}: {{0}} elements are not {{1}}"
            require_equal(old, new, message)
        return TensorType(x.dtype, shape)

    def evaluate(self, x: Array) -> Array:
        known = dims.product(size for size in self.shape if size != -1)
        return x.reshape([int(dims.floordiv(x.size, known) if size == -1 else size) for size in self.shape])


class Transpose(Reindex):
    order: tuple[int, ...]

    def simplify(self, *inputs: Value) -> Value | None:
        return inputs[0] if self.order == tuple(range(inputs[0].rank)) else None

    def infer(self, x: Value) -> TensorType:
        if sorted(self.order) != list(range(x.rank)):
            raise ModelError(f"{list(self.order)} is not an order of the axes of {x.type}")
        return TensorType(x.dtype, tuple(x.shape[axis] for axis in self.order))

    def evaluate(self, x: Array) -> Array:
        return x.transpose(self.order)


class Broadcast(Reindex):
    """To exactly this shape: each of the input's sizes is 1 or the matching one."""

    shape: tuple[Dim, ...]

    def simplify(self, *inputs: Value) -> Value | None:
        return inputs[0] if inputs[0].shape == self.shape else None

    def infer(self, x: Value) -> TensorType:
        shape = tuple(map(dims.plain, self.shape))
        require_sizes(shape)
        message = f"{x.type} does not broadcast to {show_shape(shape)}"
        if x.rank > len(shape):
            raise ModelError(message)
        for got, wanted in zip(ir.broadcast_shapes(x.shape, shape), shape, strict=True):
            require_equal(got, wanted, message)
        return TensorType(x.dtype, shape)

    def evaluate(self, x: Array) -> Array:
        return np.broadcast_to(x, tuple(map(int, self.shape)))


class Slice(Reindex):
    """Python's slice of one axis: negative bounds count from the end, and all are clamped."""

    axis: int
    start: Dim | None = None
    stop: Dim | None = None
    step: int = 1

    def span(self, size: Dim) -> tuple[Dim, Dim]:
        """The first index and the count, on an axis of this size."""
        least, most = (0, size) if self.step > 0 else (-1, size - 1)

        def clamped(bound: Dim | None, default: Dim) -> Dim:
            if bound is None:
                return default
            if isinstance(bound, int) and abs(bound) >= max(_ENDLESS, size if isinstance(size, int) else 0):
                return most if bound > 0 else least
            return dims.select(dims.is_less(bound, 0), dims.maximum(bound + size, least), dims.minimum(bound, most))

        start, stop = self.start, self.stop
        if self.step < 0:
            first = clamped(start, most)
            return first, dims.ceildiv(dims.maximum(first - clamped(stop, least), 0), -self.step)
        # A formula such as n - 2 is not known to be a size, so these cases say what no proof would find.
        first, last = 0 if start == 0 else clamped(start, least), clamped(stop, most)
        if (first, last) == (0, size):
            extent = size
        elif isinstance(start, int) and -_ENDLESS < start < 0 and last == size:
            extent = dims.minimum(size, -start)
        elif isinstance(start, int) and isinstance(stop, int) and -_ENDLESS < stop < 0 < start < _ENDLESS:
            extent = dims.maximum(size + stop - start, 0)
        else:
            extent = dims.maximum(last - first, 0)
        return first, dims.ceildiv(extent, self.step)

    def simplify(self, *inputs: Value) -> Value | None:
        size = inputs[0].shape[inputs[0].axis(self.axis)]
        return inputs[0] if self.step == 1 and self.span(size) == (0, size) else None

    def infer(self, x: Value) -> TensorType:
        if self.step == 0:
            raise ModelError("a slice's step cannot be 0")
        axis = x.axis(self.axis)
        return TensorType(x.dtype, with_size(x.shape, axis, self.span(x.shape[axis])[1]))

    def evaluate(self, x: Array) -> Array:
        return x[(slice(None),) * (self.axis % x.ndim) + (slice(self.start, self.stop, self.step),)]


class Pad(Reindex):
    """Surrounds the first input with the second, a scalar. Each axis has a (before, after) pair, never negative."""

    pads: tuple[tuple[Dim, Dim], ...]

    def simplify(self, *inputs: Value) -> Value | None:
        return inputs[0] if self.pads == ((0, 0),) * inputs[0].rank else None

    def infer(self, x: Value, fill: Value) -> TensorType:
        require_same_dtype(self.name, x, fill)
        if len(self.pads) != x.rank or fill.rank:
            raise ModelError(f"{x.type} cannot be padded on {len(self.pads)} axes with {fill.type}")
        require_sizes(sum(self.pads, ()))
        return TensorType(x.dtype, tuple(a + size + b for size, (a, b) in zip(x.shape, self.pads, strict=True)))

    def evaluate(self, x: Array, fill: Array) -> Array:
        spans = [(int(a), size, int(b)) for size, (a, b) in zip(x.shape, self.pads, strict=True)]
        # In the input's own order in memory, so that a transposed weight is not transposed twice.
        result = np.full_like(x, fill, shape=[sum(span) for span in spans])
        result[tuple(slice(a, a + size) for a, size, _ in spans)] = x
        return result


class Window(Reindex):
    """Every whole window along an axis: that axis counts the windows, and a new last axis runs within one."""

    axis: int
    size: Dim
    stride: Dim = 1
    dilation: Dim = 1

    def count(self, length: Dim) -> Dim:
        return dims.floordiv(length - self.dilation * (self.size - 1) - 1, self.stride) + 1

    def infer(self, x: Value) -> TensorType:
        axis = x.axis(self.axis)
        for setting in (self.size, self.stride, self.dilation):
            require_at_most(1, setting, "a window's size, stride and dilation must be positive, but one is {1}")
        count = self.count(x.shape[axis])
        require_at_most(0, count, f"a window of {self.size} does not fit axis {axis} of {x.type}")
        return TensorType(x.dtype, (*with_size(x.shape, axis, count), self.size))

    def evaluate(self, x: Array) -> Array:
        axis = self.axis % x.ndim
        shape = (*with_size(x.shape, axis, self.count(x.shape[axis])), self.size)
        strides = (*with_size(x.strides, axis, x.strides[axis] * self.stride), x.strides[axis] * self.dilation)
        bits = x if x.dtype.hasobject else x.view(f"u{x.itemsize}")  # as_strided knows only NumPy's own types
        windows = np.lib.stride_tricks.as_strided(bits, tuple(map(int, shape)), tuple(map(int, strides)))
        return windows if x.dtype.hasobject else windows.view(x.dtype)


def with_size(shape: Sequence[Dim], axis: int, *sizes: Dim) -> Shape:
    """The shape with one axis replaced by any number of others."""
    return (*shape[:axis], *sizes, *shape[axis + 1 :])


def pad(x: Value, pads: Sequence[tuple[Dim, Dim]], fill: Operand = 0) -> Value:
    """Pad the last `len(pads)` axes."""
    return Pad(((0, 0),) * (x.rank - len(pads)) + tuple((a, b) for a, b in pads))(x, fill)


def subscript(x: Value, key: tuple[Subscript, ...]) -> Value:
    """NumPy's basic indexing."""
    items: list[Any] = list(key) if any(item is ... for item in key) else [*key, ...]
    spare = x.rank - sum(item is not None and item is not ... for item in items)
    if spare < 0:
        raise ModelError(f"{x.type} has too few axes for {len(key)} subscripts")
    at = items.index(...)
    items[at : at + 1] = [slice(None)] * spare
    shape: list[Dim] = []
    axes = iter(range(x.rank))
    with ir.builder_for([x]):
        for item in items:
            if item is None:
                shape.append(1)
                continue
            axis = next(axes)
            if isinstance(item, slice):
                start, stop = (None if bound is None else dims.plain(bound) for bound in (item.start, item.stop))
                x = Slice(axis, start, stop, 1 if item.step is None else int(item.step))(x)
                shape.append(x.shape[axis])
            else:
                index = dims.plain(item)
                x = Slice(axis, index, None if index == -1 else index + 1)(x)
                require_equal(x.shape[axis], 1, f"index {index} is out of range on axis {axis}")
        return x.reshape(*shape)
