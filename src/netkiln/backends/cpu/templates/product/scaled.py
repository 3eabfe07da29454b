"""Folds a squeeze-and-excite block's scale into the pointwise convolution that follows it.

The block multiplies each channel of an image by a number of its own. Scaling the matching row of the weights instead
gives the same product, and a sample has fewer weights than pixels times channels.
"""

from __future__ import annotations

from netkiln import ir
from netkiln.backends.cpu.micro.tile import Tile
from netkiln.backends.cpu.target import Target
from netkiln.backends.cpu.templates import costs
from netkiln.backends.cpu.templates.product.matrices import multiply
from netkiln.backends.cpu.templates.product.plan import Weights
from netkiln.ir import Value
from netkiln.ops.convolution import Conv

_PIXELS_PER_OUTPUT = 2
"""With fewer pixels for each output channel, scaling the weights is no cheaper than scaling the image."""


def split_channel_scale(op: Conv, x: Value, w: Value) -> tuple[Value, Value] | None:
    """The image and the scales [batch, channels] whose product is a channels-last x, if it pays to fold them."""
    is_pointwise = set(w.shape[2:]) == set(op.strides) == {1} and op.groups == 1 and set(op.pads) == {(0, 0)}
    if not is_pointwise or not w.is_constant or x.node is None or not isinstance(x.op, ir.Mul):
        return None
    pixels = ir.dims.product(costs.assumed(size) for size in x.shape[1:-1])
    if ir.dims.low(pixels) < _PIXELS_PER_OUTPUT * int(w.shape[0]):
        return None
    batch, *_, channels = x.shape
    scales_shape = (batch, *[1] * (x.rank - 2), channels)
    for image, scales in (x.node.operands, x.node.operands[::-1]):
        if image.shape == x.shape and scales.shape == scales_shape and not scales.is_constant:
            return image, scales.reshape(batch, channels)
    return None


def convolve_scaled(image: Value, scales: Value, right: Value, tile: Tile, target: Target) -> Value:
    """`right` has the weights as [1, 1, channels, outputs]. Each sample gets a copy of their panels, scaled."""
    weights, (batch, channels) = Weights.of(right, tile), scales.shape
    scaled = weights.packed * scales.reshape(batch, 1, 1, channels, 1, 1)
    return multiply(image, weights._replace(packed=scaled), 1, target).reshape(*image.shape[:-1], weights.columns)
