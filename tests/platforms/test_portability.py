"""What each system does in its own way. .ci/wine and .ci/qemu run these too, without the test extra."""

import ctypes
import mmap
import os
import shutil
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from support.commands import command
from support.compiled import trace
from support.processes import output_of, start_python

import netkiln
from netkiln.reference import evaluate
from netkiln.runtime import fingerprint

pytestmark = pytest.mark.usefixtures("unextended")

DIGITS = Path(__file__).parents[2] / "examples/digits.onnx"
SAMPLES = dict(np.load(DIGITS.with_suffix(".npz")))
WEIGHTS = np.arange(100_000, dtype=np.float32)


def reads_digits(model, count=100):
    found = model.run({"image": SAMPLES["image"][:count]})["probabilities"]
    return np.mean(found.argmax(1) == SAMPLES["label"][:count]) > 0.9


def address_space(size):
    """Holds addresses but no memory. Windows would charge an array to its page file, even one that is never touched."""
    if sys.platform != "win32":
        return mmap.mmap(-1, size, mmap.MAP_PRIVATE, prot=0)
    reserve, no_access = 0x2000, 1
    return ctypes.windll.kernel32.VirtualAlloc(None, ctypes.c_size_t(size), reserve, no_access)


def test_the_first_commands_of_the_readme(tmp_path):
    assert "probabilities" in command("run", DIGITS, "--dim", "batch=4")
    kernels = command("bench", DIGITS, "--profile", "--seconds", "0.1", "--dim", "batch=64", "--json")["kernels"]
    assert all(0 < kernel["milliseconds"] < 60_000 for kernel in kernels)  # a coarse clock would give zeros
    netkiln.save(netkiln.load(DIGITS), tmp_path / "digits.nnef")
    assert reads_digits(netkiln.compile(tmp_path / "digits.nnef"))


def test_a_second_process_starts_from_the_cache():
    assert reads_digits(netkiln.compile(DIGITS))
    code = """
        found = netkiln.compile(sys.argv[1]).run({"image": np.load(sys.argv[2])["image"][:5]})
        print(*found["probabilities"].argmax(1), "netkiln.plan" in sys.modules)
    """
    *labels, has_compiled = output_of(start_python(code, DIGITS, DIGITS.with_suffix(".npz"))).split()
    assert (list(map(int, labels)), has_compiled) == (SAMPLES["label"][:5].tolist(), "False")


def test_threads_share_a_model_that_has_threads_of_its_own():
    with netkiln.compile(DIGITS, threads=3) as model, ThreadPoolExecutor(3) as callers:
        assert all(callers.map(lambda count: reads_digits(model, count), range(100, 112)))


@pytest.mark.parametrize("models", [20, pytest.param(150, marks=pytest.mark.slow)])
def test_models_link_while_the_program_holds_gigabytes_between_them(models):
    """No instruction reaches across so much, so code must not land on one side and its constants on the other."""
    held = []
    for at in range(models):
        if at % 10 == 0:
            held.append(address_space(3000 << 20))
        held.append(model := netkiln.compile(DIGITS, threads=1))
        assert reads_digits(model, 2)


@pytest.mark.parametrize("name", ["m.onnx", "m.json", "m.nnef", "m.tar"])
def test_a_model_is_saved_over_its_source(tmp_path, name):
    netkiln.save(trace(lambda x: x + WEIGHTS, x=WEIGHTS.shape), path := tmp_path / name)
    graph = netkiln.load(path)
    netkiln.save(graph, path)
    command("simplify", path, path)
    for copy in (copies := [tmp_path / "out.onnx", tmp_path / "out.json"]):
        command("convert", path, copy)
    for each in (graph, *map(netkiln.load, [path, *copies])):
        np.testing.assert_array_equal(*evaluate(each, {"x": WEIGHTS}).values(), 2 * WEIGHTS)
    assert not list(tmp_path.glob(".netkiln-*"))


@pytest.mark.filterwarnings("ignore:.*is left out")
def test_an_export_is_replaced_while_it_is_open(tmp_path):
    netkiln.export(trace(lambda x: x + WEIGHTS, x=WEIGHTS.shape), folder := tmp_path / "export")
    first = netkiln.open_export(folder, threads=2)
    netkiln.export(trace(lambda x: x - WEIGHTS, x=WEIGHTS.shape), folder)
    for model, factor in ((first, 2), (netkiln.open_export(folder), 0)):
        np.testing.assert_array_equal(*model.run({"x": WEIGHTS}).values(), factor * WEIGHTS)


def test_a_name_outside_the_code_page_is_escaped_in_a_pipe(tmp_path):
    netkiln.save(trace(lambda x: -x, **{"入力": (2,)}), path := tmp_path / "m.onnx")
    process = start_python("import netkiln.cli; netkiln.cli.main()", "inspect", path, PYTHONIOENCODING="cp1252")
    assert r"\u5165\u529b" in output_of(process)


@pytest.mark.parametrize("edge", ["start", "end"])
def test_guard_pages(monkeypatch, edge):
    monkeypatch.setenv("NETKILN_GUARD", edge)
    assert reads_digits(model := netkiln.compile(DIGITS, threads=2))
    assert model.run({"image": SAMPLES["image"][:0]})["probabilities"].shape == (0, 10)  # which has no page to protect


def test_a_rewrite_that_puts_the_time_back_is_noticed(tmp_path, monkeypatch):
    monkeypatch.setattr(fingerprint, "_SETTLED", -(10**9))
    times = (path := Path(shutil.copy(DIGITS, tmp_path))).stat()
    before = fingerprint.survey(path, (), {})
    time.sleep(0.05)
    with path.open("r+b") as file:
        file.write(b"changed")
    os.utime(path, ns=(times.st_atime_ns, times.st_mtime_ns))
    assert fingerprint.survey(path, (), before)["."].digest != before["."].digest
