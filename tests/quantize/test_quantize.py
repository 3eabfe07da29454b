"""`quantize`: what it writes, how accurate that is, and its parameter file."""

import json
from pathlib import Path

import numpy as np
import onnx
import pytest
from support.onnx_cases import ENGINES

import netkiln
from netkiln import ir
from netkiln.build import named, trace
from netkiln.ops.activations import Relu
from netkiln.ops.convolution import Conv, ConvTranspose
from netkiln.ops.pooling import MaxPool
from netkiln.quantize import Parameters, quantize
from netkiln.quantize.statistics import Histogram
from netkiln.reference import evaluate

f32 = np.float32
STORED = Path(__file__).with_name("parameters_v1.json")


def normal(seed, *shape):
    return np.random.default_rng(seed).standard_normal(shape, f32)


def conv_net():
    def network(x):
        same = Conv((1, 1), (1, 1), ((1, 1), (1, 1)))
        stem = named("stem", Relu()(same(x, normal(1, 6, 3, 3, 3) / 5, normal(2, 6))))
        pooled = named("pooled", MaxPool((2, 2), (2, 2), (1, 1), ((0, 0), (0, 0)))(stem))
        branch = named("branch", same.replace(groups=2)(pooled, normal(3, 6, 3, 3, 3) / 5))
        grown = named(
            "grown", ConvTranspose((2, 2), (1, 1), ((0, 0), (0, 0)))(Relu()(branch + pooled), normal(4, 6, 2, 2, 2))
        )
        return grown.reshape(-1, 128) @ normal(5, 128, 10)

    return trace(network, x="f32[n, 3, 8, 8]")


def perceptron(*matrices):
    def network(x):
        for at, matrix in enumerate(matrices):
            x = named(f"layer{at}", x @ matrix)
        return {f"layer{len(matrices) - 1}": x}

    return trace(network, x=f"f32[n, {len(matrices[0])}]")


def decibels(got, want):
    return 10 * np.log10(np.sum(np.square(want, dtype=float)) / np.sum(np.square(got - want, dtype=float)))


def only(outputs):
    (y,) = outputs.values()
    return y


def unsaturated_onnxruntime(path, inputs):
    """Without VNNI its products of unsigned by signed bytes saturate, so MatMulInteger's weights are made unsigned."""
    model = onnx.load(path)
    for product in [node for node in model.graph.node if node.op_type == "MatMulInteger"]:
        weights = next(tensor for tensor in model.graph.initializer if tensor.name == product.input[1])
        shifted = (onnx.numpy_helper.to_array(weights).astype(int) + 128).astype(np.uint8)
        weights.CopyFrom(onnx.numpy_helper.from_array(shifted, weights.name))
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.uint8(128), f"{weights.name} zero"))
        assert len(product.input) == 3
        product.input.append(f"{weights.name} zero")
    return only(ENGINES["onnxruntime"](model.SerializeToString(), inputs))


IMAGES = [normal(seed, 2, 3, 8, 8) for seed in range(10, 16)]


@pytest.mark.parametrize(
    ("options", "least", "operator"),
    [
        ({}, 28, "QuantizeLinear"),
        ({"tune": False}, 28, "QuantizeLinear"),
        ({"ranges": "minmax", "per_channel": False, "bias_correction": False}, 28, "QuantizeLinear"),
        ({"ranges": "percentile"}, 28, "QuantizeLinear"),
        ({"mode": "dynamic"}, 30, "MatMulInteger"),
        ({"mode": "weights"}, 38, "DequantizeLinear"),
        ({"mode": "weights", "weight_bits": 4, "group_size": 48}, 18, "DequantizeLinear"),
    ],
)
def test_the_result_is_standard_onnx_that_stays_close(tmp_path, options, least, operator):
    result = quantize(conv_net(), iter(IMAGES), **options)
    netkiln.save(result.graph, path := tmp_path / "model.onnx")
    onnx.checker.check_model(path, full_check=True)
    model = onnx.load(path)
    assert {node.domain for node in model.graph.node} == {""}
    assert operator in {node.op_type for node in model.graph.node}
    floats = [t.dims for t in model.graph.initializer if t.data_type == onnx.TensorProto.FLOAT]
    assert all(np.prod(dims) <= 40 or np.prod(dims) == max(dims) for dims in floats)  # scales, biases and gains
    inputs = {"x": np.concatenate(IMAGES)}
    theirs, ours = unsaturated_onnxruntime(path, inputs), only(netkiln.compile(path).run(inputs))
    measured = decibels(theirs, only(evaluate(conv_net(), inputs)))
    assert measured > least
    assert result.snr == pytest.approx(measured, abs=2)
    assert np.linalg.norm(ours - theirs) < 0.005 * np.linalg.norm(theirs)


def test_a_channel_with_vanishing_weights_still_has_an_integer_bias():
    weights = normal(0, 2, 3, 1) * f32([1, 1e-12])[:, None, None]
    graph = trace(lambda x: Conv((1,), (1,), ((0, 0),))(x, weights, f32([0, 3])), x="f32[1, 3, 5]")
    quantized = quantize(graph, x := normal(1, 1, 3, 5)).graph
    assert quantized.outputs["output"].node.inputs[2].node.inputs[0].dtype == ir.I32
    np.testing.assert_allclose(only(evaluate(quantized, {"x": x}))[0, 1], 3, rtol=1e-6)


def test_an_embedding_is_looked_up_as_bytes(tmp_path):
    table, ids = normal(0, 50, 40), np.array([[3, -1, 7]])
    result = quantize(trace(lambda ids: ir.take(table, ids), ids="i64[1, n]"), mode="weights")
    netkiln.save(result.graph, path := tmp_path / "model.onnx")
    assert path.stat().st_size < table.nbytes / 2
    assert decibels(only(ENGINES["onnxruntime"](path, {"ids": ids})), table[ids]) > 40


def test_four_bit_scales_beat_scaling_by_the_largest_weight():
    matrix = normal(0, 64, 24)
    rounded = only(
        evaluate(quantize(perceptron(matrix), mode="weights", weight_bits=4).graph, {"x": np.eye(64, dtype=f32)})
    )
    groups = matrix.reshape(2, 32, 24)
    scales = np.abs(groups).max(1, keepdims=True) / 7
    assert decibels(rounded, matrix) > decibels(np.rint(groups / scales) * scales, groups) + 1


@pytest.mark.parametrize("network", ["matrix", "convolution"])
def test_bias_correction_removes_the_mean_error(network):
    if network == "matrix":
        graph, x = perceptron(normal(0, 32, 6)), normal(1, 500, 32) + 5 * normal(2, 32)
    else:
        conv = Conv((1,), (1,), ((0, 0),), 2)
        graph, x = (
            trace(lambda x: conv(x, normal(0, 6, 4, 3)), x="f32[n, 8, 3]"),
            normal(1, 2000, 8, 3) + 5 * normal(2, 8, 1),
        )
    errors = []
    for corrects in (False, True):
        quantized = quantize(graph, x, mode="weights", bias_correction=corrects).graph
        errors.append(np.abs((only(evaluate(quantized, {"x": x})) - only(evaluate(graph, {"x": x}))).mean(0)).max())
    assert errors[1] < errors[0] / 50


def test_ranges_are_found_from_a_stream_that_grows():
    parts = [np.random.default_rng(seed).laplace(0, width, 100_000) for seed, width in enumerate((0.01, 1, 1.5))]
    histogram, values = Histogram(), np.concatenate(parts)
    for part in parts:
        histogram.add(part)
    assert histogram.range("minmax", 100, 15) == (values.min(), values.max())
    assert histogram.range("percentile", 99, 15) == pytest.approx(np.percentile(values, [1, 99]), abs=0.02)

    def error(low, high):
        clipped = values - np.clip(values, low, high)
        return np.where(clipped == 0, ((high - low) / 15) ** 2 / 12, clipped**2).mean()

    assert error(*histogram.range("mse", 100, 15)) < 1.01 * min(error(-end, end) for end in np.linspace(1, 15, 57))


def test_only_the_layer_that_loses_accuracy_is_widened():
    gains = np.where(np.arange(16) == 0, 300, 1).astype(f32)
    graph = perceptron(
        normal(0, 16, 16), normal(1, 16, 16) * gains, normal(2, 16, 16) / gains[:, None], normal(3, 16, 16)
    )
    data = normal(4, 200, 16)
    assert quantize(graph, data, tune=False).snr < 15
    result = quantize(graph, data, min_snr=25, tune=False)
    assert result.widened == ["layer2"]
    assert decibels(only(evaluate(result.graph, {"x": data})), only(evaluate(graph, {"x": data}))) >= 25


def test_four_bit_layers_widen_to_eight_when_that_is_enough():
    graph = perceptron(normal(0, 32, 32), normal(1, 32, 32))
    result = quantize(graph, normal(2, 50, 32), mode="weights", weight_bits=4, min_snr=35)
    assert result.snr >= 35
    assert [layer.weights for layer in result.parameters.layers.values()] == ["i8", "i8"]


def test_a_convolutional_network_reaches_a_high_target():
    result = quantize(conv_net(), IMAGES, min_snr=44)
    assert result.snr >= 44
    assert 0 < len(result.widened) < len(result.parameters.layers)


@pytest.mark.parametrize("options", [{}, {"mode": "weights", "weight_bits": 4}])
def test_a_parameter_file_gives_the_same_model_without_the_data(tmp_path, options):
    first = quantize(conv_net(), IMAGES, **options)
    first.parameters.save(path := tmp_path / "parameters.json")
    path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))
    second = quantize(conv_net(), parameters=path)
    np.testing.assert_array_equal(*(only(evaluate(result.graph, {"x": IMAGES[0]})) for result in (first, second)))


def test_the_stored_parameter_file_keeps_its_meaning():
    matrices = f32([[1.0, -0.52], [0.26, 0.9]]), f32([[0.7], [-0.3]])
    x = f32([[0.52, -1.3], [40, 0.2]])
    rounded_x = (np.clip(np.rint(x / 0.1) + 128, 0, 255) - 128) * 0.1
    rounded_weights = np.array([[1.0, -0.5], [0.3, 1.0]])
    first = rounded_x @ rounded_weights + np.array([1, 2]) @ (matrices[0] - rounded_weights)
    got = evaluate(quantize(perceptron(*matrices), parameters=STORED).graph, {"x": x})["layer1"]
    np.testing.assert_allclose(got, first @ matrices[1], rtol=1e-5)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda content: content.update(version=3), "version: Input should be 1 or 2"),
        (lambda content: content.pop("version"), 'it has no "version"'),
        (lambda content: content["tensors"]["x"].update(scale=0), "tensors: x: scale"),
        (lambda content: content["tensors"]["x"].update(zero_point=300), "300 does not fit u8"),
        (lambda content: content["layers"]["layer0"].update(weight="i8"), "layer0: weight: Extra"),
        (lambda content: content["layers"]["layer0"].update(scales=[1]), "needs 2 scales"),
        (lambda content: content["layers"].update(other={}), 'no layer called "other"'),
    ],
)
def test_a_bad_parameter_file_is_named_with_its_fault(tmp_path, edit, message):
    edit(content := json.loads(STORED.read_text()))
    (path := tmp_path / "edited.json").write_text(json.dumps(content))
    with pytest.raises(netkiln.Error, match=f"edited.json.*{message}"):
        quantize(perceptron(normal(0, 2, 2), normal(1, 2, 1)), parameters=path)


def test_an_activation_can_be_edited_to_sixteen_bits():
    graph, x = perceptron(np.eye(4, dtype=f32)), normal(0, 50, 4)
    edited = {"tensors": {"x": {"dtype": "i16", "scale": 2**-12}}, "layers": {"layer0": {"input": "static"}}}
    got = only(evaluate(quantize(graph, parameters=Parameters(**edited)).graph, {"x": x}))
    np.testing.assert_array_equal(got, np.rint(x * 2**12) / 2**12)


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (lambda path: None, "data: the folder holds no .npy or .npz file"),
        (lambda path: np.save(path, f32([[0, 1], [np.nan, 2]])), r'b.npy: the input "x" holds NaN, first at \[1, 0\]'),
        (lambda path: np.save(path, f32([[0, np.inf]])), 'b.npy: it makes the tensor "x" infinite'),
        (lambda path: np.save(path, f32([1, 2])), r'b.npy: the input "x" must be f32\[n, 2\], not float32\[2\]'),
        (lambda path: np.save(path, np.uint8([[1, 2]])), "b.npy: .* not uint8"),
        (lambda path: np.save(path, np.zeros((0, 2), f32)), "b.npy: .*no numbers"),
        (lambda path: np.savez(path, image=f32([[1, 2]])), r"b.npy.npz: it holds \['image'\], but .* \['x'\]"),
        (lambda path: path.write_bytes(b""), "b.npy: this is not a .npy or .npz file"),
        (lambda path: np.save(path, np.array([{}])), "b.npy: this is not a .npy or .npz file of numbers"),
    ],
)
def test_bad_calibration_data_is_named(tmp_path, write, message):
    (folder := tmp_path / "data").mkdir()
    write(folder / "b.npy")
    with pytest.raises(netkiln.Error, match=message):
        quantize(perceptron(normal(0, 2, 2)), folder)


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        (iter(()), {}, "empty"),
        (None, {}, "needs calibration data"),
        (None, {"mode": "dynamic", "min_snr": 30}, "needs calibration data"),
        (IMAGES, {"weight_bits": 4}, 'or 4 in the mode "weights"'),
        ([IMAGES[0], IMAGES[1][0]], {}, "sample 2"),
    ],
)
def test_bad_arguments_are_explained(data, options, message):
    with pytest.raises(netkiln.Error, match=message):
        quantize(conv_net(), data, **options)
