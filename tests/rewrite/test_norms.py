import numpy as np
import pytest
from support.rewriting import assert_computes, normal, operators, rewritten, softmax

from netkiln import ir
from netkiln.rewrite import rewrite

GAIN, BIAS = normal(19, seed=7), normal(19, seed=8)


def rms_norm(x, axis=-1):
    return x / np.sqrt(np.mean(x**2, axis, keepdims=True) + 1e-3)


def layer_norm(x):
    return rms_norm(x - x.mean(-1, keepdims=True))


@pytest.mark.parametrize(
    "spelling", ["x * rsqrt(power) * g", "g * (x / sqrt(power))", "g * x / power ** 0.5", "x * power ** -0.5 * g"]
)
def test_rms_norm_takes_its_scale(spelling):
    text = f"""graph(x: f32[n, 19]) -> y:
        power = reduce_mean(x ** 2, axes=[1], keep_dims=true) + 1e-3
        y = {spelling}"""
    graph = rewritten(text, g=GAIN)
    assert operators(graph) == ["rms_norm"]
    assert_computes(graph, lambda x: rms_norm(x) * GAIN)


def test_a_mean_that_drops_its_axis_is_no_norm():
    graph = rewritten("""graph(x: f32[4, 4]) -> y:
        y = x * rsqrt(reduce_mean(x * x, axes=[1]) + 1e-3)""")
    assert "rms_norm" not in operators(graph)
    assert_computes(graph, lambda x: x / np.sqrt(np.mean(x * x, 1) + 1e-3))


@pytest.mark.parametrize("shape", [(3, 19), (3, 1), (1, 1, 19)])
def test_a_gain_that_varies_by_row_or_widens_stays_outside(shape):
    gain = normal(*shape)
    graph = rewritten("graph(x: f32[3, 19]) -> y:\n    y = rms_norm(x, axes=[1], epsilon=1e-3) * g", g=gain)
    assert operators(graph) == ["rms_norm", "mul"]
    assert_computes(graph, lambda x: rms_norm(x) * gain)


@pytest.mark.parametrize(
    "spelling",
    ["(x - mean) / sqrt(variance) * g + b", "x * (rsqrt(variance) * g) + (b - mean * (rsqrt(variance) * g))"],
)
def test_layer_norm_takes_its_scale_and_bias(spelling):
    text = f"""graph(x: f32[n, 19]) -> y:
        mean = reduce_mean(x, axes=[1], keep_dims=true)
        variance = reduce_mean((x - mean) ** 2, axes=[1], keep_dims=true) + 1e-3
        y = {spelling}"""
    graph = rewritten(text, g=GAIN, b=BIAS)
    assert operators(graph) == ["layer_norm"]
    assert_computes(graph, lambda x: layer_norm(x) * GAIN + BIAS)


def test_a_layer_norm_that_scales_before_centring_keeps_its_nan():
    text = """graph(x: f32[2]) -> y:
        mean = reduce_mean(x, axes=[0], keep_dims=true)
        gain = rsqrt(reduce_mean((x - mean) ** 2, axes=[0], keep_dims=true) + 1e-3) * f32([inf, inf])
        y = x * gain + (f32([0, 1]) - mean * gain)"""
    assert_computes(rewritten(text), lambda x: [np.nan, np.nan], x=[1, 2])


def test_centring_on_another_axis_is_no_layer_norm():
    graph = rewritten("""graph(x: f32[n, 19]) -> y:
        y = rms_norm(x - reduce_mean(x, axes=[0], keep_dims=true), axes=[1], epsilon=1e-3)""")
    assert "layer_norm" not in operators(graph)
    assert_computes(graph, lambda x: rms_norm(x - x.mean(0)))


def test_a_scale_after_the_bias_stays_outside():
    text = "graph(x: f32[n, 19]) -> y:\n    y = (layer_norm(x, axes=[1], epsilon=1e-3) + b) * g"
    graph = rewritten(text, g=GAIN, b=BIAS)
    assert operators(graph) == ["layer_norm", "mul"]
    assert_computes(graph, lambda x: (layer_norm(x) + BIAS) * GAIN)


def test_a_norm_with_two_readers_runs_once():
    text = "graph(x: f32[n, 19]) -> y, z:\n    z = layer_norm(x, axes=[1])\n    y = z * g"
    assert operators(rewritten(text, g=GAIN)) == ["layer_norm", "mul"]


@pytest.mark.parametrize(("axis", "recognised"), [(1, True), (0, False)])
def test_softmax_needs_one_axis_for_its_maximum_and_its_sum(axis, recognised):
    graph = rewritten(f"""graph(x: f32[n, 19]) -> y:
        weights = exp(x - reduce(x, kind="max", axes=[{axis}], keep_dims=true))
        y = weights / reduce(weights, kind="sum", axes=[1], keep_dims=true)""")
    assert (operators(graph) == ["softmax"]) == recognised
    assert_computes(graph, lambda x: softmax(x - x.max(axis, keepdims=True)))


@pytest.mark.parametrize(("shape", "recognised"), [("[n, 3, 2 * 5 * s]", True), ("[1, 3, n * 2 * 5 * s]", False)])
def test_an_instance_norm_of_whole_groups_is_a_group_norm(shape, recognised):
    text = f"""graph(x: f32[n, 6, 5, s]) -> y:
        normal = instance_norm(reshape(x + 100, shape={shape}), g, b, epsilon=1e-3)
        y = reshape(normal, shape=[n, 6, 5, s])"""
    graph = rewrite(ir.parse(text, {"g": GAIN[:3], "b": BIAS[:3]}), compiling=True)
    assert ("group_norm" in operators(graph)) == recognised

    def formula(x):
        grouped = x.reshape(len(x) if recognised else 1, 3, -1)
        return (layer_norm(grouped) * GAIN[:3, None] + BIAS[:3, None]).reshape(x.shape)

    assert_computes(graph, formula, 1e-4)
