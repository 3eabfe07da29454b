"""Cast, as `ir.dtypes.convert` defines it."""

from netkiln import ir
from netkiln.backends.cpu.llvm.scalar.floats import bits_of, from_bits, is_arm64, x86_truncate
from netkiln.backends.cpu.llvm.scalar.storage import narrowed, register_type
from netkiln.backends.cpu.llvm.values import F32, F64, I32, Ty, Val, select


def cast(x: Val, source: ir.DType, dtype: ir.DType) -> Val:
    ty = register_type(dtype)
    if dtype == ir.BOOL:
        return x != 0
    if source in ir.FLOATS and dtype in ir.INTEGERS:
        x = _to_integer(x, ty)
    elif source == ir.F64 and dtype == ir.F16:
        x = _round_to_odd(x)
    return narrowed(x.to(ty), dtype)


def _to_integer(x: Val, ty: Ty) -> Val:
    """Truncate and saturate, with NaN as 0. For a type under 32 bits, only that many of the result's are right."""
    wide = ty if ty.bits >= 32 else I32
    if is_arm64(x):
        result = wide.times(x.ty.lanes)
        return x.k.call(f"llvm.fpto{'s' if wide.kind == 'i' else 'u'}i.sat.{result.mangled}.{x.ty.mangled}", result, x)
    end = 1 << wide.bits - (wide.kind == "i")
    start = -end if wide.kind == "i" else 0
    # The least int32 ends in zeros, so in a narrow type it serves for NaN too.
    fitted = x86_truncate(x) if ty.bits < 32 else None
    if fitted is None:
        fitted = select(x > start, x.to(wide), select(x < 0, start, x.k.const(0, wide)))
    return select(x >= end, end - 1, fitted)


def _round_to_odd(x: Val) -> Val:
    """A float32 that rounds to any narrower type as the float64 itself would."""
    nearest = x.to(F32)
    back = nearest.to(F64)
    truncated = bits_of(nearest) - (abs(back) > abs(x)).to(I32)
    return from_bits(truncated | (back != x).to(I32))
