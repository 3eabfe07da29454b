"""Values in generated code. They overload arithmetic, know their signedness, and broadcast scalars to vectors."""

from __future__ import annotations

import functools
import struct
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal, NamedTuple, NoReturn, TypeAlias

import numpy as np

if TYPE_CHECKING:
    from netkiln.backends.cpu.llvm.emit import Function
    from netkiln.backends.cpu.target import Target


class Ty(NamedTuple):
    """A float, a signed or unsigned integer, or an address; a vector of them if `lanes` is not 1."""

    kind: Literal["f", "i", "u", "p", "b"]
    bits: int
    lanes: int = 1

    def times(self, lanes: int) -> Ty:
        return self if lanes == self.lanes else Ty(self.kind, self.bits, lanes)

    @property
    def mangled(self) -> str:
        """The spelling in an intrinsic's name."""
        element = "p0" if self.kind == "p" else f"{'f' if self.kind == 'f' else 'i'}{self.bits}"
        return element if self.lanes == 1 else f"v{self.lanes}{element}"

    def __str__(self) -> str:
        return _spelling(self)


@functools.cache  # nearly every instruction names a type or two
def _spelling(ty: Ty) -> str:
    floats = {16: "half", 32: "float", 64: "double"}
    element = floats[ty.bits] if ty.kind == "f" else {"p": "ptr", "b": "bfloat"}.get(ty.kind, f"i{ty.bits}")
    return element if ty.lanes == 1 else f"<{ty.lanes} x {element}>"


F16, F32, F64 = Ty("f", 16), Ty("f", 32), Ty("f", 64)
I8, I16, I32, I64 = Ty("i", 8), Ty("i", 16), Ty("i", 32), Ty("i", 64)
BIT, U8, U16, U32, U64 = Ty("u", 1), Ty("u", 8), Ty("u", 16), Ty("u", 32), Ty("u", 64)
ADDRESS = Ty("p", 0)
BFLOAT = Ty("b", 16)
"""Only for the operands of instructions that LLVM declares so. It has no arithmetic."""
LINE = 64
"""The bytes in a line of cache."""
_PAGE = 4096
"""The fewest bytes in a page of memory."""

Int: TypeAlias = "int | Val"
Number: TypeAlias = "float | Val"
Truth: TypeAlias = "bool | Val"


def literal(number: float, ty: Ty) -> str:
    if type(number) is int:  # floats are not remembered, since 0.0 and -0.0 would be one key
        return _integer_literal(number, ty)
    return _literal(number, ty)


def _literal(number: float, ty: Ty) -> str:
    if ty.kind == "f":
        with np.errstate(over="ignore"):
            rounded = float(np.dtype(f"f{ty.bits // 8}").type(number))
        text = "0x" + struct.pack(">d", rounded).hex()
    elif ty.bits == 1:
        text = "true" if number else "false"
    else:
        half = 1 << ty.bits - 1
        text = str((int(number) + half) % (2 * half) - half)
    return text if ty.lanes == 1 else f"splat ({ty.times(1)} {text})"


_integer_literal = functools.lru_cache(4096)(_literal)


class Val:
    """`//` and `%` truncate, as the machine does, and trap on zero. `==` compares; `!=` is true of NaN."""

    __slots__ = ("k", "ref", "ty")
    __hash__ = None  # type: ignore[assignment]

    def __init__(self, k: Function, ty: Ty, ref: str) -> None:
        self.k, self.ty, self.ref = k, ty, ref

    def __str__(self) -> str:
        return f"{_spelling(self.ty)} {self.ref}"

    def __bool__(self) -> NoReturn:
        raise TypeError("a run-time value has no truth while code is generated; use k.when or select")

    def _binary(self, instructions: str, other: Number, swap: bool = False) -> Val:
        ty, own, others = self._paired(other)
        a, b = (others, own) if swap else (own, others)
        return self.k.op(ty, f"{instructions.split()['fiu'.index(ty.kind)]} {_spelling(ty)} {a}, {b}")

    def _compare(self, predicates: str, other: Number) -> Val:
        ty, a, b = self._paired(other)
        instruction = f"{'fcmp' if ty.kind == 'f' else 'icmp'} {predicates.split()['fiup'.index(ty.kind) % 3]}"
        return self.k.op(BIT.times(ty.lanes), f"{instruction} {_spelling(ty)} {a}, {b}")

    def _paired(self, other: Number) -> tuple[Ty, str, str]:
        """The type and the names that `align` gives two operands, found quickly in the usual cases."""
        if not isinstance(other, Val):
            return self.ty, self.ref, literal(other, self.ty)
        if other.ty == self.ty:
            return self.ty, self.ref, other.ref
        a, b = align(self, other)
        return a.ty, a.ref, b.ref

    def _is_integer(self, other: Number, number: int) -> bool:
        return self.ty.kind != "f" and type(other) is int and other == number

    def __add__(self, other: Number) -> Val:
        return self if self._is_integer(other, 0) else self._binary("fadd add add", other)

    def __sub__(self, other: Number) -> Val:
        return self if self._is_integer(other, 0) else self._binary("fsub sub sub", other)

    def __rsub__(self, other: Number) -> Val:
        return self._binary("fsub sub sub", other, swap=True)

    def __mul__(self, other: Number) -> Val:
        return self if self._is_integer(other, 1) else self._binary("fmul mul mul", other)

    def __truediv__(self, other: Number) -> Val:
        return self._binary("fdiv", other)

    def __rtruediv__(self, other: Number) -> Val:
        return self._binary("fdiv", other, swap=True)

    def __floordiv__(self, other: Int) -> Val:
        return self if self._is_integer(other, 1) else self._binary("- sdiv udiv", other)

    def __mod__(self, other: Int) -> Val:
        return self._binary("- srem urem", other)

    def __and__(self, other: Int) -> Val:
        return self if other is True else self._binary("- and and", other)

    def __or__(self, other: Int) -> Val:
        return self if other is False else self._binary("- or or", other)

    def __xor__(self, other: Int) -> Val:
        return self._binary("- xor xor", other)

    def __lshift__(self, other: Int) -> Val:
        return self._binary("- shl shl", other)

    def __rshift__(self, other: Int) -> Val:
        return self._binary("- ashr lshr", other)

    __radd__, __rmul__, __rand__, __ror__, __rxor__ = __add__, __mul__, __and__, __or__, __xor__

    def __neg__(self) -> Val:
        return self.k.op(self.ty, f"fneg {self}") if self.ty.kind == "f" else 0 - self

    def __invert__(self) -> Val:
        return self ^ -1

    def __abs__(self) -> Val:
        if self.ty.kind == "f":
            return intrinsic("fabs", self)
        return self if self.ty.kind == "u" else select(self < 0, -self, self)

    def __lt__(self, other: Number) -> Val:
        return self._compare("olt slt ult", other)

    def __le__(self, other: Number) -> Val:
        return self._compare("ole sle ule", other)

    def __gt__(self, other: Number) -> Val:
        return self._compare("ogt sgt ugt", other)

    def __ge__(self, other: Number) -> Val:
        return self._compare("oge sge uge", other)

    def __eq__(self, other: Number) -> Val:  # type: ignore[override]
        return self._compare("oeq eq eq", other)

    def __ne__(self, other: Number) -> Val:  # type: ignore[override]
        return self._compare("une ne ne", other)

    def to(self, element: Ty) -> Val:
        """The same numbers as another type, lane by lane. A float outside an integer type's range gives poison."""
        old, new = self.ty, element.times(self.ty.lanes)
        if _spelling(old) == _spelling(new):
            return Val(self.k, new, self.ref)
        if "p" in (old.kind, new.kind):
            instruction = "ptrtoint" if old.kind == "p" else "inttoptr"
        elif old.kind == new.kind == "f":
            instruction = "fpext" if new.bits > old.bits else "fptrunc"
        elif "f" in (old.kind, new.kind):
            instruction = {"fi": "fptosi", "fu": "fptoui", "if": "sitofp", "uf": "uitofp"}[old.kind + new.kind]
        else:
            instruction = "trunc" if new.bits < old.bits else "sext" if old.kind == "i" else "zext"
        return self.k.op(new, f"{instruction} {self} to {new}")

    def bits_as(self, element: Ty) -> Val:
        """The same bits as elements of another type; the number of lanes follows from the widths."""
        new = element.times(self.ty.bits * self.ty.lanes // element.bits)
        return Val(self.k, new, self.ref) if str(new) == str(self.ty) else self.k.op(new, f"bitcast {self} to {new}")

    def splat(self, lanes: int) -> Val:
        if self.ty.lanes == lanes:
            return self
        ty = self.ty.times(lanes)
        if not self.ref.startswith(("%", "@")):  # A literal stays one, so that its users can see it.
            return Val(self.k, ty, f"splat ({self})")
        first = self.k.op(ty, f"insertelement {ty} poison, {self}, i32 0")
        return self.k.op(ty, f"shufflevector {first}, {ty} poison, {I32.times(lanes)} zeroinitializer")

    def lane(self, at: Int) -> Val:
        return self if self.ty.lanes == 1 else self.k.op(self.ty.times(1), f"extractelement {self}, {self.k.int(at)}")

    def shuffle(self, order: Sequence[int], other: Val | None = None) -> Val:
        """The chosen lanes of this vector, or of it followed by another."""
        second = f"{self.ty} poison" if other is None else other
        return self.k.op(self.ty.times(len(order)), f"shufflevector {self}, {second}, {self.k.vector(order, I32)}")

    def any(self) -> Val:
        return self if self.ty.lanes == 1 else self.bits_as(Ty("u", self.ty.lanes)) != 0


class FirstLanes(Val):
    """A mask whose live lanes are the first `count`, which is from 0 to all of them."""

    __slots__ = ("count",)

    def __init__(self, mask: Val, count: Val) -> None:
        super().__init__(mask.k, mask.ty, mask.ref)
        self.count = count


def align(*operands: Number) -> list[Val]:
    """The operands as values of one type: Python numbers adapt, and scalars spread over the lanes."""
    values = [x for x in operands if isinstance(x, Val)]
    ty = values[0].ty
    for value in values:
        if value.ty != ty:
            if value.ty[:2] != ty[:2]:
                raise TypeError(f"operands differ in type: {[x.ty for x in values]}")
            ty = ty.times(max(ty.lanes, value.ty.lanes))
    return [x.splat(ty.lanes) if isinstance(x, Val) else values[0].k.const(x, ty) for x in operands]


def by_register(function: Callable[..., Val], lanes: int, *operands: Val) -> Val:
    """Apply a function that takes so many lanes to vectors that hold a multiple of them."""
    starts = range(0, operands[0].ty.lanes, lanes)
    return joined([function(*(x.shuffle(range(at, at + lanes)) for x in operands)) for at in starts])


def joined(parts: Sequence[Val]) -> Val:
    """Equal vectors, end to end."""
    lanes = parts[0].ty.lanes
    total = lanes * len(parts)
    whole = parts[0].shuffle([*range(lanes), *[0] * (total - lanes)])
    for at, part in zip(range(lanes, total, lanes), parts[1:], strict=True):
        order = [total + lane - at if at <= lane < at + lanes else lane for lane in range(total)]
        whole = whole.shuffle(order, part.shuffle([*range(lanes), *[0] * (total - lanes)]))
    return whole


def transposed(vectors: list[Val]) -> list[Val]:
    """The columns of a square whose rows are the vectors."""
    lanes = len(vectors)
    half = lanes // 2
    orders = [[at for lane in range(start, start + half) for at in (lane, lane + lanes)] for start in (0, half)]
    for _ in range(lanes.bit_length() - 1):
        vectors = [vectors[at].shuffle(order, vectors[at + half]) for at in range(half) for order in orders]
    return vectors


def load_transposed(rows: Sequence[Ptr], columns: int) -> list[Val]:
    """The first columns, at most as many as there are rows, of a matrix whose rows start at these places."""
    k, lanes = rows[0].address.k, len(rows)
    if lanes != 8 or rows[0].element.bits != 32:
        mask = None if columns == lanes else k.first_lanes(columns, lanes)
        return transposed([row.load(lanes, mask) for row in rows])[:columns]
    # AVX2 shuffles within the halves of a vector, so the loads do the step that crosses them.
    found = []
    for first in range(0, columns, 4):
        mask = None if columns - first >= 4 else k.first_lanes(columns - first, 4)
        halves = [(row + first).load(4, mask) for row in rows]
        a, b, c, d = (halves[at].shuffle(range(8), halves[at + 4]) for at in range(4))
        for pairs in ([0, 8, 1, 9, 4, 12, 5, 13], [2, 10, 3, 11, 6, 14, 7, 15]):
            upper, lower = a.shuffle(pairs, b), c.shuffle(pairs, d)
            found += [
                upper.shuffle(order, lower) for order in ([0, 1, 8, 9, 4, 5, 12, 13], [2, 3, 10, 11, 6, 7, 14, 15])
            ]
    return found[:columns]


def intrinsic(name: str, *operands: Number) -> Val:
    """`llvm.NAME` on operands of one type, which is also the result's."""
    values = align(*operands)
    return values[0].k.call(f"llvm.{name}.{values[0].ty.mangled}", values[0].ty, *values)


def fma(a: Number, b: Number, c: Number) -> Val:
    """a * b + c, in one rounding where the target has the instruction."""
    x, y, z = align(a, b, c)
    return intrinsic("fmuladd", x, y, z) if x.ty.kind == "f" else x * y + z


def select(condition: Val, a: Number, b: Number) -> Val:
    """Two Python numbers give an int64."""
    x, y = align(a if isinstance(a, Val) or isinstance(b, Val) else condition.k.int(int(a)), b)
    lanes = max(x.ty.lanes, condition.ty.lanes)
    return condition.k.op(x.ty.times(lanes), f"select {condition}, {x.splat(lanes)}, {y.splat(lanes)}")


def least(a: Int, b: Int) -> Int:
    """The smaller integer, found now if both are known."""
    if isinstance(a, Val) or isinstance(b, Val):
        return intrinsic("umin" if align(a, b)[0].ty.kind == "u" else "smin", a, b)
    return min(a, b)


def most(a: Int, b: Int) -> Int:
    if isinstance(a, Val) or isinstance(b, Val):
        return intrinsic("umax" if align(a, b)[0].ty.kind == "u" else "smax", a, b)
    return max(a, b)


def quotient(a: Int, b: Int) -> Int:
    """a // b for a >= 0 and b > 0, where the cheaper unsigned division serves."""
    if isinstance(a, Val) or isinstance(b, Val):
        x, y = align(a, b)
        unsigned = Ty("u", x.ty.bits)
        return x if type(b) is int and b == 1 else (x.to(unsigned) // y.to(unsigned)).to(x.ty)
    return a // b


def parts(total: Int, size: Int) -> Int:
    """How many parts of that size cover the total, and at least one."""
    return most(quotient(total + size - 1, size), 1)


def evenly(total: Int, limit: Int) -> Int:
    """The size of the fewest equal parts, none above the limit, that cover the total."""
    return parts(total, parts(total, limit))


def spaced(start: Ptr, stride: int, lanes: int, mask: Val | None = None) -> Val:
    """Every second, third or fourth element, picked from whole vectors that reach no further than they do."""
    if stride == 1:
        return start.load(lanes, mask)
    vectors = []
    for first in [*range(0, (stride - 1) * lanes, lanes), (stride - 1) * (lanes - 1)]:
        owners = [lanes if at % stride else at // stride for at in range(first, first + lanes)]
        own = None if mask is None else mask.shuffle(owners, mask.k.const(False, mask.ty))
        vectors.append((start + first).load(lanes, own))
    places = range(0, stride * lanes, stride)
    return joined(vectors).shuffle([at if at < (stride - 1) * lanes else at + stride - 1 for at in places])


def _lacks_masked_bytes(target: Target) -> bool:
    """Whether it has pages of memory, and no masked load of bytes."""
    return not target.has_masks and target.triple.startswith(("x86_64", "aarch64", "arm64"))


@dataclass(frozen=True, eq=False)
class Ptr:
    """An address with an element type. Offsets count elements."""

    address: Val
    element: Ty

    def __add__(self, offset: Int) -> Ptr:
        if type(offset) is int and offset == 0:
            return self
        if isinstance(offset, Val):
            ty, step = ADDRESS.times(offset.ty.lanes), str(offset)
        else:
            ty, step = ADDRESS, f"i64 {literal(offset, I64)}"
        moved = self.address.k.op(ty, f"getelementptr {_spelling(self.element)}, {self.address}, {step}")
        return Ptr(moved, self.element)

    def of(self, element: Ty) -> Ptr:
        return Ptr(self.address, element)

    def __getitem__(self, offset: Int) -> Val:
        return (self + offset).load()

    def __setitem__(self, offset: Int, value: Number) -> None:
        (self + offset).store(value if isinstance(value, Val) else self.address.k.const(value, self.element))

    @property
    def _alignment(self) -> int:
        return max(self.element.bits // 8, 1)

    def load(self, lanes: int = 1, mask: Val | None = None) -> Val:
        """Consecutive elements, or one from each of a vector of addresses. Masked-off lanes are not read, and are 0."""
        k, address = self.address.k, self.address
        ty = self.element.times(max(lanes, address.ty.lanes))
        if mask is None and address.ty.lanes == 1:
            return k.op(ty, f"load {_spelling(ty)}, {address}, align {self._alignment}")
        if mask is not None and address.ty.lanes == 1 and self.element.bits == 8 and _lacks_masked_bytes(k.target):
            return self._load_bytes(lanes, mask)
        name = f"llvm.masked.{'load' if address.ty.lanes == 1 else 'gather'}.{ty.mangled}.{address.ty.mangled}"
        enabled = k.const(True, BIT.times(ty.lanes)) if mask is None else mask
        return k.call(name, ty, address, k.const(self._alignment, I32), enabled, k.const(0, ty))

    def _load_bytes(self, lanes: int, mask: Val) -> Val:
        """LLVM would branch for each lane. But memory is mapped in pages: where one byte can be read, its page can."""
        k, nothing = self.address.k, self.address.k.const(0, self.element.times(lanes))
        mask, result = mask.splat(lanes), k.var(nothing)
        with k.when((self.address.to(I64) & _PAGE - 1 <= _PAGE - lanes) & mask.any()) as otherwise:
            result.set(select(mask, self.load(lanes), nothing))
            otherwise()
            live = mask.to(U8)
            with k.loop(lanes) as lane, k.when(live.lane(lane) != 0):
                result.set(select(k.vector(range(lanes), U8) == lane.to(U8), self[lane], result.get()))
        return result.get()

    def store(self, value: Val, mask: Val | None = None) -> None:
        k, address = self.address.k, self.address
        if mask is None and address.ty.lanes == 1:
            k.do(f"store {value}, {address}, align {self._alignment}")
            return
        if isinstance(mask, FirstLanes) and address.ty.lanes == 1 and not k.target.has_masks:
            self._store_first(value, mask.count)
            return
        name = f"llvm.masked.{'store' if address.ty.lanes == 1 else 'scatter'}.{value.ty.mangled}.{address.ty.mangled}"
        enabled = k.const(True, BIT.times(value.ty.lanes)) if mask is None else mask
        k.call_void(name, value, address, k.const(self._alignment, I32), enabled)

    def _store_first(self, value: Val, count: Val) -> None:
        """A plain store for each bit of the count. AVX2's masked store takes dozens of cycles on AMD's cores."""
        k, lanes = count.k, value.ty.lanes
        with k.when(count == lanes) as otherwise:
            self.store(value)
            otherwise()
            size = 1 << (lanes - 1).bit_length() - 1
            while size:
                is_stored, rest = count & size != 0, value.ty.lanes
                with k.when(is_stored):
                    (self + (count & -2 * size)).store(value.shuffle(range(size)) if size > 1 else value.lane(0))
                if size > 1:
                    later = value.shuffle([min(size + lane, rest - 1) for lane in range(size)])
                    value = select(is_stored, later, value.shuffle(range(size)))
                size //= 2

    def prefetch(self, level: Literal[1, 2] = 1, write: bool = False) -> None:
        """Start to bring the line into that level of cache. Any address is safe."""
        k = self.address.k
        k.call_void("llvm.prefetch.p0", self.address, *(k.const(x, I32) for x in (write, 4 - level, 1)))

    def atomic_load(self, order: str = "seq_cst") -> Val:
        size = self._alignment
        return self.address.k.op(self.element, f"load atomic {self.element}, {self.address} {order}, align {size}")

    def atomic_store(self, value: Int, order: str = "seq_cst") -> None:
        k = self.address.k
        k.do(f"store atomic {k.const(value, self.element)}, {self.address} {order}, align {self._alignment}")

    def atomic(self, operation: Literal["add", "sub", "xchg", "max", "min"], value: Int, order: str = "seq_cst") -> Val:
        """Update the element in one step, and give its old value."""
        k = self.address.k
        return k.op(self.element, f"atomicrmw {operation} {self.address}, {k.const(value, self.element)} {order}")

    def compare_exchange(self, expected: Int, value: Int) -> Val:
        """Store the value if the element is as expected, and tell whether it was."""
        k = self.address.k
        old, new = k.const(expected, self.element), k.const(value, self.element)
        pair = k.op(BIT, f"cmpxchg {self.address}, {old}, {new} seq_cst seq_cst")
        return k.op(BIT, f"extractvalue {{{self.element}, i1}} {pair.ref}, 1")
