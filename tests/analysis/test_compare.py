import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper
from support.commands import command

import netkiln
from netkiln import build

ZOO = Path(os.environ.get("NETKILN_ZOO", "zoo"))
ODD = '</script><img src=x onerror="document.title=1">'
RANDOM = np.random.default_rng(0)
WEIGHTS = [RANDOM.standard_normal((19, 19), np.float32) / 4 for _ in range(3)]
X = RANDOM.standard_normal((5, 19), np.float32)


def network(path, gain=1.0, names="abc"):
    """Three products with tanh between them. The gain is a fault in the second."""
    nodes, x = [], "x"
    for name in names:
        nodes.append(helper.make_node("MatMul", [x, f"{name}.w"], [f"{name}.product"], name=name))
        nodes.append(helper.make_node("Tanh", [f"{name}.product"], [x := f"{name}.y"], name=f"{name}.tanh"))
    arrays = zip(names, [WEIGHTS[0], WEIGHTS[1] * np.float32(gain), WEIGHTS[2]], strict=True)
    ends = ([helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, ["n", 19])] for name in ("x", x))
    graph = helper.make_graph(nodes, "g", *ends, [numpy_helper.from_array(w, f"{name}.w") for name, w in arrays])
    onnx.save(helper.make_model(graph, ir_version=9, opset_imports=[helper.make_opsetid("", 17)]), path)
    return path


def forward(gain):
    first = np.tanh(X.astype(np.float64) @ WEIGHTS[0])
    return np.tanh(first @ WEIGHTS[1] * gain) @ WEIGHTS[2]


@pytest.fixture(autouse=True)
def good_model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("x.npy", X)
    network("good.onnx")


def compare(*arguments, differs=True):
    return command("compare", *arguments, status=3 if differs else 0)


def test_a_fault_is_named_and_told_from_what_it_causes():
    report = compare("good.onnx", network("bad.onnx", 1.1), "x.npy", "--json")
    layers = {layer["name"]: layer for layer in report["layers"]}
    assert (report["first"]["name"], layers["a"]["error"]) == ("b", 0)
    assert [layers["b"][key] for key in ("made", "inherited", "snr", "cosine")] == pytest.approx(
        [0.1, 0, 20, 1], abs=1e-4
    )
    good, bad = forward(1), forward(1.1)
    assert layers["c"]["made"] < 1e-6
    assert layers["c"]["inherited"] == pytest.approx(np.linalg.norm(bad - good) / np.linalg.norm(good), rel=1e-4)
    assert layers["c"]["worst"] == pytest.approx(abs(bad - good).max(), rel=1e-4)


def test_the_tolerance_sets_the_exit_status():
    text = compare("good.onnx", network("bad.onnx", 1.1), "--tolerance", 0.5, differs=False)
    assert '"b" (mat_mul) makes the most error' in text


def test_nan_differs_whatever_the_tolerance():
    text = compare("good.onnx", network("bad.onnx", np.nan), "--tolerance", 1e9, "--html", "p.html")
    assert 'differs is "b"' in text


def test_layers_with_other_names_are_aligned_by_their_places():
    report = compare("good.onnx", network("bad.onnx", 1.1, "pqr"), "--json")
    assert (report["first"]["name"], len(report["layers"])) == ("q", 6)


@pytest.mark.parametrize("suffix", ["json", "nnef"])
def test_another_format_is_aligned(suffix):
    netkiln.save(netkiln.load(network("bad.onnx", 1.1)), f"bad.{suffix}")
    report = compare(f"bad.{suffix}", "good.onnx", "--json")
    assert (report["first"]["name"], len(report["layers"])) == ("b", 6)


@pytest.mark.parametrize(("way", "agrees"), [("compiled", True), ("onnxruntime", True), ("quantized", False)])
def test_one_model_runs_in_two_ways(way, agrees):
    report = compare("good.onnx", "x.npy", "--actual", way, "--json", differs=not agrees)
    assert (report["agrees"], len(report["layers"])) == (agrees, 6)
    assert all(layer["made"] < (1e-5 if agrees else 0.05) for layer in report["layers"])


def test_in_bf16_only_the_products_make_errors():
    report = compare("good.onnx", "x.npy", "--actual", "bf16", "--tolerance", 1e-4, "--json")
    assert [layer["name"] for layer in report["layers"] if layer["made"] > 1e-5] == ["a", "b", "c"]
    assert max(layer["made"] for layer in report["layers"]) < 2**-8


def test_onnx_runtime_is_given_the_expected_tensors_too():
    report = compare("good.onnx", network("bad.onnx", 1.1), "--actual", "onnxruntime", "--json")
    assert [layer["name"] for layer in report["layers"] if layer["made"] > 1e-5] == ["b"]


def test_the_cut_layer_reproduces_the_fault():
    compare("good.onnx", network("bad.onnx", 1.1), "x.npy", "--cut", "cut.onnx")
    assert [node.op_type for node in onnx.load("cut.onnx").graph.node] == ["MatMul"]
    got = netkiln.compile("cut.onnx").run(dict(np.load("cut.inputs.npz")))["output"]
    expected = np.tanh(X.astype(np.float64) @ WEIGHTS[0]) @ WEIGHTS[1]
    np.testing.assert_allclose(np.load("cut.outputs.npz")["output"], expected, atol=1e-5)
    np.testing.assert_allclose(got, 1.1 * expected, atol=1e-5)


def test_any_layer_can_be_cut_by_name():
    compare("good.onnx", "--cut", "cut.json", "--layer", "c.tanh", differs=False)
    assert [node.op.name for node in netkiln.load("cut.json").nodes] == ["tanh"]
    text = command("compare", "good.onnx", "--cut", "cut.json", "--layer", "z", status=1)
    assert text == 'error: the two sides share no layer called "z"\n'


PAGES = {
    "compare": ["compare", "good.onnx", "odd.onnx"],
    "inspect": ["inspect", "odd.onnx"],
    "bench": ["bench", "odd.onnx", "--profile", "--seconds", 0.01],
}


def page(kind):
    network("odd.onnx", 1.1, ["a", ODD, "c"])
    command(*PAGES[kind], "--html", "page.html", status=3 if kind == "compare" else 0)
    return Path("page.html").read_text()


@pytest.mark.parametrize("kind", PAGES)
def test_the_page_is_self_contained_and_holds_names_as_data(kind):
    text = page(kind)
    assert "<img" not in text
    assert not re.search(r"<(script|link)[^>]*(src|href)=", text)
    boxes = json.loads(re.search(r'type="application/json">(.*?)</script>', text)[1])["boxes"]
    at = [box["name"] for box in boxes].index(ODD)
    assert boxes[at]["sources"] == [at - 1]


@pytest.mark.slow
@pytest.mark.parametrize("kind", PAGES)
def test_the_page_works_in_a_browser(kind):
    focus_last = '<script>[...document.querySelectorAll(".box")].at(-1).dispatchEvent(new Event("focus"))</script>'
    Path("page.html").write_text(page(kind) + focus_last)
    flags = ["--headless", "--no-sandbox", "--disable-background-networking", "--user-data-dir=profile", "--dump-dom"]
    browser = shutil.which("chromium") or pytest.skip("needs chromium")
    dom = subprocess.run(
        [browser, *flags, Path("page.html").absolute().as_uri()], capture_output=True, text=True
    ).stdout
    assert len(re.findall(r'<g class="box', dom)) == (6 if kind == "compare" else 7)
    assert dom.count('<svg class="histogram"') == (2 if kind == "compare" else 0)
    assert re.search(r'id="details"[^>]*><h2>c\.tanh</h2>', dom)
    assert "&lt;img src=x" in dom
    assert "<img" not in dom


def normal(*shape):
    return RANDOM.standard_normal(shape, np.float32) / np.float32(np.prod(shape) ** 0.25)


def residual_network(x):
    for _ in range(3):
        y = x
        for _ in range(2):
            y = build.Relu()(build.Conv((1, 1), (1, 1), ((1, 1), (1, 1)))(y, normal(8, 8, 3, 3), normal(8)))
        x = x + y
    return x.sum((2, 3)) @ normal(8, 5)


def transformer(x):
    """With attention spelled out, as exporters write it."""
    q, k, v = ((x @ normal(16, 16) + normal(16)).reshape(*x.shape[:2], 2, 8).swapaxes(1, 2) for _ in range(3))
    attended = (build.Softmax((3,))(q @ k.swapaxes(2, 3) * 0.35) @ v).swapaxes(1, 2).reshape(*x.shape)
    x = build.LayerNorm((2,))(x + attended @ normal(16, 16), normal(16) + 1)
    return build.LayerNorm((2,))(x + build.Gelu()(x @ normal(16, 24)) @ normal(24, 16), normal(16) + 1)


def assert_a_planted_fault_is_named(source, operator, position, *inputs):
    model = onnx.load(source)
    weights = {tensor.name: tensor for tensor in model.graph.initializer}
    node = [node for node in model.graph.node if node.op_type == operator and node.input[1] in weights][position]
    array = numpy_helper.to_array(weights[node.input[1]]).copy()
    array[3] *= -1
    weights[node.input[1]].CopyFrom(numpy_helper.from_array(array, node.input[1]))
    onnx.save(model, "bad.onnx")
    report = compare(source, "bad.onnx", *inputs, "--json", "--html", "page.html")
    assert report["first"]["name"] == (name := node.name or node.output[0])
    assert [layer["name"] for layer in report["layers"] if layer["made"] > 1e-5] == [name]


@pytest.mark.parametrize(
    ("function", "type", "operator", "position"),
    [(residual_network, "f32[n, 8, 6, 6]", "Conv", 3), (transformer, "f32[n, tokens, 16]", "MatMul", 1)],
)
def test_a_fault_planted_in_a_small_network_is_named(function, type, operator, position):
    netkiln.save(build.trace(function, x=type), "small.onnx", opset=17)
    assert_a_planted_fault_is_named("small.onnx", operator, position)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "operator"), [("resnet50", "Conv"), ("minilm", "MatMul")])
def test_a_fault_planted_in_a_real_model_is_named(name, operator):
    if not (source := ZOO / name / "model.onnx").exists():
        pytest.skip("needs NETKILN_ZOO")
    assert_a_planted_fault_is_named(source, operator, 20, ZOO / name / "main.npz")
