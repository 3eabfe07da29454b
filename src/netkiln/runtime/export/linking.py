"""Makes libraries and programs of an object. All but the static library need the ziglang package."""

import importlib.util
import struct
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from netkiln.backends.cpu.target import Target
from netkiln.errors import Error, UnsupportedError
from netkiln.files import temporary_folder

INSTALL = 'pip install "netkiln[export]"'
_ARCHIVE = b"!<arch>\n"


def static_library(code: bytes, symbols: Sequence[str], target: Target) -> bytes:
    """An ar archive of one object, with the index that linkers need."""
    return _apple_archive(code, symbols) if "apple" in target.triple else _gnu_archive(code, symbols)


def _member(name: str, content: bytes) -> bytes:
    header = f"{name:16}{0:<12}{0:<6}{0:<6}{644:<8}{len(content):<10}`\n"
    return header.encode() + content + b"\n" * (len(content) % 2)


def _gnu_archive(code: bytes, symbols: Sequence[str]) -> bytes:
    """Microsoft's linker takes this kind too."""

    def start(code_offset: int) -> bytes:
        table = struct.pack(f">{1 + len(symbols)}I", len(symbols), *[code_offset] * len(symbols))
        return _ARCHIVE + _member("/", table + "".join(f"{symbol}\0" for symbol in symbols).encode())

    return start(len(start(0))) + _member("model.o/", code)


def _apple_archive(code: bytes, symbols: Sequence[str]) -> bytes:
    """BSD's kind, in which a member's name precedes its content. Apple's linker wants each content aligned to 8."""

    def member(name: str, content: bytes) -> bytes:
        # A header has 60 bytes, so a name of 12 restores the alignment.
        return _member("#1/12", name.encode().ljust(12, b"\0") + content + bytes(-len(content) % 8))

    def start(code_offset: int) -> bytes:
        table, names = b"", b""
        for symbol in symbols:
            table += struct.pack("<II", len(names), code_offset)
            names += f"_{symbol}\0".encode()
        names += bytes(-len(names) % 8)
        index = struct.pack("<I", len(table)) + table + struct.pack("<I", len(names)) + names
        return _ARCHIVE + member("__.SYMDEF", index)

    return start(len(start(0))) + member("model.o", code)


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
    elif "apple" in target.triple:
        _cc(folder, target, "-shared", f"-Wl,-install_name,@rpath/{library}", code, "-o", library)
    else:
        # A DLL shows only the functions that are listed. The linker also leaves NAME.lib, for programs to link with.
        (listing := folder / "exports.def").write_text("\n".join(["EXPORTS", *symbols, ""]))
        import_library = f"-Wl,--out-implib,{Path(library).stem}.lib"
        _cc(folder, target, "-shared", "-s", import_library, listing.name, code, "-o", library)
        listing.unlink()


def link_program(folder: Path, source: str, code: str, program: str, target: Target) -> None:
    if "wasm" in target.triple or "none" in target.triple:
        raise UnsupportedError("the example program needs an operating system, which this target lacks")
    if "windows" in target.triple:
        _cc(folder, target, "-O2", "-s", source, code, "-o", f"{program}.exe")
    else:
        _cc(folder, target, "-O2", source, code, "-o", program)


def _cc(folder: Path, target: Target, *arguments: str) -> None:
    """Zig brings its own C library for each of these systems, so nothing else need be installed."""
    systems = {"linux": "linux-musl", "apple": "macos", "windows": "windows-gnu"}
    system = next(zigs for llvms, zigs in systems.items() if llvms in target.triple)
    architecture = target.triple.partition("-")[0].replace("arm64", "aarch64")
    with temporary_folder() as scratch:
        if "windows" in target.triple:
            # Code that uses floats names this variable, which only Microsoft's C library defines.
            (source := scratch / "floats.c").write_text("int _fltused;\n")
            arguments = (*arguments, str(source))
        _zig(folder, "cc", "-target", f"{architecture}-{system}", *arguments)


def _zig(folder: Path, *arguments: str) -> None:
    if not can_link():
        raise UnsupportedError(f"linking needs the ziglang package: {INSTALL}")
    done = subprocess.run([sys.executable, "-m", "ziglang", *arguments], cwd=folder, capture_output=True, text=True)
    if done.returncode:
        raise Error(f"the linker failed: {done.stderr.strip()}")
