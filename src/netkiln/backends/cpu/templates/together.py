"""Code for sibling products in one launch. One function serves them all, and reads their description as arguments."""

from __future__ import annotations

from collections.abc import Sequence
from enum import IntEnum, auto

from netkiln.backends.cpu.llvm.spans import Span
from netkiln.backends.cpu.llvm.values import I64, Ptr, Val, least, most, parts, quotient
from netkiln.backends.cpu.templates.calls import Argument, Call, Routine, call_kernel, in_slots
from netkiln.plan.siblings import Together
from netkiln.plan.template import Scheduled


class _Word(IntEnum):
    """A sibling's record. Its own arguments follow, and then the next one's record."""

    LENGTH = 0
    FUNCTION = auto()
    FIRST_COLUMN = auto()
    COLUMNS = auto()
    UNIT = auto()
    """The columns in each panel of a product, or in each head of a generic kernel."""
    OWN_COLUMNS = auto()
    """For a generic kernel, the columns of its own work. 0 for a product."""
    ARGUMENTS = auto()


def emit_together(call: Call, kernel: Together, routines: Sequence[Routine]) -> None:
    """`routines` are the siblings' own."""
    description = call.word(len(routines)), call.word(kernel.width), call.later_arguments()
    for sibling, routine in zip(kernel.siblings, routines, strict=True):
        is_product = isinstance(sibling.kernel, Scheduled)
        unit = sibling.kernel.template.column_width if isinstance(sibling.kernel, Scheduled) else sibling.head_size
        own_columns = 0 if is_product else sibling.kernel.work.columns.extent
        record: list[Argument] = [routine.function, sibling.first_column, sibling.columns, unit, own_columns]
        call.arguments += [_Word.ARGUMENTS + len(routine.arguments), *record, *in_slots(routine, sibling.slots)]
    call.continue_with(_run_siblings, description)


def _run_siblings(call: Call, description: tuple[Val, Val, Ptr]) -> None:
    k, (count, width, first_record) = call.k, description
    cursor = k.var(first_record.address)
    with k.loop(count):
        record = Ptr(cursor.get(), I64)
        length, function, first_column, columns, unit, own_columns = (record[at] for at in range(_Word.ARGUMENTS))
        cursor.set((record + length).address)
        start = most(call.columns.start * width - first_column, 0)
        stop = least(call.columns.stop * width - first_column, columns)
        with k.when(start < stop):
            units, arguments = Span(quotient(start, unit), parts(stop, unit)), record + int(_Word.ARGUMENTS)
            with k.when(own_columns == 0) as otherwise:
                call_kernel(function, arguments, call.rows, units, call.scratch)
                otherwise()
                heads = quotient(columns, unit)
                with k.loop(*call.rows) as row:
                    own_rows = Span(row * heads + units.start, row * heads + units.stop)
                    call_kernel(function, arguments, own_rows, Span(0, own_columns), call.scratch)
