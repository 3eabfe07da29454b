"""What a caller may ask of one run, beyond giving it inputs."""

from __future__ import annotations

import ctypes
from collections.abc import Collection, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from netkiln.backends.cpu.runtime.program import Program, Site
from netkiln.errors import StoppedError

if TYPE_CHECKING:
    from netkiln.packing import Packing
    from netkiln.runtime.arrays import Array

STOPPED = "the run was stopped, since its terminate flag is set"


class StopFlag:
    """A byte that native code reads between kernels. Any thread may set it, which ends the runs that watch it."""

    def __init__(self, is_set: bool = False) -> None:
        self._byte = ctypes.c_bool(is_set)
        self.address = ctypes.addressof(self._byte)

    def __reduce__(self) -> tuple[type[StopFlag], tuple[bool]]:
        return StopFlag, (bool(self),)  # a copy has another address

    def set(self, value: bool) -> None:
        self._byte.value = value

    def __bool__(self) -> bool:
        return self._byte.value

    def check(self) -> None:
        if self._byte.value:
            raise StoppedError(STOPPED)


class Launched(NamedTuple):
    """What one kernel of a profiled program took in one run."""

    site: Site
    calls: int
    nanoseconds: int


class Request(NamedTuple):
    outputs: frozenset[str] | None = None
    """The ones that are wanted, or None for all. The others may be missing from the result."""
    destinations: Mapping[str, Array] = {}
    """Dense arrays that overlap no other buffer. An output is made in its array if that suits it, or else elsewhere."""
    stop: StopFlag | None = None
    launched: list[Launched] | None = None
    """Gains the run's kernels, if the program is profiled."""


class Selection:
    """The part of a program that some of its outputs need."""

    def __init__(self, program: Program, packings: Sequence[Packing], wanted: Collection[str]) -> None:
        names = {*wanted, *(part for packing in packings if packing.name in wanted for part in packing.parts)}
        self.outputs = {name: y for name, y in program.outputs.items() if name in names}
        bits = sum(1 << position for position, name in enumerate(program.outputs) if name in names)
        self._is_wanted = np.array([bool(each & bits) for each in program.output_sets], np.bool_)
        self.address: int = self._is_wanted.ctypes.data
        """What goes in `Slot.WANTED`."""
