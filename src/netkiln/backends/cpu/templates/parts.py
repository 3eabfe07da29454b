"""Code for the table of a Concat's parts. One function serves every table, and reads it as arguments."""

from __future__ import annotations

from collections.abc import Sequence
from enum import IntEnum, auto

from netkiln.backends.cpu.llvm.spans import Span, each_stretch
from netkiln.backends.cpu.llvm.values import Ptr
from netkiln.backends.cpu.templates.calls import Argument, Call, Routine, call_kernel, in_slots
from netkiln.plan.parts import ROWS_AT_ONCE, Parts


class _Word(IntEnum):
    """A part's record. After the last record come the parts' own arguments."""

    FUNCTION = 0
    ROWS_EACH = auto()
    COLUMNS = auto()
    FIRST_ARGUMENT = auto()
    """In words from the first record."""


def emit_parts(call: Call, kernel: Parts, routines: Sequence[Routine]) -> None:
    """`routines` are the parts' own."""
    table = call.later_arguments()
    own: list[Argument] = []
    for part, routine in zip(kernel.parts, routines, strict=True):
        first_argument = len(_Word) * len(routines) + len(own)
        call.arguments += [routine.function, part.rows_each, part.kernel.work.columns.extent, first_argument]
        own += in_slots(routine, part.slots)
    call.arguments += own
    call.continue_with(_fill_parts, table)


def _fill_parts(call: Call, table: Ptr) -> None:
    with each_stretch(call.k, call.rows, ROWS_AT_ONCE) as rows, call.k.loop(*call.columns) as part:
        record = table + part * len(_Word)
        function, rows_each, columns, first_argument = (record[int(word)] for word in _Word)
        own_rows = Span(rows.start * rows_each, rows.stop * rows_each)
        call_kernel(function, table + first_argument, own_rows, Span(0, columns), call.scratch)
