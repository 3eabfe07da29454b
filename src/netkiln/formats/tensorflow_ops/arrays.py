"""Shapes, and the operators that rearrange a tensor."""

from collections.abc import Sequence

import numpy as np

from netkiln import ir
from netkiln.errors import ModelError
from netkiln.formats.tensorflow_ops.registry import an_int, ints, operator, operators
from netkiln.ir import I32, Dim, DType, Value, dims, where
from netkiln.ops import shapes
from netkiln.ops.activations import Clip
from netkiln.ops.shapes import elements_of, sizes_in
from netkiln.ops.spatial import ReverseSequence, Roll

operators(
    BroadcastArgs=lambda a, b: ir.dims_value(ir.broadcast_shapes(sizes_in(a), sizes_in(b)), a.dtype),
    BroadcastTo=lambda x, shape: x.broadcast_to(sizes_in(shape)),
    Concat=lambda axis, *parts: ir.concat(parts, parts[0].axis(an_int(axis))),
    ConcatV2=lambda *inputs: ir.concat(inputs[:-1], inputs[0].axis(an_int(inputs[-1]))),
    ExpandDims=lambda x, axis: x.unsqueeze(an_int(axis)),
    Fill=lambda shape, value: ir.full(sizes_in(shape), value.reshape()),
    OnesLike=lambda x: ir.full(x.shape, 1, x.dtype),
    Pack=lambda *parts, axis=0: ir.stack(parts, ir.normal_axis(axis, parts[0].rank + 1)),
    Range=shapes.arange,
    Rank=lambda x: ir.constant(x.rank, I32),
    ReverseSequence=lambda x, lengths, *, seq_dim, batch_dim=0: ReverseSequence(seq_dim, batch_dim)(x, lengths),
    ReverseV2=lambda x, axes: shapes.flip(x, *ints(axes)),
    Shape=lambda x, *, out_type=I32: ir.dims_value(x.shape, out_type),
    ShapeN=lambda *inputs, out_type=I32: [ir.dims_value(x.shape, out_type) for x in inputs],
    Size=lambda x, *, out_type=I32: ir.constant(x.size, out_type),
    Tile=lambda x, repeats: shapes.Tile(sizes_in(repeats))(x),
    Transpose=lambda x, order: x.transpose(*ints(order)),
    ZerosLike=lambda x: ir.full(x.shape, shapes.zero_of(x.dtype)),
)


@operator("Identity", "IdentityN", "NoOp", "PlaceholderWithDefault", "PreventGradient", "Snapshot", "StopGradient")
@operator("CheckNumerics", "EnsureShape")
def identity(*inputs: Value) -> Sequence[Value]:
    return inputs


@operator("Assert")
def check(condition: Value, *data: Value) -> Sequence[Value]:
    ir.require(condition, "an assertion in the model failed")
    return []


def _with_rest(sizes: Sequence[Dim | Value], rest: Dim | Value) -> list[Dim]:
    """Sizes in which -1 stands for `rest`."""
    chosen = (where(ir.equal(x, -1), rest, x) if isinstance(x, Value) else rest if x == -1 else x for x in sizes)
    return [ir.size_of(size) if isinstance(size, Value) else size for size in chosen]


@operator("Reshape")
def reshape(x: Value, shape: Value) -> Value:
    sizes = elements_of(shape)
    if -1 in sizes or not any(isinstance(size, Value) for size in sizes):
        return x.reshape(*(ir.size_of(size) if isinstance(size, Value) else size for size in sizes))
    return x.reshape(*_with_rest(sizes, ir.Div()(ir.constant(x.size, ir.I64), -shape.astype(ir.I64).prod())))


@operator("Squeeze")
def squeeze(x: Value, *, squeeze_dims: Sequence[int] = ()) -> Value:
    units = (axis for axis, size in enumerate(x.shape) if ir.equal(ir.constant(size), 1).constant())
    return x.squeeze(*(squeeze_dims or units))


@operator("Split")
def split(axis: Value, x: Value, *, num_split: int) -> Sequence[Value]:
    return shapes.split(x, [x.shape[an_int(axis)] // _count(num_split)] * num_split, an_int(axis))


@operator("SplitV")
def split_by_sizes(x: Value, sizes: Value, axis: Value) -> Sequence[Value]:
    rest = x.shape[an_int(axis)] - 1 - sizes.astype(ir.I64).sum()
    return shapes.split(x, _with_rest(elements_of(sizes), rest), an_int(axis))


@operator("Unpack")
def unpack(x: Value, *, num: int, axis: int = 0) -> Sequence[Value]:
    return [part.squeeze(axis) for part in shapes.split(x, [1] * _count(num), axis)]


def _count(outputs: int) -> int:
    if not 0 <= outputs <= ir.limits.MAX_RESULTS:
        raise ModelError(f"a node cannot have {outputs} outputs")
    return outputs


def pairs_in(paddings: Value) -> shapes.Pads:
    sizes = sizes_in(paddings)
    return tuple(zip(sizes[::2], sizes[1::2], strict=True))


@operator("Pad", "PadV2")
def pad(x: Value, paddings: Value, fill: Value | None = None) -> Value:
    return ir.Pad(pairs_in(paddings))(x, shapes.zero_of(x.dtype) if fill is None else fill.reshape())


@operator("MirrorPad")
def mirror_pad(x: Value, paddings: Value, *, mode: str) -> Value:
    return shapes.PadFromInside(pairs_in(paddings), "symmetric" if mode == "SYMMETRIC" else "reflect")(x)


@operator("Roll")
def roll(x: Value, shifts: Value, axes: Value) -> Value:
    for shift, axis in zip(shapes.signed_sizes_in(shifts), ints(axes), strict=True):
        x = Roll(x.axis(axis), shift)(x)
    return x


@operator("Slice")
def slice_by_size(x: Value, begin: Value, size: Value) -> Value:
    for axis, start, given in zip(range(x.rank), sizes_in(begin), elements_of(size), strict=True):
        (count,) = _with_rest([given], x.shape[axis] - start)
        ir.require_at_most(start + count, x.shape[axis], "a slice ends at {0}, beyond an axis of size {1}")
        x = ir.Slice(axis, start, start + count)(x).reshape(*ir.with_size(x.shape, axis, count))
    return x


@operator("StridedSlice")
def strided_slice(
    x: Value,
    begin: Value,
    end: Value,
    strides: Value,
    *,
    begin_mask: int = 0,
    end_mask: int = 0,
    ellipsis_mask: int = 0,
    new_axis_mask: int = 0,
    shrink_axis_mask: int = 0,
) -> Value:
    """NumPy's basic indexing. Bit i of each mask describes subscript i."""
    steps, axis = ints(strides), 0
    for at, (start, stop, step) in enumerate(zip(elements_of(begin), elements_of(end), steps, strict=True)):
        bit = 1 << at
        if ellipsis_mask & bit:
            axis = x.rank - sum(not new_axis_mask >> later & 1 for later in range(at + 1, len(steps)))
        elif new_axis_mask & bit:
            x, axis = x.unsqueeze(axis), axis + 1
        elif shrink_axis_mask & bit:
            x = ir.take(x, start, axis) if isinstance(start, Value) else x[(slice(None),) * axis + (start,)]
        else:
            x = _sliced(x, axis, None if begin_mask & bit else start, None if end_mask & bit else stop, step)
            axis += 1
    return x


def _sliced(x: Value, axis: int, start: Dim | Value | None, stop: Dim | Value | None, step: int) -> Value:
    if not isinstance(start, Value) and not isinstance(stop, Value):
        return ir.Slice(axis, start, stop, step)(x)
    size = x.shape[axis]

    def place(bound: Dim | Value | None) -> Dim | None:
        """Counted from the end at which the slice starts."""
        if bound is None:
            return None
        bound = bound if isinstance(bound, Value) else ir.constant(bound, ir.I64)
        index = where(bound < 0, bound + size, bound)
        return ir.size_of(Clip()(index if step > 0 else size - 1 - index, 0, size))

    return ir.Slice(axis, place(start), place(stop), abs(step))(x if step > 0 else shapes.flip(x, axis))


@operator("SpaceToBatchND")
def space_to_batch(x: Value, block_shape: Value, paddings: Value) -> Value:
    blocks = ints(block_shape)
    count, rest = len(blocks), x.shape[1 + len(blocks) :]
    x = ir.pad(x, [*pairs_in(paddings), *[(0, 0)] * len(rest)])
    sizes = [size // block for size, block in zip(x.shape[1:], blocks, strict=False)]
    cells = x.reshape(x.shape[0], *(n for pair in zip(sizes, blocks, strict=True) for n in pair), *rest)
    order = *range(2, 2 * count + 1, 2), 0, *range(1, 2 * count, 2), *range(2 * count + 1, cells.rank)
    return cells.transpose(*order).reshape(x.shape[0] * dims.product(blocks), *sizes, *rest)


@operator("BatchToSpaceND")
def batch_to_space(x: Value, block_shape: Value, crops: Value) -> Value:
    blocks = ints(block_shape)
    count, batch, rest = len(blocks), x.shape[0] // dims.product(blocks), x.shape[1 + len(blocks) :]
    cells = x.reshape(*blocks, batch, *x.shape[1:])
    order = count, *(n for at in range(count) for n in (count + 1 + at, at)), *range(2 * count + 1, cells.rank)
    sizes = (size * block for size, block in zip(x.shape[1:], blocks, strict=False))
    whole = cells.transpose(*order).reshape(batch, *sizes, *rest)
    return shapes.crop(whole, (*((-before, -after) for before, after in pairs_in(crops)), *[(0, 0)] * len(rest)))


def _require_main_diagonal(k: Value | None) -> None:
    if k is not None:
        ir.require(ir.equal(k, 0), "only a matrix's main diagonal is supported")


@operator("MatrixDiag", "MatrixDiagV2", "MatrixDiagV3")
def matrix_diag(x: Value, k: Value | None = None, *settings: Value) -> Value:
    size = x.shape[-1]
    rows, columns = (dims.maximum(size, an_int(given)) for given in settings[:2]) if settings else (size, size)
    blank = ir.full((*x.shape[:-1], rows, columns), settings[2] if settings else shapes.zero_of(x.dtype))
    return matrix_set_diag(blank, x, k)


@operator("MatrixSetDiag", "MatrixSetDiagV2", "MatrixSetDiagV3")
def matrix_set_diag(x: Value, diagonal: Value, k: Value | None = None) -> Value:
    _require_main_diagonal(k)
    by_column = ir.pad(diagonal, [(0, x.shape[-1] - diagonal.shape[-1])])[..., None, :]
    return where(ir.equal(shapes.diagonals(*x.shape[-2:]), 0), by_column, x)


@operator("MatrixDiagPart", "MatrixDiagPartV2", "MatrixDiagPartV3")
def matrix_diag_part(x: Value, k: Value | None = None, fill: Value | None = None) -> Value:
    _require_main_diagonal(k)
    *batch, rows, columns = x.shape
    return ir.take(x.reshape(*batch, rows * columns), ir.iota(dims.minimum(rows, columns)) * (columns + 1), len(batch))


@operator("MatrixBandPart")
def band_part(x: Value, lower: Value, upper: Value) -> Value:
    """A negative count keeps the whole triangle."""
    offsets = shapes.diagonals(*x.shape[-2:])
    return where(((lower < 0) | (-offsets <= lower)) & ((upper < 0) | (offsets <= upper)), x, np.zeros((), x.dtype))


@operator("Empty")
def empty(shape: Value, *, dtype: DType) -> Value:
    return ir.full(sizes_in(shape), shapes.zero_of(dtype))
