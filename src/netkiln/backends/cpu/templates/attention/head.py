"""What both forms of attention share: where one key head's operands lie, and how its scores are masked."""

from __future__ import annotations

import math
from collections.abc import Sequence

from netkiln import ir
from netkiln.backends.cpu.llvm import scalar
from netkiln.backends.cpu.llvm.spans import digits
from netkiln.backends.cpu.llvm.values import F32, I32, LINE, U8, Int, Ptr, Val, least, most, select
from netkiln.backends.cpu.templates.attention.plan import TiledAttention
from netkiln.backends.cpu.templates.expressions import Evaluator


class Head:
    def __init__(self, e: Evaluator, p: TiledAttention, batch: Int, head: Int) -> None:
        self.e, self.k, self.p, self.batch, self.head = e, e.k, p, batch, head
        self.count = e.dim(p.sharing * p.queries)

    def _operand(self, slot: int, dtype: ir.DType = ir.F32) -> tuple[Ptr, list[Int]]:
        """Where this head's part of an input starts, and the strides of its other axes."""
        offset, strides = self.p.views[slot]
        batch, head, *rest = map(self.e.dim, strides)
        start = self.e.buffer(slot, scalar.storage_type(dtype)) + self.e.dim(offset)
        return start + (self.batch * batch + self.head * head), rest

    def _place(self, number: Int) -> Sequence[Int]:
        """A query's head among those that share keys, and its position."""
        return (0, number) if self.p.sharing == 1 else digits(number, [0, self.e.dim(self.p.queries)])

    def _result(self) -> tuple[Ptr, Int, Int]:
        """Where this head's part of the result starts, and the strides of the sharing heads and of the positions."""
        e, p = self.e, self.p
        heads = p.key_heads * p.sharing
        head_stride = e.dim(p.value_size * (p.queries if p.heads_first else 1))
        query_stride = e.dim(p.value_size * (1 if p.heads_first else heads))
        start = self.batch * e.dim(heads * p.queries * p.value_size) + self.head * e.dim(p.sharing) * head_stride
        return e.buffer(len(p.views), F32) + start, head_stride, query_stride

    def _mask_entries(self, slot: int, key: Val, dtype: ir.DType) -> Val:
        raise NotImplementedError

    def _masked(self, score: Val, key: Val, positions: Val | None) -> Val:
        """Either the keys or the queries' positions lie along the lanes."""
        p = self.p
        if p.op.softcap:
            score = scalar.apply_map(ir.Tanh(), [ir.F32], [score / p.op.softcap]) * p.op.softcap
        if len(p.views) > 4:
            score = select(self._mask_entries(4, key, ir.BOOL) != 0, score, 0.0)
        if p.mask_dtype is not None:
            entries = self._mask_entries(3, key, p.mask_dtype)
            score = select(entries != 0, score, -math.inf) if p.mask_dtype == ir.BOOL else score + entries
        if p.causal_offset is not None and positions is not None:
            first_seeing = self.k.int(most(least(key - self.e.dim(p.causal_offset), 2**31 - 1), 0)).to(I32)
            score = select(positions >= first_seeing, score, -math.inf)
        return score


def prefetch(row: Ptr, size: int, write: bool = False) -> None:
    for offset in range(0, 4 * size, LINE):
        (row.of(U8) + offset).prefetch(2, write)
