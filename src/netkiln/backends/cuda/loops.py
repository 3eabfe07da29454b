"""Triton source for the generic and the serial kernels."""

from __future__ import annotations

from collections.abc import Sequence

from netkiln import ir
from netkiln.backends.cuda import scalars
from netkiln.backends.cuda.expressions import Tile, lanes_for, load, volume
from netkiln.backends.cuda.source import Routine, Writer, block_for
from netkiln.ir import DType, dims
from netkiln.plan.loops import Loops
from netkiln.plan.serial import LineKernel, Updates
from netkiln.plan.terms import Reduced, Var

_TILE = 1024
_THREADS = 128
_SHORT_REDUCTION = 32


def write_loops(kernel: Loops, buffers: Sequence[DType]) -> Routine:
    """A row that has reductions of its own runs along the lanes. Else each element is a row."""
    reductions = [term for term in kernel.store.walk() if isinstance(term, Reduced)]
    if not any(term.over and term.variables <= set(kernel.outer) for term in reductions):
        every = kernel.outer + kernel.inner
        is_long = any(dims.high(volume(term.over)) > _SHORT_REDUCTION for term in reductions)
        tile = _rows_of(every, buffers, _THREADS if is_long else _TILE, lanes=1)
        tile.store(kernel.store)
        return tile.finish(dims.ceildiv(volume(every), tile.rows))
    widest = max(lanes_for(volume(nest)) for nest in (kernel.inner, *(term.over for term in reductions)))
    tile = _rows_of(kernel.outer, buffers, _TILE // widest)
    tile.hoist(kernel.store)
    with tile.spread(kernel.inner):
        tile.store(kernel.store)
    return tile.finish(dims.minimum(volume(kernel.inner), 1) * dims.ceildiv(volume(kernel.outer), tile.rows))


def _rows_of(variables: Sequence[Var], buffers: Sequence[DType], most: int, lanes: int | None = None) -> Tile:
    tile = Tile(buffers, rows := block_for(volume(variables), most), lanes)
    tile.bind(variables, tile.let(f"tl.program_id(0) * {rows} + tl.arange(0, {rows})[:, None]"), rows)
    return tile


def write_updates(kernel: Updates, buffers: Sequence[DType]) -> Routine:
    """Programs share out the columns, and each applies the updates in order."""
    tile = _rows_of([kernel.column], buffers, _THREADS, lanes=1)
    with tile.loop(tile.dim(kernel.row.extent)) as row:
        tile.bind([kernel.row], tile.let(f"origin + {row}"))
        tile.store(kernel.store)
        tile.line("tl.debug_barrier()")
    return tile.finish(dims.ceildiv(kernel.column.extent, tile.rows), warps=1)


def write_lines(kernel: LineKernel, buffers: Sequence[DType]) -> Routine:
    w = Writer(buffers)
    return _write_sort(w, kernel, kernel.op) if isinstance(kernel.op, ir.Sort) else _write_prefix(w, kernel, kernel.op)


def _write_prefix(w: Writer, kernel: LineKernel, op: ir.Prefix) -> Routine:
    """A program a line: sums go a block at a time, and the rest an element at a time."""
    dtype, length = kernel.dtype, w.dim(kernel.length)
    lanes = lanes_for(kernel.length) if op.kind == "sum" and dtype != ir.BOOL else 1
    total = w.let(f"tl.broadcast_to({scalars.literal(ir.identity_of(op.kind, dtype), dtype)}, [1])")
    with w.loop(w.dim(dims.ceildiv(kernel.length, lanes))) as step:
        at = w.let(f"{step} * {lanes} + tl.arange(0, {lanes})")
        place, mask = w.let(f"tl.program_id(0) * {length} + {at}"), w.let(f"{at} < {length}")
        x = w.let(scalars.decode(load(f"buffer0 + {place}", [mask]), dtype))
        own = w.let(scalars.decode(f"tl.cumsum({x}, 0)", dtype)) if lanes > 1 else x
        running = scalars.apply_map(w, ir.combining_map(op.kind, dtype), [dtype, dtype], [total, own])
        w.line(f"tl.store(buffer1 + {place}, {scalars.encode(running, dtype)}, {mask})")
        w.line(
            f"{total} = {total} + {scalars.decode(f'tl.sum({x}, 0)', dtype)}" if lanes > 1 else f"{total} = {running}"
        )
    return w.finish(kernel.lines)


def _write_sort(w: Writer, kernel: LineKernel, op: ir.Sort) -> Routine:
    """Each element finds its place by counting those that go before it."""
    size, length = block_for(kernel.length, 64), w.dim(kernel.length)
    blocks = dims.ceildiv(kernel.length, size)
    line, block = w.digits("tl.program_id(0)", [kernel.lines, blocks])

    def key(at: str) -> str:
        stored = load(f"buffer0 + {line} * {length} + {at}", [f"({at} < {length})"])
        return w.let(scalars.decode(stored, ir.U8 if kernel.dtype == ir.BOOL else kernel.dtype))

    def precedes(*keys: str) -> str:
        a, b = reversed(keys) if op.descending else keys
        return w.let(f"({a} < {b}) | (({b} != {b}) & ({a} == {a}))")

    own = w.let(f"{block} * {size} + tl.arange(0, {size})[:, None]")
    mine, rank = key(own), w.let(f"tl.full([{size}, {size}], 0, tl.int32)")
    with w.loop(w.dim(blocks)) as step:
        other = w.let(f"{step} * {size} + tl.arange(0, {size})[None, :]")
        theirs = key(other)
        before = w.let(f"{precedes(theirs, mine)} | (({precedes(mine, theirs)} == 0) & ({other} < {own}))")
        w.line(f"{rank} += ({before} & ({other} < {length})).to(tl.int32)")
    place = f"buffer1 + {line} * {length} + tl.sum({rank}, 1, keep_dims=True)"
    w.line(f"tl.store({place}, {own}.to(tl.int64), {own} < {length})")
    return w.finish(kernel.lines * blocks)


def write_requirement() -> Routine:
    """Fails its check unless a bool is true, so that the host need not wait to read it."""
    w = Writer([ir.BOOL])
    w.report("tl.load(buffer0) == 0", 0)
    return w.finish(1, warps=1)
