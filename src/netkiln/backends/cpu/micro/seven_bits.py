"""Microkernels for x86 CPUs without VNNI, where weights that fit 7 bits need not be widened. Their sums are exact."""

from __future__ import annotations

from collections.abc import Sequence

from netkiln import ir
from netkiln.backends.cpu.llvm.emit import Variable
from netkiln.backends.cpu.llvm.values import BIT, I8, I32, Int, Ptr, Val
from netkiln.backends.cpu.micro.integers import ShortPairs, byte_product_lanes, byte_products, for_bytes, sum_of_halves
from netkiln.backends.cpu.micro.tile import MAX_ROWS, Microkernel, Tap, Tile, pack_panels
from netkiln.backends.cpu.target import Target
from netkiln.ir import Dim, Value

_ROOM_IN_SHORT = (2**15 - 1) // 255
"""Weights of one sign that add up to no more than this, times any unsigned bytes, give a sum that fits 16 bits."""
_MARK = 0x80
_STEP_REGISTERS = 5
"""Beside its sums and weights, a doubled step needs two broadcasts, two products and the ones that widen those."""
_LEAST_DOUBLED_DEPTH = 32


class SevenBitQuads(Microkernel):
    """x86's product of unsigned by signed bytes, which adds neighbours in 16 bits. 7-bit weights never saturate it."""

    def __init__(self, group: int = 4) -> None:
        super().__init__(ir.U8, ir.I8, group)

    @property
    def spare_registers(self) -> int:
        return 2  # the products need one until they are added

    def multiply_add(self, left: Val, right: Val, total: Val) -> Val:
        return _add_shorts(total, byte_products(left, right))


class DoubledQuads(SevenBitQuads):
    """Two quads to a step, whose products are added in 16 bits and widened once. That saves one multiply in four.

    Four large weights of one sign could overflow that sum, as they do in a few steps of every hundred in a trained
    layer. Packing *marks* those steps by flipping the top bit of their first weight, which then no longer fits 7 bits.
    A marked step widens each quad by itself, so the sums are always exact.
    """

    def __init__(self) -> None:
        super().__init__(group=8)

    @property
    def ticks(self) -> int:
        return 2

    def tile(self, target: Target, vectors: int) -> Tile:
        rows = (target.registers - _STEP_REGISTERS - 2) // vectors  # at least two vectors of weights stay in registers
        return Tile(self, min(rows, MAX_ROWS), vectors, target.lanes)

    def pack(self, right: Value, tile: Tile) -> Value:
        quads = pack_panels(ir.pad(right.astype(ir.I8), [(0, -right.shape[-2] % 8), (0, 0)]), tile, 4)
        steps = quads.reshape(-1, 2 * tile.columns * 4)
        # The weights that meet in one 16-bit sum are a pair from each quad.
        pairs = steps.reshape(-1, 2, 2 * tile.columns, 2).astype(ir.I16)
        a, b, c, d = (pairs[:, quad, :, nth] for quad in range(2) for nth in range(2))
        # This is twice the larger of the positive weights' sum and the negative ones'.
        reach = abs(a) + abs(b) + abs(c) + abs(d) + abs(a + b + c + d)
        marks = ir.where(reach.max(1, keep_dims=True) > 2 * _ROOM_IN_SHORT, ir.constant(-_MARK, ir.I8), 0)
        return ir.concat([steps[:, :1] ^ marks, steps[:, 1:]], 1).reshape(*quads.shape)

    def start_tap(self, tile: Tile, totals: Sequence[Variable], header: Ptr, palette: Ptr | None) -> Tap:
        return _DoubledTap(tile, totals)


class _DoubledTap(Tap):
    def step(self, rows: Sequence[Ptr], panels: Sequence[Ptr], number: Int) -> None:
        (panel,), k = panels, rows[0].address.k
        is_marked = panel.of(I8)[0] + 64 < 0  # it wraps round for all that is outside 7 bits
        with k.when(k.call("llvm.expect.i1", BIT, is_marked, k.const(False, BIT))) as otherwise:
            self._add_apart(rows, panel)
            otherwise()
            self._add_together(rows, panel)

    def _columns(self, panel: Ptr, quad: int, vector: int) -> Val:
        return (panel.of(I32) + quad * self.tile.columns + vector * self.tile.lanes).load(self.tile.lanes)

    def _add_apart(self, rows: Sequence[Ptr], panel: Ptr) -> None:
        for quad in range(2):
            columns = [self._columns(panel, quad, vector) for vector in range(self.tile.vectors)]
            if quad == 0:
                columns[0] ^= panel.address.k.vector([_MARK] + [0] * (self.tile.lanes - 1), I32)
            self.add(rows, quad, columns)

    def _add_together(self, rows: Sequence[Ptr], panel: Ptr) -> None:
        tile = self.tile
        places = [(quad, vector) for quad in range(2) for vector in range(tile.vectors)]
        room = panel.address.k.target.registers - len(self.sums) - _STEP_REGISTERS
        held = [self._columns(panel, *place) for place in places[:room]]
        for nth, row in enumerate(rows):
            left, following = (row.of(I32)[word].splat(tile.lanes) for word in range(2))
            # Each row loads again the weights for which no register is left.
            columns = held + [self._columns(panel, *place) for place in places[room:]]
            for total, a, b in zip(self.sums[nth * tile.vectors :], columns, columns[tile.vectors :], strict=False):
                total.set(_add_shorts(total.get(), byte_products(left, a) + byte_products(following, b)))


def _add_shorts(total: Val, shorts: Val) -> Val:
    """Each 32-bit sum, plus both of the 16-bit numbers in its lane."""
    k = total.k
    total += sum_of_halves(shorts.bits_as(I32))
    # LLVM would regroup the sums of an unrolled loop, which the registers cannot hold.
    return k.in_order(total) if total.ty.lanes == byte_product_lanes(k.target) else total


def tile_for_weights(rows: ir.DType, weights: Value, depth: Dim, columns: Dim, target: Target) -> Tile:
    """The quickest exact tile for rows of that type and these signed bytes. `depth` is that of one tap."""
    exact = for_bytes(target, rows)
    if not isinstance(exact, ShortPairs) or byte_product_lanes(target) is None or not weights.is_constant:
        return exact.best_tile(target, columns)
    values = weights.constant()
    least, most = int(values.min()), int(values.max())
    if 2 * max(-least, most) > _ROOM_IN_SHORT:
        return exact.best_tile(target, columns)
    single = SevenBitQuads().best_tile(target, columns)
    # A weight of 64, which some quantisers allow, could not be told from a mark.
    if most == 64 or int(depth) < _LEAST_DOUBLED_DEPTH or int(depth) % 8 or single.vectors == 1:
        return single
    return DoubledQuads().tile(target, single.vectors)
