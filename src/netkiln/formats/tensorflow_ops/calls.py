"""Keeps a file's functions from nesting, or expanding, without end."""

from collections.abc import Iterator
from contextlib import contextmanager

from netkiln import ir
from netkiln.errors import UnsupportedError

_NESTING_LIMIT = 32
_FREE_NODES = 1 << 16
_MOST_GROWTH = 256


class Calls:
    def __init__(self, stored_nodes: int) -> None:
        self.limit = _FREE_NODES + _MOST_GROWTH * stored_nodes
        self.depth = self.nodes = 0

    @contextmanager
    def inside(self, size: int) -> Iterator[None]:
        """A call of a function with this many nodes."""
        if not ir.current_builder().eager:  # there a loop calls its body on every iteration
            self.nodes += size + 1
        if self.depth == _NESTING_LIMIT:
            raise UnsupportedError(f"functions call themselves, or nest more than {_NESTING_LIMIT} deep")
        if self.nodes > self.limit:
            raise UnsupportedError(f"functions expand to more than {self.limit} nodes")
        self.depth += 1
        try:
            yield
        finally:
            self.depth -= 1
