"""Moves that spell out what a rewrite rule recognises or removes, each with its near misses."""

import math

import numpy as np

from netkiln import ir
from netkiln.ir import dims
from netkiln.ops.activations import Clip, Sigmoid
from netkiln.ops.arithmetic import IsNan, Reciprocal, Rsqrt
from netkiln.ops.attention import Attention
from netkiln.ops.indexing import ScatterND
from netkiln.ops.normalization import InstanceNorm, Softmax
from netkiln.ops.reductions import ReduceMean
from random_graphs.drawing import MAIN_FLOATS, move


def _repeated_heads(d, x, times):
    batch, heads, *rest = x.shape
    if d.chance(0.2):
        return ir.take(x, d.near(np.repeat, np.tile)(np.arange(heads), times), 1)
    spread = x.unsqueeze(2).broadcast_to([batch, heads, times, *rest])
    return d.near(spread, spread.swapaxes(1, 2)).reshape(batch, heads * times, *rest)


def _attention_weights(d, scores, masks):
    scores = d.leaked(scores * d.near(0.25, -0.5) if d.chance() else scores / 3)
    scores = d.near(scores, ir.tanh(scores / 2) * 2)
    for mask in masks:
        fill = d.choice([-math.inf, -math.inf, -1e9, max(ir.dtypes.limits(scores.dtype)[0], -3e38), -3.0])
        if mask.dtype != ir.BOOL:
            scores = scores + mask
        else:
            scores = ir.where(mask, scores, fill) if d.chance() else ir.where(mask, fill, scores)
    scores = d.near(scores, scores * 2, ir.tanh(scores)).astype(d.near(scores.dtype, ir.F32, ir.F64))
    weights = d.leaked(Softmax((scores.rank - d.near(1, 2),))(scores))
    return ir.where(IsNan()(weights), d.near(0, 1), weights) if d.chance(0.3) else weights


@move(4)
def attention(d):
    batch, shared, sharing = d.choice([1, 2, *d.symbols]), d.choice([1, 2, 3]), d.choice([1, 2, 2])
    (queries, keys), width, dtype = d.shape(2), d.choice([1, 4, 7, 16, 20]), d.dtype(MAIN_FLOATS)
    keys = d.near(keys, 100, 200)
    q = d.shaped([batch, shared * sharing, queries, width], dtype)
    k, v = (d.shaped([batch, shared, keys, size], dtype) for size in (width, d.near(width, 3, 18)))
    shape = (*q.shape[:3], keys)
    masks = [
        d.shaped([d.choice([1, size]) for size in shape[:3]] + [d.near(keys, 1)], d.choice([ir.BOOL, dtype]))
        for _ in range(d.choice([0, 1, 1, 1, 2]))
    ]
    masks = [d.near(mask, mask.broadcast_to(shape)) for mask in masks]
    if d.chance(0.35):
        offset = d.choice([None, None, 0, -1, keys - queries])
        return Attention(0.3, offset, d.near(0.0, 2.0), d.choice(["nan", "zero"]))(q, k, v, *masks[:1])
    q = q * d.choice([1, 1, d.near(0.5, -2)])
    if d.chance(0.3):  # the heads that share their keys are stacked as rows
        rows = (batch, shared, sharing * queries)
        weights = _attention_weights(d, (q.reshape(*rows, width) @ k.swapaxes(2, 3)).reshape(*shape), masks)
        return weights.astype(dtype).reshape(*rows, keys) @ v
    k, v = (_repeated_heads(d, x, sharing) for x in (k, v))
    leading = d.choice([shape[:2], shape[:2], (batch * shape[1],), (batch, shared, sharing)])
    q, k, v = (x.reshape(*leading, *x.shape[2:]) for x in (q, k, v))
    scores = q @ d.near(k, k * 0.5).swapaxes(-1, -2)
    weights = _attention_weights(d, scores.reshape(*shape) if masks else scores, masks)
    return weights.astype(dtype).reshape(*scores.shape) @ v


@move(1)
def softmax(d):
    x = d.tensor(MAIN_FLOATS)
    axes = d.axes(x)
    shifted = x - d.near(x.max, x.min)(axes, True)
    weights = d.leaked(ir.exp(shifted))
    total = weights.sum(d.near(axes, d.axes(x)), d.near(True, False))
    return d.choice([weights / total, weights * (d.near(1, 2) / total), d.near(shifted, x) - ir.log(total)])


@move(3)
def norm(d):
    x = d.tensor(MAIN_FLOATS)
    axes, epsilon = d.axes(x), d.choice([1e-5, 0.1])

    def mean(y):
        own, count = d.near(axes, d.axes(x)), dims.product(x.shape[axis] for axis in axes)
        if d.chance(0.15):
            return ReduceMean(own)(y).unsqueeze(*d.near(own, range(len(own))))
        return ReduceMean(own, True)(y) if d.chance() else y.sum(own, True) / d.near(count, count + 1)

    def parameter():
        own = [size if axis in axes else 1 for axis, size in enumerate(x.shape)]
        return d.shaped(own, x.dtype, 0.8) if d.chance(0.7) else d.partner(x)

    if d.chance(0.2):  # as Keras spells it
        centred = x - mean(x)
        gain = Rsqrt()(mean(centred * centred) + epsilon) * parameter()
        return x * gain + (parameter() - mean(x) * d.near(gain, -gain))
    x = d.leaked(x - mean(x)) if d.chance() else x
    power, above = mean(d.near(x**2, x * x, abs(x))) + epsilon, x * parameter() if d.chance(0.2) else x
    y = d.leaked(d.choice([above * Rsqrt()(power), above / ir.sqrt(power), above * power**-0.5]))
    return d.leaked(y * parameter()) + parameter()


@move(0.5)
def group_norm(d):
    x = d.image(MAIN_FLOATS)
    groups = 2 if x.shape[1] % 2 == 0 else 1
    batch = d.near(x.shape[0], 1)
    grouped = x.reshape(
        batch, groups, (x.shape[0] if batch == 1 else 1) * (x.shape[1] // groups) * dims.product(x.shape[2:])
    )
    y = d.leaked(InstanceNorm()(grouped, *(d.optional([groups], x.dtype) for _ in range(2))))
    return y.reshape(*d.near(x.shape, x.shape[::-1]))


@move(2)
def activation(d):
    x = d.value(MAIN_FLOATS)
    same, one, half = d.near(x, d.partner(x)), d.near(1, 1.01, -1), d.near(0.5, 0.51)
    root, gain, cubic = d.near(math.sqrt(2), 1.4), math.sqrt(2 / math.pi), d.near(0.044715, 0.05)
    match d.randrange(7):
        case 0 | 1:
            odd = ir.erf(d.choice([x / root, x * (1 / root)]))
        case 2 | 3:
            odd = ir.tanh(d.choice([gain * (x + cubic * x**3), x * gain * (1 + cubic * x * x)]))
        case 4:
            return same * half * (one - ir.erf(d.near(-x, x) / root))
        case 5:
            return d.choice([same, 1]) / (one + ir.exp(d.near(-x, x)))
        case 6 if d.chance(0.4):
            ramp = Clip()(x + d.near(3, 2), 0.0, d.near(6.0, 5.0))
            return d.choice([same * ramp / 6, same * (ramp / 6), same * ramp * (1 / 6)])
        case _:
            return same * Sigmoid()(d.choice([x, x * d.near(1.702, 1.7)]))
    return d.choice([same * half * (one + odd), same * (one + odd) / 2, same * (half + half * odd)])


@move(2)
def algebra(d):
    x = d.value(ir.NUMBERS)

    def number(*choices):
        """Perhaps with more axes than x, or spread over a shape."""
        y = ir.constant(np.array(d.choice(choices))).astype(x.dtype)
        return d.choice([y, y, y.reshape(*[1] * d.randint(1, 4)), y.broadcast_to(d.partner(x).shape)])

    match d.randrange(6):
        case 0:
            return d.choice([ir.Mul(), ir.Div(), ir.Pow()])(*d.sample([x, number(1, 1, 1, -1, 0)], 2))
        case 1:
            return d.choice([ir.Add(), ir.Sub(), ir.Max(), ir.Min()])(*d.sample([x, number(0, 0, -0.0, 1)], 2))
        case 2:
            return ir.Pow()(d.choice([x, abs(x), x * x]), number(2, 3, 4, -1, 0.5, -0.5, 5, 0))
        case 3:
            return ir.Neg()(d.near(-x, abs(x)))
        case 4:
            return ir.where(d.partner(x, ir.BOOL).broadcast_to(x.shape), number(0, 2), d.near(number(1), x))
    root = ir.sqrt(x.astype(d.dtype(ir.FLOATS)))
    return d.choice([d.near(1, 2) / root, Reciprocal()(root)])


@move(1)
def rearrangement(d):
    """Heads are split off, moved and split again."""
    a, b, c, e = d.shape(4)
    x = d.shaped([a, b, c, e], d.dtype()).broadcast_to([d.choice([1, 2]), a, b, c, e])
    x = x.broadcast_to([2, *x.shape[1:]]) if d.chance(0.3) else x
    moved = d.leaked(x.reshape(x.shape[0] * a * b, c * e).transpose())
    return moved.reshape(*d.near([c, e, x.shape[0] * a, b], [c, e * x.shape[0] * a, b]))


@move(1)
def assignment(d):
    """x[:, :] = updates, as PyTorch exports it."""
    rows, columns = d.shape(2)
    dtype = d.dtype(MAIN_FLOATS)
    x, updates = d.shaped([rows, columns], dtype), d.shaped([rows, columns], dtype)
    counts = [ir.iota(rows).reshape(rows, 1), d.near(ir.iota(columns), columns - 1 - ir.iota(columns))]
    indices = ir.concat([each.broadcast_to([rows, columns]).unsqueeze(2) for each in counts], 2)
    return ScatterND()(x, indices, updates)
