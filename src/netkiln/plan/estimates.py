"""Guesses at sizes that only a run will know. They guide choices that cost time if they are wrong, never an answer."""

from __future__ import annotations

import functools
import math
from typing import NamedTuple

from netkiln import ir
from netkiln.ir import Dim, Value, dims

_USUAL_SIZE = 256
"""Of an image's side, of a text in tokens, and of a table of features in rows."""


class Caches(NamedTuple):
    """The sizes of a device's caches, in bytes."""

    own: int
    """The largest that each thread has to itself."""
    shared: int


def likeliest(count: Dim) -> int:
    """A count of rows with each size that may vary at 1, as a batch most often is."""
    return int(dims.substitute(count, dict.fromkeys(dims.symbols_of([count]), 1)))


class Estimates:
    """The sizes that one graph usually runs at."""

    def __init__(self, graph: ir.Graph) -> None:
        shapes = [x.shape for x in graph.inputs.values() if x.rank > 1]
        self.batch: Dim = shapes[0][0] if shapes else 1
        """What is probably the number of samples."""
        is_table = bool(shapes) and len(shapes[0]) == 2 and isinstance(shapes[0][1], int)
        self._usual_batch = _USUAL_SIZE if is_table else 1
        self.size = functools.cache(self._evaluate)
        self.bytes = functools.cache(self._bytes)

    def _bytes(self, value: Value) -> int:
        return math.prod(map(self.size, value.shape)) * value.dtype.itemsize

    def _evaluate(self, dim: Dim) -> int:
        if isinstance(dim, int):
            return dim
        if isinstance(dim, ir.Symbol):
            return self._usual_batch if dim is self.batch else _USUAL_SIZE
        if isinstance(dim, dims.Applied):
            return int(dims.FUNCTIONS[dim.function](*map(self.size, dim.args)))
        return sum(factor * math.prod(map(self.size, monomial)) for monomial, factor in dims.terms(dim).items())
