"""Arithmetic on sizes, assertions and control flow. A subgraph arrives as a function."""

import operator
from collections.abc import Sequence
from typing import Any

from netkiln import ir
from netkiln.errors import UnsupportedError
from netkiln.formats.torch.rows.pointwise import COMPARISONS
from netkiln.formats.torch.table import Complex, Row, Scalar, cast, reads, rows
from netkiln.ir import Value, dims
from netkiln.ops.shapes import signed_sizes_in


@reads("item _local_scalar_dense")
def _item(x: Value) -> Scalar:
    if x.dtype in ir.INTEGERS:
        return signed_sizes_in(x)[0]
    return x.reshape().astype(ir.F64 if x.dtype in ir.FLOATS else ir.BOOL)


def within_64_bits(number: Any) -> Any:
    """Python's integers could double their length with each call."""
    factors = dims.terms(number).values() if isinstance(number, int | ir.Expr) else ()
    if any(factor.bit_length() > 64 for factor in factors):
        raise UnsupportedError("arithmetic on sizes gives more than 64 bits")
    return number


def _on_numbers(on_dims: Row, on_values: Row) -> Row:
    """Integers stay dims; floats and bools are scalar tensors."""

    def row(*operands: Scalar) -> Any:
        if all(type(x) is int or isinstance(x, ir.Expr) for x in operands):
            return within_64_bits(on_dims(*operands))
        return on_values(*map(ir.as_value, operands))

    return row


def _whole(rounding: Row) -> Row:
    return _on_numbers(lambda x: x, lambda x: _item(rounding(x).astype(ir.I64)))


def _power(base: ir.Dim, exponent: ir.Dim) -> Scalar:
    is_small = isinstance(exponent, int) and 0 <= exponent <= 8
    return dims.product([base] * int(exponent)) if is_small else _item(ir.as_value(base) ** exponent)


for _name in ("add", "sub", "mul", "floordiv", "mod", "neg", "pos"):
    reads(f"_operator.{_name}")(_on_numbers(getattr(operator, _name), getattr(operator, _name)))
for _name, _function in {
    **COMPARISONS,
    "and_": operator.and_,
    "or_": operator.or_,
    "truediv": operator.truediv,
}.items():
    reads(f"_operator.{_name}")(lambda a, b, function=_function: function(ir.as_value(a), ir.as_value(b)))

rows(
    {
        "sym_size.int": lambda x, dim: (x.real if isinstance(x, Complex) else x).shape[dim],
        "sym_numel": lambda x: x.size,
        "_operator.pow": _on_numbers(_power, operator.pow),
        "torch.sym_min": _on_numbers(dims.minimum, ir.minimum),
        "torch.sym_max": _on_numbers(dims.maximum, ir.maximum),
        "torch.sym_sum": sum,
        "torch.sym_not": lambda x: ~ir.as_value(x),
        "torch.sym_ite": lambda condition, a, b: _item(ir.where(condition, a, b)),
        "torch.sym_float": lambda x: cast(x, ir.F64),
        "torch._sym_sqrt": lambda x: ir.sqrt(cast(x, ir.F64)),
        "torch.sym_int math.trunc": _whole(lambda x: x),
        "math.floor": _whole(ir.floor),
        "math.ceil": _whole(ir.ceil),
        "_assert_tensor_metadata sym_constrain_range_for_size sym_constrain_range": lambda *args, **kwargs: None,
    }
)


@reads("_assert_scalar _assert_async.msg _assert_async")
def _assert(holds: Scalar, assert_msg: str = "an assertion in the model failed") -> None:
    ir.require(cast(holds, ir.BOOL), str(assert_msg))


@reads("higher_order.wrap_with_set_grad_enabled", view=True)
def _with_gradients(enabled: bool, body: Row, *operands: Any) -> Any:
    return body(*operands)


@reads("higher_order.wrap_with_autocast", view=True)
def _with_autocast(device: str, dtype: Any, enabled: bool, cached: Any, body: Row, *operands: Any) -> Any:
    if enabled:
        raise UnsupportedError("autocast is not supported; export without it, and compile with a precision")
    return body(*operands)


@reads("higher_order.cond", view=True)
def _cond(condition: Scalar, then: Row, otherwise: Row, operands: Sequence[Any]) -> Sequence[Value]:
    return ir.cond(ir.as_value(condition), lambda: then(*operands), lambda: otherwise(*operands))


@reads("higher_order.while_loop", view=True)
def _while_loop(goes_on: Row, body: Row, carried: Sequence[Value], captured: Sequence[Any]) -> Sequence[Value]:
    def step(_: Value, *values: Value) -> ir.Step:
        following = list(map(ir.as_value, body(*values, *captured)))
        return ir.Step(following, (), goes_on(*following, *captured)[0])

    first = list(map(ir.as_value, carried))
    return ir.loop(None, first, step, goes_on(*first, *captured)[0])
