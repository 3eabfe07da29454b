"""Damaged and unsupported models get a message."""

import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from support.downloads import as_download

import netkiln
from netkiln.formats.coreml import nesting
from netkiln.formats.coreml.schema import MODEL
from netkiln.reference import evaluate

CASES = Path(__file__).parent / "cases"
MODEL_FILE, WEIGHTS = "Data/com.apple.CoreML/model.mlmodel", "Data/com.apple.CoreML/weights/weight.bin"


@pytest.fixture
def package(tmp_path):
    return shutil.copytree(CASES / "torch_cnn_blob_weights/model.mlpackage", tmp_path / "model.mlpackage")


def cut(file):
    file.write_bytes(file.read_bytes()[:300])


def move_model(package):
    manifest = json.loads((package / "Manifest.json").read_text())
    manifest["itemInfoEntries"][manifest["rootModelIdentifier"]]["path"] = "../../other.mlmodel"
    (package / "Manifest.json").write_text(json.dumps(manifest))


def linking_out(name):
    def link(package):
        outside = (package / name).rename(package.parent / "outside")
        (package / name).symlink_to(outside)

    return link


def claim_more_weights(package):
    content = bytearray((package / WEIGHTS).read_bytes())
    content[72:80] = (2**40).to_bytes(8, "little")  # the size in the first record
    (package / WEIGHTS).write_bytes(content)


def editing(change):
    def edit(package):
        model = MODEL.Model.FromString((package / MODEL_FILE).read_bytes())
        (block,) = model.mlProgram.functions["main"].block_specializations.values()
        change(model, block.operations)
        (package / MODEL_FILE).write_bytes(model.SerializeToString())

    return edit


def first(operations, kind):
    return next(op for op in operations if op.type == kind)


def first_blob(operations):
    return next(op.attributes["val"] for op in operations if op.attributes["val"].HasField("blobFileValue"))


def make_cycle(model, operations):
    first(operations, "conv").inputs["x"].arguments[0].name = operations[-1].outputs[0].name


def rename_two(model, operations):
    operations[-1].type, operations[-2].type = "warp", "custom_layer"


DAMAGE = {
    "Manifest.json is damaged": lambda package: (package / "Manifest.json").write_text("[]"),
    'other.mlmodel" lies outside': move_model,
    'model.mlmodel" leads outside': linking_out("Data"),
    'weight.bin" leads outside': linking_out(WEIGHTS),
    "damaged at offset 64": claim_more_weights,
    r'\(conv\): ".*" is not defined': editing(make_cycle),
    "netkiln.interface is damaged": editing(
        lambda model, _: model.description.metadata.userDefined.update({"netkiln.interface": "[" * 100_000})
    ),
    "not a Core ML model": lambda package: cut(package / MODEL_FILE),
    'weight.bin" is cut short': lambda package: cut(package / WEIGHTS),
    "cannot read .*weight.bin": lambda package: (package / WEIGHTS).unlink(),
    'other.bin" lies outside': editing(
        lambda _, ops: setattr(first_blob(ops).blobFileValue, "fileName", "@model_path/../other.bin")
    ),
    "bytes are not a tensor": editing(
        lambda _, ops: setattr(first_blob(ops).type.tensorType.dimensions[0].constant, "size", 2**40)
    ),
    "not supported: custom_layer, warp": editing(rename_two),
    r'\(conv\): the parameter "weight" is missing': editing(lambda _, ops: first(ops, "conv").inputs.pop("weight")),
    '"nowhere" is not defined': editing(
        lambda _, ops: setattr(first(ops, "conv").inputs["x"].arguments[0], "name", "nowhere")
    ),
    "a glmRegressor model is not supported": editing(lambda model, _: model.glmRegressor.SetInParent()),
    "of version 2": editing(
        lambda model, _: model.description.metadata.userDefined.update({"netkiln.interface": '{"version": 2}'})
    ),
}


@pytest.mark.parametrize("message", DAMAGE)
def test_the_message_names_the_file_and_the_cause(message, package):
    DAMAGE[message](package)
    with pytest.raises(netkiln.Error, match=f"model.mlpackage: .*{message}"):
        netkiln.load(package)


def assert_runs(path):
    case = CASES / "torch_cnn_blob_weights"
    outputs = evaluate(netkiln.load(path), dict(np.load(case / "inputs.npz")))
    for name, expected in np.load(case / "outputs.npz").items():
        np.testing.assert_allclose(outputs[name], expected, 1e-3, 1e-5)


def test_a_download_cache_of_links_loads(package, tmp_path):
    assert_runs(snapshot := as_download(package, tmp_path))
    assert_runs(snapshot / MODEL_FILE)


def test_crlf_a_byte_order_mark_and_paths_beyond_ascii(package):
    manifest = (package / "Manifest.json").read_text().replace("model.mlmodel", "modèle.mlmodel")
    (package / "Manifest.json").write_text(manifest, "utf-8-sig", newline="\r\n")
    (package / MODEL_FILE).rename((package / MODEL_FILE).with_name("modèle.mlmodel"))
    assert_runs(package.rename(package.with_name("模型.mlpackage")))


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="there are no named pipes")
def test_a_pipe_is_not_waited_for(package):
    (package / WEIGHTS).unlink()
    os.mkfifo(package / WEIGHTS)
    with pytest.raises(netkiln.Error, match="it is a pipe"):
        netkiln.load(package)


def nested(depth, kind, inner):
    """A network of loops or branches, each of which holds the next in its `inner` network."""
    model = MODEL.Model()
    for features in (model.description.input, model.description.output):
        array = features.add(name="x").type.multiArrayType
        array.dataType, array.shape[:] = array.FLOAT32, [1]
    network = model.neuralNetwork
    for _ in range(depth):
        network = getattr(getattr(network.layers.add(input=["x"]), kind), inner)
    network.SetInParent()
    return model.SerializeToString()


@pytest.mark.parametrize(
    ("depth", "kind", "inner", "message"),
    [
        (25, "branch", "ifBranch", "nest more than 24"),
        (200, "loop", "bodyNetwork", "nests too deep"),
        (8, "loop", "conditionNetwork", "expand to more than"),
    ],
)
def test_what_nests_too_far_is_refused(depth, kind, inner, message, tmp_path, monkeypatch):
    monkeypatch.setattr(nesting, "BASE_READINGS", 0)
    (tmp_path / "m.mlmodel").write_bytes(nested(depth, kind, inner))
    with pytest.raises(netkiln.Error, match=message):
        netkiln.load(tmp_path / "m.mlmodel")


def test_a_package_of_the_first_metadata_version_keeps_its_interface():
    graph = netkiln.load(Path(__file__).parent / "version_1.mlpackage")
    assert {name: str(x.type) for name, x in (graph.inputs | graph.outputs).items()} == {
        "token ids": "i64[n]",
        "state": "bool[]",
    }
