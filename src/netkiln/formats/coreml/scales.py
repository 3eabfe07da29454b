"""Keeps scaling in float32 when the rest of a program is written in float16.

A quantised layer multiplies an int32 sum, which float16 would make infinite, by a scale that it would make 0. Only the
result is of a size that float16 holds. The emitter holds float64 as float32 at any precision, so that type marks what
must stay wide.
"""

from collections.abc import Sequence

import numpy as np

from netkiln import ir
from netkiln.ir import Array, Value

_TOLERANCE = 2**-8
_LARGEST = float(np.finfo(np.float16).max)


def is_held(numbers: Array, dtype: ir.DType) -> bool:
    """Whether each of them is nearly the same in that type."""
    exact = numbers.astype(ir.F64)
    with np.errstate(over="ignore"):
        return np.allclose(exact.astype(dtype), exact, rtol=_TOLERANCE, atol=0, equal_nan=True)


def keep_scaling_wide(node: ir.Node) -> Sequence[Value] | None:
    """A builder's transform."""
    if not _is_scaling(node) or not any(map(_needs_width, node.operands)):
        return None
    wide = node.op(*map(_widened_factor, node.operands))
    # A mask is often made by multiplying by a huge number. An infinite one would make NaN of a softmax.
    if isinstance(node.op, ir.Mul) and any(x.is_constant and _is_huge(x.constant()) for x in node.operands):
        wide = ir.minimum(ir.maximum(wide, -_LARGEST), _LARGEST)
    return [wide.astype(node.output.dtype)]


def _is_scaling(node: ir.Node) -> bool:
    if not isinstance(node.op, ir.Mul | ir.Div) or node.output.is_constant:
        return False
    return node.output.dtype in ir.FLOATS and node.output.dtype not in (ir.F16, ir.F64)


def _is_huge(numbers: Array) -> bool:
    return bool(np.isfinite(numbers).all() and (abs(numbers) > _LARGEST).any())


def _before_narrowing(x: Value) -> Value:
    """The int32 sum or the wide number that x was cast from, or else x."""
    if x.node and isinstance(x.op, ir.Cast) and x.node.operands[0].dtype in (ir.I32, ir.F64):
        return x.node.operands[0]
    return x


def _needs_width(x: Value) -> bool:
    return not is_held(x.constant(), ir.F16) if x.is_constant else _before_narrowing(x) is not x


def _widened(x: Value) -> Value:
    return _before_narrowing(x).astype(ir.F64)


def _widened_factor(x: Value) -> Value:
    """A scale may be the product of two others, and too small for float16 though they are not."""
    return x.op(*map(_widened, x.node.operands)) if x.node and x.op and _is_scaling(x.node) else _widened(x)
