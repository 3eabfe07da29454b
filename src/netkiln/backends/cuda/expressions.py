"""Writes a kernel's indices and scalar expressions over a tile. Every block is [rows or 1, lanes or 1]."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from netkiln import ir
from netkiln.backends.cuda import scalars
from netkiln.backends.cuda.source import Writer, block_for
from netkiln.ir import Dim, DType, dims
from netkiln.plan import terms
from netkiln.plan.terms import Index, Scalar, Store, Term, Var


def volume(variables: Sequence[Var]) -> Dim:
    return dims.product(var.extent for var in variables)


def lanes_for(count: Dim) -> int:
    return block_for(count, 1024 if isinstance(count, int) else 256)


class Tile(Writer):
    def __init__(self, buffers: Sequence[DType], rows: int, lanes: int | None = None) -> None:
        """With `lanes` as None they are free, and a reduction spreads itself along them."""
        super().__init__(buffers)
        self.rows, self.lanes = rows, lanes
        self.known: ChainMap[Term, str] = ChainMap()
        """What the enclosing blocks have computed."""
        self._masks: list[tuple[Term | None, str]] = []
        """Each says where a variable or a lookup is in range. One with no term guards every access."""

    @contextmanager
    def scope(self) -> Iterator[None]:
        outer = self.known, self._masks, self.lanes
        self.known, self._masks = self.known.new_child(), list(self._masks)
        yield
        self.known, self._masks, self.lanes = outer

    def bind(self, variables: Sequence[Var], number: str, block: int = 1) -> None:
        """Count through the variables with a number that may run on to the end of its block."""
        count = volume(variables)
        bound = self.dim(count)
        self.known.update(zip(variables, self.digits(number, [var.extent for var in variables]), strict=True))
        if count % block != 0:
            mask = self.let(f"{number} < {bound}")
            self._masks += [(var, mask) for var in variables]

    @contextmanager
    def spread(self, variables: Sequence[Var]) -> Iterator[None]:
        """A loop in which the variables run along the lanes."""
        lanes = lanes_for(volume(variables))
        with self.scope(), self.loop(self.dim(dims.ceildiv(volume(variables), lanes))) as step:
            self.lanes = lanes
            self.bind(variables, self.let(f"{step} * {lanes} + tl.arange(0, {lanes})[None, :]"), lanes)
            yield

    def hoist(self, term: Term, is_reached: bool = True) -> None:
        """Compute now whatever parts of the term no variable that is still unbound affects."""
        for part in terms.hoistable(term, self.known, is_reached):
            self.value(part)

    def index(self, index: Index) -> str:
        return self.strided(index.offset, [self.value(atom) for atom, _ in index.items], [x for _, x in index.items])

    def value(self, term: Scalar | terms.Atom) -> str:
        if term not in self.known:
            self.known[term] = self._compute(term)
        return self.known[term]

    def store(self, store: Store) -> None:
        value, index = scalars.encode(self.value(store.value), self.buffers[store.slot]), self.index(store.index)
        place = f"tl.broadcast_to(buffer{store.slot} + {index}, [{self.rows}, {self.lanes or 1}])"
        masks = dict.fromkeys(mask for owner, mask in self._masks if isinstance(owner, Var))
        self.line(f"tl.store({place}, {value}, {' & '.join([*masks, *self._masks_of(store.index)]) or None})")

    def _masks_of(self, term: Term) -> list[str]:
        parts = {None, *term.walk()}
        return list(dict.fromkeys(mask for owner, mask in self._masks if owner in parts))

    def _compute(self, term: Scalar | terms.Atom) -> str:
        match term:
            case terms.Apply(_, op, operands):
                return scalars.apply_map(self, op, [x.dtype for x in operands], [self.value(x) for x in operands])
            case terms.Load(dtype, slot, index):
                place = f"buffer{slot} + {self.index(index)}"
                return self.let(scalars.decode(load(place, self._masks_of(index)), dtype))
            case terms.Literal(dtype, content):
                return self.let(scalars.literal(np.frombuffer(content, dtype), dtype))
            case terms.Position(_, index):
                steps = [f"{self.value(atom)}.to(tl.int64) * {self.dim(x, 'i64')}" for atom, x in index.items]
                return self.let(" + ".join([f"origin.to(tl.int64) + {self.dim(index.offset, 'i64')}", *steps]))
            case terms.Quotient(dividend, divisor) | terms.Remainder(dividend, divisor):
                self.counted[dividend.span[1]] = None
                sign = "//" if isinstance(term, terms.Quotient) else "%"
                return self.let(f"{self.index(dividend)} {sign} {self.dim(dims.maximum(divisor, 1))}")
            case terms.Lookup():
                return self._lookup(term)
            case terms.Inside():
                return self._choose(term)
            case terms.Reduced():
                return self._reduce(term)
        raise AssertionError(f"{term} has no value here")

    def _lookup(self, term: terms.Lookup) -> str:
        position, size = self.let(f"{self.value(term.position)} + origin"), self.dim(term.extent)
        wrapped = self.let(f"tl.where({position} < 0, {position} + {size}, {position})")
        fits = self.let(f"({wrapped} >= 0) & ({wrapped} < {size})")
        bad = self.let(" & ".join([f"({fits} == 0)", *self._masks_of(term)]))
        culprit = f"tl.max(tl.where({bad}, {position}, {scalars.literal(-(2**63), ir.I64)}))"
        self.report(f"tl.max({bad}.to(tl.int32)) != 0", term.check, culprit, size)
        self._masks.append((term, fits))
        return self.let(f"{wrapped}.to(tl.int32)")

    def _choose(self, term: terms.Inside) -> str:
        index, choices = self.index(term.index), []
        inside = self.let(f"({index} >= 0) & ({index} < {self.dim(term.extent)})")
        for branch, guard in ((term.then, inside), (term.otherwise, f"({inside} == 0)")):
            with self.scope():
                self._masks.append((None, guard))
                choices.append(self.value(branch))
        return self.let(f"tl.where({inside}, {', '.join(choices)})")

    def _reduce(self, term: terms.Reduced) -> str:
        dtype, count = term.dtype, volume(term.over)
        op, start = (
            ir.combining_map(term.kind, dtype),
            self.let(scalars.literal(ir.identity_of(term.kind, dtype), dtype)),
        )
        self.hoist(term.body, not term.may_be_empty)
        spreads = self.lanes is None and term.kind != "prod"
        total = self.let(f"tl.broadcast_to({start}, [{self.rows}, {lanes_for(count) if spreads else self.lanes or 1}])")
        with self.spread(term.over) if spreads else self._in_turn(term.over):
            element = self.value(term.body)
            if term.over and (mask := dict(self._masks).get(term.over[0])):
                element = self.let(f"tl.where({mask}, {element}, {start})")
            self.line(f"{total} = {scalars.apply_map(self, op, [dtype, dtype], [total, element])}")
        return self._across_lanes(term.kind, dtype, total) if spreads else total

    @contextmanager
    def _in_turn(self, variables: Sequence[Var]) -> Iterator[None]:
        with self.scope(), self.loop(self.dim(volume(variables))) as step:
            self.lanes = self.lanes or 1
            self.bind(variables, self.let(f"origin + {step}"))
            yield

    def _across_lanes(self, kind: str, dtype: DType, parts: str) -> str:
        wide = f"{parts}.to(tl.int32)" if dtype.itemsize < 4 and dtype not in ir.FLOATS else parts
        total = self.let(scalars.decode(f"tl.{kind}({wide}, 1, keep_dims=True)", dtype))
        if kind == "sum" or dtype not in ir.FLOATS:
            return total
        nans = self.let(f"tl.sum(tl.where({parts} != {parts}, {parts}, 0.0), 1, keep_dims=True)")
        return self.let(f"tl.where({nans} != {nans}, {nans}, {total})")


def load(place: str, masks: Sequence[str]) -> str:
    """What is masked out reads as 0."""
    return f"tl.load({place}, {' & '.join(masks)}, 0)" if masks else f"tl.load({place})"
