"""What LLVM says of this machine, without the cost of importing the code generator."""

import functools

import llvmlite.binding as llvm

from netkiln import forks


@functools.cache
def host_triple() -> str:
    with forks.postponed():
        return str(llvm.get_process_triple())


@functools.cache
def host_cpu() -> str:
    with forks.postponed():
        return str(llvm.get_host_cpu_name())


@functools.cache
def host_features() -> dict[str, bool]:
    """Whether the CPU has each extension that LLVM can test for."""
    with forks.postponed():
        return dict(llvm.get_host_cpu_features())
