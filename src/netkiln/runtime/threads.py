"""The process's worker threads, which all its models share, and how many a model should use."""

from __future__ import annotations

import ctypes
import functools
import itertools
import math
import os
import sys
import weakref
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from netkiln import forks
from netkiln.backends.cpu.llvm.link import Library
from netkiln.backends.cpu.runtime.program import MOST_THREADS, PoolSlot, pool_bytes
from netkiln.runtime.memory import Region

_TEAMS = 32
"""So many runs at once can have help. Any more go on alone, by which time the cores are busy anyway."""

_Retire = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64, ctypes.c_int64)


class Pool:
    """The record of the native pool. Its workers start when a launch first needs them, and end with their users."""

    def __init__(self, interpreter: Library) -> None:
        self._interpreter = interpreter  # whose code the workers run
        self._retire = _Retire(interpreter["netkiln_retire"])
        self._record = Region(pool_bytes(_TEAMS, MOST_THREADS))
        self._words, self.address = self._record.bytes.cast("q"), self._record.address
        self._users: dict[int, int] = {}
        """The threads that each asks for."""
        self._numbers = itertools.count()
        self._capacity = _cores()
        """The most that it has ever had."""
        self.after_fork()
        forks.renew_in_children(self)

    def after_fork(self) -> None:
        used = pool_bytes(_TEAMS, self._capacity)
        self._record.bytes[:used] = bytes(used)
        self._words[PoolSlot.TEAMS], self._words[PoolSlot.CAPACITY] = _TEAMS, self._capacity
        self._words[PoolSlot.WORKER_ENTRY] = self._interpreter["netkiln_worker"]

    def serve(self, user: object, threads: int) -> None:
        """Keeps the pool, and workers enough for so many threads, for as long as the user lives."""
        number = next(self._numbers)
        self._users[number] = threads
        self._capacity = max(self._capacity, threads)
        self._resize()
        weakref.finalize(user, self._leave, number).atexit = False

    def _leave(self, number: int) -> None:
        """The collector may call this at any moment in any thread, so it takes no lock."""
        del self._users[number]
        self._retire(self.address, sum(threads - 1 for threads in self._resize()), self._capacity)

    def __del__(self) -> None:
        """As Python ends it frees the pool with users left. A worker that still spun would crash once its code went."""
        with suppress(AttributeError):  # it was never whole
            self._retire(self.address, 0, self._capacity)

    def _resize(self) -> list[int]:
        """Concurrent runs divide the cores between them, unless one model asks for more. Gives what each asks for."""
        asked = list(self._users.values())
        self._words[PoolSlot.CAPACITY] = max([_cores(), *asked])
        return asked


_pool: weakref.WeakValueDictionary[None, Pool] = weakref.WeakValueDictionary()
_making_pool = forks.Lock()


def shared_pool(interpreter: Library) -> Pool:
    """The process's pool. If there is none, this interpreter's code runs the new one."""
    with _making_pool:
        return _pool.get(None) or _pool.setdefault(None, Pool(interpreter))


def default_threads(root: Path = Path("/")) -> int:
    """One for each physical core that this process may use, but no more than its control groups' quotas keep busy."""
    return min([MOST_THREADS, _physical_cores(root), *(max(math.floor(quota), 1) for quota in _quotas(root))])


_cores = functools.cache(default_threads)


def _physical_cores(root: Path) -> int:
    """Two threads on one core share its multipliers, so the second adds nothing but waiting."""
    if sys.platform == "linux":
        return len(set(_cores_of(os.sched_getaffinity(0), root)))
    import psutil

    return psutil.cpu_count(logical=False) or 1


def _cores_of(cpus: Iterable[int], root: Path) -> Iterator[str]:
    """For each CPU, a name that it shares with the others on its core."""
    for cpu in cpus:
        siblings = root / f"sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list"
        yield siblings.read_text() if siblings.exists() else f"{cpu} alone"


def _quotas(root: Path) -> Iterator[float]:
    groups = root / "proc/self/cgroup"
    for line in groups.read_text().splitlines() if groups.exists() else ():
        _, controllers, group = line.split(":", 2)
        if controllers and "cpu" not in controllers.split(","):
            continue
        names = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if controllers else ("cpu.max",)
        for level in (nested := Path(group.lstrip("/")), *nested.parents):
            folder = root / "sys/fs/cgroup" / controllers / level
            with suppress(OSError, ValueError):  # no such level in this namespace, or a quota of "max"
                quota, period = map(int, " ".join((folder / name).read_text() for name in names).split())
                if quota > 0:
                    yield quota / period
