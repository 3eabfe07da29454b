"""Compiles a case under its settings."""

import functools
import os
from contextlib import ExitStack, contextmanager
from dataclasses import fields, replace
from unittest import mock

import netkiln
from netkiln.backends.cpu.llvm.machine import host_target
from netkiln.runtime import compiler

_write_interpreter = compiler.interpreter_text.__wrapped__
_FINE_DIVISION = {
    "netkiln.backends.cpu.schedule.TICKS_WORTH_A_THREAD": 1,
    "netkiln.plan.partials._BLOCK_ELEMENTS": 16,
    "netkiln.plan.partials._BLOCK_ROWS": 3,
    # Every chain that is possible then looks worthwhile, on any number of threads, and has bands of one step.
    "netkiln.plan.chains._SMALLEST_RESULT": 0,
    "netkiln.plan.chains._TICKS_PER_BARRIER": 10**12,
    "netkiln.backends.cpu.templates.product.plan._ROWS_WORTH_A_CALL": 1,
    "netkiln.backends.cpu.templates.product.plan._ROWS_WORTH_STREAMING_WEIGHTS": 1,
    "netkiln.plan.batches._TRAFFIC_PER_WEIGHT_BYTE": 10**-6,
    "netkiln.plan.batches._SHARE_OF_OWN_CACHE": 0,
    "netkiln.plan.batches._SHARE_OF_SHARED_CACHE": 0,
}


def _with_caches(target, l2_bytes):
    sizes = {field.name: getattr(target, field.name) for field in fields(target) if field.name.endswith("_bytes")}
    return replace(target, **{name: max(size * l2_bytes // target.l2_bytes, 256) for name, size in sizes.items()})


@functools.cache
def _interpreter(target, divides_finely):
    """It does not depend on the caches, so one compile serves them all. The scheduler's thresholds are compiled in."""
    return _write_interpreter(target)


def rounds_operands(case):
    """Whether products round both operands to bfloat16. It must be asked inside `compiler_for`."""
    return case.precision == "bf16" and host_target().has_fast_bf16


@contextmanager
def compiler_for(case):
    """Gives a function from a count of threads to a model. All its models share their builds."""
    builds, build = {}, compiler.Compiler.build

    def build_once(self, graph, variant, *arguments, **settings):
        if variant not in builds:
            builds[variant] = build(self, graph, variant, *arguments, **settings)
        return builds[variant]

    def compile_for(threads):
        options = {"templates": case.templates, "precision": case.precision, "state": case.state or None}
        return netkiln.compile(case.graph, threads=threads, **options)

    with ExitStack() as patches:
        patches.enter_context(mock.patch.dict(os.environ, NETKILN_TARGET=case.target, NETKILN_GUARD=case.guard))
        usual = host_target()
        target = _with_caches(usual, case.cache_bytes or usual.l2_bytes)
        patches.enter_context(mock.patch.object(compiler, "host_target", lambda: target))
        patches.enter_context(
            mock.patch.object(compiler, "interpreter_text", lambda _: _interpreter(usual, case.divides_finely))
        )
        if case.layers:
            patches.enter_context(mock.patch.object(compiler.Compiler, "build", build_once))
        for name, value in _FINE_DIVISION.items() if case.divides_finely else ():
            patches.enter_context(mock.patch(name, value))
        yield compile_for
