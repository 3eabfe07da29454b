"""Recognises one layer in two models by its weights, whatever has been folded into them."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from netkiln import ir
from netkiln.ir import Array, Value
from netkiln.ops.convolution import Conv, ConvTranspose

_CHANNELS = 16
_SAMPLED = 64


@dataclass(frozen=True)
class Fingerprint:
    """A sample of a product's weights."""

    shape: tuple[int, int]
    """The output channels, and the weights of each."""
    directions: Array
    """For some channels, their first weights as a vector of length 1. Folding a scale into a channel keeps this."""

    @classmethod
    def of(cls, value: Value) -> Fingerprint | None:
        if value.node is None or not isinstance(value.op, Conv | ConvTranspose | ir.MatMul):
            return None
        weights = value.node.operands[1]
        if not weights.is_constant or weights.rank < 2 or weights.size == 0:
            return None
        axis = 0 if isinstance(value.op, Conv) else 1 if isinstance(value.op, ConvTranspose) else -1
        channels = np.moveaxis(weights.constant(), axis, 0)
        some = channels[:: -(-len(channels) // _CHANNELS)]
        rows = np.nan_to_num(some.reshape(len(some), -1)[:, :_SAMPLED].astype(np.float64), posinf=0, neginf=0)
        lengths = np.linalg.norm(rows, axis=1, keepdims=True)
        return cls((len(channels), channels[0].size), rows / np.where(lengths == 0, 1, lengths))

    def likeness(self, other: Fingerprint) -> float:
        """1 for the same weights, and little for unrelated ones."""
        used = self.directions.any(axis=1) | other.directions.any(axis=1) if self.shape == other.shape else None
        if used is None or not used.any():
            return 0
        return float(np.abs((self.directions * other.directions).sum(axis=1))[used].mean())


def constants_gap(x: Value, y: Value) -> float:
    """How unlike two nodes' first constants are, from 0 to 1."""
    a, b = _first_constants(x), _first_constants(y)
    return float(np.tanh(np.nan_to_num(np.abs(a - b).sum()))) if a.shape == b.shape else 1


def _first_constants(value: Value) -> Array:
    constants = [x for x in value.node.operands if x.is_constant and x.dtype in ir.ORDERED] if value.node else []
    return np.concatenate([[], *(x.constant().flat[:_SAMPLED].astype(np.float64) for x in constants)])
