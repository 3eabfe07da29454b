"""Where the operands and the result of one key head lie."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from netkiln.backends.cpu.llvm import scalar
from netkiln.backends.cpu.llvm.spans import digits
from netkiln.backends.cpu.llvm.values import F32, LINE, U8, Int, Ptr, Val
from netkiln.backends.cpu.templates.attention.plan import AttentionTemplate, Role, TiledAttention
from netkiln.backends.cpu.templates.expressions import Evaluator


class Matrix(NamedTuple):
    """Keys or values, one to a row."""

    start: Ptr
    stride: Int

    def row(self, number: Int) -> Ptr:
        return self.start + number * self.stride

    def from_row(self, number: Int) -> Matrix:
        return Matrix(self.row(number), self.stride)


class QueryRows(NamedTuple):
    """The queries of one key head, or their results."""

    start: Ptr
    head_stride: Int
    position_stride: Int
    sharing: Int

    def row(self, query: Int) -> Ptr:
        position, head = digits(query, [0, self.sharing])
        return self.start + (head * self.head_stride + position * self.position_stride)


class Head:
    def __init__(self, e: Evaluator, p: AttentionTemplate, batch: Int, number: Int) -> None:
        self.e, self.k, self.p, self.batch, self.number = e, e.k, p, batch, number
        self.query_count, self.key_count = e.dim(p.queries), e.dim(p.keys)
        # Dividing by a number that is compiled in is much quicker.
        self.sharing = p.sharing if isinstance(p.sharing, int) else e.dim(p.sharing)

    def operand(self, role: Role) -> tuple[Ptr, Sequence[Int]]:
        """Where this head's part of an input starts, and the strides of its other axes."""
        slot = self.p.roles.index(role)
        offset, strides = self.p.views[slot]
        batch_stride, head_stride, *rest = map(self.e.dim, strides)
        start = self.e.buffer(slot, scalar.storage_type(self.p.element_types[slot])) + self.e.dim(offset)
        return start + (self.batch * batch_stride + self.number * head_stride), rest

    def queries(self) -> QueryRows:
        start, (head_stride, position_stride, _) = self.operand("queries")
        return QueryRows(start, head_stride, position_stride, self.sharing)

    def keys(self) -> Matrix:
        start, (stride, _) = self.operand("keys")
        return Matrix(start, stride)

    def values(self) -> Matrix:
        start, (stride, _) = self.operand("values")
        return Matrix(start, stride)

    def results(self, p: TiledAttention) -> QueryRows:
        e, heads = self.e, p.key_heads * p.sharing
        head_stride = e.dim(p.value_size * (p.positions if p.heads_first else 1))
        position_stride = e.dim(p.value_size * (1 if p.heads_first else heads))
        start = self.batch * e.dim(heads * p.positions * p.value_size) + self.number * self.sharing * head_stride
        return QueryRows(
            e.buffer(len(p.views) + p.has_partials, F32) + start, head_stride, position_stride, self.sharing
        )

    def partial(self, chunk: Int, query: Int) -> Ptr:
        """What a chunk of keys gives a query. Both kernels have these in the slot after their common inputs."""
        e, p = self.e, self.p
        head = (self.batch * e.dim(p.chunks) + chunk) * e.dim(p.key_heads) + self.number
        return e.buffer(len(p.views), F32) + (head * self.query_count + query) * p.partial_size

    def lanes_within(self, size: int, start: Int) -> Val | None:
        """The lanes from `start` that lie within a row, or None if all do."""
        lanes = self.k.target.lanes
        is_whole = size % lanes == 0 or (isinstance(start, int) and start + lanes <= size)
        return None if is_whole else self.k.first_lanes(size - start, lanes)

    def load(self, row: Ptr, size: int, start: Int) -> Val:
        """One vector of a key or a value, as float32, with zeros past its end."""
        stored = (row + start).load(self.k.target.lanes, self.lanes_within(size, start))
        return scalar.decode(stored, self.p.key_dtype)


def prefetch(row: Ptr, size: int, write: bool = False) -> None:
    for offset in range(0, size * row.element.bits // 8, LINE):
        (row.of(U8) + offset).prefetch(2, write)
