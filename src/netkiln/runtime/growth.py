"""Memory for state that grows along its first axis, such as a key/value cache.

The state is the first rows of a larger array, its *storage*. The rest costs nothing until the state grows into it.
"""

import math
from contextlib import suppress
from typing import Any

import numpy as np

from netkiln.errors import InputError
from netkiln.runtime.arrays import Array
from netkiln.runtime.memory import Region

_GROWTH = 3
_WORTH_MAPPING = 32 << 10
_LEAST_MAPPED = 4 << 20


def grown(old: Array, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
    """Room for the state to grow to this shape: its own storage if that is large enough, and otherwise a new one."""
    storage = old.base
    if not isinstance(storage, np.ndarray) or len(storage) < shape[0] or storage.shape[1:] != shape[1:]:
        storage = _new_storage(shape, dtype)
    return storage[: shape[0]]


def roomy_length(storage: Array) -> int:
    """The length past which a storage counts as nearly full."""
    return len(storage) * 2 // 3


def make_room(state: dict[str, Array], names: list[str]) -> None:
    """Moves the parts whose storage is nearly full, one after another.

    A run would move them too, but it keeps all the old ones until it has succeeded, and so holds the state twice.
    """
    for name in names:
        part = state[name]
        if isinstance(part.base, np.ndarray) and len(part) > roomy_length(part.base):
            with suppress(InputError, MemoryError):  # the run has succeeded, and the next may still fit
                moved = _new_storage(part.shape, part.dtype)[: len(part)]
                moved[...] = part
                state[name] = moved


def _new_storage(shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
    rows, row_bytes = shape[0], math.prod(shape[1:]) * dtype.itemsize
    if rows * row_bytes < _WORTH_MAPPING or dtype.hasobject:
        return np.empty((_GROWTH * rows, *shape[1:]), dtype)
    # NumPy's own memory would come from the heap, which keeps what is freed, or in huge pages that are mostly unused.
    capacity = max(_GROWTH * rows, _LEAST_MAPPED // row_bytes)
    region = Region(capacity * row_bytes)
    region.expect_little()
    return np.ndarray((capacity, *shape[1:]), dtype, region.bytes)
