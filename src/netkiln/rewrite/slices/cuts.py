"""Which part of each operand an operator needs, to compute a part of its result."""

from __future__ import annotations

from typing import NamedTuple

from netkiln import ir
from netkiln.ir import Dim, Node, Shape, Value, dims
from netkiln.ops.attention import Attention, GatedAttention, RotaryEmbedding
from netkiln.ops.normalization import LayerNorm, LogSoftmax, RmsNorm, Softmax
from netkiln.ops.quantization import BlockMatMul, Dequantize, IntegerMatMul, Quantize
from netkiln.ops.reductions import Reduction


class Cut(NamedTuple):
    """The part `start:stop` of a tensor along one axis, which has `size` positions.

    A reshape may have merged that axis with its neighbours, as [batch, tokens] into rows. The tensor's own axis then
    has `before * size * after` positions.
    """

    axis: int
    size: Dim
    start: Dim | None
    stop: Dim | None
    before: Dim = 1
    after: Dim = 1

    @property
    def is_merged(self) -> bool:
        return (self.before, self.after) != (1, 1)

    @property
    def span(self) -> tuple[Dim, Dim]:
        """The first position that is kept, and how many are."""
        return ir.Slice(self.axis, self.start, self.stop).span(self.size)

    @property
    def whole_length(self) -> Dim:
        return self.before * self.size * self.after

    @property
    def kept_length(self) -> Dim:
        return self.before * self.span[1] * self.after

    def on(self, axis: int) -> Cut:
        return self._replace(axis=axis)


def operand_cuts(node: Node, cut: Cut) -> dict[int, Cut] | None:
    """By position, the cuts of operands that give this cut of the result; the others stay whole. None if none do."""
    if len(node.outputs) != 1 or node.defines or node.output.is_constant or not node.inputs or node.inputs[0] is None:
        return None
    x, y, axis = node.inputs[0], node.output, cut.axis
    is_last = axis == y.rank - 1
    match node.op:
        case ir.Map() | ir.Elementwise() | ir.Broadcast():
            return _broadcasting(node, cut)
        case Softmax(axes) | LogSoftmax(axes) | LayerNorm(axes) | RmsNorm(axes):
            return _broadcasting(node, cut) if x.rank == y.rank and axis not in x.axes(axes) else None
        case RotaryEmbedding() if not is_last:
            return _broadcasting(node, cut)
        case ir.Reshape():
            return _before_reshape(x.shape, y.shape, cut)
        case ir.Transpose(order):
            return {0: cut.on(order[axis])}
        case ir.Slice(own) | ir.Concat(own) if y.axis(own) != axis:
            return dict.fromkeys(range(len(node.inputs)), cut)
        case ir.Reduce(_, axes, keep_dims) | Reduction(axes, keep_dims):
            gone = x.axes(axes)
            source = axis if keep_dims else [at for at in range(x.rank) if at not in gone][axis]
            return None if source in gone else {0: cut.on(source)}
        case Quantize(_, own, 0) | Dequantize(own, 0):
            has_one_scale = all(parameter.size == 1 for parameter in node.operands[1:])
            return {0: cut} if has_one_scale or (own is not None and x.axis(own) != axis) else None
        case BlockMatMul() if not is_last:
            return {0: cut}
        case ir.MatMul() | IntegerMatMul() if not is_last:
            return _before_product(node, cut)
        case Attention() | GatedAttention() if axis == 2 and not cut.is_merged:
            return _broadcasting(node, cut, whole=(1, 2))  # every query needs all keys and values
    return None


def _broadcasting(node: Node, cut: Cut, whole: tuple[int, ...] = ()) -> dict[int, Cut] | None:
    """For operands whose axes line up with the result's from the right."""
    cuts = {}
    for position, x in enumerate(node.inputs):
        if x is None or position in whole:
            continue
        axis = cut.axis - (node.output.rank - x.rank)
        if axis < 0 or x.shape[axis] == 1:
            continue
        if x.shape[axis] != cut.whole_length:
            return None  # only a run can tell whether it broadcasts
        cuts[position] = cut.on(axis)
    return cuts


def _before_product(node: Node, cut: Cut) -> dict[int, Cut] | None:
    a, b = node.operands[:2]
    if min(a.rank, b.rank) < 2:
        return None
    if cut.axis == node.output.rank - 2:
        return _broadcasting(node, cut, whole=(1, 3))  # the right operand and its zero points have no rows
    cuts = _broadcasting(node, cut)
    # A slice would hide from the planner how the weights are quantised.
    return None if cuts is None or (1 in cuts and b.is_constant) else cuts


def _before_reshape(source: Shape, result: Shape, cut: Cut) -> dict[int, Cut] | None:
    """Finds the one axis of the source that holds the cut axis, from the counts of elements outside and inside it."""
    outside = dims.product(result[: cut.axis]) * cut.before
    inside = dims.product(result[cut.axis + 1 :]) * cut.after
    for axis, length in enumerate(source):
        before = dims.divide_exactly(outside, dims.product(source[:axis]))
        after = dims.divide_exactly(inside, dims.product(source[axis + 1 :]))
        if before is not None and after is not None and before * cut.size * after == length:
            return {0: cut._replace(axis=axis, before=before, after=after)}
    return None


def taken(x: Value, cut: Cut) -> Value:
    """That part of a whole value."""
    if not cut.is_merged:
        return ir.Slice(cut.axis, cut.start, cut.stop)(x)
    apart = x.reshape(*ir.with_size(x.shape, cut.axis, cut.before, cut.size, cut.after))
    kept = ir.Slice(cut.axis + 1, cut.start, cut.stop)(apart)
    return kept.reshape(*ir.with_size(x.shape, cut.axis, cut.kept_length))


def narrowed_op(op: ir.Op, shape: Shape, cut: Cut) -> ir.Op:
    """The operator that gives this cut of a result of this shape, from the cuts of its operands."""
    match op:
        case ir.Reshape() | ir.Broadcast():
            return op.replace(shape=ir.with_size(shape, cut.axis, cut.kept_length))
        case Attention() if op.causal_offset is not None:
            return op.replace(causal_offset=op.causal_offset + cut.span[0])
        case GatedAttention():
            return op.replace(attention=narrowed_op(op.attention, shape, cut))
    return op
