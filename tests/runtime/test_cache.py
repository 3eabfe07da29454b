import errno
import os
import shutil

import numpy as np
import onnx
import pytest
from support.onnx_text import model_bytes
from support.processes import output_of, start_python

import netkiln
from netkiln.runtime.compiler import Compiler
from netkiln.runtime.weights import WeightWriter

SIZE = 100_000
RUN = "print(netkiln.compile(sys.argv[1]).run({'x': np.ones(1, 'f')})['y'].max())"


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch, unextended):
    monkeypatch.setenv("NETKILN_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def reads(monkeypatch):
    """Gains an item each time that a compile parses a model."""
    seen, read = [], Compiler.read
    monkeypatch.setattr(Compiler, "read", lambda self, path, *more: seen.append(path) or read(self, path, *more))
    return seen


@pytest.fixture
def path(tmp_path):
    model = onnx.load_from_string(model_bytes("g (float[n] x) => (float[?] y) { y = Add(x, w) }"))
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.full(SIZE, 2, np.float32), "w"))
    (tmp_path / "model").mkdir()
    onnx.save(model, path := tmp_path / "model/m.onnx", save_as_external_data=True, location="w.bin")
    return path


def answer(path, **options):
    return set(netkiln.compile(path, **options).run({"x": np.ones(SIZE, np.float32)})["y"])


def overwrite(path, offset, content):
    with path.open("r+b") as file:
        file.seek(offset, os.SEEK_END if offset < 0 else os.SEEK_SET)
        file.write(content)


def test_two_processes_compile_at_once_and_a_third_imports_no_compiler(path):
    first, second = start_python(RUN, path), start_python(RUN, path)
    assert output_of(first) == output_of(second) == "3.0"
    answer, *modules = output_of(start_python(f"{RUN}; print(*sys.modules)", path)).split()
    assert answer == "3.0"
    assert not {"onnx", "netkiln.ir", "netkiln.plan", "rich", "typer", "ml_dtypes"} & set(modules)


def test_the_key_covers_external_data_options_and_the_target(path, reads, monkeypatch):
    assert answer(path) == answer(path, threads=3) == {3}
    assert len(reads) == 1
    times = (weights := path.with_name("w.bin")).stat()
    overwrite(weights, 0, np.float32(5).tobytes())
    os.utime(weights, ns=(times.st_atime_ns, times.st_mtime_ns))
    assert answer(path) == answer(path, rewrites=False) == {3, 6}
    monkeypatch.setenv("NETKILN_TARGET", "portable")
    assert answer(path) == {3, 6}
    assert len(reads) == 4
    weights.unlink()
    with pytest.raises(netkiln.Error, match=r"w\.bin"):
        answer(path)


def test_a_copy_shares_the_entry_only_while_its_weights_agree(path, cache):
    copy = shutil.copytree(path.parent, path.parent.with_name("copy")) / path.name
    assert answer(path) == answer(copy) == {3}
    assert len(list(cache.glob("*.model"))) == 1
    overwrite(copy.with_name("w.bin"), 0, np.float32(5).tobytes())
    assert (answer(path), answer(copy)) == ({3}, {3, 6})


@pytest.mark.parametrize(
    "damage",
    [
        lambda file: os.truncate(file, 0),
        lambda file: os.truncate(file, file.stat().st_size // 2),
        lambda file: overwrite(file, 40, b"damage"),
        lambda file: overwrite(file, -90, b"damage"),
        lambda file: overwrite(file, -24, b"damage"),
    ],
)
def test_a_damaged_entry_is_rebuilt(path, cache, reads, damage):
    answer(path)
    for file in cache.glob("*.*"):  # on Windows a model's snapshot is listed too, with no suffix
        damage(file)
    assert answer(path) == answer(path) == {3}
    assert len(reads) == 2


def test_an_unusable_folder_costs_only_time(path, cache):
    cache.write_text("in the way")
    assert answer(path) == {3}


def test_a_full_disk_leaves_nothing_behind(path, cache, monkeypatch):
    def finish(self, finish=WeightWriter.finish):
        if hasattr(self.file, "name"):
            raise OSError(errno.ENOSPC, "No space left on device")
        finish(self)

    monkeypatch.setattr(WeightWriter, "finish", finish)
    assert answer(path) == {3}
    assert {file.suffix for file in cache.glob("*.*")} == {".files"}


def test_a_killed_compile_leaves_nothing_that_lasts(path, cache):
    kill = "import os, netkiln.runtime.weights as w; w.WeightWriter.finish = lambda self: os._exit(9)\n"
    assert start_python(kill + RUN, path).communicate() == ("", "")
    (partial,) = cache.glob("*.partial")
    os.utime(partial, (0, 0))
    assert answer(path) == {3}
    assert not partial.exists()


def test_the_cap_evicts_the_least_lately_used_and_nothing_foreign(path, cache, reads, monkeypatch):
    monkeypatch.setenv("NETKILN_CACHE_MB", "1")
    cache.mkdir()
    (cache / "notes.model").write_bytes(bytes(2 << 20))
    for options in [{}, {"rewrites": False}, {}, {"templates": False}, {}]:
        assert answer(path, **options) == {3}
    assert len(reads) == 3
    assert len(list(cache.glob("*.model"))) == 3
    assert (cache / "notes.model").exists()
    monkeypatch.setenv("NETKILN_CACHE_MB", "0")
    assert answer(path, precision="bf16") == {3}


def test_a_later_variant_is_not_built_from_a_changed_file(path):
    model = netkiln.compile(path)
    overwrite(path.with_name("w.bin"), 0, np.float32(5).tobytes())
    with pytest.raises(netkiln.Error, match="has changed on disk"):
        model.run({"x": np.ones(1, np.float32)})
