"""Turns denormals off for the multiplications of products, which x86 would take a hundred cycles each over.

Elementwise work must stay exact, so a kernel multiplies into scratch with denormals off, and then runs its epilogue
with them on. Arm's cores take denormals at full speed, and WebAssembly has no such switch.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from netkiln.backends.cpu.llvm.emit import Function
from netkiln.backends.cpu.llvm.values import I32, Val

_READS_AS_ZERO = 0x0040
_FLUSHES_TO_ZERO = 0x8000
_WAS_INEXACT = 0x0020
"""A sticky flag, which any arithmetic raises. Clearing it with each switch would make the CPU stall to raise it."""


@contextmanager
def flushing_denormals(k: Function, wanted: bool | Val = True) -> Iterator[None]:
    """In this block denormal operands and results are zero. It must not hold a `ret` or a `leave` that ends it.

    If only the run knows whether that is `wanted`, it must be a word of the arguments, and 0 or 1.
    """
    if wanted is False or not k.target.triple.startswith("x86_64"):
        yield
        return
    exact, flushing = k.stack(I32, 1), k.stack(I32, 1)
    with k.at_entry():
        k.call_void("llvm.x86.sse.stmxcsr", exact.address)
        exact[0] = exact[0] | _WAS_INEXACT
        bits = _READS_AS_ZERO | _FLUSHES_TO_ZERO
        flushing[0] = exact[0] | (wanted.to(I32) * bits if isinstance(wanted, Val) else bits)
    k.call_void("llvm.x86.sse.ldmxcsr", flushing.address)
    yield
    k.call_void("llvm.x86.sse.ldmxcsr", exact.address)
