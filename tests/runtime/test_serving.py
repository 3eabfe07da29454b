"""Threads, processes, interrupts and state."""

import gc
import multiprocessing
import pickle
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from support.processes import linux_only, output_of, start_python, status

import netkiln
from netkiln import ir
from netkiln.build import trace
from netkiln.errors import InputError

WEIGHTS = np.random.default_rng(0).integers(-3, 4, (128, 128)).astype(np.float32)
GRAPH = trace(lambda x: ir.maximum(x @ WEIGHTS, 0) @ WEIGHTS, x="f32[n, 128]")


def is_right(model, seed):
    """The arithmetic is on small integers, so it is exact."""
    random = np.random.default_rng(seed)
    x = random.integers(-3, 4, (random.integers(200, 400), 128)).astype(np.float32)
    return np.array_equal(model.run({"x": x})["output"], np.maximum(x @ WEIGHTS, 0) @ WEIGHTS)


@pytest.mark.parametrize("threads", [1, 2, 7])
def test_many_threads_share_one_model(threads):
    with netkiln.compile(GRAPH, threads=threads) as model, ThreadPoolExecutor(6) as callers:
        assert all(callers.map(lambda seed: is_right(model, seed), range(150)))


@linux_only
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_model_survives_fork_after_use():
    def child():
        assert is_right(model, 1)
        assert status("Threads") >= 3
        model.close()

    model = netkiln.compile(GRAPH, threads=3)
    assert is_right(model, 0)
    (process := multiprocessing.get_context("fork").Process(target=child)).start()
    assert all(is_right(model, seed) for seed in range(20))
    process.join(60)
    assert process.exitcode == 0


@pytest.mark.parametrize("from_file", [False, True])
def test_a_model_pickles_into_another_process(tmp_path, from_file):
    netkiln.save(GRAPH, tmp_path / "m.json")
    (tmp_path / "pickle").write_bytes(pickle.dumps(netkiln.compile(tmp_path / "m.json" if from_file else GRAPH)))
    code = "import pickle; print(pickle.load(open(sys.argv[1], 'rb')).run({'x': [[1] * 128]})['output'].sum())"
    assert float(output_of(start_python(code, tmp_path / "pickle"))) == (np.maximum(WEIGHTS.sum(0), 0) @ WEIGHTS).sum()


@linux_only
def test_threads_start_when_needed_sleep_when_idle_and_end_with_the_model():
    def threads():
        return set(Path("/proc/self/task").iterdir())

    def eventually(holds):
        return any(holds() or time.sleep(0.01) for _ in range(3000))

    gc.collect()
    before = threads()
    closed, dropped = (netkiln.compile(GRAPH, threads=4) for _ in range(2))
    assert eventually(lambda: threads() <= before)
    assert is_right(closed, 0)
    assert is_right(dropped, 0)
    workers = threads() - before
    assert len(workers) == 3  # which both models share
    assert eventually(lambda: all("sleeping" in (worker / "status").read_text() for worker in workers))
    assert is_right(closed, 1)
    closed.close()
    del dropped
    assert eventually(lambda: not threads() & workers)
    with pytest.raises(netkiln.Error, match="closed"):
        is_right(closed, 0)


def test_closing_waits_for_no_run_and_harms_none():
    def call(seed):
        if seed == 20:
            model.close()
        try:
            return is_right(model, seed)
        except netkiln.Error as error:
            return str(error)

    model = netkiln.compile(GRAPH, threads=3)
    with ThreadPoolExecutor(4) as callers:
        assert set(callers.map(call, range(40))) == {True, "the model is closed"}


@linux_only
def test_ctrl_c_stops_a_long_loop():
    process = start_python("""
        import signal
        from netkiln.build import Step, loop, trace
        signal.signal(signal.SIGINT, signal.default_int_handler)
        model = netkiln.compile(trace(lambda n: loop(n, [n * 0], lambda at, x: Step([x + at]))[0], n="i64[]"))
        try:
            print(model.run({"n": 3})["output"], flush=True)
            model.run({"n": 2**62})
        except KeyboardInterrupt:
            print(model.run({"n": 5})["output"])
    """)
    assert process.stdout.readline() == "3\n"
    time.sleep(0.2)
    process.send_signal(signal.SIGINT)
    assert output_of(process) == "10"


def remember(x, past, total, at):
    present = ir.concat([past, x], 1)
    return {"sum": present.sum(1) + ir.take(present, at, 1), "present": present, "next": total + x.sum(1)}


@pytest.fixture
def stateful():
    graph = trace(remember, x="i64[b, new, 3]", past="i64[b, old, 3]", total="i64[b, 3]", at="i64[]")
    return netkiln.compile(graph, state={"past": "present", "total": "next"})


def test_state_stays_inside_and_grows_in_place(stateful):
    assert (list(stateful.inputs), list(stateful.outputs)) == (["x", "at"], ["sum"])
    x, places = np.random.default_rng(0).integers(0, 99, (2, 64, 3)), set()
    for end in range(2, 65, 2):
        got = stateful.run({"x": x[:, end - 2 : end], "at": 1})["sum"]
        np.testing.assert_array_equal(got, x[:, :end].sum(1) + x[:, 1])
        places.add(stateful._stored["past"].ctypes.data)
    assert len(places) <= 5
    np.testing.assert_array_equal(stateful.state["past"], x)
    np.testing.assert_array_equal(stateful.state["total"], x.sum(1))


def test_state_may_be_set_cloned_and_kept_through_an_error(stateful):
    x = np.arange(24).reshape(2, 4, 3)
    stateful.reset({"past": x[:, :2]})
    stateful.run({"x": x[:, 2:3], "at": 0})
    clone = stateful.clone()
    with pytest.raises(InputError, match="out of range"):
        stateful.run({"x": x[:, :1], "at": 9})
    stateful.run({"x": x[:, 3:], "at": 0})
    clone.run({"x": -x[:, 3:], "at": 0})
    np.testing.assert_array_equal(stateful.state["past"], x)
    np.testing.assert_array_equal(clone.state["past"], np.concatenate([x[:, :3], -x[:, 3:]], 1))
    stateful.reset()
    assert stateful.run({"x": x[:1, :1], "at": 0})["sum"].tolist() == [[0, 2, 4]]
    with pytest.raises(InputError, match="not part of the state"):
        stateful.reset({"x": x})
    with pytest.raises(InputError, match="cannot be the state"):
        netkiln.compile(trace(lambda x: x > 0, x="f32[2]"), state={"x": "output"})
