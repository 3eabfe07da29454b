"""One side's graph as the alignment sees it: who reads what, and which of its tensors have been paired."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

from netkiln import ir
from netkiln.analysis.compare.weights import Fingerprint
from netkiln.ir import Value
from netkiln.ops.normalization import BatchNorm

_FARTHEST = 64  # tensors; a bound on each search keeps two unrelated models from taking quadratic time
_MOST_PRODUCTS = 8  # a residual stream follows from every product before it


def is_view(value: Value) -> bool:
    return isinstance(value.op, ir.Transpose | ir.Reshape)


def sources(value: Value) -> list[Value]:
    """The operands that depend on the model's inputs."""
    return [x for x in value.node.operands if not x.is_constant and not isinstance(x.op, ir.Dims)] if value.node else []


def viewed(value: Value) -> Value:
    """The tensor that this one only rearranges, or else itself."""
    while is_view(value) and sources(value):
        (value,) = sources(value)
    return value


def is_foldable(value: Value) -> bool:
    """Whether it is a scale or a shift by constants, which a converter may move into a neighbouring product."""
    return isinstance(value.op, ir.Add | ir.Sub | ir.Mul | ir.Div | ir.Neg | BatchNorm) and len(sources(value)) == 1


class Wiring:
    def __init__(self, values: Sequence[Value], iterations: Mapping[Value, tuple[int, ...]]) -> None:
        self.values, self.iterations = values, iterations
        self.positions = {value: at for at, value in enumerate(values)}
        self.fingerprints = {value: found for value in values if (found := Fingerprint.of(value))}
        self.readers: defaultdict[Value, list[Value]] = defaultdict(list)
        pending, seen = list(values), set(values)
        for value in pending:  # the tensors between those that can be watched are part of the wiring too
            for x in dict.fromkeys(sources(value)):
                self.readers[x].append(value)
                if x not in seen:
                    seen.add(x)
                    pending.append(x)
        self.products: dict[Value, list[Value]] = {}
        """The nearest products by weights from which each tensor follows, the latest last."""
        for value in values:
            earlier = {product for x in sources(value) for product in self.products.get(x, ())}
            nearest = [value] if value in self.fingerprints else sorted(earlier, key=self.positions.__getitem__)
            self.products[value] = nearest[-_MOST_PRODUCTS:]
        self.taken: set[Value] = set()
        self.marks: dict[Value, int] = {}
        """A paired tensor has the same mark as its twin. Its views go by that mark too."""

    def is_free(self, value: Value) -> bool:
        return value in self.positions and value not in self.taken

    def paired_sources(self, value: Value) -> frozenset[int] | None:
        """The marks of the nearest paired tensors from which this one is computed; None if they are far away."""
        marks, pending = set(), list(dict.fromkeys(map(viewed, sources(value))))
        for x in pending:
            if x in self.marks:
                marks.add(self.marks[x])
            elif len(pending) > _FARTHEST:
                return None
            else:
                pending += [source for source in dict.fromkeys(map(viewed, sources(x))) if source not in pending]
        return frozenset(marks)

    def reads_only_paired(self, value: Value) -> bool:
        return all(viewed(x) in self.marks for x in sources(value))

    def free_after(self, start: Value) -> Iterator[Value]:
        """The unpaired tensors that follow from this one with no other paired tensor between."""
        pending = [start]
        for value in pending:
            for reader in self.readers[value]:
                if reader not in pending and (is_view(reader) or reader not in self.marks):
                    if len(pending) < _FARTHEST or viewed(value) is start:
                        pending.append(reader)
                    if self.is_free(reader):
                        yield reader

    def with_foldable(self, product: Value) -> list[Value]:
        """A product, and the scales and shifts that alone follow it."""
        run, value = [product], product
        while len(self.readers[value]) == 1:
            (value,) = self.readers[value]
            if is_foldable(value):
                run.append(value)
            elif not is_view(value):
                break
        return [value for value in run if value in self.positions]
