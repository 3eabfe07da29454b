"""Resizing, one axis at a time: each output element is a weighted sum of a few gathered neighbours."""

from fractions import Fraction
from typing import Literal

import numpy as np

from netkiln import ir
from netkiln.errors import ModelError
from netkiln.ir import Dim, Value, dims
from netkiln.ops.shapes import along

Interpolation = Literal["nearest", "linear", "cubic"]
Coordinates = Literal[
    "half_pixel",
    "half_pixel_symmetric",
    "pytorch_half_pixel",
    "align_corners",
    "asymmetric",
    "tf_half_pixel_for_nn",
    "tf_crop_and_resize",
]


def scaled_size(size: Dim, scale: Value) -> Dim:
    """floor(size * scale) in float32, for a scalar scale. A constant simple fraction gives a formula."""
    factor = ir.scalar_of(scale)
    if factor is not None:
        if not 0 < factor < dims.MAX_SYMBOL:
            raise ModelError(f"a scale of {factor} is out of range")
        fraction = Fraction(factor).limit_denominator(1024)
        # Within these bounds a float32 product that should be whole never rounds to less.
        if isinstance(size, ir.Expr) and -(2**-25) <= (Fraction(factor) - fraction) / factor <= 2**-23:
            return size * fraction.numerator // fraction.denominator
    return ir.size_of(scale.astype(ir.F32) * size)


def cubic_weight(distance: Value, a: float) -> Value:
    """Keys' cubic kernel, at a distance that is not negative."""
    near = ((a + 2) * distance - (a + 3)) * distance * distance + 1
    far = a * (((distance - 5) * distance + 8) * distance - 4)
    return ir.where(distance <= 1, near, ir.where(distance < 2, far, 0))


def clamp_index(index: Value, size: Dim) -> Value:
    return ir.minimum(ir.maximum(index, 0), size - 1)


def rounded_to(x: Value, dtype: ir.DType) -> Value:
    """Interpolated floats back in an image's own type: integers round and saturate."""
    if dtype in ir.INTEGERS:
        least, most = ir.dtypes.limits(dtype)
        x = ir.minimum(ir.maximum(ir.round_even(x), float(least)), float(most))
    return x.astype(dtype)


def as_float(x: Value) -> Value:
    """The values in a float type that is wide enough to interpolate them."""
    return x.astype(ir.dtypes.working_type(x.dtype) if x.dtype in ir.FLOATS else np.result_type(x.dtype, ir.F32))


class Resize(ir.Op):
    """Resamples `axes` to `sizes`. The modes are ONNX's, which cover those of the other formats.

    `scales` has a float for each of the axes; without it, a scale is the new size over the old.
    `region` has each axis' start and then each one's end, as shares of its length, for "tf_crop_and_resize".
    """

    axes: tuple[int, ...]
    sizes: tuple[Dim, ...]
    mode: Interpolation = "nearest"
    coordinates: Coordinates = "half_pixel"
    rounding: Literal["round_prefer_floor", "round_prefer_ceil", "floor", "ceil", "ceil_to_shrink"] = (
        "round_prefer_floor"
    )
    cubic_a: float = -0.75
    exclude_outside: bool = False
    antialias: bool = False
    extrapolation: float = 0.0

    def expand(self, x: Value, scales: Value | None = None, region: Value | None = None) -> Value:
        if len(self.sizes) != len(self.axes) or len(x.axes(self.axes)) != len(self.axes):
            raise ModelError(f"the axes {list(self.axes)} cannot be resized to {ir.show_shape(self.sizes)}")
        y, inside = x if self.mode == "nearest" else as_float(x), None
        # The last axis goes first, so that the gathers on the larger results move whole rows.
        for at, axis in sorted(enumerate(map(x.axis, self.axes)), key=lambda item: -item[1]):
            old, new, scale = x.shape[axis], self.sizes[at], None if scales is None else scales[at]
            if self.coordinates == "tf_crop_and_resize":
                bounds = ir.constant([0.0, 1.0]) if region is None else as_float(region)[at :: len(self.axes)]
                position = _cropped_positions(old, new, bounds[0], bounds[1])
                within = along(axis, x.rank, (position >= 0) & (position <= old - 1))
                inside = within if inside is None else inside & within
            elif (
                new == old
                and self.coordinates != "tf_half_pixel_for_nn"
                and (scale is None or ir.scalar_of(scale) == 1)
            ):
                continue  # its weights of 0 would turn an infinity into NaN
            else:
                position = self._positions(old, new, scale)
            y = self._resample(y, axis, position, ir.constant(new, ir.F64) / old if scale is None else scale)
        y = y if inside is None else ir.where(inside, y, ir.constant(self.extrapolation, y.dtype))
        return y if self.mode == "nearest" else rounded_to(y, x.dtype)

    def _positions(self, old: Dim, new: Dim, scale: Value | None) -> Value:
        """Where each output element lies among the input's."""
        index = ir.iota(new).astype(ir.F64 if scale is None else scale.dtype)
        if self.coordinates == "align_corners":
            return index.astype(ir.F64) * (old - 1) / dims.maximum(new - 1, 1)
        centre = index if self.coordinates == "asymmetric" else index + 0.5
        position = centre * old / new if scale is None else centre / scale
        if self.coordinates in ("asymmetric", "tf_half_pixel_for_nn"):
            return position
        if self.coordinates == "half_pixel_symmetric" and scale is not None:
            position = position + (old - new / scale) / 2
        if self.coordinates == "pytorch_half_pixel":
            return (position - 0.5) * dims.is_less(1, new)
        return position - 0.5

    def _resample(self, x: Value, axis: int, position: Value, scale: Value) -> Value:
        size = x.shape[axis]

        def at(index: Value) -> Value:
            return ir.take(x, clamp_index(index.astype(ir.I64), size), axis)

        if self.mode == "nearest" and self.rounding == "ceil_to_shrink":
            return at(ir.where(scale < 1, ir.ceil(position), ir.floor(position)))
        if self.mode == "nearest":
            shift = {"round_prefer_floor": -0.5, "round_prefer_ceil": 0.5}.get(self.rounding, 0)
            return at((ir.ceil if self.rounding in ("ceil", "round_prefer_floor") else ir.floor)(position + shift))
        if self.mode == "linear" and not self.antialias:
            position = clamp_index(position, size)
            share = along(axis, x.rank, (position - ir.floor(position)).astype(x.dtype))
            return at(ir.floor(position)) * (1 - share) + at(ir.ceil(position)) * share
        radius = 1 if self.mode == "linear" else 2
        narrowing = ir.minimum(scale, 1).astype(position.dtype) if self.antialias else ir.constant(1, position.dtype)
        reach = ir.size_of(ir.ceil(radius / narrowing))
        taps = ir.floor(position) + (ir.iota(2 * reach) + (1 - reach)).astype(position.dtype)[:, None]
        distance = abs(taps - position) * narrowing
        weights = ir.maximum(1 - distance, 0) if self.mode == "linear" else cubic_weight(distance, self.cubic_a)
        if self.exclude_outside:
            weights = ir.where((taps >= 0) & (taps < size), weights, 0)
        total = weights.sum(0)
        weights = weights / ir.where(ir.equal(total, 0), 1, total)
        return (at(taps) * weights.astype(x.dtype).unsqueeze(*range(2, x.rank + 1 - axis))).sum(axis)


def _cropped_positions(old: Dim, new: Dim, start: Value, end: Value) -> Value:
    """In the region's own type, whose rounding decides what lies on an edge or half-way between two elements."""
    steps = ir.iota(new).astype(start.dtype) + 0.5 * ir.constant(dims.is_equal(new, 1), start.dtype)
    return start * (old - 1) + steps * (end - start) * (old - 1) / dims.maximum(new - 1, 1)
