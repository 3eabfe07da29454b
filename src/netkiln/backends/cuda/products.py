"""Triton source for the templates that run on tensor cores."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from netkiln import ir
from netkiln.backends.cuda import scalars
from netkiln.backends.cuda.expressions import Tile, load
from netkiln.backends.cuda.source import Routine, Writer, block_for, type_name
from netkiln.backends.cuda.templates import FACTOR_TYPES, OnlineAttention, Precision, TensorProduct
from netkiln.ir import Dim, DType, dims
from netkiln.plan.template import Scheduled
from netkiln.plan.windows import count_of, taps_of

ENOUGH_PROGRAMS = 120
"""About one for each of a large GPU's multiprocessors. With fewer, smaller tiles do better."""

_LEAST_BLOCK = 16


class Tiling(NamedTuple):
    rows: int
    columns: int
    depth: int
    stages: int


# Largest first. Each fits the 99 KB of shared memory that every GPU from compute capability 8.0 has.
_HALF_TILINGS = (Tiling(128, 128, 64, 3), Tiling(64, 64, 128, 3), Tiling(64, 32, 128, 4))
_TILINGS: dict[Precision, tuple[Tiling, ...]] = {
    "fp32": (Tiling(64, 64, 16, 3),),
    "tf32": (Tiling(128, 128, 32, 3), Tiling(64, 64, 32, 4)),
    "fp16": _HALF_TILINGS,
    "bf16": _HALF_TILINGS,
}


def _dot(w: Writer, a: str, b: str, total: str, precision: Precision) -> str:
    if precision == "tf32":
        a, b = scalars.round_to_tf32(w, a), scalars.round_to_tf32(w, b)
    factor, mode = type_name(FACTOR_TYPES[precision]), "tf32" if precision == "tf32" else "ieee"
    return f"tl.dot({a}.to({factor}), {b}.to({factor}), {total}, input_precision='{mode}')"


def _within(w: Writer, at: str, extent: Dim, block: int) -> list[str]:
    """The mask for a block of positions, unless blocks always fit."""
    return [] if extent % block == 0 else [w.let(f"{at} < {w.dim(extent)}")]


def write_products(kernel: Scheduled, product: TensorProduct, buffers: Sequence[DType]) -> list[Routine]:
    """A routine for each tiling that some sizes call for. A run takes the first that has enough programs."""
    routines: list[Routine] = []
    for tiling in _TILINGS[product.precision]:
        if routines and dims.low(routines[-1].programs) >= ENOUGH_PROGRAMS:
            break
        routines = [routine for routine in routines if dims.high(routine.programs) >= ENOUGH_PROGRAMS]
        routines.append(_write_product(kernel, product, buffers, _fitted(tiling, product, buffers)))
    return routines


def _fitted(tiling: Tiling, product: TensorProduct, buffers: Sequence[DType]) -> Tiling:
    """No larger than the product, and if it can be, of a depth that divides one tap's."""
    widening = max(1, max(x.itemsize for x in buffers[:2]) // FACTOR_TYPES[product.precision].itemsize)
    depth = block_for(product.depth * taps_of(product.rows), tiling.depth // widening, _LEAST_BLOCK)
    depth = next((x for x in (depth, depth // 2, depth // 4) if x >= _LEAST_BLOCK and product.depth % x == 0), depth)
    rows = block_for(count_of(product.rows), tiling.rows, _LEAST_BLOCK)
    return Tiling(rows, block_for(product.columns, tiling.columns, _LEAST_BLOCK), depth, tiling.stages)


def _write_product(kernel: Scheduled, product: TensorProduct, buffers: Sequence[DType], tiling: Tiling) -> Routine:
    height, width, slab, stages = tiling
    w, axes, rows = Tile(buffers, height, width), product.rows, count_of(product.rows)
    grid = [count_of(product.groups), dims.ceildiv(rows, height), dims.ceildiv(product.columns, width)]
    group, down, across = w.digits("tl.program_id(0)", grid)
    row = w.let(f"{down} * {height} + tl.arange(0, {height})[:, None]")
    column = w.let(f"{across} * {width} + tl.arange(0, {width})[None, :]")
    row_mask, column_mask = _within(w, row, rows, height), _within(w, column, product.columns, width)

    positions = zip(w.digits(row, [axis.extent for axis in axes]), axes, strict=True)
    starts = [w.let(f"{at} * {axis.step} - {w.dim(axis.before)}") for at, axis in positions]
    groups = w.digits(group, [axis.extent for axis in product.groups])
    first = w.strided(product.offset, groups + starts, [axis.stride for axis in product.groups + axes])
    first = w.let(f"tl.broadcast_to({first}, [{height}, 1])")
    depth, total = product.depth * taps_of(axes), w.let(f"tl.full([{height}, {width}], 0, tl.float32)")
    with w.loop(w.dim(dims.ceildiv(depth, slab))) as step:
        along = w.let(f"{step} * {slab} + tl.arange(0, {slab})")
        if product.depth % slab == 0:  # a slab lies within one tap
            tap, part = w.digits(step, [taps_of(axes), product.depth // slab])
            channel = w.let(f"{part} * {slab} + tl.arange(0, {slab})[None, :]")
        elif taps_of(axes) == 1:
            tap, channel = "0", f"{along}[None, :]"
        else:
            tap, channel = w.digits(f"{along}[None, :]", [taps_of(axes), product.depth])
        windows = [(start, axis) for start, axis in zip(starts, axes, strict=True) if axis.taps > 1]
        taps = dict(zip((start for start, _ in windows), w.digits(tap, [x.taps for _, x in windows]), strict=True))
        masks = row_mask + _within(w, f"{along}[None, :]", depth, slab)
        for start, axis in zip(starts, axes, strict=True):
            if axis.is_padded and axis.length is not None:
                at = w.let(f"{start} + {taps.get(start, 0)} * {axis.dilation}")
                masks.append(w.let(f"({at} >= 0) & ({at} < {w.dim(axis.length)})"))
        shift = w.strided(0, [*taps.values(), channel], [*(x.stride * x.dilation for _, x in windows), 1])
        a = w.let(load(f"buffer0 + ({first} + {shift})", masks))
        place = w.strided(product.weights.offset, [group, column, f"{along}[:, None]"], product.weights.strides)
        masks = column_mask + _within(w, f"{along}[:, None]", depth, slab)
        b = w.let(load(f"tl.broadcast_to(buffer1 + {place}, [{slab}, {width}])", masks))
        w.line(f"{total} = {_dot(w, a, b, total, product.precision)}")

    leading = [(w.let(f"origin + {group}"), 1), (row, height)][:: -1 if product.groups_last else 1]
    for var, (number, block) in zip(kernel.coordinates, [*leading, (column, width)], strict=True):
        w.bind([var], number, block)
    w.known[kernel.total] = total
    w.store(kernel.store)
    return w.finish(dims.product(grid), 8 if height * width >= 128 * 128 else 4, stages)


def write_attention(kernel: Scheduled, attention: OnlineAttention, buffers: Sequence[DType]) -> Routine:
    op, precision = attention.op, attention.precision
    head_block, value_block = (block_for(x, 2 * x, _LEAST_BLOCK) for x in (attention.head_size, attention.value_size))
    row_bytes = max(head_block, value_block) * max(x.itemsize for x in (*buffers[:3], FACTOR_TYPES[precision]))
    most = 64 if row_bytes <= 256 and precision != "fp32" else 32 if row_bytes <= 512 else _LEAST_BLOCK
    height, width = (block_for(x, most, _LEAST_BLOCK) for x in (attention.queries, attention.keys))
    w = Tile(buffers, height, value_block)
    grid = [attention.batch, attention.heads, dims.ceildiv(attention.queries, height)]
    batch, head, down = w.digits("tl.program_id(0)", grid)
    key_head, keys = w.let(f"{head} // {w.dim(attention.sharing)}"), w.dim(attention.keys)
    nothing = w.let(scalars.literal(-float("inf"), ir.F32))

    def read(slot: int, head: str, *axes: tuple[str, Dim, int]) -> str:
        """A block of an operand. Its last two axes are each given as positions, their extent and their count."""
        offset, strides = attention.views[slot]
        place = w.strided(offset, [batch, head, *(at for at, _, _ in axes)], strides)
        masks = [mask for axis in axes for mask in _within(w, *axis)]
        return w.let(load(f"tl.broadcast_to(buffer{slot} + {place}, {[count for _, _, count in axes]})", masks))

    query = w.let(f"{down} * {height} + tl.arange(0, {height})[:, None]")
    queries = (query, attention.queries, height)
    features = (w.let(f"tl.arange(0, {head_block})[None, :]"), attention.head_size, head_block)
    values = (w.let(f"tl.arange(0, {value_block})[None, :]"), attention.value_size, value_block)
    q, peak = read(0, head, queries, features), w.let(f"tl.broadcast_to({nothing}, [{height}, 1])")
    weight, total = (w.let(f"tl.full([{height}, {count}], 0, tl.float32)") for count in (1, value_block))
    offset = None if attention.causal_offset is None else w.dim(attention.causal_offset)
    seen = keys if offset is None else f"tl.minimum({keys}, ({down} + 1) * {height} + {offset})"
    with w.loop(f"({seen} + {width - 1}) // {width}") as step:
        key = w.let(f"{step} * {width} + tl.arange(0, {width})")
        as_rows, as_columns = ((w.let(key + form), attention.keys, width) for form in ("[:, None]", "[None, :]"))
        k = w.let(f"tl.trans({read(1, key_head, as_rows, features)})")
        scores = w.let(f"{_dot(w, q, k, 'None', precision)} * {scalars.literal(op.scale, ir.F32)}")
        if op.softcap:
            cap = scalars.literal(op.softcap, ir.F32)
            scores = w.let(f"{cap} * libdevice.tanh({scores} / {cap})")
        keeps = _within(w, *as_columns) + [f"({as_columns[0]} <= {query} + {offset})"] * (offset is not None)
        if len(attention.views) > 4:
            gate = scalars.decode(read(4, head, queries, as_columns), ir.BOOL)
            scores = w.let(f"tl.where({gate}, {scores}, 0.0)")
        if len(attention.views) > 3 and buffers[3] == ir.BOOL:
            keeps.append(scalars.decode(read(3, head, queries, as_columns), ir.BOOL))
        elif len(attention.views) > 3:
            scores = w.let(f"{scores} + {read(3, head, queries, as_columns)}")
        scores = w.let(f"tl.where({' & '.join(keeps)}, {scores}, {nothing})") if keeps else scores
        higher = w.let(f"tl.maximum({peak}, tl.max({scores}, 1, keep_dims=True))")
        shift = w.let(f"tl.where({higher} == {nothing}, 0.0, {higher})")
        p, decay = w.let(f"tl.exp({scores} - {shift})"), w.let(f"tl.exp({peak} - {shift})")
        w.line(f"{weight} = {weight} * {decay} + tl.sum({p}, 1, keep_dims=True)")
        w.line(f"{total} = {_dot(w, p, read(2, key_head, as_rows, values), f'{total} * {decay}', precision)}")
        w.line(f"{peak} = {higher}")

    # A row that sees no key has a weight of 0, and one with a NaN score has NaN.
    if op.masked_rows == "zero":
        zeroed = w.let(f"tl.full([1, {value_block}], 0, tl.float32)")  # 0 times an infinite value is NaN
        with w.loop(f"tl.max(({weight} != {weight}).to(tl.int32)) * (({keys} + {width - 1}) // {width})") as step:
            as_rows = (w.let(f"{step} * {width} + tl.arange(0, {width})[:, None]"), attention.keys, width)
            v = read(2, key_head, as_rows, values)
            w.line(f"{zeroed} += tl.sum({v}.to(tl.float32) * 0.0, 0, keep_dims=True)")
        result = f"tl.where({weight} > 0, {total} / {weight}, tl.where({weight} == 0, {total}, {zeroed}))"
    else:
        result = f"{total} / tl.where(origin + {keys} > 0, {weight}, 1.0)"
    w.known[kernel.total] = w.let(result)
    numbers = [(f"(origin + {batch})", 1), (query, height), (f"(origin + {head})", 1), (values[0], value_block)]
    for var, (number, block) in zip(kernel.coordinates, numbers, strict=True):
        w.bind([var], number, block)
    w.store(kernel.store)
    return w.finish(dims.product(grid), stages=2)
