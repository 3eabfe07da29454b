"""What a cache key covers: a model's content, and netkiln's own code."""

import functools
import hashlib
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

_PACKAGE = Path(__file__).parents[1]
_SETTLED = 2 * 10**9  # nanoseconds; a file changed more recently may change again within its clock's tick
_FROM_1601_TO_1970 = 11_644_473_600 * 10**9  # nanoseconds between Windows' epoch and Python's
_PIECE, _BUFFER, _MOST_HASHERS = 32 << 20, 256 << 10, 8  # a large file is hashed in pieces, on several threads


class Seen(NamedTuple):
    stamp: tuple[int, ...]
    digest: str


def digest(*parts: object) -> str:
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:32]


def survey(model: Path, companions: Iterable[str], earlier: dict[str, Seen]) -> dict[str, Seen]:
    """The model's files by their paths from it. Only those whose size, times or inode have changed are hashed."""
    if not os.path.exists(model):  # `normpath` would find a file at "missing/../model"
        return {}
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


def content_digest_in_memory(content: bytes, suffix: str) -> str:
    """What `content_digest` gives for a lone file that holds these bytes, so that the two share their entries."""
    starts = range(0, max(len(content), 1), _PIECE)
    pieces = [hashlib.sha256(memoryview(content)[start : start + _PIECE]).hexdigest() for start in starts]
    return content_digest(Path(f"model{suffix}"), {os.curdir: Seen((), _joined(pieces))})


def _joined(pieces: list[str]) -> str:
    return pieces[0] if len(pieces) == 1 else digest(pieces)


def _see(path: Path, earlier: Seen | None) -> Seen:
    status = path.stat()
    changed = _change_time(path, status)
    stamp = (status.st_size, status.st_mtime_ns, changed, status.st_ino, status.st_dev)
    if earlier is not None and earlier.stamp == stamp:
        return earlier
    settled = time.time_ns() - changed > _SETTLED
    starts = range(0, max(status.st_size, 1), _PIECE)
    pieces = in_parallel(functools.partial(_hash_piece, path), starts, min(os.cpu_count() or 1, _MOST_HASHERS))
    return Seen(stamp if settled else (), _joined(pieces))


def _change_time(path: Path, status: os.stat_result) -> int:
    """When the file was last altered in any way. A program that puts the time of writing back moves this on."""
    if sys.platform != "win32":
        return status.st_ctime_ns
    import ctypes
    import msvcrt

    # Windows has the time too, but Python's `st_ctime` is the time of creation there.
    basic_info = (ctypes.c_int64 * 5)()  # the times of creation, access, writing and change; then the attributes
    with path.open("rb") as file:
        handle = ctypes.c_void_p(msvcrt.get_osfhandle(file.fileno()))
        if not ctypes.windll.kernel32.GetFileInformationByHandleEx(handle, 0, basic_info, ctypes.sizeof(basic_info)):
            raise ctypes.WinError()
    return 100 * max(basic_info[2:4]) - _FROM_1601_TO_1970  # FAT keeps no time of change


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
    """The same for the same code, wherever and whenever it was installed. It says nothing of the CPU."""
    python = sys.implementation.name, tuple(sys.version_info)
    return digest(_code_digest(), llvmlite.__version__, np.__version__, python)


def code_has_changed() -> bool:
    """Whether netkiln's files were edited under this process, which may then hold a mixture that no digest names."""
    # A container's file system may copy a file between layers, so only sizes and times of writing are compared.
    before, now = ({file: stamp[:2] for file, stamp in x.items()} for x in (_first_code_stamps(), _code_stamps()))
    return before != now


def _code_stamps() -> dict[str, tuple[int, ...]]:
    stamps: dict[str, tuple[int, ...]] = {}
    for file in _files(_PACKAGE):
        try:
            status = file.stat()
        except OSError:  # an editor's lock file, or one that has just been removed
            continue
        # No installer can set the last of these, whereas some give every file the same time of writing.
        stamps[file.path] = status.st_size, status.st_mtime_ns, status.st_ctime_ns
    return stamps


_first_code_stamps = functools.cache(_code_stamps)


def _code_digest() -> str:
    """Reading every file takes several times as long as listing them, so the cache keeps the digest by their stamps."""
    from netkiln.runtime import cache  # which imports this module

    stamps, key = _first_code_stamps(), digest("code", str(_PACKAGE))
    earlier_stamps, earlier = cache.load_record(key) or (None, "")
    if earlier_stamps == stamps:
        return earlier
    began, hashed = time.time_ns(), hashlib.sha256()
    for path in sorted(stamps):
        with suppress(OSError), open(path, "rb", buffering=0) as file:
            name, content = path.removeprefix(str(_PACKAGE)), file.read()
            hashed.update(ascii((name, len(content))).encode() + content)
    if all(began - changed > _SETTLED for _, _, changed in stamps.values()):
        cache.store_record(key, (stamps, hashed.hexdigest()))
    return hashed.hexdigest()
