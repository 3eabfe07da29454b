"""One multiply-add of the register tile, in each arithmetic's instructions."""

from __future__ import annotations

from netkiln import ir
from netkiln.backends.cpu.values import I8, I16, I32, Val, fma
from netkiln.plan.tiles import BF16_PAIRS, BYTE_QUADS, SHORT_PAIRS, SIGNED_QUADS, Arithmetic, byte_arithmetic

_PAIR_PRODUCTS = {
    128: ("sse2", "llvm.x86.sse2.pmadd.wd"),
    256: ("avx2", "llvm.x86.avx2.pmadd.wd"),
    512: ("avx512bw", "llvm.x86.avx512.pmaddw.d.512"),
}
_BYTE_PRODUCTS = {256: "llvm.x86.avx2.pmadd.ub.sw", 512: "llvm.x86.avx512.pmaddubs.w.512"}


def multiply_add(arithmetic: Arithmetic, left: Val, right: Val, total: Val) -> Val:
    """Each lane of the operands holds a float, or a 32-bit group of narrower elements whose products are summed."""
    k, bits = total.k, 32 * total.ty.lanes
    if arithmetic.left == ir.F32:
        return fma(left, right, total)
    if arithmetic == BF16_PAIRS:
        # LLVM upgrades this older signature, which spares the vocabulary a bfloat type.
        return k.call(f"llvm.x86.avx512bf16.dpbf16ps.{bits}", total.ty, total, right, left)
    if arithmetic == BYTE_QUADS:
        return k.call(f"llvm.x86.avx512.vpdpbusd.{bits}", total.ty, total, left.bits_as(I8), right.bits_as(I8))
    if arithmetic == SIGNED_QUADS:
        return k.call("llvm.aarch64.neon.sdot.v4i32.v16i8", total.ty, total, left.bits_as(I8), right.bits_as(I8))
    if arithmetic == SHORT_PAIRS:
        total += _pair_products(left, right)
        # LLVM would regroup the sums of an unrolled loop, which sixteen registers cannot hold.
        return k.opaque(total) if bits == 256 and "avx2" in k.target.features else total
    if (quads := byte_arithmetic(k.target)) != SHORT_PAIRS:
        return multiply_add(quads, right, left, total)
    # The instruction saturates at 16 bits, which two products with 4-bit codes cannot reach.
    pairs = k.call(_BYTE_PRODUCTS[bits], I16.times(bits // 16), right.bits_as(I8), left.bits_as(I8))
    return total + _pair_products(pairs.bits_as(I32), k.const(0x10001, total.ty))


def _pair_products(left: Val, right: Val) -> Val:
    extension, name = _PAIR_PRODUCTS[32 * left.ty.lanes]
    if extension in left.k.target.features:
        return left.k.call(name, left.ty, left.bits_as(I16), right.bits_as(I16))
    return (left << 16 >> 16) * (right << 16 >> 16) + (left >> 16) * (right >> 16)
