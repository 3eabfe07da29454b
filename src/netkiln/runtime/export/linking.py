"""Makes libraries and programs of an object. All but the static library need the ziglang package."""

import importlib.util
import struct
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from netkiln.backends.cpu.target import Target
from netkiln.errors import Error, UnsupportedError

INSTALL = 'pip install "netkiln[export]"'


def static_library(member: str, code: bytes, symbols: Sequence[str]) -> bytes:
    """An ar archive of one object, with the index that linkers need."""

    def entry(name: str, content: bytes) -> bytes:
        header = f"{name:16}{0:<12}{0:<6}{0:<6}{644:<8}{len(content):<10}`\n"
        return header.encode() + content + b"\n" * (len(content) % 2)

    def index(offset: int) -> bytes:
        table = struct.pack(f">{1 + len(symbols)}I", len(symbols), *[offset] * len(symbols))
        return b"!<arch>\n" + entry("/", table + "".join(f"{symbol}\0" for symbol in symbols).encode())

    return index(len(index(0))) + entry(f"{member}/", code)


def can_link() -> bool:
    return importlib.util.find_spec("ziglang") is not None


def shared_library_name(name: str, target: Target) -> str | None:
    """None where there is no system to load one."""
    names = {"linux": f"lib{name}.so", "apple": f"lib{name}.dylib", "windows": f"{name}.dll", "wasm": f"{name}.wasm"}
    return next((file for system, file in names.items() if system in target.triple), None)


def link_shared(folder: Path, code: str, library: str, symbols: Sequence[str], target: Target) -> None:
    if "wasm" in target.triple:
        exports = [f"--export={symbol}" for symbol in (*symbols, "__heap_base")]
        _zig(folder, "wasm-ld", "--no-entry", "-z", "stack-size=1048576", *exports, code, "-o", library)
    elif "linux" in target.triple:
        _zig(folder, "ld.lld", "-shared", "-soname", library, code, "-o", library)
    else:
        _zig(folder, "cc", "-shared", code, "-o", library)


def link_program(folder: Path, source: str, code: str, program: str, target: Target) -> None:
    if "wasm" in target.triple or "none" in target.triple:
        raise UnsupportedError("the example program needs an operating system, which this target lacks")
    system = ["-target", f"{target.triple.split('-')[0]}-linux-musl"] if "linux" in target.triple else []
    _zig(folder, "cc", *system, "-O2", source, code, "-o", program)


def _zig(folder: Path, *arguments: str) -> None:
    if not can_link():
        raise UnsupportedError(f"linking needs the ziglang package: {INSTALL}")
    done = subprocess.run([sys.executable, "-m", "ziglang", *arguments], cwd=folder, capture_output=True, text=True)
    if done.returncode:
        raise Error(f"the linker failed: {done.stderr.strip()}")
