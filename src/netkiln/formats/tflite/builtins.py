"""TFLite's builtin operators. Most are TensorFlow's, and their options are its attributes in another spelling."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from netkiln import ir
from netkiln.errors import ModelError, UnsupportedError
from netkiln.formats.tensorflow_ops import OPERATORS, arrays, images, indexing
from netkiln.formats.tensorflow_ops.images import Sliding
from netkiln.formats.tensorflow_ops.registry import Operator, ints
from netkiln.formats.tflite import detection, fields, mediapipe, recurrent
from netkiln.formats.tflite.coding import transposed
from netkiln.formats.tflite.file import BUILTIN_NAMES
from netkiln.formats.tflite.flexible import entries_of
from netkiln.formats.tflite.tensors import listed, names_of
from netkiln.ir import DType, Value
from netkiln.ir.dtypes import NAMES
from netkiln.ops.activations import Clip, Gelu, HardSwish, PRelu, Relu
from netkiln.ops.normalization import Softmax
from netkiln.ops.pooling import AveragePool, MaxPool
from netkiln.ops.quantization import Dequantize
from netkiln.ops.reductions import ReduceL2

_SAME_NAME = """
    Abs Add AddN ArgMax ArgMin Atan2 BatchMatMul BatchToSpaceND Bitcast BitwiseXor BroadcastArgs BroadcastTo Bucketize
    Cast Ceil Cos Cumsum DepthToSpace Div Elu Equal Exp ExpandDims Fill Floor FloorDiv FloorMod GatherNd Greater
    GreaterEqual LeakyRelu Less LessEqual Log LogSoftmax LogicalAnd LogicalNot LogicalOr MatrixDiag MatrixSetDiag
    Maximum Mean Minimum MirrorPad Mul Multinomial Neg NotEqual OneHot Pack Pad
    PadV2 Pow RandomStandardNormal RandomUniform Range Rank Relu Relu6 ResizeBilinear ResizeNearestNeighbor
    ReverseSequence ReverseV2 RightShift Round Rsqrt ScatterNd SegmentSum Select SelectV2 Shape Sign Sin Slice
    SpaceToBatchND SpaceToDepth SparseToDense Split SplitV Sqrt Square SquaredDifference Squeeze Sub Sum Tanh Tile
    TopKV2 Transpose Unique Unpack UnsortedSegmentMax UnsortedSegmentMin UnsortedSegmentProd UnsortedSegmentSum Where
    ZerosLike
"""
_OTHER_NAME = {
    "DENSIFY": "Identity",
    "DYNAMIC_UPDATE_SLICE": "XlaDynamicUpdateSlice",
    "FAKE_QUANT": "FakeQuantWithMinMaxArgs",
    "LOCAL_RESPONSE_NORMALIZATION": "LRN",
    "LOGISTIC": "Sigmoid",
    "QUANTIZE": "Identity",
    "REDUCE_ALL": "All",
    "REDUCE_ANY": "Any",
    "REDUCE_MAX": "Max",
    "REDUCE_MIN": "Min",
    "REDUCE_PROD": "Prod",
    "STABLEHLO_ADD": "Add",
    "STABLEHLO_MAXIMUM": "Maximum",
    "STABLEHLO_MINIMUM": "Minimum",
    "STABLEHLO_MULTIPLY": "Mul",
}

_FUSED = "fused_activation_function"
_ENUMERATIONS = {
    _FUSED: names_of(schema.ActivationFunctionType),
    "mode": names_of(schema.MirrorPadMode),
    "padding": names_of(schema.Padding),
}
_ATTRIBUTE_NAMES = {"num_splits": "num_split", "radius": "depth_radius"}
_ATTRIBUTE_NAMES |= {f"stride_{axis}": "strides" for axis in "dhw"}
_ATTRIBUTE_NAMES |= {f"dilation_{axis}_factor": "dilations" for axis in "dhw"}
_INDEX_TYPES = {schema.TensorType.INT32: ir.I32, schema.TensorType.INT64: ir.I64}
_TYPE_ATTRIBUTES = ("DstT", "dtype", "index_type", "out_idx", "out_type", "output_dtype", "output_type", "type")
"""TensorFlow's attributes that say what a TFLite file says on an operator's last output."""
_WEIGHT_OFFSETS = {"int2_fp32_int4_e8m0_drq": 0.0, "cint2_fp32_int4_e8m0_drq": 0.5}
"""What each `quant_spec` adds to the weights' codes."""
_SPEC_BLOCK = 32

ACTIVATIONS: dict[str, Callable[[Value], Value]] = {
    "NONE": lambda x: x,
    "RELU": Relu(),
    "RELU_N1_TO_1": lambda x: Clip()(x, -1, 1),
    "RELU6": OPERATORS["Relu6"].function,
    "TANH": ir.tanh,
}


def sliding(strides: Sequence[int], dilations: Sequence[int], padding: str) -> Sliding:
    return Sliding(tuple(strides), tuple(dilations or [1] * len(strides)), padding)


def _windowed(function: Callable[..., Value]) -> Callable[..., Value]:
    def read(*inputs: Value | None, strides: Sequence[int], dilations: Sequence[int], padding: str) -> Value:
        return function(sliding(strides, dilations, padding), *inputs)

    return read


def _pool(op: Any) -> Callable[..., Value]:
    def read(x: Value, *, strides: Sequence[int], padding: str, filter_height: int, filter_width: int) -> Value:
        return sliding(strides, (), padding).pool(op, x, (filter_height, filter_width))

    return read


def _l2_pool(x: Value, *, strides: Sequence[int], padding: str, filter_height: int, filter_width: int) -> Value:
    return ir.sqrt(sliding(strides, (), padding).pool(AveragePool, x * x, (filter_height, filter_width)))


def _fully_connected(
    x: Value, w: Value, bias: Value | None = None, *, keep_num_dims: bool = False, quant_spec: Sequence[int] = ()
) -> Value:
    rows = x if keep_num_dims else x.reshape(-1, w.shape[1])
    if quant_spec:
        rows, w = _as_specified(rows, w, entries_of(bytes(quant_spec)))
    y = rows @ transposed(w, 1, 0)
    return y if bias is None else y + bias


def _as_specified(x: Value, w: Value, spec: dict[str, Any]) -> tuple[Value, Value]:
    """The operands under a `quant_spec`, which rounds each block of a row to four bits times a power of two."""
    name, dilation = spec.pop("spec", None), spec.pop("act_dilation", None)
    if name not in _WEIGHT_OFFSETS or spec:
        raise UnsupportedError(f"the quant_spec {name}{''.join(f' with {key}' for key in spec)} is not supported")
    if not isinstance(dilation, int | float) or not 0 <= dilation < np.inf:
        raise ModelError(f"the quant_spec's act_dilation cannot be {dilation}")
    if w.node is None or not isinstance(w.op, Dequantize) or w.op.block_size or NAMES[w.node.operands[0].dtype] != "i2":
        raise ModelError(f"the quant_spec {name} needs two-bit weights with a scale for each output channel")
    codes, scale, _ = w.node.operands
    # Doubled, the codes are whole numbers even with an offset of a half.
    doubled = (codes.astype(ir.I8) * 2 + int(2 * _WEIGHT_OFFSETS[name])).astype(ir.dtypes.I4)
    blocks = x.reshape(*x.shape[:-1], x.shape[-1] // _SPEC_BLOCK, _SPEC_BLOCK)
    least_step = ir.maximum(abs(blocks).max(-1, keep_dims=True) / (7 + dilation), np.finfo(ir.F32).tiny)
    # Carrying any set bit of the mantissa into the exponent rounds up to a power of two.
    step = ir.Bitcast(ir.F32)((ir.Bitcast(ir.I32)(least_step) + 0x007FFFFF) & 0x7F800000)
    rounded = Clip()(ir.round_even(blocks / step), -8, 7) * step
    return rounded.reshape(*x.shape), w.op(doubled, scale / 2)


def _reshape(x: Value, shape: Value | None = None, *, new_shape: Sequence[int] = ()) -> Value:
    """The second input counts only as a vector of int32, if there is an option too. Old files spell a scalar [0]."""
    if shape is not None and shape.rank == 1 and (shape.dtype == ir.I32 or not new_shape):
        return arrays.reshape(x, shape)
    return x.reshape() if list(new_shape) == [0] and x.size != 0 else x.reshape(*new_shape)


def _concatenate(*parts: Value, axis: int = 0) -> Value:
    return ir.concat(parts, parts[0].axis(axis)) if parts[0].rank else ir.stack(parts, ir.normal_axis(axis, 1))


def _strided_slice(
    x: Value,
    begin: Value,
    end: Value,
    strides: Value,
    *,
    begin_mask: int,
    end_mask: int,
    ellipsis_mask: int,
    new_axis_mask: int,
    shrink_axis_mask: int,
    offset: bool,
) -> Value:
    return arrays.strided_slice(
        x,
        begin,
        begin + end if offset else end,
        strides,
        begin_mask=begin_mask,
        end_mask=end_mask,
        ellipsis_mask=ellipsis_mask,
        new_axis_mask=new_axis_mask,
        shrink_axis_mask=shrink_axis_mask,
    )


def _dilate(x: Value, dilations: Value, fill: Value) -> Value:
    for axis, gap in enumerate(ints(dilations)):
        size = x.shape[axis]
        spread = ir.pad(x.unsqueeze(axis + 1), [(0, gap - 1), *[(0, 0)] * (x.rank - axis - 1)], fill.reshape())
        x = ir.Slice(axis, 0, (size - 1) * gap + 1)(spread.reshape(*ir.with_size(x.shape, axis, size * gap)))
    return x


_OWN: dict[str, Callable[..., Any]] = {
    "AVERAGE_POOL_2D": _pool(AveragePool),
    "CONCATENATION": _concatenate,
    "CONV_2D": _windowed(lambda moves, x, w, bias=None: moves.convolve(x, transposed(w, 0, 3, 1, 2), bias)),
    "CONV_3D": _windowed(lambda moves, x, w, bias=None: moves.convolve(x, images.reversed_channels(w), bias)),
    "CONV_3D_TRANSPOSE": _windowed(
        lambda moves, shape, w, x, bias=None: moves.convolve_back(shape, x, images.reversed_channels(w), bias)
    ),
    "DEPTHWISE_CONV_2D": _windowed(lambda moves, x, w, bias=None: moves.convolve(x, transposed(w, 3, 0, 1, 2), bias)),
    "DEQUANTIZE": lambda x: x.astype(ir.F32),
    "DILATE": _dilate,
    "EMBEDDING_LOOKUP": lambda indices, x: ir.take(x, indices),
    "FULLY_CONNECTED": _fully_connected,
    "GATHER": lambda x, at, *, axis=0, batch_dims=0: indexing.gather(x, at, ir.constant(axis), batch_dims=batch_dims),
    "GELU": lambda x, *, approximate=False: Gelu("tanh" if approximate else "exact")(x),
    "HARD_SWISH": HardSwish(),
    "L2_NORMALIZATION": lambda x: x / ir.maximum(ReduceL2(x.axes(-1), True)(x), 1e-6),
    "L2_POOL_2D": _l2_pool,
    "LSTM": recurrent.lstm,
    "MAX_POOL_2D": _pool(MaxPool),
    "NON_MAX_SUPPRESSION_V4": detection.suppress,
    "NON_MAX_SUPPRESSION_V5": detection.suppress_with_scores,
    "PRELU": PRelu(),
    "RELU_0_TO_1": lambda x: Clip()(x, 0, 1),
    "RELU_N1_TO_1": ACTIVATIONS["RELU_N1_TO_1"],
    "RESHAPE": _reshape,
    "RNN": recurrent.rnn,
    "SOFTMAX": lambda x, *, beta: Softmax(x.axes(-1))(x if beta == 1 else x * beta),
    "STRIDED_SLICE": _strided_slice,
    "TRANSPOSE_CONV": _windowed(
        lambda moves, shape, w, x, bias=None: moves.convolve_back(shape, x, transposed(w, 3, 0, 1, 2), bias)
    ),
    "UNIDIRECTIONAL_SEQUENCE_LSTM": recurrent.lstm,
    "UNIDIRECTIONAL_SEQUENCE_RNN": recurrent.rnn,
}

_BY_LETTERS = {name.upper(): OPERATORS[name] for name in _SAME_NAME.split()}
BUILTINS: dict[str, Operator] = {
    **{name: _BY_LETTERS[key] for name in BUILTIN_NAMES.values() if (key := name.replace("_", "")) in _BY_LETTERS},
    **{name: OPERATORS[theirs] for name, theirs in _OTHER_NAME.items()},
    **{name: Operator(function) for name, function in _OWN.items()},
}

CUSTOM: dict[str, Operator] = {
    "CUSTOM Convolution2DTransposeBias": Operator(mediapipe.transposed_convolution),
    "CUSTOM MaxPoolingWithArgmax2D": Operator(mediapipe.pool_with_indices),
    "CUSTOM MaxUnpooling2D": Operator(mediapipe.unpool),
    "CUSTOM TFLite_Detection_PostProcess": Operator(detection.post_process),
}


def attribute_for(field: str) -> str:
    """TensorFlow's name for the attribute that holds an option."""
    name = fields.snake_case(field)
    return _ATTRIBUTE_NAMES.get(name, name)


def used_options(options: Any, builtin: Operator) -> list[str]:
    """An operator's function takes these fields; the fused activation is applied to whatever it gives."""
    return [field for field in vars(options) if attribute_for(field) in (*builtin.attributes, _FUSED)]


def attributes_of(options: Any, builtin: Operator, result: DType) -> dict[str, Any]:
    """An operator's options under TensorFlow's names. `result` is the element type of its last output."""
    attributes: dict[str, Any] = dict.fromkeys(set(_TYPE_ATTRIBUTES) & set(builtin.attributes), result)
    if options is None:
        return attributes
    fields.require_understood(options, used := used_options(options, builtin))
    for field in used:
        name, given = attribute_for(field), getattr(options, field)
        if name in _ENUMERATIONS:
            if given not in _ENUMERATIONS[name]:
                raise UnsupportedError(f"the option {name} is {given}, which is not supported")
            attributes[name] = _ENUMERATIONS[name][given]
        elif name in _TYPE_ATTRIBUTES:
            attributes[name] = _INDEX_TYPES.get(given, result)
        elif name not in ("strides", "dilations"):
            attributes[name] = listed(given) if given is None or isinstance(given, np.ndarray) else given
    for name, pattern in (("strides", "stride{}"), ("dilations", "dilation{}Factor")):
        if name in builtin.attributes:
            attributes[name] = [getattr(options, field) for axis in "DHW" if (field := pattern.format(axis)) in used]
    return attributes
