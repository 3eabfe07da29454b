"""Kernels whose elements depend on those before them: running totals, sorts and scatters."""

from __future__ import annotations

from netkiln import ir
from netkiln.ir import Dim, DType
from netkiln.ir.records import record
from netkiln.plan.launch import Kernel
from netkiln.plan.regions import Cut, Work
from netkiln.plan.template import StoringKernel
from netkiln.plan.terms import Store, Var


@record
class LineKernel(Kernel):
    """Prefix or Sort along the last axis. Its buffers are the input, the output and, for a sort, a spare output."""

    op: ir.Prefix | ir.Sort
    dtype: DType
    lines: Dim
    length: Dim

    @property
    def result_size(self) -> Dim:
        return self.lines * self.length

    @property
    def symbols(self) -> frozenset[ir.Symbol]:
        return ir.symbols_of([self.lines, self.length])

    @property
    def work(self) -> Work:
        return Work(self.result_size * (50 if isinstance(self.op, ir.Sort) else 4), Cut(self.lines))

    @property
    def kind(self) -> str:
        return self.op.name


@record
class Updates(StoringKernel):
    """Stores that may hit one place twice, so one thread does them row by row."""

    row: Var
    column: Var
    store: Store

    @property
    def sizes(self) -> list[Dim]:
        return [self.row.extent, self.column.extent]

    @property
    def result_size(self) -> Dim:
        return self.row.extent

    @property
    def work(self) -> Work:
        return Work(self.row.extent * self.column.extent, Cut(1))
