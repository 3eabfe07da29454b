"""Typed values, with NumPy's operators."""

from __future__ import annotations

from collections.abc import Sequence
from types import EllipsisType
from typing import TYPE_CHECKING, NoReturn, TypeAlias

import numpy as np
from numpy.typing import DTypeLike

from netkiln import ir
from netkiln.errors import ModelError, NotStaticError
from netkiln.ir.dims import Dim, product
from netkiln.ir.dtypes import BOOL, F64, FLOATS, I64, Array, DType
from netkiln.ir.graph import Node
from netkiln.ir.op import Op, Operand
from netkiln.ir.types import OptionalType, Shape, TensorType, Type, UnknownType

if TYPE_CHECKING:
    from netkiln.ir.builder import Builder

Axes: TypeAlias = int | Sequence[int] | None
Subscript: TypeAlias = "Dim | slice | EllipsisType | None"


class Value:
    """An input of a graph or an output of a node. `==` is identity; `equal(a, b)` compares elements."""

    __slots__ = ("builder", "is_constant", "name", "node", "type")
    __array_ufunc__ = None  # makes `array + value` come here

    def __init__(self, type: Type, builder: Builder, node: Node | None = None, name: str | None = None) -> None:
        self.type, self.builder, self.node = type, builder, node
        self.name = name
        """The source model's name for this tensor, if it has one. Untrusted text, and not always unique."""
        self.is_constant = False
        """Whether it follows from constants alone; `constant()` then evaluates it."""

    @property
    def op(self) -> Op | None:
        return None if self.node is None else self.node.op

    @property
    def dtype(self) -> DType:
        if isinstance(self.type, TensorType):
            return self.type.dtype
        if isinstance(self.type, OptionalType):
            raise ModelError(f"a tensor is needed, not {self.type}")
        if self.type.dtype is None:
            raise NotStaticError.about(self, "an element type is not known at compile time")
        return self.type.dtype

    @property
    def shape(self) -> Shape:
        if isinstance(self.type, TensorType):
            return self.type.shape
        if isinstance(self.type, UnknownType):
            raise NotStaticError.about(self, "a rank is not known at compile time")
        raise ModelError(f"a tensor is needed, not {self.type}")

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> Dim:
        return self.type.size if isinstance(self.type, TensorType) else product(self.shape)

    def axis(self, axis: int) -> int:
        """The axis counted from the front."""
        rank = len(self.shape)
        return axis if type(axis) is int and 0 <= axis < rank else ir.normal_axis(axis, rank)

    def axes(self, axes: Axes) -> tuple[int, ...]:
        """The axes counted from the front, in order; None means all."""
        if axes is None:
            return tuple(range(self.rank))
        return tuple(sorted({self.axis(axis) for axis in ([axes] if isinstance(axes, int) else axes)}))

    def constant(self) -> Array:
        """The elements, which must be known at compile time."""
        if not self.is_constant:
            raise NotStaticError.about(self, f"{self.name or 'an input'} must be known at compile time")
        return ir.evaluate_constant(self)

    def known_dims(self) -> list[Dim] | None:
        """The elements of a small integer or bool tensor as dims, if they are known at compile time."""
        array = ir.literal_dims(self)
        return None if array is None else list(array.flat)

    def astype(self, dtype: DTypeLike) -> Value:
        if isinstance(self.type, TensorType) and self.type.dtype is dtype and self.builder is ir.builder.open_builder():
            return self
        return ir.Cast(np.dtype(dtype))(self)

    def reshape(self, *shape: Dim) -> Value:
        return ir.Reshape(shape)(self)

    def transpose(self, *order: int) -> Value:
        return ir.Transpose(tuple(map(self.axis, order)) or tuple(reversed(range(self.rank))))(self)

    def moveaxis(self, source: int, destination: int) -> Value:
        order = [axis for axis in range(self.rank) if axis != self.axis(source)]
        order.insert(self.axis(destination), self.axis(source))
        return self.transpose(*order)

    def swapaxes(self, a: int, b: int) -> Value:
        order = list(range(self.rank))
        order[self.axis(a)], order[self.axis(b)] = self.axis(b), self.axis(a)
        return self.transpose(*order)

    def broadcast_to(self, shape: Sequence[Dim]) -> Value:
        return ir.Broadcast(tuple(shape))(self)

    def unsqueeze(self, *axes: int) -> Value:
        rank, sizes = self.rank + len(axes), iter(self.shape)
        new = {ir.normal_axis(axis, rank) for axis in axes}
        if len(new) != len(axes):
            raise ModelError(f"the axes {list(axes)} repeat")
        return self.reshape(*(1 if axis in new else next(sizes) for axis in range(rank)))

    def squeeze(self, *axes: int) -> Value:
        gone = self.axes(axes)
        for axis in gone:
            ir.require_equal(self.shape[axis], 1, f"axis {axis} has size {{0}}, so it cannot be squeezed")
        return self.reshape(*(size for axis, size in enumerate(self.shape) if axis not in gone))

    def sum(self, axes: Axes = None, keep_dims: bool = False) -> Value:
        return ir.Reduce("sum", self.axes(axes), keep_dims)(self)

    def prod(self, axes: Axes = None, keep_dims: bool = False) -> Value:
        return ir.Reduce("prod", self.axes(axes), keep_dims)(self)

    def max(self, axes: Axes = None, keep_dims: bool = False) -> Value:
        return ir.Reduce("max", self.axes(axes), keep_dims)(self)

    def min(self, axes: Axes = None, keep_dims: bool = False) -> Value:
        return ir.Reduce("min", self.axes(axes), keep_dims)(self)

    def __getitem__(self, key: Subscript | tuple[Subscript, ...]) -> Value:
        return ir.subscript(self, key if isinstance(key, tuple) else (key,))

    def __add__(self, other: Operand) -> Value:
        return ir.Add()(*promote(self, other))

    def __radd__(self, other: Operand) -> Value:
        return ir.Add()(*promote(other, self))

    def __sub__(self, other: Operand) -> Value:
        return ir.Sub()(*promote(self, other))

    def __rsub__(self, other: Operand) -> Value:
        return ir.Sub()(*promote(other, self))

    def __mul__(self, other: Operand) -> Value:
        return ir.Mul()(*promote(self, other))

    def __rmul__(self, other: Operand) -> Value:
        return ir.Mul()(*promote(other, self))

    def __truediv__(self, other: Operand) -> Value:
        return ir.Div()(*_as_floats(promote(self, other)))

    def __rtruediv__(self, other: Operand) -> Value:
        return ir.Div()(*_as_floats(promote(other, self)))

    def __floordiv__(self, other: Operand) -> Value:
        return ir.FloorDiv()(*promote(self, other))

    def __rfloordiv__(self, other: Operand) -> Value:
        return ir.FloorDiv()(*promote(other, self))

    def __mod__(self, other: Operand) -> Value:
        return ir.FloorMod()(*promote(self, other))

    def __rmod__(self, other: Operand) -> Value:
        return ir.FloorMod()(*promote(other, self))

    def __pow__(self, other: Operand) -> Value:
        return ir.Pow()(*promote(self, other))

    def __rpow__(self, other: Operand) -> Value:
        return ir.Pow()(*promote(other, self))

    def __matmul__(self, other: Operand) -> Value:
        return ir.MatMul()(*promote(self, other))

    def __rmatmul__(self, other: Operand) -> Value:
        return ir.MatMul()(*promote(other, self))

    def __and__(self, other: Operand) -> Value:
        return ir.And()(*promote(self, other))

    def __or__(self, other: Operand) -> Value:
        return ir.Or()(*promote(self, other))

    def __xor__(self, other: Operand) -> Value:
        return ir.Xor()(*promote(self, other))

    __rand__, __ror__, __rxor__ = __and__, __or__, __xor__

    def __lshift__(self, other: Operand) -> Value:
        return ir.ShiftLeft()(*promote(self, other))

    def __rshift__(self, other: Operand) -> Value:
        return ir.ShiftRight()(*promote(self, other))

    def __lt__(self, other: Operand) -> Value:
        return ir.Less()(*promote(self, other))

    def __le__(self, other: Operand) -> Value:
        return ir.LessEqual()(*promote(self, other))

    def __gt__(self, other: Operand) -> Value:
        return ir.Less()(*promote(other, self))

    def __ge__(self, other: Operand) -> Value:
        return ir.LessEqual()(*promote(other, self))

    def __neg__(self) -> Value:
        return ir.Neg()(self)

    def __abs__(self) -> Value:
        return ir.Abs()(self)

    def __invert__(self) -> Value:
        return ir.Not()(self)

    def __bool__(self) -> NoReturn:
        raise TypeError("a value has no truth at build time; use `is None`, `where` or `cond`")

    def __iter__(self) -> NoReturn:
        raise TypeError("a value cannot be iterated; index it")

    def __repr__(self) -> str:
        return f"<{self.name or (self.op.name if self.op else 'value')}: {self.type}>"


def promote(*operands: Operand) -> list[Value]:
    """Values of one element type, by NumPy's rules: Python numbers and dims adapt to the others."""
    with ir.builder_for(operands) as builder:
        own = [x for x in operands if isinstance(x, Value) and x.builder is builder]
        if len(own) == len(operands) and len({x.dtype for x in own}) == 1:
            return own
        typed = {x.dtype for x in operands if isinstance(x, Value | np.ndarray | np.generic)}
        try:
            dtype = np.result_type(*typed) if typed else BOOL
        except TypeError:
            raise ModelError(f"{' and '.join(sorted(map(str, typed)))} have no common element type") from None
        if dtype not in FLOATS and any(type(x) is float for x in operands):
            dtype = F64
        elif dtype == BOOL and any(type(x) is int or isinstance(x, ir.Expr) for x in operands):
            dtype = I64
        return [x.astype(dtype) if isinstance(x, Value) else ir.constant(x, dtype) for x in operands]


def _as_floats(values: list[Value]) -> list[Value]:
    return [x if x.dtype in FLOATS else x.astype(F64) for x in values]
