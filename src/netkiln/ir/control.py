"""If and Loop, and the functions that trace Python into them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from netkiln.errors import ModelError, NotStaticError, UnsupportedError
from netkiln.ir import dims
from netkiln.ir.builder import Builder, builder_for
from netkiln.ir.dims import Dim, fresh_symbol, symbols_of
from netkiln.ir.dtypes import BOOL, I64
from netkiln.ir.graph import Graph
from netkiln.ir.limits import MAX_LOOP_DEPTH
from netkiln.ir.literals import constant, scalar_of
from netkiln.ir.op import Primitive
from netkiln.ir.primitives import concat, stack
from netkiln.ir.types import OptionalType, SequenceType, TensorType, Type, UnknownType
from netkiln.ir.value import Value

FOREVER = 2**63 - 1
_UNROLLING_LIMIT = 64


class If(Primitive):
    """Inputs: a bool scalar, then the values that both branches take as their inputs. Built by `cond`."""

    then: Graph
    otherwise: Graph

    def infer(self, condition: Value, *captured: Value) -> list[Type]:
        if len(self.then.outputs) != len(self.otherwise.outputs):
            raise ModelError(f"the branches give {len(self.then.outputs)} and {len(self.otherwise.outputs)} results")
        pairs = zip(*(g.outputs.values() for g in self.bodies()), strict=True)
        return [join_types(a.type, b.type, condition.builder.symbols) for a, b in pairs]


class Loop(Primitive):
    """Runs the body while its condition holds, at most `limit` times. Built by `loop`.

    Inputs: limit (an int64 scalar), the first condition, the `carried` initial values, then captured values.
    The body takes (iteration, *carried, *captured) and gives (condition, *carried, *collected).
    Outputs: the last carried values, then each collected value stacked on a new first axis.
    A collected value keeps one shape throughout; sizes that only the body knows are 0 if it never runs.
    """

    body: Graph
    carried: int
    varying: tuple[dims.Symbol, ...] = ()
    """The symbols in the body's carried inputs that take their values anew on each iteration."""

    def infer(self, limit: Value, condition: Value, *inputs: Value) -> list[Type]:
        known = limit.builder.symbols
        goes_on, *results = self.body.outputs.values()
        counted = limit.known_dims() if scalar_of(condition) and scalar_of(goes_on) else None
        trips = dims.maximum(counted[0], 0) if counted else fresh_symbol()
        carried = [x.type for x in list(self.body.inputs.values())[1 : 1 + self.carried]]
        types = [join_types(type, type, known) for type in (*carried, *(y.type for y in results[self.carried :]))]
        for at, type in enumerate(types[self.carried :], self.carried):
            if not isinstance(type, TensorType):
                raise ModelError(f"a loop can only collect tensors, not {type}")
            types[at] = TensorType(type.dtype, (trips, *type.shape))
        return types


def join_types(a: Type, b: Type, known: set[dims.Symbol]) -> Type:
    """A type that covers both, with a new symbol wherever they differ or use a symbol that is not known."""

    def agreed(x: Dim | None, y: Dim | None) -> Dim | None:
        return x if x is not None and x == y and symbols_of([x]) <= known else None

    match a, b:
        case (UnknownType(), _) | (_, UnknownType()):
            raise NotStaticError("a rank in a branch or a loop is not known at compile time")
        case (OptionalType(), _) | (_, OptionalType()):
            first, second = (x.content if isinstance(x, OptionalType) else x for x in (a, b))
            return OptionalType(join_types(first, second, known))
        case TensorType(), TensorType() if a.dtype == b.dtype:
            if len(a.shape) != len(b.shape):
                raise NotStaticError(f"a result may be {a} or {b}, which differ in rank")
            sizes = map(agreed, a.shape, b.shape)
            return TensorType(a.dtype, tuple(fresh_symbol() if size is None else size for size in sizes))
        case SequenceType(), SequenceType() if a.dtype == b.dtype:
            a, b = b if a.empty else a, a if b.empty else b
            if a.shape is None or b.shape is None or len(a.shape) != len(b.shape):
                return SequenceType(a.dtype, None, a.empty)
            return SequenceType(a.dtype, tuple(map(agreed, a.shape, b.shape)))
    raise ModelError(f"a result may be {a} or {b}, which have no common type")


def _close(inner: Builder, results: Sequence[Value], captured: Sequence[Value]) -> Graph:
    for outer in captured:
        name = f"captured{len(inner.inputs)}"
        inner.inputs[name] = inner.adopt(outer)
        inner.declared[name] = outer.type
    return inner.finish({f"result{at}": value for at, value in enumerate(results)})


def cond(
    condition: Value, then: Callable[[], Sequence[Value]], otherwise: Callable[[], Sequence[Value]]
) -> tuple[Value, ...]:
    """The results of one of two functions, chosen by a one-element tensor."""
    with builder_for([condition]) as outer:
        condition = outer.adopt(condition).astype(BOOL).reshape()
        if condition.is_constant:
            return tuple(then() if condition.constant() else otherwise())
        traces = []
        try:
            for branch in (then, otherwise):
                with Builder(parent=outer) as inner:
                    traces.append((inner, [inner.adopt(value) for value in branch()]))
            captured = list(dict.fromkeys(value for inner, _ in traces for value in inner.captured))
            return If(*(_close(inner, results, captured) for inner, results in traces)).apply(condition, *captured)
        except NotStaticError as error:
            error.subject = condition  # once that is settled, only one branch is left, and in the outer graph
            raise


class Step(NamedTuple):
    """What one iteration of a loop gives."""

    carried: Sequence[Value]
    collected: Sequence[Value] = ()
    goes_on: Value | None = None


def loop(
    limit: Value | Dim | None, initial: Sequence[Value], body: Callable[..., Step], condition: Value | None = None
) -> tuple[Value, ...]:
    """Call `body(iteration, *carried)` up to `limit` times; return the last carried values, then the collected ones.

    The body is traced again whenever a carried value turns out to change its shape. While ranks differ from one
    iteration to the next, and in an eager builder, iterations are unrolled.
    """
    with builder_for([limit, *initial]) as outer:
        trips = outer.adopt(limit) if isinstance(limit, Value) else constant(FOREVER if limit is None else limit)
        trips, goes_on = trips.astype(I64).reshape(), _as_condition(condition)
        carried, rows = initial, list[Sequence[Value]]()

        def remaining(iteration: Value, *values: Value) -> Step:
            return body(iteration + len(rows) if rows else iteration, *values)

        while True:
            try:
                if not outer.eager:
                    results = list(_add_loop(outer, trips - len(rows) if rows else trips, goes_on, carried, remaining))
                    for at, column in enumerate(zip(*rows, strict=True), len(carried)):
                        results[at] = concat([stack(column), results[at]])
                    return tuple(results)
            except NotStaticError as error:
                unranked = any(isinstance(x.type, UnknownType) for x in carried)
                if error.subject is not None or unranked or len(rows) == _UNROLLING_LIMIT:
                    raise
            if not (goes_on & (trips > len(rows))).constant():
                break
            step = body(constant(np.int64(len(rows))), *carried)
            carried, goes_on = step.carried, _as_condition(step.goes_on)
            rows.append(step.collected)
        if rows:
            return (*carried, *(stack(column) for column in zip(*rows, strict=True)))
        _, traced = _trace(outer, [value.type for value in carried], body)
        return (*carried, *(none_collected(y.type) for y in traced[1 + len(carried) :]))


def _add_loop(
    outer: Builder, trips: Value, starts: Value, initial: Sequence[Value], body: Callable[..., Step]
) -> tuple[Value, ...]:
    types = [outer.adopt(value).type for value in initial]
    while True:
        inner, results = _trace(outer, types, body)
        joined = [_widened(old, y.type, outer) for old, y in zip(types, results[1:], strict=False)]
        if joined == types:
            captured = list(inner.captured)
            varying = symbols_of(dim for type in types for dim in type.dims()) - outer.symbols
            op = Loop(_close(inner, results, captured), len(types), tuple(sorted(varying, key=dims.sort_key)))
            return op.apply(trips, starts, *initial, *captured)
        types = joined


def _as_condition(value: Value | None) -> Value:
    return constant(True) if value is None else value.astype(BOOL).reshape()


def _trace(outer: Builder, types: Sequence[Type], body: Callable[..., Step]) -> tuple[Builder, list[Value]]:
    with Builder(parent=outer) as inner:
        iteration = inner.input("iteration", TensorType(I64, ()))
        inner.iterations = (iteration, *outer.iterations)
        if len(inner.iterations) > MAX_LOOP_DEPTH:
            raise UnsupportedError(f"loops nest more than {MAX_LOOP_DEPTH} deep")
        try:
            step = body(iteration, *(inner.input(f"carried{at}", type) for at, type in enumerate(types)))
        except NotStaticError as error:
            error.subject = _outer_cause(error.subject, inner)
            raise
        if len(step.carried) != len(types):
            raise ModelError(f"a loop carries {len(types)} values, but its body gives {len(step.carried)}")
        return inner, [inner.adopt(y) for y in (_as_condition(step.goes_on), *step.carried, *step.collected)]


def _outer_cause(subject: object, inner: Builder) -> object:
    """Something outside a body that a value or a dim inside it follows from; None if it varies by iteration."""
    assert inner.parent is not None
    sources = {stand_in: value for value, stand_in in inner.captured.items()}
    defined = {symbol: node for node in inner.nodes for symbol in node.defines}
    pending, seen, causes = [subject], set(), list[object]()
    while pending:
        if (item := pending.pop()) in seen or (isinstance(item, Value) and item.is_constant):
            continue
        seen.add(item)
        if isinstance(item, Value) and (item.builder is not inner or item in sources):
            causes.append(sources.get(item, item))
        elif isinstance(item, Value) and item.node is not None:
            pending += [*item.node.operands, *sorted(item.node.op.symbols, key=dims.sort_key)]
        elif isinstance(item, dims.Expr) and item.symbols <= inner.parent.symbols | defined.keys():
            causes += sorted(item.symbols & inner.parent.symbols, key=dims.sort_key)
            pending += [x for symbol in item.symbols & defined.keys() for x in defined[symbol].operands]
        else:
            return None
    return next(iter(causes), None)


def _widened(old: Type, new: Type, outer: Builder) -> Type:
    """The join of a carried value's types, which keeps the symbols that earlier traces gave it."""
    joined = join_types(old, new, outer.symbols)
    tensors = [x.content if isinstance(x, OptionalType) else x for x in (old, joined)]
    pairs = zip(*(x.shape if isinstance(x, TensorType) else () for x in tensors), strict=True)
    kept = {
        b: a for a, b in pairs if isinstance(a, dims.Symbol) and a not in outer.symbols and isinstance(b, dims.Expr)
    }
    return joined.substitute(kept)


def none_collected(type: Type) -> Value:
    """What a loop that never runs collects of this type."""
    assert isinstance(type, TensorType)
    return constant(np.zeros((0, *(size if isinstance(size, int) else 0 for size in type.shape)), type.dtype))
