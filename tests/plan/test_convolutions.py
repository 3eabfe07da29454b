import os

import numpy as np
import pytest
from support.compiled import assert_agrees, kernel_kinds, launches, random_array, trace

from netkiln import ir
from netkiln.ops.convolution import Conv, ConvTranspose
from netkiln.ops.pooling import MaxPool, SumPool
from netkiln.ops.quantization import IntegerConv
from netkiln.plan.terms import Quotient

SEEDS = range(int(os.environ.get("NETKILN_TEST_SEEDS", 12)))


def geometry(rng):
    """A window, then strides, dilations and pads."""
    rank = int(rng.choice([1, 2, 2, 3]))

    def each(*choices):
        return tuple(map(int, rng.choice(choices, rank)))

    pads = tuple(zip(each(0, 1, 2), each(0, 1, 2), strict=True))
    return each(1, 2, 3, 3, 4), (each(1, 1, 2, 3), each(1, 1, 2), pads)


def image(rng, channels, rank, function, dtype=ir.F32):
    """A graph on an image in either layout, with static or symbolic sizes, and sizes to try."""
    spatial = ["d", "h", "w"][-rank:] if rng.random() < 0.5 else [7, 9, 14][-rank:]
    sizes = [{"n": 1, "d": 7, "h": 8, "w": 19}, {"n": 3, "d": 8, "h": 11, "w": 7}]
    if rng.random() < 0.5:
        return trace(function, x=(dtype, ("n", channels, *spatial))), sizes
    return trace(lambda x: function(x.moveaxis(-1, 1)), x=(dtype, ("n", *spatial, channels))), sizes


def channels(rng):
    """Groups, and the inputs and outputs of each."""
    choices = [(1, 3, 20), (1, 1, 5), (1, 19, 70), (1, 32, 64), (3, 5, 7), (21, 1, 1), (32, 1, 1), (4, 1, 2)]
    return choices[rng.integers(len(choices))]


@pytest.mark.parametrize("seed", SEEDS)
def test_convolution_with_an_epilogue(rng):
    (window, settings), (groups, depth, columns) = geometry(rng), channels(rng)
    w, bias = random_array(rng, (groups * columns, depth, *window)), random_array(rng, groups * columns)
    op = Conv(*settings, groups)
    graph, sizes = image(rng, groups * depth, len(window), lambda x: ir.maximum(op(x, w, bias), 0))
    assert_agrees(graph, *sizes)


@pytest.mark.parametrize("seed", SEEDS)
def test_integer_convolution(rng):
    (window, settings), (groups, depth, columns) = geometry(rng), channels(rng)
    x_type, w_type = (np.dtype(rng.choice(["u1", "i1"])) for _ in "xw")
    w = random_array(rng, (groups * columns, depth, *window), w_type)
    zeros = random_array(rng, (), x_type), random_array(rng, groups * columns, w_type) if rng.random() < 0.5 else None
    op = IntegerConv(*settings, groups)
    graph, sizes = image(rng, groups * depth, len(window), lambda x: op(x, w, *zeros), x_type)
    assert_agrees(graph, *sizes)


@pytest.mark.parametrize("seed", SEEDS)
def test_transposed_convolution(rng):
    (window, (strides, dilations, pads)), (groups, depth, columns) = geometry(rng), channels(rng)
    w, bias = random_array(rng, (groups * depth, columns, *window)), random_array(rng, groups * columns)
    op = ConvTranspose(strides, dilations, tuple((a, b - 1) for a, b in pads), groups)
    graph, sizes = image(rng, groups * depth, len(window), lambda x: op(x, w, bias))
    assert_agrees(graph, *sizes)


@pytest.mark.parametrize("seed", SEEDS)
def test_pool(rng):
    window, settings = geometry(rng)
    kind, dtype = [(MaxPool, ir.F32), (SumPool, ir.F32), (MaxPool, ir.I8)][rng.integers(3)]
    graph, sizes = image(rng, int(rng.choice([1, 16, 21])), len(window), kind(window, *settings), dtype)
    assert_agrees(graph, *sizes)


@pytest.mark.parametrize(
    ("seed", "window", "dilations", "depth", "columns"),
    [
        (0, (3, 3), (1, 1), 32, 128),
        (1, (3, 3), (2, 1), 19, 21),
        (2, (2, 5), (1, 1), 16, 16),
        (3, (3,), (1,), 17, 40),
        (4, (7,), (3,), 32, 32),
        (5, (5,), (12,), 20, 70),
        (6, (11,), (3,), 16, 16),
        (7, (19,), (1,), 16, 16),
    ],
)
def test_winograd(rng, window, dilations, depth, columns):
    op = Conv(
        (1,) * len(window), dilations, tuple((d * (k // 2), d * k // 2) for k, d in zip(window, dilations, strict=True))
    )
    w = random_array(rng, (columns, depth, *window))

    def function(x):
        return ir.current_builder().add(op, [x, ir.constant(w)], implementation="winograd")[0] * 2

    graph = trace(function, x=("n", depth, *["h", "w"][-len(window) :]))
    assert "winograd" in kernel_kinds(graph)
    assert_agrees(graph, {"n": 1, "h": 2, "w": 1}, {"n": 2, "h": 13, "w": 131})


@pytest.mark.parametrize(("window", "dilations"), [((1, 7), (1, 2)), ((5, 1), (3, 1)), ((3, 1), (1, 1))])
def test_winograd_takes_a_window_of_one_row_or_column(window, dilations):
    pads = tuple((d * (k // 2), k // 3) for k, d in zip(window, dilations, strict=True))
    w = random_array(np.random.default_rng(0), (40, 136, *window))

    def function(x):
        op = Conv((1, 1), dilations, pads)
        return ir.current_builder().add(op, [x, ir.constant(w)], implementation="winograd")[0]

    graph = trace(function, x=("n", 136, "h", 9))
    assert "winograd" in kernel_kinds(graph)
    assert_agrees(graph, {"n": 1, "h": 6}, {"n": 2, "h": 31})


def test_a_bias_after_merged_symbolic_axes_needs_no_division():
    rng = np.random.default_rng(0)
    w, bias = random_array(rng, (6, 5, 1, 1)), random_array(rng, (6,))
    graph = trace(lambda x: Conv((1, 1), (1, 1), ((0, 0), (0, 0)))(x, w, bias), x=("n", 5, "h", "w"))
    (launch,) = launches(graph)
    assert not any(isinstance(term, Quotient) for term in launch.op.kernel.store.walk())
    assert_agrees(graph, {"n": 2, "h": 5, "w": 7})


@pytest.mark.parametrize(("depth", "outputs", "poison"), [(32, 48, 1), (5, 70, 1), (900, 32, 1), (32, 48, np.inf)])
def test_lines_of_padding_are_skipped_unless_a_weight_is_infinite(depth, outputs, poison):
    w = random_array(np.random.default_rng(0), (outputs, depth, 3, 3))
    w[1, 0, 0, 0] = poison

    def function(x):
        op = Conv((1, 1), (6, 6), ((6, 6), (6, 6)))
        return ir.current_builder().add(op, [x.moveaxis(-1, 1), ir.constant(w)], None, "direct")[0].moveaxis(1, -1)

    graph = trace(function, x=("n", 8, "w", depth))
    assert launches(graph)[0].op.kernel.template.skips_padding == (poison == 1)
    assert_agrees(graph, {"n": 1, "w": 1}, {"n": 3, "w": 17})


@pytest.mark.parametrize("pool", [MaxPool, SumPool])
def test_a_pool_with_long_strides(pool):
    graph = trace(pool((4, 3), (3, 4), (1, 2), ((0, 0), (0, 0))), x=(2, 3, "h", "w"))
    assert_agrees(graph, {"h": 4, "w": 5}, {"h": 14, "w": 83})


@pytest.mark.parametrize("rows", [3, 21, 130])
def test_weights_times_long_rows(rows):
    w = random_array(np.random.default_rng(0), (rows, 19))
    assert_agrees(trace(lambda x: ir.constant(w) @ x, x=("n", 2, 19, 301)), {"n": 1}, {"n": 3})


def test_a_pool_skips_taps_that_are_always_padding():
    graph = trace(SumPool((300, 90), (300, 2), (1, 2), ((0, 293), (1, 180))), x=("n", 5, 7, 7))
    (launch,) = launches(graph)
    assert launch.op.kernel.template.taps == 7 * 4
    assert_agrees(graph, {"n": 2})


def test_a_network_changes_layout_only_at_its_ends():
    rng = np.random.default_rng(0)
    conv = Conv((1, 1), (1, 1), ((0, 0), (0, 0)))

    def function(x):
        first = conv(x, random_array(rng, (512, 512, 1, 1)))
        gate = ir.tanh(first.sum((2, 3), keep_dims=True))
        return conv(ir.concat([first * gate, first[:, :8]], 1), random_array(rng, (512, 520, 1, 1)))

    graph = trace(function, x=(1, 512, 5, 7))
    assert kernel_kinds(graph) == ["loops", "product", "loops", "loops", "loops", "product", "loops"]
    assert_agrees(graph)


@pytest.mark.parametrize(("seed", "outputs", "window"), [(0, 1, (7,)), (1, 3, (3, 4)), (2, 2, (2, 1, 3))])
def test_few_output_channels(rng, outputs, window):
    rank = len(window)
    conv = Conv((2,) * (rank - 1) + (1,), (1,) * (rank - 1) + (3,), ((2, 5),) * rank)
    w, bias = random_array(rng, (outputs, 19, *window)), random_array(rng, outputs)
    graph = trace(lambda x: conv(x, w, bias), x=(2, 19, *[3] * (rank - 1), "n"))
    assert_agrees(graph, {"n": 12}, {"n": 61})


@pytest.mark.parametrize(("seed", "kind", "channels"), [(0, MaxPool, 19), (1, SumPool, 19), (4, MaxPool, 1)])
def test_a_large_window_is_pooled_axis_by_axis(rng, kind, channels):
    graph = trace(kind((5, 7), (1, 1), (2, 1), ((4, 4), (0, 6))), x=(2, channels, "h", "w"))
    assert len(kernel_kinds(graph)) > 1
    assert_agrees(graph, {"h": 1, "w": 1}, {"h": 9, "w": 21})


@pytest.mark.parametrize(("seed", "multiplier"), [(0, 3), (1, 2), (3, 2)])
def test_a_depthwise_convolution_may_have_several_outputs_for_each_channel(rng, multiplier):
    conv, w = Conv((1, 2), (1, 1), ((1, 1), (1, 1)), 7), random_array(rng, (7 * multiplier, 1, 3, 3))
    graph = trace(lambda x: conv(x.moveaxis(-1, 1), w).moveaxis(1, -1), x=(2, "h", "w", 7))
    assert "product" not in kernel_kinds(graph)
    assert_agrees(graph, {"h": 5, "w": 18})
