"""A fork while other threads are inside netkiln, and threads that outlive the main one."""

import os
import re
import textwrap
import threading
from pathlib import Path

import pytest
from support.compiled import trace
from support.processes import linux_only, output_of, start_python

import netkiln
from netkiln.background import in_parallel

needs_fork = pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")

PRELUDE = """
import gc, os, signal, threading, time
from netkiln import build, extend
entered, leave = threading.Event(), threading.Event()

def hold():
    if threading.current_thread() is not threading.main_thread():
        entered.set()
        leave.wait()

def doubling():
    model = netkiln.compile(build.trace(lambda x: x * 2, x="f32[1]"))
    return model.run({"x": [4]})["output"].item()

def fork_during(background, in_child):
    thread = threading.Thread(target=background)
    thread.start()
    entered.wait()
    if not (child := os.fork()):
        signal.alarm(200)
        print(in_child(), flush=True)
        sys.exit()
    assert os.waitpid(child, 0)[1] == 0
    leave.set()
    thread.join()
"""


def printed_by(script, *arguments):
    return output_of(start_python(PRELUDE + textwrap.dedent(script), *arguments)).split()


@needs_fork
def test_a_fork_waits_for_llvm_and_for_an_import(tmp_path):
    (tmp_path / "slow_import.py").write_text("import __main__, time\n__main__.entered.set()\ntime.sleep(0.3)\nx = 5")
    script = """
        from netkiln.backends.cpu.llvm import machine
        inside = []
        def slowly(*arguments, generate=machine.generate):
            inside.append(1)
            entered.set()
            time.sleep(0.1)
            code = generate(*arguments)
            inside.pop()
            return code
        machine.generate = slowly
        fork_during(doubling, lambda: len(inside) + doubling())

        entered.clear()
        sys.path.append(sys.argv[1])
        importing = lambda: build.trace(lambda x: x + __import__("slow_import").x, x="f32[1]")
        fork_during(importing, lambda: __import__("slow_import").x)
    """
    assert printed_by(script, tmp_path) == ["8.0", "5"]


@needs_fork
def test_a_child_is_free_of_what_a_compile_a_stateful_run_and_a_save_held(tmp_path):
    script = """
        class Holds(extend.Op):
            holding: bool
            def infer(self, x):
                return x.type
            def expand(self, x):
                hold()
                return x
            def attributes(self):
                if self.holding and sys._getframe(1).f_code.co_name == "symbols":  # inside a cached property
                    hold()
                return super().attributes()

        usual = gc.get_threshold()
        for holding in (False, True):
            work = lambda: netkiln.compile(build.trace(lambda x: Holds(holding)(x), x="f32[1]"))
            fork_during(work, lambda: doubling() == 8 and gc.get_threshold() == usual)
            entered.clear(), leave.clear()

        class Waits(extend.Call):
            def infer(self, x):
                return x.type
            def evaluate(self, x):
                hold()
                return x

        step = lambda x, past: dict.fromkeys(["total", "present"], past + Waits()(x))
        model = netkiln.compile(build.trace(step, x="f32[1]", past="f32[1]"), state={"past": "present"})
        model.run({"x": [1]})
        fork_during(lambda: model.run({"x": [10]}), lambda: model.run({"x": [100]})["total"].item())
        print(model.state["past"].item(), flush=True)
        entered.clear(), leave.clear()

        from pathlib import Path
        def save():
            with netkiln.files.replacing(Path(sys.argv[1])) as staged:
                staged.write_text("whole")
                hold()
        fork_during(save, lambda: "exits")
        print(Path(sys.argv[1]).read_text())
    """
    assert printed_by(script, tmp_path / "out") == ["True", "True", "101.0", "11.0", "exits", "whole"]


def test_every_lock_is_one_that_survives_a_fork():
    """`concurrent.futures` is listed too, since it takes no work once the main thread has returned."""
    unsafe = re.compile(r"threading\.(R?Lock|Condition|Semaphore)\(|from threading import|concurrent\.futures import")
    package = Path(netkiln.__file__).parent
    assert [path.name for path in package.rglob("*.py") if unsafe.search(path.read_text("utf-8"))] == ["forks.py"]


@pytest.mark.parametrize("when", ["threading.Thread(target=work).start()", "import atexit; atexit.register(work)"])
def test_a_compile_after_the_main_thread_has_returned(tmp_path, when):
    netkiln.save(trace(lambda x: x * 2, x=(1,)), path := tmp_path / "m.onnx")
    script = f"""
        import threading
        def work():
            if threading.current_thread() is not threading.main_thread():
                threading.main_thread().join()
            print(*netkiln.compile(sys.argv[1]).run({{"x": [4]}}).values())
        {when}
    """
    assert output_of(start_python(script, path, NETKILN_CACHE_DIR=tmp_path / "cache")) == "[8.]"


def test_work_is_done_in_order_even_where_no_thread_starts(monkeypatch):
    def refuse(self):
        raise RuntimeError("can't create new thread at interpreter shutdown")

    assert in_parallel(abs, range(-9, 0), 3) == list(range(9, 0, -1))
    with pytest.raises(ZeroDivisionError):
        in_parallel(lambda x: 1 / x, [1, 0, 2], 2)
    monkeypatch.setattr(threading.Thread, "start", refuse)
    assert in_parallel(abs, [-1, -2], 2) == [1, 2]


@linux_only
def test_a_pool_that_is_freed_with_users_left_ends_its_workers_first():
    """Python frees it so as it exits, when finalizers no longer run."""
    script = """
        import weakref
        threads = lambda: len(os.listdir("/proc/self/task"))
        model = netkiln.compile(build.trace(lambda x: x @ x, x="f32[512, 512]"), threads=2)
        model.run({"x": np.ones((512, 512), "f")})
        count = threads()
        weakref.finalize._registry.clear()
        del model
        gc.collect()
        deadline = time.monotonic() + 60
        while threads() >= count and time.monotonic() < deadline:
            time.sleep(0.01)
        print(threads() < count)
    """
    assert printed_by(script) == ["True"]


@needs_fork
def test_daemon_processes_compile_while_their_parent_compiles_on_several_threads():
    script = """
        import multiprocessing
        def check(size):
            model = netkiln.compile(build.trace(lambda x: x @ x + size, x=f"f32[{size}, {size}]"))
            assert (model.run({"x": np.ones((size, size), "f")})["output"] == 2 * size).all()
            return size
        done = []
        threads = [threading.Thread(target=lambda n=n: done.extend(map(check, range(n, 12, 3)))) for n in (3, 4, 5)]
        for thread in threads:
            thread.start()
        for size in (17, 18, 19):
            child = multiprocessing.get_context("fork").Process(target=check, args=(size,), daemon=True)
            child.start()
            child.join()
            print(child.exitcode)
        for thread in threads:
            thread.join()
        print(sorted(done) == list(range(3, 12)))
    """
    assert printed_by(script) == ["0", "0", "0", "True"]
