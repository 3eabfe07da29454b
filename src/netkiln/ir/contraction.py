"""Products of two tensors."""

from __future__ import annotations

import numpy as np

from netkiln.errors import ModelError
from netkiln.ir.checks import broadcast_shapes, require_equal, require_same_dtype
from netkiln.ir.dims import Dim
from netkiln.ir.dtypes import NUMBERS, Array, convert, working_type
from netkiln.ir.op import Op, Primitive
from netkiln.ir.types import TensorType
from netkiln.ir.value import Value

Labels = tuple[int, ...]


class Contract(Primitive):
    """An einsum of two operands, each axis labelled by an integer. No label repeats in an operand or broadcasts."""

    left: Labels
    right: Labels
    result: Labels

    dtypes = NUMBERS

    def infer(self, a: Value, b: Value) -> TensorType:
        require_same_dtype(self.name, a, b)
        message = f"{a.type} and {b.type} cannot be contracted as {self.left}, {self.right} -> {self.result}"
        distinct = all(len(set(labels)) == len(labels) for labels in (self.left, self.right, self.result))
        fits = (len(self.left), len(self.right)) == (a.rank, b.rank) and set(self.result) <= {*self.left, *self.right}
        if not distinct or not fits:
            raise ModelError(message)
        sizes: dict[int, Dim] = dict(zip(self.left, a.shape, strict=True))
        for label, size in zip(self.right, b.shape, strict=True):
            sizes[label] = require_equal(sizes.get(label, size), size, f"{message}: sizes {{0}} and {{1}} differ")
        return TensorType(a.dtype, tuple(sizes[label] for label in self.result))

    @property
    def roles(self) -> tuple[Labels, Labels, Labels, Labels]:
        """The labels as those of a batched matrix product: its batch, rows, depth and columns."""
        left, right, result = self.left, self.right, self.result
        batch = tuple(label for label in result if label in left and label in right)
        rows, columns = (tuple(label for label in result if label not in other) for other in (right, left))
        return batch, rows, tuple(label for label in left if label not in result), columns

    def evaluate(self, a: Array, b: Array) -> Array:
        wide = working_type(a.dtype)
        operands = convert(a, wide), list(self.left), convert(b, wide), list(self.right)
        return convert(np.asarray(np.einsum(*operands, list(self.result), optimize=True)), a.dtype)


def contract(equation: str, a: Value, b: Value) -> Value:
    """Contract, with a letter for each label: "mk,kn->mn"."""
    parts = equation.replace("->", ",").split(",")
    letters = list(dict.fromkeys("".join(parts)))
    return Contract(*(tuple(map(letters.index, part)) for part in parts))(a, b)


class MatMul(Op):
    """NumPy's matmul."""

    dtypes = NUMBERS

    def expand(self, a: Value, b: Value) -> Value:
        if not a.rank or not b.rank:
            raise ModelError(f"{a.type} and {b.type} cannot be multiplied as matrices")
        message = f"{a.type} and {b.type} cannot be multiplied: the inner sizes are {{0}} and {{1}}"
        require_equal(a.shape[-1], b.shape[-min(b.rank, 2)], message)
        batch = broadcast_shapes(a.shape[:-2], b.shape[:-2])
        row, depth, column = range(len(batch), len(batch) + 3)
        rows, columns = (row,) * (a.rank > 1), (column,) * (b.rank > 1)
        (a, left), (b, right) = _batched(a, batch), _batched(b, batch)
        unit = [label for label in range(len(batch)) if label not in left + right]
        result = (*(label for label in range(len(batch)) if label not in unit), *rows, *columns)
        return Contract((*left, *rows, depth), (*right, depth, *columns), result)(a, b).unsqueeze(*unit)


def _batched(x: Value, batch: tuple[Dim, ...]) -> tuple[Value, Labels]:
    """The operand without its batch axes of size 1 and with the others at full size, and their labels."""
    own = x.shape[:-2]
    kept = {label: size for label, size in enumerate(own, len(batch) - len(own)) if size != 1}
    matrix = x.shape[-2:]
    return x.reshape(*kept.values(), *matrix).broadcast_to((*(batch[label] for label in kept), *matrix)), tuple(kept)
