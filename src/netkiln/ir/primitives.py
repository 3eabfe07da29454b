"""The primitives that count, reduce, index by data, and call the host."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Literal

import numpy as np

from netkiln import ir
from netkiln.errors import InputError, ModelError
from netkiln.ir.checks import require_equal, require_same_dtype, require_sizes
from netkiln.ir.dims import MAX_SYMBOL, Dim, add_up, fresh_symbol, is_long
from netkiln.ir.dtypes import BOOL, F64, FLOATS, I64, INTEGERS, ORDERED, Array, DType, convert, extremes, working_type
from netkiln.ir.op import Operand, Primitive
from netkiln.ir.reindex import with_size
from netkiln.ir.types import TensorType, Type
from netkiln.ir.value import Value, promote

Combiner = Literal["sum", "prod", "max", "min"]
_UFUNCS: dict[str, np.ufunc] = {"sum": np.add, "prod": np.multiply, "max": np.maximum, "min": np.minimum}


def identity_of(kind: Combiner, dtype: DType) -> Any:
    """What combining no elements gives."""
    least, most = extremes(dtype)
    return {"sum": 0, "prod": 1, "max": least, "min": most}[kind]


def combining_map(kind: Combiner, dtype: DType) -> ir.Map:
    if dtype == BOOL:
        return ir.Or() if kind in ("sum", "max") else ir.And()
    return {"sum": ir.Add(), "prod": ir.Mul(), "max": ir.Max(), "min": ir.Min()}[kind]


def _widened(x: Array) -> Array:
    return convert(x, F64 if x.dtype in FLOATS else working_type(x.dtype))


class Iota(Primitive):
    """0, 1, 2 and so on, as int64."""

    size: Dim

    def infer(self) -> TensorType:
        require_sizes((self.size,))
        return TensorType(I64, (self.size,))

    def evaluate(self) -> Array:
        return np.arange(int(self.size), dtype=I64)


class Reduce(Primitive):
    """Combines along axes. Narrow floats accumulate in float32; on bools, max is "any" and min is "all"."""

    kind: Combiner
    axes: tuple[int, ...]
    keep_dims: bool = False

    dtypes = ORDERED

    def simplify(self, *inputs: Value) -> Value | None:
        return None if self.axes else inputs[0]

    def infer(self, x: Value) -> TensorType:
        gone = x.axes(self.axes)
        sizes = (1 if axis in gone else size for axis, size in enumerate(x.shape) if self.keep_dims or axis not in gone)
        return TensorType(x.dtype, tuple(sizes))

    def evaluate(self, x: Array) -> Array:
        wide, axes = _widened(x), tuple({axis % x.ndim for axis in self.axes})
        start = identity_of(self.kind, x.dtype)
        result = _UFUNCS[self.kind].reduce(wide, axes, wide.dtype, keepdims=self.keep_dims, initial=start)
        return convert(np.asarray(result), x.dtype)

    def evaluate_dims(self, *inputs: Array) -> Array | None:
        if not inputs[0].size:
            return None
        combine = {"sum": ir.Add, "prod": ir.Mul, "max": ir.Max, "min": ir.Min}[self.kind].on_dims
        ufunc = np.frompyfunc(combine, 2, 1, identity=None)
        return np.asarray(ufunc.reduce(inputs[0], self.axes, keepdims=self.keep_dims), object)


class Prefix(Primitive):
    """The running form of Reduce, each element included in its own result."""

    kind: Combiner
    axis: int

    dtypes = ORDERED

    def infer(self, x: Value) -> Type:
        x.axis(self.axis)
        return x.type

    def evaluate(self, x: Array) -> Array:
        wide = _widened(x)
        return convert(_UFUNCS[self.kind].accumulate(wide, self.axis, wide.dtype), x.dtype)


def _checked_indices(indices: Array, size: int) -> Array:
    indices = convert(indices, working_type(indices.dtype))
    outside = indices[(indices < -size) | (indices >= size)]
    if outside.size:
        raise InputError(f"index {outside[0]} is out of range for an axis of size {size}")
    return indices.astype(I64)


def _require_indices(indices: Value) -> None:
    if indices.dtype not in INTEGERS:
        raise ModelError(f"indices must be integers, not {indices.type}")


class Gather(Primitive):
    """NumPy's `take`. A negative index counts from the end; one out of range stops the run."""

    axis: int = 0

    def coerce(self, inputs: Sequence[Operand | None]) -> tuple[Value | None, ...]:
        return tuple(None if x is None else ir.as_value(x) for x in inputs)

    def infer(self, x: Value, indices: Value) -> TensorType:
        _require_indices(indices)
        return TensorType(x.dtype, with_size(x.shape, x.axis(self.axis), *indices.shape))

    def evaluate(self, x: Array, indices: Array) -> Array:
        return np.asarray(np.take(x, _checked_indices(indices, x.shape[self.axis]), self.axis), x.dtype)

    def evaluate_dims(self, *inputs: Array) -> Array | None:
        x, indices = inputs
        return None if ir.symbols_of(indices.flat) else self.evaluate(x, indices.astype(I64))


class Scatter(Primitive):
    """A copy of x in which, in order, row `indices[i]` is combined with `updates[i]`. Indices are as Gather's."""

    combiner: Literal["set", "sum", "prod", "max", "min"] = "set"

    def infer(self, x: Value, indices: Value, updates: Value) -> Type:
        _require_indices(indices)
        require_same_dtype(self.name, x, updates)
        message = f"{x.type} cannot take the updates {updates.type} at the indices {indices.type}"
        if indices.rank != 1 or updates.rank != x.rank or not x.rank:
            raise ModelError(message)
        for got, wanted in zip(updates.shape, indices.shape + x.shape[1:], strict=True):
            require_equal(got, wanted, message)
        return x.type

    def evaluate(self, x: Array, indices: Array, updates: Array) -> Array:
        rows, result = _checked_indices(indices, len(x)), np.array(x)
        if self.combiner == "set":
            result[rows] = updates
        else:
            _UFUNCS[self.combiner].at(result, rows, updates)
        return result


class Concat(Primitive):
    axis: int

    def simplify(self, *inputs: Value) -> Value | None:
        return inputs[0] if len(inputs) == 1 else None

    def infer(self, *parts: Value) -> TensorType:
        if not parts:
            raise ModelError("concat needs an input")
        require_same_dtype(self.name, *parts)
        axis, shape = parts[0].axis(self.axis), list(parts[0].shape)
        for part in parts[1:]:
            if [*part.shape[:axis], *shape[axis : axis + 1], *part.shape[axis + 1 :]] == shape and part.rank > axis:
                continue
            message = f"{parts[0].type} and {part.type} cannot be joined on axis {axis}"
            if part.rank != len(shape):
                raise ModelError(message)
            for at, size in enumerate(part.shape):
                if at != axis:
                    shape[at] = require_equal(shape[at], size, f"{message}: sizes {{0}} and {{1}} differ")
        shape[axis] = add_up(part.shape[axis] for part in parts)
        return TensorType(parts[0].dtype, tuple(shape))

    def evaluate(self, *parts: Array) -> Array:
        return np.concatenate(parts, self.axis)

    def evaluate_dims(self, *inputs: Array) -> Array | None:
        return self.evaluate(*inputs)


class Sort(Primitive):
    """The int64 indices that sort an axis. Equal elements keep their order, and NaN is the greatest."""

    axis: int
    descending: bool = False

    dtypes = ORDERED

    def infer(self, x: Value) -> TensorType:
        x.axis(self.axis)
        return TensorType(I64, x.shape)

    def evaluate(self, x: Array) -> Array:
        keys = _widened(x)
        if not self.descending:
            return np.argsort(keys, self.axis, stable=True)
        backwards = np.argsort(np.flip(keys, self.axis), self.axis, stable=True)
        return np.asarray(x.shape[self.axis] - 1 - np.flip(backwards, self.axis))


class Size(Primitive):
    """Turns an int64 scalar n into a dim: the result is an empty tensor of shape [n, 0]. See `size_of`."""

    dtypes = frozenset([I64])

    def infer(self, count: Value) -> TensorType:
        if count.rank:
            raise ModelError(f"a size must be a scalar, not {count.type}")
        known = count.known_dims()
        size = fresh_symbol() if known is None or is_long(known[0]) else known[0]
        require_sizes((size,))
        return TensorType(BOOL, (size, 0))

    def evaluate(self, count: Array) -> Array:
        if count > MAX_SYMBOL:
            raise InputError(f"a size of {count} is beyond the limit of {MAX_SYMBOL}")
        return np.empty((int(count), 0), BOOL)


class Call(Primitive, abstract=True):
    """Work done by the host's Python: strings, image decoding and users' functions.

    A subclass defines `infer`, giving `fresh_symbol()` for each size that depends on data, and `evaluate`.
    """

    evaluate: ClassVar[Callable[..., Any]]


def iota(size: Dim) -> Value:
    return Iota(size)()


def size_of(count: Value) -> Dim:
    """A one-element integer tensor as a dim. A negative one stops the run."""
    return Size()(count.astype(I64).reshape()).shape[0]


def with_short_sizes(x: Value) -> Value:
    """x with a new symbol for each size whose formula is long. In a stack of crops, each layer can double that."""
    if not isinstance(x.type, TensorType) or not any(map(is_long, x.shape)):
        return x
    return x.reshape(*(size_of(ir.constant(size)) if is_long(size) else size for size in x.shape))


def concat(parts: Sequence[Operand], axis: int = 0) -> Value:
    return Concat(axis)(*promote(*parts))


def stack(parts: Sequence[Operand], axis: int = 0) -> Value:
    return concat([part.unsqueeze(axis) for part in promote(*parts)], axis)


def take(x: Operand, indices: Operand, axis: int = 0) -> Value:
    return Gather(axis)(x, indices)
