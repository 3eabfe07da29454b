"""Reading .pt2 files needs no PyTorch. sample.pt2 is a linear layer and an in-place ReLU, for batches of up to 8."""

import json
import pickle
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest

import netkiln

SAMPLE = Path(__file__).with_name("sample.pt2")


def edited(folder, member, edit):
    with zipfile.ZipFile(SAMPLE) as source, zipfile.ZipFile(path := folder / "model.pt2", "w") as changed:
        for name in source.namelist():
            content = source.read(name)
            if name.endswith(member):
                edit(document := json.loads(content))
                content = json.dumps(document)
            changed.writestr(name, content)
    return path


def test_the_sample_runs_at_any_size_in_its_range():
    model, weight = netkiln.compile(SAMPLE), np.arange(6).reshape(3, 2) - 2
    for batch in (1, 7):
        x = np.random.default_rng(batch).standard_normal((batch, 3), np.float32)
        outputs = model.run({"x": x})
        assert list(outputs) == ["scores", "mean"]
        np.testing.assert_allclose(outputs["scores"], np.maximum(x @ weight + [0.5, -0.5], 0), atol=1e-6)
        np.testing.assert_allclose(outputs["mean"], x.mean(0), atol=1e-6)
    with pytest.raises(netkiln.Error, match="<= 8"):
        model.run({"x": np.zeros((9, 3), np.float32)})


def test_pickles_are_refused(tmp_path):
    (tmp_path / "plain.pth").write_bytes(pickle.dumps({}))
    with zipfile.ZipFile(tmp_path / "zipped.pt", "w") as archive:
        archive.writestr("archive/data.pkl", pickle.dumps({}))
    weights = edited(tmp_path, "weights_config.json", lambda d: d["config"]["linear.bias"].update(use_pickle=True))
    for path in (tmp_path / "plain.pth", tmp_path / "zipped.pt", weights):
        with pytest.raises(netkiln.Error, match="pickled"):
            netkiln.load(path)


def test_a_guard_is_not_run(tmp_path):
    marker = tmp_path / "marker"
    path = edited(tmp_path, "model.json", lambda d: d.update(guards_code=[f"open({str(marker)!r}, 'w')"]))
    assert list(netkiln.load(path).inputs) == ["x"]
    assert not marker.exists()


@pytest.mark.parametrize(
    "claim",
    [
        {"sizes": [{"as_int": 10**6}]},
        {"strides": [{"as_int": -1}]},
        {"storage_offset": {"as_int": 1}},
        {"sizes": 3},
        {"sizes": [{"as_int": 5}], "strides": [{"as_int": 2**60}]},  # the last byte's offset wraps round to 0
        {"sizes": [{"as_int": 2**40}], "strides": [{"as_int": 0}]},
    ],
)
def test_a_weight_must_lie_within_its_member(tmp_path, claim):
    path = edited(tmp_path, "weights_config.json", lambda d: d["config"]["linear.bias"]["tensor_meta"].update(claim))
    with pytest.raises(netkiln.Error, match="not a sound"):
        netkiln.load(path)


def test_a_cut_file_is_refused(tmp_path):
    (path := tmp_path / "model.pt2").write_bytes(SAMPLE.read_bytes()[:-100])
    with pytest.raises(netkiln.Error, match=r"model\.pt2: this is not a sound"):
        netkiln.load(path)


def test_without_pytorch_the_operators_that_need_it_are_named(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(netkiln.Error, match=r"decompose hardshrink; run pip install 'netkiln\[torch\]'"):
        netkiln.load(edited(tmp_path, "model.json", lambda d: append_call(d, "hardshrink", "x", outputs=[])))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("target", "first", "second", "message"),
    [
        ("_operator.pow", {"as_int": 9}, {"as_int": 2**40}, "too large"),
        ("_operator.mul", {"as_int": 2**60}, {"as_int": 2**60}, "more than 64 bits"),
        ("_operator.mul", {"as_ints": [0]}, {"as_int": 2**40}, "takes numbers"),
        ("from_file", {"as_string": "other"}, {"as_bool": True}, "from_file is not supported"),
    ],
)
def test_a_bad_call_is_not_handed_to_pytorch(target, first, second, message, tmp_path):
    def edit(document):
        append_call(document, "hardshrink", "x", outputs=[])  # which has no row
        inputs = [{"arg": argument, "kind": 1} for argument in (first, second)]
        document["graph_module"]["graph"]["nodes"].append({"target": target, "inputs": inputs, "outputs": []})

    pytest.importorskip("torch")
    with pytest.raises(netkiln.Error, match=message):
        netkiln.load(edited(tmp_path, "model.json", edit))


def test_a_compressed_member_is_not_unpacked(tmp_path):
    with zipfile.ZipFile(path := tmp_path / "model.pt2", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("model/models/model.json", bytes(1 << 20))
    with pytest.raises(netkiln.Error, match="is compressed"):
        netkiln.load(path)


def linear_call(document):
    return next(node for node in document["graph_module"]["graph"]["nodes"] if node["name"] == "linear")


def append_call(document, target, argument, outputs):
    inputs = [{"arg": {"as_tensor": {"name": argument}}, "kind": 1}]
    call = {"name": "last", "target": target, "inputs": inputs, "outputs": outputs}
    document["graph_module"]["graph"]["nodes"].append(call)


def square_again_and_again(document):
    def size(at):
        return {"as_sym_int": {"as_name": f"n{at}"}} if at else {"as_int": 3}

    document["graph_module"]["graph"]["nodes"] += [
        {"target": "_operator.mul", "inputs": [{"arg": size(at), "kind": 1}] * 2, "outputs": [size(at + 1)]}
        for at in range(60)
    ]


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda d: linear_call(d).update(inputs=[]), 'node "linear"'),
        (lambda d: append_call(d, "sum", "x", outputs=[]), 'node "last"'),
        (lambda d: linear_call(d)["inputs"][0].update(arg={"as_int": "1"}), "not a sound"),
        (lambda d: d["schema_version"].update(major=9), "has schema 9"),
        (lambda d: d.update(guards_code=["(" * 30 + "3" + ") ** 8" * 30]), "more than 64 bits"),
        (lambda d: append_call(d, "neg", "y", outputs=[{"as_tensor": {"name": "y"}}]), '"y" is used before it is'),
        (square_again_and_again, "more than 64 bits"),
    ],
)
def test_a_bad_program_is_refused_with_its_cause(edit, message, tmp_path):
    with pytest.raises(netkiln.Error, match=message):
        netkiln.load(edited(tmp_path, "model.json", edit))
