"""Chains, batches, placed parts and sibling products: that they are formed, and that they change no answer."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
from support.compiled import assert_agrees, kernel_kinds, planned, random_inputs, trace

import netkiln
from netkiln import ir
from netkiln.analysis.profile import profile
from netkiln.analysis.summary import listing
from netkiln.backends.cpu.llvm import machine
from netkiln.backends.cpu.planning import plan
from netkiln.ops.activations import Relu, Sigmoid
from netkiln.ops.attention import Attention
from netkiln.ops.convolution import Conv
from netkiln.ops.normalization import Softmax
from netkiln.ops.pooling import MaxPool
from netkiln.ops.recurrent import Gru, Lstm
from netkiln.plan.launch import Batches, Launch, single_launches, with_members
from netkiln.reference import evaluate
from netkiln.runtime.builds import Options


@pytest.fixture(autouse=True)
def tiny_caches(monkeypatch):
    """Small tensors then overflow them, so bands are short and halos slide."""
    host = replace(machine._host(), l2_bytes=128 << 10, l3_bytes=256 << 10)
    monkeypatch.setattr(machine, "_host", lambda: host)
    monkeypatch.setattr("netkiln.plan.chains._TICKS_PER_BARRIER", 10**9)  # so that every possible chain is chosen


def weights(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32) / np.float32(np.prod(shape[1:]) ** 0.5)


def conv(x, outputs, taps=1, step=1, groups=1, dilation=1):
    rank, pad = x.rank - 2, dilation * (taps // 2)
    op = Conv((step,) * rank, (dilation,) * rank, ((pad, pad),) * rank, groups)
    return op(x, weights(outputs, x.shape[1] // groups, *(taps,) * rank))


def channels_last(function):
    return lambda x: function(x.moveaxis(-1, 1)).moveaxis(1, -1)


def groups_of(graph, kind):
    """The kinds of the members of each launch of one kind that has any."""
    launches = [node.op for node in with_members(planned(graph).walk()) if isinstance(node.op, Launch)]
    return [[x.op.kernel.kind for x in op.members] for op in launches if op.members and op.kernel.kind == kind]


def kinds_that_ran(graph, sizes, threads):
    return [timing.kind for timing in profile(graph, Options(), threads, random_inputs(graph, sizes), seconds=0)]


@channels_last
def inverted_residuals(x):
    for taps, step in ((3, 1), (5, 2)):
        y = conv(Relu()(conv(Relu()(conv(x, 48)), 48, taps, step, groups=48)), 16)
        x = x + y if step == 1 else y
    return x


IMAGES = [{"n": 1, "h": 61, "w": 45}, {"n": 3, "h": 19, "w": 70}, {"n": 2, "h": 1, "w": 1}, {"n": 0, "h": 5, "w": 5}]


@pytest.mark.usefixtures("each_family")
def test_a_chain_of_image_rows_serves_every_size():
    graph = trace(inverted_residuals, x=("n", "h", "w", 16))
    assert max(map(len, groups_of(graph, "chain"))) >= 3
    assert_agrees(graph, *IMAGES)


def test_the_run_decides_between_a_chain_and_its_launches(monkeypatch):
    monkeypatch.setattr("netkiln.plan.chains._TICKS_PER_BARRIER", 10_000)
    graph = trace(inverted_residuals, x=(1, "h", 40, 16))
    assert "chain" in kinds_that_ran(graph, {"h": 200}, threads=2)
    assert "chain" not in kinds_that_ran(graph, {"h": 4}, threads=16)
    assert "chain(" in listing(graph, Options(), "kernels")


def test_a_value_that_outlives_a_chain_is_computed_whole():
    @channels_last
    def network(x):
        skipped = Relu()(conv(x, 32, 3))
        pooled = MaxPool((3, 3), (2, 2), (1, 1), ((0, 0), (0, 0)))(skipped)  # which never reads an even last row
        return skipped * conv(pooled, 32).sum((2, 3), keep_dims=True)

    graph = trace(network, x=(1, "h", 50, 16))
    assert groups_of(graph, "chain")
    assert_agrees(graph, {"h": 40}, {"h": 37}, {"h": 3}, tolerance=5e-5)


def test_a_residual_stack_is_chained_along_time():
    @channels_last
    def stack(x):
        for dilation in (1, 3):
            x = x + conv(Relu()(conv(x, 32, 3, dilation=dilation)), 32, 7)
        return x

    graph = trace(stack, x=("n", "t", 32))
    assert any(kinds.count("winograd") > 1 for kinds in groups_of(graph, "chain"))
    assert_agrees(graph, {"n": 1, "t": 3001}, {"n": 2, "t": 211}, {"n": 1, "t": 2}, tolerance=5e-5)


def test_a_feed_forward_layer_is_chained_along_tokens():
    def layer(x):
        x = x + Relu()(x @ weights(64, 256)) @ weights(256, 64)
        return Softmax((-1,))((x - x.max(-1, keep_dims=True)) @ weights(64, 100))

    graph = trace(layer, x=("n", "s", 64))
    assert groups_of(graph, "chain") == [["product", "product", "loops", "product", "row_softmax"]]
    assert_agrees(graph, {"n": 1, "s": 701}, {"n": 5, "s": 33}, {"n": 1, "s": 1})


def test_a_large_batch_takes_the_memory_of_a_small_one():
    def network(x):
        y = Relu()(conv(x, 32, 3))
        y = y - y.max((2, 3), keep_dims=True)  # which ends a chain, and the next one reads it sample by sample
        return conv(y, 8, 3, step=4)

    graph = trace(channels_last(network), x=("n", 24, 24, 8))
    assert any(isinstance(node.op, Batches) for node in planned(graph).nodes)
    assert_agrees(graph, {"n": 1}, {"n": 13}, {"n": 0}, tolerance=5e-5)
    with netkiln.compile(graph, threads=1) as model:
        for samples in (8, 80):
            model.run(random_inputs(graph, {"n": samples}))
        (executable,) = model._variants.values()
        small, large = (sizes.arena_bytes for sizes in executable._signatures.values())
    assert large < 1.5 * small


@pytest.mark.parametrize(
    "mix", [lambda y: y[::-1], lambda y: y - y.max(0), lambda y: ir.pad(y, [(1, 0), (0, 0), (0, 0)])[:-1]]
)
def test_samples_that_meet_each_other_are_not_run_apart(mix):
    graph = trace(lambda x: mix(Relu()(x @ weights(32, 64))) @ weights(64, 32), x=("n", 300, 32))
    assert_agrees(graph, {"n": 7}, {"n": 1})


@pytest.mark.usefixtures("each_family")
def test_producers_write_straight_into_their_concat():
    @channels_last
    def block(x):
        whole = Relu()(conv(x, 32))
        first, second = whole[:, :16], whole[:, 16:]
        third = second + conv(second, 16, 3)
        fourth = MaxPool((3, 3), (1, 1), (1, 1), ((1, 1), (1, 1)))(third)
        return conv(ir.concat([first, second, third, fourth, conv(fourth, 16)], 1), 32)

    graph = trace(block, x=("n", "h", "w", 32))
    assert "loops" not in kernel_kinds(graph)
    assert_agrees(graph, *IMAGES, tolerance=5e-5)


def test_a_part_that_is_also_an_output_or_appears_twice_is_copied():
    def network(x):
        a, b = x @ weights(8, 16), x @ weights(8, 24)
        return [ir.concat([a, b, b], 1), a]

    assert_agrees(trace(network, x=("n", 8)), {"n": 5})


@pytest.mark.usefixtures("each_family")
def test_queries_keys_and_values_are_one_launch_with_their_rotary_positions():
    def layer(x, cosines, sines):
        def heads(count, seed):
            y = (x @ (weights(40, count * 32) * seed)).reshape(*x.shape[:2], count, 32)
            return y.transpose(0, 2, 1, 3)

        def rotate(y):
            return y * cosines + ir.concat([-y[..., 16:], y[..., :16]], 3) * sines

        q, k, v = heads(6, 1), heads(2, 2), heads(2, 3)
        return Attention(0.1)(rotate(q), rotate(k), v)

    graph = trace(layer, x=("n", "s", 40), cosines=("s", 32), sines=("s", 32))
    assert groups_of(graph, "product") == [["product", "product", "product", "loops", "loops"]]
    assert_agrees(graph, {"n": 1, "s": 1}, {"n": 2, "s": 75})


def test_gate_and_up_are_one_launch():
    def layer(x):
        gate, up = x @ weights(48, 1000), x @ (2 * weights(48, 1000))
        return gate * Sigmoid()(gate) * up

    graph = trace(layer, x=("n", 48))
    assert groups_of(graph, "product") == [["product", "product"]]
    assert_agrees(graph, {"n": 1}, {"n": 50})


def test_a_product_that_reads_other_columns_of_its_sibling_waits_for_it():
    graph = trace(lambda x: (x @ weights(48, 4000))[:, ::-1] * (x @ (2 * weights(48, 4000))), x=(3, 48))
    assert not groups_of(graph, "product")
    assert_agrees(graph)


def test_a_squeeze_and_excite_scale_is_folded_into_the_weights():
    @channels_last
    def block(x):
        return conv(x * Sigmoid()(conv(x.max((2, 3), keep_dims=True), 48)), 32)

    graph = trace(block, x=("n", 30, 20, 48))
    written = {y.size for node in with_members(planned(graph).walk()) for y in node.outputs}
    assert graph.inputs["x"].size not in written
    assert_agrees(graph, {"n": 1}, {"n": 3})


@pytest.mark.parametrize("has_lengths", [False, True])
@pytest.mark.parametrize(("kind", "extra"), [(Lstm, (None, None, "peepholes")), (Gru, (None,))])
def test_both_directions_of_a_large_layer_share_one_loop(kind, extra, has_lengths, monkeypatch):
    monkeypatch.setattr("netkiln.backends.cpu.templates.recurrence.plan._WEIGHT_BYTES_PER_PART", 0)

    def layer(x):
        lengths, outputs = np.array([5, 0, 3]) if has_lengths else None, []
        for gain, reverse in ((1, False), (2, True)):
            w, r = gain * weights(kind.gates * 20, 9), gain * weights(kind.gates * 20, 20)
            rest = [name and gain * weights(1, 60)[0] for name in extra]
            outputs += kind(reverse=reverse).apply(x, w, r, None, lengths, *rest)
        return outputs

    graph = trace(layer, x=(5, 3, 9))
    assert sum(isinstance(node.op, ir.Loop) for node in planned(graph).nodes) == 1
    assert_agrees(graph)


@pytest.mark.parametrize("causal_offset", [None, 0])
def test_attention_multiplies_in_bf16_where_that_is_faster(causal_offset, monkeypatch):
    monkeypatch.setattr("netkiln.backends.cpu.target.Target.has_fast_bf16", True)
    shape = (2, 3, "s", 18)
    graph = trace(Attention(0.25, causal_offset=causal_offset), q=shape, k=shape, v=(2, 3, "s", 13))
    for tokens in (1, 7, 201):
        q, k, v = random_inputs(graph, {"s": tokens}).values()
        got = netkiln.compile(graph, precision="bf16").run({"q": q, "k": k, "v": v})["y0"]
        q, k, v = (x.astype(ir.BF16).astype(float) for x in (q, k, v))  # the scale is a power of two
        scores = 0.25 * q @ k.swapaxes(2, 3)
        scores = scores if causal_offset is None else np.where(np.tri(tokens), scores, -np.inf)
        shares = np.exp(scores - scores.max(-1, keepdims=True))
        shares /= shares.sum(-1, keepdims=True)
        # Each share is rounded to 8 bits too, which is half a unit in their last place.
        assert (abs(got - shares @ v) <= 2**-8 * (shares @ abs(v)) + 1e-6).all()


@pytest.mark.parametrize(("cpu", "is_faster"), [("znver4", True), ("emeraldrapids", False)])
def test_bf16_weights_are_widened_where_the_dot_product_is_slow(cpu, is_faster):
    host = replace(machine._host(), cpu=cpu, features=machine._host().features | {"avx512bf16"})
    graph = trace(lambda x: x @ weights(64, 64), x=(8, 64))
    product = single_launches(plan(graph, host, precision="bf16"))[-1].op.kernel.template
    assert product.tile.micro.left == (ir.BF16 if is_faster else ir.F32)


def test_runs_of_several_models_at_once_share_the_pool_and_keep_their_bits():
    def network(width):
        return trace(channels_last(lambda x: conv(Relu()(conv(x, width, 3)), 16, 3)), x=("n", 40, 40, 16))

    graphs = [network(32), network(48)]
    inputs = random_inputs(graphs[0], {"n": 2})
    alone = [netkiln.compile(graph, threads=1).run(inputs)["y0"] for graph in graphs]
    models = [netkiln.compile(graph, threads=4) for graph in graphs]
    with ThreadPoolExecutor(6) as callers:
        results = list(callers.map(lambda turn: models[turn % 2].run(inputs)["y0"], range(120)))
    for turn, result in enumerate(results):
        np.testing.assert_array_equal(result, alone[turn % 2])


def test_an_exported_library_runs_chains(tmp_path):
    graph = trace(inverted_residuals, x=("n", "h", "w", 16))
    netkiln.export(graph, tmp_path / "library")
    assert b"chain" in (tmp_path / "library/model.o").read_bytes()
    inputs = random_inputs(graph, IMAGES[0])
    got = netkiln.open_export(tmp_path / "library").run(inputs)["y0"]
    np.testing.assert_allclose(got, evaluate(graph, inputs)["y0"], atol=2e-5, rtol=2e-5)
