"""A recurrent layer's cell as scalar expressions, so that one kernel serves every kind of cell."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from netkiln import ir
from netkiln.ir import Value
from netkiln.ops.recurrent import Recurrent
from netkiln.plan.fusion import Fusion
from netkiln.plan.terms import Scalar, Var
from netkiln.plan.tracing import Tracer, expanding_builder


class Cell(NamedTuple):
    """One step for one sequence, with an expression for each hidden unit.

    Their slots are the inputs' share of the gates, the states, the result of each product, and then any extra input.
    """

    unit: Var
    operands: tuple[Scalar, ...]
    """What each of the recurrent matrices multiplies. It may depend on the products before it."""
    states: tuple[Scalar, ...]
    """The next states, the hidden one first."""


def trace_cell(op: Recurrent, size: int, columns: Sequence[int], extra: int | None) -> Cell:
    """`columns` are the widths of the products, and `extra` is the length of the extra input."""
    with expanding_builder() as builder:

        def vector(length: int) -> Value:
            return builder.input(str(len(builder.inputs)), ir.TensorType(ir.F32, (length,)))

        sums, states = vector(op.gates * size), [vector(size) for _ in range(op.state_count)]
        products, operands = [vector(length) for length in columns], list[Value]()

        def feedback(which: int, x: Value) -> Value:
            assert which == len(operands)
            operands.append(x)
            return products[which]

        following = op.cell(sums, states, feedback, None if extra is None else vector(extra))
    slots = list(builder.inputs.values())
    tracer = Tracer(Fusion(stored=set(slots)), slots)
    (unit,) = tracer.variables([size])
    traced = [tracer.read(x, (unit.index,)) for x in (*operands, *following)]
    return Cell(unit, tuple(traced[: len(operands)]), tuple(traced[len(operands) :]))
