"""Tests the tests: puts a 1% error into one element of one kernel's output, and sees whether the bounds object."""

import random
import zlib
from collections import Counter
from contextlib import suppress
from unittest import mock

import numpy as np

from netkiln import ir
from netkiln.plan.launch import Launch, members_of, with_members
from netkiln.runtime import compiler
from random_graphs.bounds import Allowance, bound_outputs
from random_graphs.compiling import compiler_for, rounds_operands
from random_graphs.intervals import UndecidedError
from random_graphs.oracle import objection_to

_ERROR = 0.01
_GROSS_ERROR = 0.5
_LEAST_GROWTH = 10
"""An error that is 50 times as large moves the outputs at least this much further, unless it cancels."""


class _Saboteur:
    """Sees each kernel's float output as the model runs, and changes one element of the chosen kernel's."""

    def __init__(self, seed):
        self.random, self.seen, self.chosen = random.Random(seed), set(), None
        self.error = _ERROR

    def pass_on(self, kernel, array):
        wide = array.astype(ir.F64)
        wrong = ir.dtypes.convert(wide * (1 + _ERROR), array.dtype)
        places = np.flatnonzero(np.isfinite(wide) & (wrong.astype(ir.F64) != wide))
        array = array.copy()
        if places.size:
            self.seen.add(kernel)
            if kernel == self.chosen:
                at, self.chosen = self.random.choice(places), None  # in a loop, only one iteration suffers
                array.flat[at] = ir.dtypes.convert(wide * (1 + self.error), array.dtype).flat[at]
        return array


class _Tap(ir.Call, abstract=True):
    saboteur: _Saboteur
    kernel: int

    def infer(self, x):
        return x.type

    def evaluate(self, x):
        return self.saboteur.pass_on(self.kernel, x)


def _tap_kernels(planned, saboteur, taps):
    """Makes each float output of a planned graph's launches pass through the saboteur."""
    nodes, singles = [], [node for node in with_members(planned.nodes) if not members_of(node)]
    last_writers = {y: node for node in singles for y in node.outputs}
    for node in singles:
        nodes.append(node)
        for body in node.op.bodies():
            _tap_kernels(body, saboteur, taps)
        if isinstance(node.op, Launch) and (y := node.outputs[0]).dtype in ir.FLOATS and last_writers[y] is node:
            untapped = ir.Value(y.type, y.builder, node)
            for earlier in nodes:  # several launches may each write a part of it
                earlier.inputs = tuple(untapped if x is y else x for x in earlier.inputs)
                earlier.outputs = tuple(untapped if x is y else x for x in earlier.outputs)
            taps.append(ir.Node(_Tap(saboteur, len(taps)), (untapped,), (y,), node.origin))
            nodes.append(taps[-1])
    planned.nodes = nodes
    return planned


def _differ(clean, spoiled):
    return any(x.dtype != ir.STRING and x.tobytes() != spoiled[name].tobytes() for name, x in clean.items())


def _distance(clean, spoiled):
    """The most that any element has moved."""
    numbers = [(x.astype(ir.F64), spoiled[name].astype(ir.F64)) for name, x in clean.items() if x.dtype != ir.STRING]
    if any(x.shape != y.shape or (np.isfinite(x) != np.isfinite(y)).any() for x, y in numbers):
        return np.inf
    return max(np.abs(x - y)[np.isfinite(x)].max(initial=0) for x, y in numbers)


def injected(case):
    """Counts the graph as reached if the error changes an output, and then as caught or missed.

    An error may cancel, as one in the peak that a softmax subtracts does. The outputs then differ only in how they are
    rounded, so they are right, and the error has not reached them.
    """
    if case.layers:
        case.state, runs = {}, dict.fromkeys(range(len(case.runs)))
    elif not (runs := {at: oracle for at, oracle in enumerate(case.oracles) if oracle.outputs is not None}):
        return Counter(["no valid inputs"])
    saboteur, plan = _Saboteur(zlib.crc32(str(case.graph).encode())), compiler.plan
    with (
        mock.patch.object(compiler, "plan", lambda *given, **more: _tap_kernels(plan(*given, **more), saboteur, [])),
        compiler_for(case) as compile_for,
        compile_for(1) as model,
    ):
        allowance = Allowance(fuses_halves=True, bf16_products=rounds_operands(case))
        clean = {at: model.run(case.runs[at]) for at in runs}
        if not saboteur.seen:
            return Counter(["no kernel gives a float that 1% changes"])
        kernel, outcome = saboteur.random.choice(sorted(saboteur.seen)), ["not reached"]
        for at, oracle in runs.items():
            saboteur.chosen, saboteur.error, draws = kernel, _ERROR, saboteur.random.getstate()
            if not _differ(clean[at], outputs := model.run(case.runs[at])):
                continue
            with suppress(UndecidedError):
                if oracle:
                    objection = oracle.objection(outputs)
                else:
                    objection = objection_to(outputs, bound_outputs(case.graph, case.runs[at], allowance, outputs))
                if objection:
                    return Counter(["reached", "caught"])
            saboteur.chosen, saboteur.error = kernel, _GROSS_ERROR
            saboteur.random.setstate(draws)  # so that it picks the same element
            if _distance(clean[at], model.run(case.runs[at])) >= _LEAST_GROWTH * _distance(clean[at], outputs):
                outcome = ["reached", "missed"]
            elif "missed" not in outcome:
                outcome = ["cancelled"]
    return Counter(outcome)
