"""Sets and tables of element types that can mention ml_dtypes' types without importing it.

That import takes 0.7 s, as NumPy compares each of its thousands of promotion rules with all those before it, and few
models need it. So these collections hold names. A lookup imports nothing: whoever has such a type has imported it.
"""

from __future__ import annotations

import functools
import importlib
import sys
from collections.abc import Iterable, Iterator, Mapping, Set
from typing import Any, TypeAlias, TypeVar

import numpy as np

DType: TypeAlias = np.dtype[Any]
_Key = TypeVar("_Key")

NUMPY_NAMES = {
    **{"f64": "float64", "f32": "float32", "f16": "float16", "bf16": "bfloat16"},
    **{f"f8{form}": f"float8_{form}" for form in ("e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz")},
    **{"f8e8m0": "float8_e8m0fnu", "f6e2m3": "float6_e2m3fn", "f6e3m2": "float6_e3m2fn", "f4e2m1": "float4_e2m1fn"},
    **{f"i{bits}": f"int{bits}" for bits in (64, 32, 16, 8, 4, 2)},
    **{f"u{bits}": f"uint{bits}" for bits in (64, 32, 16, 8, 4, 2)},
    **{"bool": "bool", "str": "object"},
}
"""What NumPy calls each element type, by netkiln's name for it."""

_IN_NUMPY = ("f64", "f32", "f16", "i64", "i32", "i16", "i8", "u64", "u32", "u16", "u8", "bool", "str")


@functools.cache
def _named(name: str) -> DType:
    spelling = NUMPY_NAMES[name]
    return np.dtype(spelling if name in _IN_NUMPY else getattr(importlib.import_module("ml_dtypes"), spelling))


class _Names(dict[object, str]):
    """Gives each type's name, and "" for anything else. It learns ml_dtypes' types once they exist."""

    def __missing__(self, dtype: object) -> str:
        if len(self) < len(NUMPY_NAMES) and "ml_dtypes" in sys.modules:
            self.update({_named(name): name for name in NUMPY_NAMES})
        return self.get(dtype, "")


_NAMES = _Names({_named(name): name for name in _IN_NUMPY})


class TypeSet(Set[DType]):
    """A frozen set of element types, given by their names. Only listing its members makes them."""

    def __init__(self, *names: str) -> None:
        self.names = frozenset(names)

    def __contains__(self, dtype: object) -> bool:
        return _NAMES[dtype] in self.names

    def __iter__(self) -> Iterator[DType]:
        return (_named(name) for name in NUMPY_NAMES if name in self.names)

    def __len__(self) -> int:
        return len(self.names)

    def __hash__(self) -> int:
        return hash(frozenset(self))

    def __repr__(self) -> str:
        return f"TypeSet({', '.join(map(repr, sorted(self.names)))})"

    def __or__(self, other: Set[Any]) -> Set[DType]:
        names = _names_in(other)
        return frozenset((*self, *other)) if "" in names else TypeSet(*self.names | names)

    __ror__ = __or__

    def __and__(self, other: Set[Any]) -> TypeSet:
        return TypeSet(*self.names & _names_in(other))

    def __sub__(self, other: Set[Any]) -> TypeSet:
        return TypeSet(*self.names - _names_in(other))

    @classmethod
    def _from_iterable(cls, dtypes: Iterable[Any]) -> frozenset[Any]:
        """What the operators that `Set` supplies give."""
        return frozenset(dtypes)


def _names_in(dtypes: Set[Any]) -> frozenset[str]:
    return dtypes.names if isinstance(dtypes, TypeSet) else frozenset(_NAMES[dtype] for dtype in dtypes)


class TypeTable(Mapping[_Key, DType]):
    """Element types by some key, such as a format's code, given by their names. Each is made when it is asked for."""

    def __init__(self, names: Mapping[_Key, str]) -> None:
        self._names = names

    def __getitem__(self, key: _Key) -> DType:
        return _named(self._names[key])

    def __contains__(self, key: object) -> bool:
        return key in self._names

    def __iter__(self) -> Iterator[_Key]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)

    def inverse(self) -> Mapping[DType, _Key]:
        return _ByType({name: key for key, name in self._names.items()})


class _ByType(Mapping[DType, _Key]):
    def __init__(self, by_name: Mapping[str, _Key]) -> None:
        self._by_name = by_name

    def __getitem__(self, dtype: DType) -> _Key:
        try:
            return self._by_name[_NAMES[dtype]]
        except KeyError:
            raise KeyError(dtype) from None

    def __iter__(self) -> Iterator[DType]:
        return map(_named, self._by_name)

    def __len__(self) -> int:
        return len(self._by_name)
