"""Writes the instructions of branches and loops."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence

from netkiln import ir
from netkiln.backends.cpu.runtime.places import Places
from netkiln.backends.cpu.runtime.program import Code
from netkiln.backends.cpu.runtime.table import Table
from netkiln.errors import Fault
from netkiln.ir import Dim, Node, Value

WriteBody = Callable[[Places, ir.Graph], None]
"""Writes the nodes of a branch or of a loop's body."""

_Sizes = Mapping[Dim, int]
"""The registers of symbols that are about to get their values."""


def write_branch(places: Places, node: Node, op: ir.If, write_body: WriteBody) -> None:
    table = places.table
    condition = places.scalar(node.operands[0])
    captured = [places.address(x) for x in node.operands[1:]]
    sizes = _new_sizes(table, (dim for y in node.outputs for dim in y.shape))
    outputs = [table.register() for _ in node.outputs]
    for branch, test in ((op.then, (table.dim(0), condition)), (op.otherwise, (condition, table.dim(1)))):
        with table.when_less(*test):
            inner, results = Places(table, places.constants, branch, captured), list(branch.outputs.values())
            write_body(inner, branch)
            moves = zip(outputs, inner.hand_over(results), strict=True)
            table.assign([*moves, *_size_moves(table, sizes, node.outputs, results)])
    _define_all(table, sizes, node)
    for y, address in zip(node.outputs, outputs, strict=True):
        places.own(y, address)


def write_loop(places: Places, node: Node, op: ir.Loop, write_body: WriteBody) -> None:
    table, count = places.table, op.carried
    limit, starts, *inputs = node.operands
    parameters = list(op.body.inputs.values())[1 : 1 + count]
    goes_on, *results = op.body.outputs.values()
    finals, stacks = node.outputs[:count], node.outputs[count:]

    # The loop ends when `trips` reaches `stop`, which a false condition sets to 0.
    is_counted = bool(stacks) and table.knows(stacks[0].shape[0])
    most = table.dim(stacks[0].shape[0]) if is_counted else places.scalar(limit)
    trips, stop = table.result(Code.SET), table.result(Code.MULTIPLY, most, places.scalar(starts))

    addresses = [places.address(x) for x in inputs]
    carried = [table.result(Code.MOVE, address) for address in addresses[:count]]
    for address in carried:
        table.emit(Code.RETAIN, address)
    table.most_blocks += len(results)
    varying = _new_sizes(table, (dim for x in parameters for dim in x.shape))
    table.assign(_size_moves(table, varying, parameters, inputs[:count]))

    # A stack whose size is known gets all its room at once. Any other starts empty, and grows.
    row_sizes = _new_sizes(table, (dim for y in stacks for dim in y.shape[1:]))
    rooms = [
        table.result(Code.MOVE, places.bytes(y) if all(map(table.knows, y.shape)) else table.dim(0)) for y in stacks
    ]
    collected = [table.result(Code.ALLOCATE, room) for room in rooms]

    with table.when_less(trips, stop, repeat=True):
        _define_all(table, varying, node)
        # The body may hand its iteration on, so that needs a buffer of its own.
        iteration = table.result(Code.ALLOCATE, table.dim(8))
        table.emit(Code.COPY, iteration, table.result(Code.LOCATE, trips), table.dim(8))
        arguments = [iteration, *carried, *addresses[count:]]
        inner = Places(table, places.constants, op.body, arguments, owned={iteration, *carried})
        write_body(inner, op.body)
        for y, row, address, room in zip(stacks, results[count:], collected, rooms, strict=True):
            _fix_row_shape(table, node, row_sizes, y, row, trips)
            _append(table, inner.address(row), inner.bytes(row), trips, address, room)
        table.emit(Code.MULTIPLY, stop, stop, inner.scalar(goes_on))
        moves = zip(carried, inner.hand_over(results[:count]), strict=True)
        table.assign([*moves, *_size_moves(table, varying, parameters, results[:count])])
        table.emit(Code.ADD, trips, trips, table.dim(1))

    last_sizes = {after: varying[before] for before, after in _dim_pairs(parameters, finals) if before in varying}
    _define_all(table, {**last_sizes, **row_sizes}, node)
    _define_all(table, {y.shape[0]: trips for y in stacks if not is_counted}, node)
    for y, address in zip(node.outputs, carried + collected, strict=True):
        places.own(y, address)


def _new_sizes(table: Table, dims: Iterable[Dim]) -> _Sizes:
    """A register, set to 0 here, for each dim that has no value yet."""
    return {dim: table.result(Code.SET) for dim in dict.fromkeys(dims) if not table.knows(dim)}


def _dim_pairs(first: Sequence[Value], second: Sequence[Value]) -> Iterable[tuple[Dim, Dim]]:
    return (pair for x, y in zip(first, second, strict=True) for pair in zip(x.shape, y.shape, strict=True))


def _size_moves(table: Table, sizes: _Sizes, wanted: Sequence[Value], got: Sequence[Value]) -> list[tuple[int, int]]:
    """What gives the symbols in the shapes of `wanted` the matching sizes of `got`."""
    return [(sizes[symbol], table.dim(size)) for symbol, size in _dim_pairs(wanted, got) if symbol in sizes]


def _define_all(table: Table, sizes: _Sizes, node: Node) -> None:
    for symbol, register in sizes.items():
        table.define(symbol, register, node.origin)


def _fix_row_shape(table: Table, node: Node, sizes: _Sizes, stack: Value, row: Value, trips: int) -> None:
    """The first row gives a stack the sizes that only the body knows, and later ones must agree."""
    for symbol, size in zip(stack.shape[1:], map(table.dim, row.shape), strict=True):
        if symbol in sizes:
            with table.when_less(trips, table.dim(1)):
                table.emit(Code.MOVE, sizes[symbol], size)
            message = "a value that the loop collects changes a size from {0} to {1}"
            table.check(sizes[symbol], "==", size, Fault.at(node.origin, message))


def _append(table: Table, row: int, row_bytes: int, rows: int, stack: int, room: int) -> None:
    """Copies a row to the end of a stack, whose room doubles when it is full."""
    used = table.result(Code.MULTIPLY, rows, row_bytes)
    needed = table.result(Code.ADD, used, row_bytes)
    with table.when_less(room, needed):
        table.emit(Code.ADD, room, used, needed)
        larger = table.result(Code.ALLOCATE, room)
        table.emit(Code.COPY, larger, stack, used)
        table.emit(Code.RELEASE, stack)
        table.emit(Code.MOVE, stack, larger)
    table.emit(Code.COPY, table.result(Code.ADD, stack, used), row, row_bytes)
