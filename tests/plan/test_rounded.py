"""At the precision "int8", products by 4- or 8-bit weights round their rows to 8 bits in blocks."""

import numpy as np
import pytest
from support.compiled import random_array, trace

import netkiln
from netkiln import ir
from netkiln.backends.cpu.llvm.machine import host_target
from netkiln.backends.cpu.micro.rounded import exact_for
from netkiln.ops.quantization import BlockMatMul, Dequantize

pytestmark = pytest.mark.skipif(exact_for(4, 32, host_target()) is None, reason="this CPU keeps such products in float")


def rounded(x, block):
    """Each block as whole steps of a 127th of its peak, in float64."""
    blocks = np.pad(x, [(0, 0), (0, -x.shape[1] % block)]).reshape(len(x), -1, block)
    scales = np.abs(blocks).max(-1, keepdims=True) / np.float32(127)
    steps = np.rint(blocks / np.where(scales > 0, scales, np.float32(1)))
    return (steps * scales.astype(np.float64)).reshape(len(x), -1)[:, : x.shape[1]]


def coded(rng, depth, columns, dtype, block, has_zeros, scale_type=np.float32):
    """Codes, scales and zero points, and the float64 weights that they stand for."""
    dtype, blocks = ir.dtypes.BY_NAME[dtype], -(-depth // block)
    q = random_array(rng, (depth, columns), dtype)
    scales = random_array(rng, (blocks, columns)).astype(scale_type).astype(np.float32)
    zeros = random_array(rng, (blocks, columns), dtype) if has_zeros else None
    centred = q.astype(np.float64) - (zeros.astype(np.float64).repeat(block, 0)[:depth] if has_zeros else 0)
    return (q, scales, zeros), centred * scales.repeat(block, 0)[:depth]


@pytest.mark.parametrize(
    ("dtype", "block", "rounded_block", "has_zeros", "scale_type"),
    [
        ("i4", 32, 32, False, np.float16),
        ("u4", 16, 16, True, np.float16),
        ("u4", 72, 72, True, np.float32),
        ("i4", 512, 32, False, np.float32),
        ("i8", 32, 32, False, np.float16),
        ("u8", 5000, 32, True, np.float32),
    ],
)
def test_rows_are_rounded_in_blocks(dtype, block, rounded_block, has_zeros, scale_type):
    rng, depth = np.random.default_rng(block), 4501  # deeper than a slab
    parameters, weights = coded(rng, depth, 37, dtype, block, has_zeros, scale_type)
    graph = trace(lambda x: BlockMatMul(block)(x, *parameters), x=("m", depth))
    alone, shared = (netkiln.compile(graph, precision="int8", threads=threads) for threads in (1, 3))
    x = random_array(rng, (43, depth))
    x[3, :64] = 0
    expected, together = rounded(x, rounded_block) @ weights, shared.run({"x": x})["y0"]
    np.testing.assert_allclose(together, expected, 0, 1e-5 * np.abs(expected).max())
    for rows in (1, 2, 3, 11):
        np.testing.assert_array_equal(alone.run({"x": x[:rows]})["y0"], together[:rows])


@pytest.mark.parametrize("dtype", ["u4", "u8", "i8"])
def test_extreme_codes_do_not_saturate(dtype):
    dtype = ir.dtypes.BY_NAME[dtype]
    q = np.tile(np.array(ir.dtypes.limits(dtype)), (256, 9)).astype(dtype)
    graph = trace(lambda x: BlockMatMul(128)(x, q, np.ones((2, 18), np.float32)), x=(2, 256))
    x = np.array([[127], [-127]], np.float32).repeat(256, 1)
    np.testing.assert_array_equal(netkiln.compile(graph, precision="int8").run({"x": x})["y0"], x @ q.astype(float))


def test_a_row_that_is_not_finite_spoils_only_itself():
    rng = np.random.default_rng(0)
    parameters, _ = coded(rng, 96, 20, "i4", 32, False)
    graph = trace(lambda x: BlockMatMul(32)(x, *parameters), x=(3, 96))
    x = random_array(rng, (3, 96))
    x[0, 40], x[2, 95] = np.nan, -np.inf
    y = netkiln.compile(graph, precision="int8").run({"x": x})["y0"]
    np.testing.assert_array_equal(np.isfinite(y).sum(1), [0, 20, 0])


@pytest.mark.parametrize(
    ("dtype", "precision", "by_rows"),
    [("i4", "int8", True), ("u4", "fp32", False), ("i8", "int8", False), ("u8", "fp32", True)],
)
def test_a_tied_embedding_is_stored_once(tmp_path, dtype, precision, by_rows):
    rng = np.random.default_rng(1)
    (q, scales, zeros), weights = coded(rng, 328, 1003, dtype, 128, dtype[0] == "u")

    def model(ids, x):
        matrix = Dequantize(0, 128)(ir.constant(q), scales, zeros)
        return ir.take(matrix.transpose(), ids) if by_rows else ir.take(matrix, ids, 1), x @ matrix

    graph = trace(model, ids=(ir.I64, (2, "n")), x=(1, 328))
    compiled = netkiln.compile(graph, precision=precision)
    inputs = {"ids": np.array([[0, 1002, 17], [-1, 16, 500]]), "x": random_array(rng, (1, 328))}
    expected = weights.T[inputs["ids"]] if by_rows else weights[:, inputs["ids"]]
    np.testing.assert_allclose(compiled.run(inputs)["y0"], expected, 1e-6)
    with pytest.raises(netkiln.Error, match="1003"):
        compiled.run(inputs | {"ids": np.array([[1003], [0]])})

    (executable,) = compiled._variants.values()
    assert len(executable._weights) < q.size * (ir.dtypes.bit_width(q.dtype) / 8 + 0.45)
