"""Keeps a file's functions, branches and loops from nesting, or multiplying the work of reading, without end."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from netkiln import ir
from netkiln.errors import UnsupportedError


@dataclass
class Nesting:
    blocks: str
    """What the format calls them."""
    max_depth: int
    max_nodes: int
    depth: int = 0
    nodes: int = 0

    @contextmanager
    def inside(self, size: int) -> Iterator[None]:
        """Surrounds each reading of a block of this many nodes. A loop is read again whenever its shapes change."""
        if not ir.current_builder().eager:  # there a loop reads its body on every iteration
            self.nodes += size + 1
        if self.depth > self.max_depth:
            raise UnsupportedError(f"{self.blocks} contain themselves, or nest more than {self.max_depth} deep")
        if self.nodes > self.max_nodes:
            raise UnsupportedError(f"{self.blocks} expand to more than {self.max_nodes} nodes")
        self.depth += 1
        try:
            yield
        finally:
            self.depth -= 1
