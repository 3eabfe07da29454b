"""Scaled dot-product attention and rotary positions."""

import math
from typing import Literal

from netkiln import ir
from netkiln.errors import ModelError
from netkiln.ir import BOOL, FLOATS, Dim, Op, TensorType, Value, where
from netkiln.ops.arithmetic import IsNan
from netkiln.ops.normalization import Softmax
from netkiln.ops.shapes import diagonals


def split_heads(x: Value, heads: int) -> Value:
    """[batch, positions, heads * size] as [batch, heads, positions, size]."""
    return x.reshape(*x.shape[:2], heads, x.shape[2] // heads).swapaxes(1, 2)


def merge_heads(x: Value) -> Value:
    """The inverse of `split_heads`."""
    batch, heads, positions, size = x.shape
    return x.swapaxes(1, 2).reshape(batch, positions, heads * size)


def _grouped_product(a: Value, b: Value) -> Value:
    """a @ b, where consecutive heads of a share one head of b."""
    (batch, heads, rows, depth), shared = a.shape, b.shape[1]
    return (a.reshape(batch, shared, heads // (shared or 1) * rows, depth) @ b).reshape(batch, heads, rows, b.shape[3])


class Attention(Op):
    """softmax(scale * q @ k.T + mask) @ v, for q [B, H, S, D], k [B, Hkv, T, D] and v [B, Hkv, T, Dv].

    The mask has rank 4 and broadcasts to [B, H, S, T]. A float one is added, and a bool one keeps where it is true.
    """

    scale: float
    causal_offset: Dim | None = None
    """If given, query i sees key j only when j <= i + causal_offset."""
    softcap: float = 0.0
    """If not 0, the scores become softcap * tanh(scores / softcap) before they are masked."""
    masked_rows: Literal["nan", "zero"] = "nan"
    """What a NaN weight, as in a row that sees no key, becomes."""

    dtypes = FLOATS
    widens = True

    def infer(self, q: Value, k: Value, v: Value, mask: Value | None = None) -> TensorType:
        ir.require_same_dtype(self.name, q, k, v, None if mask is None or mask.dtype == BOOL else mask)
        message = f"the queries {q.type}, keys {k.type} and values {v.type} do not agree"
        if {q.rank, k.rank, v.rank} != {4}:
            raise ModelError(f"{message}: each needs rank 4")
        pairs = [(q.shape[0], k.shape[0]), (q.shape[3], k.shape[3]), (q.shape[1] % (k.shape[1] or 1), 0)]
        for a, b in (*pairs, *zip(k.shape[:3], v.shape[:3], strict=True)):
            ir.require_equal(a, b, message)
        if mask is not None:
            if mask.rank != 4:
                raise ModelError(f"the mask {mask.type} needs rank 4")
            ir.Broadcast((*q.shape[:3], k.shape[2])).infer(mask)
        return TensorType(q.dtype, (*q.shape[:3], v.shape[3]))

    def scores(self, q: Value, k: Value, mask: Value | None = None) -> Value:
        """What goes into the softmax."""
        scores = _grouped_product(q, k.swapaxes(2, 3)) * self.scale
        if self.softcap:
            scores = self.softcap * ir.tanh(scores / self.softcap)
        if mask is not None:
            masked = where(mask, scores, -math.inf) if mask.dtype == BOOL else scores + mask
            scores = masked.reshape(*scores.shape)
        if self.causal_offset is not None:
            scores = where(diagonals(*scores.shape[2:]) <= self.causal_offset, scores, -math.inf)
        return scores

    def weights(self, q: Value, k: Value, mask: Value | None = None) -> Value:
        return self.soften(self.scores(q, k, mask))

    def soften(self, scores: Value) -> Value:
        weights = Softmax((3,))(scores)
        return where(IsNan()(weights), 0, weights) if self.masked_rows == "zero" else weights

    def expand(self, q: Value, k: Value, v: Value, mask: Value | None = None) -> Value:
        self.infer(q, k, v, mask)
        return _grouped_product(self.weights(q, k, mask), v)


class GatedAttention(Op, abstract=True):
    """Attention whose scores become 0 where a bool gate is false, before a float mask is added. It is never stored."""

    attention: Attention

    widens = True

    def infer(self, q: Value, k: Value, v: Value, mask: Value, gate: Value) -> TensorType:
        return self.attention.infer(q, k, v, mask)

    def expand(self, q: Value, k: Value, v: Value, mask: Value, gate: Value) -> Value:
        scores = self.attention.scores(q, k)
        masked = (where(gate, scores, 0) + mask).reshape(*scores.shape)
        return _grouped_product(self.attention.soften(masked), v)


class RotaryEmbedding(Op):
    """Rotates pairs on x's last axis. `cos` and `sin` hold one element a pair and broadcast on the other axes.

    A pair is two neighbours if `interleaved`, or else one from each half. What lies beyond the pairs stays.
    """

    interleaved: bool = False

    dtypes = FLOATS
    widens = True

    def expand(self, x: Value, cos: Value, sin: Value) -> Value:
        ir.require_same_dtype(self.name, x, cos, sin)
        half = cos.shape[cos.axis(-1)]
        ir.require_at_most(2 * half, x.shape[x.axis(-1)], f"{x.type} is too short for {half} rotated pairs")
        if self.interleaved:
            a, b = x[..., : 2 * half : 2], x[..., 1 : 2 * half : 2]
            parts = [ir.stack([a * cos - b * sin, a * sin + b * cos], -1).reshape(*x.shape[:-1], 2 * half)]
        else:
            a, b = x[..., :half], x[..., half : 2 * half]
            parts = [a * cos - b * sin, a * sin + b * cos]
        return ir.concat(parts if x.shape[-1] == 2 * half else [*parts, x[..., 2 * half :]], x.rank - 1)
