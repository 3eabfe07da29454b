"""A debug mode in which every buffer lies between pages that cannot be touched, so that a stray access crashes.

NETKILN_GUARD says which edge of each buffer is flush with its guard: "end" or "start". Inputs and weights are
read-only, fresh buffers are full of NaN, and released ones are unmapped.
"""

from __future__ import annotations

import ctypes
import mmap
import os
from collections.abc import Sequence

import numpy as np

from netkiln.backends.cpu.llvm import pages
from netkiln.backends.cpu.runtime.program import INSTRUCTION_WORDS, Code, Mode, Slot, Status
from netkiln.errors import UnsupportedError
from netkiln.runtime.arrays import Array, Strings
from netkiln.runtime.executable import Executable
from netkiln.runtime.memory import Region, too_large
from netkiln.runtime.requests import Request
from netkiln.runtime.workspace import Sizes, Workspace

_PAGE = mmap.PAGESIZE
_POISON = 0xFF
_LARGEST = 1 << 34  # poison touches every page


class _Guarded:
    """`count` buffers of one size, `stride` bytes apart."""

    def __init__(self, size: int, content: int | None = None, count: int = 1) -> None:
        edge = os.environ.get("NETKILN_GUARD")
        if edge not in ("end", "start"):
            raise UnsupportedError(f'NETKILN_GUARD is "{edge}", but must be "end" or "start"')
        if size > _LARGEST:
            raise too_large(size)
        self.owners, room = 1, size + -size % _PAGE
        self.stride = room + _PAGE
        self._region = Region(_PAGE + count * self.stride)
        first = self._region.address + _PAGE
        self.address = first + (room - size if edge == "end" else 0)
        ctypes.memset(self._region.address, _POISON, self._region.size)
        if content is not None:
            ctypes.memmove(self.address, content, size)
            _protect(first, room, pages.READ_ONLY)
        for at in range(count + 1):
            _protect(self._region.address + at * self.stride, _PAGE, pages.NO_ACCESS)


def _protect(address: int, size: int, access: int) -> None:
    if not pages.protect(address, size, access):
        raise UnsupportedError("the system refuses to protect any more pages")


class GuardedExecutable(Executable):
    def _execute(
        self, arrays: Sequence[Array], sizes: Sizes, strings: Strings | None, request: Request | None
    ) -> dict[str, Array]:
        provided = [self.program.outputs[name] for name in self.program.provided]
        held = [_Guarded(x.nbytes, x.ctypes.data) for x in arrays]
        held += [_Guarded(int(np.prod(shape, dtype=object)) * dtype.itemsize) for shape, dtype in sizes.outputs]
        scratch = _Guarded(self.program.scratch_bytes, count=self._settings[Slot.THREADS])
        strings = strings or Strings(self.program.strings)
        live: dict[int, _Guarded] = {}
        with self._workspace(Mode.GUARDED) as workspace:
            self._submit(workspace, request)
            workspace.set_input_sizes(sizes.inputs)
            workspace.frame[Slot.SCRATCH], workspace.frame[Slot.SCRATCH_STRIDE] = scratch.address, scratch.stride
            workspace.frame[Slot.IS_SET_UP] = 0  # each run has its own guarded copies of the weights
            self._count_run(workspace)
            for register, buffer in enumerate(held, Slot.BUFFERS):
                workspace.frame[register] = buffer.address
            status = self._start(workspace.address)
            while status != Status.DONE:
                if status == Status.HOST_MEMORY:
                    self._manage(workspace, live, held)
                    status = self._resume(workspace.address)
                else:
                    status = self._serve(workspace, status, strings)
            return self._finish(workspace, status, [workspace.read(y) for y in provided], strings, request)

    def _manage(self, workspace: Workspace, live: dict[int, _Guarded], held: list[_Guarded]) -> None:
        """Carry out the instruction that the interpreter has just passed."""
        frame, end = workspace.frame, workspace.frame[Slot.POSITION]
        code, a, b, c = self._table[end - INSTRUCTION_WORDS : end].tolist()
        if code == Code.WEIGHT:
            held.append(_Guarded(c, frame[Slot.WEIGHTS] + b))
            frame[a] = held[-1].address
        elif code == Code.ALLOCATE:
            buffer = _Guarded(frame[b])
            frame[a], live[buffer.address] = buffer.address, buffer
        elif frame[a] in live:
            live[frame[a]].owners += 1 if code == Code.RETAIN else -1
            if not live[frame[a]].owners:
                del live[frame[a]]
