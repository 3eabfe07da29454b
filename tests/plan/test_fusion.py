import numpy as np
import pytest
from support.compiled import assert_agrees, kernel_kinds, launches, trace

import netkiln
from netkiln import ir
from netkiln.ops.normalization import LayerNorm, Softmax
from netkiln.ops.ranking import TopK

SIZES = [{"n": 1, "m": 1}, {"n": 5, "m": 37}, {"n": 0, "m": 3}, {"n": 70, "m": 300}]

ONE_KERNEL = {
    "layer norm": lambda x: LayerNorm((1,), 1e-5)(x * 2 + 1),
    "softmax": lambda x: Softmax((1,))(x),
    "column sums": lambda x: ir.exp(x[:100]).sum(0) * 2,  # longer columns are summed in blocks
    "rotation": lambda x: ir.concat([-x[:, 1:], x[:, :1]], 1) * x,
    "padded windows": lambda x: ir.Window(1, 3, 2)(ir.pad(x, [(2, 1)], 7)).max(-1),
    "mirror": lambda x: x.transpose()[::-1, ::2] + 1,
    "tiling": lambda x: x[:, None].broadcast_to((x.shape[0], 3, x.shape[1])).reshape(-1) * 2,
    "gather": lambda x: ir.take(x, ir.constant([-1, 0, 0]), 1) + ir.iota(3).astype(ir.F32),
}


@pytest.mark.parametrize(("seed", "name"), list(enumerate(ONE_KERNEL)))
def test_fuses_into_one_kernel(rng, name):
    graph = trace(ONE_KERNEL[name], x=("n", "m"))
    assert kernel_kinds(graph) == ["row_softmax" if name == "softmax" else "loops"]
    assert_agrees(graph, *SIZES)


@pytest.mark.parametrize(("seed", "columns"), [(0, 128), (1, 48), (2, 8), (4, 96)])
def test_reductions_down_wide_columns(rng, columns):
    def function(x):
        return ir.exp(ir.pad(x, [(1, 0), (columns, 0)])).sum(0), x.astype(ir.I8).max(0), ir.sin(x).astype(ir.F16).min(0)

    assert_agrees(trace(function, x=("n", columns)), {"n": 0}, {"n": 37}, tolerance=1e-3)


def test_work_under_a_broadcast_is_done_once():
    graph = trace(lambda x, row: x + ir.exp(row), x=("n", "m"), row=("m",))
    assert kernel_kinds(graph) == ["loops", "loops"]
    assert_agrees(graph, *SIZES)


def test_a_cache_is_copied_once():
    graph = trace(lambda past, new: ir.concat([past, new.swapaxes(0, 1)], 1), past=(3, "n", 8), new=("m", 3, 8))
    past, new = launches(graph)
    assert past.outputs == new.outputs  # each part goes straight to the result
    assert_agrees(graph, *SIZES)


@pytest.mark.usefixtures("each_family")
def test_sizes_that_meet_may_be_one():
    graph = trace(lambda a, b: a * b, a=("n", "m"), b=("p", "q"))
    assert_agrees(
        graph, *(dict(zip("nmpq", sizes, strict=True)) for sizes in [(1, 19, 4, 1), (3, 1, 3, 19), (2, 5, 2, 5)])
    )


def test_serial_kernels():
    def function(x, keys):
        rows = ir.Sort(0, descending=True)(keys // 200)
        return ir.Prefix("sum", 0)(x), ir.Sort(1)(x), ir.Scatter("sum")(x, rows // 2, x)

    assert_agrees(trace(function, x=("n", "m"), keys=(ir.I32, ("n",))), *SIZES)


def test_a_long_chain_is_cut_into_kernels():
    def function(x):
        for _ in range(400):
            x = (x + x[::-1]) * 0.5 + 1
        return x

    assert_agrees(trace(function, x=("n",)), {"n": 9})


@pytest.mark.parametrize("shape", [(4, 19), (19, 4), (0, 3)])
def test_an_index_out_of_range_is_an_error(shape):
    model = netkiln.compile(trace(lambda x, at: ir.take(x, at, shape[0] > 4), x=shape, at=(ir.I64, (3,))))
    with pytest.raises(netkiln.Error, match="out of range"):
        model.run({"x": np.zeros(shape, np.float32), "at": np.array([0, -5, 1])})


@pytest.mark.parametrize(("shape", "axis"), [((3_000_001,), 0), ((1_000_001, 3), 0), ((2, 1_000_001), 1)])
def test_a_long_sum_keeps_its_accuracy(shape, axis):
    x = np.full(shape, 0.1, np.float32)
    total = netkiln.compile(trace(lambda x: x.sum(axis), x=shape)).run({"x": x})["y0"]
    np.testing.assert_allclose(total, x.sum(axis, np.float64), rtol=3e-5)


@pytest.mark.parametrize("largest", [False, True])
def test_top_k_selects_without_a_full_sort(largest):
    graph = trace(lambda x, k: TopK(k.shape[0], 0, largest).apply(x), x=("n", 3), k=("k",))
    assert "selection" in kernel_kinds(graph)
    model, rng = netkiln.compile(graph), np.random.default_rng(0)
    for n, k in [(1, 1), (9, 0), (9, 9), (9, 5), (500, 1), (500, 37)]:
        x = np.stack([rng.integers(0, 20, n), np.arange(n), -np.arange(n)], 1).astype(np.float32)
        x[n // 2] = np.nan
        keys = np.nan_to_num(x, nan=1e9)
        want = np.argsort(-keys if largest else keys, 0, stable=True)[:k]
        np.testing.assert_array_equal(model.run({"x": x, "k": np.zeros(k, np.float32)})["y1"], want)
