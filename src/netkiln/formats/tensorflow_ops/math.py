"""Arithmetic, activations, reductions, products and random numbers."""

import functools
from collections.abc import Callable, Sequence

import numpy as np

from netkiln import ir
from netkiln.errors import ModelError, UnsupportedError
from netkiln.formats.tensorflow_ops.registry import an_int, ints, operator, operators
from netkiln.ir import DType, Value, where
from netkiln.ops import activations, arithmetic, random, reductions
from netkiln.ops.linalg import Det, Einsum
from netkiln.ops.normalization import LogSoftmax, Softmax
from netkiln.ops.shapes import sizes_in


def _shift(op: ir.Op) -> Callable[[Value, Value], Value]:
    return lambda x, count: op(x, activations.Clip()(count, 0, ir.dtypes.bit_width(x.dtype) - 1))


operators(
    Abs=ir.Abs(),
    Acos=arithmetic.Acos(),
    Acosh=arithmetic.Acosh(),
    Asin=arithmetic.Asin(),
    Asinh=arithmetic.Asinh(),
    Atan=ir.atan,
    Atanh=arithmetic.Atanh(),
    Ceil=ir.ceil,
    Cos=ir.cos,
    Cosh=arithmetic.Cosh(),
    Erf=ir.erf,
    Erfc=lambda x: (1 - ir.erf(x.astype(ir.F64))).astype(x.dtype),
    Exp=ir.exp,
    Expm1=ir.expm1,
    Floor=ir.floor,
    Inv=arithmetic.Reciprocal(),
    Invert=ir.Not(),
    IsFinite=lambda x: ~(arithmetic.IsNan()(x) | arithmetic.IsInf()(x)),
    IsInf=arithmetic.IsInf(),
    IsNan=arithmetic.IsNan(),
    Log=ir.log,
    Log1p=ir.log1p,
    LogicalNot=ir.Not(),
    Neg=ir.Neg(),
    Reciprocal=arithmetic.Reciprocal(),
    Rint=ir.round_even,
    Round=lambda x: ir.round_even(x) if x.dtype in ir.FLOATS else x,
    Rsqrt=arithmetic.Rsqrt(),
    Sign=arithmetic.Sign(),
    Sin=ir.sin,
    Sinh=arithmetic.Sinh(),
    Sqrt=ir.sqrt,
    Square=lambda x: x * x,
    Tan=arithmetic.Tan(),
    Tanh=ir.tanh,
)
operators(
    Add=ir.Add(),
    AddN=lambda *terms: functools.reduce(ir.Add(), terms),
    AddV2=ir.Add(),
    Atan2=arithmetic.atan2,
    BitwiseAnd=ir.And(),
    BitwiseOr=ir.Or(),
    BitwiseXor=ir.Xor(),
    Div=ir.Div(),
    DivNoNan=lambda x, y: where(ir.equal(y, 0), 0, x / y),
    Equal=ir.Equal(),
    FloorDiv=ir.FloorDiv(),
    FloorMod=ir.FloorMod(),
    Greater=lambda x, y: x > y,
    GreaterEqual=lambda x, y: x >= y,
    LeftShift=_shift(ir.ShiftLeft()),
    Less=ir.Less(),
    LessEqual=ir.LessEqual(),
    LogicalAnd=ir.And(),
    LogicalOr=ir.Or(),
    Maximum=ir.Max(),
    Minimum=ir.Min(),
    Mod=ir.Rem(),
    Mul=ir.Mul(),
    MulNoNan=lambda x, y: where(ir.equal(y, 0), 0, x * y),
    NotEqual=lambda x, y: ~ir.equal(x, y),
    Pow=ir.Pow(),
    RealDiv=ir.Div(),
    RightShift=_shift(ir.ShiftRight()),
    SelectV2=ir.Where(),
    SquaredDifference=lambda x, y: (x - y) * (x - y),
    Sub=ir.Sub(),
    TruncateDiv=lambda x, y: arithmetic.truncate(ir.Div()(x, y)),
    TruncateMod=ir.Rem(),
    Xdivy=lambda x, y: where(ir.equal(x, 0), 0, x / y),
    Xlogy=lambda x, y: where(ir.equal(x, 0), 0, x * ir.log(y)),
)
operators(
    ClipByValue=lambda x, low, high: ir.maximum(ir.minimum(x, high), low),
    Elu=activations.Elu(),
    LeakyRelu=lambda x, *, alpha=0.2: activations.LeakyRelu(alpha)(x),
    LogSoftmax=lambda x: LogSoftmax(x.axes(-1))(x),
    Relu=activations.Relu(),
    Relu6=lambda x: activations.Clip()(x, 0, 6),
    Selu=activations.Selu(),
    Sigmoid=activations.Sigmoid(),
    Softmax=lambda x: Softmax(x.axes(-1))(x),
    Softplus=activations.Softplus(),
    Softsign=activations.Softsign(),
)


@operator("Select")
def select(condition: Value, then: Value, otherwise: Value) -> Value:
    """A vector picks whole rows."""
    return where(condition.reshape(*condition.shape, *[1] * (then.rank - condition.rank)), then, otherwise)


@operator("Cast")
def cast(x: Value, *, DstT: DType, Truncate: bool = False) -> Value:
    if Truncate and {x.dtype, DstT} <= ir.FLOATS and DstT.itemsize < x.dtype.itemsize:
        raise UnsupportedError("a cast that truncates a float's bits is not supported")
    return x.astype(DstT)


@operator("Bitcast")
def bitcast(x: Value, *, type: DType) -> Value:
    """A wider type takes the last axis, and a narrower one adds it."""
    if type.itemsize == x.dtype.itemsize:
        return ir.Bitcast(type)(x)
    narrow, wide = sorted((type.itemsize, x.dtype.itemsize))
    bits = ir.Bitcast(np.dtype(f"u{x.dtype.itemsize}"))(x).astype(f"u{wide}")
    shifts = np.arange(0, 8 * wide, 8 * narrow, dtype=f"u{wide}")
    if type.itemsize == narrow:
        return ir.Bitcast(type)((bits[..., None] >> shifts).astype(f"u{narrow}"))
    ir.require_equal(x.shape[-1], len(shifts), "the last axis has {0} elements, not {1}")
    return ir.Bitcast(type)((bits << shifts).sum(-1))


@operator("Bucketize")
def bucketize(x: Value, *, boundaries: Sequence[float]) -> Value:
    return (~(x[..., None] < np.array(boundaries, ir.F32))).astype(ir.I32).sum(-1)


@operator("FakeQuantWithMinMaxVars", "FakeQuantWithMinMaxVarsPerChannel")
def fake_quant(x: Value, low: Value, high: Value, *, num_bits: int = 8, narrow_range: bool = False) -> Value:
    """Rounds to a grid over the range, which is first nudged so that 0 is on it."""
    if not 2 <= num_bits <= 16:
        raise ModelError(f"{num_bits} bits are out of range")
    first, last = int(narrow_range), 2**num_bits - 1
    step = (high - low) / (last - first)
    zero = ir.floor(activations.Clip()(first - low / step, first, last) + 0.5)
    start, end = (first - zero) * step, (last - zero) * step
    rounded = ir.floor((activations.Clip()(x, start, end) - start) * (1 / step) + 0.5) * step + start
    return where(ir.equal(step, 0), 0, rounded)


@operator("FakeQuantWithMinMaxArgs")
def fake_quant_fixed(
    x: Value, *, min: float = -6, max: float = 6, num_bits: int = 8, narrow_range: bool = False
) -> Value:
    low, high = ir.constant(min, x.dtype), ir.constant(max, x.dtype)
    return fake_quant(x, low, high, num_bits=num_bits, narrow_range=narrow_range)


def _reduction(make: Callable[[tuple[int, ...], bool], ir.Op]) -> Callable[..., Value]:
    return lambda x, axes, *, keep_dims=False: make(x.axes(ints(axes)), keep_dims)(x)


def _arg_extreme(op: Callable[[int], ir.Op]) -> Callable[..., Value]:
    return lambda x, axis, *, output_type=ir.I64: op(x.axis(an_int(axis)))(x).astype(output_type)


def _cumulative(kind: ir.primitives.Combiner) -> Callable[..., Value]:
    def scan(x: Value, axis: Value, *, exclusive: bool = False, reverse: bool = False) -> Value:
        return reductions.Cumulative(kind, x.axis(an_int(axis)), exclusive, reverse)(x)

    return scan


operators(
    All=_reduction(functools.partial(ir.Reduce, "min")),
    Any=_reduction(functools.partial(ir.Reduce, "max")),
    ArgMax=_arg_extreme(reductions.ArgMax),
    ArgMin=_arg_extreme(reductions.ArgMin),
    Cumprod=_cumulative("prod"),
    Cumsum=_cumulative("sum"),
    Einsum=lambda *operands, equation: Einsum(equation)(*operands),
    EuclideanNorm=_reduction(reductions.ReduceL2),
    MatrixDeterminant=Det(),
    Max=_reduction(functools.partial(ir.Reduce, "max")),
    Mean=_reduction(reductions.ReduceMean),
    Min=_reduction(functools.partial(ir.Reduce, "min")),
    Prod=_reduction(functools.partial(ir.Reduce, "prod")),
    Sum=_reduction(functools.partial(ir.Reduce, "sum")),
)


@operator("MatMul")
def matmul(a: Value, b: Value, *, transpose_a: bool = False, transpose_b: bool = False) -> Value:
    return (a.swapaxes(-1, -2) if transpose_a else a) @ (b.swapaxes(-1, -2) if transpose_b else b)


@operator("BatchMatMul", "BatchMatMulV2", "BatchMatMulV3")
def batch_matmul(a: Value, b: Value, *, adj_x: bool = False, adj_y: bool = False, Tout: DType | None = None) -> Value:
    return matmul(a.astype(Tout or a.dtype), b.astype(Tout or b.dtype), transpose_a=adj_x, transpose_b=adj_y)


def _random(op: type[random.Random]) -> Callable[..., Value]:
    return lambda shape, *, dtype, seed=0, seed2=0: op(sizes_in(shape), dtype, seed=seed ^ seed2).draw()


operators(RandomUniform=_random(random.RandomUniform), RandomStandardNormal=_random(random.RandomNormal))


@operator("Multinomial")
def multinomial(logits: Value, count: Value, *, seed: int = 0, seed2: int = 0, output_dtype: DType = ir.I64) -> Value:
    return random.multinomial(logits, ir.size_of(count), seed ^ seed2).astype(output_dtype)
