"""Moves that draw quantised operators, and float operators between a Dequantize and a Quantize."""

from netkiln import ir
from netkiln.ir.dims import ceildiv
from netkiln.ir.dtypes import I2, I4, TINY_FLOATS, U2, U4
from netkiln.ops import bit_packing, quantization
from netkiln.ops.activations import Clip, HardSwish, LeakyRelu, Relu, Silu
from netkiln.ops.convolution import Conv
from netkiln.ops.experts import ExpertMatMul
from netkiln.ops.pooling import AveragePool, MaxPool, SumPool
from netkiln.ops.quantization import BYTES, Dequantize, Quantize
from netkiln.ops.recurrent import Lstm
from netkiln.ops.resize import Resize
from random_graphs.drawing import MAIN_FLOATS, finite, move
from random_graphs.layers import filters, windows


@move(2)
def integer_product(d):
    def zero(like, *shapes):
        return d.shaped(d.choice([(), *shapes]), like.dtype, 0.7) if d.chance(0.7) else None

    if d.chance():
        a = d.tensor(BYTES, 2)
        b = d.shaped([*(a.shape[:-2] if d.chance(0.3) else ()), a.shape[-1], d.size()], d.dtype(BYTES), 0.7)
        return quantization.IntegerMatMul()(a, b, zero(a, (*a.shape[:-1], 1)), zero(b, b.shape[-1:]))
    x = d.image(BYTES)
    (window, *settings), (groups, inputs, outputs) = windows(d, x), filters(d, x)
    w = d.shaped([groups * outputs, inputs, *window], d.dtype(BYTES), 0.8)
    return quantization.IntegerConv(*settings, groups)(x, w, zero(x), zero(w, w.shape[:1]))


def _steps(d, shape, dtype=ir.F32):
    return (abs(d.constant(shape, ir.F32)) / 64 + 0.01).astype(dtype)


def _layout(d, shape):
    """The axis, the block size and the shape of the scales: one in all, one for each slice, or one for each block."""
    axis, block = d.choice([None, 0, 0, min(1, len(shape) - 1), len(shape) - 1]), d.choice([0, 0, 0, 4, 8, 32])
    if axis is None:
        return None, 0, ()
    return axis, block, ir.with_size(shape, axis, ceildiv(shape[axis], block)) if block else (shape[axis],)


def _stored(d, shape, dtype, floats=ir.F32):
    """Weights that are dequantised, or looked up in a table."""
    if d.chance(0.2):
        table = d.constant([16], floats)
        return ir.take(table, d.constant(shape, U4).astype(d.choice([ir.U8, ir.I32])))
    axis, block, sizes = _layout(d, shape)
    zero = d.constant(sizes, dtype) if d.chance() else None
    return Dequantize(axis, block)(d.constant(shape, dtype), _steps(d, sizes, floats), zero)


def _with_stored_weights(d, x, dtype):
    """A convolution of an image, or a product over its channels."""
    if d.chance(0.45):
        (window, *settings), (groups, inputs, outputs) = windows(d, x), filters(d, x)
        w = _stored(d, [groups * outputs, inputs, *window], dtype, x.dtype)
        return Conv(*settings, groups)(x, w, d.optional(w.shape[:1], x.dtype, 1))
    shape = [x.shape[1], d.choice([1, 3, 16, 21, 70])]
    w = _stored(d, shape, dtype, x.dtype) if d.chance() else _stored(d, shape[::-1], dtype, x.dtype).transpose()
    y = x.moveaxis(1, -1) @ w
    return y + d.constant(shape[1:], x.dtype) if d.chance(0.3) else y


@move(3)
def quantize_and_dequantize(d):
    dtype, scale = d.near(d.dtype(BYTES), ir.I16, I4), _steps(d, [])
    zero = d.constant([], dtype) if d.chance() else None

    def rounded(x, scale=scale):
        return Dequantize()(d.leaked(Quantize(dtype)(x, scale, zero)), scale, zero)

    x = rounded(finite(d.image({ir.F32})))
    match d.randrange(5):
        case 0:
            y = d.choice([MaxPool(*windows(d, x)), ir.Slice(2, 1), ir.Reshape((x.size,))])(x)
        case _:
            y = _with_stored_weights(d, x, d.near(d.dtype(BYTES), I4, U4))
    y = d.choice([y, y, Relu()(y), Clip()(y, d.near(0.0, -0.1), 0.5)])
    return rounded(y, d.near(scale, scale * 3)) if d.chance(0.7) else y


@move(4)
def between_integer_layers(d):
    """What a quantised network does to the bytes of one layer before the next layer reads them."""
    dtype, channels = d.dtype(BYTES), d.choice([3, 8, 12, 16, 21, 32, 40])
    q = d.shaped([d.choice([1, 2]), channels, *(d.choice([3, 6, *d.symbols]) for _ in range(2))], dtype, 0)
    scale, zero = _steps(d, []), d.near(d.constant([], dtype), ir.constant(ir.dtypes.limits(dtype)[0], dtype), None)

    def with_gains(x):
        return (
            x * d.near(_steps(d, [x.shape[1], 1, 1]) * 50, d.constant([x.shape[1], 1, 1], ir.F32)) if d.chance() else x
        )

    def convolved():
        conv = Conv((1, 1), (1, 1), ((1, 1), (1, 1)), d.choice([1, 1, channels]))
        codes = d.constant([channels, channels // conv.groups, 3, 3], ir.I8) >> d.choice([0, 1, 1])
        weights = Dequantize(0)(codes, _steps(d, [channels]) / 20)
        return conv(Dequantize()(q, scale, zero), weights, d.optional([channels], ir.F32, 1))

    x = d.leaked(with_gains(Dequantize()(q, scale, zero)))
    doubled = Resize((1, 2, 3), (channels, 2 * x.shape[2], 2 * x.shape[3]), d.near("nearest", "linear"))
    layers = [
        lambda: d.choice([MaxPool, AveragePool, SumPool])(*windows(d, x))(x),
        lambda: doubled(d.choice([x, Relu()(x)])),
        lambda: ir.concat([x, d.leaked(convolved()), x[:, 1:]], 1),
        lambda: ir.pad(convolved(), [(0, 4), (0, 0), (0, 0)]) + ir.pad(x, [(1, 3), (0, 0), (0, 0)], d.near(0, 1)),
        lambda: d.leaked(convolved() + x).moveaxis(1, -1).moveaxis(-1, 1),
        lambda: x,
    ]
    y = d.choice(layers)()
    y = d.choice([y, y, Relu()(y), LeakyRelu(0.2)(y), Silu()(y), HardSwish()(y), Clip()(y, -0.1, 0.5)])
    return Quantize(dtype)(with_gains(y), d.choice([scale, scale * 3]), zero) if d.chance(0.85) else y


@move(3)
def narrow_weights(d):
    dtype, floats = d.near(d.choice([ir.U8, ir.I8, U4, I4]), I2, d.dtype(TINY_FLOATS)), d.near(ir.F32, ir.F16, ir.F64)
    if d.chance(0.15):
        return ir.take(
            _stored(d, d.choice([[9, 10], [70, 40], [70, 40]]), dtype, floats),
            d.indices(d.shape(d.randrange(3)), 9),
            d.randrange(2),
        )
    deep = [d.choice([1, 1, 2, *d.symbols]), d.choice([32, 40, 64, 96, 130]), *d.shape(d.choice([1, 1, 2]))]
    return _with_stored_weights(d, finite(d.shaped(deep, floats) if d.chance() else d.image({floats})), dtype)


@move(1.5)
def block_product(d):
    depth, columns, block = (
        d.choice([5, 16, 32, 48, 64, 100, 128]),
        d.choice([1, 7, 16, 35, 70]),
        d.choice([3, 16, 32, 64]),
    )
    x = finite(d.shaped([*d.shape(d.randrange(3)), depth], d.near(ir.F32, ir.F16, ir.BF16)))
    q, blocks = d.constant([depth, columns], d.choice([U4, I4, ir.U8, ir.I8])), [ceildiv(depth, block), columns]
    zeros = d.optional(blocks, d.near(q.dtype, x.dtype), 0.95)
    steps = _steps(d, blocks, x.dtype)
    if x.rank == 2 and columns == 35:
        return _by_expert(d, x, block, q, steps, zeros)
    return quantization.BlockMatMul(block)(x, q, steps, zeros)


def _by_expert(d, x, block, *parts):
    """The product as that of one expert among three, which the data chooses."""
    stacks = [None if part is None else ir.stack([part[::-1], part, part[:, ::-1]], 0) for part in parts]
    expert = ir.size_of((x > 0).astype(ir.I64).sum() % 3) if d.chance() else d.randrange(3)
    if d.chance():
        return ExpertMatMul(expert)(x, d.constant(list(stacks[0].shape), x.dtype))
    return ExpertMatMul(expert, block)(x, *stacks)


@move(1)
def quantize(d):
    x = d.tensor(MAIN_FLOATS)
    dtype, (axis, block, sizes) = d.dtype(ir.INTEGERS - {ir.I64, ir.U64} | TINY_FLOATS), _layout(d, x.shape)
    parameters = abs(finite(d.shaped(sizes, x.dtype, 0.7))) + 0.1, d.optional(sizes, dtype)
    q = Quantize(dtype, axis, block, d.chance(0.8))(x, *parameters)
    return [q, Dequantize(axis, block)(q, *parameters)]


@move(0.7)
def dynamic_product(d):
    def weights(rows, columns):
        sizes, dtype = d.choice([(), (columns,)]), d.dtype(BYTES)
        return d.constant([rows, columns], dtype), _steps(d, sizes), d.constant(sizes, dtype)

    x = finite(d.shaped([*d.shape(2), depth := d.choice([1, 4, 7, 33])], ir.F32))
    if d.chance(0.8):
        return quantization.dynamic_product(x, *weights(depth, d.choice([1, 5, 16, 21])))
    return quantization.DynamicLstm(Lstm().activations, d.chance()).apply(x[:3], *weights(depth, 8), *weights(2, 8))


@move(0.6)
def packed_bits(d):
    if d.chance(0.3):
        name, (elements, size, _) = d.choice(list(bit_packing.GGUF_FORMATS.items()))
        return bit_packing.DequantizePacked(name, (2, elements))(d.shaped([2 * size], ir.U8, 0.5))
    x = d.tensor({ir.U8})
    if d.chance():
        return quantization.UnpackBits(d.choice([U4, I4, U2, I2, ir.I8]))(x)
    coding = radix, _, axis = d.choice([2, 3, 5, 16]), d.choice([1, 3, 5]), d.axis(x)
    words = bit_packing.PackCodes(*coding, d.choice([ir.U8, ir.U32]))(x % radix)
    return [words, bit_packing.UnpackCodes(*coding, x.shape[axis])(words)]
