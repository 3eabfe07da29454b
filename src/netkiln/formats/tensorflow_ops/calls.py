"""The limits on the functions of a GraphDef, and on the subgraphs of a TFLite file."""

from netkiln.formats.nesting import Nesting

_MAX_DEPTH = 32
_FREE_NODES = 1 << 16
_MOST_GROWTH = 256


def call_limits(stored_nodes: int) -> Nesting:
    return Nesting("functions", _MAX_DEPTH, _FREE_NODES + _MOST_GROWTH * stored_nodes, depth=1)
