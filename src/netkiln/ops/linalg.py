"""Einsum and determinants."""

import re
from collections import Counter
from collections.abc import Collection, Sequence

from netkiln import ir
from netkiln.errors import ModelError
from netkiln.ir import Dim, Value
from netkiln.ops.indexing import GatherElements

Labels = list[int]
"""A letter is its code point; the axes of an ellipsis are negative, counted from its end."""

_TERM = re.compile(r"([a-zA-Z]*)(\.\.\.)?([a-zA-Z]*)")


class Einsum(ir.Op):
    """NumPy's einsum. Operands are contracted from left to right."""

    equation: str

    dtypes = ir.NUMBERS
    widens = True

    def expand(self, *operands: Value) -> Value:
        terms, result = self._parse(operands)
        pairs = [_diagonal(x, labels) for x, labels in zip(operands, terms, strict=True)]
        sizes: dict[int, Dim] = {}
        for x, labels in pairs:
            for label, size in zip(labels, x.shape, strict=True):
                (sizes[label],) = ir.broadcast_shapes([sizes.get(label, 1)], [size])
        pairs = [(x.broadcast_to([sizes[label] for label in labels]), labels) for x, labels in pairs]
        total, held = pairs[0]
        for at, (x, labels) in enumerate(pairs[1:], 2):
            later = {*result, *(label for term in terms[at:] for label in term)}
            (total, held), (x, labels) = _summed(total, held, {*later, *labels}), _summed(x, labels, {*later, *held})
            every = list(dict.fromkeys(held + labels))
            kept = result if at == len(pairs) else [label for label in every if label in later]
            total = ir.Contract(*(tuple(map(every.index, term)) for term in (held, labels, kept)))(total, x)
            held = kept
        total, held = _summed(total, held, result)
        return total.transpose(*map(held.index, result))

    def _parse(self, operands: Sequence[Value]) -> tuple[list[Labels], Labels]:
        wrong = ModelError(f'the equation "{self.equation}" does not suit {", ".join(str(x.type) for x in operands)}')

        def labels_of(term: str, rank: int | None, spare: int = 0) -> Labels:
            if not (found := _TERM.fullmatch(term)):
                raise wrong
            before, after = list(map(ord, found[1])), list(map(ord, found[3]))
            spare = spare if rank is None else rank - len(before + after)
            labels = before + list(range(-spare, 0) if found[2] else ()) + after
            if rank not in (None, len(labels)):
                raise wrong
            return labels

        left, arrow, right = self.equation.replace(" ", "").partition("->")
        if left.count(",") + 1 != len(operands):
            raise wrong
        terms = [labels_of(term, x.rank) for term, x in zip(left.split(","), operands, strict=True)]
        uses = Counter(label for term in terms for label in term)
        if not arrow:
            return terms, sorted(label for label, count in uses.items() if label < 0 or count == 1)
        result = labels_of(right, None, sum(label < 0 for label in uses))
        if len(set(result) & set(uses)) != len(result):
            raise wrong
        return terms, result


def _summed(x: Value, labels: Labels, kept: Collection[int]) -> tuple[Value, Labels]:
    gone = [axis for axis, label in enumerate(labels) if label not in kept]
    return x.sum(gone), [label for label in labels if label in kept]


def _diagonal(x: Value, labels: Labels) -> tuple[Value, Labels]:
    """The operand with each label once."""
    while repeated := [label for label in labels if labels.count(label) > 1]:
        pair = [axis for axis, label in enumerate(labels) if label == repeated[0]][:2]
        rest = [axis for axis in range(x.rank) if axis not in pair]
        size = ir.require_equal(x.shape[pair[0]], x.shape[pair[1]], "a diagonal joins axes of sizes {0} and {1}")
        flat = x.transpose(*rest, *pair).reshape(*(x.shape[axis] for axis in rest), size * size)
        x = ir.take(flat, ir.iota(size) * (size + 1), len(rest))
        labels = [*(labels[axis] for axis in rest), repeated[0]]
    return x, labels


class Det(ir.Op):
    """The determinants of the matrices on the last two axes, by elimination with partial pivoting."""

    dtypes = ir.FLOATS
    widens = True

    def expand(self, x: Value) -> Value:
        if x.rank < 2:
            raise ModelError(f"{x.type} is not a matrix")
        size = ir.require_equal(x.shape[-2], x.shape[-1], "a matrix of {0} by {1} is not square")
        batch, rows = ir.dims.product(x.shape[:-2]), ir.iota(size)[:, None]

        def eliminate(k: Value, matrix: Value, product: Value) -> ir.Step:
            column = k.reshape(1)
            candidates = ir.where(rows >= k, abs(ir.take(matrix, column, 2)), -1)
            best = ir.take(ir.Sort(1, descending=True)(candidates), ir.iota(1), 1)
            pivot_row = GatherElements(1)(matrix, best.broadcast_to((batch, 1, size)))
            pivot = ir.take(pivot_row, column, 2)
            # Row k takes the pivot row's place. Rows up to k are never read again.
            matrix = ir.where(ir.equal(rows, best), ir.take(matrix, column, 1), matrix)
            factors = ir.take(matrix, column, 2) / ir.where(ir.equal(pivot, 0), 1, pivot)
            return ir.Step([matrix - factors * pivot_row, product * ir.where(ir.equal(best, k), pivot, -pivot)])

        start = [x.reshape(batch, size, size), ir.full((batch, 1, 1), 1, x.dtype)]
        return ir.loop(size, start, eliminate)[1].reshape(*x.shape[:-2])
