"""Moves that draw the rest of the operator library, a move for each family."""

import numpy as np

from netkiln import ir
from netkiln.ops import (
    activations,
    detection,
    indexing,
    linalg,
    losses,
    normalization,
    random,
    recurrent,
    reductions,
    sampling,
    signal,
    spatial,
    strings,
)
from netkiln.ops.attention import RotaryEmbedding
from netkiln.ops.convolution import window_counts
from netkiln.ops.resize import Resize
from random_graphs.drawing import MAIN_FLOATS, WORDS, finite, move
from random_graphs.layers import filters, windows


@move(1)
def activation_with_settings(d):
    x = d.value(MAIN_FLOATS)
    if d.chance(0.3):
        return activations.Clip()(x, *(d.optional((), x.dtype) for _ in range(2)))
    if d.chance(0.3):
        return activations.PRelu()(x, d.partner(x))
    gelu = d.configured(activations.Gelu)
    return d.choice([gelu, activations.Elu(0.5), activations.Celu(2.0), activations.Shrink(1.0, 0.25)])(x)


@move(3)
def norm_over_axes(d):
    x = d.tensor(MAIN_FLOATS)
    if d.chance(0.2):
        kind = d.choice([normalization.Hardmax, normalization.LpNormalize, reductions.LogCumSumExp])
        return d.configured(kind, d.axis(x))(x)
    kind = d.choice([normalization.Softmax, normalization.LogSoftmax, normalization.LayerNorm, normalization.RmsNorm])
    return kind(d.axes(x))(x)


@move(1)
def norm_of_images(d):
    x = d.image(MAIN_FLOATS)
    if d.chance(0.25):
        return normalization.LocalResponseNorm(d.randint(1, 4), 0.5)(x)
    norm = d.choice([normalization.InstanceNorm(), normalization.GroupNorm(d.choice([1, 2, 2]))])
    return norm(x, *(d.optional([x.shape[1]], x.dtype) for _ in range(2)))


@move(1.5)
def resize(d):
    x = d.image({ir.F32} if d.chance(0.8) else MAIN_FLOATS | {ir.U8})
    axes = tuple(range(d.near(2, 1), min(x.rank, 4)))
    if d.chance(0.3):
        scales = d.choices([1, 2, 3], k=len(axes))
        sizes = tuple(x.shape[axis] * scale for axis, scale in zip(axes, scales, strict=True))
        return d.configured(Resize, axes, sizes, antialias=False)(x, np.float32(scales))
    sizes = tuple(d.choice([x.shape[axis] * 2, x.shape[axis] + 1, 3, 1]) for axis in axes)
    return d.configured(Resize, axes, sizes, antialias=d.chance(0.15))(x)


@move(1)
def rearrange_image(d):
    x = d.image(ir.NUMBERS)
    match d.randrange(3):
        case 0:
            return d.configured(d.choice([spatial.DepthToSpace, spatial.SpaceToDepth]), 2)(x)
        case 1:
            return spatial.ReverseSequence(2, 0)(x, d.shaped(x.shape[:1], ir.I64) % (x.shape[2] + 1))
    geometry = windows(d, x)
    shape = [x.shape[0], 2 * ir.dims.product(geometry[0]), ir.dims.product(window_counts(x, *geometry))]
    return spatial.Col2Im(x.shape[2:], *geometry)(d.shaped(shape, x.dtype))


@move(0.8)
def sample(d):
    x = d.shaped([d.choice([1, 2, *d.symbols]), d.choice([1, 2, 4]), *d.shape(d.near(2, 1))], d.near(ir.F32, ir.F64))
    batch, count = x.shape[0], x.rank - 2
    if d.chance(0.25):
        (window, *settings), (groups, inputs, outputs) = windows(d, x), filters(d, x)
        places, taps = window_counts(x, window, *settings), ir.dims.product(window)
        w, offsets = (
            d.shaped([groups * outputs, inputs, *window], x.dtype),
            d.shaped([batch, taps * count, *places], x.dtype),
        )
        return sampling.DeformConv(*settings, groups)(x, w, offsets, None, d.optional([batch, taps, *places], x.dtype))
    sizes = tuple(d.shape(count))
    if d.chance(0.3):
        grid = sampling.AffineGrid(sizes, d.chance())(d.shaped([batch, count, count + 1], x.dtype))
    else:
        grid = d.shaped([batch, *sizes, count], x.dtype)
    return d.configured(d.choice([sampling.GridSample, sampling.Sample]))(x, grid)


@move(0.6)
def detect(d):
    x, count = d.value({ir.F32}, [4]), d.choice([1, 3, *d.symbols])
    regions, images = 2 * finite(d.shaped([count, 4], ir.F32)), d.indices([count], x.shape[0]) % x.shape[0]
    if d.chance(0.4):
        return d.configured(detection.RoiAlign, 2, 3, 0.5, d.choice([0, 2]))(x, regions, images)
    if d.chance(0.4):
        return detection.MaxRoiPool(2, 3)(x, ir.concat([images.astype(ir.F32)[:, None], abs(regions)], 1))
    boxes, scores = d.input([2, count := d.size(), 4], ir.F32), d.input([2, 2, count], ir.F32)
    limits = np.int64(d.choice([0, 2, 50])), np.float32(0.3), d.optional((), ir.F32)
    return detection.NonMaxSuppression(d.chance())(finite(boxes), finite(scores), *limits)


@move(1)
def recur(d):
    x, size = d.value({d.near(ir.F32, ir.F64, ir.F16)}, [3])[:9], d.choice([1, 3, 8, 17])
    kind = d.choice([recurrent.Rnn, recurrent.Gru, recurrent.Lstm])
    steps, batch, width = x.shape
    w, r = (finite(d.shaped([kind.gates * size, depth], x.dtype, 0.8)) / 4 for depth in (width, size))
    lengths = d.shaped([batch], ir.I32) % (steps + 1) if d.chance(0.3) else None
    rest = {recurrent.Gru: [[size]], recurrent.Lstm: [[batch, size], [3 * size]]}.get(kind, [])
    states = (d.optional(shape, x.dtype) for shape in ([batch, size], *rest))
    op = d.configured(kind, clip=d.near(None, 0.5))
    return op.apply(x, w, r, d.optional([kind.gates * size], x.dtype), lengths, *states)


@move(0.7)
def transformer_part(d):
    x = d.value(MAIN_FLOATS, [4])[:, :5]
    batch, steps, heads, width = x.shape
    if d.chance(0.3):
        q, v, state = (
            d.shaped(shape, x.dtype)
            for shape in ([*x.shape[:3], 2, width], [*x.shape[:3], 3], [batch, heads, width, 3])
        )
        decay, rate = (-abs(x) if d.chance() else None), d.optional([heads, 1], x.dtype)
        return recurrent.LinearAttention(d.chance()).apply(q, x, v, state, decay, rate)
    if d.chance(0.3):
        update = d.shaped([batch, steps, 1, width], x.dtype)
        return indexing.TensorScatter(2, d.chance())(x, update, d.indices([batch], heads) % heads)
    cos, sin = (d.shaped([heads, width // 2], x.dtype) for _ in range(2))
    return RotaryEmbedding(d.chance())(x, cos, sin)


@move(0.7)
def analyse_signal(d):
    x = finite(d.shaped([d.size(), d.size(), d.choice([1, 2])], d.near(ir.F32, ir.F64)))
    match d.randrange(6):
        case 0:
            window = signal.CosineWindow(length := d.choice([2, 4, 5]), (0.5, 0.5), d.chance(), x.dtype)()
            return signal.Stft(length, d.choice([1, 2]), x.shape[2] == 1)(x, d.near(window, None))
        case 1:
            return signal.MelWeightMatrix(d.choice([1, 5]), d.size() + 8)(np.int64(8000), *np.float32([20, 3900]))
        case 2:
            return d.configured(signal.CosineWindow, d.choice([7, *d.symbols]), (0.42, 0.5, 0.08))()
    inverse = d.chance()
    onesided = x.shape[2] == 1 + inverse and d.chance()
    return signal.Dft(1, d.near(d.choice([4, 6, 9, 16]), x.shape[1], 521, 600), inverse, onesided)(x)


@move(0.7)
def linear_algebra(d):
    size = d.choice([1, 2, 3, 4])
    x = d.shaped([d.size(), size, size], d.dtype(MAIN_FLOATS))
    if d.chance(0.4):
        return linalg.Det()(finite(x))
    equation = d.choice(["...ii->...i", "bii", "bij->jb", "...ij,...jk", "bij,bjk,bkl->bil", "bij,bij->b"])
    return linalg.Einsum(equation)(*[x] * (equation.count(",") + 1))


@move(0.7)
def classify(d):
    x = d.tensor(MAIN_FLOATS, 2)
    classes = d.indices(ir.with_size(x.shape, 1), x.shape[1])
    if d.chance(0.4):
        return indexing.OneHot(x.shape[1], d.axis(x))(classes, *(d.shaped((), x.dtype) for _ in range(2)))
    loss = d.configured(losses.NegativeLogLikelihood, ignored=d.choice([None, 0]))
    return loss(x, classes % x.shape[1], d.optional([x.shape[1]], x.dtype))


@move(0.3)
def noise(d):
    x = d.value(MAIN_FLOATS)
    kind = d.choice([random.RandomUniform, random.RandomNormal])
    return x + kind(x.shape, x.dtype, seed=d.randrange(9), run=0)()


@move(1.5)
def text(d):
    x = d.value({ir.STRING}, range(4))
    match d.randrange(8):
        case 0:
            return strings.StringConcat()(x, d.partner(x))
        case 1:
            return strings.StringSplit(d.choice(["", ",", " "]), d.choice([-1, 1])).apply(x)
        case 2:
            return d.configured(strings.StringNormalizer, ("a", "12"))(x.reshape(x.size))
        case 3:
            return d.choice([strings.RegexFullMatch(r"a.*|\d+"), strings.StringIndex(tuple(WORDS[1:6]))])(x)
        case 4:
            return ir.equal(x, d.partner(x))
        case 5:
            pool = {"words": ("a", "b", "a", "b")} if d.chance() else {"numbers": (1, 2, 1, 2)}
            counter = strings.TfIdfVectorizer(d.choice(["TF", "IDF"]), 1, 2, d.randrange(2), (0, 2), (0, 2, 1), **pool)
            return counter(d.shaped(d.shape(d.randint(1, 2)), ir.STRING if counter.words else ir.I64))
    numbers = strings.ToString()(d.input(x.shape, d.dtype()))
    return [numbers, strings.FromString(d.choice([ir.F32, ir.F64]))(numbers)]


@move(0.1)
def decode_image(d):
    header = np.frombuffer(d.near(b"P6 3 2 255\n", b"no image"), np.uint8)
    return d.configured(strings.ImageDecoder)(ir.concat([ir.constant(header), d.shaped([18], ir.U8)]))
