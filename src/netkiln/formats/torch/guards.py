"""Turns the export's assumptions about sizes into checks. They are Python expressions, parsed but never run."""

import ast
import warnings
from collections.abc import Mapping
from typing import Any

from netkiln import ir
from netkiln.formats.torch.table import ROWS

_OPERATORS: dict[type[ast.AST], str] = {
    **{ast.Add: "add", ast.Sub: "sub", ast.Mult: "mul", ast.FloorDiv: "floordiv", ast.Div: "truediv", ast.Mod: "mod"},
    **{ast.Eq: "eq", ast.NotEq: "ne", ast.Lt: "lt", ast.LtE: "le", ast.Gt: "gt", ast.GtE: "ge"},
    **{ast.And: "and_", ast.Or: "or_", ast.USub: "neg", ast.Pow: "pow"},
}
_FUNCTIONS = {
    "min": "torch.sym_min",
    "max": "torch.sym_max",
    "math.floor": "math.floor",
    "math.ceil": "math.ceil",
    "math.trunc": "math.trunc",
    "float": "torch.sym_float",
    "torch.sym_float": "torch.sym_float",
}


def check_guard(guard: str, inputs: Mapping[str, Any]) -> None:
    """A guard on anything but sizes, such as a stride, does not concern the graph."""
    try:
        holds = _evaluate(ast.parse(guard, mode="eval").body, inputs)
    except (SyntaxError, LookupError, MemoryError):  # the last is how Python's parser reports a full stack
        if ".size()" in guard and ".stride()" not in guard:
            warnings.warn(f"the export assumes {guard}, which is not checked when the model runs", stacklevel=2)
        return
    ir.require(ir.as_value(holds).astype(ir.BOOL), f"the model was exported for inputs with {guard}")


def _evaluate(node: ast.expr, inputs: Mapping[str, Any]) -> Any:
    def applied(target: str, *operands: ast.expr) -> Any:
        return ROWS[target](*(_evaluate(operand, inputs) for operand in operands))

    def operated(op: ast.AST, *operands: ast.expr) -> Any:
        return applied(f"_operator.{_OPERATORS[type(op)]}", *operands)

    match node:
        case ast.Constant(int(number) | float(number)):
            return number
        case ast.Subscript(ast.Call(ast.Attribute(tensor, "size")), ast.Constant(int(axis))):
            return _evaluate(tensor, inputs).shape[axis]
        case ast.Subscript():
            return inputs["_".join(_keys(node)).lower().removeprefix("kwargs_")]
        case ast.BinOp(left, op, right) | ast.Compare(left, [op], [right]) | ast.BoolOp(op, [left, right]):
            return operated(op, left, right)
        case ast.Compare(left, [first, second], [middle, right]):
            return operated(first, left, middle) & operated(second, middle, right)
        case ast.BoolOp(op, [left, *rest]):
            return operated(op, left, ast.BoolOp(op, rest))
        case ast.UnaryOp(ast.Not(), operand):
            return applied("torch.sym_not", operand)
        case ast.UnaryOp(op, operand):
            return operated(op, operand)
        case ast.Call(function, operands):
            return applied(_FUNCTIONS[ast.unparse(function)], *operands)
    raise LookupError


def _keys(node: ast.expr) -> list[str]:
    """The path in `L['args'][0]`, from which the export makes an input's name."""
    match node:
        case ast.Subscript(holder, ast.Constant(key)):
            return [*_keys(holder), str(key)]
        case ast.Name("L"):
            return []
    raise LookupError
