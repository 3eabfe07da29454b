"""What expressions evaluate to: tensors, numbers, dims, strings, and lists and tuples of those."""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from types import UnionType
from typing import Any, TypeGuard, get_args, get_origin

import numpy as np

from netkiln import ir
from netkiln.errors import ModelError
from netkiln.ir import BOOL, F32, FLOATS, I64, Dim, DType, Expr, Value

MAX_ITEMS, MAX_TENSORS = 100_000, 10_000
"""The most items, and the most tensors, in an array that is made from a count, not spelled out."""

_MAX_DIM_TEXT = 2000
_KIND_NAMES = {int: "an integer", Dim: "an integer", float: "a scalar", bool: "a logical", str: "a string"}
_COMPARISONS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}
_ARITHMETIC: dict[str, Callable[[Any, Any], Any]] = {"+": operator.add, "-": operator.sub, "*": operator.mul}


@dataclass(frozen=True)
class Unbound:
    """A symbol that is declared, but that no input and no operator has given a value yet."""

    name: str

    def __repr__(self) -> str:
        return f"the unknown size {self.name}"


def describe(value: object) -> str:
    if isinstance(value, list | tuple):
        return f"{'an array' if isinstance(value, list) else 'a tuple'} of {len(value)}"
    return f"a tensor of {value.type}" if isinstance(value, Value) else repr(value)[:40]


def is_dim(value: object) -> TypeGuard[Dim]:
    return type(value) is int or isinstance(value, Expr)


def counted(count: Dim, limit: int) -> int:
    if not 0 <= int(count) <= limit:
        raise ModelError(f"an array cannot have {count} items; the limit is {limit}")
    return int(count)


def as_tensor(value: object, dtype: DType | None = None) -> Value:
    """Nested arrays make one tensor. Without a dtype, scalars are float32 and integers int64."""
    if isinstance(value, Value):
        return value if dtype is None else value.astype(dtype)
    leaves: list[Any] = [value]
    while leaves and all(isinstance(row, list | tuple) and len(row) == len(leaves[0]) for row in leaves):
        leaves = [item for row in leaves for item in row]
    if isinstance(value, list | tuple) and any(isinstance(item, Value) for item in leaves):
        return ir.stack(one_type(*(as_tensor(item, dtype) for item in value)))
    if not all(isinstance(item, int | float | Expr) for item in leaves):
        raise ModelError(f"{describe(value)} is not a tensor")
    kinds = set(map(type, leaves))
    natural = BOOL if kinds == {bool} else F32 if float in kinds or not kinds else I64
    return ir.constant(value, natural if dtype is None else dtype)


def one_type(*operands: object) -> list[Value]:
    """Tensors of one element type. Floats decide it before integers, and tensors before literals and single numbers."""
    values = [as_tensor(x) for x in operands]
    typed = [x for x in operands if isinstance(x, Value)]
    floats = [x for x in typed if x.dtype in FLOATS] or [x for x in values if x.dtype in FLOATS]
    deciding = [x for x in floats if ir.scalar_of(x) is None] or floats or typed or values
    dtype = np.result_type(*(x.dtype for x in deciding))
    return [as_tensor(x, dtype) for x in operands]


def convert(value: Any, kind: Any) -> Any:
    """The argument for a parameter with this annotation. tract gives constant tensors for numbers and arrays."""
    origin, kinds = get_origin(kind), get_args(kind)
    if kind is object:
        return value
    if origin is UnionType and kind != Dim:
        return convert(value, kinds[0])
    if kind is Value:
        return as_tensor(value)
    if origin in (list, Sequence, tuple) and isinstance(value, Value) and value.rank:
        value = [value[at] for at in range(counted(value.shape[0], MAX_TENSORS))]
    if origin in (list, Sequence) and isinstance(value, list | tuple):
        return [convert(item, kinds[0]) for item in value]
    if origin is tuple and isinstance(value, list | tuple) and len(value) == len(kinds):
        return tuple(map(convert, value, kinds))
    if isinstance(value, Value) and value.size == 1:
        value = ir.size_of(value) if kind == Dim and not value.known_dims() else _only_element(value)
    if kind == Dim and is_dim(value):
        return value
    accepted = {int: (int, Expr), float: (int, float), bool: (bool, int), str: (str,)}
    if isinstance(value, accepted.get(kind, ())):
        return kind(value)
    wanted = f"a tuple of {len(kinds)}" if origin is tuple else _KIND_NAMES.get(kind, "an array")
    raise ModelError(f"{describe(value)} is not {wanted}")


def _only_element(value: Value) -> Any:
    known = value.known_dims()
    return known[0] if known else value.constant().item()


def combine(sign: str, a: Any, b: Any) -> Any:
    """A binary operator on values that are not tensors."""
    numbers = all(type(x) in (int, float) for x in (a, b))
    if sign in ("==", "!=") and (numbers or type(a) is type(b)) and not isinstance(a, Expr):
        return (a == b) == (sign == "==")
    if sign == "in" and isinstance(b, list):
        return a in b
    if sign in ("&&", "||") and type(a) is type(b) is bool:
        return (a and b) if sign == "&&" else (a or b)
    if sign in _COMPARISONS and (numbers or type(a) is type(b) is str):
        return _COMPARISONS[sign](a, b)
    if sign == "+" and {type(a), type(b)} in ({list}, {str}):
        return a + b
    if isinstance(a, list | str) and sign == "*" and type(b) is int:
        counted(len(a) * b, MAX_ITEMS)
        return a * b
    if is_dim(a) and is_dim(b) and sign in "+-*/^":
        return bounded(_combine_integers(sign, a, b))
    if numbers and sign in "+-*/^":
        with np.errstate(all="ignore"):
            return float((_ARITHMETIC | {"/": operator.truediv, "^": operator.pow})[sign](np.float64(a), b))
    raise ModelError(f'"{sign}" cannot take {describe(a)} and {describe(b)}')


def _combine_integers(sign: str, a: Dim, b: Dim) -> Any:
    if sign in _ARITHMETIC:
        return _ARITHMETIC[sign](a, b)
    if (sign == "/" and b == 0) or (sign == "^" and a == 0 and int(b) < 0):
        raise ModelError("an integer is divided by zero")
    if sign == "^":
        cap = 64 + int(b) % 2  # enough to overflow, with the parity that decides the sign
        return int(int(a) ** max(-cap, min(int(b), cap)))
    return -(-a // b) if isinstance(a, int) and isinstance(b, int) and a * b < 0 else a // b


def bounded(dim: Dim) -> Dim:
    if (len(str(dim)) > _MAX_DIM_TEXT) if isinstance(dim, Expr) else (abs(dim) >= 2**64):
        raise ModelError("an integer expression is too large")
    return dim


def ranked(x: Value, rank: int) -> Value:
    """A shape implies any number of ones at its end."""
    return x.reshape(*x.shape, *[1] * (rank - x.rank))


def aligned(*operands: Value) -> list[Value]:
    """Operands that broadcast from the left, made to broadcast as NumPy's do."""
    rank = max(x.rank for x in operands)
    return trimmed([ranked(x, rank) if x.rank else x for x in operands])


def trimmed(operands: Sequence[Value], least: int = 0) -> list[Value]:
    """Operands without the leading ones that NNEF made them take, so that rewrites and kernels see plain weights."""
    plain = [_without_leading_ones(x, least) for x in operands]
    widest = max(range(len(operands)), key=lambda at: (operands[at].rank, plain[at].rank, not plain[at].is_constant))
    plain[widest] = operands[widest]
    return plain


def _without_leading_ones(x: Value, least: int) -> Value:
    ones = next((axis for axis, size in enumerate(x.shape[: x.rank - least]) if size != 1), x.rank - least)
    if isinstance(x.op, ir.Constant) and ones:
        return ir.constant(x.op.array.reshape(x.op.array.shape[ones:]))
    if x.node and isinstance(x.op, ir.Reshape):
        source = x.node.operands[0]
        if 0 < (added := x.rank - source.rank) <= ones and source.shape == x.shape[added:]:
            return source
    return x
