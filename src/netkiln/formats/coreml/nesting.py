"""Limits on branches and loops. A loop is read again whenever its shapes change, so nested ones multiply the work."""

from collections.abc import Iterator
from contextlib import contextmanager

from netkiln.errors import ModelError

MAX_DEPTH = 24
BASE_READINGS, _READINGS_PER_OPERATION = 5000, 100


class Nesting:
    def __init__(self, operations: int) -> None:
        self._limit = BASE_READINGS + _READINGS_PER_OPERATION * operations
        self._readings = self._depth = 0

    @contextmanager
    def block(self, operations: int) -> Iterator[None]:
        """Surrounds each reading of a block of this many operations or layers."""
        self._readings += 1 + operations
        if self._readings > self._limit:
            raise ModelError(f"the branches and loops take more than {self._limit} steps to read")
        if self._depth > MAX_DEPTH:
            raise ModelError(f"branches and loops nest more than {MAX_DEPTH} deep")
        self._depth += 1
        try:
            yield
        finally:
            self._depth -= 1
