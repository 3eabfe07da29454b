"""Where each value of a planned graph is, while that graph's instructions are written.

Each value is an address in a register. A buffer in the arena counts the registers that own it, so a branch or a loop
body hands its results over without copying them, whichever buffers they turn out to be.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence

import numpy as np

from netkiln import ir
from netkiln.backends.cpu.runtime.program import Code
from netkiln.backends.cpu.runtime.table import Table
from netkiln.ir import Value
from netkiln.plan.liveness import Liveness

StoreWeight = Callable[[ir.Array], int]
"""Adds an array to the weights, and gives its offset."""
ElementsOf = Callable[[Value], ir.Array]
"""Evaluates a constant."""


class Constants:
    """Stores each constant when it is first used."""

    def __init__(self, table: Table, store: StoreWeight, elements_of: ElementsOf) -> None:
        self._table, self._store, self._elements_of = table, store, elements_of
        self.strings = {"": 0}
        """The handle of each."""

    def address(self, value: Value) -> int:
        array = self._elements_of(value)
        if array.dtype == ir.STRING:
            array = np.array([self.strings.setdefault(text, len(self.strings)) for text in array.flat], np.int64)
        return self._table.unchanging(Code.WEIGHT, self._store(array), array.nbytes)


class Places:
    """The addresses of one graph's values."""

    def __init__(
        self, table: Table, constants: Constants, graph: ir.Graph, arguments: Sequence[int], owned: Collection[int] = ()
    ) -> None:
        """`arguments` are the inputs' addresses. The graph must release those that are `owned`."""
        self.table, self.constants, self.liveness = table, constants, Liveness(graph.nodes)
        self.addresses = dict(zip(graph.inputs.values(), arguments, strict=True))
        self.owned = {value: address for value, address in self.addresses.items() if address in owned}
        """The buffers that have yet to be released or handed over."""

    def address(self, value: Value) -> int:
        root = self.liveness.root(value)
        if root not in self.addresses:
            self.addresses[root] = self.constants.address(root)
        return self.addresses[root]

    def bytes(self, value: Value) -> int:
        return self.table.product(*value.shape, value.dtype.itemsize)

    def scalar(self, value: Value) -> int:
        """A register with the value's only element."""
        if value.is_constant:
            return self.table.literal(int(value.constant().item()))
        return self.table.result(Code.LOAD_BYTE if value.dtype == ir.BOOL else Code.LOAD, self.address(value))

    def own(self, value: Value, address: int) -> None:
        self.addresses[value] = self.owned[value] = address

    def allocate(self, values: Sequence[Value]) -> None:
        """Finds room for those that have none yet."""
        for value in values:
            if value not in self.addresses:
                self.own(value, self.table.result(Code.ALLOCATE, self.bytes(value)))

    def release(self, roots: Sequence[Value]) -> None:
        for root in roots:
            if root in self.owned:
                self.table.emit(Code.RELEASE, self.owned.pop(root))

    def hand_over(self, results: Sequence[Value]) -> list[int]:
        """Ends the graph. The caller owns each result's address once more."""
        addresses = [self.address(y) for y in results]
        for y, address in zip(results, addresses, strict=True):
            if self.owned.pop(self.liveness.root(y), None) is None:
                self.table.emit(Code.RETAIN, address)
        self.release(list(self.owned))
        return addresses
