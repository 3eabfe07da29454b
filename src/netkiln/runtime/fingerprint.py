"""What a cache key covers: a model's content, the CPU and netkiln's own code."""

import functools
import hashlib
import itertools
import os
import sys
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import llvmlite
import numpy as np

from netkiln.background import in_parallel

_CPU_FIELDS = ("model", "cpu family", "cache size", "flags", "Features", "CPU ", "isa")
_SETTLED = 2 * 10**9  # nanoseconds; a file changed more recently may change again within its clock's tick
_PIECE, _BUFFER, _MOST_HASHERS = 32 << 20, 256 << 10, 8  # a large file is hashed in pieces, on several threads


class Seen(NamedTuple):
    stamp: tuple[int, ...]
    digest: str


def digest(*parts: object) -> str:
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:32]


def survey(model: Path, companions: Iterable[str], earlier: dict[str, Seen]) -> dict[str, Seen]:
    """The model's files by their paths from it. Only those whose size, times or inode have changed are hashed."""
    own = [os.path.relpath(file.path, model) for file in _files(model)] if model.is_dir() else [os.curdir]
    found = {}
    for name in sorted({*own, *companions}):
        path = Path(os.path.normpath(model / name))
        with suppress(OSError):  # the reader reports it, if it matters
            if path.is_file():
                found[name] = _see(path, earlier.get(name))
    return found


def content_digest(model: Path, files: dict[str, Seen]) -> str:
    return digest(model.suffix, [(name, seen.digest) for name, seen in files.items()])


def _see(path: Path, earlier: Seen | None) -> Seen:
    status = path.stat()
    stamp = (status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino, status.st_dev)
    if earlier is not None and earlier.stamp == stamp:
        return earlier
    settled = time.time_ns() - status.st_ctime_ns > _SETTLED
    starts = range(0, max(status.st_size, 1), _PIECE)
    pieces = in_parallel(functools.partial(_hash_piece, path), starts, min(os.cpu_count() or 1, _MOST_HASHERS))
    return Seen(stamp if settled else (), pieces[0] if len(pieces) == 1 else digest(pieces))


def _hash_piece(path: Path, start: int) -> str:
    hashed, buffer = hashlib.sha256(), memoryview(bytearray(_BUFFER))
    with path.open("rb") as file:
        file.seek(start)
        while file.tell() < start + _PIECE and (count := file.readinto(buffer)):
            hashed.update(buffer[:count])
    return hashed.hexdigest()


def _files(folder: Path) -> Iterator[os.DirEntry[str]]:
    pending = [str(folder)]
    while pending:
        with suppress(OSError), os.scandir(pending.pop()) as entries:
            for entry in entries:
                if not entry.is_dir(follow_symlinks=False):
                    yield entry
                elif entry.name != "__pycache__":
                    pending.append(entry.path)


@functools.cache
def compiler_digest() -> str:
    code = sorted(
        (file.path, file.stat().st_size, file.stat().st_mtime_ns) for file in _files(Path(__file__).parents[1])
    )
    return digest(code, llvmlite.__version__, np.__version__, sys.version, _cpu())


def _cpu() -> object:
    """Linux can describe it without the cost of loading LLVM."""
    if sys.platform != "linux":
        from netkiln.backends.cpu.llvm.machine import host_target

        return host_target().triple, host_target().cpu, sorted(host_target().features)
    with open("/proc/cpuinfo") as file:
        first = iter(file.readline, "\n")
        return [line for line in itertools.takewhile(bool, first) if line.startswith(_CPU_FIELDS)]
