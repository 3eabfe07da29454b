"""Arithmetic, logic, casts, activations and random numbers."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from netkiln import ir
from netkiln.formats.coreml.sizes import floor_divide
from netkiln.formats.coreml.table import MAX_RANK, WIDE, Source, lowers, reads, rows, takes, writes
from netkiln.formats.coreml.tensors import SPELLINGS
from netkiln.formats.table import Attr, Row
from netkiln.ir import FLOATS, Value
from netkiln.ops import activations as act
from netkiln.ops import arithmetic as arith
from netkiln.ops.normalization import per_channel
from netkiln.ops.random import RandomNormal, RandomUniform, bernoulli, multinomial
from netkiln.ops.shapes import sizes_in

if TYPE_CHECKING:
    from netkiln.formats.coreml.emitter import Emitter, Var

GELU_MODES: dict[str, Any] = {"EXACT": "exact", "TANH_APPROXIMATION": "tanh", "SIGMOID_APPROXIMATION": "sigmoid"}


def _named_alike(*ops: type[ir.Op]) -> list[Row]:
    return [Row(op.name, op) for op in ops]


def _unspread(x: Value) -> Value:
    """What was broadcast to make x, or else x. Core ML may fold a broadcast constant once it knows the sizes."""
    return x.node.operands[0] if x.node and isinstance(x.op, ir.Broadcast) and not x.is_constant else x


def _is_power_of_two(node: ir.Node) -> bool:
    """Whether the base is a constant that is 2, or becomes 2 in float16."""
    base = _unspread(node.operands[0])
    return base.dtype in WIDE and base.is_constant and bool(np.all(abs(base.constant().astype(ir.F64) - 2) < 2**-10))


@writes(ir.Pow, when=_is_power_of_two)
def _write_power_of_two(out: Emitter, op: ir.Pow, base: Value, x: Value) -> Var:
    """Apple's runtime squares x when it is asked for pow(2, x)."""
    held, y = out.held_as(x.dtype), out.node.output
    real = ir.TensorType(y.dtype if y.dtype in FLOATS else ir.F64, y.shape)
    logarithms = np.log2(_unspread(base).constant().astype(ir.F64)).astype(real.dtype)
    exponent = out.cast(out.var(x), out.held_as(real.dtype))
    if not base.is_constant:
        spread = ir.TensorType(real.dtype, base.shape)
        ones = out.op("fill", spread, shape=out.sizes(base.shape), value=np.ones((), real.dtype))
        exponent = out.op("mul", real, x=exponent, y=ones)
    if x.shape != y.shape or np.any(logarithms != 1):
        exponent = out.op("mul", real, x=exponent, y=logarithms)
    power = out.op("exp2", real, x=exponent)
    if y.dtype not in FLOATS:  # an exp2 that is a little low must not lose 1
        power = out.op("floor", real, x=out.op("add", real, x=power, y=np.array(0.25)))
    return out.cast(power, held)


rows(
    *_named_alike(ir.Exp, ir.Sqrt, ir.Sin, ir.Cos, ir.Atan, ir.Tanh, ir.Erf, ir.Floor, ir.Ceil, ir.Round),
    *_named_alike(arith.Tan, arith.Asin, arith.Acos, arith.Sinh, arith.Cosh, arith.Atanh),
    *_named_alike(act.Relu, act.Sigmoid, act.Silu, act.Softplus, act.Softsign),
    Row("real_div", ir.Div),
    Row("elu", act.Elu, alpha=Attr("alpha", 1.0)),
    Row("leaky_relu", act.LeakyRelu, alpha=Attr("slope", 0.01)),
    Row("sigmoid_hard", act.HardSigmoid, alpha=Attr("slope", 0.2), beta=Attr("offset", 0.5)),
    Row("gelu", act.Gelu, mode=Attr("mode", "EXACT", GELU_MODES)),
)
rows(*_named_alike(ir.Abs, ir.Add, ir.Sub, ir.Pow), written=WIDE)
rows(
    *_named_alike(ir.Equal, ir.Less, ir.LessEqual, arith.Sign),
    Row("maximum", ir.Max),
    Row("minimum", ir.Min),
    written=ir.NUMBERS,
)
rows(
    Row("logical_not", ir.Not),
    Row("logical_or", ir.Or),
    Row("logical_xor", ir.Xor),
    written=frozenset([ir.BOOL]),
)


@reads("mul", "logical_and")
def _product(x: Value, y: Value) -> Value:
    """MIL cannot negate or broadcast, so models multiply by -1 and by a tensor of ones."""
    if y.node and isinstance(y.op, ir.Broadcast) and ir.scalar_of(y.node.operands[0]) == 1:
        return x.broadcast_to(ir.broadcast_shapes(x.shape, y.shape))
    if y.rank == 0 and ir.scalar_of(y) == -1:
        return -x
    return (ir.And if x.dtype == ir.BOOL else ir.Mul)()(x, y)


@writes(ir.Mul, when=takes(WIDE))
@writes(ir.And, when=takes(frozenset([ir.BOOL])))
def _write_product(out: Emitter, op: ir.Op, x: Value, y: Value) -> Var:
    return out.result("logical_and" if x.dtype == ir.BOOL else "mul", x=x, y=y)


@reads("floor_div", "mod")
def _floor_division(node: Source, x: Value, y: Value) -> Value:
    return floor_divide(ir.FloorMod if node.proto.type == "mod" else ir.FloorDiv, x, y)


@writes(ir.FloorDiv, when=takes(WIDE))
def _write_floor_division(out: Emitter, op: ir.Op, x: Value, y: Value) -> Var:
    return out.result("floor_div", x=x, y=y)


@reads("greater")
def _greater(x: Value, y: Value) -> Value:
    return x > y


@reads("greater_equal")
def _greater_equal(x: Value, y: Value) -> Value:
    return x >= y


@reads("not_equal")
def _not_equal(x: Value, y: Value) -> Value:
    return arith.IsNan()(x) if x is y and x.dtype in FLOATS else ~ir.equal(x, y)


@writes(arith.IsNan)
def _write_is_nan(out: Emitter, op: ir.Op, x: Value) -> Var:
    return out.result("not_equal", x=x, y=x)


@reads("select")
def _select(cond: Value, a: Value, b: Value) -> Value:
    if a.node and isinstance(a.op, ir.Broadcast) and a.shape == ir.broadcast_shapes(cond.shape, b.shape):
        a = a.node.operands[0]
    return ir.Where()(cond.astype(ir.BOOL), a, b)


def _choices_span_result(node: ir.Node) -> bool:
    """coremltools infers the result's shape from the choices alone."""
    cond, *choices = node.operands
    sizes = [((1,) * node.output.rank + x.shape)[x.rank :] for x in (cond, *choices)]
    spans = all(own == 1 or (a, b) != (1, 1) for own, a, b in zip(*sizes, strict=True))
    return spans and cond.rank <= max(x.rank for x in choices)


@lowers(ir.Where)
def _spread_choice(op: ir.Where, cond: Value, a: Value, b: Value) -> Value | None:
    shape = op.infer(cond, a, b).shape
    return op(cond, a.broadcast_to(shape), b) if a.shape != shape and len(shape) <= MAX_RANK else None


@writes(ir.Where, when=_choices_span_result)
def _write_where(out: Emitter, op: ir.Op, cond: Value, a: Value, b: Value) -> Var:
    return out.result("select", cond=cond, a=a, b=b)


@reads("identity")
def _identity(x: Value) -> Value:
    return x


@reads("cast")
def _cast(x: Value, dtype: str) -> Value:
    return x.astype(SPELLINGS[dtype])


@reads("square")
def _square(x: Value) -> Value:
    return x * x


@reads("exp2")
def exp2(x: Value) -> Value:
    return 2**x


def plus(x: Value, epsilon: float) -> Value:
    """One epsilon joins another, so that norms keep the form that rewrites know."""
    if x.node and isinstance(x.op, ir.Add) and (earlier := ir.scalar_of(x.node.operands[1])) and 0 < earlier < 1e-2:
        return x.node.operands[0] + (x.node.operands[1] + epsilon)
    return x + epsilon if epsilon else x


@reads("log")
def _log(x: Value, epsilon: float = 1e-45) -> Value:
    return ir.log(plus(x, epsilon))


@reads("rsqrt")
def _rsqrt(x: Value, epsilon: float = 1e-12) -> Value:
    return arith.Rsqrt()(plus(x, epsilon))


@reads("inverse")
def _inverse(x: Value, epsilon: float = 1e-4) -> Value:
    return arith.Reciprocal()(plus(x, epsilon))


@writes(ir.Log, arith.Rsqrt, arith.Reciprocal)
def _write_without_epsilon(out: Emitter, op: ir.Op, x: Value) -> Var:
    return out.result("inverse" if isinstance(op, arith.Reciprocal) else op.name, x=x, epsilon=0.0)


@reads("clip")
def clip(x: Value, alpha: float, beta: float) -> Value:
    return act.Clip()(x, alpha, beta)


def _has_constant_bounds(node: ir.Node) -> bool:
    bounds = [ir.scalar_of(x) for x in node.operands[1:] if not x.rank]
    return takes(FLOATS)(node) and len(bounds) == 2 and None not in bounds and bounds[0] < bounds[1]


@writes(act.Clip, when=_has_constant_bounds)
def _write_clip(out: Emitter, op: ir.Op, x: Value, low: Value, high: Value) -> Var:
    return out.result("clip", x=x, alpha=low, beta=high)


@reads("relu6")
def _relu6(x: Value) -> Value:
    return clip(x, 0, 6)


@reads("threshold")
def _threshold(x: Value, alpha: Value) -> Value:
    return ir.maximum(x, alpha.astype(x.dtype))


@reads("thresholded_relu")
def thresholded_relu(x: Value, alpha: float = 1.0) -> Value:
    return ir.where(x >= alpha, x, 0)


@reads("clamped_relu")
def clamped_relu(x: Value, alpha: float, beta: float) -> Value:
    return ir.minimum(act.LeakyRelu(alpha)(x), beta)


@reads("linear_activation")
def linear_activation(x: Value, alpha: float, beta: float = 0.0) -> Value:
    x = x if alpha == 1 else x * alpha
    return x + beta if beta else x


@reads("scaled_tanh")
def scaled_tanh(x: Value, alpha: float = 1.0, beta: float = 1.0) -> Value:
    return alpha * ir.tanh(beta * x)


@reads("prelu")
def _prelu(x: Value, alpha: Value) -> Value:
    return act.PRelu()(x, per_channel(x, alpha.astype(x.dtype)))


@reads("softplus_parametric")
def _softplus_parametric(x: Value, alpha: Value, beta: Value) -> Value:
    return per_channel(x, alpha.astype(x.dtype)) * act.Softplus()(per_channel(x, beta.astype(x.dtype)) * x)


@reads("random_uniform")
def random_uniform(shape: Value, low: float = 0.0, high: float = 1.0, seed: int = -1) -> Value:
    return RandomUniform(sizes_in(shape), ir.F32, low, high, seed=seed).draw()


@reads("random_normal")
def random_normal(shape: Value, mean: float = 0.0, stddev: float = 1.0, seed: int = -1) -> Value:
    return RandomNormal(sizes_in(shape), ir.F32, mean, stddev, seed=seed).draw()


@reads("random_bernoulli")
def random_bernoulli(shape: Value, prob: float = 0.5, seed: int = -1) -> Value:
    return bernoulli(ir.full(sizes_in(shape), prob, ir.F32), seed)


@reads("random_categorical")
def random_categorical(x: Value, mode: str = "logits", size: int = 1, seed: int = -1) -> Value:
    return multinomial({"logits": x, "probs": ir.log(x)}[mode], size, seed)


@writes(RandomUniform, RandomNormal, when=lambda node: node.output.rank)
def _write_random(out: Emitter, op: RandomUniform | RandomNormal, *iterations: Value) -> Var:
    shape, seed = out.sizes(op.shape), (op.seed + op.stream) % 2**31
    if isinstance(op, RandomUniform):
        return out.result("random_uniform", shape=shape, low=float(op.low), high=float(op.high), seed=seed)
    return out.result("random_normal", shape=shape, mean=float(op.mean), stddev=float(op.deviation), seed=seed)
