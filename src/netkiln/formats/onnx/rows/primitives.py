"""How ONNX spells the primitives that have no operator of their own there."""

from collections.abc import Sequence

import numpy as np

from netkiln import ir
from netkiln.formats import lowerings
from netkiln.formats.onnx.emitter import Emitter
from netkiln.formats.onnx.table import lowers, writes
from netkiln.ir import BOOL, F32, I32, I64, U64, Value, where
from netkiln.ir.op import computed_in

_COMMON = (F32, ir.F64, I32, I64, U64, ir.STRING)


def _common(x: Value) -> Value:
    """The same numbers in an element type that every operator takes."""
    return x if x.dtype in _COMMON else x.astype(F32 if x.dtype in ir.FLOATS else I64 if x.dtype == ir.U32 else I32)


@lowers(ir.Primitive)
def widen_primitive(op: ir.Primitive, *inputs: Value | None) -> Value | None:
    operands = [x for x in inputs if x is not None and isinstance(x.type, ir.TensorType)]
    if len(operands) < len(inputs) or isinstance(op, ir.Cast | ir.Bitcast | ir.Call) or op.infer is None:
        return None
    wide = [x if at == 0 and isinstance(op, ir.Where) else _common(x) for at, x in enumerate(operands)]
    result = op.infer(*inputs)
    return op(*wide).astype(result.dtype) if wide != operands and isinstance(result, ir.TensorType) else None


@lowers(ir.Op)
def widen_floats(op: ir.Op, *inputs: Value | None) -> Sequence[Value] | None:
    if (change := op.changes_type(inputs, None)) is None:
        return None
    stored, wide = change
    return computed_in(wide, stored, op.apply, inputs)


@writes(ir.Check, ir.Require)
def write_nothing(out: Emitter, op: ir.Op, *inputs: Value) -> list[str]:
    """ONNX has no assertion."""
    return []


@writes(ir.Dims)
def write_dims(out: Emitter, op: ir.Dims) -> str:
    sizes = out.dims(op.elements)
    sizes = sizes if len(op.shape) == 1 else out.op("Reshape", sizes, out.dims(op.shape))
    return sizes if op.dtype == I64 else out.op("Cast", sizes, to=op.dtype)


@writes(ir.Size)
def write_size(out: Emitter, op: ir.Size, count: Value) -> str:
    size = out.node.output.shape[0]
    if out.node.defines:
        out.sizes[size] = out.op("Reshape", count, out.dims([1]))
    return out.op("ConstantOfShape", out.dims([size, 0]), value=np.zeros(1, BOOL))


@writes(ir.Iota)
def write_iota(out: Emitter, op: ir.Iota) -> str:
    return out.op("Range", np.int64(0), out.scalar(op.size), np.int64(1))


@lowers(ir.Expm1, ir.Log1p)
def lower_function(op: ir.Op, x: Value) -> Value | None:
    spelling = lowerings.expm1_by_tanh if isinstance(op, ir.Expm1) else lowerings.log1p_by_log
    return None if x.dtype in ir.NARROW_FLOATS else spelling(op, x)


@lowers(ir.Where)
def lower_logical_choice(op: ir.Where, condition: Value, a: Value, b: Value) -> Value | None:
    return (condition & a) | (~condition & b) if a.dtype == BOOL else None


@lowers(ir.Not)
def lower_inversion(op: ir.Not, x: Value) -> Value:
    return ir.constant(~np.zeros((), ir.dtypes.working_type(x.dtype))).astype(x.dtype) - x


@lowers(ir.And, ir.Or, ir.Xor)
def lower_bitwise(op: ir.Op, a: Value, b: Value) -> Value | None:
    """Before opset 18, only bools have these, so integers are taken apart into their bits."""
    if a.dtype not in (I32, I64, U64):
        return None
    places = np.int64(1) << np.arange(ir.dtypes.bit_width(a.dtype))  # int64's last is negative, as its sign bit is

    def bits(x: Value) -> Value:
        column = x.astype(I64).unsqueeze(-1)
        return ir.concat([ir.equal(column // places[:-1] % 2, 1), column < 0], -1)

    return (op(bits(a), bits(b)).astype(I64) @ places).astype(a.dtype)


@lowers(ir.ShiftLeft, ir.ShiftRight)
def lower_signed_shift(op: ir.Op, x: Value, count: Value) -> Value | None:
    if x.dtype == U64:
        return None
    if isinstance(op, ir.ShiftLeft) or x.dtype in ir.UNSIGNED:
        return op(x.astype(U64), count.astype(U64)).astype(x.dtype)
    shifted = op(where(x < 0, -1 - x, x).astype(U64), count.astype(U64)).astype(x.dtype)
    return where(x < 0, -1 - shifted, shifted)


@lowers(ir.Bitcast)
def lower_integer_bitcast(op: ir.Bitcast, x: Value) -> Value | None:
    return x.astype(op.dtype) if {x.dtype, op.dtype} <= ir.INTEGERS else None


lowers(ir.Window)(lowerings.window_by_gathering)


@lowers(ir.Contract)
def lower_contraction(op: ir.Contract, a: Value, b: Value) -> Value:
    if a.dtype in ir.dtypes.TINY_FLOATS or (a.dtype in ir.INTEGERS and a.dtype.itemsize < 4):  # MatMul lacks these
        wide = ir.I32 if a.dtype in ir.INTEGERS else ir.F32
        return op(a.astype(wide), b.astype(wide)).astype(a.dtype)
    return lowerings.contraction_by_matrices(op, a, b)


@writes(ir.Sort)
def write_sort(out: Emitter, op: ir.Sort, x: Value) -> str:
    return out.ops("TopK", 2, x, out.dims([x.shape[op.axis]]), axis=op.axis, largest=int(op.descending))[1]


@lowers(ir.Prefix)
def lower_prefix(op: ir.Prefix, x: Value) -> Value | None:
    return None if op.kind == "sum" or x.dtype not in _COMMON else lowerings.prefix_by_looping(op, x)


@lowers(ir.Scatter)
def lower_combining_scatter(op: ir.Scatter, x: Value, indices: Value, updates: Value) -> Value | None:
    if op.combiner == "set" or x.dtype not in _COMMON:
        return None
    combine = ir.combining_map(op.combiner, x.dtype)

    def step(at: Value, rows: Value) -> ir.Step:
        place = ir.take(indices, at.reshape(1))
        return ir.Step([ir.Scatter()(rows, place, combine(ir.take(rows, place), ir.take(updates, at)))])

    return ir.loop(indices.size, [x], step)[0]


@writes(ir.If)
def write_if(out: Emitter, op: ir.If, condition: Value, *captured: Value) -> list[str]:
    then, otherwise = (out.subgraph(branch, captured) for branch in (op.then, op.otherwise))
    return out.ops("If", len(out.node.outputs), condition, then_branch=then, else_branch=otherwise)


@writes(ir.Loop)
def write_loop(out: Emitter, op: ir.Loop, limit: Value, condition: Value, *inputs: Value) -> list[str]:
    body = out.subgraph(op.body, inputs[op.carried :], condition_at=1)
    return out.ops("Loop", len(out.node.outputs), limit, condition, *inputs[: op.carried], body=body)
