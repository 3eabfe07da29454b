"""Functions are compiled one by one, on other threads, and never twice."""

import io
import threading
import zlib

import numpy as np
import pytest
from support.compiled import trace

import netkiln
from netkiln.backends.cpu.llvm.machine import compile_text, host_target
from netkiln.background import Jobs
from netkiln.runtime import cache, compiler, objects, weights

X = np.random.default_rng(0).integers(-4, 5, (7, 19)).astype(np.float32)
W = np.random.default_rng(1).integers(-4, 5, (19, 21)).astype(np.float32)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch, unextended):
    monkeypatch.setenv("NETKILN_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def compiled(monkeypatch):
    """Gains the text of all that LLVM is given."""
    texts = []
    monkeypatch.setattr(objects, "_recent", objects._Recent(1 << 20))
    monkeypatch.setattr(objects, "compile_text", lambda text, target: texts.append(text) or compile_text(text, target))
    return texts


@pytest.fixture
def check_file(tmp_path, monkeypatch):
    """Compiles a product as a new process would."""

    def check(matrix):
        monkeypatch.setattr(objects, "_recent", objects._Recent(1 << 20))
        netkiln.save(trace(lambda x: x @ matrix, x=X.shape), path := tmp_path / "m.onnx")
        check_product(path, matrix)

    return check


def check_product(source, matrix):
    (y,) = netkiln.compile(source).run({"x": X}).values()
    np.testing.assert_array_equal(y, X @ matrix)


def test_a_model_with_other_weights_finds_all_its_code_on_disk(compiled, check_file):
    check_file(W)
    assert len(compiled) == len(set(compiled)) > 2
    compiled.clear()
    check_file(W + 1)
    assert compiled == []


def test_another_target_shares_no_object(compiled, check_file, monkeypatch):
    check_file(W)
    compiled.clear()
    target = host_target()
    fewer = type(target)(**vars(target) | {"features": target.features - {"rdseed", "crc"}, "cpu": ""})
    monkeypatch.setattr(compiler, "host_target", lambda: fewer)
    check_file(W + 1)
    assert len(compiled) > 2


def test_a_damaged_object_is_compiled_again(compiled, check_file, folder):
    check_file(W)
    count = len(compiled)
    for file in folder.rglob("*.object"):
        file.write_bytes(file.read_bytes()[:80] + b"damage" + file.read_bytes()[86:])
    check_file(W + 1)
    assert len(compiled) == 2 * count


def test_the_folder_keeps_only_so_many_objects(compiled, check_file, folder, monkeypatch):
    monkeypatch.setattr(cache, "_MOST_OBJECTS", 2)
    check_file(W)
    assert len(list(folder.rglob("*.object"))) == 2


def test_graphs_in_memory_share_objects_and_leave_no_file(compiled, folder):
    check_product(trace(lambda x: x @ W, x=X.shape), W)
    compiled.clear()
    check_product(trace(lambda x: x @ (W + 1), x=X.shape), W + 1)
    assert compiled == [] and not list(folder.rglob("*.object"))


def test_memory_keeps_the_most_lately_used():
    recent = objects._Recent(5)
    recent.put("a", b"aa"), recent.put("b", b"bb"), recent.get("a"), recent.put("c", b"cc")
    assert [recent.get(key) for key in "abc"] == [b"aa", None, b"cc"]


@pytest.mark.parametrize(
    "text", ["define nonsense", "define i32 @f() {\n%a = add i32 %b, 1\n%b = add i32 %a, 1\nret i32 %a\n}"]
)
def test_invalid_ir_is_refused(text):
    with pytest.raises(RuntimeError, match="LLVM refused"):
        compile_text(text, host_target())


def test_jobs_run_at_once_and_report_their_errors():
    jobs, meeting = Jobs(2), threading.Barrier(2, timeout=60)
    jobs.submit("a", meeting.wait), jobs.submit("b", meeting.wait)
    assert sorted(jobs.results().values()) == [0, 1]
    jobs.submit("c", lambda: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        jobs.results()


@pytest.mark.parametrize("in_huge_pages", [False, True])
def test_weights_that_are_written_in_batches_are_whole_and_stored_once(monkeypatch, in_huge_pages):
    monkeypatch.setattr(weights, "HUGE_PAGE", 2**14)
    monkeypatch.setattr(weights, "_BATCH", 30_000)
    monkeypatch.setattr(weights, "_MOST_IN_FLIGHT", 60_000)
    random, writer = np.random.default_rng(0), weights.WeightWriter(file := io.BytesIO())
    writer.in_huge_pages = in_huge_pages
    arrays = [random.integers(0, 256, size, np.uint8) for size in (0, 5, 20_001, 20_001, 70_000, 64, 40_000, 3)]
    twin = arrays[2].copy()
    twin[10_000] ^= 1  # it differs only where no sample looks
    arrays = [*(x for array in arrays for x in (array, array.copy())), arrays[6], twin]
    offsets = [writer.store(array) for array in arrays]
    writer.finish()
    content = file.getvalue()
    assert [content[at : at + x.size] for at, x in zip(offsets, arrays, strict=True)] == [x.tobytes() for x in arrays]
    assert offsets[:16:2] == offsets[1:16:2] and offsets[16] == offsets[12]
    assert (writer.size, writer.checksum) == (len(content), zlib.crc32(content))
