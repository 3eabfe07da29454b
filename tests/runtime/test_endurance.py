import functools
import gc
import itertools
import os
import signal
import sys
from pathlib import Path

import numpy as np
import pytest
from support.processes import linux_only, output_of, start_python, status

import netkiln
from netkiln import ir
from netkiln.build import trace

pytestmark = [pytest.mark.slow, linux_only]

WEIGHTS = np.eye(64, dtype=np.float32)


def network(x, count):
    return {"fixed": x @ WEIGHTS @ WEIGHTS, "found": ir.iota(ir.size_of(count))}


def holdings():
    gc.collect()
    code = [line for line in Path("/proc/self/maps").read_text().splitlines() if "x" in line.split()[1]]
    spans = (line.split()[0].split("-") for line in code)
    return status("Threads"), len(os.listdir("/proc/self/fd")), sum(int(b, 16) - int(a, 16) for a, b in spans)


def test_100_000_runs_of_varying_sizes_hold_memory_flat():
    model, random = netkiln.compile(trace(network, x="f32[n, 64]", count="i64[]"), threads=2), np.random.default_rng(0)
    x, resident = random.standard_normal((600, 64), np.float32), []
    for _ in range(10):
        for rows, count in random.integers(0, 600, (10_000, 2)):
            outputs = model.run({"x": x[:rows], "count": count})
            assert (len(outputs["fixed"]), len(outputs["found"])) == (rows, count)
        resident.append(status("VmRSS"))
    assert max(resident) - resident[0] < 3000


@pytest.mark.parametrize("cached", [False, True])
def test_1_000_compiles_leak_no_thread_descriptor_or_code(tmp_path, cached):
    graph, x = trace(lambda x: x + 1, x="f32[n]"), np.zeros(1 << 18, np.float32)
    netkiln.save(graph, tmp_path / "m.json")

    def cycle(count):
        for _ in range(count):
            with netkiln.compile(tmp_path / "m.json" if cached else graph, threads=3) as model:
                assert model.run({"x": x})["output"].all()
        return holdings(), status("VmRSS")

    (before, resident), (after, later) = cycle(20), cycle(1000)
    assert after == before
    assert later - resident < 20_000


def run_chain(layers, folder):
    """Saves, loads, compiles and runs a graph with four nodes to a layer."""

    def chain(x):
        for layer in range(layers):
            x = -(x[::-1] @ WEIGHTS + (layer % 2))
        return x

    netkiln.save(trace(chain, x="f32[n, 64]"), path := folder / f"{layers}.onnx")
    assert (netkiln.compile(path).run({"x": np.zeros((2, 64), np.float32)})["output"] == -layers // 2).all()


def test_a_graph_of_50_000_nodes_compiles(tmp_path):
    run_chain(12_500, tmp_path)


def test_the_work_to_compile_is_linear_in_the_nodes(tmp_path):
    def calls(layers):
        events = itertools.count()
        sys.setprofile(lambda *event: next(events))
        try:
            run_chain(layers, tmp_path)
        finally:
            sys.setprofile(None)
        return next(events)

    run_chain(2, tmp_path)  # imports all that is needed
    assert calls(2000) < 11 * calls(200)


@pytest.mark.parametrize("suffix", ["json", "mlpackage", "nnef", "pbtxt"])
def test_50_000_nodes_load_from_other_formats(tmp_path, suffix):
    path, count = tmp_path / f"model.{suffix}", 50_000
    if suffix == "pbtxt":
        nodes = (f'node {{ name: "n{at + 1}" op: "Tanh" input: "n{at}" }}' for at in reversed(range(count)))
        attributes = 'attr { key: "dtype" value { type: DT_FLOAT } } attr { key: "shape" value { shape { } } }'
        path.write_text(f'node {{ name: "n0" op: "Placeholder" {attributes} }}' + "\n".join(nodes))
    else:
        netkiln.save(trace(lambda x: functools.reduce(lambda y, _: ir.tanh(y), range(count), x), x="f32[2]"), path)
    assert [node.op.name for node in netkiln.load(path).nodes].count("tanh") == count


CRAMPED = """
    import resource, signal
    graph = netkiln.load(sys.argv[1])
    sys.dont_write_bytecode = True
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL if {killed} else signal.SIG_IGN)
    try:
        {action}
    except netkiln.Error as error:
        print(error)
"""
"""No file can grow beyond 100 kB. The write that tries fails as on a full disk, or else kills the process."""


def cramped(action, killed, *arguments, **environment):
    process = start_python(CRAMPED.format(action=action, killed=killed), *arguments, **environment)
    printed, errors = process.communicate(timeout=300)
    assert process.returncode == (-signal.SIGXFSZ if killed else 0), errors
    return printed


def save_heavy(path, seed):
    """Saves a model with 400 kB of weights, which it gives for an input of zeros."""
    weights = np.random.default_rng(seed).standard_normal(100_000, np.float32)
    netkiln.save(trace(lambda x: x + weights, x="f32[100000]"), path)
    return weights


def answer_of(path):
    (answer,) = netkiln.compile(path).run({"x": np.zeros(100_000, np.float32)}).values()
    return answer


@pytest.mark.parametrize("killed", [False, True])
@pytest.mark.parametrize("suffix", ["json", "mlpackage", "nnef", "onnx", "tgz"])
def test_a_save_that_is_cut_short_leaves_the_old_model(tmp_path, suffix, killed):
    save_heavy(source := tmp_path / "source.json", 0)
    old = save_heavy(path := tmp_path / f"model.{suffix}", 1)
    before = set(tmp_path.iterdir())
    printed = cramped("netkiln.save(graph, sys.argv[2])", killed, source, path)
    if not killed:
        assert f"{path}: cannot be written" in printed
        assert set(tmp_path.iterdir()) == before
    np.testing.assert_array_equal(answer_of(path), old)
    new = save_heavy(path, 2)
    np.testing.assert_array_equal(answer_of(path), new)


@pytest.mark.parametrize("killed", [False, True])
def test_a_compile_that_is_cut_short_does_not_spoil_the_next(tmp_path, killed):
    weights = save_heavy(path := tmp_path / "model.json", 0)
    run = "print(netkiln.compile(sys.argv[1]).run({'x': np.zeros(100_000, 'f')})['output'][-1].item())"
    printed = cramped(run, killed, path, NETKILN_CACHE_DIR=tmp_path / "cache")
    assert killed or float(printed) == weights[-1]
    assert float(output_of(start_python(run, path, NETKILN_CACHE_DIR=tmp_path / "cache"))) == weights[-1]
