"""Long reductions, running totals and look-ups of single elements, against NumPy."""

import numpy as np
import pytest
from support.compiled import assert_agrees, kernel_kinds, launches, trace

import netkiln
from netkiln import ir
from netkiln.errors import InputError
from netkiln.ops.indexing import GatherElements, NonZero
from netkiln.ops.normalization import LayerNorm, Softmax
from netkiln.ops.reductions import ArgMax, ArgMin, Cumulative, ReduceL2, ReduceLogSumExp

FEW_RESULTS = {
    "all": (lambda x: x.sum(), (70_001,)),
    "two planes": (lambda x: ReduceL2((1, 2))(x), (2, 201, 203)),
    "axes apart": (lambda x: x.max((0, 2)), (301, 3, 131)),
    "a short last axis": (lambda x: abs(x[:, :3] * x[:1, 1:]).sum(), (20_001, 4)),
    "columns": (lambda x: x.min(0), (5_003, 19)),
    "two in turn": (lambda x: ReduceLogSumExp((0,))(x), (40_003,)),
    "arg max": (lambda x: ArgMax(1)(x), (1, 50_257)),
    "softmax": (lambda x: Softmax((1,))(x), (1, 50_257)),
    "norm": (lambda x: LayerNorm((1,))(x), (3, 33_333)),
    "padded": (lambda x: ir.pad(x, [(5, 7)], 1.0).sum(), (40_003,)),
}


@pytest.mark.parametrize(("seed", "name"), list(enumerate(FEW_RESULTS)))
def test_few_results_take_many_threads_which_change_nothing(rng, name):
    function, shape = FEW_RESULTS[name]
    graph = trace(function, x=shape)
    first = launches(graph)[0].op.kernel
    assert first.work.rows.extent * first.work.columns.extent > 1
    assert_agrees(graph, tolerance=1e-4)


def test_blocks_cover_any_length(each_family):
    graph = trace(lambda x: (x.sum(), x.astype(ir.I64).sum(0), (x > 4).max()), x=("n", 3))
    with netkiln.compile(graph, threads=3) as model:
        for length in (0, 1, 1023, 1024, 1025, 5461, 5462, 16384, 40_001):
            x = np.random.default_rng(length).integers(0, 5, (length, 3)).astype(np.float32)
            x[-1:, -1] = 5
            total, columns, has_five = model.run({"x": x}).values()
            assert (total, list(columns), has_five) == (x.sum(), list(x.sum(0)), length > 0)


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.float16])
def test_an_extreme_keeps_a_nan_from_any_place(dtype):
    graph = trace(lambda x: (x.max(1), x.min(1), x.max(0), ArgMin(1)(x)), x=(np.dtype(dtype), ("m", "n")))
    x = np.random.default_rng(0).standard_normal((140, 139)).astype(dtype)
    x[range(138), range(138)] = np.nan
    x[-1, :2] = np.inf, -np.inf
    for got, expected in zip(
        netkiln.compile(graph).run({"x": x}).values(), (x.max(1), x.min(1), x.max(0), x.argmin(1)), strict=True
    ):
        np.testing.assert_array_equal(got, expected, strict=True)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("shape", [(3, 5, 9), (2, 4, 1031), ("a", "b", "c")])
def test_running_totals_along_each_axis(rng, seed, shape):
    exclusive, reverse = seed % 2 == 1, seed > 1
    graph = trace(lambda x: [Cumulative("sum", axis, exclusive, reverse)(x) for axis in range(3)], x=shape)
    assert kernel_kinds(graph) == ["running"] * 3
    x = rng.standard_normal((3, 7, 11) if shape[0] == "a" else shape, np.float32)
    for axis, got in enumerate(netkiln.compile(graph, threads=3).run({"x": x}).values()):
        totals = np.cumsum(np.flip(x, axis) if reverse else x, axis)
        totals = np.delete(np.insert(totals, 0, 0, axis), -1, axis) if exclusive else totals
        np.testing.assert_array_equal(got, np.flip(totals, axis) if reverse else totals)


@pytest.mark.parametrize("axis", range(3))
@pytest.mark.parametrize("shape", [(3, 5, 7), ("a", "b", "c")])
@pytest.mark.parametrize("repeated", [False, True])
def test_elements_are_gathered_and_their_indices_checked(axis, shape, repeated):
    def sizes_of(shape):
        return (*shape[:axis], 4, *((1,) * (2 - axis) if repeated else shape[axis + 1 :]))

    def network(x, indices):
        return GatherElements(axis)(x, indices.broadcast_to(ir.with_size(x.shape, axis, 4)))

    model = netkiln.compile(trace(network, x=shape, indices=(ir.I64, sizes_of(shape))))
    x = np.arange(105, dtype=np.float32).reshape(3, 5, 7)
    size = x.shape[axis]
    indices = np.random.default_rng(axis).integers(-size, size, sizes_of(x.shape))
    np.testing.assert_array_equal(model.run({"x": x, "indices": indices})["y0"], np.take_along_axis(x, indices, axis))
    for bad in (size, -size - 1):
        indices.flat[1] = bad
        with pytest.raises(InputError, match=f"index {bad} is out of range for an axis of size {size}"):
            model.run({"x": x, "indices": indices})


def test_true_positions_at_any_length(each_family):
    graph = trace(lambda x: NonZero()(x), x=(ir.BOOL, ("m", "n")))
    assert "compaction" in kernel_kinds(graph)
    model, rng = netkiln.compile(graph), np.random.default_rng(0)
    for shape, share in [((0, 3), 1), ((1, 1), 1), ((4, 8), 1), ((7, 19), 0.5), ((9, 31), 0.02), ((5, 5), 0)]:
        x = rng.random(shape) < share
        np.testing.assert_array_equal(model.run({"x": x})["y0"], np.nonzero(x))


def test_log_sum_exp_of_infinities():
    x = np.float32([[-np.inf, -np.inf], [np.inf, 1], [np.nan, np.inf], [-np.inf, 3], [1000, 1000]])
    y = netkiln.compile(trace(ReduceLogSumExp((1,)), x=x.shape)).run({"x": x})["y0"]
    np.testing.assert_allclose(y.ravel(), [-np.inf, np.inf, np.nan, 3, 1000 + np.log(2)], rtol=1e-7)
