"""Sets Python's garbage collector and its switching of threads to suit a compile, and puts them back afterwards."""

import gc
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from netkiln import forks

_NEVER = 2**31 - 1
_OBJECTS_BETWEEN_COLLECTIONS = 1_000_000
"""Most of a compile's objects stay alive until its end, so searching them for garbage sooner is a tenth of its time."""
_SWITCH_SECONDS = 1e-4
"""A thread that comes back from LLVM waits so long for the GIL. The usual 5 ms is as long as a kernel takes."""


class _Pacing:
    def __init__(self) -> None:
        self._lock = forks.Lock()
        self._compiles: list[int] = []  # the thread of each
        self._thresholds, self._interval = gc.get_threshold(), sys.getswitchinterval()
        forks.renew_in_children(self)

    @contextmanager
    def for_compiling(self) -> Iterator[None]:
        """Compiles may nest and overlap. The last to end restores the settings."""
        thread = threading.get_ident()
        with self._lock:
            if not self._compiles:
                self._thresholds, self._interval = gc.get_threshold(), sys.getswitchinterval()
            self._compiles.append(thread)
            if self._thresholds[0]:  # 0 means that the program has turned collection off
                gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS, _NEVER, _NEVER)
            sys.setswitchinterval(min(self._interval, _SWITCH_SECONDS))
        try:
            yield
        finally:
            with self._lock:
                if len(self._compiles) == 1:
                    self._restore()
                self._compiles.remove(thread)

    def _restore(self) -> None:
        gc.set_threshold(*self._thresholds)
        sys.setswitchinterval(self._interval + 1e-7)  # Python rounds it down to whole microseconds

    def after_fork(self) -> None:
        own = [thread for thread in self._compiles if thread == threading.get_ident()]
        if self._compiles and not own:
            self._restore()
        self._compiles = own


for_compiling = _Pacing().for_compiling
