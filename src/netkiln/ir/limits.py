"""Limits far above real use, which keep a short model from asking for a great deal. docs/reliability.md lists them."""

from netkiln.errors import UnsupportedError
from netkiln.ir.types import Type

MAX_RANK = 32
"""It binds the tensors inside expansions too. Parts of NumPy stop at this many axes."""

MAX_ELEMENTS = 2**59
"""Their bytes can be counted in an int64."""

MAX_SPARSE_ELEMENTS = 2**28
"""A sparse tensor is made dense when it is read."""

MAX_RESULTS = 2**16
"""Of one node whose settings say how many it has, as a split's do."""

MAX_BODY_DEPTH = 32

MAX_LOOP_DEPTH = 8
"""A body is traced again when a carried shape changes, so the work multiplies with each loop round it."""


def require_within_limits(type: Type) -> None:
    """Sizes that are not known yet are checked by the run."""
    rank, elements = 0, 1
    for size in type.dims():
        rank += 1
        if isinstance(size, int) and size:
            elements *= size
    if rank > MAX_RANK:
        raise UnsupportedError(f"a tensor of {rank} axes is needed, but the limit is {MAX_RANK}")
    if elements > MAX_ELEMENTS:
        raise UnsupportedError(f"a tensor of {type} is too large")
