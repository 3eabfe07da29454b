"""What every microkernel has in common: a tile of sums in registers, and the packed panels that it reads.

A tile is some rows by some vectors of columns. In each *step* it loads one row of the panel, and for each of its own
rows broadcasts 32 bits of the left operand and multiplies. Those 32 bits hold one float, or a group of narrower
numbers.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from netkiln import ir
from netkiln.backends.cpu.llvm import scalar
from netkiln.backends.cpu.llvm.emit import Function, Variable
from netkiln.backends.cpu.llvm.values import I32, Int, Ptr, Ty, Val
from netkiln.backends.cpu.target import Target
from netkiln.ir import Dim, DType, Value, dims
from netkiln.ir.dtypes import bit_width
from netkiln.plan.denormals import flush_weights

MAX_ROWS = 8
"""Each row of a tile holds a pointer in a general register."""


@dataclass(frozen=True)
class Microkernel:
    left: DType
    right: DType
    """The types in which the left operand's rows, and the packed panels, are stored."""
    group: int = 1
    """How many elements of the depth one step takes."""

    @property
    def total(self) -> DType:
        return ir.F32 if self.left in ir.FLOATS else ir.I32

    @property
    def depth(self) -> int:
        """How many products each sum gains in one step."""
        return self.group

    @property
    def column_bytes(self) -> int:
        """How much of a panel one step reads for each column."""
        return self.group * bit_width(self.right) // 8

    @property
    def ticks(self) -> int:
        """What one step costs for each vector of sums. A step of several is long enough without unrolling."""
        return 1

    @property
    def header_rows(self) -> int:
        """How many rows of 32-bit words lead each tap of a panel."""
        return 0

    @property
    def spare_registers(self) -> int:
        """What a step needs beside the sums and the panel's row: at least the broadcast."""
        return 1

    def tile(self, target: Target, vectors: int) -> Tile:
        """The tallest tile of this width whose sums stay in registers."""
        rows = (target.registers - vectors - self.spare_registers) // vectors
        return Tile(self, min(rows, MAX_ROWS), vectors, target.lanes)

    def best_tile(self, target: Target, columns: Dim) -> Tile:
        """The tile that wastes least on padded columns and on loads."""
        tiles = [self.tile(target, vectors) for vectors in range(widest(target), 0, -1)]
        if not isinstance(columns, int):
            return tiles[0]
        count, lanes = columns, target.lanes
        # With 16 registers a tile three vectors wide is only four rows tall, so it is for widths that it fits better.
        if widest(target) == 2 and self.ticks == 1 and -count % (3 * lanes) < min(-count % (2 * lanes), lanes):
            return self.tile(target, 3)

        def cost(tile: Tile) -> float:
            loads_per_multiply = 1 / tile.vectors + 1 / tile.rows
            return (count + -count % tile.columns) * (1 + loads_per_multiply / 4)

        return min(tiles, key=cost)

    def pack(self, right: Value, tile: Tile) -> Value:
        """[groups, taps, depth, columns] as panels, in the order in which the tile reads them."""
        return pack_panels(right.astype(self.right), tile, self.group)

    def load_columns(self, place: Ptr, lanes: int) -> Val:
        """One vector of a panel's row."""
        return place.of(I32).load(lanes)

    def load_row(self, place: Ptr, lanes: int) -> Val:
        """32 bits of a row, as `multiply_add` takes them: unless it says otherwise, in every lane."""
        word = place.of(scalar.storage_type(ir.F32 if self.left == ir.F32 else ir.I32)).load()
        return in_first_lane(word).shuffle([0] * lanes) if _is_neon(word.k, lanes) else word.splat(lanes)

    def multiply_add(self, left: Val, right: Val, total: Val) -> Val:
        """The total, plus in each lane the sum of the products of the two operands' groups."""
        raise NotImplementedError

    def new_totals(self, k: Function, tile: Tile, count: int) -> list[Variable]:
        return tile.zeros(k, count, tile.total_type)

    def held_rows(self, height: int) -> int:
        """For how many rows a tile of this height keeps sums."""
        return height

    def in_rows(self, totals: list[Variable], height: int) -> list[Variable]:
        """The finished sums, row after row."""
        return totals

    def start_tap(self, tile: Tile, totals: Sequence[Variable], header: Ptr, palette: Ptr | None) -> Tap:
        return Tap(tile, totals)


class Tile(NamedTuple):
    micro: Microkernel
    rows: int
    vectors: int
    lanes: int

    @property
    def columns(self) -> int:
        return self.vectors * self.lanes

    @property
    def step_bytes(self) -> int:
        """How much of a panel one step reads."""
        return self.columns * self.micro.column_bytes

    @property
    def header_bytes(self) -> int:
        return self.columns * self.micro.header_rows * 4

    @property
    def total_type(self) -> Ty:
        return scalar.register_type(self.micro.total)

    def zeros(self, k: Function, count: int, element: Ty, in_memory: bool = False) -> list[Variable]:
        return [k.var(k.const(0, element.times(self.lanes)), in_memory) for _ in range(count)]


class Tap:
    """Generates the steps of one tap, which add to sums that lie row after row."""

    def __init__(self, tile: Tile, sums: Sequence[Variable]) -> None:
        self.tile, self.sums = tile, sums

    def step(self, rows: Sequence[Ptr], panels: Sequence[Ptr], number: Int) -> None:
        """`rows` and `panels` give this step's place in each row, and in each of the panels that they meet."""
        self.add(rows, 0, self.load(panels))

    def finish(self, row_ends: Sequence[Ptr]) -> None:
        """Runs after the tap's last step."""

    def load(self, panels: Sequence[Ptr]) -> list[Val]:
        tile, vector_bytes = self.tile, self.tile.step_bytes // self.tile.vectors
        places = [panel + vector * vector_bytes for panel in panels for vector in range(tile.vectors)]
        return [tile.micro.load_columns(place, tile.lanes) for place in places]

    def add(self, rows: Sequence[Ptr], word: int, columns: Sequence[Val]) -> None:
        """Multiplies one 32-bit word of each row by the columns."""
        micro = self.tile.micro
        for number, row in enumerate(rows):
            left, k = micro.load_row(row.of(I32) + word, self.tile.lanes), row.address.k
            for total, right in zip(self.sums[number * len(columns) :], columns, strict=False):
                added = micro.multiply_add(left, right, total.get())
                total.set(k.in_order(added) if _is_neon(k, self.tile.lanes) else added)


def _is_neon(k: Function, lanes: int) -> bool:
    return k.target.is_arm64 and lanes == 4


def in_first_lane(word: Val) -> Val:
    """A NEON vector that starts with a word which was just loaded.

    Arm's multiplications can take one lane of a register, but LLVM would load the word into all four. That load has no
    offset in its address, and on many cores it takes a turn in the multipliers.
    """
    vector = word.ty.times(4)
    return word.k.in_order(word.k.op(vector, f"insertelement {vector} poison, {word}, i32 0"))


def widest(target: Target) -> int:
    """In vectors. A wider tile would be too short to pay for its loads."""
    return 4 if target.registers >= 32 else 2


def pad_depth(x: Value, multiple: int, fill: ir.Operand = 0) -> Value:
    return ir.pad(x, [(0, -x.shape[-1] % multiple)], fill)


def pack_panels(right: Value, tile: Tile, group: int) -> Value:
    """[groups, taps, depth, columns] as [groups, panels, taps, steps, tile columns, group], padded with zeros."""
    groups, taps, depth, columns = right.shape
    steps, panels = dims.ceildiv(depth, group), dims.ceildiv(columns, tile.columns)
    padded = ir.pad(right, [(0, steps * group - depth), (0, panels * tile.columns - columns)])
    packed = padded.reshape(groups, taps, steps, group, panels, tile.columns).transpose(0, 4, 1, 2, 5, 3)
    return flush_weights(packed)
