"""Values that are spelled out in the graph: constants, and small tensors of dims."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from netkiln.errors import ModelError, UnsupportedError
from netkiln.ir.dims import Dim, Expr, plain
from netkiln.ir.dtypes import BITS, BOOL, I32, I64, NAMES, STRING, Array, DType, convert
from netkiln.ir.op import Operand, Primitive
from netkiln.ir.records import computed_once
from netkiln.ir.types import TensorType
from netkiln.ir.value import Value

FOLD_LIMIT = 1024
"""Tensors of up to this many elements fold as the graph is built. Larger ones stay recipes until they are packed."""

DIMS_LIMIT = 64
"""Tensors of up to this many elements may hold dims."""

DIM_DTYPES = (I64, I32, BOOL)


class Constant(Primitive, eq=False):
    """An array, which may be mapped from a file. Small ones are equal by content, large ones by identity."""

    array: Array

    @computed_once
    def _key(self) -> Hashable:
        array = self.array
        if array.size > FOLD_LIMIT:
            return id(array)
        return array.dtype, array.shape, tuple(array.flat) if array.dtype == STRING else array.tobytes()

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Constant) and self._key == other._key

    def infer(self) -> TensorType:
        if self.array.dtype not in NAMES:
            raise UnsupportedError(f"the element type {self.array.dtype} is not supported")
        return TensorType(self.array.dtype, self.array.shape)


class Dims(Primitive):
    """A small tensor whose elements, in row-major order, are dims."""

    elements: tuple[Dim, ...]
    shape: tuple[int, ...]
    dtype: DType = I64

    def simplify(self, *inputs: Value) -> Value | None:
        if self.symbols or self.dtype not in DIM_DTYPES:
            return None
        return constant(np.array([_wrapped(x, self.dtype) for x in self.elements], self.dtype).reshape(self.shape))

    def infer(self) -> TensorType:
        if self.dtype not in DIM_DTYPES or len(self.elements) != np.prod(self.shape):
            raise ModelError(f"{len(self.elements)} dims do not make a tensor of {self.dtype} and shape {self.shape}")
        return TensorType(self.dtype, self.shape)


def _wrapped(dim: Dim, dtype: DType) -> Dim:
    """Folded arithmetic is exact, so a number wraps here as the machine's would."""
    if isinstance(dim, Expr) or dtype == BOOL:
        return dim
    half = 1 << (8 * dtype.itemsize - 1)
    return (int(dim) + half) % (2 * half) - half


def constant(content: Any, dtype: DTypeLike | None = None) -> Value:
    """A value from an array, or from numbers and dims in nested lists. A large array is not copied."""
    wanted = None if dtype is None else np.dtype(dtype)
    if not isinstance(content, np.ndarray | np.generic):
        objects = np.array(content, object)
        if any(isinstance(x, Expr) for x in objects.flat):
            return dims_value(objects).astype(I64 if wanted is None else wanted)
        exact = wanted is not None and wanted.kind in "iu" and all(type(x) is int for x in objects.flat)
        try:
            content = np.array(content, wanted if exact else None)
        except OverflowError as error:
            raise ModelError(str(error)) from None
    array = np.asarray(content)
    array = array.astype(STRING) if array.dtype.kind in "UT" else array
    return Constant(array if wanted is None else convert(array, wanted))()


def dims_value(dims: Sequence[Dim] | Array, dtype: DType = I64) -> Value:
    array = np.array(dims, object)
    return Dims(tuple(_wrapped(plain(x), dtype) for x in array.flat), array.shape, dtype)()


def as_value(operand: Operand, like: Value | None = None) -> Value:
    if isinstance(operand, Value):
        return operand
    adapts = like is not None and not isinstance(operand, np.ndarray | np.generic)
    return constant(operand, like.dtype if like is not None and adapts else None)


def literal_dims(value: Value) -> Array | None:
    """The elements as an object array of dims, if the value is a literal that can be read so."""
    match value.op:
        case Dims(elements, shape):
            return np.array(elements, object).reshape(shape)
        case Constant(array) if array.dtype in BITS and array.size <= FOLD_LIMIT:
            return np.array([int(x) for x in array.flat], object).reshape(array.shape)
    return None


def scalar_of(value: Value) -> Any:
    """The Python number in a one-element constant, or None for any other value."""
    op = value.op
    return op.array.item() if isinstance(op, Constant) and op.array.size == 1 else None


def full(shape: Sequence[Dim], fill: Operand, dtype: DTypeLike | None = None) -> Value:
    value = fill if isinstance(fill, Value) else constant(fill, dtype)
    return (value if dtype is None else value.astype(dtype)).broadcast_to(shape)
