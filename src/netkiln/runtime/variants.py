"""Makes the graph of one variant of a model, ready to be planned."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from netkiln import formats, ir
from netkiln.errors import AssumptionError, InputError, ModelError, UnsupportedError, in_file
from netkiln.formats.variables import variables_of, with_required_variables
from netkiln.packing import Packing
from netkiln.rewrite import rewrite
from netkiln.rewrite.containers import input_packings, lower_containers, output_packings
from netkiln.rewrite.specialise import is_generic, specialise
from netkiln.rewrite.state import growing_axis, keys_and_values, with_growing_axes_first, with_halved_inputs
from netkiln.runtime import auto_state
from netkiln.runtime.builds import Interface, Options, Port, State, Variant
from netkiln.runtime.conventions import Conventions
from netkiln.runtime.joined_caches import with_joined_caches

_PLACEHOLDERS = ("?", "*", "-1", "None")
"""What exporters write for a size that has no name."""


class Prepared(NamedTuple):
    interface: Interface
    graph: ir.Graph | None = None
    """None if it has to wait for inputs."""
    input_packings: Sequence[Packing] = ()
    output_packings: Sequence[Packing] = ()
    appended: Mapping[str, str] = {}


def prepare(graph: ir.Graph, options: Options, variant: Variant, inputs: Mapping[str, Any]) -> Prepared:
    """A model's first code assumes that sizes which look equal are equal. Any later code assumes nothing."""
    ir.require_known(node.op for node in graph.walk())
    graph, found = _with_auto_state(graph, options)
    variables, source = _variables(graph), with_required_variables(graph)
    graph = narrowed(source, options)
    pairs = {name: each.output for name, each in variables.items()} | dict(options.state) | dict(found.pairs)
    hoped = with_joined_caches(graph, found.pairs)
    state = _state(hoped, pairs) | variables
    for name, output in found.pairs.items():
        if state[name].axis is None:
            state[name] = state[name]._replace(length_axis=auto_state.length_axis(graph, name, output))
    interface = describe(graph)._replace(state=state, held=found.held, is_merged=found.is_merged)
    if options.precision == "int8" and not interface.generic:
        interface = interface._replace(halved=_halved(graph, interface))
    if interface.generic and not variant.number:
        return Prepared(interface)
    optimistic = variant == Variant(number=int(interface.generic))
    if optimistic and (interface.state or not _repeats_a_placeholder(graph)):
        graph = hoped
    elif source.reread is not None:
        overridden = {"overridden": variant.overridden} if variant.overridden else {}
        graph = narrowed(source.reread(**overridden), options)
    if baked := {name: x for name, x in graph.defaults.items() if name in graph.inputs and name not in inputs}:
        graph = ir.rebuild(graph, values=baked)
    if generic := is_generic(graph):
        graph = specialise(graph, inputs)
    packings = input_packings(graph), output_packings(graph)
    graph = lower_containers(graph)
    if optimistic:
        graph = optimistically(graph)
    elif not packings[0] and not interface.state:
        _check_on_entry(graph, inputs)
    if options.rewrites:
        graph = rewrite(graph, disabled=options.disable, compiling=True)
    growing = {name: (each.output, each.axis) for name, each in interface.state.items() if each.axis is not None}
    graph, appended = with_growing_axes_first(graph, growing, interface.halved) if growing else (graph, {})
    if held := interface.halved - growing.keys():
        graph = with_halved_inputs(graph, held)
    return Prepared(interface._replace(generic=generic), graph, *packings, appended)


def _halved(graph: ir.Graph, interface: Interface) -> frozenset[str]:
    """The caches of attention. They are found before any rewriting, so that all of a model's builds agree."""
    caches = {name: graph.outputs[each.output] for name, each in interface.state.items() if each.axis is not None}
    caches |= {name: graph.inputs[name] for name in interface.held}
    found = keys_and_values(graph)
    return frozenset(name for name, cache in caches.items() if cache in found and cache.dtype == ir.F32)


def _with_auto_state(graph: ir.Graph, options: Options) -> tuple[ir.Graph, auto_state.Pairing]:
    if not options.auto_state:
        return graph, auto_state.Pairing()
    graph = auto_state.with_states_as_variables(graph)
    found = auto_state.find_pairing(graph)
    auto_state.require_state(graph, found)
    graph = auto_state.with_head_sizes(graph, found)
    return auto_state.for_runs(graph, found, options.opening), auto_state.Pairing() if options.opening else found


def _repeats_a_placeholder(graph: ir.Graph) -> bool:
    """Whether an input has sizes such as ["?", "?"]. Code that took them for equal would seldom serve the first run."""
    for type in graph.declared.values():
        unnamed = [dim for dim in type.dims() if isinstance(dim, ir.Symbol) and dim.name in _PLACEHOLDERS]
        if len(set(unnamed)) < len(unnamed):
            return True
    return False


def _variables(graph: ir.Graph) -> dict[str, State]:
    state = {}
    for name, output in variables_of(graph).items():
        first = graph.defaults[name]
        is_blank = not first.tobytes().strip(b"\0") and not (
            name in graph.declared and ir.symbols_of(graph.declared[name].dims())
        )
        state[name] = State(output, None, is_own=True, first=None if is_blank else first)
    return state


def _state(graph: ir.Graph, pairs: Mapping[str, str]) -> dict[str, State]:
    state: dict[str, State] = {}
    generic = bool(pairs) and is_generic(graph)
    for name, output in pairs.items():
        if name not in graph.inputs or name in graph.defaults or output not in graph.outputs:
            raise InputError(f'state goes from an output to an input, which "{output}" and "{name}" are not')
        past, present = graph.inputs[name], graph.outputs[output]
        alike = isinstance(past.type, ir.TensorType) and isinstance(present.type, ir.TensorType | ir.UnknownType)
        if (
            not alike
            or _port(present.type).dtype not in (None, past.dtype.name)
            or output in (x.output for x in state.values())
        ):
            raise InputError(f'"{output}", {present.type}, cannot be the state of the input "{name}", {past.type}')
        # Specialising evaluates the graph on the inputs, so they must keep their layout.
        state[name] = State(output, None if generic else growing_axis(past, present))
    return state


def narrowed(graph: ir.Graph, options: Options) -> ir.Graph:
    """The graph with the dims and the shapes that the options fix."""
    types = {name: reshaped(graph, name, shape) for name, shape in options.shapes}
    types = {name: type for name, type in types.items() if type != graph.declared[name]}
    graph = ir.rebuild(graph, types=types) if types else graph
    if not options.dims:
        return graph
    check_dim_names(graph, sizes := dict(options.dims))
    return ir.rebuild(graph, replay=ir.Replay({x: sizes[x.name] for x in _input_symbols(graph) if x.name in sizes}))


def read_narrowed(path: Path, options: Options) -> ir.Graph:
    with in_file(path):
        return narrowed(formats.read(path, dict(options.shapes), options.signature), options)


def check_dim_names(graph: ir.Graph, given: Iterable[str]) -> None:
    names = sorted({symbol.name for symbol in _input_symbols(graph)} - {""})
    for name in set(given) - set(names):
        raise InputError(f'no input has a dim called "{name}"; the named dims are: {", ".join(names) or "none"}')


def _input_symbols(graph: ir.Graph) -> frozenset[ir.Symbol]:
    return ir.symbols_of(dim for type in graph.declared.values() for dim in type.dims())


def optimistically(graph: ir.Graph) -> ir.Graph:
    if not any(isinstance(node.op, ir.Check) and node.op.relation != "<=" for node in graph.walk()):
        return graph  # no sizes meet, so there is nothing to assume or to unify
    with suppress(AssumptionError, ModelError):  # the assumptions contradict the model
        return ir.rebuild(graph, optimistic=True)
    return graph


def reshaped(graph: ir.Graph, name: str, shape: Sequence[int | str]) -> ir.TensorType:
    old = graph.declared.get(name)
    if not isinstance(old, ir.TensorType | ir.UnknownType) or old.dtype is None:
        raise InputError(f'there is no tensor input "{name}"; the inputs are: {", ".join(graph.declared)}')
    new = ir.TensorType(old.dtype, tuple(size if isinstance(size, int) else ir.symbol(size) for size in shape))
    if isinstance(old, ir.UnknownType):
        return new
    if len(old.shape) != len(new.shape):
        raise InputError(f'the input "{name}" is {old}, so it cannot be {new}')
    # A graph has folded its fixed sizes into constants, so only a reader can change one.
    if any(isinstance(a, int) and a != b for a, b in zip(old.shape, new.shape, strict=True)):
        raise UnsupportedError(f'"{name}" is {old}; a fixed size can be changed only when compiling an ONNX file')
    named = (
        a if isinstance(a, ir.Symbol) and a.name == size else b
        for a, b, size in zip(old.shape, new.shape, shape, strict=True)
    )
    return ir.TensorType(old.dtype, tuple(named))


def describe(graph: ir.Graph) -> Interface:
    inputs = {name: _port(type) for name, type in graph.declared.items() if name not in graph.defaults}
    outputs = {name: _port(value.type) for name, value in graph.outputs.items()}
    return Interface(inputs, outputs, frozenset(graph.defaults), is_generic(graph), {}, Conventions.of(graph.metadata))


def _port(type: ir.Type) -> Port:
    if isinstance(type, ir.OptionalType):
        return _port(type.content)._replace(optional=True, text=str(type))
    sizes = None if isinstance(type, ir.UnknownType) else type.shape
    shape = None if sizes is None else tuple(str(size) if isinstance(size, ir.Expr) else size for size in sizes)
    dtype = None if type.dtype is None else type.dtype.name
    return Port(dtype, shape, isinstance(type, ir.SequenceType), False, str(type))


def _check_on_entry(graph: ir.Graph, inputs: Mapping[str, Any]) -> None:
    """Report a mistake in the inputs' sizes now, rather than after a compile."""
    sizes: dict[ir.Expr, ir.Dim] = {}
    for name in graph.declared.keys() & inputs.keys():
        for dim, size in zip(graph.declared[name].dims(), inputs[name].shape, strict=False):
            if isinstance(dim, ir.Expr) and sizes.setdefault(dim, size) != size:
                raise InputError(f"the inputs must agree on {dim}, but it is both {sizes[dim]} and {size}")
    check_sizes(graph, sizes)


def check_sizes(graph: ir.Graph, sizes: Mapping[ir.Expr, ir.Dim]) -> None:
    """Make those of the graph's checks that these sizes settle."""
    with ir.Builder(eager=True) as eager:
        for node in graph.nodes:
            if isinstance(node.op, ir.Check) and node.op.symbols <= sizes.keys():
                with eager.at(node.origin):
                    node.op.substitute(sizes).apply()
