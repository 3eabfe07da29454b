"""Compiles a case under its settings."""

import os
from contextlib import ExitStack, contextmanager
from dataclasses import fields, replace
from unittest import mock

import netkiln
from netkiln.backends.cpu.llvm.machine import host_target
from netkiln.runtime import compiler

_FINE_DIVISION = {
    "netkiln.plan.template._WORK_PER_TASK": 1,
    "netkiln.plan.loops._CHUNK": 32,
    "netkiln.plan.partials._BLOCK_ELEMENTS": 16,
    "netkiln.plan.partials._BLOCK_ROWS": 3,
}


def _with_caches(target, l2_bytes):
    sizes = {field.name: getattr(target, field.name) for field in fields(target) if field.name.endswith("_bytes")}
    return replace(target, **{name: max(size * l2_bytes // target.l2_bytes, 256) for name, size in sizes.items()})


def rounds_operands(case):
    """Whether products round both operands to bfloat16. It must be asked inside `compiler_for`."""
    return case.precision == "bf16" and any("bf16" in feature for feature in host_target().features)


@contextmanager
def compiler_for(case):
    """Gives a function from a count of threads to a model. All its models share their builds."""
    builds, build, interpreter_code = {}, compiler.Compiler.build, compiler.interpreter_code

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
        # The interpreter does not depend on the caches, so one compile of it serves them all.
        patches.enter_context(mock.patch.object(compiler, "interpreter_code", lambda _: interpreter_code(usual)))
        if case.layers:
            patches.enter_context(mock.patch.object(compiler.Compiler, "build", build_once))
        for name, value in _FINE_DIVISION.items() if case.divides_finely else ():
            patches.enter_context(mock.patch(name, value))
        yield compile_for
