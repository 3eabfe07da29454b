"""Turns the codes of compressed weights into floats."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from netkiln import ir
from netkiln.backends.cpu.llvm.emit import Function
from netkiln.backends.cpu.llvm.sharing import subroutine
from netkiln.backends.cpu.llvm.values import F32, I32, U8, Int, Ptr, Val, select
from netkiln.backends.cpu.micro.tile import Microkernel, Tile
from netkiln.ir.dtypes import bit_width

STREAM_DISTANCE = 4096
"""How far ahead weights are fetched when they are used as fast as memory gives them."""
MAX_BLOCK = 256
"""The deepest tap of coded weights."""
MAX_SPAN = 256
"""The most colours that a tile chooses among in registers."""

_MAX_PERMUTES = 8


@dataclass(frozen=True)
class Coded(Microkernel):
    """The base of microkernels whose `right` type is that of codes, which a scale turns into weights."""

    has_offsets: bool = False
    """Whether each column has a number to add to its codes. With a palette, it is where its colours start."""
    span: int = 0
    """With a palette, how much of it one vector of columns reads."""
    palette_stride: int = 0
    """How much further into the palette each element of the depth reads than the one before."""

    @property
    def total(self) -> ir.DType:
        return ir.F32

    @property
    def ticks(self) -> int:
        return self.group

    @property
    def header_rows(self) -> int:
        return 1 + self.has_offsets


def field_shift(field: int) -> int:
    """Where a word holds one of its codes. The first four are the low bits of its bytes, as dot products want them."""
    return field % 4 * 8 + field // 4 * 4


class Decoder:
    """Reads one vector of columns of one tap, whose header is at the given place."""

    def __init__(self, tile: Tile, header: Ptr, palette: Ptr | None) -> None:
        self.k, self.tile, self.header, self.palette = header.address.k, tile, header.of(F32), palette
        assert isinstance(tile.micro, Coded)
        self.micro, self.bits, self.span = tile.micro, bit_width(tile.micro.right), tile.micro.span
        permuted = _permuted_at_once(self.k)
        self.is_in_registers = 0 < self.span <= min(permuted * _MAX_PERMUTES, MAX_SPAN)
        if palette is None:
            return
        offsets = (self.header + tile.columns).of(I32)
        self.starts = offsets.load(tile.lanes)
        if self.is_in_registers:
            self.palette, self.starts = palette + offsets[0], self.starts - offsets[0]

    @property
    def scale(self) -> Val:
        return self.header.load(self.tile.lanes)

    @property
    def offset(self) -> Val:
        return (self.header + self.tile.columns).load(self.tile.lanes)

    def unscaled(self, words: Val, step: Int, field: int) -> Val:
        """The weights that one field of a step's words stands for, but for their scale."""
        if self.palette is None:
            integers = _signed_field(words, self.bits, field_shift(field))
            return integers + self.offset if self.micro.has_offsets else integers
        codes, lanes = words >> field_shift(field), self.tile.lanes
        palette = self.palette + (step * self.micro.group + field) * self.micro.palette_stride
        if not self.is_in_registers:
            return (palette + ((codes & (1 << self.bits) - 1) + self.starts)).load()
        if self.span > 16:  # otherwise the columns share one palette, and a permutation ignores the higher bits
            codes = (codes & (1 << self.bits) - 1) + self.starts
        return _look_up([(palette + at).load(lanes) for at in range(0, self.span, lanes)], codes)


def decoders(tile: Tile, header: Ptr, palette: Ptr | None) -> list[Decoder]:
    return [Decoder(tile, header.of(F32) + at * tile.lanes, palette) for at in range(tile.vectors)]


def _permuted_at_once(k: Function) -> int:
    """Among how many floats one instruction lets each lane choose."""
    needs, count = {16: ("avx512f", 32), 8: ("avx2", 8)}.get(k.target.lanes, ("", 0))
    return count if needs in k.target.features else 0


def _look_up(table: Sequence[Val], indices: Val) -> Val:
    """Each lane's choice from a table that fills a power of two of vectors. An index's higher bits are ignored."""
    k, ty, half = indices.k, table[0].ty, len(table) // 2
    if len(table) == 1:
        return k.call(
            "llvm.x86.avx512.permvar.sf.512" if ty.lanes == 16 else "llvm.x86.avx2.permps", ty, *table, indices
        )
    if len(table) == 2 and ty.lanes == 16:
        return k.call("llvm.x86.avx512.vpermi2var.ps.512", ty, table[0], indices, table[1])
    return select(indices & half * ty.lanes != 0, _look_up(table[half:], indices), _look_up(table[:half], indices))


def _signed_field(words: Val, bits: int, shift: int) -> Val:
    if bits == 4 and _permuted_at_once(words.k) >= 16:
        return _look_up([words.k.vector([*range(8), *range(-8, 0)], F32)], words >> shift)
    return (words << 32 - bits - shift >> 32 - bits).to(F32)


def decoded_slab_bytes(tile: Tile) -> int:
    return MAX_BLOCK * tile.columns * 4


@subroutine
def decode_slab(k: Function, tile: Tile, panel: Ptr, taps: Int, steps: Int, palette: Ptr | None, floats: Ptr) -> None:
    """Writes some taps of a coded panel out as a plain one."""
    group = tile.micro.group
    with k.loop(taps) as tap:
        header = panel + tap * (steps * tile.step_bytes + tile.header_bytes)
        columns = decoders(tile, header, palette)
        with k.loop(steps) as step:
            words = (header + tile.header_bytes).of(I32) + step * tile.columns
            rows = floats.of(F32) + (tap * steps + step) * (group * tile.columns)
            for vector, decoder in enumerate(columns):
                place = words + vector * tile.lanes
                (place.of(U8) + STREAM_DISTANCE).prefetch(2)
                codes, scale = place.load(tile.lanes), decoder.scale
                weights = [decoder.unscaled(codes, step, field) * scale for field in range(group)]
                for field, weight in enumerate(weights):
                    (rows + (field * tile.columns + vector * tile.lanes)).store(weight)
