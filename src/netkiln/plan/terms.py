"""What a kernel computes for one element: integer indices over loop variables, and scalar expressions.

Terms are interned, so equal kernels compare equal at once however much their parts are shared.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from typing import Any, ClassVar, TypeVar, dataclass_transform
from weakref import WeakValueDictionary

from netkiln import ir
from netkiln.ir import Dim, DType, dims
from netkiln.ir.primitives import Combiner
from netkiln.ir.records import computed_once, make_record

_T = TypeVar("_T", bound="Term")
_interned: WeakValueDictionary[tuple[Any, ...], Any] = WeakValueDictionary()
remembered = functools.lru_cache(maxsize=4096)
"""For pure functions of terms and dims. A model repeats its layers, and would repeat their algebra."""


@dataclass_transform(frozen_default=True, eq_default=False)
class _Interning(type):
    def __call__(cls, *fields: Any) -> Any:
        found = _interned.get((cls, *fields))
        return _interned.setdefault((cls, *fields), super().__call__(*fields)) if found is None else found


class Term(metaclass=_Interning):
    __match_args__: ClassVar[tuple[str, ...]]

    def __init_subclass__(cls) -> None:
        make_record(cls, eq=False, at_once=False)

    @computed_once
    def fields(self) -> tuple[Any, ...]:
        return tuple(getattr(self, name) for name in self.__match_args__)

    @computed_once
    def parts(self) -> tuple[Term, ...]:
        return tuple(leaf for leaf in _leaves(self.fields) if isinstance(leaf, Term))

    @computed_once
    def variables(self) -> frozenset[Var]:
        """The loop variables that it depends on."""
        return frozenset[Var]().union(*(part.variables for part in self.parts))

    @computed_once
    def can_fail(self) -> bool:
        is_checked = isinstance(self, Lookup) and self.check != UNCHECKED
        return is_checked or any(part.can_fail for part in self.parts)

    def walk(self) -> Sequence[Term]:
        """Itself and all its parts, each once."""
        return self, *self._descendants

    @computed_once
    def _descendants(self) -> tuple[Term, ...]:
        found: dict[Term, None] = {}
        pending = list(self.parts)
        while pending:
            if (term := pending.pop()) not in found:
                found[term] = None
                pending += term.parts
        return tuple(found)

    def dims(self) -> list[ir.Expr]:
        return [leaf for term in self.walk() for leaf in _leaves(term.fields) if isinstance(leaf, ir.Expr)]


def _leaves(field: object) -> Iterator[object]:
    if isinstance(field, tuple):
        for item in field:
            yield from _leaves(item)
    else:
        yield field


class Atom(Term):
    """An integer in range(extent) that is not a sum."""

    @property
    def bound(self) -> Dim:
        raise NotImplementedError


class Var(Atom):
    number: int
    extent: Dim

    @property
    def bound(self) -> Dim:
        return self.extent

    @computed_once
    def variables(self) -> frozenset[Var]:
        return frozenset([self])

    @property
    def index(self) -> Index:
        return ZERO if self.extent == 1 else Index.of(self)


class Clipped(Var):
    """Runs within one block of a longer loop. In the last block it stops early, at what remains."""

    remaining: Index


class Quotient(Atom):
    dividend: Index
    divisor: Dim

    @property
    def bound(self) -> Dim:
        # Dims do not know that (h * w - 1) // w + 1 is h, and without that a row could not be told from the next.
        greatest = self.dividend.span[1]
        exact = dims.divide_exactly(greatest + 1, self.divisor)
        return greatest // self.divisor + 1 if exact is None else exact


class Remainder(Atom):
    dividend: Index
    divisor: Dim

    @property
    def bound(self) -> Dim:
        return self.divisor


UNCHECKED = -1
"""The check of a `Lookup` whose positions are constants, all of them in range."""


class Lookup(Atom):
    """An int64 from the data as an index: negative ones wrap, and one out of range fails the kernel's check."""

    position: Scalar
    extent: Dim
    check: int

    @property
    def bound(self) -> Dim:
        return self.extent


class Index(Term):
    """A sum of atoms times dims, and an offset."""

    items: tuple[tuple[Atom, Dim], ...]
    offset: Dim

    @staticmethod
    def of(atom: Atom) -> Index:
        return Index(((atom, 1),), 0)

    @staticmethod
    def sum(items: Iterable[tuple[Atom, Dim]], offset: Dim) -> Index:
        factors: dict[Atom, Dim] = {}
        for atom, factor in items:
            factors[atom] = factors.get(atom, 0) + factor
        for atom, factor in factors.items():
            if isinstance(atom, Remainder):
                partner = Quotient(atom.dividend, atom.divisor)
                if factor != 0 and factors.get(partner) == factor * atom.divisor:
                    rest = [item for item in factors.items() if item[0] not in (atom, partner)]
                    return Index.sum(rest, offset) + atom.dividend * factor
        # Outer variables come first, so that their part of the sum stays out of inner loops.
        kept = [item for item in factors.items() if item[1] != 0]
        kept.sort(key=lambda item: max((var.number for var in item[0].variables), default=-1))
        return Index(tuple(kept), offset)

    def __add__(self, other: Index | Dim) -> Index:
        if isinstance(other, Index):
            return Index.sum(self.items + other.items, self.offset + other.offset)
        return self if other == 0 else Index(self.items, self.offset + other)

    def __mul__(self, factor: Dim) -> Index:
        if factor == 1:
            return self
        return Index(tuple((atom, own * factor) for atom, own in self.items if factor != 0), self.offset * factor)

    @computed_once
    def span(self) -> tuple[Dim, Dim]:
        """The least and the greatest value, wherever no extent is 0."""
        least = most = self.offset
        for atom, factor in self.items:
            least += dims.minimum(factor, 0) * (atom.bound - 1)
            most += dims.maximum(factor, 0) * (atom.bound - 1)
        return least, most

    def is_within(self, extent: Dim) -> bool:
        least, most = self.span
        return dims.proves_at_most(0, least) and dims.proves_at_most(most + 1, extent)

    def divmod(self, divisor: Dim) -> tuple[Index, Index]:
        """Valid wherever the index is not negative."""
        if divisor in (0, 1):
            return self, ZERO
        shares = {atom: dims.divide_exactly(factor, divisor) for atom, factor in self.items}
        carried = self.offset // divisor if isinstance(divisor, int) else dims.divide_exactly(self.offset, divisor) or 0
        whole = Index(tuple((atom, share) for atom, share in shares.items() if share is not None), carried)
        rest = Index(tuple(item for item in self.items if shares[item[0]] is None), self.offset - carried * divisor)
        if rest.is_within(divisor):
            return whole, rest
        if not dims.proves_at_most(0, rest.span[0]):
            whole, rest = ZERO, self
        return whole + Index.of(Quotient(rest, divisor)), Index.of(Remainder(rest, divisor))

    def stride(self, var: Var) -> Dim | None:
        """How far one step of the variable moves the index, or None if that is not one distance."""
        if any(atom is not var and var in atom.variables for atom, _ in self.items):
            return None
        return dict(self.items).get(var, 0)


ZERO = Index((), 0)


def flatten(indices: Sequence[Index], shape: Sequence[Dim]) -> Index:
    return _flatten(tuple(indices), tuple(shape))


@remembered
def _flatten(indices: tuple[Index, ...], shape: ir.Shape) -> Index:
    flat = ZERO
    for index, size in zip(indices, shape, strict=True):
        flat = flat * size + index
    return flat


def flat_index(variables: Sequence[Var]) -> Index:
    """The position of a nest of loops, counted from its start."""
    return flatten([var.index for var in variables], [var.extent for var in variables])


@remembered
def unflatten(flat: Index, shape: ir.Shape) -> tuple[Index, ...]:
    indices = []
    for axis in reversed(range(len(shape))):
        is_first = all(size == 1 for size in shape[:axis])
        flat, index = (ZERO, flat) if is_first else flat.divmod(shape[axis])
        indices.append(ZERO if shape[axis] == 1 else index)
    return tuple(reversed(indices))


class Scalar(Term):
    dtype: DType


class Load(Scalar):
    slot: int
    index: Index


class Literal(Scalar):
    content: bytes


class Position(Scalar):
    """An index as an int64 value."""

    index: Index


class Total(Scalar):
    """The element that a template has just computed, on which its epilogue works."""

    where: tuple[Var, ...]


class Apply(Scalar):
    op: ir.Map
    operands: tuple[Scalar, ...]


class Inside(Scalar):
    """`then` where 0 <= index < extent, else `otherwise`. Only the chosen one reads memory."""

    index: Index
    extent: Dim
    then: Scalar
    otherwise: Scalar


class Reduced(Scalar):
    kind: Combiner
    over: tuple[Var, ...]
    body: Scalar

    @computed_once
    def variables(self) -> frozenset[Var]:
        return self.body.variables - set(self.over)

    @property
    def may_be_empty(self) -> bool:
        return any(dims.low(var.extent) < 1 for var in self.over)


class Store(Term):
    slot: int
    index: Index
    value: Scalar


def hoistable(term: Term, known: Container[Term], is_reached: bool = True) -> Iterator[Scalar | Atom]:
    """The largest parts of the term that are not known yet, but whose variables all are."""
    pending, seen = [(term, is_reached)], set()
    while pending:
        part, is_reached = item = pending.pop()
        if item in seen or part in known:
            continue
        seen.add(item)
        is_ready = all(var in known for var in part.variables)
        # An index that only an empty reduction uses must not fail its check.
        if isinstance(part, Scalar | Atom) and is_ready and (is_reached or not part.can_fail):
            yield part
        else:
            is_reached &= not isinstance(part, Reduced) or not part.may_be_empty
            pending += [(x, is_reached) for x in ([part.index] if isinstance(part, Inside) else part.parts)]


def dense_accesses(store: Store, var: Var) -> list[Load | Store]:
    """The loads, and the store, that walk consecutive elements with the variable, at places that no data decides."""
    accesses = [term for term in store.walk() if isinstance(term, Load | Store) and term.index.stride(var) == 1]
    free = store.variables
    return [x for x in accesses if all(isinstance(atom, Var) and atom in free for atom, _ in x.index.items)]


def substitute(root: _T, indices: dict[Var, Index], loops: Callable[[tuple[Var, ...]], tuple[Var, ...]]) -> _T:
    """Put indices in place of variables, simplifying anew. `loops` gives each reduction its new variables."""

    @functools.cache
    def atom_index(atom: Atom) -> Index:
        if isinstance(atom, Quotient | Remainder):
            return visit(atom.dividend).divmod(atom.divisor)[isinstance(atom, Remainder)]  # type: ignore[no-any-return]
        return indices.get(atom, Index.of(atom)) if isinstance(atom, Var) else Index.of(visit(atom))

    @functools.cache
    def visit(term: Any) -> Any:
        if isinstance(term, tuple):
            return tuple(map(visit, term))
        if isinstance(term, Index):
            return sum((atom_index(atom) * factor for atom, factor in term.items), ZERO + term.offset)
        if isinstance(term, Reduced):
            return Reduced(term.dtype, term.kind, loops(term.over), visit(term.body))
        if isinstance(term, Term):
            return type(term)(*(visit(field) if isinstance(field, Term | tuple) else field for field in term.fields))
        return term

    result: _T = visit(root)
    return result
