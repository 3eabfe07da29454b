"""Microkernels that multiply by signed bytes. Their int32 sums are exact."""

from __future__ import annotations

from netkiln import ir
from netkiln.backends.cpu.llvm.values import I8, I16, I32, Ptr, Val, by_register
from netkiln.backends.cpu.micro.arm import ByteSquares
from netkiln.backends.cpu.micro.tile import Microkernel, Tile, in_first_lane
from netkiln.backends.cpu.target import Target

_BYTE_PRODUCTS = {
    16: ("avx512bw", "llvm.x86.avx512.pmaddubs.w.512"),
    8: ("avx2", "llvm.x86.avx2.pmadd.ub.sw"),
    4: ("ssse3", "llvm.x86.ssse3.pmadd.ub.sw.128"),
}
"""By the 32-bit lanes of a register."""
_PAIR_PRODUCTS = {
    128: ("sse2", "llvm.x86.sse2.pmadd.wd"),
    256: ("avx2", "llvm.x86.avx2.pmadd.wd"),
    512: ("avx512bw", "llvm.x86.avx512.pmaddw.d.512"),
}


class VnniQuads(Microkernel):
    """x86's dot product of four unsigned bytes with four signed ones."""

    def __init__(self) -> None:
        super().__init__(ir.U8, ir.I8, group=4)

    def multiply_add(self, left: Val, right: Val, total: Val) -> Val:
        name = f"llvm.x86.avx512.vpdpbusd.{32 * total.ty.lanes}"
        return total.k.call(name, total.ty, total, left.bits_as(I8), right.bits_as(I8))


class NeonQuads(Microkernel):
    """Arm's dot product of four signed bytes with four more."""

    def __init__(self) -> None:
        super().__init__(ir.I8, ir.I8, group=4)

    def multiply_add(self, left: Val, right: Val, total: Val) -> Val:
        name = "llvm.aarch64.neon.sdot.v4i32.v16i8"
        # Only the last operand can be one lane of a register, so that is the row's.
        return total.k.call(name, total.ty, total, right.bits_as(I8), left.bits_as(I8))


class ShortPairs(Microkernel):
    """For a CPU with no dot product of bytes, or only one that saturates. Both operands are widened to 16 bits."""

    def __init__(self) -> None:
        super().__init__(ir.I16, ir.I8, group=2)

    @property
    def spare_registers(self) -> int:
        return 2  # the products need one until they are added

    def load_columns(self, place: Ptr, lanes: int) -> Val:
        return place.of(I8).load(2 * lanes).to(I16).bits_as(I32)

    def multiply_add(self, left: Val, right: Val, total: Val) -> Val:
        total += pair_products(left, right)
        # LLVM would regroup the sums of an unrolled loop, which sixteen registers cannot hold.
        return total.k.opaque(total) if total.ty.lanes == 8 and "avx2" in total.k.target.features else total


class NeonPairs(ShortPairs):
    """For Arm without the dot product. It can widen and add the products of four columns by one number."""

    def load_columns(self, place: Ptr, lanes: int) -> Val:
        return place.of(I8).load(2 * lanes).to(I16)

    def pack(self, right: ir.Value, tile: Tile) -> ir.Value:
        """A vector has its columns' first numbers in its lower half, and their second ones in the upper."""
        pairs = super().pack(right, tile)
        return pairs.reshape(*pairs.shape[:-2], tile.vectors, tile.lanes, 2).swapaxes(-1, -2).reshape(*pairs.shape)

    def load_row(self, place: Ptr, lanes: int) -> Val:
        return in_first_lane(place.of(I32).load())

    def multiply_add(self, left: Val, right: Val, total: Val) -> Val:
        for half in (0, 1):
            number, columns = left.bits_as(I16).shuffle([half] * 4), right.shuffle(range(4 * half, 4 * half + 4))
            total = total.k.in_order(total + total.k.call("llvm.aarch64.neon.smull.v4i32", total.ty, columns, number))
        return total


def pair_products(left: Val, right: Val) -> Val:
    """For each 32-bit lane, the product of the operands' lower halves plus that of their upper halves."""
    extension, name = _PAIR_PRODUCTS[32 * left.ty.lanes]
    if extension in left.k.target.features:
        return left.k.call(name, left.ty, left.bits_as(I16), right.bits_as(I16))
    return (left << 16 >> 16) * (right << 16 >> 16) + (left >> 16) * (right >> 16)


def sum_of_halves(x: Val) -> Val:
    """For each 32-bit lane, the sum of its two 16-bit numbers."""
    return pair_products(x, x.k.const(0x10001, x.ty))


def byte_product_lanes(target: Target) -> int | None:
    """Those of x86's widest product of unsigned by signed bytes that suits the target's vectors, if it has one."""
    usable = (lanes for lanes, (needs, _) in _BYTE_PRODUCTS.items() if needs in target.features)
    return next((lanes for lanes in usable if lanes <= target.lanes), None)


def byte_products(unsigned: Val, signed: Val) -> Val:
    """Each lane of the operands holds four bytes, and gives two 16-bit sums."""
    k, lanes = signed.k, byte_product_lanes(signed.k.target)
    assert lanes is not None
    name, shorts = _BYTE_PRODUCTS[lanes][1], I16.times(2 * lanes)
    return by_register(lambda a, b: k.call(name, shorts, a.bits_as(I8), b.bits_as(I8)), lanes, unsigned, signed)


def dot_product_of(target: Target) -> Microkernel | None:
    """The one whose every lane multiplies four bytes by four more, if the target has such an instruction."""
    if target.features & {"avx512vnni", "avxvnni"} and target.lanes <= (16 if "avx512vnni" in target.features else 8):
        return VnniQuads()
    return NeonQuads() if target.is_arm64 and target.lanes == 4 and "dotprod" in target.features else None


def for_bytes(target: Target, rows: ir.DType = ir.I8) -> Microkernel:
    """The quickest that the target has. Only some can take the rows in either type of byte."""
    if target.has_fast_i8mm and target.lanes == 4:
        return ByteSquares(rows)
    if quads := dot_product_of(target):
        return quads
    if target.is_arm64 and target.lanes == 4:
        return NeonPairs()
    return ShortPairs()
