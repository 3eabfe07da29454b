"""The GPU's templates, and the layouts that their operands take. Convolutions and pools run channels last."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, ClassVar, Literal

from netkiln import ir
from netkiln.ir import Dim, Value, dims
from netkiln.ops.attention import Attention, GatedAttention
from netkiln.ops.convolution import Conv, ConvTranspose
from netkiln.ops.pooling import MaxPool, SumPool
from netkiln.plan.contractions import MatrixProduct, rows_in_place
from netkiln.plan.template import Template
from netkiln.plan.transposed import claim_transposed
from netkiln.plan.views import Strided, strided_view
from netkiln.plan.windows import Axis, count_of, merge_axes, weight_sizes, window_axes

Precision = Literal["fp32", "tf32", "fp16", "bf16"]
FACTOR_TYPES: dict[Precision, ir.DType] = {"fp32": ir.F32, "tf32": ir.F32, "fp16": ir.F16, "bf16": ir.BF16}

_HALVES: dict[ir.DType, Precision] = {ir.F16: "fp16", ir.BF16: "bf16"}
_MAX_HEAD_SIZE = 256


class Multiplying(Template, abstract=True):
    """Rounds its factors to a precision, and sums their products in float32."""

    precision: Precision

    factors: ClassVar[int]
    """How many of the first inputs are factors."""


class TensorProduct(Multiplying, abstract=True):
    """Matrix products and convolutions. For each group, rows of windows times weights; both are read in place."""

    groups: tuple[Axis, ...]
    rows: tuple[Axis, ...]
    offset: Dim
    depth: Dim
    """Of one tap. It is contiguous in the source."""
    columns: Dim
    weights: Strided
    """[groups, columns, taps * depth]."""
    groups_last: bool

    factors = 2

    @property
    def extents(self) -> tuple[Dim, ...]:
        groups, rows = count_of(self.groups), count_of(self.rows)
        return (rows, groups, self.columns) if self.groups_last else (groups, rows, self.columns)


class OnlineAttention(Multiplying, abstract=True):
    """Attention with an online softmax. The result is [batch, queries, heads, value size]."""

    op: Attention
    batch: Dim
    heads: Dim
    sharing: Dim
    queries: Dim
    keys: Dim
    head_size: int
    value_size: int
    views: tuple[Strided, ...]
    """Of the queries, the keys, the values and the mask, each with the operator's axes."""
    causal_offset: Dim | None

    factors = 3
    takes_epilogue = False

    @property
    def extents(self) -> tuple[Dim, ...]:
        return self.batch, self.queries, self.heads, self.value_size


def claim(node: ir.Node, precision: Precision) -> Value | None:
    """The node's output from a template or in a better layout, or None if its expansion serves."""
    operands = node.operands
    match node.op:
        case ir.Contract() as op:
            return _contract(op, operands[0], operands[1], precision)
        case Conv() as op:
            return _convolve(op, *node.inputs, precision=precision)
        case ConvTranspose() as op:
            return claim_transposed(op, *node.operands, wanted=node.output.shape[2:])
        case MaxPool() as op:
            least = ir.identity_of("max", node.output.dtype)
            return _windows(op, operands[0], op.window, least).max(op.taps).moveaxis(-1, 1)
        case SumPool() as op:
            return _windows(op, operands[0], op.window, 0).sum(op.taps).moveaxis(-1, 1)
        case (Attention() as op) | GatedAttention(op):
            return _attend(op, *node.operands, precision=precision)
    return None


def _unwidened(x: Value) -> Value:
    """The 16-bit value that this one was cast from, if there is one."""
    if x.node is not None and isinstance(x.op, ir.Transpose):
        source = x.node.operands[0]
        return x if (narrow := _unwidened(source)) is source else x.op(narrow)
    if x.node is not None and isinstance(x.op, ir.Cast) and x.dtype == ir.F32 and x.node.operands[0].dtype in _HALVES:
        return x.node.operands[0]
    return x


def _factors(a: Value, b: Value, precision: Precision) -> tuple[Value, Value, Precision]:
    """Factors that are 16 bits wide already lose nothing on tensor cores. Constants are rounded ahead of time."""
    a, b = _unwidened(a), _unwidened(b)
    precision = _HALVES.get(a.dtype, precision) if a.dtype == b.dtype else precision
    a, b = (x.astype(FACTOR_TYPES[precision]) if x.is_constant and x.dtype == ir.F32 else x for x in (a, b))
    return a, b, precision


def _contract(op: ir.Contract, a: Value, b: Value, precision: Precision) -> Value | None:
    dtype = a.dtype
    if dtype not in (ir.F32, *_HALVES):
        return None
    a, b, precision = _factors(a, b, precision)
    if (product := MatrixProduct.of(op, a, b)) is None:
        return None
    _, _, depth, columns = product.counts
    if 1 in (depth, columns):
        return None
    source, offset, batch, rows = rows_in_place(product.left_rows(), product.batch_rank)
    weights, view = strided_view(product.right_matrices(depth_last=True), contiguous=None)
    template = TensorProduct(precision, merge_axes(batch), merge_axes(rows), offset, depth, columns, view, False)
    return product.result_from(template(source, weights).astype(dtype))


def _convolve(op: Conv, x: Any, w: Any, bias: Any = None, *, precision: Precision) -> Value | None:
    sizes = weight_sizes(w)
    if x.dtype != ir.F32 or sizes is None:
        return None
    outputs, depth, *window = sizes
    if depth == 1 and op.groups == outputs:
        y = (_windows(op, x, window, 0) * w.reshape(outputs, *window)).sum(range(-len(window), 0))
    else:
        x, w, precision = _factors(x, w, precision)
        x, columns = x.moveaxis(1, -1), outputs // op.groups
        source, (offset, strides) = strided_view(x.reshape(*x.shape[:-1], op.groups, depth))
        axes, groups = window_axes(op, x.shape[:-1], strides, window), merge_axes([Axis(op.groups, strides[-2])])
        weights, view = strided_view(w.moveaxis(1, -1).reshape(op.groups, columns, -1))
        template = TensorProduct(precision, groups, merge_axes(axes), offset, depth, columns, view, True)
        y = template(source, weights).reshape(*(axis.extent for axis in axes), outputs)
    result: Value = (y if bias is None else y + bias).moveaxis(-1, 1)
    return result


def _windows(op: Conv | MaxPool | SumPool, x: Value, window: Sequence[int], fill: ir.Operand) -> Value:
    """Every window of the padded data, as [batch, *counts, channels, *window]."""
    x = ir.pad(x.moveaxis(1, -1), [*op.pads, (0, 0)], fill)
    for axis, settings in enumerate(zip(window, op.strides, op.dilations, strict=True), 1):
        x = ir.Window(axis, *settings)(x)
    return x


def _attend(op: Attention, q: Any, k: Any, v: Any, *masks: Value, precision: Precision) -> Value | None:
    batch, heads, queries, head_size = q.shape
    _, key_heads, keys, value_size = v.shape
    sharing = dims.divide_exactly(heads, key_heads)
    if q.dtype != ir.F32 or sharing is None:
        return None
    if not all(isinstance(size, int) and size <= _MAX_HEAD_SIZE for size in (head_size, value_size)):
        return None
    operands = [strided_view(_unwidened(x)) for x in (q, k, v)]
    scores = [batch, heads, queries, keys]
    operands += [strided_view(mask.broadcast_to(scores), contiguous=None) for mask in masks]
    sources, views = zip(*operands, strict=True)
    sizes = (batch, heads, sharing, queries, keys, head_size, value_size)
    template = OnlineAttention(precision, op.replace(causal_offset=None), *sizes, views, op.causal_offset)
    return template(*sources).transpose(0, 2, 1, 3)
