"""Compressed weights stay compressed, and give what the reference gives with them expanded."""

import numpy as np
import pytest
from support.compiled import assert_agrees, random_array, stored_bits, trace

import netkiln
from netkiln import ir
from netkiln.backends.cpu.llvm.machine import host_target
from netkiln.ops.convolution import Conv, ConvTranspose
from netkiln.ops.quantization import BlockMatMul, Dequantize
from netkiln.reference import evaluate

ROWS = [{"m": 1}, {"m": 11}, {"m": 45}]


def palettised(rng, shape, bits, channels, dtype=ir.F32):
    """Weights [outputs, ...] with a palette for each group of so many channels."""
    starts = np.arange(shape[0]).reshape(-1, *[1] * (len(shape) - 1)) // channels << bits
    palettes = random_array(rng, int(starts.max()) + 2**bits, dtype)
    return ir.take(ir.constant(palettes), rng.integers(0, 2**bits, shape) + starts)


def quantised(rng, shape, dtype, axis, block=0, has_zeros=True):
    dtype = ir.dtypes.BY_NAME[dtype]
    sizes = ir.with_size(shape, axis, -(-shape[axis] // block)) if block else shape[axis]
    zeros = random_array(rng, sizes, dtype) if has_zeros else None
    return Dequantize(axis, block)(ir.constant(random_array(rng, shape, dtype)), random_array(rng, sizes), zeros)


@pytest.mark.parametrize("rounds_input", [False, True])
@pytest.mark.parametrize(
    ("seed", "dtype", "block", "has_zeros"),
    [
        (0, "i4", 32, False),
        (1, "u4", 16, True),
        (2, "i8", 1700, False),
        (3, "u8", 32, False),
        (4, "u4", 64, True),
        (5, "i4", 128, False),
        (8, "i8", 32, True),
        (9, "u8", 32, True),
        (12, "u8", 256, False),
        (16, "i4", 512, True),
    ],
)
def test_weights_in_blocks(rng, dtype, block, has_zeros, rounds_input):
    dtype, blocks = ir.dtypes.BY_NAME[dtype], -(-1001 // block)
    q, scales = random_array(rng, (1001, 70), dtype), random_array(rng, (blocks, 70))
    zeros = random_array(rng, (blocks, 70), dtype) if has_zeros else None
    graph = trace(lambda x: BlockMatMul(block, rounds_input)(x, q, scales, zeros), x=("m", 1001))
    assert stored_bits(graph, q.size) < 1.3 * (ir.dtypes.bit_width(dtype) + 64 / block)
    assert_agrees(graph, *ROWS)


@pytest.mark.parametrize(
    ("seed", "bits", "channels"),
    [(0, 4, 128), (1, 4, 16), (2, 2, 128), (4, 4, 8), (5, 4, 4), (8, 6, 16), (9, 8, 128), (12, 8, 128), (16, 4, 1)],
)
def test_a_product_by_palettised_weights(rng, bits, channels):
    graph = trace(lambda x: x @ palettised(rng, (128, 1000), bits, channels).transpose(), x=("m", 1000))
    assert stored_bits(graph, 128_000) < (5 if bits <= 4 else 9)
    assert_agrees(graph, *ROWS)


@pytest.mark.parametrize(("seed", "bits"), [(0, 4), (1, 4), (2, 2), (4, 6)])
def test_each_input_may_have_its_own_palette(rng, bits):
    graph = trace(lambda x: x @ palettised(rng, (301, 640), bits, 1), x=("m", 301))
    assert stored_bits(graph, 301 * 640) < (6 if bits <= 4 else 13)
    assert_agrees(graph, *ROWS)


def test_half_precision_palettes_may_have_a_scale_for_each_channel():
    rng = np.random.default_rng(0)

    def layer(x):
        return x @ Dequantize(0)(palettised(rng, (61, 512), 4, 8, ir.F16), random_array(rng, 61, ir.F16)).transpose()

    graph = trace(layer, x=(ir.F16, ("m", 512)))
    assert stored_bits(graph, 61 * 512) < 5
    assert_agrees(graph, *ROWS, tolerance=2.0**-9)


@pytest.mark.parametrize(
    ("seed", "weights", "bits"),
    [
        (0, lambda rng, shape: quantised(rng, shape, "i4", 0, has_zeros=False), 5),
        (1, lambda rng, shape: quantised(rng, shape, "u4", 0), 5.5),
        (2, lambda rng, shape: quantised(rng, shape, "u8", 0), 9.5),
        (3, lambda rng, shape: quantised(rng, shape, "i4", 1, 32), 7),
        (4, lambda rng, shape: palettised(rng, shape, 4, 16), 5.5),
    ],
)
def test_a_convolution_by_compressed_weights(rng, weights, bits):
    conv, shape = Conv((1, 2), (1, 1), ((1, 1), (0, 2)), 2), (64, 94, 3, 2)
    graph = trace(lambda x: conv(x, weights(rng, shape), random_array(rng, 64)), x=(1, 188, "h", "w"))
    assert stored_bits(graph, np.prod(shape)) < bits
    assert_agrees(graph, {"h": 1, "w": 2}, {"h": 7, "w": 13})


def test_a_transposed_convolution_keeps_its_codes():
    rng, conv = np.random.default_rng(0), ConvTranspose((2,), (1,), ((0, 1),))
    graph = trace(lambda x: conv(x, quantised(rng, (128, 32, 3), "i4", 1)), x=(1, 128, "n"))
    assert stored_bits(graph, 128 * 32 * 3) < 5
    assert_agrees(graph, {"n": 30})


@pytest.mark.parametrize(
    "weights",
    [
        lambda rng: quantised(rng, (50, 37), "i8", 0),
        lambda rng: quantised(rng, (50, 37), "i4", 0, 6),
        lambda rng: quantised(rng, (50, 37), "i8", 1, 4),
        lambda rng: ir.take(ir.constant(random_array(rng, 16)), rng.integers(-16, 16, (50, 37))),
        lambda rng: ir.take(ir.constant(random_array(rng, 300)), rng.integers(0, 300, (50, 37))),
        lambda rng: ir.take(ir.constant(np.float32([np.inf, 1, 2, 3])), rng.integers(1, 4, (50, 37))),
        lambda rng: palettised(rng, (50, 37), 2, 10),
        lambda rng: ir.take(
            ir.constant(random_array(rng, 400)), np.maximum(np.arange(50)[:, None] * 8 - 1, 0) + [0] * 37
        ),
        lambda rng: palettised(rng, (37, 50), 4, 4)[::-1].transpose(),
        lambda rng: palettised(rng, (50, 37), 4, 50).astype(ir.F16).astype(ir.F32),
    ],
)
def test_codes_in_unusual_arrangements(weights):
    assert_agrees(trace(lambda x: x @ weights(np.random.default_rng(0)), x=(3, 50)))


@pytest.mark.parametrize("channels", [200, 4])
def test_a_palettised_table_is_looked_up_by_its_codes(channels):
    rng, ids = np.random.default_rng(0), np.array([[3, -1], [199, 0]])
    graph = trace(lambda x: ir.take(palettised(rng, (200, 300), 4, channels, ir.F16), x), x=(ir.I64, (2, 2)))
    assert stored_bits(graph, 200 * 300) < (9 if channels == 200 else 17)
    np.testing.assert_array_equal(netkiln.compile(graph).run({"x": ids})["y0"], evaluate(graph, {"x": ids})["y0"])


@pytest.mark.parametrize("dtype", ["bf16", "f16"])
def test_float32_weights_that_16_bits_hold_are_stored_so_and_give_the_same_bits(dtype):
    if dtype == "f16" and not host_target().widens_halves:
        pytest.skip("this CPU is slow to widen float16")
    rng = np.random.default_rng(0)
    exact = random_array(rng, (2100, 45), ir.dtypes.BY_NAME[dtype]).astype(np.float32)
    exact[:3, 0] = 2**-20, 0, -np.inf
    spoiled = exact.copy()
    spoiled[1001, 44] = 1 + 2**-23  # where no sample looks
    graphs = [trace(lambda x, w=w: x @ w, x=("m", 2100)) for w in (exact, spoiled)]
    assert [stored_bits(graph, exact.size) < 24 for graph in graphs] == [True, False]
    halved, whole = map(netkiln.compile, graphs)
    for rows in (1, 13):
        x = random_array(rng, (rows, 2100))
        found = halved.run({"x": x})["y0"]
        np.testing.assert_allclose(found, x.astype(np.float64) @ exact, 0, 1e-3)
        np.testing.assert_array_equal(found[:, :44], whole.run({"x": x})["y0"][:, :44])
