"""What `state="auto"` finds in a graph: pasts and presents by exporters' names, and Core ML's states.

A *merged* decoder holds two graphs, and an input that chooses between them: one opens a sequence and fills the caches,
and the other goes on from them. Each is compiled alone, so that the caches can grow in place.
"""

from __future__ import annotations

import dataclasses
import json
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from netkiln import ir
from netkiln.errors import InputError
from netkiln.formats.variables import KEY, variables_of

_SWITCH = "use_cache_branch"
_RENAMINGS = (("past_key_values", "present"), ("past", "present"))
"""How the start of an input's name becomes that of its output's."""
_CROSS_ATTENTION = re.compile(r"past.*[._](encoder|cross)[._]")


class Pairing(NamedTuple):
    pairs: Mapping[str, str] = {}
    """For each input, the output that feeds it on the next run."""
    held: Mapping[str, str] = {}
    """For each cross-attention cache, the output that fills it when a sequence opens. No later run changes it."""
    is_merged: bool = False


def with_states_as_variables(graph: ir.Graph) -> ir.Graph:
    """A Core ML state is read as an optional input with an output of the same name."""
    states = {name: name for name in graph.defaults if name in graph.inputs and name in graph.outputs}
    if not states:
        return graph
    return dataclasses.replace(graph, metadata={**graph.metadata, KEY: json.dumps(states | variables_of(graph))})


def find_pairing(graph: ir.Graph) -> Pairing:
    pairs, held, is_merged = {}, {}, _SWITCH in graph.inputs
    for name, past in graph.inputs.items():
        candidates = [new + name.removeprefix(old) for old, new in _RENAMINGS if name.startswith(old)]
        output = next((candidate for candidate in candidates if candidate in graph.outputs), None)
        # After its first run, a merged decoder gives only a placeholder for a cross-attention cache.
        if _CROSS_ATTENTION.match(name) and (output is None or is_merged or graph.outputs[output] is past):
            held[name] = output or candidates[0]
        elif output is not None:
            pairs[name] = output
    return Pairing(pairs, held, is_merged and bool(pairs))


def require_state(graph: ir.Graph, pairing: Pairing) -> None:
    if not (pairing.pairs or pairing.held or variables_of(graph)):
        example = '"past_key_values.0.key" with an output "present.0.key"'
        raise InputError(f'state="auto" found no input such as {example}; name the pairs in a dict instead')


def with_head_sizes(graph: ir.Graph, pairing: Pairing) -> ir.Graph:
    """GenAI leaves the last size of each past open. An empty past needs it, and its present tells it."""
    types, sizes = {}, set()
    for name, output in pairing.pairs.items():
        past, present = graph.declared[name], graph.outputs[output].type
        match past, present:
            case ir.TensorType(dtype, (batch, heads, rows, ir.Symbol())), ir.TensorType(_, (_, _, _, int(size))):
                types[name] = ir.TensorType(dtype, (batch, heads, rows, size))
                sizes.add(size)
    if not types:
        return graph
    if len(sizes) > 1 and graph.reread is not None:  # layers of different sizes use the one name
        return with_head_sizes(graph.reread(), pairing)
    return dataclasses.replace(ir.rebuild(graph, types=types), reread=graph.reread)


def for_runs(graph: ir.Graph, pairing: Pairing, opening: bool) -> ir.Graph:
    """The graph of a merged decoder's opening run, which takes no state; or else that of every other run."""
    if not (pairing.is_merged or pairing.held):
        return graph
    absent = {*pairing.pairs, *pairing.held} if opening else set()
    unwanted = set() if opening else set(pairing.held.values())
    replay = ir.Replay(dict.fromkeys(_own_symbols(graph, absent), 0))
    with ir.Builder() as builder:
        arguments = {
            name: builder.input(name, type)
            for name, type in graph.declared.items()
            if name not in absent and name != _SWITCH
        }
        for name in graph.declared.keys() - arguments.keys():
            value = graph.inputs[name]
            if name == _SWITCH:
                arguments[name] = ir.constant(np.full((1,) * value.rank, not opening, value.dtype))
            else:
                arguments[name] = ir.full([ir.dims.substitute(x, replay.dims) for x in value.shape], 0, value.dtype)
        results = replay.inline(graph, [arguments[name] for name in graph.declared])
        outputs = {name: y for name, y in zip(graph.outputs, results, strict=True) if name not in unwanted}
        result = builder.finish(outputs, name=graph.name, metadata=graph.metadata, defaults=graph.defaults)
    if (reread := graph.reread) is not None:

        def read_again(**options: Any) -> ir.Graph:
            return for_runs(reread(**options), pairing, opening)

        result.reread = read_again
    return result


def _own_symbols(graph: ir.Graph, names: set[str]) -> frozenset[ir.Symbol]:
    """The sizes of these inputs that no other input tells."""
    own = ir.symbols_of(dim for name in names for dim in graph.declared[name].dims())
    others = (type for name, type in graph.declared.items() if name not in names)
    return own - ir.symbols_of(dim for type in others for dim in type.dims())


def length_axis(graph: ir.Graph, name: str, output: str) -> int | None:
    """The axis that counts a past's tokens, for a present that is not plainly the past with more joined to it."""
    past, present = graph.declared[name], graph.outputs[output].type
    if not isinstance(past, ir.TensorType):
        return None
    # The batch comes first, and it is the only other size that an exporter leaves open in both past and present.
    axes = [axis for axis, size in enumerate(past.shape) if axis and not isinstance(size, int)]
    if isinstance(present, ir.TensorType) and len(present.shape) == len(past.shape):
        axes = [axis for axis in axes if present.shape[axis] != graph.inputs[name].shape[axis]]
    return axes[0] if axes else None
