import itertools
import json
import re
import shutil
from pathlib import Path

import numpy as np
import onnx.parser
import pytest
from support.graphs import awkward_graph, awkward_inputs, expected_awkward_outputs

import netkiln
from netkiln import build, ir, reference
from netkiln.ir.dtypes import BY_NAME

SAMPLE = Path(__file__).with_name("version1.json")


def stored(graph, folder):
    netkiln.save(graph, folder / "model.json")
    return netkiln.load(folder / "model.json")


def from_onnx(text, folder):
    onnx.save(onnx.parser.parse_model(text), folder / "model.onnx")
    return netkiln.load(folder / "model.onnx")


def without_serials(graph):
    return re.sub(r"\?\d+", "?", ir.show(graph, most=None))


def test_nothing_is_lost(tmp_path):
    graph = awkward_graph()
    again = stored(graph, tmp_path)
    assert without_serials(again) == without_serials(graph)
    assert (again.name, again.metadata, again.defaults) == ("awkward", {"author": "é"}, {"if": 2})
    np.testing.assert_equal(reference.evaluate(again, awkward_inputs()), expected_awkward_outputs())


def test_the_stored_sample_still_loads():
    np.testing.assert_equal(reference.evaluate(netkiln.load(SAMPLE), awkward_inputs()), expected_awkward_outputs())


@pytest.mark.parametrize("name", sorted(BY_NAME.keys() - {"str"}))
def test_every_element_type_keeps_its_bits(name, tmp_path):
    array = np.linspace(0.5, 1.9, 2000).astype(BY_NAME[name]).reshape(40, 50).T
    got = stored(build.trace(lambda: build.constant(array)), tmp_path).outputs["output"].constant()
    assert (got.dtype, got.shape, got.tobytes()) == (array.dtype, array.shape, array.tobytes())


def test_a_reused_dim_name_and_a_default_stay_free(tmp_path):
    text = """<ir_version: 9, opset_import: ["": 17]>
    g (float[n] a, float[n] b, float[1] c) => (float[m] y) <float[1] c = {5}> { y = Concat <axis = 0> (a, b, c) }"""
    model = netkiln.compile(stored(from_onnx(text, tmp_path), tmp_path))
    inputs = {"a": np.float32([1]), "b": np.float32([2, 3])}
    assert model.run(inputs)["y"].tolist() == [1, 2, 3, 5]
    assert model.run(inputs | {"c": np.float32([7])})["y"].tolist() == [1, 2, 3, 7]


def test_an_opaque_onnx_node_is_kept(tmp_path):
    text = """<ir_version: 9, opset_import: ["": 17, "my": 1]>
    g (float[2] x) => (float[2] y) { y = my.Mystery <level = 3> (x) }"""
    graph = from_onnx(text, tmp_path)
    assert stored(graph, tmp_path).outputs["y"].op == graph.outputs["y"].op


@pytest.fixture
def edited(tmp_path):
    def edit(old, new):
        shutil.copy(SAMPLE.with_suffix(".weights.safetensors"), tmp_path)
        assert old in SAMPLE.read_text()
        (tmp_path / "edited.json").write_text(SAMPLE.read_text().replace(old, new))
        return tmp_path / "edited.json"

    return edit


def test_an_unknown_operator_is_kept_but_not_compiled(edited, tmp_path):
    graph = netkiln.load(edited('"op": "relu", "fields": {}', '"op": "mystery", "fields": {"level": [3]}'))
    netkiln.save(graph, tmp_path / "again.json")
    assert '"op": "mystery", "fields": {"level": [3]}' in (tmp_path / "again.json").read_text()
    with pytest.raises(netkiln.Error, match="not supported: mystery"):
        netkiln.compile(graph)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"version": 1', '"version": 2', "format version is 2, .* upgrade"),
        ('"format": "netkiln"', '"model_type": "bert"', "not a netkiln model"),
        ('"nodes": [', '"nodes": ', "not valid JSON"),
        ("version1.weights", "../version1.weights", "outside the folder"),
        ("version1.weights", "missing", "cannot read"),
        ("version1.weights.safetensors", "edited.json", "weights file .* is damaged"),
        ('"array": "3d54', '"array": "0000', "belongs to another model"),
        ('"step": 2', '"step": "2; exit()"', "Slice.step cannot be"),
        ('"step": 2', '"stride": 2', "Slice has no field stride"),
        ('"shape": [12]', '"shape": [12000]', "damaged"),
        ('"inputs": [0]', '"inputs": [999]', "damaged"),
        ('"inputs": [6, 1]', '"inputs": [7, 1]', "damaged"),  # its own output
        pytest.param('"step": 2', '"step": ' + "[" * 100_000, "not valid JSON", id="nested"),
        ('"op": "relu"', '"op": "add"', "add takes 2 inputs"),
    ],
)
def test_a_bad_file_gets_one_message(edited, old, new, message):
    with pytest.raises(netkiln.Error, match=f"(?s)edited.json.*{message}"):
        netkiln.load(edited(old, new))


def test_a_formula_cannot_double_without_end(edited):
    last = '{"sum": [[1, {"size": 0}], [1, {"size": 10}]]}'
    squares = "".join(f', {{"sum": [[{{"size": {at}}}, {{"size": {at}}}]]}}' for at in range(11, 80))
    for first in (last, '{"sum": [[3]]}'):
        with pytest.raises(netkiln.Error, match=r"too long|cannot be"):
            netkiln.load(edited(last, first + squares))


def test_a_byte_order_mark_and_crlf_are_read(edited):
    path = edited("\n", "\r\n")
    path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes())
    assert json.loads(path.read_bytes())["graph"]["name"] == netkiln.load(path).name


@pytest.mark.parametrize("done", range(4))
def test_an_interrupted_save_never_pairs_one_models_graph_with_anothers_weights(tmp_path, monkeypatch, done):
    def save(function):
        netkiln.save(netkiln.build.trace(function, x="f32[99]"), path)

    def answer():
        return reference.evaluate(netkiln.load(path), {"x": np.ones(99, np.float32)})["output"][0]

    def interruptible(rename):
        def renamed(*arguments):
            if next(turns) == done:
                assert not path.exists() or answer() == 3
                raise KeyboardInterrupt
            return rename(*arguments)

        return renamed

    path, turns = tmp_path / "model.json", itertools.count()
    save(lambda x: x + np.full(99, 2, np.float32))
    for name in ("rename", "replace"):
        monkeypatch.setattr(Path, name, interruptible(getattr(Path, name)))
    with pytest.raises(KeyboardInterrupt):
        save(lambda x: x * np.full(99, 7, np.float32))
    assert answer() == 3
