"""Lists and clears the cache's folder. Files that are not netkiln's are left alone."""

import json
import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from netkiln.errors import Error
from netkiln.runtime import cache
from netkiln.runtime.builds import Options, Variant
from netkiln.runtime.fingerprint import compiler_digest


@dataclass(frozen=True)
class Entry:
    """One build of one model. If its label is damaged, only the facts about its file are known."""

    file: str
    bytes: int
    last_used: float
    model: str | None = None
    target: str | None = None
    build: str | None = None
    options: dict[str, Any] | None = None
    """Those that differ from the defaults."""
    is_current: bool = False
    """Whether this installation of netkiln made it, rather than another version."""


@dataclass(frozen=True)
class Contents:
    entries: list[Entry]
    """The most lately used first."""
    other_files: int
    """These hold kernels, digests of files, and entries that are still being written."""
    other_bytes: int


def label(model: str, target: str, options: Options, variant: Variant) -> bytes:
    """What an entry says of itself, on one line. It is JSON, so that listing a folder runs nothing from it."""
    chosen = {name: value for name, value in options._asdict().items() if value != Options._field_defaults[name]}
    return json.dumps([model, target, name_of(variant), chosen, compiler_digest()], default=str).encode()


def name_of(variant: Variant) -> str:
    return " ".join([str(variant.number + 1), *(f"+{name}" for name in variant.overridden)])


def contents() -> Contents:
    compiler = compiler_digest()
    files = sorted(cache.our_files(), key=lambda file: -file[1].st_atime_ns)
    others = [status.st_size for path, status in files if path.suffix != ".model"]
    entries = [_entry(path, status, compiler) for path, status in files if path.suffix == ".model"]
    return Contents(entries, len(others), sum(others))


def _entry(path: Path, status: os.stat_result, compiler: str) -> Entry:
    facts = path.name, status.st_size, status.st_atime
    try:
        model, target, build, options, made_by = json.loads(cache.label_of(path))
        return Entry(*facts, str(model), str(target), str(build), dict(options), made_by == compiler)
    except (OSError, ValueError, TypeError):
        return Entry(*facts)
    finally:
        with suppress(OSError):  # a look is not a use, and the times decide what is evicted
            if (now := path.stat()).st_atime_ns != status.st_atime_ns:
                os.utime(path, ns=(status.st_atime_ns, now.st_mtime_ns))


def clear() -> tuple[int, int]:
    """How many files and bytes were removed. A process that has mapped an entry goes on using it."""
    files, refusal = list(cache.our_files()), None
    for path, _ in files:
        try:
            path.unlink(missing_ok=True)
        except OSError as error:  # Windows keeps an entry that a process is using; the others should still go
            refusal = Error(f"it cannot be removed: {error.strerror}", file=str(path))
    if refusal:
        raise refusal
    return len(files), sum(status.st_size for _, status in files)
