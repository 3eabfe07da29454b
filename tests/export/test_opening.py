"""`open_export`, on folders of each version."""

import json
import os
import pickle
import platform
import shutil
import sys
import zlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from support.compiled import trace
from support.processes import output_of, start_python

import netkiln
from netkiln import ir
from netkiln.backends.cpu.llvm.host import host_features
from netkiln.runtime.export import weights

pytestmark = pytest.mark.filterwarnings("ignore:.*is left out")

WEIGHTS = np.arange(12, dtype=np.float32).reshape(3, 4) / 8
MANIFEST = "netkiln-export.json"


@pytest.fixture(scope="module")
def newest(tmp_path_factory):
    """The model of make_sample.py, exported now."""
    with ir.Builder() as builder:
        x = builder.input("x", ir.TensorType(ir.F32, (ir.symbol("n"), 3)))
        ids = builder.input("ids", ir.TensorType(ir.I64, (ir.symbol("n"),)))
        y = x @ ir.constant(WEIGHTS) + ir.take(ir.constant(WEIGHTS), ids)
        graph = builder.finish({"y": y, "count": ir.iota(ir.size_of(ids.sum()))})
    netkiln.export(graph, folder := tmp_path_factory.mktemp("export"), name="old")
    return folder


@pytest.fixture(params=["version1", "version2", "newest"])
def folder(request, tmp_path):
    if request.param == "newest":
        return shutil.copytree(request.getfixturevalue("newest"), tmp_path / "export")
    if (sys.platform, platform.machine()) != ("linux", "x86_64") or not host_features()["avx2"]:
        pytest.skip("the stored samples are for Linux with AVX2")
    return shutil.copytree(Path(__file__).with_name(request.param), tmp_path / "export")


def check(model, rows):
    x, ids = np.arange(rows * 6, dtype=np.float32).reshape(rows, 6)[:, ::2] % 7, np.arange(rows) % 3
    outputs = model.run({"x": x, "ids": ids})
    assert list(outputs) == ["y", "count"]
    np.testing.assert_array_equal(outputs["y"], x @ WEIGHTS + WEIGHTS[ids])
    np.testing.assert_array_equal(outputs["count"], np.arange(ids.sum()))


def test_every_version_runs(folder):
    model = netkiln.open_export(folder, threads=2)
    assert isinstance(model, netkiln.Model)
    assert (model.inputs["x"].dtype, model.inputs["x"].shape, str(model.outputs["y"])) == (
        "float32",
        ("n", 3),
        "f32[n, 4]",
    )
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(check, [model] * 6, (0, 1, 5, 50_000, 50_001, 7)))
    check(pickle.loads(pickle.dumps(model)), 2)
    model.close()
    with pytest.raises(netkiln.Error, match="closed"):
        check(model, 1)


@pytest.mark.parametrize(
    ("x", "ids", "message"),
    [
        (np.ones((1, 3), np.float32), [9], "index 9 is out of range"),
        (np.ones((1, 3)), [0], r'"x" must be f32\[n, 3\], not float64'),
        (np.ones(3, np.float32), [0], r'"x" must be f32\[n, 3\], not float32\[3\]'),
        (np.ones((1, 2), np.float32), [0], "axis 1 has size 2"),
        (np.ones((2, 3), np.float32), [0], "n is 2 elsewhere"),
    ],
)
def test_wrong_inputs_are_refused(folder, x, ids, message):
    model = netkiln.open_export(folder)
    with pytest.raises(netkiln.errors.InputError, match=message):
        model.run({"x": x, "ids": ids})
    check(model, 2)


@pytest.mark.parametrize("name", ["old.o", "old.weights", MANIFEST])
@pytest.mark.parametrize("damage", ["cut", "removed"])
def test_a_damaged_folder_is_refused(folder, name, damage):
    if damage == "cut":
        os.truncate(folder / name, (folder / name).stat().st_size - 70)
    else:
        (folder / name).unlink()
    with pytest.raises(netkiln.errors.ModelError):
        netkiln.open_export(folder)


def test_the_release_that_wrote_a_folder_does_not_matter_but_a_later_format_does(folder):
    manifest = json.loads((folder / MANIFEST).read_text())
    (folder / MANIFEST).write_text(json.dumps(manifest | {"netkiln": "0.0.1"}))
    check(netkiln.open_export(folder), 3)
    (folder / MANIFEST).write_text(json.dumps(manifest | {"format": 99}))
    with pytest.raises(netkiln.Error, match="needs a later netkiln"):
        netkiln.open_export(folder)


def test_the_pickle_of_version_1_calls_nothing(tmp_path, newest):
    class Touches:
        def __reduce__(self):
            return Path.touch, (tmp_path / "touched",)

    content = pickle.dumps(Touches())
    manifest = json.loads((newest / MANIFEST).read_text()) | {"format": 1, "checksum": zlib.crc32(content)}
    (tmp_path / MANIFEST).write_text(json.dumps(manifest))
    (tmp_path / "netkiln-export.build").write_bytes(content)
    with pytest.raises(netkiln.Error, match="damaged"):
        netkiln.open_export(tmp_path)
    assert not (tmp_path / "touched").exists()


@pytest.mark.skipif(sys.platform == "win32", reason="a mapped file cannot be rewritten")
def test_small_weights_survive_a_rewrite_and_large_ones_notice_it(folder, monkeypatch):
    small = netkiln.open_export(folder)
    monkeypatch.setattr(weights, "_COPIED", 0)
    large = netkiln.open_export(folder)
    check(large, 2)
    (folder / "old.weights").write_bytes(b"")
    check(small, 2)
    with pytest.raises(netkiln.Error, match=r"old\.weights was rewritten"):
        check(large, 2)


def test_a_workspace_grows_to_what_the_data_needs(tmp_path):
    netkiln.export(trace(lambda n: ir.iota(ir.size_of(n)), n=(ir.I64, ())), tmp_path)
    (count,) = netkiln.open_export(tmp_path).run({"n": 9_000_000}).values()
    assert (len(count), count[-1]) == (9_000_000, 8_999_999)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_child_runs_it_and_exits(newest):
    script = """
        import os
        model = netkiln.open_export(sys.argv[1], threads=2)
        inputs = {"x": np.ones((200_000, 3), np.float32), "ids": np.zeros(200_000, np.int64)}
        want = model.run(inputs)["y"]
        if child := os.fork():
            print(os.waitpid(child, 0)[1])
        else:
            assert (model.run(inputs)["y"] == want).all()
    """
    assert output_of(start_python(script, newest)) == "0"
