"""Runs a template's epilogue on results that lie in scratch.

The large templates keep their epilogues in functions of their own, which they call by address. All a model's products
then share one function, and only the short epilogues differ.
"""

from __future__ import annotations

from collections.abc import Sequence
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
from netkiln.plan.terms import Load, Store, dense_accesses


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


def _write_finisher(call: Call, arguments: list[Argument], kernel: Scheduled, row_axis: int, grain: int) -> Entry:
    e = Evaluator(call.k.module.draft(I32, ADDRESS, ADDRESS, ADDRESS, I64, *_block_types(kernel)), arguments)
    _, address, _, stride = e.k.parameters[:4]  # the arguments and scratch are where a kernel has them
    totals = Ptr(address, scalar.register_type(kernel.template.total_dtype))
    e.hoist(kernel.store)
    first_row, height, step, start, stop, *others = e.k.parameters[-len(_block_types(kernel)) :]
    block = Block(first_row, height, Span(start, stop), tuple(others), step)
    if _rounds_channels(kernel):
        _finish_by_columns(e, kernel, block, row_axis, totals, stride, grain)
    else:
        with e.k.loop(height) as nth:
            place = [*others[:row_axis], first_row + nth * step, *others[row_axis:]]
            finish_row(e, kernel, place, block.columns, totals + nth * stride, grain)
    e.k.ret(0)
    return e.finish("epilogue")


def _rounds_channels(kernel: Scheduled) -> bool:
    """Whether it stores bytes, with parameters for each column."""
    *_, column = kernel.coordinates
    has_parameters = any(isinstance(term, Load) and term.variables == {column} for term in kernel.store.walk())
    return kernel.store.value.dtype in BYTES and isinstance(column.extent, int) and has_parameters


def _finish_by_columns(
    e: Evaluator, kernel: Scheduled, block: Block, row_axis: int, totals: Ptr, stride: Int, grain: int
) -> None:
    """Goes down a few vectors of columns at a time, so that their scales, biases and masks stay in registers."""
    *outer, column = kernel.coordinates
    row, lanes, (start, stop) = outer.pop(row_axis), e.k.target.lanes, block.columns

    def finish_rows() -> None:
        e.hoist(kernel.store)
        with e.k.loop(block.height) as nth, e.scope({row: block.row + nth * block.step}):
            e.known[kernel.total] = (totals + (nth * stride + e.value(column) - start)).load(e.width)
            e.store(kernel.store)

    # Rounding is a long run of dependent steps, and four vectors of floats narrow into one register of bytes.
    extent = int(column.extent)
    wide = next((count * lanes for count in (4, 2) if count * lanes <= extent), lanes)
    with e.scope(dict(zip(outer, block.others, strict=True))):
        e.hoist(kernel.store)
        rest = start
        if wide > lanes:
            rest = start + (block.columns.size & -wide)
            for _ in e.whole_vectors(column, start, rest, wide):
                finish_rows()
        width = 2 * lanes if grain % (2 * lanes) == 0 == extent % (2 * lanes) else lanes
        if grain % wide or extent % wide or wide == lanes:
            for _ in e.vector_loop(column, rest, stop, is_aligned=grain % width == 0, width=width):
                finish_rows()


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
    with e.scope(dict(zip(outer, place, strict=True))):
        e.hoist(kernel.store)
        for _ in e.vector_loop(column, *columns, is_aligned=grain % width == 0, width=width):
            e.known[kernel.total] = (totals + (e.value(column) - columns.start)).load(width)
            e.store(kernel.store)
