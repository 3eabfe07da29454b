"""Maps as Triton expressions, with the corner cases of docs/numerics.md. A 16-bit float is held as a float32."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from netkiln import ir
from netkiln.backends.cuda.source import Writer, in_memory, type_name
from netkiln.ir import DType
from netkiln.ir.dtypes import limits, working_type

_FUNCTIONS = ("exp", "expm1", "log", "log1p", "sqrt", "sin", "cos", "atan", "tanh", "erf", "floor", "ceil")
_ANY = {
    "add": "{0} + {1}",
    "sub": "{0} - {1}",
    "mul": "{0} * {1}",
    "abs": "tl.abs({0})",
    "and": "{0} & {1}",
    "or": "{0} | {1}",
    "xor": "{0} ^ {1}",
    "equal": "{0} == {1}",
    "less": "{0} < {1}",
    "less_equal": "{0} <= {1}",
    "where": "tl.where({0}, {1}, {2})",
}
_FLOAT = {
    **_ANY,
    **{name: f"libdevice.{name}({{0}})" for name in _FUNCTIONS},
    "sqrt": "libdevice.sqrt_rn({0})",
    "div": "libdevice.div_rn({0}, {1})",
    "round": "libdevice.rint({0})",
    "rem": "libdevice.fmod({0}, {1})",
    "pow": "libdevice.pow({0}, {1})",
    "neg": "{0} * -1.0",
    "max": "tl.where(({0} > {1}) | ({0} != {0}), {0}, {1})",
    "min": "tl.where(({0} < {1}) | ({0} != {0}), {0}, {1})",
}
_INTEGER = {**_ANY, "neg": "0 - {0}", "not": "~{0}", "max": "tl.maximum({0}, {1})", "min": "tl.minimum({0}, {1})"}
_BOOL = {
    **_ANY,
    "not": "{0} == 0",
    "max": "{0} | {1}",
    "min": "{0} & {1}",
    "less": "({0} == 0) & {1}",
    "less_equal": "({0} == 0) | {1}",
}


def register_type(dtype: DType) -> str:
    type_name(dtype)
    return type_name(working_type(dtype))


def literal(number: Any, dtype: DType) -> str:
    name, value = register_type(dtype), np.asarray(number, dtype).astype(working_type(dtype)).reshape(())
    if dtype in ir.FLOATS:  # bits keep NaN, the infinities and the sign of zero
        bits = value.view(f"i{value.itemsize}")
        return f"tl.full([], {bits.item()}, {type_name(bits.dtype)}).to({name}, bitcast=True)"
    return f"tl.full([], {int(value)}, {name})"


def decode(stored: str, dtype: DType) -> str:
    return f"({stored} != 0)" if dtype == ir.BOOL else f"{stored}.to({register_type(dtype)})"


def encode(value: str, dtype: DType) -> str:
    return f"{value}.to({type_name(in_memory(dtype))})"


def round_to_tf32(w: Writer, value: str) -> str:
    """The nearest float32 with 10 bits of mantissa, ties to even. Tensor cores would just drop the other 13."""
    x = w.let(f"{value}.to(tl.float32)")
    bits = w.let(f"{x}.to(tl.int32, bitcast=True)")
    rounded = f"(({bits} + 0xFFF + (({bits} >> 13) & 1)) & -0x2000).to(tl.float32, bitcast=True)"
    # The carry could make a zero of a NaN, and losing its low bits an infinity.
    return w.let(f"tl.where({x} != {x}, {literal(np.nan, ir.F32)}, {rounded})")


def apply_map(w: Writer, op: ir.Map, dtypes: Sequence[DType], operands: Sequence[str]) -> str:
    dtype, result = dtypes[-1], op.result_dtype(*dtypes)
    if isinstance(op, ir.Cast):
        return w.let(_cast(w, operands[0], dtype, result))
    if isinstance(op, ir.Bitcast):
        return w.let(decode(f"{encode(operands[0], dtype)}.to({type_name(in_memory(result))}, bitcast=True)", result))
    formulas = _FLOAT if dtype in ir.FLOATS else _BOOL if dtype == ir.BOOL else _INTEGER
    text = formulas[op.name].format(*operands) if op.name in formulas else _guarded(w, op, dtype, *operands)
    return w.let(_rounded(f"({text})", result))


def _rounded(value: str, dtype: DType) -> str:
    value = f"{value}.to({type_name(dtype)})"
    return value if working_type(dtype) == dtype else decode(value, dtype)


def _cast(w: Writer, x: str, old: DType, new: DType) -> str:
    if new == ir.BOOL:
        return f"{x} != 0"
    if old in ir.FLOATS and new in ir.INTEGERS:
        wide, old = new if new.itemsize >= 4 else ir.I32, working_type(old)
        least, most = limits(wide)
        beyond = w.let(f"{x} >= {literal(float(most), old)}")
        tame = w.let(f"tl.where({beyond} | ({x} != {x}), 0.0, tl.maximum({x}, {literal(float(least), old)}))")
        x = w.let(f"tl.where({beyond}, {literal(most, wide)}, {tame}.to({type_name(wide)}))")
    return _rounded(x if (old, new) == (ir.F64, ir.F16) else decode(x, new), new)


def _guarded(w: Writer, op: ir.Map, dtype: DType, *operands: str) -> str:
    """The integer operations whose instructions leave some cases undefined."""
    (a, b), bits = operands, 8 * dtype.itemsize
    is_negative = w.let(f"{b} < 0")
    if isinstance(op, ir.Div | ir.Rem):
        negates = w.let(f"{is_negative} & ({b} + 1 == 0)")
        divisor = w.let(f"tl.where(({b} == 0) | {negates}, 1, {b})")
        quotient = f"tl.where({b} == 0, 0, tl.where({negates}, 0 - {a}, {a} // {divisor}))"
        return quotient if isinstance(op, ir.Div) else f"{a} % {divisor}"
    if isinstance(op, ir.Pow):
        base, exponent = w.let(f"{a} + {b} * 0"), w.let(f"tl.where({is_negative}, {b} & 1, {b})")
        power = w.let(f"{base} * 0 + 1")
        with w.loop(str(bits)):
            w.line(f"{power} = tl.where(({exponent} & 1) != 0, {power} * {base}, {power})")
            w.line(f"{base} = {base} * {base}")
            w.line(f"{exponent} = {exponent} >> 1")
        return f"tl.where({is_negative} & (tl.abs({a}) != 1), 0, {power})"
    empties = w.let(f"{is_negative} | ({b} >= {bits})")
    count = w.let(f"tl.where({empties}, {bits - 1}, {b})")
    shifted = f"{a} << {count}" if isinstance(op, ir.ShiftLeft) else f"{a} >> {count}"
    return shifted if isinstance(op, ir.ShiftRight) and dtype in ir.SIGNED else f"tl.where({empties}, 0, {shifted})"
