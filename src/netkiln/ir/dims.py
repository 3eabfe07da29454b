"""Symbolic sizes: interned polynomials over symbols, floordiv, min, max and broadcast.

Equal normal forms are one object, so `a == b` means "provably equal" and `a != b` only "not proved equal".
"""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping
from typing import Any, Literal, NoReturn, TypeAlias, TypeVar
from weakref import WeakValueDictionary

from netkiln.errors import NotStaticError, UnsupportedError

MAX_SYMBOL = 2**31 - 1
"""Every symbol lies in 0..MAX_SYMBOL; whoever binds one checks that."""

_LONG_FORMULA = 256
_MAX_LENGTH, _MAX_DEPTH, _MAX_TERMS, _MAX_DEGREE = 2**20, 192, 2**14, 512
_TOO_LONG = "the formula for a size is too long"

_PROOF_DEPTH = 4
_MEMO_SIZE = 8192
_PROOF_TERMS = 8  # the search grows with the number of terms to the power of its depth

Monomial: TypeAlias = "tuple[Expr, ...]"
Terms: TypeAlias = "dict[Monomial, int]"
Function = Literal["floordiv", "min", "max", "broadcast"]
_E = TypeVar("_E", bound="Expr")

_interned: WeakValueDictionary[Hashable, Any] = WeakValueDictionary()
_serials = itertools.count(1)
NO_SYMBOLS: frozenset[Symbol] = frozenset()


class Expr:
    """A dim that is not a plain integer."""

    low: int
    high: int
    symbols: frozenset[Symbol]
    order: tuple[Any, ...]
    length: int = 1
    """How many symbols, numbers and functions it takes to spell out."""
    depth: int = 1

    def _measure(self, parts: Collection[Dim]) -> None:
        self.symbols = symbols_of(parts)
        self.length = 1 + sum(part.length if isinstance(part, Expr) else 1 for part in parts)
        self.depth = 1 + max((part.depth for part in parts if isinstance(part, Expr)), default=0)
        if self.length > _MAX_LENGTH or self.depth > _MAX_DEPTH:
            raise UnsupportedError(_TOO_LONG)

    def __add__(self, other: Dim) -> Dim:
        if type(other) is int or isinstance(other, Expr):
            return self if other == 0 else _add(self, other)
        return _add(self, plain(other)) if _is_dim(other) else NotImplemented

    def __mul__(self, other: Dim) -> Dim:
        if type(other) is int or isinstance(other, Expr):
            return self if other == 1 else _multiply(self, other)
        return _multiply(self, plain(other)) if _is_dim(other) else NotImplemented

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Dim:
        return self * -1

    def __sub__(self, other: Dim) -> Dim:
        return self + -other if _is_dim(other) else NotImplemented

    def __rsub__(self, other: Dim) -> Dim:
        return -self + other

    def __floordiv__(self, other: Dim) -> Dim:
        return floordiv(self, other) if _is_dim(other) else NotImplemented

    def __rfloordiv__(self, other: Dim) -> Dim:
        return floordiv(other, self)

    def __mod__(self, other: Dim) -> Dim:
        return self - self // other * other if _is_dim(other) else NotImplemented

    def __rmod__(self, other: Dim) -> Dim:
        return other - other // self * self

    def __index__(self) -> NoReturn:
        raise NotStaticError.about(self, f"the size {self} must be known at compile time")

    def __deepcopy__(self, memo: object) -> Expr:
        return self


Dim: TypeAlias = int | Expr


class Symbol(Expr):
    """A size that an input or a node supplies. Symbols with a name and no serial are equal by that name."""

    def __init__(self, name: str, serial: int) -> None:
        self.name, self.serial = name, serial
        self.low, self.high, self.symbols, self.order = 0, MAX_SYMBOL, frozenset([self]), (1, serial, name)

    def __repr__(self) -> str:
        return f"{self.name}?{self.serial}" if self.serial else self.name


class Applied(Expr):
    """A function of dims that did not simplify."""

    def __init__(self, function: Function, args: tuple[Dim, ...]) -> None:
        self.function, self.args = function, args
        self._measure(args)
        self.order = (2, function, tuple(map(sort_key, args)))
        lows, highs = [low(a) for a in args], [high(a) for a in args]
        if function == "floordiv" and lows[1] >= 1:
            corners = [a // b for a in (lows[0], highs[0]) for b in (lows[1], highs[1])]
            self.low, self.high = min(corners), max(corners)
        elif function == "floordiv":
            self.high = max(-lows[0], highs[0])
            self.low = 0 if min(lows) >= 0 else -self.high
        else:
            self.low = max(lows) if function == "max" else min(lows)
            self.high = min(highs) if function == "min" else max(highs)
            self.low = max(self.low, 0) if function == "broadcast" else self.low

    def __repr__(self) -> str:
        if self.function == "floordiv":
            return " // ".join(str(a) if isinstance(a, int | Symbol) else f"({a})" for a in self.args)
        return f"{self.function}({', '.join(map(str, self.args))})"


class Polynomial(Expr):
    """A sum of integer multiples of products of symbols and applied functions."""

    def __init__(self, items: tuple[tuple[Monomial, int], ...]) -> None:
        self.items = items
        parts: list[Dim] = [atom for monomial, _ in items for atom in monomial]
        self._measure(parts + [factor for _, factor in items])
        self.order = (3, tuple((tuple(map(sort_key, monomial)), factor) for monomial, factor in items))
        self.low = self.high = 0
        for monomial, factor in items:
            least = most = factor
            for atom in monomial:
                corners = (least * atom.low, least * atom.high, most * atom.low, most * atom.high)
                least, most = min(corners), max(corners)
            self.low, self.high = self.low + least, self.high + most

    def __repr__(self) -> str:
        text = ""
        for monomial, factor in self.items:
            alone = len(monomial) == 1 and factor == 1
            parts = [str(a) if alone or not _applies(a, "floordiv") else f"({a})" for a in monomial]
            parts = parts if abs(factor) == 1 and parts else [str(abs(factor)), *parts]
            text += (" - " if factor < 0 else " + ") + " * ".join(parts)
        return text[3:] if text[1] == "+" else f"-{text[3:]}"


def _intern(kind: Callable[..., _E], *fields: Hashable) -> _E:
    found: _E | None = _interned.get((kind, *fields))
    return _interned.setdefault((kind, *fields), kind(*fields)) if found is None else found


def symbol(name: str) -> Symbol:
    return _intern(Symbol, name, 0)


def fresh_symbol(name: str = "") -> Symbol:
    """A symbol unlike any other; the name is only a label."""
    return Symbol(name, next(_serials))


RUN_COUNT = fresh_symbol("run_count")
"""How many runs the model has finished, so that random operators draw anew each time."""


def _is_dim(value: object) -> bool:
    return isinstance(value, int | Expr) or (getattr(value, "ndim", 1) == 0 and hasattr(value, "__index__"))


def _applies(dim: Dim, function: Function) -> bool:
    return isinstance(dim, Applied) and dim.function == function


def sort_key(dim: Dim) -> tuple[Any, ...]:
    return dim.order if isinstance(dim, Expr) else (0, dim)


def low(dim: Dim) -> int:
    return dim.low if isinstance(dim, Expr) else dim


def high(dim: Dim) -> int:
    return dim.high if isinstance(dim, Expr) else dim


def is_long(dim: Dim) -> bool:
    """Whether further arithmetic on the dim is best left to run time."""
    return isinstance(dim, Expr) and dim.length > _LONG_FORMULA


def symbols_of(dims: Iterable[Dim]) -> frozenset[Symbol]:
    found = [dim.symbols for dim in dims if isinstance(dim, Expr)]
    return found[0] if len(found) == 1 else NO_SYMBOLS.union(*found)


def terms(dim: Dim) -> Terms:
    """Each monomial's integer factor; the constant term's monomial is ()."""
    if isinstance(dim, Polynomial):
        return dict(dim.items)
    if isinstance(dim, Expr):
        return {(dim,): 1}
    return {(): operator.index(dim)} if dim else {}


def _monomial_key(monomial: Monomial) -> tuple[Any, ...]:
    return -len(monomial), tuple(map(sort_key, monomial))


def _from_terms(total: Terms) -> Dim:
    items = sorted((item for item in total.items() if item[1]), key=lambda item: _monomial_key(item[0]))
    match items:
        case []:
            return 0
        case [((), constant)]:
            return constant
        case [((atom,), 1)]:
            return atom
    return _intern(Polynomial, tuple(items))


@functools.lru_cache(maxsize=_MEMO_SIZE)
def _add(a: Dim, b: Dim) -> Dim:
    return add_up((a, b))


@functools.lru_cache(maxsize=_MEMO_SIZE)
def _multiply(a: Dim, b: Dim) -> Dim:
    total: Terms = {}
    lefts, rights = terms(a), terms(b)
    degree = sum(max(map(len, side), default=0) for side in (lefts, rights))
    if len(lefts) * len(rights) > _MAX_TERMS or degree > _MAX_DEGREE:
        raise UnsupportedError(_TOO_LONG)
    for (left, first), (right, second) in itertools.product(lefts.items(), rights.items()):
        monomial = tuple(sorted(left + right, key=sort_key))
        total[monomial] = total.get(monomial, 0) + first * second
    return _from_terms(total)


def add_up(dims: Iterable[Dim]) -> Dim:
    """The sum. Unlike `sum`, it makes no polynomial for each partial sum, so its time is linear in the terms."""
    merged: Terms = {}
    for dim in dims:
        for monomial, factor in terms(dim).items():
            merged[monomial] = merged.get(monomial, 0) + factor
    return _from_terms(merged)


def product(dims: Iterable[Dim]) -> Dim:
    # The numbers go first, so that each does not make a polynomial of its own.
    number: Dim = 1
    symbolic = []
    for dim in dims:
        if isinstance(dim, Expr):
            symbolic.append(dim)
        else:
            number = number * dim
    return _product(plain(number), *symbolic) if symbolic else number


@functools.lru_cache(maxsize=_MEMO_SIZE)
def _product(*factors: Dim) -> Dim:
    return math.prod(factors)


def divide_exactly(a: Dim, b: Dim) -> Dim | None:
    """The polynomial q with a == q * b, if there is one."""
    if b == 0:
        return None
    if type(a) is int and type(b) is int:
        return None if a % b else a // b
    return _divide_exactly(plain(a), plain(b))


@functools.lru_cache(maxsize=_MEMO_SIZE)
def _divide_exactly(a: Dim, b: Dim) -> Dim | None:
    lead, lead_factor = next(iter(terms(b).items()))
    quotient: Dim = 0
    while a != 0:
        monomial, factor = next(iter(terms(a).items()))
        rest = list(monomial)
        for atom in lead:
            if atom not in rest:
                return None
            rest.remove(atom)
        if factor % lead_factor:
            return None
        step = _from_terms({tuple(rest): factor // lead_factor})
        quotient, a = quotient + step, a - step * b
    return quotient


def floordiv(a: Dim, b: Dim) -> Dim:
    """Division that rounds down. Dividing by zero gives zero, unless the divisor cancels."""
    if isinstance(b, Expr):
        exact = divide_exactly(a, b)
        return _intern(Applied, "floordiv", (a, b)) if exact is None else exact
    b = operator.index(b)
    if b <= 0:
        return floordiv(-a, -b) if b else 0
    if not isinstance(a, Expr):
        return operator.index(a) // b
    return a if b == 1 else _divide_by_number(a, b)


@functools.lru_cache(maxsize=_MEMO_SIZE)
def _divide_by_number(a: Expr, b: int) -> Dim:
    whole = _from_terms({monomial: factor // b for monomial, factor in terms(a).items()})
    parts = {monomial: factor % b for monomial, factor in terms(a).items() if factor % b}
    common = math.gcd(b, *(factor for monomial, factor in parts.items() if monomial))
    rest, b = _from_terms({monomial: factor // common for monomial, factor in parts.items()}), b // common
    if low(rest) // b == high(rest) // b:
        return whole + low(rest) // b
    for monomial, factor in terms(rest).items():
        if factor == 1 and len(monomial) == 1 and isinstance(inner := monomial[0], Applied):
            dividend, divisor = inner.args[0], inner.args[-1]
            if inner.function == "floordiv" and isinstance(divisor, int):
                return whole + floordiv(dividend + (rest - inner) * divisor, divisor * b)
    return whole + _intern(Applied, "floordiv", (rest, b))


def ceildiv(a: Dim, b: Dim) -> Dim:
    """Division by a positive dim that rounds up."""
    return floordiv(a + b - 1, b)


def proves_at_most(a: Dim, b: Dim) -> bool:
    """Whether a <= b for all values of the symbols. False may only mean that no proof was found."""
    if type(a) is int and type(b) is int:
        return a <= b
    return a is b or _proves_at_most(plain(a), plain(b))


@functools.lru_cache(maxsize=_MEMO_SIZE)
def _proves_at_most(a: Dim, b: Dim) -> bool:
    return _never_negative(b - a, _PROOF_DEPTH)


@functools.lru_cache(maxsize=_MEMO_SIZE)
def _never_negative(dim: Dim, depth: int) -> bool:
    if low(dim) >= 0 or high(dim) < 0 or depth == 0 or len(terms(dim)) > _PROOF_TERMS:
        return low(dim) >= 0
    for monomial, factor in terms(dim).items():
        if len(monomial) != 1 or not isinstance(atom := monomial[0], Applied):
            continue
        rest = dim - factor * atom
        if atom.function != "floordiv":
            cases = (_never_negative(rest + factor * arg, depth - 1) for arg in atom.args)
            if any(cases) if atom.function == ("max" if factor > 0 else "min") else all(cases):
                return True
        elif isinstance(divisor := atom.args[1], int):
            # An integer above -1 is not negative, which wins back the slack of the rounding.
            worst = atom.args[0] - (divisor - 1 if factor > 0 else 0)
            if _never_negative(rest * divisor + factor * worst + divisor - 1, depth - 1):
                return True
    return False


def _flatten(function: Function, dims: Iterable[Dim]) -> list[Dim]:
    flat: set[Dim] = set()
    for dim in dims:
        flat.update(dim.args if isinstance(dim, Applied) and dim.function == function else [plain(dim)])
    return sorted(flat, key=sort_key)


@functools.lru_cache(maxsize=_MEMO_SIZE)
def _extreme(function: Function, *dims: Dim) -> Dim:
    def beats(a: Dim, b: Dim) -> bool:
        return proves_at_most(a, b) if function == "min" else proves_at_most(b, a)

    kept: list[Dim] = []
    for dim in _flatten(function, dims):
        if not any(beats(other, dim) for other in kept):
            kept = [other for other in kept if not beats(dim, other)] + [dim]
    return kept[0] if len(kept) == 1 else _intern(Applied, function, tuple(kept))


def minimum(*dims: Dim) -> Dim:
    return _extreme("min", *map(plain, dims))


def maximum(*dims: Dim) -> Dim:
    return _extreme("max", *map(plain, dims))


def broadcast(*dims: Dim) -> Dim:
    """The size that compatible sizes broadcast to: any that is not 1."""
    sizes = [dim for dim in _flatten("broadcast", dims) if dim != 1]
    for dim in sizes:
        if low(dim) > 1 or high(dim) < 1:
            return dim
    return _intern(Applied, "broadcast", tuple(sizes)) if len(sizes) > 1 else sizes[0] if sizes else 1


def is_less(a: Dim, b: Dim) -> Dim:
    """1 where a < b, else 0."""
    return minimum(maximum(b - a, 0), 1)


def is_equal(a: Dim, b: Dim) -> Dim:
    return 1 - is_less(a, b) - is_less(b, a)


def select(condition: Dim, a: Dim, b: Dim) -> Dim:
    """a where the condition is 1, b where it is 0."""
    return b + condition * (a - b)


def plain(dim: Any) -> Dim:
    """The dim with a NumPy integer or a bool turned into an int."""
    return dim if isinstance(dim, Expr) else int(dim)


FUNCTIONS: dict[Function, Callable[..., Dim]] = {
    "floordiv": floordiv,
    "min": minimum,
    "max": maximum,
    "broadcast": broadcast,
}


def substitute(dim: Dim, values: Mapping[Expr, Dim]) -> Dim:
    """Replace symbols, or whole applied functions, all at once. With every symbol given, this evaluates the dim."""
    if not isinstance(dim, Expr) or not values:
        return dim
    if dim in values:
        return values[dim]
    if isinstance(dim, Symbol):
        return dim
    if isinstance(dim, Applied):
        args = tuple([substitute(arg, values) for arg in dim.args])
        return dim if args == dim.args else FUNCTIONS[dim.function](*args)
    if isinstance(dim, Polynomial):
        changed = {atom: substitute(atom, values) for monomial, _ in dim.items for atom in monomial}
        if any(new is not old for old, new in changed.items()):
            return add_up(factor * product(changed[atom] for atom in monomial) for monomial, factor in dim.items)
    return dim


def contains(dim: Dim, atom: Expr) -> bool:
    if isinstance(dim, Polynomial):
        return any(contains(factor, atom) for monomial, _ in dim.items for factor in monomial)
    return dim is atom or (isinstance(dim, Applied) and any(contains(arg, atom) for arg in dim.args))


def solve(a: Dim, b: Dim) -> tuple[Expr, Dim] | None:
    """A replacement that makes a equal b, giving up the most intricate and newest part that can be isolated."""
    difference = a - b
    for monomial in sorted((m for m in terms(difference) if len(m) == 1), key=_monomial_key, reverse=True):
        for atom in monomial:
            factor = terms(difference)[monomial]
            value = divide_exactly(factor * atom - difference, factor)
            if value is not None and not contains(value, atom) and low(value) >= min(atom.low, 0):
                return atom, value
    return None
