"""graph.quant, which says how a tensor's integers stand for real numbers."""

from dataclasses import dataclass

import numpy as np

from netkiln import ir
from netkiln.errors import ModelError
from netkiln.formats.nnef.rows.elementwise import round_away
from netkiln.formats.nnef.rows.quantized import clamped, levels
from netkiln.formats.nnef.table import Operator, Site
from netkiln.formats.nnef.values import aligned, ranked
from netkiln.ir import F32, Value
from netkiln.ops.quantization import Dequantize


@dataclass(frozen=True)
class Linear:
    """real = (code - zero) * scale."""

    scale: Value
    zero: Value
    bits: int
    signed: bool

    @property
    def dtype(self) -> ir.DType:
        return np.dtype(f"{'i' if self.signed else 'u'}{next(size for size in (1, 2, 4) if self.bits <= 8 * size)}")

    def real(self, codes: Value) -> Value:
        zero = self.zero.constant()
        if self.scale.size == self.zero.size == 1 and zero == ir.dtypes.convert(zero, codes.dtype):
            return Dequantize()(codes, self.scale.reshape(), self.zero.reshape().astype(codes.dtype))
        zero_point, scale = self._spread(codes)
        return (codes.astype(F32) - zero_point) * scale

    def codes(self, real: Value) -> Value:
        zero_point, scale = self._spread(real)
        return clamped(round_away(real.astype(F32) / scale) + zero_point, self.least, self.most).astype(self.dtype)

    def _spread(self, x: Value) -> list[Value]:
        """The parameters broadcast from the left, but a list runs along the first axis that is not 1, as in a bias."""
        axis = next((axis for axis, size in enumerate(x.shape) if size != 1), 0)
        placed = (y.unsqueeze(*range(axis)) if y.rank == 1 else y for y in (self.zero, self.scale))
        parameters = [y.reshape() if y.size == 1 else ranked(y, x.rank) for y in placed]
        if ir.broadcast_shapes(x.shape, *(y.shape for y in parameters)) != x.shape:
            raise ModelError(f"the scales {self.scale.type} and zero points {self.zero.type} do not suit {x.type}")
        return parameters

    @property
    def least(self) -> float:
        return -levels(self.bits) / 2 if self.signed else 0.0

    @property
    def most(self) -> float:
        return self.least + levels(self.bits) - 1


def _by_zero_point(zero_point: Value, scale: Value, bits: int, signed: bool, symmetric: bool = False) -> Linear:
    levels(bits)
    return Linear(scale.astype(F32), zero_point.astype(F32), bits, signed)


def _by_range(min: Value, max: Value, bits: int, signed: bool = False, symmetric: bool = False) -> Linear:
    low, high = aligned(min.astype(F32), max.astype(F32))
    scale = (high - low) / float(levels(bits) - 1 - (signed and symmetric))
    return Linear(scale, -low / scale - float(levels(bits) // 2 - symmetric if signed else 0), bits, signed)


def _by_bounds(site: Site, min: Value, max: Value, bits: int) -> Linear:
    if not site.tract:
        return _by_range(min, max, bits)
    # tract's codes are signed, around a zero point that is a whole number.
    scale = _by_range(min, max, bits).scale
    return Linear(scale, (-(min + max).astype(F32) / 2 / scale).astype(ir.I32).astype(F32), bits, signed=True)


SCHEMES = {
    "zero_point_linear_quantize": Operator.of(_by_zero_point),
    "min_max_linear_quantize": Operator.of(_by_range),
    "linear_quantize": Operator.of(_by_bounds),
}
