"""Packs templates' weights on other threads, a little ahead of their turn to be stored."""

import functools
from collections import deque

from netkiln import ir
from netkiln.background import Jobs
from netkiln.ir import Array, Value
from netkiln.plan.fusion import is_weight
from netkiln.plan.template import Template
from netkiln.runtime.weights import contiguous

_WORTH_A_THREAD = 256 << 10  # for less, the threads would only wait for each other's Python
_ROUND_BYTES = 24 << 20
"""So much is packed at a time, while the round before is stored. A larger weight waits for its turn."""


def _size(weight: Value) -> int:
    return int(weight.size) * weight.dtype.itemsize


def _packed(weight: Value) -> Array:
    return contiguous(weight.constant())


class Packer:
    def __init__(self, threads: int) -> None:
        self._jobs = Jobs[Array](threads)
        self._waiting: deque[Value] = deque()
        self._round: dict[str, Value] = {}
        """What the threads are packing, by the names of their jobs."""
        self._ready: dict[Value, Array] = {}
        self._given: set[Value] = set()

    def start(self, lowered: ir.Graph) -> None:
        """The first round is packed while the planner goes on."""
        operands = (x for node in lowered.walk() if isinstance(node.op, Template) for x in node.operands)
        weights = (x for x in dict.fromkeys(operands) if is_weight(x) and not isinstance(x.op, ir.Constant))
        self.abandon()
        self._waiting = deque(x for x in weights if _WORTH_A_THREAD <= _size(x) <= _ROUND_BYTES)
        self._start_round()

    def elements_of(self, constant: Value) -> Array:
        """Any constant may be asked for, in any order."""
        if any(constant is weight for weight in self._round.values()):
            packed = self._jobs.results()
            self._ready |= {weight: packed[name] for name, weight in self._round.items()}
            self._start_round()
        self._given.add(constant)
        return self._ready.pop(constant) if constant in self._ready else constant.constant()

    def abandon(self) -> None:
        self._jobs.abandon()
        self._round, self._ready, self._given = {}, {}, set()

    def _start_round(self) -> None:
        self._round, room = {}, _ROUND_BYTES
        while self._waiting and _size(self._waiting[0]) <= room:
            if (weight := self._waiting.popleft()) not in self._given:
                self._round[name := str(len(self._round))] = weight
                self._jobs.submit(name, functools.partial(_packed, weight), _size(weight))
                room -= _size(weight)
