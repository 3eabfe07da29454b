"""If, Loop, Scan and SequenceMap."""

from collections.abc import Callable, Sequence

from netkiln import ir
from netkiln.errors import ModelError, NotStaticError
from netkiln.formats.onnx.library import onnx
from netkiln.formats.onnx.table import Source, reads
from netkiln.formats.onnx.tensors import dtype_of
from netkiln.ir import Dim, Step, Value
from netkiln.ops.sequences import OptionalGet, SequenceAt, SequenceInsert, SequenceLength


@reads("If")
def read_if(node: Source, condition: Value) -> Sequence[Value]:
    then, otherwise = node.attr("then_branch"), node.attr("else_branch")
    try:
        return ir.cond(condition, lambda: node.scope.call(then, []), lambda: node.scope.call(otherwise, []))
    except ModelError as error:
        if condition.is_constant:
            raise
        # A branch need only suit the inputs for which it runs.
        raise NotStaticError.about(condition, str(error)) from None


@reads("Loop")
def read_loop(node: Source, limit: Value | None = None, condition: Value | None = None, *initial: Value) -> list[Value]:
    body, count = node.attr("body"), len(initial)
    holds_optional: list[bool] = []

    def step(iteration: Value, *carried: Value) -> Step:
        counters = map(_as_declared, (iteration, ir.constant(True)), body.input)
        goes_on, *results = node.scope.call(body, [*counters, *carried])
        holds_optional[:] = [isinstance(y.type, ir.OptionalType) for y in results]
        return Step(results[:count], results[count:], goes_on)

    results = list(ir.loop(limit, initial, step, condition))
    # A carried value may start as an optional and yet end as what the body gives.
    return [y if optional else OptionalGet()(y) for y, optional in zip(results, holds_optional, strict=True)]


def _as_declared(scalar: Value, info: onnx.ValueInfoProto) -> Value:
    return scalar.reshape(*[1] * len(info.type.tensor_type.shape.dim))


def _scan(
    body: Callable[[list[Value]], list[Value]], length: Dim, states: Sequence[Value], scanned: Sequence[Value]
) -> Sequence[Value]:
    """Run the body on the states and on each row of the scanned tensors."""

    def step(at: Value, *carried: Value) -> Step:
        results = body([*carried, *(ir.take(x, at) for x in scanned)])
        return Step(results[: len(states)], results[len(states) :])

    return ir.loop(length, states, step)


def _length_of(scanned: Sequence[Value]) -> Dim:
    length = scanned[0].shape[0]
    for x in scanned:
        length = ir.require_equal(length, x.shape[0], "the scanned inputs have the lengths {0} and {1}")
    return length


def _states_and_scanned(node: Source, inputs: Sequence[Value]) -> tuple[Sequence[Value], Sequence[Value]]:
    count = node.attr("num_scan_inputs")
    if not 0 < count <= len(inputs):
        raise ModelError(f"{count} of {len(inputs)} inputs cannot be scanned")
    return inputs[:-count], inputs[-count:]


def _each(node: Source, name: str, values: Sequence[Value]) -> list[tuple[Value, int]]:
    return list(zip(values, node.attr(name, [0] * len(values)), strict=True))


def _directed(node: Source, name: str, values: Sequence[Value]) -> list[Value]:
    return [x[::-1] if backwards else x for x, backwards in _each(node, name, values)]


@reads("Scan", since=9)
def read_scan(node: Source, *inputs: Value) -> list[Value]:
    states, scanned = _states_and_scanned(node, inputs)
    scanned = [x.moveaxis(axis, 0) for x, axis in _each(node, "scan_input_axes", scanned)]
    scanned = _directed(node, "scan_input_directions", scanned)
    results = _scan(lambda values: node.scope.call(node.attr("body"), values), _length_of(scanned), states, scanned)
    rows = _directed(node, "scan_output_directions", results[len(states) :])
    return [*results[: len(states)], *(y.moveaxis(0, axis) for y, axis in _each(node, "scan_output_axes", rows))]


@reads("Scan", until=8)
def read_batched_scan(node: Source, lengths: Value | None = None, *inputs: Value) -> Sequence[Value]:
    def scan_one(items: list[Value]) -> list[Value]:
        given = None if lengths is None else ir.size_of(items.pop())
        states, scanned = _states_and_scanned(node, items)
        longest = _length_of(scanned)
        length = longest if given is None else given
        scanned = _directed(node, "directions", [x[:length] for x in scanned])
        results = _scan(lambda values: node.scope.call(node.attr("body"), values), length, states, scanned)
        padded = (ir.pad(y, [(0, longest - length)] + [(0, 0)] * (y.rank - 1)) for y in results[len(states) :])
        return [*results[: len(states)], *padded]

    batched = [*inputs] if lengths is None else [*inputs, lengths]
    return _scan(scan_one, _length_of(batched), [], batched)


@reads("SequenceMap", since=17)
def read_sequence_map(node: Source, first: Value, *others: Value) -> Sequence[Value]:
    body, length = node.attr("body"), SequenceLength()(first)
    for x in others:
        if isinstance(x.type, ir.SequenceType):
            ir.require(ir.equal(SequenceLength()(x), length), "the sequences differ in length")

    def step(at: Value, *sequences: Value) -> Step:
        items = [SequenceAt()(x, at) if isinstance(x.type, ir.SequenceType) else x for x in (first, *others)]
        return Step([SequenceInsert()(*pair) for pair in zip(sequences, node.scope.call(body, items), strict=True)])

    return ir.loop(length, [ir.SequenceOf(dtype_of(y.type.tensor_type.elem_type))() for y in body.output], step)
