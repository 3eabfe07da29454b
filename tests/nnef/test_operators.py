"""Each operator that is read, against Khronos' interpreter, tract or NumPy."""

import re

import numpy as np
import pytest
from support.nnef_models import TRACT, assert_agree, by_khronos, by_netkiln, by_tract, floats, write_model
from support.onnx_cases import node_case

import netkiln
from netkiln import errors

INPUTS = {
    "x": floats(2, 4, 5, 6),
    "c": floats(1, 4),
    "m": floats(3, 4),
    "w": floats(6, 2, 3, 2),
    "plane": floats(4, 1, 3, 3),
    "point": floats(4, 4, 1, 1),
    "i": np.array([2, 0, 2]),
}
COMPOUND = """clamp softabs prelu moments rms_pool linear separable_conv separable_deconv nearest_downsample
    area_downsample nearest_upsample local_response_normalization local_mean_normalization local_variance_normalization
    local_contrast_normalization l1_normalization l2_normalization batch_normalization min_max_linear_quantize
    zero_point_linear_quantize linear_quantize logarithmic_quantize copy_n add_n""".split()  # noqa: SIM905
FUNCTIONS = "exp sin cos tan sinh cosh tanh atan asinh abs sign rcp neg copy floor ceil round sqr rsqr relu sigmoid"

STANDARD = [
    *(f"y = {name}(m);" for name in [*FUNCTIONS.split(), "softplus", "elu", "selu", "gelu", "silu"]),
    *(f"y = {name}(abs(m) + 1.0);" for name in ("log", "log2", "sqrt", "rsqrt", "acosh")),
    *(f"y = {name}(tanh(m));" for name in ("asin", "acos", "atanh")),
    *(f"y = {name}(x, c);" for name in ("add", "sub", "mul", "div", "min", "max", "lt", "le", "gt", "ge", "eq", "ne")),
    *(f"y = {name}_reduce(x, axes = [1, 3]);" for name in ("sum", "mean", "min", "max")),
    *(f"y = {name}_reduce(x, axes = [2]);" for name in ("argmin", "argmax")),
    *(f"y = {name}_reduce(x > 0.0, axes = [1]);" for name in ("any", "all")),
    *(
        f"y = local_{name}_normalization(x, size = [1, 2, 3, 3]);"
        for name in ("response", "mean", "variance", "contrast")
    ),
    *(f"y = l{p}_normalization(x, axes = [1], bias = 0.1, epsilon = 2.0);" for p in (1, 2)),
    *(f"y = {name}sample(x, factor = [1, 2]);" for name in ("nearest_down", "area_down", "nearest_up")),
    *(
        f"y = multilinear_upsample(x, factor = [2, 2], method = '{method}', border = '{border}');"
        for method in ("symmetric", "asymmetric")
        for border in ("replicate", "constant")
    ),
    *(
        f"y = {name}(x, size = [1, 2, 3, 2], stride = [1, 2, 2, 1], dilation = [1, 1, 1, 2], border = '{border}');"
        for name in ("box", "max_pool", "avg_pool", "rms_pool", "debox")
        for border in ("constant", "ignore")
    ),
    "y = debox(x, size = [1, 1, 2, 3], stride = [1, 1, 2, 2], output_shape = [2, 4, 9, 11]);",
    "y = conv(x, w, 0.5, groups = 2, stride = [2, 1], dilation = [1, 2]);",
    "y = conv(x, point, c, padding = [(2, 0), (-1, 1)]);",
    "y = deconv(x, point, c, stride = [2, 3]);",
    "y = deconv(x, reshape(w, shape = [4, 3, 3, 2]), stride = [2, 2], output_shape = [2, 3, 9, 12]);",
    "y = deconv(x, plane, stride = [2, 2], padding = [(1, 1), (0, 1)], groups = 0);",
    "y = separable_conv(x, plane, point, c, stride = [2, 2]);",
    "y = separable_deconv(x, plane, point, c, stride = [2, 2]);",
    "y = matmul(m, m, transposeA = true);",
    "y = linear(c, m, 2.0);",
    "y = or(and(m > 0.0, not(m > 1.0)), m < -1.0);",
    "y = clamp(x, c, 0.5);",
    "y = prelu(x, c);",
    "y = softabs(m, epsilon = 0.3);",
    "y = leaky_relu(m, alpha = 0.3);",
    "y = batch_normalization(x, c, abs(c), c, c, epsilon = 0.1);",
    "y = batch_normalization(x, c, 2.0, 0.0, c, epsilon = 0.1);",
    "y = add_n(copy_n(m, times = 3));",
    "y = linear_quantize(m, -1.0, 1.5, bits = 3);",
    "y = min_max_linear_quantize(m, -1.0, 1.5, bits = 4, signed = true, symmetric = true);",
    "y = zero_point_linear_quantize(m, 3, 0.25, bits = 3, signed = false, symmetric = false);",
    "y = logarithmic_quantize(m, 1.5, bits = 2);",
    "y = m + constant(shape = [1, 4], value = [1.0, 2.0, 3.0, 4.0]) + constant(shape = [3], value = [0.5]);",
    "y = reshape(x, shape = [0, -1, 2], axis_start = 1);",
    "y = squeeze(unsqueeze(c, axes = [1, 3]), axes = [0]);",
    "[a, b, d] = unstack(m, axis = 0); y = stack([d, a], axis = 1);",
    "y = tile(m, repeats = [2, 3]);",
    "y = gather(x, i, axis = 2);",
    "whole = cast<integer>(m * 3.0); y = cast<scalar>(whole);",
    "y = slice(x, axes = [2, 3], begin = [4, 1], end = [0, 6], stride = [-2, 3]);",
]

IN_TRACT = [
    "y = tract_core_hard_swish(x);",
    "y = tract_transformers_silu(x);",
    "y = tract_core_gelu_approx(x, fast_impl = true);",
    "y = tract_core_pow_const(x, exponent = 3.0);",
    "y = tract_core_xor(gt(m, 0.0), gt(m, 1.0));",
    "y = tract_core_bitxor(tract_shl(i, i), tract_core_bitnot(i));",
    "y = tract_core_log_softmax(x, axes = [2]);",
    "y = tract_core_product_reduce(x, axes = [1]);",
    "y = tract_core_argmax_reduce_last(floor(x), axes = [3]);",
    "y = tract_core_cumsum(x, axis = 2, exclusive = true, reverse = true);",
    "(v, y) = tract_core_topk(x, 2, axis = 3, largest = false);",
    "y = tract_core_fft(w, axis = 2, inverse = true);",
    "y = tract_core_trilu(x, 1, upper = false);",
    "y = tract_core_one_hot(i, axis = 0, dim = 4, value_on = 2.0);",
    "y = tract_core_gather_nd(x, tract_core_cast([[1, 3], [0, 2]], to = 'i64'), batch_dims = 0);",
    "y = tract_core_scatter_nd(m, unsqueeze(i, axes = [1]), m, reduction = 'add');",
    "y = tract_core_broadcast(c, shape = [2, 3, 4]);",
    "y = tract_core_downsample(x, axis = 3, stride = 2, modulo = 1);",
    "y = slice(x, axes = [3], begin = [1], end = [0], stride = [-2]);",
    "(v, y) = max_pool_with_index(x, size = [1, 1, 2, 3], stride = [1, 1, 2, 2], border = 'ignore');",
    "y = tract_core_stft(reshape(x, shape = [3, 40, 2]), axis = 1, frame = 8, stride = 3, window = [0.5, 1.0, 2.0]);",
    "y = tract_core_stft(w, axis = 0, frame = 4, stride = 1);",
    "y = tract_onnx_non_max_suppression(unsqueeze(m, axes = [0]), [[[0.5, 0.75, 0.25]]],"
    " tract_core_cast(0, to = 'i64'), 0.25, 0.375, center_point_box = 0);",
    "y = tract_core_dyn_slice(x, start = 1, end = 3, len = 2, axis = 2);",
    "y = tract_core_einsum([m, c], expr = 'mk,ak->bm', acc = 'f32');",
    "y = max_pool(x, size = [1, 1, 3, 3], border = 'constant');",
    "y = deconv(x, w, stride = [2, 1], groups = 2, padding = [(1, 0), (0, 0)]);",
    "y = tract_core_resize(x, scales = [1.0, 1.0, 1.5, 0.5], interpolator = 'linear');",
    "y = tract_core_grid_sample(x, slice(tanh(x), axes = [3], begin = [0], end = [2]), padding_mode = 'border');",
    "y = tract_transformers_apply_rope(x, cos(x), sin(x));",
    "y = tract_transformers_scaled_masked_softmax(x, cos(x), scale = 0.5);",
    "k = concat([x, sin(x)], axis = 2);"
    "y = tract_transformers_sdpa(x, k, k, is_causal = true, datum_type = 'f32', acc_datum_type = 'f32');",
    "y = tract_transformers_sdpa(x, x, x, matmul(x, x, transposeB = true), scale = 0.2, is_causal = false,"
    " datum_type = 'f32', acc_datum_type = 'f32');",
    "y = tract_core_gru_epilogue(x, cos(x), slice(x, axes = [3], begin = [0], end = [2]), hidden = 2);",
]


def used_in(body):
    return {name: array for name, array in INPUTS.items() if re.search(rf"\b{name}\b", body)}


@pytest.mark.parametrize("body", STANDARD)
def test_standard_operator(body, tmp_path):
    model = write_model(tmp_path, body, inputs := used_in(body))
    assert_agree(by_netkiln(model, inputs), by_khronos(model, inputs, COMPOUND))


@pytest.mark.parametrize("body", IN_TRACT)
def test_operator_of_tract(body, tmp_path):
    model = write_model(tmp_path, body, inputs := used_in(body), TRACT)
    assert_agree(by_netkiln(model, inputs), by_tract(model, inputs))


def test_pool_indices_sample_and_desample(tmp_path):
    """Neither engine runs these. An index counts within its window."""
    x = np.array([[1, 5, 2, 0], [3, 4, 9, 8]], np.float32)
    window = "size = [2, 2], stride = [2, 2]"
    body = f"y, at = max_pool_with_index(x, {window}); s = sample(-x, at, {window}); d = desample(y, at, {window});"
    model = write_model(tmp_path, body, {"x": x}, outputs="y, at, s, d")
    want = [[[5, 9]], [[1, 2]], [[-5, -9]], [[0, 5, 0, 0], [0, 0, 9, 0]]]
    assert [y.tolist() for y in by_netkiln(model, {"x": x})] == want


def test_convolution_with_a_mirrored_border(tmp_path):
    inputs = {"x": floats(1, 1, 7), "w": floats(1, 1, 3)}
    model = write_model(tmp_path, "y = conv(x, w, border = 'reflect');", inputs)
    want = np.correlate(np.pad(inputs["x"][0, 0], 1, "reflect"), inputs["w"][0, 0])
    assert_agree(by_netkiln(model, inputs), [want[None, None]])


def test_key_value_cache_is_an_optional_input_and_an_output(tmp_path):
    body = """y = tract_transformers_dyn_kv_cache(x, name = "past.key", axis = 1, datum_type = "f32",
        past_sequence_shape = [2, P], input_sequence_shape = [2, 3]);"""
    model, x = write_model(tmp_path, body, {"x": floats(2, 3)}, TRACT + "extension tract_symbol P;"), floats(2, 3)
    assert list(netkiln.load(model).outputs) == ["y", "past.key"]
    assert_agree(by_netkiln(model, {"x": x}), [x, x])
    assert_agree(by_netkiln(model, {"x": -x, "past.key": x}), [np.hstack([x, -x])] * 2)


@pytest.mark.parametrize("step", [1, -1, 2])
def test_scan_steps(step, tmp_path):
    fragment = """fragment body(piece: tensor<scalar>, total: tensor<scalar>) -> (next: tensor<scalar>)
        { next = add(mul(total, 0.5), piece); }"""
    body = f"""(y, last) = tract_core_scan(body = "body", scan = [("piece", x, 1, {step})], full = [],
        state = [("total", start, "next")], output = [("next", "full", 1, {step}), ("next", "last", 0, 1)]);"""
    inputs = {"x": floats(3, 6), "start": floats(3, abs(step))}
    model = write_model(tmp_path, body, inputs, TRACT + fragment, "y, last")
    assert_agree(by_netkiln(model, inputs), by_tract(model, inputs))


def test_quantised_product_in_tract(tmp_path):
    """There, graph.quant makes the inputs and the outputs integers."""
    rng = np.random.default_rng(0)
    body = "w = variable(shape = [4, 5], label = 'w'); y = matmul(x, w);"
    model = write_model(tmp_path, body, {"x": floats(3, 4)}, TRACT, w=rng.integers(0, 256, (4, 5), np.uint8))
    entry = (
        '"{}": zero_point_linear_quantize(zero_point = {}, scale = {}, bits = 8, signed = false, symmetric = false);\n'
    )
    rows = [("x", 0, 0.0625), ("w", 128, 0.03125), ("y", 100, 0.37)]
    (model / "graph.quant").write_text("".join(entry.format(*row) for row in rows))
    x = rng.integers(0, 256, (3, 4), np.uint8)
    w = np.frombuffer((model / "w.dat").read_bytes()[128:], np.uint8).reshape(4, 5)
    want = np.clip(np.round(x * 0.0625 @ ((w - 128.0) * 0.03125) / 0.37) + 100, 0, 255).astype(np.uint8)
    assert_agree(by_netkiln(model, {"x": x}), [want])


def test_codes_of_a_range_are_signed_in_tract(tmp_path):
    body = "w = variable(shape = [3], label = 'w'); real = tract_core_cast(w, to = 'f32'); y = add(x, real);"
    model = write_model(tmp_path, body, inputs := {"x": floats(3)}, TRACT, w=np.int8([-128, 0, 127]))
    (model / "graph.quant").write_text('"w": linear_quantize(max = 5.0, min = -0.25, bits = 8);')
    assert_agree(by_netkiln(model, inputs), by_tract(model, inputs))


@pytest.mark.parametrize(
    "name", ["convinteger_with_padding", "matmulinteger", "qlinearconv", "qlinearmatmul_3D_int8_float32"]
)
def test_integer_products_that_tract_writes(name, tmp_path):
    tract, case = pytest.importorskip("tract"), node_case(f"test_{name}")
    tract.nnef().write_model_to_dir(tract.onnx().load(str(case.path)).into_model(), str(tmp_path / "m"))
    assert_agree(by_netkiln(tmp_path / "m", case.inputs), list(case.outputs.values()))


def test_the_scales_of_a_bias_run_along_its_channels(tmp_path):
    body = "b = variable(shape = [1, 2], label = 'b'); y = x + b;"
    model = write_model(tmp_path, body, inputs := {"x": np.zeros((2, 2), np.float32)}, b=np.int32([[3, 5]]))
    entry = '"b": zero_point_linear_quantize(zero_point = 1, scale = {}, bits = 32, signed = true, symmetric = false);'
    (model / "graph.quant").write_text(entry.format([0.5, 2.0]))
    assert_agree(by_netkiln(model, inputs), [np.float32([[1, 8], [1, 8]])])
    (model / "graph.quant").write_text(entry.format([[0.5], [2.0]]))
    with pytest.raises(errors.ModelError, match="do not suit"):
        netkiln.load(model)


def test_a_scalar_variable_is_float32_whatever_its_file_holds(tmp_path):
    model = write_model(tmp_path, "w = variable(shape = [3], label = 'w'); y = x * w;", {"x": floats(3)}, w=np.ones(3))
    assert_agree(by_netkiln(model, {"x": floats(3)}), [floats(3)])


def test_weights_quantised_by_range_per_channel(tmp_path):
    codes = np.array([[0, 255], [51, 102]], np.uint8)
    body = "w = variable(shape = [2, 2], label = 'w'); y = x + w;"
    model = write_model(tmp_path, body, inputs := {"x": np.zeros((2, 2), np.float32)}, w=codes)
    (model / "graph.quant").write_text('"w": linear_quantize(min = [-1.0, 0.0], max = [1.0, 5.0], bits = 8);')
    assert_agree(by_netkiln(model, inputs), [np.array([[-1, 1], [1, 2]], np.float32)])


def test_all_unknown_operators_are_named_at_once(tmp_path):
    unused = "fragment idle(x: tensor<scalar>) -> (y: tensor<scalar>) { y = never_called(x); }"
    model = write_model(tmp_path, "a = first(x); y = second(a);", {"x": floats(2)}, unused)
    with pytest.raises(errors.UnsupportedError, match=r"not supported: first, second$"):
        netkiln.load(model)
