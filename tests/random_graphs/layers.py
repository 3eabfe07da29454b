"""Moves that draw what templates claim: products, convolutions with what folds into them, and pools."""

from netkiln import ir
from netkiln.ops import linalg, normalization, pooling, spatial
from netkiln.ops.convolution import Conv, ConvTranspose
from netkiln.ops.quantization import BYTES
from random_graphs.drawing import MAIN_FLOATS, finite, move

_ARITHMETIC = [ir.Add(), ir.Sub(), ir.Mul(), ir.Div()]


@move(7)
def matmul(d):
    x = d.tensor({ir.F32} if d.chance(0.8) else ir.NUMBERS)
    if d.chance(0.25):
        return d.shaped([d.size(), x.shape[-min(x.rank, 2)]], x.dtype, 0.6) @ x
    batch = [d.near(size, 1) for size in x.shape[:-2]] if d.chance(0.4) else []
    return x @ d.shaped([*batch, x.shape[-1], d.size()], x.dtype, 0.6)


@move(3)
def contract(d):
    x = d.tensor({ir.F32})
    sizes = [*x.shape, *d.shape(2)]
    left, right = tuple(range(x.rank)), tuple(d.sample(range(len(sizes)), d.randint(1, 3)))
    result = tuple(label for label in d.order(len(sizes)) if label in left + right and d.chance(0.7))
    y = d.shaped([sizes[at] for at in right], ir.F32)
    if d.chance():
        return ir.Contract(left, right, result)(x, y)
    terms = ("".join("abcdefgh"[label] for label in term) for term in (left, right, result))
    return linalg.Einsum("{},{}->{}".format(*terms))(x, y)


def windows(d, x):
    """The window, strides, dilations and pads."""
    if d.chance(0.3):
        return [(setting,) * (x.rank - 2) for setting in (3, 1, 1, (1, 1))]
    choices = [1, 1, 2, 3, 3, 4], [1, 1, 1, 2, 3], [1, 1, 1, 2], [(0, 0), (0, 0), (1, 1), (0, 1), (2, 0), (3, 2)]
    return [tuple(d.choices(options, k=x.rank - 2)) for options in choices]


def filters(d, x):
    """The groups, and the channels of each that come in and go out."""
    channels = x.shape[1]
    groups = d.choice([1, 1, 1, max(channels, 1), 2 - channels % 2])
    return groups, channels // groups, d.choice([1, 1, 2, 3] if groups > 2 else [1, 2, 5, 8, 16, 19, 40])


def _padded(d, x):
    """Padding that a convolution could do itself, with the channels first or last."""
    pads, fill = [(1, 2)] * d.near(x.rank - 2, 1), d.near(0, 1)
    if d.chance():
        return d.leaked(ir.pad(x, pads, fill))
    return ir.pad(x.moveaxis(1, -1), [*pads, (0, 0)], fill).moveaxis(-1, 1)


def _adjusted(d, y):
    """Arithmetic on each channel, which a convolution's weights could do."""
    channels = y.shape[1]
    match d.randrange(6):
        case 0:
            scale, shift, mean, variance = (d.shaped([channels], y.dtype, 0.9) for _ in range(4))
            return normalization.BatchNorm()(d.leaked(y), scale, shift, mean, abs(variance))
        case 1:
            operand = d.shaped([channels, *[1] * d.near(y.rank - 2, y.rank - 1, 0)], y.dtype, 0.9)
            return d.choice(_ARITHMETIC)(*d.sample([d.leaked(y), operand], 2))
        case 2:
            moved = d.leaked(y.moveaxis(1, d.near(-1, 0, 2)))
            return d.choice(_ARITHMETIC)(moved, d.shaped(moved.shape[-d.near(1, 2) :], y.dtype, 0.9))
    return y


@move(7)
def convolution(d):
    x = d.image({ir.F32} if d.chance(0.9) else MAIN_FLOATS)
    (window, *settings), (groups, inputs, outputs) = windows(d, x), filters(d, x)
    bias = d.optional([groups * outputs], x.dtype)
    x = finite(x) if inputs >= 16 else x  # Winograd spreads what is not finite over its tile
    x = _padded(d, x) if d.chance(0.25) else x
    if d.chance(0.25):
        pads = tuple((before, d.choice([after, -1])) for before, after in settings.pop())
        w = d.shaped([groups * inputs, outputs, *window], x.dtype, 0.8)
        y = ConvTranspose(*settings, pads, groups)(x, finite(w), bias)  # it may meet padding where it needs none
    else:
        y = Conv(*settings, groups)(x, d.shaped([groups * outputs, inputs, *window], x.dtype, 0.8), bias)
    return _adjusted(d, y)


@move(3)
def pool(d):
    kind = d.choice([pooling.MaxPool, pooling.MaxPool, pooling.SumPool, pooling.AveragePool, pooling.LpPool])
    x = d.image(MAIN_FLOATS | BYTES if kind is pooling.MaxPool else MAIN_FLOATS)
    op = kind(*windows(d, x))
    if kind is pooling.MaxPool and d.chance(0.15):
        places = pooling.MaxPoolIndices(*op.geometry)(x)
        return [places, spatial.MaxUnpool(x.shape)(op(x), ir.minimum(places, x.size - 1))]
    if d.chance(0.3):
        op = op.replace(**{pooling.AveragePool: {"counted_pads": op.pads}, pooling.LpPool: {"p": 3}}.get(kind, {}))
    return op(x)
