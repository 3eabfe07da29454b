"""LLVM's side: what this machine's CPU can do, and machine code for any target."""

import functools
import os
from dataclasses import replace

import llvmlite.binding as llvm

from netkiln import forks
from netkiln.backends.cpu.llvm.codegen import generate
from netkiln.backends.cpu.llvm.emit import Module
from netkiln.backends.cpu.llvm.host import cache_sizes, host_cpu, host_features, host_triple
from netkiln.backends.cpu.target import FAMILIES, Target
from netkiln.errors import UnsupportedError

_NEEDS = {
    "avx512": {"avx512f", "avx512vl", "avx512bw", "avx512dq"},
    "avx2": {"avx2", "fma", "f16c"},
    "neon": {"neon"},
    "portable": set[str](),
}
_WIDE = ("avx512", "avx10", "amx", "evex")
_ABOVE = {"avx2": _WIDE, "neon": _WIDE, "portable": ("avx", "amx", "evex", "fma", "f16c", "xop", "v")}
"""For a family, the prefixes of the x86 extensions that its kernels do without."""


def host_target() -> Target:
    """This machine. NETKILN_TARGET may name another family, whose kernels then run here."""
    family = os.environ.get("NETKILN_TARGET")
    if not family:
        return _host()
    if family not in FAMILIES:
        raise UnsupportedError(f'NETKILN_TARGET is "{family}", but must be one of {", ".join(FAMILIES)}')
    host = _host()
    if family in _ABOVE and host.triple.startswith("x86_64"):
        kept = frozenset(name for name in host.features if not name.startswith(_ABOVE[family]))
        host = replace(host, cpu="x86-64", features=kept)
    return host.shaped_like(family)


@functools.cache
def _host() -> Target:
    features = frozenset(name for name, present in host_features().items() if present)
    target = Target(host_triple(), host_cpu(), features)
    caches = dict(cache_sizes())
    target = replace(target, l2_bytes=caches.get(2, target.l2_bytes), l3_bytes=caches.get(3, target.l3_bytes))
    return target.shaped_like(next(family for family, needs in _NEEDS.items() if needs <= features))


@functools.cache
def _idle_machines(triple: str, cpu: str, features: frozenset[str]) -> list[tuple[llvm.TargetMachine, str]]:
    """Those that no thread is using. A machine's first function costs more than most, so it is kept."""
    return []


@functools.cache
def _register_targets() -> None:
    """Once only, since it writes what compiling threads read. It takes under a millisecond for them all."""
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()


def _new_machine(target: Target) -> tuple[llvm.TargetMachine, str]:
    """With the lines that tell a module of it."""
    features = [f"+{name}" for name in sorted(target.features)]
    if target.triple == host_triple() and target.cpu == host_cpu():
        # A virtual machine may hide extensions that the CPU's name implies.
        features = [f"-{name}" for name in host_features() if name not in target.features] + features
    with forks.postponed():
        _register_targets()
        kind = llvm.Target.from_triple(target.triple)
        machine = kind.create_target_machine(target.cpu, ",".join(features), opt=2, reloc="pic", codemodel="default")
        with machine.target_data as layout:
            return machine, f'target triple = "{target.triple}"\ntarget datalayout = "{layout}"\n'


def compile_text(text: str, target: Target, as_object: bool = True) -> bytes:
    """Position-independent object code, or else assembly. Many threads may be here at once."""
    idle = _idle_machines(target.triple, target.cpu, target.features)
    try:
        machine, header = idle.pop()
    except IndexError:
        machine, header = _new_machine(target)
    try:
        with forks.postponed_together():
            return generate(header + text, machine, as_object)
    finally:
        idle.append((machine, header))


def compile_module(module: Module) -> bytes:
    """The whole module as one object."""
    return compile_text(str(module), module.target)


def assembly(module: Module) -> str:
    return compile_text(str(module), module.target, as_object=False).decode()
