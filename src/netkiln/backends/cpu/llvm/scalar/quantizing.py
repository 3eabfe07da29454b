"""Maps between floats and the bytes of quantised tensors. Lowering makes them, and each is a few instructions."""

from __future__ import annotations

import numpy as np

from netkiln import ir
from netkiln.backends.cpu.llvm.scalar.casts import cast
from netkiln.backends.cpu.llvm.scalar.floats import clamp, is_arm64, is_nan, minimum, to_integral
from netkiln.backends.cpu.llvm.values import F32, I8, I16, I32, Ty, Val, by_register, intrinsic, select
from netkiln.ir import Array, DType, TensorType, Value
from netkiln.ir.checks import broadcast_shapes
from netkiln.ir.dtypes import convert, limits
from netkiln.plan.epilogues import Recomputed

_BEYOND_BYTES = 512.0
"""With any zero point, so many steps saturate a byte."""
_CURRENT_ROUNDING = 4


class ToByte(ir.Map, abstract=True):
    """Quantize, of a float32 that is already divided by its scale, and an int32 zero point."""

    dtype: DType

    def infer(self, *inputs: Value) -> TensorType:
        return TensorType(self.dtype, broadcast_shapes(*(x.shape for x in inputs)))

    def evaluate(self, *arrays: Array) -> Array:
        steps, zero = arrays
        return convert(np.asarray(np.clip(np.rint(steps) + zero, *limits(self.dtype))), self.dtype)


class FromByte(Recomputed, abstract=True):
    """Dequantize, of a byte, an int32 zero point and a float32 scale."""

    def infer(self, *inputs: Value) -> TensorType:
        return TensorType(ir.F32, broadcast_shapes(*(x.shape for x in inputs)))

    def evaluate(self, *arrays: Array) -> Array:
        q, zero, scale = arrays
        return np.asarray((q - zero).astype(ir.F32) * scale)


class WholeToInteger(ir.Map, abstract=True):
    """A cast to int32 of a float32 that is known to be a whole number that fits."""

    def result_dtype(self, *operands: DType) -> DType:
        return ir.I32

    on_arrays = np.rint


def from_byte(q: Val, zero: Val, scale: Val) -> Val:
    return (q.to(I32) - zero).to(F32) * scale


def to_byte(steps: Val, zero: Val, dtype: DType) -> Val:
    """Narrows twice with saturation, which LLVM turns into x86's packs and Arm's narrowing moves."""
    steps, byte = steps.splat(max(steps.ty.lanes, zero.ty.lanes)), Ty("u" if dtype == ir.U8 else "i", 8)
    # NaN must give the byte 0. x86 converts it to the least int32, which does so if the byte is unsigned.
    if dtype == ir.U8 and is_arm64(steps):
        steps = intrinsic("maxnum", steps, -_BEYOND_BYTES)
    elif dtype != ir.U8 or _x86_lanes(steps) is None:
        steps = select(is_nan(steps), (-zero).to(F32), steps)
    short = _saturated(_nearest_integer(steps), -(2**15), 2**15 - 1).to(I16)
    return _saturated(intrinsic("sadd.sat", short, zero.to(I16)), *map(int, limits(dtype))).to(I8).to(byte)


def _saturated(x: Val, low: int, high: int) -> Val:
    return intrinsic("smin", intrinsic("smax", x, low), high)


def _x86_lanes(x: Val) -> int | None:
    """The widest of x86's conversions that x is a whole number of, if there is one."""
    widths = ((16, "avx512f"), (8, "avx"), (4, "sse2"))
    return next((lanes for lanes, needs in widths if x.ty.lanes % lanes == 0 and needs in x.k.target.features), None)


def _nearest_integer(x: Val) -> Val:
    """Halves go to even. Beyond what saturates a byte, only the sign and a large size are kept."""
    k, lanes = x.k, _x86_lanes(x)
    if lanes is not None:
        result = I32.times(lanes)
        name = {4: "sse2.cvtps2dq", 8: "avx.cvt.ps2dq.256", 16: "avx512.mask.cvtps2dq.512"}[lanes]
        settings = [k.const(0, result), k.const(-1, I16), k.const(_CURRENT_ROUNDING, I32)] if lanes == 16 else []
        # Whatever does not fit becomes the least int32, which is right only for negative numbers.
        bounded = minimum(x, _BEYOND_BYTES)
        return by_register(lambda part: k.call(f"llvm.x86.{name}", result, part, *settings), lanes, bounded)
    if is_arm64(x) and x.ty.lanes % 4 == 0:
        return by_register(lambda part: k.call("llvm.aarch64.neon.fcvtns.v4i32.v4f32", I32.times(4), part), 4, x)
    return cast(to_integral("rint", clamp(x, -_BEYOND_BYTES, _BEYOND_BYTES)), ir.F32, ir.I32)
