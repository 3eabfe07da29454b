"""Replaces denormal operands of products by zero, as docs/numerics.md promises. Some CPUs are very slow on them."""

from __future__ import annotations

import numpy as np

from netkiln import ir
from netkiln.ir import Array, Value
from netkiln.ir.maps import Unary

LEAST_NORMAL = 2.0**-126
_FLUSHED_AT_ONCE = 1 << 16


class _FlushedWeights(Unary, abstract=True):
    """Only ever evaluated at compile time, where a `where` would make three more arrays as large as the weights."""

    def evaluate(self, *arrays: Array) -> Array:
        (weights,) = arrays
        flushed = weights
        for start in range(0, len(weights), _FLUSHED_AT_ONCE):
            part = weights[start : start + _FLUSHED_AT_ONCE]
            is_tiny = np.abs(part) < LEAST_NORMAL
            if is_tiny.any() and part[is_tiny].any():
                flushed = weights.copy() if flushed is weights else flushed
                flushed[start : start + _FLUSHED_AT_ONCE][is_tiny] = 0
        return flushed


def flush_denormals(x: Value) -> Value:
    """Float32 with zero in place of each denormal."""
    if x.is_constant:
        return _FlushedWeights()(x.reshape(x.size)).reshape(*x.shape)
    return ir.where(abs(x) < LEAST_NORMAL, 0, x)


def flush_weights(w: Value) -> Value:
    """Constant weights without the denormals that training leaves. Other operands are flushed as they multiply."""
    if not w.is_constant or ir.dtypes.NAMES[w.dtype] not in ("f32", "bf16"):
        return w
    return flush_denormals(w.astype(ir.F32)).astype(w.dtype)
