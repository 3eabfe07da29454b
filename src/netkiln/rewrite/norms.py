"""Rules that recognise softmax and the norms. A layer norm is found as the RMS norm of a centred tensor."""

import numpy as np

from netkiln.ir import FLOATS, Reduce, Reshape, Value, exp, log, sqrt
from netkiln.ops.arithmetic import Rsqrt
from netkiln.ops.normalization import GroupNorm, InstanceNorm, LayerNorm, LogSoftmax, RmsNorm, Softmax
from netkiln.ops.reductions import ReduceMean
from netkiln.rewrite.engine import readers, rule
from netkiln.rewrite.patterns import both, either

rsqrt = Rsqrt()


def _softmax(x: Value, greatest: Reduce, total: Reduce) -> Value:
    weights = exp(x - greatest(x))
    return either(weights / total(weights), weights * (1 / total(weights)))


def _suit_softmax(greatest: Reduce, total: Reduce) -> bool:
    return greatest == Reduce("max", total.axes, True) and total == Reduce("sum", total.axes, True)


@rule(_softmax)
def recognise_softmax(x: Value, greatest: Reduce, total: Reduce) -> Value | None:
    return Softmax(x.axes(total.axes))(x) if _suit_softmax(greatest, total) else None


@rule(lambda x, greatest, total: x - greatest(x) - log(total(exp(x - greatest(x)))))
def recognise_log_softmax(x: Value, greatest: Reduce, total: Reduce) -> Value | None:
    return LogSoftmax(x.axes(total.axes))(x) if _suit_softmax(greatest, total) else None


def _over_rms(numerator: Value, x: Value, mean: ReduceMean, epsilon: float) -> Value:
    power = mean(x * x) + epsilon
    return either(numerator * rsqrt(power), numerator / sqrt(power))


@rule(lambda x, mean, epsilon: _over_rms(x, x, mean, epsilon))
def recognise_rms_norm(x: Value, mean: ReduceMean, epsilon: float) -> Value | None:
    return RmsNorm(x.axes(mean.axes), epsilon)(x) if mean.keep_dims and x.dtype in FLOATS else None


@rule(lambda x, scale, mean, epsilon: _over_rms(x * scale, x, mean, epsilon))
def recognise_rms_norm_scaled_first(x: Value, scale: Value, mean: ReduceMean, epsilon: float) -> Value | None:
    normal = recognise_rms_norm(x, mean, epsilon)
    return None if normal is None else normal * scale


@rule(lambda x, mean, norm: norm(x - mean(x)))
def recognise_layer_norm(x: Value, mean: ReduceMean, norm: RmsNorm) -> Value | None:
    same_axes = mean.keep_dims and x.axes(mean.axes) == x.axes(norm.axes)
    return LayerNorm(norm.axes, norm.epsilon)(x) if same_axes else None


def _distributed_layer_norm(x: Value, scale: Value, bias: Value, mean: ReduceMean, epsilon: float) -> Value:
    gain = rsqrt(mean((x - mean(x)) * (x - mean(x))) + epsilon) * scale
    return x * gain + (bias - mean(x) * gain)


@rule(_distributed_layer_norm)
def recognise_keras_layer_norm(x: Value, scale: Value, bias: Value, mean: ReduceMean, epsilon: float) -> Value | None:
    # With an infinite scale, this spelling subtracts one infinity from another.
    if not mean.keep_dims or not np.isfinite(scale.constant()).all():
        return None
    return LayerNorm(x.axes(mean.axes), epsilon)(x) * scale + bias


@rule(lambda x, split, norm, scale, bias, merge: merge(norm(split(x), scale, bias)), for_compiling=True)
def recognise_group_norm(
    x: Value, split: Reshape, norm: InstanceNorm, scale: Value | None, bias: Value | None, merge: Reshape
) -> Value | None:
    """PyTorch exports a group norm as the instance norm of one long channel for each group."""
    grouped = split(x)
    if x.rank < 3 or grouped.rank < 3 or grouped.shape[0] != x.shape[0] or merge(grouped).shape != x.shape:
        return None
    groups, channels = grouped.shape[1], x.shape[1]
    if not isinstance(groups, int) or not groups or channels % groups != 0:
        return None
    members = (groups, channels // groups)
    each = (None if y is None else y.reshape(-1, 1).broadcast_to(members).reshape(channels) for y in (scale, bias))
    return GroupNorm(groups, norm.epsilon)(x, *each)


def _varies_within(parameter: Value, x: Value, axes: tuple[int, ...]) -> bool:
    """Whether a scale or a bias is the same for every row that is normalised, and no wider than one."""
    sizes = enumerate(parameter.shape, x.rank - parameter.rank)
    return parameter.rank <= x.rank and all(n == 1 or (at in x.axes(axes) and n == x.shape[at]) for at, n in sizes)


@rule(lambda x, norm, scale, plain: both(plain, norm(x)) * scale)
def absorb_norm_scale(x: Value, norm: LayerNorm | RmsNorm, scale: Value, plain: Value) -> Value | None:
    return norm(x, scale) if _varies_within(scale, x, norm.axes) and readers(plain) == 1 else None


@rule(lambda x, norm, scale, bias, plain: both(plain, norm(x, scale)) + bias)
def absorb_norm_bias(x: Value, norm: LayerNorm, scale: Value | None, bias: Value, plain: Value) -> Value | None:
    return norm(x, scale, bias) if _varies_within(bias, x, norm.axes) and readers(plain) == 1 else None
