"""Checks the cases of a range of seeds: `python -m random_graphs FIRST STOP`, with tests/ on the path."""

import argparse
import faulthandler
import gc
import multiprocessing
import os
import sys
import traceback
from collections import Counter

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import numpy as np

import netkiln.runtime.compiler  # noqa: F401 (once, rather than in every process)
from random_graphs.cases import draw_case
from random_graphs.checks import CHECKS, DisagreementError
from random_graphs.shrinking import shrink

_SECONDS_PER_CASE = 60
_CRASH = "the process ended with"


def outcome(case, check):
    """What was compared, and the fault if there is one."""
    try:
        return CHECKS[check](case, case.oracles), None
    except DisagreementError as error:
        return [], str(error)
    except Exception:
        return [], traceback.format_exc(-3)


def isolated(work):
    """Yields what a generator yields in a process of its own, and then that process's exit code."""
    receiver, sender = multiprocessing.Pipe(duplex=False)

    def relay():
        faulthandler.enable()
        faulthandler.dump_traceback_later(_SECONDS_PER_CASE, exit=True)
        for item in work:
            sender.send(item)
            faulthandler.dump_traceback_later(_SECONDS_PER_CASE, exit=True)

    child = multiprocessing.get_context("fork").Process(target=relay)
    child.start()
    sender.close()
    try:
        while True:
            yield receiver.recv()
    except EOFError:
        child.join()
    yield child.exitcode


def outcomes(seeds, checks):
    """The outcome of each check of each seed. After a crash, a new process takes the seeds that are left."""

    def work(remaining):
        for case in map(draw_case, remaining):
            yield from (outcome(case, check) for check in checks)

    while seeds:
        results = isolated(work(seeds))
        for (seed, check), result in zip(((s, c) for s in seeds for c in checks), results, strict=False):
            if isinstance(result, int):
                yield seed, check, [], f"{_CRASH} {result}"
                break
            yield seed, check, *result
        seeds = range(seed + 1, seeds.stop)


def shrunk(seed, check, crashes):
    def fault(case):
        if not crashes:
            faulthandler.dump_traceback_later(_SECONDS_PER_CASE, exit=True)
            return outcome(case, check)[1]
        first, *_ = isolated(outcome(case, check) for _ in range(1))
        return f"{_CRASH} {first}" if isinstance(first, int) else first[1]

    case = shrink(draw_case(seed), fault)
    yield f"{fault(case)}\n{case}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("first", type=int)
    parser.add_argument("stop", type=int)
    parser.add_argument("--only", choices=CHECKS)
    parser.add_argument("--shrink", action="store_true", help="print a small graph for each fault")
    options, counts = parser.parse_args(), Counter()
    np.seterr(all="ignore")
    gc.freeze()
    gc.set_threshold(100_000)  # collecting took a tenth of the time
    checks = [options.only] if options.only else list(CHECKS)
    for seed, check, compared, fault in outcomes(range(options.first, options.stop), checks):
        counts.update(["faults"] if fault else compared)
        if fault and options.shrink:
            report = shrunk(seed, check, crashes := fault.startswith(_CRASH))
            fault, *_ = report if crashes else isolated(report)
        if fault:
            print(f"seed {seed}, {check}: {fault}", flush=True)
        if check == checks[-1] and (seed + 1 == options.stop or seed % 100 == 99):
            print(f"up to seed {seed}: {dict(sorted(counts.items()))}", flush=True)
    return bool(counts["faults"])


sys.exit(main())
