"""The machines that a model can be exported for."""

from netkiln.backends.cpu.llvm.machine import host_target
from netkiln.backends.cpu.target import Target
from netkiln.errors import UnsupportedError

_AVX2 = frozenset(["sse2", "sse4.1", "avx", "avx2", "fma", "f16c"])
_AVX512 = _AVX2 | {"avx512f", "avx512vl", "avx512bw", "avx512dq"}
_X86, _ARM = "x86_64-unknown-linux-gnu", "aarch64-unknown-linux-gnu"

TARGETS = {
    "x86-64-avx2": Target(_X86, "x86-64-v3", _AVX2).shaped_like("avx2"),
    "x86-64-avx512": Target(_X86, "x86-64-v4", _AVX512, l2_bytes=1 << 20).shaped_like("avx512"),
    "aarch64": Target(_ARM, "generic", frozenset(["neon"])).shaped_like("neon"),
    "aarch64-dotprod": Target(_ARM, "generic", frozenset(["neon", "dotprod"])).shaped_like("neon"),
    "aarch64-i8mm": Target(_ARM, "generic", frozenset(["neon", "dotprod", "i8mm", "bf16"])).shaped_like("neon"),
    "wasm": Target("wasm32-unknown-unknown", "generic", frozenset(["simd128", "bulk-memory"])),
    # Its vectors are scalars in 32 float registers, and its fast memory is all the RAM there is.
    "cortex-m": Target("thumbv7em-unknown-none-eabihf", "cortex-m4", frozenset(), registers=8, l2_bytes=64 << 10),
}


def target_named(name: str) -> Target:
    if name != "host" and name not in TARGETS:
        raise UnsupportedError(f'the target "{name}" is not one of host, {", ".join(TARGETS)}')
    return TARGETS.get(name) or host_target()


def name_of_target(target: Target) -> str:
    """For a report. A machine that is not in the table goes by its CPU."""
    return next((name for name, each in TARGETS.items() if each == target), f"host ({target.cpu})")
