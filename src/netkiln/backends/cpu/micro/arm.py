"""Microkernels for Arm's matrix instructions, which do twice the work of its dot products.

One instruction takes 8 bytes of depth from each of two rows, and from each of two columns, and adds to their 2 x 2
*square* of sums. A panel's row already lies so, with two columns to a vector. The sums stay in squares until they are
stored.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from netkiln import ir
from netkiln.backends.cpu.llvm.emit import Variable
from netkiln.backends.cpu.llvm.values import BFLOAT, I8, Int, Ptr, Val
from netkiln.backends.cpu.micro.tile import MAX_ROWS, Microkernel, Tap, Tile
from netkiln.backends.cpu.target import Target

_VECTOR_BYTES = 16


class Squares(Microkernel):
    """Its `multiply_add` takes two rows, two columns and their square. A pair of rows' squares lie together."""

    def tile(self, target: Target, vectors: int) -> Tile:
        # A pair of rows takes one register, and two for each vector of its sums. Columns pass through two more.
        pairs = (target.registers - 2) // (2 * vectors + 1)
        return Tile(self, min(2 * pairs, MAX_ROWS), vectors, target.lanes)

    def held_rows(self, height: int) -> int:
        return height + height % 2

    def in_rows(self, totals: list[Variable], height: int) -> list[Variable]:
        per_pair, vectors = 2 * len(totals) // self.held_rows(height), []
        for first in range(0, len(totals), per_pair):
            upper, lower = [], []
            for at in range(first, first + per_pair, 2):
                left, right = totals[at].get(), totals[at + 1].get()
                # In this order the upper row can take the left square's register.
                lower.append(left.k.in_order(left.shuffle((2, 3, 6, 7), right)))
                upper.append(left.k.in_order(left.shuffle((0, 1, 4, 5), right)))
            vectors += upper + lower
        return [vector.k.var(vector) for vector in vectors[: height * per_pair // 2]]

    def start_tap(self, tile: Tile, totals: Sequence[Variable], header: Ptr, palette: Ptr | None) -> Tap:
        return _SquaresTap(tile, totals, self)

    def add_step(self, rows: Sequence[Ptr], columns: Iterable[Val], squares: Sequence[Variable]) -> None:
        """`columns` loads each two only when they are asked for, since the registers cannot hold them all."""
        pairs = [_pair(rows[at : at + 2]) for at in range(0, len(rows), 2)]
        per_pair = len(squares) // len(pairs)
        for at, right in enumerate(columns):
            for left, square in zip(pairs, squares[at::per_pair], strict=True):
                square.set(right.k.in_order(self.multiply_add(left, right, square.get())))


class ByteSquares(Squares):
    """Signed or unsigned bytes times signed ones. The int32 sums are exact."""

    def __init__(self, left: ir.DType) -> None:
        super().__init__(left, ir.I8, group=8)

    def multiply_add(self, left: Val, right: Val, total: Val) -> Val:
        name = f"llvm.aarch64.neon.{'usmmla' if self.left == ir.U8 else 'smmla'}.v4i32.v16i8"
        return total.k.call(name, total.ty, total, left.bits_as(I8), right.bits_as(I8))


class Bf16Squares(Squares):
    """Both operands in bfloat16. The instruction flushes denormals, and rounds its float32 sums to odd."""

    def __init__(self) -> None:
        super().__init__(ir.BF16, ir.BF16, group=4)

    def multiply_add(self, left: Val, right: Val, total: Val) -> Val:
        return total.k.call("llvm.aarch64.neon.bfmmla", total.ty, total, left.bits_as(BFLOAT), right.bits_as(BFLOAT))


class _SquaresTap(Tap):
    def __init__(self, tile: Tile, sums: Sequence[Variable], micro: Squares) -> None:
        super().__init__(tile, sums)
        self.micro = micro

    def step(self, rows: Sequence[Ptr], panels: Sequence[Ptr], number: Int) -> None:
        places = [panel + at for panel in panels for at in range(0, self.tile.step_bytes, _VECTOR_BYTES)]
        self.micro.add_step(rows, (place.of(I8).load(_VECTOR_BYTES) for place in places), self.sums)


def _pair(rows: Sequence[Ptr]) -> Val:
    """The next 8 bytes of two rows, as one vector. A single row is paired with itself."""
    halves = [row.of(I8).load(_VECTOR_BYTES // 2) for row in rows]
    return halves[0].shuffle(range(_VECTOR_BYTES), halves[-1])
