"""Object code by its content. What an earlier compile has made is reused, and the rest is compiled on other threads."""

import functools
import hashlib
from collections import OrderedDict

from netkiln import forks
from netkiln.backends.cpu.llvm.machine import compile_text
from netkiln.backends.cpu.target import Target
from netkiln.background import Jobs
from netkiln.runtime import cache
from netkiln.runtime.fingerprint import compiler_digest, digest

_BYTES_IN_MEMORY = 16 << 20  # several thousand functions


class _Recent:
    """The objects that this process has used most lately."""

    def __init__(self, most_bytes: int) -> None:
        self._objects: OrderedDict[str, bytes] = OrderedDict()
        self._room, self._lock = most_bytes, forks.Lock()

    def get(self, key: str) -> bytes | None:
        with self._lock:
            if key in self._objects:
                self._objects.move_to_end(key)
            return self._objects.get(key)

    def put(self, key: str, code: bytes) -> None:
        with self._lock:
            if key not in self._objects:
                self._objects[key] = code
                self._room -= len(code)
            while self._room < 0 and self._objects:
                self._room += len(self._objects.popitem(last=False)[1])


_recent = _Recent(_BYTES_IN_MEMORY)


class Objects:
    """The objects of one compile."""

    def __init__(self, target: Target, threads: int) -> None:
        self.uses_disk = False
        """Whether objects are also looked for in the cache's folder, and left there."""
        self._target, self._jobs = target, Jobs[bytes](threads)
        self._found: dict[str, bytes] = {}

    def request(self, text: str) -> str:
        """Starts to compile the IR, unless its code is at hand. Gives the key under which `collect` has it."""
        target = self._target  # its other fields only shape the text
        key = digest(hashlib.sha256(text.encode()).digest(), target.triple, target.cpu, sorted(target.features))
        if key not in self._found:
            if code := _recent.get(key) or (self.uses_disk and cache.load_object(_on_disk(key))):
                self._found[key] = code
            else:
                self._jobs.submit(key, functools.partial(compile_text, text, target), size=len(text))
        return key

    def collect(self) -> dict[str, bytes]:
        """All that has been requested."""
        compiled = self._jobs.results()
        if self.uses_disk:
            for key, code in compiled.items():
                cache.store_object(_on_disk(key), code)
        self._found |= compiled
        for key, code in self._found.items():
            _recent.put(key, code)
        return self._found

    def abandon(self) -> None:
        self._jobs.abandon()


def _on_disk(key: str) -> str:
    """Another process may have another LLVM, or use it in another way."""
    return digest(key, compiler_digest())
