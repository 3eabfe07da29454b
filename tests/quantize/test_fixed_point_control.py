"""The fixed-point simulator on branches, loops and recurrent layers."""

import math
import operator

import numpy as np
import pytest
from support.big_integers import Machine, Tensor

import netkiln
from netkiln import ir
from netkiln.build import Step, cond, loop, named, take, trace
from netkiln.ops.recurrent import Gru, Lstm
from netkiln.quantize import FixedPoint, Widths, simulate
from netkiln.reference import evaluate

WIDE = FixedPoint(Widths(16, 16), accumulator_bits=48, table_bits=12)


def normal(seed, *shape):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


@pytest.mark.parametrize(("bits", "rounding"), [(8, "half-even"), (16, "floor")])
def test_each_iteration_matches_big_integers_bit_for_bit(bits, rounding):
    matrix, bias = normal(1, 3, 3), normal(2, 3)

    def network(x, first):
        def step(t, state):
            total = named("total", named("fed", state @ matrix + bias) + take(x, t))
            return Step([following := named("following", ir.tanh(total))], [following])

        return dict(zip(["last", "all"], loop(5, [first], step), strict=True))

    data, test = ({"x": normal(3, 5, 2, 3) * gain, "first": normal(4, 2, 3) / 4} for gain in (1, 2))
    settings = FixedPoint(Widths(bits, 8), rounding=rounding)
    simulation = simulate(trace(network, x="f32[5, 2, 3]", first="f32[2, 3]"), data, test, settings=settings)
    layers, machine = simulation.layers, Machine(32, rounding, "saturate", False, True, 8)
    out = {name: (layer.scale * 2**layer.radix, bits) for name, layer in layers.items()}
    (carried,) = (name for name, layer in layers.items() if layer.operator == "carried")
    assert out[carried] == out["following"]

    x, first = machine.enter(test["x"], out["x"]), machine.enter(test["first"], out["first"])
    state, saturated = machine.rescale(first.q, first.factor, out[carried]), 0
    for t in range(5):
        fed = machine.dense(state, matrix, bias, 8, out["fed"])
        total = machine.aligned(operator.add, [fed, Tensor(x.q[t], x.factor, bits)], out["total"])
        for name, want in ((carried, state), ("fed", fed), ("total", total)):
            assert layers[name].integers[t].tolist() == want.q.tolist(), (name, t)
        state, saturated = machine.table(math.tanh, total, out["following"]), saturated + total.saturated
        assert layers["all"].integers[t].tolist() == state.q.tolist()
    assert layers["last"].integers.tolist() == state.q.tolist()
    assert layers["total"].saturated == saturated
    np.testing.assert_array_equal(evaluate(simulation.graph, test)["all"], np.float32(layers["all"].real))


@pytest.mark.parametrize("op", [Lstm(reverse=True), Gru(reset_after=True)], ids=["lstm", "gru"])
def test_a_recurrent_layer_follows_the_float_one(op):
    weights = normal(1, op.gates * 3, 4), normal(2, op.gates * 3, 3), normal(3, op.gates * 3)
    graph = trace(lambda x, lengths: op.apply(x, *weights, lengths)[0], x="f32[t, 2, 4]", lengths="i32[2]")
    inputs = {"x": normal(0, 6, 2, 4), "lengths": np.int32([6, 4])}
    simulation = simulate(graph, inputs, settings=WIDE)
    np.testing.assert_allclose(simulation.layers["output"].real, evaluate(graph, inputs)["output"], atol=2e-3)
    (body,) = (node.op.body for node in simulation.graph.nodes if isinstance(node.op, ir.Loop))
    assert not any(y.dtype in ir.FLOATS for node in body.nodes for y in node.outputs)


def halving(x, count):
    """As many iterations as the input says, each with a branch that the data chooses."""

    def step(_, state):
        (y,) = cond(state.max() > 1, lambda: [named("half", state * 0.5)], lambda: [named("more", state + x * x)])
        return Step([y], [y, ir.constant(np.float32(3))])

    last, rows, threes = loop(count, [x], step)
    return {"last": last, "flat": rows.reshape(-1) - threes.sum()}


def test_the_data_chooses_the_path_and_the_number_of_iterations():
    graph, x = trace(halving, x="f32[2]", count="i64[]"), np.float32([3, -0.5])
    simulation = simulate(graph, {"x": x, "count": np.array(4)}, settings=WIDE)
    np.testing.assert_allclose(
        simulation.layers["half"].real, [[1.5, -0.25], [0.75, -0.125], [4.875, 0.0625]], atol=1e-3
    )
    np.testing.assert_allclose(simulation.layers["more"].real, [[9.75, 0.125]], atol=1e-3)
    model = netkiln.compile(simulation.graph)
    for count, last in ((0, x), (2, [0.75, -0.125])):
        got = model.run({"x": x, "count": np.array(count)})
        np.testing.assert_allclose(got["last"], last, atol=1e-3)
        assert got["flat"].shape == (2 * count,)


def test_a_branch_that_no_sample_takes_is_reported():
    def network(x, on):
        return cond(on, lambda: [named("square", x * x)], lambda: [named("curve", ir.tanh(x))])[0]

    graph, x = trace(network, x="f32[3]", on="bool[]"), normal(0, 3)
    with pytest.warns(UserWarning, match='no sample reaches "curve"'):
        layers = simulate(graph, {"x": x, "on": np.array(True)}, settings=WIDE).layers
    assert list(layers) == ["x", "square", "output"]
    assert (layers["square"].inputs, layers["square"].integers.shape) == (["x", "x"], (3,))
    np.testing.assert_allclose(layers["output"].real, x * x, atol=1e-3)
