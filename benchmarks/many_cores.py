"""Simulates models on many cores, and reports the share of the threads' time that would be idle.

python benchmarks/many_cores.py MODEL_FOLDER...

Each folder holds model.onnx and main.npz. The real scheduler cuts every launch for 8 or 32 threads, and one core runs
and times the regions in turn. They are then replayed on simulated threads, which steal as the pool's do. Whatever is
not shared out counts as one busy thread. Memory bandwidth and traffic between cores are not simulated.
"""

import os
import sys
import tempfile
import time
from pathlib import Path
from unittest import mock

import numpy as np

import netkiln
from netkiln.backends.cpu.llvm.values import ADDRESS, I64, Ptr
from netkiln.backends.cpu.runtime import interpreter, pool
from netkiln.backends.cpu.runtime.program import Slot
from netkiln.backends.cpu.runtime.system import System

RUNS = 5
LAUNCH_NANOSECONDS = 1_000
"""From a launch to the workers' start, and from their end to the next launch."""
log = np.zeros(1 << 22, np.int64)
"""How many words follow. For each launch those are its seats, its tasks for each seat, and each task's time."""


def emit_timing_pool(module, system):
    pool.emit_pool(module, System())  # one with no threads, two of whose functions are then replaced
    k = module.function("pool_grant", I64, ADDRESS)
    k.ret(Ptr(k.parameters[0], I64)[Slot.THREADS])

    k = module.function("pool_run", None, ADDRESS, ADDRESS, I64, I64)
    _, job, seats, each = k.parameters
    words = Ptr(k.int(log.ctypes.data).to(ADDRESS), I64)
    record = words + (words[0] + 1)
    record[0], record[1], words[0] = seats, each, words[0] + 2 + seats * each
    with k.loop(seats) as seat, k.loop(each) as nth:
        began = system.nanoseconds(k)
        k.call_void("run_task", job, seat * each + nth, k.int(0), (nth > 0).to(I64))
        record[2 + seat * each + nth] = system.nanoseconds(k) - began


def measure(path, inputs, threads):
    """The times of each launch's tasks, as [seats, tasks], and the time outside them: the least of some runs."""
    model, logs, rests = netkiln.compile(path, threads=threads), [], []
    for _ in range(RUNS):
        log[0], began = 0, time.perf_counter_ns()
        model.run(inputs)
        elapsed = time.perf_counter_ns() - began
        logs.append(log[1 : 1 + log[0]].copy())
        rests.append(elapsed - sum(times.sum() for times in launches_in(logs[-1])))
    return list(launches_in(np.min(logs, axis=0))), min(rests)


def launches_in(words):
    while len(words):
        seats, each = words[:2]
        yield words[2 : 2 + seats * each].reshape(seats, each)
        words = words[2 + seats * each :]


def duration(times):
    """Of one launch. The thread that is free first takes its own next task, or else another's last."""
    shares, seats = [list(share) for share in times], len(times)
    clocks, finished = dict.fromkeys(range(seats), 0), 0
    while clocks:
        seat = min(clocks, key=clocks.get)
        visits = min(seats, 1 + pool.VICTIMS) if seat else seats
        owners = ((seat + visit * seats // visits) % seats for visit in range(visits))
        owner = next((owner for owner in owners if shares[owner]), None)
        if owner is None:
            finished = max(finished, clocks.pop(seat))
        else:
            clocks[seat] += shares[owner].pop(0 if owner == seat else -1)
    return finished + LAUNCH_NANOSECONDS


with tempfile.TemporaryDirectory() as cache, mock.patch.object(interpreter, "emit_pool", emit_timing_pool):
    os.environ["NETKILN_CACHE_DIR"] = cache  # this interpreter must not reach the real cache
    for folder in map(Path, sys.argv[1:]):
        for threads in (8, 32):
            launches, rest = measure(folder / "model.onnx", dict(np.load(folder / "main.npz")), threads)
            busy, elapsed = rest + sum(map(np.sum, launches)), rest + sum(map(duration, launches))
            idle = 1 - busy / (threads * elapsed)
            print(f"{folder.name:12} {threads:2} threads: {idle:4.0%} idle, {elapsed / 1e6:.2f} ms")
