"""Rounds a layer's weights so that its outputs change little on the calibration data.

The weights of an output are rounded one after another, and each first takes over what it can of the error that the
earlier ones left, by how their inputs correlate. This is Babai's nearest plane, as in GPTQ.
"""

from __future__ import annotations

import numpy as np

from netkiln.ir import F32, I8, Array
from netkiln.ops.convolution import Conv
from netkiln.quantize.layers import Layer
from netkiln.quantize.sketches import Patches

_DAMPING = 0.003
_MEAN_SHARE = 0.01
"""A corrected mean still counts this much, since the mean of other data will differ a little."""
_DOUBT = 0.1
"""More damping, times the size of a block over the number of patches: few patches show chance correlations."""


def as_matrices(layer: Layer, weights: Array) -> Array:
    """The weights of a convolution or a matrix product as [groups, outputs, depth]."""
    if isinstance(op := layer.node.op, Conv):
        return weights.reshape(op.groups, len(weights) // op.groups, -1)
    return weights.T[None]


def compensating_offsets(layer: Layer, steps: Array, most: int, patches: Patches, corrected: bool) -> Array:
    """What to add to each nearest integer. `steps` is the weights over their scales.

    `corrected` says that the bias will make up for the mean error.
    """
    matrices = as_matrices(layer, steps)
    # From here on the arrays are [groups, blocks, block, outputs].
    wanted = np.ascontiguousarray(np.moveaxis(patches.in_blocks(matrices), 1, -1), F32)
    products = _products(patches, corrected)
    # The weights of the liveliest inputs are rounded first, while there are most others to make up for them.
    order = np.argsort(np.diagonal(products, axis1=2, axis2=3), axis=2, kind="stable")[..., None]
    products = np.take_along_axis(np.take_along_axis(products, order, 2), order.swapaxes(2, 3), 3)
    wanted = np.take_along_axis(wanted, order, 2)
    nearest = np.clip(np.rint(wanted), -most, most)
    shares = _shares(products, patches.count)
    codes, errors = nearest.copy(), np.zeros_like(wanted)
    for at in reversed(range(patches.block)):
        taken_over = (shares[:, :, at, None, at + 1 :] @ errors[:, :, at + 1 :])[:, :, 0]
        moved = np.clip(np.rint(wanted[:, :, at] + taken_over), -most, most)
        # The largest weight keeps its code, so that the scale can be told from the rounded weights.
        codes[:, :, at] = np.where(np.abs(nearest[:, :, at]) == most, nearest[:, :, at], moved)
        errors[:, :, at] = wanted[:, :, at] - codes[:, :, at]
    offsets = np.take_along_axis(codes - nearest, np.argsort(order, axis=2), 2)
    offsets = np.moveaxis(offsets, -1, 1).reshape(*matrices.shape[:2], -1)[..., : patches.depth]
    offsets = np.clip(offsets, -127, 127).astype(I8)
    return np.asarray(offsets[0].T if layer.is_matrix else offsets.reshape(steps.shape))


def _products(patches: Patches, corrected: bool) -> Array:
    """For each block, the matrix whose quadratic form in the weights' errors is the output's squared error."""
    means = patches.in_blocks(patches.means())
    with np.errstate(all="ignore"):
        products = patches.covariances() + (_MEAN_SHARE if corrected else 1) * means[..., None] * means[..., None, :]
    products[~np.isfinite(products).all((2, 3))] = 0
    return np.asarray(products)


def _shares(products: Array, count: int) -> Array:
    """[..., i, j] is how much of weight j's error weight i should take over, for j > i."""
    size = products.shape[-1]
    level = np.trace(products, axis1=2, axis2=3)[..., None, None] / size
    damping = _DAMPING + _DOUBT * size / count
    lower = np.linalg.cholesky(products / np.where(level > 0, level, 1) + damping * np.eye(size))
    upper = lower.swapaxes(2, 3)
    return np.ascontiguousarray(upper / np.diagonal(upper, axis1=2, axis2=3)[..., None], F32)


def mean_error(layer: Layer, lost: Array, patches: Patches) -> Array:
    """What each output channel lacks on average, over the patches, when the weights lack `lost`."""
    return np.asarray(as_matrices(layer, lost) @ patches.means()[..., None].astype(F32)).reshape(-1)
