"""Runs a template's epilogue on results that lie in scratch.

The large templates keep their epilogues in functions of their own, which they call by address. All a model's products
then share one function, and only the short epilogues differ.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Literal, NamedTuple

from netkiln.backends.cpu.llvm import scalar
from netkiln.backends.cpu.llvm.emit import Function
from netkiln.backends.cpu.llvm.sharing import subroutine
from netkiln.backends.cpu.llvm.spans import Span
from netkiln.backends.cpu.llvm.values import ADDRESS, I32, I64, LINE, U8, Int, Ptr, Ty, Val
from netkiln.backends.cpu.templates.calls import Address, Argument, Call, Entry, Passed
from netkiln.backends.cpu.templates.expressions import Evaluator
from netkiln.ops.quantization import BYTES
from netkiln.plan.template import Scheduled
from netkiln.plan.terms import Store, dense_accesses


class Block(NamedTuple):
    """Some rows of a result. Rows differ in one coordinate, and columns are the last."""

    row: Int
    """That coordinate of the first row."""
    height: Int
    columns: Span
    others: tuple[Int, ...]
    """The remaining coordinates, in order."""
    step: Int = 1
    """How much the coordinate grows from row to row."""

    @property
    def words(self) -> list[Int]:
        return [self.row, self.height, self.step, *self.columns, *self.others]


class Epilogue(NamedTuple):
    finisher: Val
    fetcher: Passed | None
    fetched: Ptr | None
    """The fetcher's records."""
    arguments: Ptr
    scratch: Ptr
    can_fail: bool
    """Whether it checks indices."""

    def finish(self, block: Block, totals: Ptr, stride: Int) -> None:
        """Computes and stores the block, whose totals lie in rows that are `stride` elements apart."""
        k = self.finisher.k
        addresses = self.arguments.address, totals.address, self.scratch.address
        status = k.call(self.finisher, I32, *addresses, k.int(stride), *map(k.int, block.words))
        if self.can_fail:
            with k.when(status != 0):
                k.ret(status)

    def prefetch(self, call: Call, block: Block) -> None:
        """Starts to fetch what `finish` will read and write, while the block's totals are still to be computed."""
        assert self.fetcher is not None
        call.run(self.fetcher, self.fetched, block)


def pass_epilogue(
    call: Call, kernel: Scheduled, row_axis: int, grain: int, fetch_level: Literal[1, 2] | None = None
) -> Epilogue:
    """Writes the kernel's epilogue, and adds it to the call's arguments.

    A block's rows run along the coordinate `row_axis`. Its columns are as `finish_row` takes them.
    """
    own: list[Argument] = []
    finisher = call.address(_write_finisher(call, own, kernel, row_axis, grain))
    fetcher = fetched = None
    if fetch_level is not None:
        form, records = _describe_fetching(kernel, row_axis, fetch_level)
        fetcher, fetched = call.pass_subroutine(_fetch, form), call.pass_table(records)
    return Epilogue(finisher, fetcher, fetched, call.pass_table(own), call.scratch, kernel.store.can_fail)


def _block_types(kernel: Scheduled) -> list[Ty]:
    return [I64] * (len(kernel.coordinates) + 3)


@contextmanager
def _each_row(e: Evaluator, kernel: Scheduled, row_axis: int) -> Iterator[tuple[Val, list[Int], Span]]:
    """A loop over the rows of the block that the function is given. Gives each one's number, place and columns."""
    first_row, count, step, start, stop, *others = e.k.parameters[-len(_block_types(kernel)) :]
    with e.k.loop(count) as nth:
        yield nth, [*others[:row_axis], first_row + nth * step, *others[row_axis:]], Span(start, stop)


def _write_finisher(call: Call, arguments: list[Argument], kernel: Scheduled, row_axis: int, grain: int) -> Entry:
    e = Evaluator(call.k.module.draft(I32, ADDRESS, ADDRESS, ADDRESS, I64, *_block_types(kernel)), arguments)
    _, address, _, stride = e.k.parameters[:4]  # the arguments and scratch are where a kernel has them
    totals = Ptr(address, scalar.register_type(kernel.template.total_dtype))
    e.hoist(kernel.store)
    with _each_row(e, kernel, row_axis) as (nth, place, columns):
        finish_row(e, kernel, place, columns, totals + nth * stride, grain)
    e.k.ret(0)
    return e.finish("epilogue")


class _Fetching(NamedTuple):
    level: Literal[1, 2]
    accesses: tuple[tuple[int, bool], ...]
    """For each buffer, the bytes of an element, and whether it will be written."""


def _describe_fetching(kernel: Scheduled, row_axis: int, level: Literal[1, 2]) -> tuple[_Fetching, list[Argument]]:
    """With a record for each buffer: its address, an offset, and the strides of a block's rows and `others`."""
    *outer, column = kernel.coordinates
    in_order = [outer[row_axis], *outer[:row_axis], *outer[row_axis + 1 :]]
    accesses = []
    records: list[Argument] = []
    for access in dense_accesses(kernel.store, column):
        if access.index.variables.isdisjoint(outer):
            continue  # what every row reads, such as a bias, is in cache already
        dtype = access.value.dtype if isinstance(access, Store) else access.dtype
        accesses.append((scalar.storage_type(dtype).bits // 8, isinstance(access, Store)))
        records += [Address(access.slot), access.index.offset, *(access.index.stride(var) or 0 for var in in_order)]
    return _Fetching(level, tuple(accesses)), records


@subroutine
def _fetch(k: Function, form: _Fetching, records: Ptr, block: Block) -> None:
    length, streams = len(block.others) + 3, []
    for nth, (size, writes) in enumerate(form.accesses):
        address, offset, row_stride, *strides = (records[nth * length + word] for word in range(length))
        offset += block.row * row_stride + block.columns.start
        for position, stride in zip(block.others, strides, strict=True):
            offset += position * stride
        streams.append((Ptr(address.to(ADDRESS), U8) + offset * size, block.step * row_stride * size, size, writes))
    with k.loop(block.height) as row:
        for start, row_bytes, size, writes in streams:
            with k.loop(0, block.columns.size * size, LINE) as at:
                (start + (row * row_bytes + at)).prefetch(form.level, write=writes)


def finish_row(e: Evaluator, kernel: Scheduled, place: Sequence[Int], columns: Span, totals: Ptr, grain: int) -> None:
    """Finishes a stretch of the last coordinate, whose results start at `totals`. `place` gives the other coordinates.

    The stretch starts at a multiple of `grain`, and stops at one or at the coordinate's end.
    """
    *outer, column = kernel.coordinates
    lanes = e.k.target.lanes
    # Several vectors at once let the steps of a long formula overlap.
    width = next((n * lanes for n in (4, 2) if grain % (n * lanes) == 0 == column.extent % (n * lanes)), lanes)

    def finish(count: int) -> None:
        e.known[kernel.total] = (totals + (e.value(column) - columns.start)).load(count)
        e.store(kernel.store)

    with e.scope(dict(zip(outer, place, strict=True))):
        e.hoist(kernel.store)
        start = columns.start
        if wide := _width_for_bytes(kernel, lanes, width):
            start, width = start + (columns.size & -wide), lanes
            for _ in e.whole_vectors(column, columns.start, start, wide):
                finish(wide)
        for _ in e.vector_loop(column, start, columns.stop, is_aligned=grain % width == 0, width=width):
            finish(width)


def _width_for_bytes(kernel: Scheduled, lanes: int, width: int) -> int:
    """A greater width for as much of a row as it fits, or 0. Rounding to bytes is a long run of dependent steps."""
    extent = kernel.coordinates[-1].extent
    if kernel.store.value.dtype not in BYTES or not isinstance(extent, int):
        return 0
    return next((count * lanes for count in (4, 2) if width < count * lanes <= extent), 0)
