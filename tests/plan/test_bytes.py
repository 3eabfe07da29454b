"""Kernels of statically quantised networks: their answers against NumPy's, and that only bytes lie between layers."""

import numpy as np
import pytest
from support.compiled import assert_agrees, kernel_kinds, launches, trace

import netkiln
from netkiln import ir
from netkiln.backends.cpu.llvm.scalar.tables import ByteTable
from netkiln.backends.cpu.micro.seven_bits import DoubledQuads, SevenBitQuads, tile_for_weights
from netkiln.backends.cpu.micro.tile import Microkernel
from netkiln.ops.activations import HardSwish, Relu, Sigmoid, Silu
from netkiln.ops.convolution import Conv
from netkiln.ops.pooling import AveragePool, MaxPool
from netkiln.ops.quantization import Dequantize, IntegerConv, IntegerMatMul, Quantize
from netkiln.ops.resize import Resize
from netkiln.plan.terms import Apply
from netkiln.reference import evaluate
from netkiln.rewrite import rewrite
from netkiln.runtime.export.targets import TARGETS

f32, u8, i8 = np.float32, np.uint8, np.int8
ONES, UNPADDED, SAME = (1, 1), ((0, 0), (0, 0)), ((1, 1), (1, 1))


def run(graph, x):
    with netkiln.compile(graph) as model:
        return list(model.run({"x": x}).values())


def real(q, scale=0.05, zero=100):
    return Dequantize()(q, f32(scale), np.array(zero, q.dtype))


def rounded(x, scale=0.05, zero=100, dtype=u8):
    return Quantize(np.dtype(dtype))(x, f32(scale), dtype(zero))


def stored(x, scale=0.05, zero=100):
    return real(rounded(x, scale, zero), scale, zero)


def channels_last(conv, x, weights):
    return conv(x.moveaxis(-1, 1), weights, np.array(9, x.dtype)).moveaxis(1, -1)


def convolve(x, outputs, size=1, groups=1):
    rng, shape = np.random.default_rng(outputs), (outputs, x.shape[1] // groups, size, size)
    scales = rng.uniform(0.01, 0.02, outputs) / np.sqrt(np.prod(shape[1:]))
    weights = Dequantize(0)(ir.constant(rng.integers(-63, 64, shape).astype(i8)), scales.astype(f32))
    return Conv(ONES, ONES, ((size // 2,) * 2,) * 2, groups)(x, weights, rng.standard_normal(outputs, f32))


@pytest.mark.parametrize(("dtype", "zero"), [(u8, 0), (u8, 131), (i8, -7)])
def test_quantising_rounds_halves_to_even_and_saturates(each_family, dtype, zero):
    special = [np.nan, np.inf, -np.inf, 3e9, -3e9, 40000, -40000, 65536 + 9, -0.0]
    x = np.concatenate([special, np.arange(-300, 300, 0.25)]).astype(f32)
    limits = np.iinfo(dtype)
    want = np.where(np.isnan(x), 0, np.clip(np.rint(x) + zero, limits.min, limits.max))
    (got,) = run(trace(lambda x: rounded(x, 1, zero, dtype), x=("n",)), x)
    np.testing.assert_array_equal(got, want)


def seven_bit_weights(rng, depth, columns, low, high):
    """Mostly small, as trained ones are, but with runs of the extremes, whose sums do not fit 16 bits."""
    weights = np.clip(rng.normal(0, 8, (depth, columns)).round(), low, high)
    weights[:8, 0], weights[8:16, 0], weights[-8:, -1] = low, high, low
    if depth > 32:  # the largest sum that fits, and the least that does not
        weights[16:32, 1] = [32] * 15 + [33]
    return weights.astype(i8)


@pytest.mark.parametrize(
    ("depth", "columns", "low", "high"), [(72, 32, -64, 63), (20, 21, -64, 64), (40, 16, -64, 65), (2200, 16, -63, 63)]
)
def test_seven_bit_weights_give_exact_sums(each_family, depth, columns, low, high):
    rng = np.random.default_rng(depth)
    weights, x = seven_bit_weights(rng, depth, columns, low, high), rng.integers(0, 256, (19, depth)).astype(u8)
    x[::3] = 255
    with netkiln.compile(trace(lambda x: IntegerMatMul()(x, weights), x=(ir.U8, ("n", depth)))) as model:
        for rows in (1, 2, 19):
            np.testing.assert_array_equal(model.run({"x": x[:rows]})["y0"], x[:rows].astype(int) @ weights)


@pytest.mark.parametrize(("high", "kind"), [(63, DoubledQuads), (64, SevenBitQuads), (65, None)])
def test_the_weights_choose_the_microkernel(high, kind):
    with ir.Builder():
        tile = tile_for_weights(ir.U8, ir.constant(np.full((64, 32), high, i8)), 64, 32, TARGETS["x86-64-avx2"])
    assert type(tile.micro) is kind or (kind is None and not isinstance(tile.micro, SevenBitQuads))


@pytest.mark.parametrize(("channels", "groups", "dtype"), [(42, 1, ir.U8), (14, 2, ir.I8), (37, 37, ir.U8)])
def test_channels_that_fill_no_whole_step(each_family, channels, groups, dtype):
    weights = np.random.default_rng(0).integers(-63, 64, (channels, channels // groups, 3, 3)).astype(i8)
    conv = IntegerConv((1, 2), ONES, SAME, groups)
    assert_agrees(trace(lambda x: channels_last(conv, x, weights), x=(dtype, (2, 5, 9, channels))))


@pytest.mark.parametrize(
    ("channels", "outputs", "stride", "is_last"), [(8, 1, 1, True), (3, 2, 2, True), (3, 2, 2, False), (2, 3, 1, False)]
)
def test_few_channels_of_bytes_run_along_the_pixels(each_family, channels, outputs, stride, is_last):
    weights = np.random.default_rng(0).integers(0, 256, (outputs, channels, 3, 3)).astype(u8)
    conv, zeros = IntegerConv((stride, stride), ONES, SAME), np.arange(outputs, dtype=u8)
    shape = (2, 21, 75, channels) if is_last else (2, channels, 21, 75)
    graph = trace(lambda x: conv(x.moveaxis(-1, 1) if is_last else x, weights, i8(-9), zeros), x=(ir.I8, shape))
    assert kernel_kinds(graph) == ["pixelwise"]
    assert_agrees(graph)


class SpelledOutQuads(Microkernel):
    """The dot product that VNNI and Arm have, for any CPU."""

    def multiply_add(self, left, right, total):
        for shift in range(0, 32, 8):
            byte = left >> shift & 255 if self.left == ir.U8 else left << 24 - shift >> 24
            total += byte * (right << 24 - shift >> 24)
        return total


@pytest.mark.parametrize(
    ("window", "dtype", "left"),
    [((3, 3), ir.U8, ir.U8), ((5, 2), ir.U8, ir.I8), ((1, 4), ir.I8, ir.U8), ((7, 1), ir.I8, ir.I8)],
)
def test_a_depthwise_window_is_summed_by_dot_products(each_family, monkeypatch, window, dtype, left):
    quads = SpelledOutQuads(left, ir.I8, 4)
    monkeypatch.setattr("netkiln.backends.cpu.templates.product.integers.dot_product_of", lambda target: quads)
    weights = np.random.default_rng(0).integers(-128, 128, (21, 1, *window)).astype(i8)
    conv = IntegerConv((2, 1), ONES, SAME, 21)
    graph = trace(lambda x: channels_last(conv, x, weights), x=(dtype, (2, 9, 11, 21)))
    assert quads in [getattr(getattr(node.op.kernel, "template", None), "quads", None) for node in launches(graph)]
    assert_agrees(graph)


@pytest.mark.parametrize(("source", "result"), [(u8, i8), (i8, u8)])
def test_an_activation_between_two_roundings_gives_each_entry_of_its_table(each_family, source, result):
    def gated(x):
        x = real(x, 0.04, 20)
        return rounded(x * stored(Sigmoid()(x), 1 / 256, 0), 0.03, 11, result)

    x = np.arange(256 + 19).astype(source)
    centred = (x.astype(f32) - 20) * f32(0.04)
    gate = np.minimum(np.rint(256 / (1 + np.exp(-centred))), 255) / 256
    limits = np.iinfo(result)
    want = np.clip(np.rint(centred * gate / f32(0.03)) + 11, limits.min, limits.max)
    np.testing.assert_array_equal(run(trace(gated, x=(np.dtype(source), ("n",))), x)[0], want)


def test_a_costly_activation_is_one_look_up():
    graph = trace(lambda x: rounded(Silu()(real(x))), x=(ir.U8, (64,)))
    (launch,) = launches(graph)
    assert [type(term.op) for term in launch.op.kernel.store.walk() if isinstance(term, Apply)] == [ByteTable]


def residual_block(x):
    y = stored(HardSwish()(convolve(x, 24, 3, groups=24)), 0.03, 13)
    return Relu()(convolve(y, 24) + x)


def pooled_and_padded(x):
    pooled = MaxPool((2, 2), (2, 2), ONES, UNPADDED)(x)
    return convolve(pooled, 28) + ir.pad(pooled, [(0, 4), (0, 0), (0, 0)])


def pyramid(x):
    pooled = stored(MaxPool((5, 5), ONES, ONES, ((2, 2), (2, 2)))(x))
    small = Silu()(convolve(stored(AveragePool((2, 2), (2, 2), ONES, UNPADDED)(x), 0.0317), 16))
    return ir.concat([x, pooled, Resize((2, 3), (10, 12))(small)], 1)


@pytest.mark.parametrize("block", [residual_block, pooled_and_padded, pyramid])
def test_only_bytes_lie_between_layers(each_family, block):
    def network(x):
        first = stored(convolve(real(x.moveaxis(-1, 1)), 24))
        return rounded(convolve(stored(block(first)), 8)).moveaxis(1, -1)

    graph = trace(network, x=(ir.U8, (2, 10, 12, 8)))
    written = {value.dtype for node in launches(rewrite(graph, compiling=True)) for value in node.outputs}
    assert written <= {ir.U8, ir.I8, ir.I16}  # a CPU with no product of bytes reads them widened
    x = np.random.default_rng(0).integers(0, 256, (2, 10, 12, 8)).astype(u8)
    difference = run(graph, x)[0].astype(int) - evaluate(graph, {"x": x})["y0"]
    assert np.abs(difference).max() <= 1 and np.mean(difference != 0) < 0.01


def test_a_window_of_nothing_but_padding_stays_minus_infinity():
    pool = MaxPool((2, 2), ONES, ONES, ((2, 0), (0, 0)))
    (got,) = run(trace(lambda x: pool(real(x)), x=(ir.U8, (1, 8, 3, 3))), np.zeros((1, 8, 3, 3), u8))
    assert np.isneginf(got[:, :, 0]).all() and (got[:, :, 1:] == -5).all()
