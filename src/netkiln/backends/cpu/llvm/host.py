"""What LLVM and the system say of this machine, without the cost of importing the code generator."""

import ctypes
import functools
from collections.abc import Iterator
from pathlib import Path

import llvmlite.binding as llvm

from netkiln import forks

_HWCAP, _HWCAP2 = 16, 26  # Linux's numbers for two words of flags
_ARM_EXTENSIONS = {
    "fullfp16": ("FEAT_FP16", _HWCAP, 10),
    "dotprod": ("FEAT_DotProd", _HWCAP, 20),
    "i8mm": ("FEAT_I8MM", _HWCAP2, 13),
    "bf16": ("FEAT_BF16", _HWCAP2, 14),
}
"""By LLVM's name for each: Apple's name, and Linux's word and bit."""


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
    """Whether the CPU has each extension that can be tested for."""
    with forks.postponed():
        features = dict(llvm.get_host_cpu_features())
    if host_triple().startswith(("aarch64", "arm64")):
        features |= {"neon": True, **_arm_extensions()}
    return features


def _arm_extensions() -> dict[str, bool]:
    """Only the system knows of these, and LLVM does not ask it everywhere."""
    if "apple" in host_triple():
        return {name: _sysctl(f"hw.optional.arm.{apples}") == 1 for name, (apples, _, _) in _ARM_EXTENSIONS.items()}
    if "linux" in host_triple():
        flags = ctypes.CFUNCTYPE(ctypes.c_ulong, ctypes.c_ulong)(("getauxval", ctypes.CDLL(None)))
        return {name: bool(flags(word) >> bit & 1) for name, (_, word, bit) in _ARM_EXTENSIONS.items()}
    return {}


def _sysctl(name: str) -> int:
    """One of macOS's numbers, or 0 if this version has none of that name."""
    number, size = ctypes.c_int64(0), ctypes.c_size_t(8)
    ctypes.CDLL(None).sysctlbyname(name.encode(), ctypes.byref(number), ctypes.byref(size), None, ctypes.c_size_t(0))
    return number.value


def cache_sizes() -> Iterator[tuple[int, int]]:
    """The level and the bytes of each data cache, where the system tells them."""
    for size in Path("/sys/devices/system/cpu/cpu0/cache").glob("index*/size"):
        if size.with_name("type").read_text().strip() != "Instruction":
            yield int(size.with_name("level").read_text()), int(size.read_text().strip().removesuffix("K")) << 10
