"""The base of hand-scheduled kernels. Lowering puts one in the graph as an operator, with its operands laid out."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Sequence
from typing import TYPE_CHECKING, ClassVar, Self

from netkiln import ir
from netkiln.ir import Dim, DType, dims
from netkiln.ir.records import computed_once, record
from netkiln.plan.launch import Kernel
from netkiln.plan.regions import Need, Work, needs_of_store
from netkiln.plan.terms import Load, Store, Total, Var
from netkiln.plan.windows import Axis

if TYPE_CHECKING:
    from netkiln.plan.joins import Place


class Template(ir.Op, abstract=True):
    """Its kernel's slots hold the node's inputs, then the stored result, then whatever else the epilogue reads."""

    takes_epilogue: ClassVar[bool] = True
    """Whether the maps that follow it can run on each element before that is stored."""
    may_overlap: ClassVar[bool] = True
    """As `Kernel.may_overlap`."""

    @property
    def extents(self) -> tuple[Dim, ...]:
        """The shape of the result. Its axes are the kernel's *coordinates*, and vectors run along the last."""
        raise NotImplementedError

    @property
    def total_dtype(self) -> DType:
        """The type of the result, before any epilogue."""
        return ir.F32

    def infer(self, *inputs: ir.Value) -> ir.Type:
        return ir.TensorType(self.total_dtype, self.extents)

    @property
    def work(self) -> Work:
        raise NotImplementedError

    @property
    def result_axes(self) -> Sequence[Axis]:
        """How the rows of the work run through the first coordinates, an axis for each. Their strides are not used."""
        return ()

    @property
    def input_needs(self) -> Sequence[Need]:
        return ()

    @property
    def scratch_bytes(self) -> Dim:
        return 0

    @property
    def flops(self) -> Dim:
        return 0

    @property
    def sibling_key(self) -> Hashable:
        """Templates with one first input and equal keys differ only in their columns, and may share a launch."""
        return None

    @property
    def column_width(self) -> int:
        """If it has a `sibling_key`, how much of the last coordinate each column of the work covers."""
        return 1

    @property
    def stand_in_slots(self) -> tuple[int, ...]:
        """The inputs that it never reads, for which the first input is passed again."""
        return ()

    def reading_from(self, place: Place) -> Self | None:
        """The template for a first input that is a part of a wider buffer, if it can read one there."""
        return None


class StoringKernel(Kernel):
    """A kernel whose results go through one `Store`."""

    store: Store

    @property
    def sizes(self) -> Iterable[Dim]:
        """The dims that it uses outside the store."""
        raise NotImplementedError

    @property
    def slot_count(self) -> int:
        return 1 + max(term.slot for term in self.store.walk() if isinstance(term, Load | Store))

    @computed_once
    def symbols(self) -> frozenset[ir.Symbol]:
        return ir.symbols_of([*self.store.dims(), *self.sizes])


@record
class Scheduled(StoringKernel):
    """A template with its epilogue, which is a store of an expression in the coordinates and the template's total."""

    template: Template
    coordinates: tuple[Var, ...]
    store: Store

    @property
    def total(self) -> Total:
        return Total(self.template.total_dtype, self.coordinates)

    @property
    def sizes(self) -> Iterable[Dim]:
        return self.template.symbols

    @property
    def result_size(self) -> Dim:
        return dims.product(self.template.extents)

    @computed_once
    def work(self) -> Work:
        return self.template.work

    @computed_once
    def needs(self) -> Sequence[Need]:
        described = self.template.input_needs
        # The epilogue may read one of the template's inputs too, and must not be taken to speak for the template.
        others = set(range(self.store.slot)) - {need.slot for need in described}
        counters = list(zip(self.coordinates, self.template.result_axes, strict=False))
        return [*described, *(Need(slot, ()) for slot in sorted(others)), *needs_of_store(self.store, counters)]

    @property
    def may_overlap(self) -> bool:
        return self.template.may_overlap

    @property
    def scratch_bytes(self) -> Dim:
        return self.template.scratch_bytes

    @property
    def flops(self) -> Dim:
        return self.template.flops

    @property
    def kind(self) -> str:
        return self.template.name
