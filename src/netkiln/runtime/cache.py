"""The folder of compiled models.

An entry is one file: the weights, a label on one line, the pickled rest, and a trailer. It appears by a rename, so
processes need no lock, and it is as trusted as any other code that the user keeps. The cache never fails a compile:
what cannot be read is built again, and what cannot be written stays in memory.

Beside the entries lie the objects of single functions, for later compiles to reuse. No entry depends on them.
"""

from __future__ import annotations

import itertools
import mmap
import os
import pickle
import re
import stat
import struct
import time
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

from netkiln.contents import cache_folder
from netkiln.errors import UnsupportedError
from netkiln.runtime.builds import Build
from netkiln.runtime.fingerprint import Seen
from netkiln.runtime.weights import WeightWriter

_DEFAULT_MEGABYTES = 10_240
_MAGIC = b"netkiln\x02"  # the last byte is the format's version
_TRAILER = struct.Struct("<8sQIIq")
"""The magic, the weights' size and checksum, the rest's checksum, and the time that the file is sealed with."""
_OURS = r"[0-9a-f]{32}\.(model|files|object|\w+\.partial)"
_MOST_OBJECTS = 4096  # enough for about a hundred models; every compile has to look at them all
_ABANDONED = 3600  # the seconds after which a partial file is taken for a dead process's


def load(key: str) -> Build | None:
    path = cache_folder() / f"{key}.model"
    with suppress(OSError, ValueError, struct.error, AttributeError, ImportError), path.open("rb") as file:
        return _read(file, path)
    return None


def _read(file: IO[bytes], path: Path) -> Build | None:
    content = memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
    magic, size, weights_checksum, checksum, seal = _TRAILER.unpack(content[-_TRAILER.size :])
    weights, rest = content[:size], content[size : -_TRAILER.size]
    if magic != _MAGIC or not rest or zlib.crc32(rest) != checksum:
        return None
    # Any write moves the time off the seal, so the weights are read through only then.
    status = os.fstat(file.fileno())
    if status.st_mtime_ns != seal and zlib.crc32(weights) != weights_checksum:
        return None
    # Root could set a read-only file's times too, but a container would then copy the whole file out of its image.
    if status.st_mode & stat.S_IWUSR:
        with suppress(OSError):
            os.utime(path, ns=(time.time_ns(), seal))
    file.seek(size)
    return Build(*pickle.loads(rest[len(file.readline()) :]))._replace(weights=weights)


def label_of(path: Path) -> bytes:
    """Empty if the file is not an entry of this format."""
    with path.open("rb") as file:
        file.seek(-_TRAILER.size, os.SEEK_END)
        magic, size, *_ = _TRAILER.unpack(file.read())
        file.seek(min(size, file.tell()))
        return file.readline() if magic == _MAGIC else b""


def store(key: str, make: Callable[[WeightWriter], Build], label: bytes) -> Build | None:
    """Make a build straight into a new entry, and map that. None if the folder cannot take it."""
    with suppress(OSError, pickle.PicklingError), _publishing(key, "model") as (file, partial):
        build = make(weights := WeightWriter(file))
        rest = label + b"\n" + _pickled(build)
        seal = (int(time.time()) // 2 - 2) * 2 * 10**9  # in the past, and a time that every file system can hold
        file.write(rest + _TRAILER.pack(_MAGIC, weights.size, weights.checksum, zlib.crc32(rest), seal))
        file.flush()
        os.utime(partial, ns=(time.time_ns(), seal))
    stored = load(key)
    _trim()
    return stored


def _pickled(build: Build) -> bytes:
    try:
        return pickle.dumps((build.interface, build.compiled))
    except (AttributeError, TypeError) as error:  # it calls a user's operator that has no name to be imported by
        raise pickle.PicklingError from error


def load_survey(key: str) -> dict[str, Seen]:
    return dict(load_record(key) or {})


def load_record(key: str) -> Any:
    """A small fact about a model, or None."""
    with suppress(OSError):
        content = (cache_folder() / f"{key}.files").read_bytes()
        if content[4:] and content[:4] == zlib.crc32(content[4:]).to_bytes(4):
            return pickle.loads(content[4:])
    return None


def store_record(key: str, record: object) -> None:
    with suppress(OSError), _publishing(key, "files") as (file, _):
        content = pickle.dumps(record)
        file.write(zlib.crc32(content).to_bytes(4) + content)


def load_object(key: str) -> bytes | None:
    """The code of one function, which any model may use."""
    with suppress(OSError):
        content = (path := cache_folder() / f"{key}.object").read_bytes()
        if content[4:] and content[:4] == zlib.crc32(content[4:]).to_bytes(4):
            with suppress(OSError):
                os.utime(path)
            return content[4:]
    return None


def store_object(key: str, code: bytes) -> None:
    with suppress(OSError), _publishing(key, "object") as (file, _):
        file.write(zlib.crc32(code).to_bytes(4) + code)


@contextmanager
def _publishing(key: str, suffix: str) -> Iterator[tuple[IO[bytes], Path]]:
    cache_folder().mkdir(0o700, parents=True, exist_ok=True)
    partial = cache_folder() / f"{key}.{os.urandom(8).hex()}.partial"
    try:
        with partial.open("x+b") as file:
            yield file, partial
        partial.replace(cache_folder() / f"{key}.{suffix}")
    finally:
        partial.unlink(missing_ok=True)


def _trim() -> None:
    """Remove abandoned files, and then the least lately used until the rest fit. A mapped entry stays usable."""
    megabytes = os.environ.get("NETKILN_CACHE_MB") or str(_DEFAULT_MEGABYTES)
    if not megabytes.isdecimal():
        raise UnsupportedError(f'NETKILN_CACHE_MB is "{megabytes}", but must be a whole number')
    room, objects = int(megabytes) << 20, itertools.count(1)
    for path, status in sorted(our_files(), key=lambda file: -file[1].st_atime_ns):
        if path.suffix == ".partial":
            goes = time.time() - status.st_mtime > _ABANDONED
        elif path.suffix == ".object" and next(objects) > _MOST_OBJECTS:
            goes = True
        elif not (goes := status.st_size > room):
            room -= max(status.st_size, mmap.PAGESIZE)
        if goes:
            with suppress(OSError):
                path.unlink()


def our_files() -> Iterator[tuple[Path, os.stat_result]]:
    with suppress(OSError):
        for path in cache_folder().iterdir():
            if re.fullmatch(_OURS, path.name):
                with suppress(OSError):  # another process may have removed it
                    yield path, path.stat()
