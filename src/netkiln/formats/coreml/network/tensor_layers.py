"""The layers that take blobs of any rank."""

import operator
from collections.abc import Callable

import numpy as np

from netkiln import ir
from netkiln.formats.coreml.network.table import LAYERS, bias_of, integers, layer, weights
from netkiln.formats.coreml.rows import elementwise, indexing, reductions, shapes
from netkiln.formats.coreml.rows.products import linear, matmul
from netkiln.formats.coreml.rows.regions import non_maximum_suppression
from netkiln.formats.coreml.schema import Message, enum_name
from netkiln.formats.coreml.table import Values, ints
from netkiln.ir import Value, dims
from netkiln.ops import arithmetic
from netkiln.ops.activations import Gelu
from netkiln.ops.indexing import GatherElements, GatherND
from netkiln.ops.reductions import ArgMax, ArgMin
from netkiln.ops.shapes import Trilu, arange, flip, sizes_in

_PLAIN: dict[str, Callable[..., Value]] = {
    **{op.name: op() for op in (ir.Ceil, ir.Floor, ir.Round, ir.Sin, ir.Cos, ir.Atan, ir.Tanh, ir.Erf)},
    **{op.name: op() for op in (arithmetic.Sign, arithmetic.Tan, arithmetic.Asin, arithmetic.Acos, arithmetic.Sinh)},
    **{op.name: op() for op in (arithmetic.Cosh, arithmetic.Asinh, arithmetic.Acosh, arithmetic.Atanh)},
    "copy": lambda x: x,
    "exp2": elementwise.exp2,
    "addBroadcastable": ir.Add(),
    "subtractBroadcastable": ir.Sub(),
    "multiplyBroadcastable": ir.Mul(),
    "divideBroadcastable": ir.Div(),
    "floorDivBroadcastable": ir.FloorDiv(),
    "modBroadcastable": ir.FloorMod(),
    "powBroadcastable": ir.Pow(),
    "minBroadcastable": ir.Min(),
    "maxBroadcastable": ir.Max(),
    "logicalNot": lambda x: ir.equal(x, 0),
    "logicalAnd": lambda a, b: a.astype(ir.BOOL) & b.astype(ir.BOOL),
    "logicalOr": lambda a, b: a.astype(ir.BOOL) | b.astype(ir.BOOL),
    "logicalXor": lambda a, b: a.astype(ir.BOOL) ^ b.astype(ir.BOOL),
    "whereBroadcastable": lambda condition, a, b: ir.where(condition.astype(ir.BOOL), a, b),
    "whereNonZero": indexing.non_zero,
    "gatherND": lambda x, indices: GatherND()(x, integers(indices)),
    "getShape": shapes.shape_of,
    "reshapeLike": lambda x, like: x.reshape(*like.shape),
    "reshapeDynamic": lambda x, shape: shapes.reshape(x, integers(shape)),
    "broadcastToLike": lambda x, like: x.broadcast_to(like.shape),
    "broadcastToDynamic": lambda x, shape: x.broadcast_to(sizes_in(integers(shape))),
}
_COMPARISONS: dict[str, Callable[..., Value]] = {
    "equal": ir.equal,
    "notEqual": lambda a, b: ~ir.equal(a, b),
    "lessThan": operator.lt,
    "lessEqual": operator.le,
    "greaterThan": operator.gt,
    "greaterEqual": operator.ge,
}
_REDUCTIONS = {
    "reduceL1": "reduce_l1_norm",
    "reduceL2": "reduce_l2_norm",
    "reduceMax": "reduce_max",
    "reduceMin": "reduce_min",
    "reduceSum": "reduce_sum",
    "reduceProd": "reduce_prod",
    "reduceMean": "reduce_mean",
    "reduceLogSum": "reduce_log_sum",
    "reduceSumSquare": "reduce_sum_square",
    "reduceLogSumExp": "reduce_log_sum_exp",
}
_MAKERS: dict[str, Callable[[Message, Value], Value]] = {
    "fill": lambda p, shape: ir.full(sizes_in(shape), p.value, ir.F32),
    "randomNormal": lambda p, shape: elementwise.random_normal(shape, p.mean, p.stdDev, p.seed),
    "randomUniform": lambda p, shape: elementwise.random_uniform(shape, p.minVal, p.maxVal, p.seed),
    "randomBernoulli": lambda p, shape: elementwise.random_bernoulli(shape, p.prob, p.seed),
}


def _plain(function: Callable[..., Value]) -> Callable[..., Value]:
    return lambda p, *inputs: function(*inputs)


def _comparison(compare: Callable[[Value, ir.Operand], Value]) -> Callable[..., Value]:
    return lambda p, a, b=None: compare(a, p.alpha if b is None else b)


def _reduction(name: str) -> Callable[..., Value]:
    return lambda p, x: reductions.REDUCTIONS[name](x.axes(None if p.reduceAll else p.axes), p.keepDims)(x)


def _add_maker(kind: str, make: Callable[[Message, Value], Value]) -> None:
    """Its shape is another blob's, a setting, or an input."""
    LAYERS[f"{kind}Like"] = lambda p, like: make(p, shapes.shape_of(like))
    LAYERS[f"{kind}Static"] = lambda p: make(p, integers(p.targetShape if kind == "fill" else p.outputShape))
    LAYERS[f"{kind}Dynamic"] = lambda p, shape: make(p, integers(shape))


LAYERS.update({kind: _plain(function) for kind, function in _PLAIN.items()})
LAYERS.update({kind: _comparison(compare) for kind, compare in _COMPARISONS.items()})
LAYERS.update({kind: _reduction(name) for kind, name in _REDUCTIONS.items()})
for _kind, _make in _MAKERS.items():
    _add_maker(_kind, _make)


def _mode(p: Message) -> str:
    return enum_name(p, "mode").removeprefix("SCATTER_").lower()


def _given(value: Value | None, setting: int | list[int]) -> Value:
    """A layer's input overrides its setting."""
    return ir.constant(np.array(setting, np.int64)) if value is None else integers(value)


LAYERS.update(
    loadConstantND=lambda p: weights(p.data, *p.shape),
    clip=lambda p, x: elementwise.clip(x, p.minVal, p.maxVal),
    clampedReLU=lambda p, x: elementwise.clamped_relu(x, p.alpha, p.beta),
    gelu=lambda p, x: Gelu(elementwise.GELU_MODES[enum_name(p, "mode")])(x),
    softmaxND=lambda p, x: reductions.softmax(x, p.axis),
    transpose=lambda p, x: x.transpose(*p.axes),
    tile=lambda p, x, reps=None: shapes.tile(x, _given(reps, p.reps)),
    stack=lambda p, *parts: ir.stack(parts, p.axis),
    concatND=lambda p, *parts: shapes.concat(parts, p.axis, p.interleave),
    splitND=lambda p, x: shapes.split(x, p.axis, p.numSplits, integers(p.splitSizes) if p.splitSizes else None),
    squeeze=lambda p, x: shapes.squeeze(x, None if p.squeezeAll else tuple(p.axes)),
    expandDims=lambda p, x: x.unsqueeze(*p.axes),
    flattenTo2D=lambda p, x: shapes.flatten2d(x, p.axis),
    reshapeStatic=lambda p, x: x.reshape(*p.targetShape),
    rankPreservingReshape=lambda p, x: shapes.reshape(x, integers(p.targetShape)),
    broadcastToStatic=lambda p, x: x.broadcast_to(tuple(p.targetShape)),
    reverse=lambda p, x: flip(x, *(axis for axis, flipped in enumerate(p.reverseDim) if flipped)),
    reverseSeq=lambda p, x, lengths: indexing.reverse_sequence(x, lengths, p.sequenceAxis, p.batchAxis),
    slidingWindows=lambda p, x: shapes.sliding_windows(x, p.axis, p.windowSize, p.step),
    sliceBySize=lambda p, x, start: indexing.slice_of_size(x, x.axis(p.axis), integers(start).reshape(), p.size),
    gather=lambda p, x, indices: ir.take(x, integers(indices), x.axis(p.axis)),
    gatherAlongAxis=lambda p, x, indices: GatherElements(x.axis(p.axis))(x, integers(indices)),
    scatter=lambda p, x, at, updates: indexing.scatter(x, integers(at), updates, p.axis, _mode(p)),
    scatterND=lambda p, x, at, updates: indexing.scatter_nd(x, integers(at), updates, _mode(p)),
    scatterAlongAxis=lambda p, x, at, updates: indexing.scatter_along_axis(x, integers(at), updates, p.axis, _mode(p)),
    matrixBandPart=lambda p, x: shapes.band_part(x, p.numLower, p.numUpper),
    upperTriangular=lambda p, x: Trilu(upper=True)(x, np.int64(p.k)),
    lowerTriangular=lambda p, x: Trilu(upper=False)(x, np.int64(p.k)),
    topK=lambda p, x, k=None: reductions.topk(x, _given(k, p.K), p.axis, p.useBottomK),
    argMax=lambda p, x: ArgMax(x.axis(p.axis), not p.removeDim)(x),
    argMin=lambda p, x: ArgMin(x.axis(p.axis), not p.removeDim)(x),
    argSort=lambda p, x: reductions.argsort(x, p.axis, not p.descending),
    cumSum=lambda p, x, axis=None: reductions.cumsum(x, ints(_given(axis, p.axis))[0], p.excludeFinalSum, p.reverse),
)


@layer("batchedMatmul")
def _batched_matmul(p: Message, a: Value, b: Value | None = None) -> Value:
    if b is not None:
        return matmul(a[None] if a.rank == 1 else a, b[:, None] if b.rank == 1 else b, p.transposeA, p.transposeB)
    columns = p.weightMatrixSecondDimension
    return linear(a, weights(p.weights, columns, p.weightMatrixFirstDimension), bias_of(p, columns))


@layer("layerNormalization")
def _layer_norm(p: Message, x: Value) -> Value:
    gamma, beta = (weights(stored, *p.normalizedShape) for stored in (p.gamma, p.beta))
    return reductions.layer_norm(x, tuple(range(-gamma.rank, 0)), gamma, beta, p.eps)


@layer("rangeStatic", "rangeDynamic")
def _range(p: Message, *given: Value) -> Value:
    settings = (getattr(p, "endValue", 0), p.startValue, p.stepSizeValue)
    end, start, step = *given, *(ir.constant(setting, ir.F32) for setting in settings[len(given) :])
    return arange(start, end, step)


@layer("sliceStatic", "sliceDynamic")
def _slice(p: Message, x: Value, *given: Value) -> Value:
    """coremltools gives a dynamic slice settings for five axes, whatever the rank."""
    fields = (getattr(p, "beginIds", ()), p.endIds, p.strides, p.beginMasks, p.endMasks, p.squeezeMasks)
    settings = [field[: x.rank] for field in fields]
    begin, end, *others = map(integers, (*given, *settings[len(given) :]))
    return indexing.slice_by_index(x, begin, end, *map(ints, others))


@layer("constantPad")
def _constant_pad(p: Message, x: Value, amounts: Value | None = None) -> Value:
    pads = shapes.pairs(sizes_in(_given(amounts, p.padAmounts)))
    if p.padToGivenOutputSizeMode:
        wanted = zip(x.shape, pads, strict=True)
        pads = tuple(
            (dims.maximum(before - size, 0), dims.maximum(after - size, 0)) for size, (before, after) in wanted
        )
    return ir.pad(x, pads, p.value)


@layer("oneHot")
def _one_hot(p: Message, x: Value, size: Value | None = None) -> Value:
    on, off = (ir.constant(setting, ir.F32) for setting in (p.onValue, p.offValue))
    return indexing.one_hot(integers(x), _given(size, p.oneHotVectorSize), p.axis, on, off)


@layer("categoricalDistribution")
def _categorical(p: Message, x: Value) -> Value:
    logits = x if p.isLogits else ir.log(x + p.eps)
    return elementwise.random_categorical(logits / (p.temperature or 1.0), "logits", p.numSamples, p.seed)


@layer("NonMaximumSuppression")
def _suppression(p: Message, boxes: Value, scores: Value, *given: Value) -> Values:
    settings = (p.iouThreshold, p.scoreThreshold, p.maxBoxes)
    overlap, least, most = *(x.constant().item() for x in given), *settings[len(given) :]
    return non_maximum_suppression(boxes, scores, overlap, least, int(most), p.perClassSuppression)
