"""The template that writes rows as micro/rounded.py reads them. It rounds as `ops.quantization.round_blocks` does."""

from __future__ import annotations

from collections.abc import Sequence

from netkiln.backends.cpu.micro.rounded import RoundedByCodes
from netkiln.backends.cpu.micro.tile import pad_depth
from netkiln.ir import Dim, DType, Value
from netkiln.plan.contractions import rows_in_place
from netkiln.plan.regions import Cut, Need, Work
from netkiln.plan.template import Template
from netkiln.plan.windows import Axis, count_of, merge_axes

_TICKS_PER_ELEMENT = 1


class RoundedRows(Template, abstract=True):
    rows: tuple[Axis, ...]
    offset: Dim
    blocks: Dim
    """In each row."""
    block: int
    dtype: DType
    length: int
    """Of a block with its trailer."""
    sum_factor: int

    takes_epilogue = False

    @property
    def extents(self) -> tuple[Dim, ...]:
        return count_of(self.rows), self.blocks * self.length

    @property
    def total_dtype(self) -> DType:
        return self.dtype

    @property
    def work(self) -> Work:
        return Work(count_of(self.rows) * self.blocks * self.block * _TICKS_PER_ELEMENT, Cut(count_of(self.rows)))

    @property
    def result_axes(self) -> Sequence[Axis]:
        return [Axis(count_of(self.rows), 0)]

    @property
    def input_needs(self) -> Sequence[Need]:
        return [Need(0, self.rows)]


def rounded_rows(x: Value, micro: RoundedByCodes) -> Value:
    """x[..., depth] as the microkernel's left operand."""
    padded = pad_depth(x, micro.block)
    source, offset, _, rows = rows_in_place(padded, 0)
    blocks, sum_factor = padded.shape[-1] // micro.block, 1 if micro.shared_offset is None else micro.shared_offset
    rounded = RoundedRows(merge_axes(rows), offset, blocks, micro.block, micro.left, micro.group, sum_factor)(source)
    return rounded.reshape(*x.shape[:-1], rounded.shape[-1])
