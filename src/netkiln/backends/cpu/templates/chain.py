"""Code that runs a chain, as `plan/chain.py` describes one. One function serves them all, and reads its description.

A thread's scratch holds, in turn: each strip's present origin; a copy of one stage's arguments; the stages' own
scratch; and the strips. A strip's *origin* is the address at which the whole value would start, for its lines to lie in
the strip.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from enum import IntEnum, auto
from typing import NamedTuple

from netkiln.backends.cpu.llvm.emit import Function
from netkiln.backends.cpu.llvm.spans import Span, each_period, each_piece
from netkiln.backends.cpu.llvm.values import ADDRESS, I64, LINE, U8, Int, Ptr, Val, least, most, select
from netkiln.backends.cpu.templates.calls import Address, Argument, Call, Routine, call_kernel, in_slots
from netkiln.ir import Dim, dims
from netkiln.plan.chain import Chain, Stage

_USUAL_STRIPS_IN_L2 = 1.25


class _Word(IntEnum):
    """The start of the record of a strip or of a stage, which has the fields of its `Pace`."""

    LENGTH = 0
    LINES = auto()
    RATE = auto()
    BEHIND = auto()
    AHEAD = auto()


class _StripWord(IntEnum):
    KEPT = len(_Word)
    LINE_BYTES = auto()
    BYTES = auto()


class _StageWord(IntEnum):
    FUNCTION = len(_Word)
    RESULT_SIZE = auto()
    ROWS_PER_LINE = auto()
    COLUMNS = auto()
    ARGUMENT_COUNT = auto()
    ARGUMENTS = auto()
    """After these come pairs: the position of an argument, and the number of the strip whose origin it is."""


class _Description(NamedTuple):
    steps: Val
    band: Val
    strip_count: Val
    stage_count: Val
    scratch_offset: Val
    strips_offset: Val
    first_record: Ptr
    """The strips' records come first, and then the stages'."""


def emit_chain(call: Call, chain: Chain, routines: Sequence[Routine]) -> tuple[Dim, int]:
    """`routines` are the stages' own. Gives the scratch that it needs, and what that seldom exceeds."""
    header_bytes = 8 * (len(chain.strips) + max(len(routine.arguments) for routine in routines))
    stage_bytes = max(int(routine.scratch_bytes) for routine in routines)
    scratch_offset = header_bytes + -header_bytes % LINE
    strips_offset = scratch_offset + stage_bytes + -stage_bytes % LINE
    counts = chain.steps, chain.band, len(chain.strips), len(chain.stages), scratch_offset, strips_offset
    description = _Description._make([*map(call.word, counts), call.later_arguments()])

    # A strip has a spare line of cache, into which a move may overrun.
    sizes = [(dims.floordiv(strip.bytes_for(chain.band), LINE) + 2) * LINE for strip in chain.strips]
    for strip, size in zip(chain.strips, sizes, strict=True):
        call.arguments += _with_length([*strip.pace, strip.kept, strip.line_bytes, size])
    for stage, routine in zip(chain.stages, routines, strict=True):
        call.arguments += _with_length(_stage_record(stage, routine, chain.slot_count))
    call.continue_with(_run_bands, description)
    return strips_offset + sum(sizes), strips_offset + int(_USUAL_STRIPS_IN_L2 * call.k.target.l2_bytes)


def _with_length(words: Sequence[Argument]) -> list[Argument]:
    return [1 + len(words), *words]


def _stage_record(stage: Stage, routine: Routine, first_strip: int) -> list[Argument]:
    arguments, patches = in_slots(routine, stage.slots), list[Argument]()
    for position, argument in enumerate(arguments):
        if isinstance(argument, Address) and argument.slot >= first_strip:
            patches += [position, argument.slot - first_strip]
            arguments[position] = 0
    work = stage.kernel.result_size, stage.rows_per_line, stage.kernel.work.columns.extent
    return [*stage.pace, routine.function, *work, len(arguments), *arguments, *patches]


class _Band(NamedTuple):
    sample: Int
    steps: Span
    resumes: Val
    """Whether this thread's last band was the one before it in the sample, so that the strips hold its halo."""


def _run_bands(call: Call, chain: _Description) -> None:
    k, origins = call.k, call.scratch.of(I64)
    follows = k.var(call.resumes)
    with each_period(k, call.rows, chain.steps) as (sample, steps), each_piece(k, steps, chain.band) as own:
        band = _Band(sample, own, follows.get() & (k.int(own.start) > 0))
        follows.set(True)
        cursor, strip_start = k.var(chain.first_record.address), k.var((call.scratch + chain.strips_offset).address)

        @contextmanager
        def each_record(count: Val) -> Iterator[tuple[Val, Ptr]]:
            with k.loop(count) as number:
                record = Ptr(cursor.get(), I64)
                cursor.set((record + record[_Word.LENGTH]).address)
                yield number, record

        with each_record(chain.strip_count) as (number, strip):
            start = Ptr(strip_start.get(), U8)
            _slide(k, strip, band, start, origins + number)
            strip_start.set((start + strip[_StripWord.BYTES]).address)
        with each_record(chain.stage_count) as (_, stage):
            _run_stage(k, stage, band, origins, origins + chain.strip_count, call.scratch + chain.scratch_offset)


def _line_at(record: Ptr, step: Int, margin: Val) -> Int:
    """The line that lies so far past a step's first, within the sample."""
    return least(most(record[_Word.RATE] * step + margin, 0), record[_Word.LINES])


def _slide(k: Function, strip: Ptr, band: _Band, start: Ptr, origin: Ptr) -> None:
    """Makes the first line that the band touches the strip's first, moving there what the last band left for it."""
    line_bytes = strip[_StripWord.LINE_BYTES]
    first = _line_at(strip, band.steps.start, select(band.resumes, strip[_StripWord.KEPT], -strip[_Word.BEHIND]))
    skipped_bytes = (band.sample * strip[_Word.LINES] + first) * line_bytes
    with k.when(band.resumes):
        kept = Ptr((origin[0] + skipped_bytes).to(ADDRESS), U8)
        kept_bytes = (_line_at(strip, band.steps.start, strip[_Word.AHEAD]) - first) * line_bytes
        with k.loop(0, kept_bytes, LINE) as offset:  # upwards, so the two places may overlap
            (start + offset).store((kept + offset).load(LINE))
    origin[0] = start.address.to(I64) - skipped_bytes


def _run_stage(k: Function, stage: Ptr, band: _Band, origins: Ptr, arguments: Ptr, scratch: Ptr) -> None:
    ahead = stage[_Word.AHEAD]
    first = _line_at(stage, band.steps.start, select(band.resumes, ahead, -stage[_Word.BEHIND]))
    stop = _line_at(stage, band.steps.stop, ahead)
    with k.when((k.int(first) < stop) & (stage[_StageWord.RESULT_SIZE] > 0)):
        given, count = stage + int(_StageWord.ARGUMENTS), stage[_StageWord.ARGUMENT_COUNT]
        with k.loop(count) as position:
            arguments[position] = given[position]
        with k.loop(count + int(_StageWord.ARGUMENTS), stage[_Word.LENGTH], 2) as patch:
            arguments[stage[patch]] = origins[stage[patch + 1]]

        lines_before, rows_per_line = band.sample * stage[_Word.LINES], stage[_StageWord.ROWS_PER_LINE]
        rows = Span((lines_before + first) * rows_per_line, (lines_before + stop) * rows_per_line)
        call_kernel(stage[_StageWord.FUNCTION], arguments, rows, Span(0, stage[_StageWord.COLUMNS]), scratch)
