"""Arm's microkernels give NumPy's answers under qemu, for each set of extensions."""

import subprocess

import ml_dtypes
import numpy as np
import pytest
from support.compiled import random_array, trace

import netkiln
from netkiln import ir
from netkiln.ops.attention import Attention
from netkiln.ops.convolution import Conv
from netkiln.ops.quantization import BlockMatMul, Dequantize, IntegerConv, IntegerMatMul, Quantize

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:.*is left out")]

CPUS = {"aarch64": "cortex-a72", "aarch64-dotprod": "neoverse-n1", "aarch64-i8mm": "max"}
"""qemu refuses an instruction that its CPU lacks."""
ROWS = (1, 2, 3, 6, 9, 21)
SAME = (1, 1), (1, 1), ((1, 1), (1, 1))


@pytest.fixture
def emulated(tmp_path):
    """Exports a graph, and gives a function that runs it and gives its flat outputs."""

    def export(graph, target, **options):
        netkiln.export(graph, tmp_path, target=target, program=True, **options)

        def run(*arrays):
            command = ["qemu-aarch64", "-cpu", CPUS[target], "./example", "model.weights", "2", "1"]
            for at, array in enumerate(arrays):
                array.tofile(tmp_path / f"input{at}")
                command += [",".join(map(str, array.shape)), f"input{at}"]
            subprocess.run(command, cwd=tmp_path, check=True, capture_output=True, timeout=120)
            return [np.fromfile(tmp_path / f"output{at}.bin", y.dtype) for at, y in enumerate(graph.outputs.values())]

        return run

    return export


def convolved(x, w):
    padded = np.pad(x, [(0, 0), (0, 0), (1, 1), (1, 1)])
    return np.einsum("nchwij,ocij->nohw", np.lib.stride_tricks.sliding_window_view(padded, (3, 3), (2, 3)), w)


def in_bf16(x):
    return x.astype(ml_dtypes.bfloat16).astype(np.float64)


def assert_close(got, want, share):
    np.testing.assert_allclose(got, want.ravel(), 0, share * np.abs(want).max())


@pytest.mark.parametrize("target", CPUS)
def test_integer_products_are_exact(target, emulated):
    rng = np.random.default_rng(0)
    # The deep one has several slabs, and the shallow one several panels for a row to meet together.
    deep, shallow = random_array(rng, (4501, 11), ir.I8), random_array(rng, (37, 93), ir.I8)
    few, many = random_array(rng, (20, 3, 3, 3), ir.I8), random_array(rng, (5, 19, 3, 3), ir.I8)

    def function(a, b, image):
        convolutions = (IntegerConv(*SAME)(image[:, : w.shape[1]], w, np.uint8(7)) for w in (few, many))
        return IntegerMatMul()(a, deep), IntegerMatMul()(b, shallow), *convolutions

    types = {"a": (ir.U8, ("n", 4501)), "b": (ir.I8, ("n", 37)), "image": (ir.U8, (1, 19, "n", 3))}
    run = emulated(trace(function, **types), target)
    for n in ROWS:
        a, b = random_array(rng, (n, 4501), ir.U8), random_array(rng, (n, 37), ir.I8)
        image = random_array(rng, (1, 19, n, 3), ir.U8)
        convolutions = (convolved(image[:, : w.shape[1]].astype(int) - 7, w) for w in (few, many))
        expected = a.astype(int) @ deep, b.astype(int) @ shallow, *convolutions
        for got, want in zip(run(a, b, image), expected, strict=True):
            np.testing.assert_array_equal(got, want.ravel())


@pytest.mark.parametrize("size", [3, 5])
def test_depthwise_sums_of_bytes_are_exact(size, emulated):
    rng = np.random.default_rng(0)
    w, x = random_array(rng, (14, 1, size, size), ir.I8), random_array(rng, (1, 7, 13, 14), ir.U8)
    conv = IntegerConv((1, 1), (1, 1), ((0, 0), (0, 0)), 14)
    graph = trace(lambda x: conv(x.moveaxis(-1, 1), w, np.uint8(7)).moveaxis(1, -1), x=(ir.U8, x.shape))
    (got,) = emulated(graph, "aarch64-dotprod")(x)
    windows = np.lib.stride_tricks.sliding_window_view(x.astype(int) - 7, (size, size), (1, 2))
    np.testing.assert_array_equal(got, np.einsum("nhwcij,cij->nhwc", windows, w[:, 0]).ravel())


def test_bytes_are_rounded_and_looked_up(emulated):
    def function(x, q):
        real = Dequantize()(q, np.float32(0.04), np.uint8(99))
        rounded = (Quantize(dtype)(x, np.float32(1), np.array(7, dtype)) for dtype in (ir.U8, ir.I8))
        return *rounded, Quantize(ir.I8)(ir.tanh(real), np.float32(1 / 128))

    x = np.float32([np.nan, np.inf, -np.inf, 3e9, 65536 + 9, *np.arange(-300, 300, 0.25)])
    q = np.arange(256 + 19).astype(np.uint8)
    unsigned, signed, entries = emulated(trace(function, x=("n",), q=(ir.U8, ("m",))), "aarch64")(x, q)
    np.testing.assert_array_equal(unsigned, np.nan_to_num(np.clip(np.rint(x) + 7, 0, 255)))
    np.testing.assert_array_equal(signed, np.nan_to_num(np.clip(np.rint(x) + 7, -128, 127)))
    np.testing.assert_array_equal(entries, np.minimum(np.rint(128 * np.tanh((q - 99.0) * 0.04)), 127))


def test_bf16_rounds_both_factors_and_sums_in_float32(emulated):
    rng = np.random.default_rng(0)
    matrix, window = random_array(rng, (2101, 43)), random_array(rng, (12, 11, 3, 3))

    def function(x, image, heads):
        return x @ matrix, Conv(*SAME)(image, window), Attention(0.1)(heads, heads, heads)

    graph = trace(function, x=("n", 2101), image=(1, 11, "n", 3), heads=(1, 2, 37, 18))
    run, heads = emulated(graph, "aarch64-i8mm", precision="bf16"), random_array(rng, (1, 2, 37, 18))
    scores = np.exp(0.1 * heads @ heads.swapaxes(-1, -2))
    for n in ROWS:
        x, image = random_array(rng, (n, 2101)), random_array(rng, (1, 11, n, 3))
        product, convolution, attention = run(x, image, heads)
        assert_close(product, in_bf16(x) @ in_bf16(matrix), 1e-5)
        assert_close(convolution, convolved(in_bf16(image), in_bf16(window)), 1e-5)
        assert_close(attention, scores / scores.sum(-1, keepdims=True) @ heads, 1e-2)


@pytest.mark.parametrize("target", ["aarch64-dotprod", "aarch64-i8mm"])
def test_rounded_rows_times_blocks_of_codes(target, emulated):
    rng, layers = np.random.default_rng(0), []
    for dtype, block in ((ir.dtypes.I4, 32), (ir.dtypes.U4, 24), (ir.U8, 48)):
        shape = (288 // block, 29)
        zeros = random_array(rng, shape, dtype) if dtype in ir.UNSIGNED else np.zeros(shape, dtype)
        layers.append((block, random_array(rng, (288, 29), dtype), random_array(rng, shape), zeros))
    graph = trace(lambda x: [BlockMatMul(block, True)(x, *rest) for block, *rest in layers], x=("n", 288))
    run = emulated(graph, target)
    for n in ROWS:
        x = rng.integers(-127, 128, (n, 288)).astype(np.float32)
        x[:, ::8] = 127  # every block's scale is then 1, so rounding changes nothing
        for got, (block, q, scales, zeros) in zip(run(x), layers, strict=True):
            weights = (q.astype(float) - zeros.astype(float).repeat(block, 0)) * scales.repeat(block, 0)
            assert_close(got, x @ weights, 1e-5)
