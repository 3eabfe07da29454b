"""What operators require of sizes and data. What cannot be proved as the graph is built is checked when it runs."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal

from netkiln.errors import AssumptionError, InputError, ModelError
from netkiln.ir import dims
from netkiln.ir.dims import Applied, Dim
from netkiln.ir.dtypes import BOOL, Array
from netkiln.ir.op import Primitive
from netkiln.ir.types import Shape, Type, show_shape
from netkiln.ir.value import Value


class Check(Primitive):
    """A relation between two dims. In the message, {0} and {1} stand for their values."""

    left: Dim
    relation: Literal["==", "<=", "broadcast"]
    right: Dim
    message: str
    assumed: bool = False
    """Whether a failure only means that this build of the model does not suit the inputs."""

    has_effect = True

    def verdict(self) -> bool | None:
        """Whether the relation holds, or None if that depends on the symbols."""
        a, b = self.left, self.right
        if self.relation == "<=":
            return True if dims.proves_at_most(a, b) else False if dims.proves_at_most(b + 1, a) else None
        if a == b or (self.relation == "broadcast" and 1 in (a, b)):
            return True
        differ = dims.low(a - b) > 0 or dims.high(a - b) < 0
        if self.relation == "broadcast":
            if any(isinstance(x, Applied) and x.function == "broadcast" and y in x.args for x, y in ((a, b), (b, a))):
                return True  # checked when the broadcast size was formed
            differ = differ and not any(map(_may_be_one, (a, b)))
        return False if differ else None

    def describe(self) -> str:
        return self.message.replace("{0}", str(self.left)).replace("{1}", str(self.right))


class Require(Primitive):
    """Stops the run with the message unless every element of a bool tensor is true."""

    message: str
    assumed: bool = False

    dtypes = frozenset([BOOL])
    has_effect = True

    def infer(self, holds: Value) -> list[Type]:
        return []

    def evaluate(self, holds: Array) -> tuple[()]:
        if not holds.all():
            raise (AssumptionError if self.assumed else InputError)(self.message)
        return ()


def require(holds: Value, message: str) -> None:
    Require(message).apply(holds)


def require_equal(a: Dim, b: Dim, message: str) -> Dim:
    """The size that both must have."""
    if a != b:
        Check(a, "==", b, message).apply()
    return b if isinstance(b, int) else a


def require_at_most(a: Dim, b: Dim, message: str) -> None:
    if not dims.proves_at_most(a, b):
        Check(a, "<=", b, message).apply()


def require_sizes(shape: Shape) -> None:
    for size in shape:
        require_at_most(0, size, "a size of {1} is negative")


def require_same_dtype(name: str, *values: Value | None) -> None:
    if len({value.dtype for value in values if value is not None}) > 1:
        present = [value for value in values if value is not None]
        raise ModelError(f"{name} needs one element type, but has {' and '.join(str(x.type) for x in present)}")


def normal_axis(axis: int, rank: int) -> int:
    if not -rank <= axis < rank:
        raise ModelError(f"axis {axis} is out of range for rank {rank}")
    return int(axis) % rank


def _may_be_one(dim: Dim) -> bool:
    return dims.low(dim) <= 1 <= dims.high(dim)


def _is_capped(capped: Dim, size: Dim) -> bool:
    """Whether `capped` is min(size, c) with c > 1, so that neither is 1 without the other."""
    if not isinstance(capped, Applied) or capped.function != "min" or size not in capped.args:
        return False
    return all(arg == size or dims.low(arg) > 1 for arg in capped.args)


def _is_floored(floored: Dim, size: Dim) -> bool:
    """Whether `floored` is max(size, 0), as a crop's size is beside a convolution's. No tensor has a size below 0."""
    if dims.low(size) >= 0:
        return False
    return dims.proves_at_most(size, floored) and dims.proves_at_most(floored, dims.maximum(size, 0))


def broadcast_shapes(*shapes: Sequence[Dim]) -> Shape:
    """NumPy's broadcast of the shapes."""
    if shapes and shapes.count(shapes[0]) == len(shapes):
        return tuple(shapes[0])
    rank = max(map(len, shapes), default=0)
    result: list[Dim] = [1] * rank
    for shape in shapes:
        for axis, size in enumerate(shape, rank - len(shape)):
            known = result[axis]
            if size in (1, known) or known == 1:
                result[axis] = size if known == 1 else known
                continue
            shown = " and ".join(show_shape(tuple(shape)) for shape in shapes)
            result[axis] = _broadcast(known, size, f"the shapes {shown} do not broadcast: sizes {{0}} and {{1}} meet")
    return tuple(result)


def _broadcast(a: Dim, b: Dim, message: str) -> Dim:
    for derived, plain in ((a, b), (b, a)):
        if _is_capped(derived, plain) or _is_floored(derived, plain):
            require_equal(a, b, message)
            return plain
    Check(a, "broadcast", b, message).apply()
    return dims.broadcast(a, b)
