"""Reads the inner loops of microkernels from their assembly, for CPUs that cannot be timed here."""

import re
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from support.compiled import random_array, trace

from netkiln import ir
from netkiln.backends.cpu.llvm.machine import compile_text
from netkiln.backends.cpu.planning import plan
from netkiln.ops.attention import Attention
from netkiln.ops.quantization import BlockMatMul, IntegerMatMul
from netkiln.runtime.compiler import kernels_for
from netkiln.runtime.export.targets import TARGETS

_DEPTH, _BLOCK = 512, 32
_AVX512 = TARGETS["x86-64-avx512"]
_TARGETS = TARGETS | {"vnni": replace(_AVX512, features=_AVX512.features | {"avx512vnni"})}


class Loop(NamedTuple):
    lines: list[str]

    def count(self, instruction):
        """How many of its instructions have a name that matches this pattern."""
        return sum(bool(re.fullmatch(instruction, line.split()[0])) for line in self.lines)

    @property
    def stack_accesses(self):
        return sum("[sp" in line or "(%rsp" in line for line in self.lines)


def _floats(columns, stored=ir.F32):
    weights = random_array(np.random.default_rng(0), (_DEPTH, columns), stored)
    return trace(lambda x: x @ ir.constant(weights).astype(ir.F32), x=("n", _DEPTH))


def _bytes(columns, rows=ir.I8):
    weights = random_array(np.random.default_rng(0), (_DEPTH, columns), ir.I8)
    return trace(lambda x: IntegerMatMul()(x, weights), x=(rows, ("n", _DEPTH)))


def _blocks(columns, codes):
    rng = np.random.default_rng(0)
    q, scales = random_array(rng, (_DEPTH, columns), codes), random_array(rng, (_DEPTH // _BLOCK, columns))
    return trace(lambda x: BlockMatMul(_BLOCK)(x, q, scales), x=("n", _DEPTH))


GRAPHS = {
    "floats": _floats,
    "halves": lambda columns: _floats(columns, ir.F16),
    "signed": _bytes,
    "unsigned": lambda columns: _bytes(columns, ir.U8),
    "4-bit": lambda columns: _blocks(columns, ir.dtypes.I4),
    "8-bit": lambda columns: _blocks(columns, ir.I8),
    "attention": lambda columns: trace(lambda x: Attention(0.1)(x, x, x), x=(1, 2, "n", columns)),
}


def loops_of(graph, target, precision, instruction):
    """The innermost loops of the graph's products that hold the instruction, those with most of it first."""
    machine = _TARGETS[target]
    module = kernels_for(plan(graph, machine, precision=precision), machine).finish()
    found = []
    for function in module.functions.values():
        if "multiply" in function.name and "region" not in function.name:
            found += _innermost(compile_text(module.alone(function), machine, as_object=False).decode())
    return sorted((loop for loop in found if loop.count(instruction)), key=lambda loop: -loop.count(instruction))


def _innermost(assembly):
    """Each run of instructions from a label to a jump back to it, with no label between."""
    label, lines = None, []
    for line in map(str.strip, assembly.splitlines()):
        if start := re.match(r"(\.LBB\w+):", line):
            label, lines = start[1], []
        elif line and not line.startswith(("//", "#", ".")):
            lines.append(line)
            if label and line.split()[-1] == label:
                yield Loop(lines.copy())
                label = None
