"""The template that lists the positions at which a bool vector is true."""

from __future__ import annotations

from netkiln import ir
from netkiln.backends.cpu.llvm.values import I64, U8
from netkiln.backends.cpu.templates.expressions import Evaluator
from netkiln.backends.cpu.templates.ranking.sorting import each_true_lane, vectors_of
from netkiln.ir import Dim, DType, Value
from netkiln.plan.regions import Cut, Work
from netkiln.plan.template import Scheduled, Template

_BOOLS_AT_ONCE = 32


class Compaction(Template, abstract=True):
    """How many elements of a bool vector are true, and then their positions. The rest is not written."""

    length: Dim

    takes_epilogue = False

    @property
    def extents(self) -> tuple[Dim, ...]:
        return (1 + self.length,)

    @property
    def total_dtype(self) -> DType:
        return ir.I64

    @property
    def work(self) -> Work:
        return Work(self.length, Cut(1))


def claim_non_zero(x: Value) -> Value | None:
    """NonZero of anything else expands into that of a bool vector."""
    if x.rank != 1 or x.dtype != ir.BOOL:
        return None
    found = Compaction(x.size)(x)
    return ir.take(found, ir.iota(ir.size_of(found[0])) + 1)[None]


def emit_compaction(e: Evaluator, kernel: Scheduled, p: Compaction) -> None:
    k, bools, output = e.k, e.buffer(0, U8), e.buffer(1, I64)
    found = k.var(0)
    for at, mask in vectors_of(k, e.dim(p.length), _BOOLS_AT_ONCE):
        with each_true_lane(k, (bools + at).load(_BOOLS_AT_ONCE, mask) != 0) as lane:
            found.set(found.get() + 1)
            output[found.get()] = at + lane
    output[0] = found.get()
