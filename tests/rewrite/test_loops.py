"""The loop rules. Each answer is held to a float64 formula, and each graph to what is left in its body."""

import numpy as np
import pytest
from support.compiled import trace
from support.rewriting import normal

import netkiln
from netkiln import ir
from netkiln.backends.cpu.llvm.machine import host_target
from netkiln.backends.cpu.planning import plan
from netkiln.errors import InputError
from netkiln.ops.activations import Relu
from netkiln.ops.convolution import Conv
from netkiln.ops.indexing import NonZero, ScatterND
from netkiln.ops.normalization import LayerNorm
from netkiln.ops.sequences import SequenceConcat, SequenceInsert
from netkiln.plan.launch import Launch
from netkiln.quantize import quantize
from netkiln.reference import evaluate
from netkiln.rewrite import firings, rewrite
from netkiln.rewrite.containers import lower_containers

W, R, BIAS = normal(37, 35) / 6, normal(35, 35) / 6, normal(35)
COUNT = (ir.I64, ())


def body_of(graph):
    (loop,) = (node.op for node in graph.nodes if isinstance(node.op, ir.Loop))
    return loop.body


def in_body(graph):
    nodes = body_of(graph).walk()
    return [node.op.name for node in nodes if node.outputs and not node.outputs[0].is_constant]


def answers(graph, **inputs):
    return list(evaluate(graph, {name: np.asarray(x) for name, x in inputs.items()}).values())


def elman(x, share=lambda row: row @ W):
    h, rows = np.zeros((x.shape[1], 35)), []
    for row in x.astype(np.float64):
        rows.append(h := np.tanh(share(row) + h @ R))
    return np.reshape(rows, (len(x), x.shape[1], 35))


def as_tensorflow_writes_it(x):
    """The weights and the length are carried, the counter is an int32, and the results fill a list."""

    def step(_, t, length, h, w, r, rows):
        h = ir.tanh(ir.take(x, t) @ w + h @ r)
        return ir.Step([t + 1, length, h, w, r, ir.Scatter()(rows, t.reshape(1), h[None])], goes_on=t + 1 < length)

    length, zeros = ir.constant(x.shape[0], ir.I32), ir.full((x.shape[1], 35), 0, ir.F32)
    first = [ir.constant(0, ir.I32), length, zeros, ir.constant(W), ir.constant(R)]
    return ir.loop(None, [*first, zeros.broadcast_to((x.shape[0], *zeros.shape))], step, length > 0)[-1]


def test_a_while_loop_is_left_with_its_recurrent_product_alone():
    graph = trace(as_tensorflow_writes_it, x=("t", "n", 37))
    rewritten = rewrite(graph, compiling=True)
    (product,) = (node for node in body_of(rewritten).nodes if node.op.name == "mat_mul")
    np.testing.assert_array_equal(product.operands[1].constant(), R)
    assert "scatter" not in in_body(rewritten)
    model = netkiln.compile(graph)
    for shape in ((5, 3), (1, 1), (0, 2), (2, 0)):
        x = normal(*shape, 37)
        np.testing.assert_allclose(model.run({"x": x})["y0"], elman(x), atol=1e-5)


def test_loop_rules_are_disabled_and_limited_like_others():
    graph = trace(as_tensorflow_writes_it, x=("t", "n", 37))
    assert [firing.rule for firing in firings(graph)][-2:] == ["uncarry_unchanging_values", "batch_scanned_products"]
    for options in ({"limit": 1}, {"disabled": ["batch_scanned_products"]}):
        assert in_body(rewrite(graph, **options)).count("mat_mul") == 2


def test_values_that_trade_places_stay_carried():
    graph = rewrite(trace(lambda a, b: ir.loop(3, [a, b], lambda _, a, b: ir.Step([b, a])), a=(), b=()))
    assert answers(graph, a=np.float32(1), b=np.float32(2)) == [2, 1]


@pytest.mark.parametrize("trips", [0, 1, 3])
def test_a_copy_that_adds_zero_keeps_the_signs_of_zeros(trips):
    def network(x, n):
        return ir.loop(n, [x], lambda _, x: ir.Step([(x[None] + 0.0).reshape(*x.shape)], [1 / x, x @ W]))

    graph, x = rewrite(trace(network, x=(2, 37), n=COUNT)), normal(2, 37)
    x[0, 0] = -0.0
    last, inverses, products = answers(graph, x=x, n=trips)
    assert "mat_mul" not in in_body(graph)
    assert np.signbit(last[0, 0]) == (trips == 0)
    assert list(inverses[:, 0, 0]) == [-np.inf, np.inf, np.inf][:trips]
    np.testing.assert_allclose(products, np.broadcast_to(x @ W, (trips, 2, 35)), atol=1e-5)


def test_other_rules_see_weights_that_were_carried():
    conv, w = Conv((1,), (1,), ((1, 1),)), normal(3, 3, 3)

    def network(x):
        step = lambda _, x, w, gain: ir.Step([conv(x, w) * gain, w, gain])  # noqa: E731
        return ir.loop(2, [x, ir.constant(w), ir.constant(normal(3, 1))], step)[0]

    graph, x = trace(network, x=(1, 3, 9)), normal(1, 3, 9)
    assert in_body(rewrite(graph)) == ["conv"]
    np.testing.assert_allclose(answers(rewrite(graph), x=x), answers(graph, x=x), atol=1e-4)


INVARIANTS_THAT_CAN_FAIL = {
    "gather": (lambda x, i: ir.take(x, i).sum(), lambda x: x[2].sum(), 99),
    "size": (lambda x, i: ir.full((ir.size_of(i),), 1, ir.F32).sum(), lambda x: 2, -1),
    "mat_mul": (lambda x, i: (x @ W).sum(), lambda x: (x @ W).sum(), 2),
    "conv": (
        lambda x, i: Conv((1,), (1,), ((0, 0),))(x[:, None], np.ones((1, 1, 37), np.float32)).sum(),
        lambda x: x.sum(),
        2,
    ),
}


@pytest.mark.parametrize("name", INVARIANTS_THAT_CAN_FAIL)
def test_a_loop_of_no_trips_raises_nothing_that_its_body_would(name):
    work, formula, bad_index = INVARIANTS_THAT_CAN_FAIL[name]

    def network(x, i, n):
        return ir.loop(n, [ir.constant(1, ir.F32)], lambda _, total: ir.Step([total + work(x, i)]))[0]

    graph = trace(network, x=("rows", "columns"), i=COUNT, n=COUNT)
    assert in_body(rewrite(graph, compiling=True)) == ["add"]
    model, good, narrow = netkiln.compile(graph), normal(3, 37), normal(3, 5)
    got = model.run({"x": good, "i": np.array(2), "n": np.array(4)})["y0"]
    np.testing.assert_allclose(got, 1 + 4 * formula(good.astype(np.float64)), rtol=1e-4)
    assert model.run({"x": narrow, "i": np.array(bad_index), "n": np.array(0)})["y0"] == 1
    assert answers(rewrite(graph), x=narrow, i=bad_index, n=0) == [1]
    with pytest.raises(InputError):
        model.run({"x": narrow, "i": np.array(bad_index), "n": np.array(1)})


def test_sizes_that_only_the_body_knows_are_still_0_after_no_trips():
    graph = trace(lambda x, n: ir.loop(n, [], lambda _: ir.Step([], [ir.pad(NonZero()(x), [(1, 0)])])), x=(4,), n=COUNT)
    x = np.float32([0, 1, 1, 0])
    assert [answers(rewrite(graph, compiling=True), x=x, n=n)[0].shape for n in (0, 2)] == [(0, 1, 0), (2, 1, 3)]


def test_work_leaves_nested_loops():
    def network(x, n):
        inner = lambda _, y: ir.Step([y + ir.exp(x)])  # noqa: E731
        return ir.loop(n, [x], lambda _, y: ir.Step(ir.loop(n, [y], inner)))[0]

    graph, x = rewrite(trace(network, x=(5,), n=COUNT)), normal(5)
    assert "exp" not in in_body(graph)
    np.testing.assert_allclose(answers(graph, x=x, n=3)[0], x + 9 * np.exp(x), rtol=1e-5)


def _layer_norm(x):
    return (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5)


def _sliced(x, t):
    return ir.Slice(0, ir.size_of(t), ir.size_of(t + 1))(x)


SHARES = {
    "gather": (lambda x, t: ir.take(x, t) @ W, lambda row: row @ W),
    "another axis": (lambda x, t: ir.take(x.transpose(1, 2, 0), t.reshape(1), 2)[..., 0] @ W, lambda row: row @ W),
    "squeezed slice": (lambda x, t: _sliced(x, t).squeeze(0) @ W, lambda row: row @ W),
    "slice": (lambda x, t: (_sliced(x, t) @ W).sum(0), lambda row: row @ W),
    "weights first": (lambda x, t: (W.T @ ir.take(x, t).transpose()).transpose(), lambda row: row @ W),
    "two layers": (
        lambda x, t: Relu()(LayerNorm((1,))(ir.take(x, t)) @ W + BIAS) @ R,
        lambda row: np.maximum(_layer_norm(row) @ W + BIAS, 0) @ R,
    ),
    "convolution": (
        lambda x, t: Conv((1,), (1,), ((0, 0),))(ir.take(x, t)[:, None], W.T[:, None])[..., 0],
        lambda row: row @ W,
    ),
}


@pytest.mark.parametrize("name", SHARES)
def test_a_product_on_a_slice_is_done_before_the_loop(name):
    share, formula = SHARES[name]

    def network(x, n):
        def step(t, h):
            h = ir.tanh(share(x, t) + h @ R)
            return ir.Step([h], [h])

        return ir.loop(n, [ir.full((x.shape[1], 35), 0, ir.F32)], step)[1]

    graph, x = rewrite(trace(network, x=("t", "n", 37), n=COUNT)), normal(5, 3, 37)
    assert [name for name in in_body(graph) if name in ("mat_mul", "conv")] == ["mat_mul"]
    for trips in (5, 2, 0, -1):
        np.testing.assert_allclose(answers(graph, x=x, n=trips)[0], elman(x[: max(trips, 0)], formula), atol=2e-5)
    if name != "slice":
        with pytest.raises(InputError):
            answers(graph, x=x, n=6)


@pytest.mark.parametrize("input_first", [True, False])
def test_a_product_on_an_input_joined_to_the_state_is_split(input_first):
    order = slice(None, None, 1 if input_first else -1)

    def network(x):
        def step(t, h):
            h = ir.tanh(ir.concat([ir.take(x, x.shape[0] - 1 - t), h][order], 1) @ np.concatenate([W, R][order]))
            return ir.Step([h], [h])

        return ir.loop(x.shape[0], [ir.full((x.shape[1], 35), 0, ir.F32)], step)[1]

    graph, x = rewrite(trace(network, x=("t", "n", 37))), normal(4, 3, 37)
    assert [node.operands[1].shape for node in body_of(graph).nodes if node.op.name == "mat_mul"] == [(35, 35)]
    np.testing.assert_allclose(answers(graph, x=x)[0], elman(x[::-1]), atol=1e-5)


@pytest.mark.parametrize("visits_all", [True, False])
def test_a_look_up_moves_only_if_the_loop_reads_every_index(visits_all):
    table = normal(9, 37)

    def network(ids):
        step = lambda t: ir.Step([], [ir.take(table, ir.take(ids, t)) @ W], None if visits_all else t < 1)  # noqa: E731
        return ir.loop(ids.shape[0], [], step)

    graph, ids = rewrite(trace(network, ids=(ir.I64, ("t",)))), [3, 8, 1 if visits_all else 99]
    assert ("mat_mul" in in_body(graph)) != visits_all
    np.testing.assert_allclose(answers(graph, ids=ids)[0], table[ids[: 2 + visits_all]] @ W, atol=1e-5)


@pytest.mark.parametrize("by_data", [True, False])
def test_a_table_of_which_few_rows_are_read_is_not_multiplied_whole(by_data):
    def network(x, i):
        def step(t, i):
            row = ir.take(x, i if by_data else t) @ W
            return ir.Step([(row > 0).astype(ir.I64).sum()], [row])

        return ir.loop(500 if by_data else 3, [i], step)

    assert "mat_mul" in in_body(rewrite(trace(network, x=(500, 37), i=COUNT)))


@pytest.mark.parametrize("is_read", [True, False])
def test_rows_are_written_after_the_loop_unless_the_body_reads_them(is_read):
    def network(rows, n):
        def step(t, rows):
            row = (rows.sum(0) if is_read else ir.full((2,), 1, ir.F32)) * t.astype(ir.F32)
            return ir.Step([ScatterND()(rows, (t - 1).reshape(1, 1), row[None])])

        return ir.loop(n, [rows], step)

    graph, rows = rewrite(trace(network, rows=(3, 2), n=COUNT), compiling=True), normal(3, 2)
    assert ("scatter_nd" in in_body(graph)) == is_read
    expected = rows.copy()
    for t in range(4):
        np.testing.assert_allclose(answers(graph, rows=rows, n=t)[0], expected, rtol=1e-5)
        expected[t - 1] = (expected.sum(0) if is_read else 1) * t
    with pytest.raises(InputError, match="index 3 is out of range"):
        answers(graph, rows=rows, n=2**40)


@pytest.mark.parametrize("is_measured", [True, False])
def test_a_tensor_that_grows_is_joined_after_the_loop_unless_the_body_needs_its_length(is_measured):
    def network(first, x, n):
        def step(t, whole):
            factor = ir.constant(whole.shape[1] // 2 - 1) if is_measured else t
            return ir.Step([ir.concat([whole, x * factor.astype(ir.F32)], 1)])

        return ir.loop(n, [first], step)

    graph, x = rewrite(trace(network, first=("n", 2), x=("n", 2), n=COUNT), compiling=True), normal(3, 2)
    assert ("concat" in in_body(graph)) == is_measured
    for n in (0, 1, 4):
        np.testing.assert_array_equal(answers(graph, first=-x, x=x, n=n)[0], np.hstack([t * x for t in range(-1, n)]))


def test_a_sequence_that_grows_is_collected():
    def network(x):
        def step(t, items):
            return ir.Step([SequenceInsert()(items, ir.take(x, t) + 1)])

        return SequenceConcat(1, True)(ir.loop(x.shape[0], [ir.SequenceOf(ir.F32)()], step)[0])

    graph, x = trace(network, x=("t", "n", 3)), normal(4, 2, 3)
    assert in_body(rewrite(lower_containers(graph), compiling=True)).count("concat") == 0
    np.testing.assert_array_equal(netkiln.compile(graph).run({"x": x})["y0"], x.swapaxes(0, 1) + 1)


def test_weights_that_are_inputs_are_packed_before_the_loop():
    graph = trace(lambda h, r, n: ir.loop(n, [h], lambda _, h: ir.Step([h @ r]))[0], h=(9, 35), r=(35, 35), n=COUNT)
    launches = [node.op for node in body_of(plan(graph, host_target())).nodes if isinstance(node.op, Launch)]
    assert [op.kernel.kind for op in launches] == ["product"]
    model, h = netkiln.compile(graph), normal(9, 35)
    for n in (0, 3):
        got = model.run({"h": h, "r": R, "n": np.array(n)})["y0"]
        np.testing.assert_allclose(got, h @ np.linalg.matrix_power(R.astype(np.float64), n), atol=1e-4)


@pytest.mark.parametrize("mode", ["static", "dynamic", "weights"])
def test_weights_in_a_loop_are_quantised(mode):
    graph, x = trace(as_tensorflow_writes_it, x=("t", "n", 37)), normal(6, 4, 37)
    result = quantize(graph, [{"x": x}], mode=mode, prefer_7_bits=False)
    assert [layer.weights for layer in result.parameters.layers.values()] == ["i8", "i8"]
    assert not any(y.is_constant and y.size > 1024 and isinstance(y.op, ir.Constant) and y.dtype == ir.F32
                   for node in result.graph.walk() for y in node.outputs)  # fmt: skip
    assert result.snr > 28
    np.testing.assert_allclose(answers(result.graph, x=x)[0], elman(x), atol=0.1)


def test_calibration_sees_each_run_of_a_branch_in_a_loop():
    def network(x):
        def step(t, h):
            return ir.Step(ir.cond(ir.equal(t % 2, 0), lambda: [h @ R], lambda: [h + 1]))

        return ir.loop(3, [x], step)

    x = normal(4, 35)
    (layer,) = quantize(trace(network, x=("n", 35)), [{"x": x}], tune=False).parameters.layers.values()
    np.testing.assert_allclose(layer.input_means, np.concatenate([x, x @ R + 1]).mean(0), atol=1e-5)
