"""The bounds admit every right answer and little else."""

import numpy as np
import pytest
from support.compiled import trace

from netkiln import ir
from netkiln.ops.convolution import Conv
from netkiln.ops.ranking import TopK
from netkiln.ops.reductions import ArgMax
from random_graphs.bounds import Allowance, bound_outputs
from random_graphs.intervals import UndecidedError
from random_graphs.oracle import Oracle, objection_to


def accepts(function, x, *answers):
    x = np.asarray(x, getattr(x, "dtype", np.float32))
    oracle = Oracle(trace(function, x=(x.dtype, x.shape)), {"x": x})
    outputs = {name: np.asarray(y, want.dtype) for (name, want), y in zip(oracle.outputs.items(), answers, strict=True)}
    return oracle.objection(outputs) is None


@pytest.mark.parametrize(("error", "is_right"), [(1e-7, True), (1e-5, False), (np.nan, False)])
def test_rounding_is_told_from_a_wrong_answer(error, is_right):
    x = np.linspace(1, 2, 12, dtype=np.float32).reshape(3, 4)
    assert accepts(lambda x: ir.exp(x).sum(1), x, np.exp(x).sum(1) * np.float32([1, 1 + error, 1])) == is_right


def test_each_sum_is_bound_by_its_own_terms():
    x = [[1e6, 1, -1e6], [1e-6, 2e-6, 3e-6]]
    assert accepts(lambda x: x.sum(1), x, [1.0625, 6e-6])
    assert not accepts(lambda x: x.sum(1), x, [1, 6.001e-6])
    assert not accepts(lambda x: x.sum(1), x, [3, 6e-6])


@pytest.mark.parametrize("terms", [np.full(20_000, 0.1), np.random.default_rng(0).standard_normal(20_000)])
def test_a_long_sum_may_be_taken_one_term_at_a_time(terms):
    terms = terms.astype(np.float32)
    assert accepts(lambda x: x.sum(), terms, np.cumsum(terms)[-1])
    assert accepts(lambda x: x @ np.ones_like(terms), terms, np.cumsum(terms)[-1])


def test_a_product_may_flush_denormals_and_nothing_larger():
    def product(x):
        return x @ np.float32([[1e3], [0]])

    assert accepts(product, [[1e-39, 1]], [[0]]) and accepts(product, [[1e-39, 1]], [[1e-36]])
    assert not accepts(product, [[1e-37, 1]], [[0]])


def test_a_step_may_go_either_way_only_within_rounding_of_its_edge():
    def steps(x):
        return ir.floor(ir.exp(ir.log(x)))

    assert accepts(steps, [3, 3.5], [2, 3]) and accepts(steps, [3, 3.5], [3, 3])
    assert not accepts(steps, [3, 3.5], [3, 2])


def test_an_index_is_free_only_among_near_ties():
    x = [[1, 2, 2 + 2e-7], [1, 2, 2.001]]
    assert accepts(lambda x: ArgMax(1)(ir.exp(x)), x, [1, 2])
    assert not accepts(lambda x: ArgMax(1)(ir.exp(x)), x, [2, 1])
    assert accepts(lambda x: TopK(2, 1).apply(ir.exp(x))[1], x, [[1, 2], [2, 1]])
    assert not accepts(lambda x: TopK(2, 1).apply(ir.exp(x))[1], x, [[2, 1], [1, 2]])
    assert not accepts(lambda x: TopK(2, 0).apply(x)[1], [5, 5, 1], [1, 0])  # an exact tie goes to the lower index


def test_nan_and_infinity_must_stay_in_their_places():
    x = [-1, 0, 1]
    assert accepts(ir.log, x, [np.nan, -np.inf, 0])
    for wrong in ([0, -np.inf, 0], [np.nan, np.nan, 0], [np.nan, -3e38, 0], [np.nan, -np.inf, np.nan]):
        assert not accepts(ir.log, x, wrong)


def test_a_half_float_must_be_rounded_at_each_step():
    x = np.float16([2048])
    assert accepts(lambda x: x + 1 - 2047, x, [1])
    assert not accepts(lambda x: x + 1 - 2047, x, [2])


def test_a_scatter_of_nothing_keeps_the_bounds_of_its_data():
    def scatter(x):
        return ir.Scatter("max")(x / 3, np.zeros(0, np.int64), x[:0])

    third = np.float32(1 / 3)
    assert accepts(scatter, [1], [np.nextafter(third, np.float32(0))])
    assert not accepts(scatter, [1], [third * 1.001])


def test_a_size_that_rounding_decides_is_not_judged():
    with pytest.raises(UndecidedError):
        accepts(lambda x: ir.iota(ir.size_of(ir.exp(ir.log(x)))), [3], [0, 1, 2])


def test_anchors_keep_a_deep_chain_tight():
    w, conv = np.random.default_rng(0).standard_normal((8, 8, 3), np.float32) / 5, Conv((1,), (1,), ((1, 1),))

    def chain(x):
        return [(x := conv(x, w)).moveaxis(1, -1) for _ in range(30)]

    oracle = Oracle(trace(chain, x=(1, 8, 9)), {"x": np.ones((1, 8, 9), np.float32)})
    outputs = dict(oracle.outputs)
    assert objection_to(outputs, bound_outputs(oracle.graph, oracle.inputs, Allowance(), outputs)) is None
    outputs["y29"] = outputs["y29"] * np.float32(1.0001)
    assert objection_to(outputs, oracle.bounds()) is None
    assert objection_to(outputs, bound_outputs(oracle.graph, oracle.inputs, Allowance(), outputs)).startswith("y29")
