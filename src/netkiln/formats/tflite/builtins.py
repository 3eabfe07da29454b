"""TFLite's builtin operators. Most are TensorFlow's, and their options are its attributes in another spelling."""

import re
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from netkiln import ir
from netkiln.errors import UnsupportedError
from netkiln.formats.tensorflow_ops import OPERATORS, arrays, images, indexing
from netkiln.formats.tensorflow_ops.images import Sliding
from netkiln.formats.tensorflow_ops.registry import Operator, ints
from netkiln.formats.tflite.tensors import listed, names_of, transposed
from netkiln.ir import DType, Value
from netkiln.ops import recurrent
from netkiln.ops.activations import Clip, Gelu, HardSwish, PRelu, Relu
from netkiln.ops.normalization import Softmax
from netkiln.ops.pooling import AveragePool, MaxPool
from netkiln.ops.reductions import ReduceL2

_SAME_NAME = """
    Abs Add AddN ArgMax ArgMin Atan2 BatchMatMul BatchToSpaceND Bitcast BitwiseXor BroadcastArgs BroadcastTo Bucketize
    Cast Ceil Cos Cumsum DepthToSpace Div Elu Equal Exp ExpandDims Fill Floor FloorDiv FloorMod GatherNd Greater
    GreaterEqual LeakyRelu Less LessEqual Log LogSoftmax LogicalAnd LogicalNot LogicalOr MatrixDiag MatrixSetDiag
    Maximum Mean Minimum MirrorPad Mul Multinomial Neg NonMaxSuppressionV4 NonMaxSuppressionV5 NotEqual OneHot Pack Pad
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
}

BUILTIN_NAMES = names_of(schema.BuiltinOperator)
_ENUMERATIONS = {
    "fused_activation_function": names_of(schema.ActivationFunctionType),
    "mode": names_of(schema.MirrorPadMode),
    "padding": names_of(schema.Padding),
}
_ATTRIBUTE_NAMES = {"num_splits": "num_split", "radius": "depth_radius"}
_TYPE_ATTRIBUTES = ("DstT", "dtype", "index_type", "out_idx", "out_type", "output_dtype", "output_type", "type")
"""TensorFlow's attributes that say what a TFLite file says on an operator's last output."""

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
    x: Value, w: Value, bias: Value | None = None, *, keep_num_dims: bool = False, weights_format: int = 0
) -> Value:
    if weights_format:
        raise UnsupportedError("shuffled weights are not supported")
    y = (x if keep_num_dims else x.reshape(-1, w.shape[1])) @ transposed(w, 1, 0)
    return y if bias is None else y + bias


def _reshape(x: Value, shape: Value | None = None, *, new_shape: Sequence[int] = ()) -> Value:
    return x.reshape(*new_shape) if shape is None or shape.rank != 1 else arrays.reshape(x, shape)


def _strided_slice(x: Value, begin: Value, end: Value, strides: Value, *, options: dict[str, Any]) -> Value:
    bounds = begin, begin + end if options.get("offset") else end
    masks = {name: mask for name, mask in options.items() if name.endswith("_mask")}
    return arrays.strided_slice(x, *bounds, strides, **masks)


def _dilate(x: Value, dilations: Value, fill: Value) -> Value:
    for axis, gap in enumerate(ints(dilations)):
        size = x.shape[axis]
        spread = ir.pad(x.unsqueeze(axis + 1), [(0, gap - 1), *[(0, 0)] * (x.rank - axis - 1)], fill.reshape())
        x = ir.Slice(axis, 0, (size - 1) * gap + 1)(spread.reshape(*ir.with_size(x.shape, axis, size * gap)))
    return x


def _cell_activation(name: str) -> recurrent.Activation:
    if name not in ("NONE", "RELU", "TANH"):
        raise UnsupportedError(f"a recurrent cell cannot have the activation {name}")
    return "affine" if name == "NONE" else name.lower(), 1.0 * (name == "NONE"), 0.0


def _over_time(layer: ir.Op, x: Value, *inputs: Value | None, time_major: bool) -> Value:
    """A rank-2 input is one step. The state is left out: it is a variable, and every run starts it at zero."""
    steps = x[None] if x.rank == 2 else x if time_major else x.swapaxes(0, 1)
    y = layer(steps, *inputs)
    return y[0] if x.rank == 2 else y if time_major else y.swapaxes(0, 1)


def _rnn(x: Value, *inputs: Value, fused_activation_function: str, time_major: bool = False) -> Value:
    layer = recurrent.Rnn(activations=(_cell_activation(fused_activation_function),))
    return _over_time(layer, x, *inputs[:3], time_major=time_major)


def _lstm(
    x: Value,
    *inputs: Any,
    fused_activation_function: str,
    cell_clip: float = 0,
    time_major: bool = True,
    diagonal_recurrent_tensors: bool = False,
) -> Value:
    """Each group of inputs lists its gates as input, forget, candidate and output."""

    def joined(entry: Value | None, forget: Value, *others: Value) -> Value:
        """With no input gate, that is 1 - forget, the sigmoid of the negated sum."""
        return ir.concat([-forget if entry is None else entry, others[-1], forget, *others[:-1]])

    if diagonal_recurrent_tensors or any(given is not None for given in (*inputs[15:17], *inputs[19:])):
        raise UnsupportedError("an LSTM with a projection, layer normalisation or diagonal weights is not supported")
    activation = _cell_activation(fused_activation_function)
    layer = recurrent.Lstm(activations=(recurrent.SIGMOID, activation, activation), cell_clip=cell_clip or None)
    w, r, bias = joined(*inputs[0:4]), joined(*inputs[4:8]), joined(*inputs[11:15])
    peepholes = None if inputs[9] is None else joined(*inputs[8:11])
    return _over_time(layer, x, w, r, bias, None, None, None, peepholes, time_major=time_major)


_OWN: dict[str, Callable[..., Any]] = {
    "AVERAGE_POOL_2D": _pool(AveragePool),
    "CONCATENATION": lambda *parts, axis=0: ir.concat(parts, parts[0].axis(axis)),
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
    "LSTM": _lstm,
    "MAX_POOL_2D": _pool(MaxPool),
    "PRELU": PRelu(),
    "RELU_0_TO_1": lambda x: Clip()(x, 0, 1),
    "RELU_N1_TO_1": ACTIVATIONS["RELU_N1_TO_1"],
    "RESHAPE": _reshape,
    "RNN": _rnn,
    "SOFTMAX": lambda x, *, beta: Softmax(x.axes(-1))(x if beta == 1 else x * beta),
    "STRIDED_SLICE": _strided_slice,
    "TRANSPOSE_CONV": _windowed(
        lambda moves, shape, w, x, bias=None: moves.convolve_back(shape, x, transposed(w, 3, 0, 1, 2), bias)
    ),
    "UNIDIRECTIONAL_SEQUENCE_LSTM": _lstm,
    "UNIDIRECTIONAL_SEQUENCE_RNN": _rnn,
}

_BY_LETTERS = {name.upper(): OPERATORS[name] for name in _SAME_NAME.split()}
BUILTINS: dict[str, Operator] = {
    **{name: _BY_LETTERS[key] for name in BUILTIN_NAMES.values() if (key := name.replace("_", "")) in _BY_LETTERS},
    **{name: OPERATORS[theirs] for name, theirs in _OTHER_NAME.items()},
    **{name: Operator(function) for name, function in _OWN.items()},
}


def attributes_of(options: Any, result: DType) -> dict[str, Any]:
    """An operator's options under TensorFlow's names. `result` is the element type of its last output."""
    given: dict[str, Any] = {
        re.sub("[A-Z]", lambda capital: f"_{capital[0].lower()}", name): listed(x) if isinstance(x, np.ndarray) else x
        for name, x in (vars(options) if options else {}).items()
        if x is not None
    }
    given |= {name: names.get(given[name]) for name, names in _ENUMERATIONS.items() if name in given}
    return {
        **{_ATTRIBUTE_NAMES.get(name, name): x for name, x in given.items()},
        **dict.fromkeys(_TYPE_ATTRIBUTES, result),
        "strides": [given[name] for axis in "dhw" if (name := f"stride_{axis}") in given],
        "dilations": [given[name] for axis in "dhw" if (name := f"dilation_{axis}_factor") in given],
        "pad_to_max_output_size": True,
        "options": given,
    }
