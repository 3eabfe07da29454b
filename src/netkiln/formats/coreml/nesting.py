"""The limits on the branches and loops of a model."""

from netkiln.formats.nesting import Nesting

MAX_DEPTH = 24
BASE_READINGS, _READINGS_PER_OPERATION = 5000, 100


def block_limits(operations: int) -> Nesting:
    return Nesting("branches and loops", MAX_DEPTH, BASE_READINGS + _READINGS_PER_OPERATION * operations)
