"""This CPU as the cache knows it, and the families of CPUs whose entries it can run. None of this loads LLVM."""

import functools
import importlib
import itertools
import os
import sys
from typing import NamedTuple

HOST = "host"


_X86_V3 = "sse2 pni ssse3 sse4_1 sse4_2 popcnt cx16 lahf_lm avx avx2 fma f16c bmi1 bmi2 abm movbe xsave"
_X86_V4 = f"{_X86_V3} avx512f avx512vl avx512bw avx512dq avx512cd"

FAMILIES = {
    "x86-64-avx512": ("x86_64", _X86_V4, "AVX512F AVX512VL AVX512BW AVX512DQ"),
    "x86-64-avx2": ("x86_64", _X86_V3, "AVX2 FMA3 F16C"),
    "aarch64-i8mm": ("aarch64", "fp asimd asimddp i8mm bf16", "ASIMDDP"),
    "aarch64-dotprod": ("aarch64", "fp asimd asimddp", "ASIMDDP"),
    "aarch64": ("aarch64", "fp asimd", "ASIMD"),
}
"""Those of an export's targets that run Linux, the fastest first.

Each has its architecture, then Linux's names for every extension that its code may use, including those that LLVM
infers from its CPU's name. Last come the chief ones by NumPy's names: NumPy asks the CPU itself, whereas under an
emulator Linux shows the flags of the machine below.
"""

_FIELDS = ("model", "cpu family", "cache size", "flags", "Features", "CPU ", "isa")


class Cpu(NamedTuple):
    architecture: str
    description: tuple[str, ...]
    """On Linux, the lines of /proc/cpuinfo that do not vary from one core or moment to the next."""
    probed: tuple[str, ...] = ()


@functools.cache
def this_cpu() -> Cpu:
    if sys.platform != "linux":
        from netkiln.backends.cpu.llvm.host import host_cpu, host_features, host_triple

        return Cpu(host_triple(), (host_cpu(), *sorted(name for name, has in host_features().items() if has)))
    with open("/proc/cpuinfo") as file:
        first_core = itertools.takewhile(str.strip, file)
        description = tuple(line for line in first_core if line.startswith(_FIELDS))
    probed = getattr(importlib.import_module("numpy._core._multiarray_umath"), "__cpu_features__", {})
    return Cpu(os.uname().machine, description, tuple(name for name, has in probed.items() if has))


def runnable_targets() -> list[str]:
    """The targets whose entries this process may use, the best first."""
    if os.environ.get("NETKILN_TARGET"):  # it asks for one kind of kernel, and no other will do
        return [HOST]
    cpu = this_cpu()
    flags = {flag for line in cpu.description if line.startswith(("flags", "Features")) for flag in line.split()}
    return [HOST] + [
        name
        for name, (architecture, listed, probed) in FAMILIES.items()
        if architecture == cpu.architecture and flags >= set(listed.split()) and set(cpu.probed) >= set(probed.split())
    ]


def identity(target: str) -> object:
    """What a cache key says of a target. A family's is the same on every machine."""
    return (this_cpu(), os.environ.get("NETKILN_TARGET")) if target == HOST else target
