"""The types of values."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import TypeAlias

from netkiln.ir.dims import Dim, Expr, product, substitute
from netkiln.ir.dtypes import NAMES, DType
from netkiln.ir.records import computed_once, record

Shape: TypeAlias = "tuple[Dim, ...]"


def show_shape(shape: Shape) -> str:
    return f"[{', '.join(map(str, shape))}]"


@record
class TensorType:
    dtype: DType
    shape: Shape

    @computed_once
    def size(self) -> Dim:
        """The count of elements."""
        return product(self.shape)

    def dims(self) -> Iterator[Dim]:
        return iter(self.shape)

    def substitute(self, values: Mapping[Expr, Dim]) -> TensorType:
        if not values:
            return self
        shape = tuple([dim if type(dim) is int else substitute(dim, values) for dim in self.shape])
        return self if shape == self.shape else TensorType(self.dtype, shape)

    def __str__(self) -> str:
        return NAMES[self.dtype] + show_shape(self.shape)


@dataclass(frozen=True, slots=True)
class UnknownType:
    """A value whose rank, and perhaps element type, is settled only when the graph is specialised for its inputs."""

    dtype: DType | None = None

    def dims(self) -> Iterator[Dim]:
        return iter(())

    def substitute(self, values: Mapping[Expr, Dim]) -> UnknownType:
        return self

    def __str__(self) -> str:
        return "unknown" if self.dtype is None else f"{NAMES[self.dtype]}[...]"


@dataclass(frozen=True, slots=True)
class SequenceType:
    """A list of tensors. In `shape`, None marks an axis on which they may differ; no shape means an unknown rank."""

    dtype: DType
    shape: tuple[Dim | None, ...] | None
    empty: bool = False
    """Whether it certainly has no elements, so that its shape binds nothing."""

    def dims(self) -> Iterator[Dim]:
        return (dim for dim in self.shape or () if dim is not None)

    def substitute(self, values: Mapping[Expr, Dim]) -> SequenceType:
        shape = self.shape and tuple(None if dim is None else substitute(dim, values) for dim in self.shape)
        return SequenceType(self.dtype, shape, self.empty)

    def __str__(self) -> str:
        sizes = "..." if self.shape is None else ", ".join("*" if dim is None else str(dim) for dim in self.shape)
        return f"sequence({NAMES[self.dtype]}[{sizes}])"


@dataclass(frozen=True, slots=True)
class OptionalType:
    content: Type

    def dims(self) -> Iterator[Dim]:
        return self.content.dims()

    def substitute(self, values: Mapping[Expr, Dim]) -> OptionalType:
        return OptionalType(self.content.substitute(values))

    def __str__(self) -> str:
        return f"optional({self.content})"


Type: TypeAlias = TensorType | UnknownType | SequenceType | OptionalType
