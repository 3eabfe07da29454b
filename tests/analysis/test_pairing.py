"""Tensors pair up across layouts and folds, and inside branches and loops, so that a planted fault is named."""

import subprocess
import sys
import zipfile

import numpy as np
import onnx
import pytest
from onnx import numpy_helper
from support.commands import command

import netkiln

RANDOM = np.random.default_rng(0)


def normal(*shape):
    return RANDOM.standard_normal(shape, np.float32) / np.float32(np.prod(shape[1:]) ** 0.5)


def saved(path, text, weights):
    """Each node is named after its output."""
    model = onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["": 17]> {text}')
    model.graph.initializer.extend(numpy_helper.from_array(x, name) for name, x in weights.items() if name in text)
    graphs = [model.graph]
    for graph in graphs:
        for node in graph.node:
            node.name = node.output[0]
            graphs += [attribute.g for attribute in node.attribute if attribute.HasField("g")]
    onnx.save(model, path)
    return path


def compare(*arguments, differs):
    return command("compare", *arguments, "--json", status=3 if differs else 0)


def makers(report):
    return {layer["name"] for layer in report["layers"] if layer["made"] > 1e-4}


def changed(weights, name):
    array = weights[name].copy()
    array.flat[1] += 0.5
    return weights | {name: array}


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


# Channels, height and width are all 4, so that no shape shows which layout a tensor has.
UNFOLDED = """g (float[1, 4, 4, 4] x) => (float[1, 3] y) {
    first = Transpose <perm = [0, 3, 1, 2]> (x)
    conv0 = Conv <pads = [1, 1, 1, 1]> (first, w0)
    norm0 = BatchNormalization (conv0, gamma, beta, mean, variance)
    swish = HardSwish (norm0)
    conv1 = Conv (swish, w1)
    bias1 = Add (conv1, b1)
    relu = Relu (bias1)
    doubled = Mul (relu, two)
    conv2 = Conv (doubled, w2)
    sum = Add (conv2, swish)
    flat = Flatten (sum)
    y = MatMul (flat, w3)
}"""
FOLDED = """g (float[1, 4, 4, 4] in) => (float[1, 3] out) {
    padded = Pad (in, border)
    a = Transpose <perm = [0, 3, 1, 2]> (padded)
    layer0 = Conv (a, v0, c0)
    b = Transpose <perm = [0, 2, 3, 1]> (layer0)
    gate = HardSigmoid <alpha = 0.16666667> (b)
    gated = Mul (b, gate)
    c = Transpose <perm = [0, 3, 1, 2]> (gated)
    layer1 = Conv (c, v1, c1)
    d = Transpose <perm = [0, 2, 3, 1]> (layer1)
    e = Relu (d)
    f = Transpose <perm = [0, 3, 1, 2]> (e)
    layer2 = Conv (f, v2)
    g = Transpose <perm = [0, 2, 3, 1]> (layer2)
    h = Add (g, gated)
    i = Flatten (h)
    out = MatMul (i, v3)
}"""
PLAIN = {"w0": normal(4, 4, 3, 3), "w1": normal(4, 4, 1, 1), "w2": normal(4, 4, 1, 1), "w3": normal(64, 3)}
PLAIN |= {"gamma": normal(4), "beta": normal(4), "mean": normal(4), "variance": normal(4) ** 2 + 1}
PLAIN |= {"b1": normal(4, 1, 1), "two": np.float32(2)}
GAIN = PLAIN["gamma"] / np.sqrt(PLAIN["variance"] + np.float32(1e-5))
CONVERTED = {
    "border": np.array([0, 1, 1, 0, 0, 1, 1, 0]),
    "v0": PLAIN["w0"] * GAIN[:, None, None, None],
    "c0": PLAIN["beta"] - PLAIN["mean"] * GAIN,
    "v1": PLAIN["w1"],
    "c1": PLAIN["b1"].ravel(),
    "v2": PLAIN["w2"] * 2,
    "v3": PLAIN["w3"].reshape(4, 16, 3).swapaxes(0, 1).reshape(64, 3),
}
UNREWRITTEN = ["--expected", "reference", "--actual", "reference"]


@pytest.mark.parametrize("ways", [UNREWRITTEN, []], ids=["reference", "compiled"])
def test_a_converted_model_agrees_in_every_product(ways):
    models = saved("a.onnx", UNFOLDED, PLAIN), saved("b.onnx", FOLDED, CONVERTED)
    report = compare(*models, *ways, differs=False)
    assert {"layer0", "gated", "layer1", "layer2", "h", "out"} <= {layer["name"] for layer in report["layers"]}
    compare(*reversed(models), *ways, differs=False)


@pytest.mark.parametrize(
    ("weights", "name", "twin"),
    [("v0", "layer0", "norm0"), ("c1", "layer1", "bias1"), ("v2", "layer2", "conv2"), ("v3", "out", "y")],
)
def test_a_fault_in_a_converted_model_is_named(weights, name, twin):
    models = saved("a.onnx", UNFOLDED, PLAIN), saved("b.onnx", FOLDED, changed(CONVERTED, weights))
    report = compare(*models, *UNREWRITTEN, differs=True)
    assert (report["first"]["name"], report["first"]["twin"], makers(report)) == (name, twin, {name})


def test_names_that_a_converter_has_shifted_do_not_mislead():
    text = """g (float[1, 4, 5, 6] x) => (float[1, 4, 5, 6] y) {{
        {0} = Conv (x, w1) {1} = Conv ({0}, w2) y = Relu ({1}) }}"""
    models = saved("a.onnx", text.format("c1", "c2"), PLAIN), saved("b.onnx", text.format("c0", "c1"), PLAIN)
    layers = compare(*models, *UNREWRITTEN, differs=False)["layers"]
    assert [(layer["name"], layer["twin"]) for layer in layers] == [("c0", "c1"), ("c1", "c2"), ("y", "y")]


def test_inputs_and_outputs_may_have_their_channels_elsewhere():
    first = "g (float[1, 4, 5, 6] x) => (float[1, 4, 5, 6] y) { y = Conv (x, w1) }"
    last = """g (float[1, 5, 6, 4] x) => (float[1, 5, 6, 4] y) {
        a = Transpose <perm = [0, 3, 1, 2]> (x)  b = Conv (a, w1)  y = Transpose <perm = [0, 2, 3, 1]> (b) }"""
    text = command("compare", saved("a.onnx", first, PLAIN), saved("b.onnx", last, PLAIN), *UNREWRITTEN)
    assert 'the output "y" is compared with its channels moved' in text


def test_shuffled_outputs_are_paired_by_what_they_hold():
    one = "g (float[3] x) => (float[3] a, float[3] b, float[1] c) { a = Sin (x)  b = Cos (x)  c = ReduceMax (x) }"
    other = "g (float[3] x) => (float[1] p, float[3] q, float[3] r) { p = ReduceMax (x)  q = Cos (x)  r = Sin (x) }"
    compare(saved("a.onnx", one, {}), saved("b.onnx", other, {}), *UNREWRITTEN, differs=False)


CONTROL = """g (float[2, 5] x, bool wanted, int64 count) => (float[2, 5] y, float[n, 2, 5] all) {
    y, all = If (wanted) <
        then_branch = t () => (float[2, 5] last, float[n, 2, 5] rows) {
            entry = MatMul (x, w_entry)
            last, rows = Loop (count, , entry) <body = b (int64 i, bool on, float[2, 5] h) =>
                                                          (bool again, float[2, 5] next, float[2, 5] row) {
                again = Identity (on)
                product = MatMul (h, w_loop)
                offset = Gather (offsets, i)
                moved = Add (product, offset)
                next = Tanh (moved)
                row = Neg (next)
            }>
        },
        else_branch = e () => (float[2, 5] other, float[1, 2, 5] one) {
            other = MatMul (x, w_other)
            one = Unsqueeze (other, zero)
        }>
}"""
INNER = {name: normal(5, 5) for name in ("w_entry", "w_loop", "w_other")}
INNER |= {"offsets": normal(8, 5), "zero": np.array([0])}


def compare_control(weights, wanted, count, *options, differs=True):
    np.savez("in.npz", x=normal(2, 5), wanted=wanted, count=count)
    models = saved("a.onnx", CONTROL, INNER), saved("b.onnx", CONTROL, weights)
    return compare(*models, "in.npz", *options, differs=differs)


@pytest.mark.parametrize(
    ("weights", "wanted", "name", "iteration"),
    [("w_entry", True, "entry", []), ("w_loop", True, "product", [0]), ("w_other", False, "other", [])],
)
def test_a_fault_in_a_body_is_named(weights, wanted, name, iteration):
    report = compare_control(changed(INNER, weights), wanted, 2, "--cut", "cut.onnx", "--html", "page.html")
    assert (report["first"]["name"], report["first"]["iteration"], makers(report)) == (name, iteration, {name})
    assert [node.op_type for node in onnx.load("cut.onnx").graph.node] == ["MatMul"]


def test_a_fault_in_a_late_iteration_is_named():
    offsets = INNER["offsets"].copy()
    offsets[6] += 1
    first = compare_control(INNER | {"offsets": offsets}, True, 8, *UNREWRITTEN)["first"]
    assert (first["name"], first["iteration"]) == ("moved", [6])


@pytest.mark.parametrize("count", [0, 3, 8])
def test_a_loop_that_is_written_out_gives_what_it_gave(count):
    from netkiln.analysis.compare.unrolling import unrolled
    from netkiln.reference import evaluate

    inputs = {"x": normal(2, 5), "wanted": np.array(True), "count": np.array(count)}
    h, rows = inputs["x"] @ INNER["w_entry"], np.zeros((count, 2, 5))
    for at in range(count):
        h = np.tanh(h @ INNER["w_loop"] + INNER["offsets"][at])
        rows[at] = -h
    got = evaluate(unrolled(netkiln.load(saved("a.onnx", CONTROL, INNER)), inputs, 3)[0], inputs)
    np.testing.assert_allclose(got["y"], h, atol=1e-5)
    np.testing.assert_allclose(got["all"], rows, atol=1e-5)


@pytest.mark.slow
def test_a_network_published_in_two_formats_pairs_in_every_convolution(tmp_path):
    download = [sys.executable, "-m", "pip", "download", "-qq", "--no-deps", "openwakeword==0.5.1"]
    subprocess.run(download, check=True)
    wheel = zipfile.ZipFile(next(tmp_path.glob("*.whl")))
    source, copy = (wheel.extract(f"openwakeword/resources/models/embedding_model.{end}") for end in ("onnx", "tflite"))
    layers = compare(source, copy, differs=False)["layers"]
    assert [layer["operator"] for layer in layers].count("conv") == 20
    for at in (0, 10, 19):
        model = onnx.load(source)
        node = [node for node in model.graph.node if node.op_type == "Conv"][at]
        (tensor,) = (tensor for tensor in model.graph.initializer if tensor.name == node.input[1])
        weights = changed({"w": numpy_helper.to_array(tensor)}, "w")["w"]
        tensor.CopyFrom(numpy_helper.from_array(weights, tensor.name))
        onnx.save(model, "bad.onnx")
        report = compare(copy, "bad.onnx", "--tolerance", 1e-4, differs=True)
        assert (report["first"]["name"], makers(report)) == (node.name, {node.name})
