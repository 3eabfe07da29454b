"""Element types. They are NumPy's own; types narrower than a byte take a byte each, and strings are objects."""

from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from netkiln.ir.lazy_dtypes import NUMPY_NAMES, TypeSet, TypeTable

DType: TypeAlias = np.dtype[Any]
Array: TypeAlias = NDArray[Any]

BY_NAME = TypeTable({name: name for name in NUMPY_NAMES})
NAMES = BY_NAME.inverse()

F64, F32, F16 = (BY_NAME[name] for name in ("f64", "f32", "f16"))
I64, I32, I16, I8 = (BY_NAME[name] for name in ("i64", "i32", "i16", "i8"))
U64, U32, U16, U8 = (BY_NAME[name] for name in ("u64", "u32", "u16", "u8"))
BOOL, STRING = BY_NAME["bool"], BY_NAME["str"]

# Touching one of these imports ml_dtypes. To test for one where any model may pass, use `NAMES` or a `TypeSet`.
BF16: DType
I4: DType
I2: DType
U4: DType
U2: DType

if not TYPE_CHECKING:

    def __getattr__(name: str) -> DType:
        if name in ("BF16", "I4", "I2", "U4", "U2"):
            return BY_NAME[name.lower()]
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


HALVES = TypeSet("f16", "bf16")
FLOAT8 = TypeSet("f8e4m3fn", "f8e4m3fnuz", "f8e5m2", "f8e5m2fnuz", "f8e8m0")
TINY_FLOATS = FLOAT8 | TypeSet("f6e2m3", "f6e3m2", "f4e2m1")
NARROW_FLOATS = HALVES | TINY_FLOATS
FLOATS = NARROW_FLOATS | {F32, F64}
SIGNED = TypeSet("i64", "i32", "i16", "i8", "i4", "i2")
UNSIGNED = TypeSet("u64", "u32", "u16", "u8", "u4", "u2")
INTEGERS = SIGNED | UNSIGNED
NUMBERS = FLOATS | INTEGERS
BITS = INTEGERS | {BOOL}
ORDERED = NUMBERS | {BOOL}
ANY = ORDERED | {STRING}

SUB_BYTE_INTEGERS = TypeSet("i4", "i2", "u4", "u2")
_WITH_INFINITY = TypeSet("f64", "f32", "f16", "bf16", "f8e5m2")


def facts_of(dtype: DType) -> Any:
    """The `finfo` or the `iinfo` of a type of number."""
    if dtype.type.__module__ == "numpy":
        return np.finfo(dtype) if dtype in FLOATS else np.iinfo(dtype)
    import ml_dtypes

    return ml_dtypes.finfo(dtype) if dtype in FLOATS else ml_dtypes.iinfo(dtype)


def bit_width(dtype: DType) -> int:
    return int(facts_of(dtype).bits) if dtype in TINY_FLOATS or dtype in SUB_BYTE_INTEGERS else 8 * dtype.itemsize


def limits(dtype: DType) -> tuple[Any, Any]:
    """The least and the greatest finite value."""
    if dtype == BOOL:
        return False, True
    facts, number = facts_of(dtype), float if dtype in FLOATS else int
    return number(facts.min), number(facts.max)


def extremes(dtype: DType) -> tuple[Any, Any]:
    """The least and the greatest value, infinities included where the type has them."""
    return (-np.inf, np.inf) if dtype in _WITH_INFINITY else limits(dtype)


def working_type(dtype: DType) -> DType:
    """The type that arithmetic on `dtype` is done in, before the result is rounded or wrapped back."""
    if dtype in NARROW_FLOATS:
        return F32
    if dtype in SUB_BYTE_INTEGERS:
        return I8 if dtype in SIGNED else U8
    return dtype


def convert(array: Array, dtype: DType) -> Array:
    """The meaning of Cast. A float becomes an integer by truncation, saturating at 32 bits or more, with NaN as 0."""
    if array.dtype == dtype:
        return array
    with np.errstate(all="ignore"):
        array = array.astype(working_type(array.dtype), copy=False)
        if array.dtype in FLOATS and dtype in INTEGERS:
            wide = dtype if dtype.itemsize >= 4 else I32
            least, most = limits(wide)
            floats = np.nan_to_num(array.astype(F64), nan=0.0)
            too_big = floats >= float(most)
            array = np.where(too_big, wide.type(most), np.where(too_big, 0, np.maximum(floats, least)).astype(wide))
        return array.astype(dtype if dtype == F16 else working_type(dtype), copy=False).astype(dtype, copy=False)
