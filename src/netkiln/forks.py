"""Keeps netkiln usable in a child process that was forked while other threads were inside it.

Only the forking thread lives on in the child, so whatever another thread held would stay held for ever. What can be
made anew is renewed in the child. What cannot, such as LLVM's state or a half-imported module, makes the fork wait.
"""

import _imp
import functools
import os
import sys
import threading
import time
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from types import FrameType
from typing import Protocol

_LONGEST_IMPORT = 60  # seconds; a fork waits no longer, since the import may itself be waiting for the forking thread


class Renewable(Protocol):
    def after_fork(self) -> None:
        """Forget the parent's threads, and all that they held."""


_renewables: "weakref.WeakSet[Renewable]" = weakref.WeakSet()
_postponing = threading.RLock()
_shared_work: "set[threading.Lock]" = set()
"""A held lock for each thread that is inside `postponed_together`."""
_held_for_fork = ExitStack()


def renew_in_children(renewable: Renewable) -> None:
    _renewables.add(renewable)


class Lock:
    """A lock that is free in a forked child. What it guards must be whole at every moment."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        renew_in_children(self)

    def __enter__(self) -> None:
        self._lock.acquire()

    def __exit__(self, *exception: object) -> None:
        if self._lock.locked():  # it is not, in a child that the holder itself forked
            self._lock.release()

    def after_fork(self) -> None:
        self._lock = threading.Lock()


@contextmanager
def postponed() -> Iterator[None]:
    """One thread at a time is inside, and a fork waits for it to leave. It is for native libraries' shared state."""
    with _postponing:
        yield


@contextmanager
def postponed_together() -> Iterator[None]:
    """Any number of threads are inside, and a fork waits for them all. They must not enter `postponed` from there."""
    with (own := threading.Lock()):
        try:
            with _postponing:  # a waiting fork holds this, so it is not kept waiting by newcomers
                _shared_work.add(own)
            yield
        finally:
            _shared_work.discard(own)


def _before_fork() -> None:
    _held_for_fork.enter_context(_postponing)
    for held in list(_shared_work):
        with held:
            pass
    deadline = time.monotonic() + _LONGEST_IMPORT
    while _calls_of_other_threads() and time.monotonic() < deadline:
        _imp.acquire_lock()  # so that no import begins between the look and the fork
        if not any(name.startswith("importlib._bootstrap") for name in _calls_of_other_threads()):
            _held_for_fork.callback(_imp.release_lock)
            return
        _imp.release_lock()
        time.sleep(0.002)


def _calls_of_other_threads() -> list[str]:
    """The modules whose code other threads are running, from where each entered netkiln inwards."""
    modules = []
    for thread, innermost in sys._current_frames().items():
        stack = [] if thread == threading.get_ident() else list(_modules_outwards(innermost))
        while stack and stack[-1].partition(".")[0] != "netkiln":
            stack.pop()
        modules += stack
    return modules


def _modules_outwards(frame: FrameType | None) -> Iterator[str]:
    while frame is not None:
        yield str(frame.f_globals.get("__name__"))
        frame = frame.f_back


def _after_fork_in_parent() -> None:
    _held_for_fork.pop_all().close()


def _after_fork_in_child() -> None:
    _held_for_fork.pop_all().close()
    for renewable in list(_renewables):
        renewable.after_fork()
    if sys.version_info < (3, 12):
        _renew_cached_properties()


def _renew_cached_properties() -> None:
    """Python 3.11 gives each `cached_property` one lock, which all the instances share."""
    modules = [module for name, module in list(sys.modules.items()) if name.startswith("netkiln.")]
    classes = {x for module in modules for x in getattr(module, "__dict__", {}).values() if isinstance(x, type)}
    for member in (x for kind in classes for x in vars(kind).values()):
        if isinstance(member, functools.cached_property):
            member.lock = threading.RLock()  # type: ignore[attr-defined]


with suppress(AttributeError):  # Windows has no fork
    os.register_at_fork(before=_before_fork, after_in_parent=_after_fork_in_parent, after_in_child=_after_fork_in_child)
