"""The template for attention, and the layout of its operands."""

from __future__ import annotations

from collections.abc import Sequence

from netkiln import ir
from netkiln.backends.cpu.micro.tile import widest
from netkiln.backends.cpu.templates.settings import Settings
from netkiln.ir import Dim, Value, dims
from netkiln.ops.attention import Attention
from netkiln.plan.regions import Cut, Need, Work
from netkiln.plan.template import Template
from netkiln.plan.views import Strided, strided_view
from netkiln.plan.windows import Axis

KEY_BLOCK = 96
_MAX_HEAD_SIZE = 1024
_QUERIES_WORTH_ROUNDING = 32


class TiledAttention(Template, abstract=True):
    """Attention with an online softmax. Inputs: the sources of the queries, keys, values, mask and gate.

    Queries lie along the lanes, so the softmax needs no horizontal step, and keys and values are read in place.
    The heads that share a key head count as more queries. The result is [batch, queries, heads, value size].
    """

    op: Attention
    batch: Dim
    key_heads: Dim
    sharing: Dim
    queries: Dim
    keys: Dim
    head_size: int
    value_size: int
    views: tuple[Strided, ...]
    """q [B, Hkv, sharing, S, D], k [B, Hkv, T, D], v [B, Hkv, T, Dv] and masks [B, Hkv, T, sharing * S]."""
    causal_offset: Dim | None
    mask_dtype: ir.DType | None
    width: int
    """The queries in a block."""
    few: int
    """With no more queries than this, the lanes run along the head and the keys instead."""
    heads_first: bool = False
    """Whether the result is [batch, heads, queries, value size] instead."""
    in_pairs: bool = False
    """Whether it multiplies in bfloat16. Each word then holds two elements of a key, or one of each of two values."""

    takes_epilogue = False

    @property
    def extents(self) -> tuple[Dim, ...]:
        heads = self.key_heads * self.sharing
        return self.batch, *((heads, self.queries) if self.heads_first else (self.queries, heads)), self.value_size

    @property
    def blocks(self) -> Dim:
        return dims.ceildiv(self.sharing * self.queries, self.width)

    @property
    def work(self) -> Work:
        """Each row is one block of queries of one key head."""
        blocks = self.batch * self.key_heads * self.blocks
        return Work(blocks * (self.keys + 8) * 2 * (self.head_size + self.value_size), Cut(blocks))

    @property
    def result_axes(self) -> Sequence[Axis]:
        return [Axis(self.batch, 0)]

    @property
    def input_needs(self) -> Sequence[Need]:
        return [Need(slot, (Axis(self.batch, view.strides[0]),)) for slot, view in enumerate(self.views)]

    @property
    def scratch_bytes(self) -> int:
        return 4 * self.width * (self.head_size + self.value_size + KEY_BLOCK + 48)

    @property
    def flops(self) -> Dim:
        return 2 * dims.product(self.extents[:-1]) * self.keys * (self.head_size + self.value_size)


def claim_attention(
    op: Attention, q: Value, k: Value, v: Value, *masks: Value, settings: Settings, heads_first: bool
) -> Value | None:
    batch, heads, queries, head_size = q.shape
    _, key_heads, keys, value_size = v.shape
    sharing = dims.divide_exactly(heads, key_heads)
    if q.dtype != ir.F32 or sharing is None or max(dims.high(head_size), dims.high(value_size)) > _MAX_HEAD_SIZE:
        return None
    if not isinstance(head_size, int) or not isinstance(value_size, int):
        return None
    # Rounding the keys and the values is a pass over them, which only many queries pay for.
    has_many_queries = queries == keys != 1 or dims.low(queries) >= _QUERIES_WORTH_ROUNDING
    in_pairs = (
        settings.precision == "bf16" and settings.target.has_fast_bf16 and has_many_queries and head_size % 2 == 0
    )
    if in_pairs:
        k, v = _in_pairs(k, axis=3), _in_pairs(v, axis=2)
    k, v = (x.broadcast_to([batch, key_heads, *x.shape[2:]]) for x in (k, v))
    operands = [strided_view(x) for x in (q.reshape(batch, key_heads, sharing, queries, head_size), k, v)]
    operands += [_mask_view(mask, batch, key_heads, sharing, queries, keys) for mask in masks]
    sources, views = zip(*operands, strict=True)
    sizes = (batch, key_heads, sharing, queries, keys, head_size, value_size)
    width = widest(settings.target) * settings.target.lanes
    mask_dtype = masks[0].dtype if masks else None
    blocking = width, 0 if in_pairs else settings.target.lanes // 2
    template = TiledAttention(op.replace(causal_offset=None), *sizes, views, op.causal_offset, mask_dtype, *blocking)
    y = template.replace(heads_first=heads_first, in_pairs=in_pairs)(*sources)
    return y if heads_first else y.transpose(0, 2, 1, 3)


def _in_pairs(x: Value, axis: int) -> Value:
    """Rounded to bfloat16, with each two neighbours along the axis in one word. An odd one out is paired with 0."""
    pairs = dims.ceildiv(x.shape[axis], 2)
    padded = ir.pad(x, [(0, 2 * pairs - x.shape[axis]), *[(0, 0)] * (x.rank - 1 - axis)])
    bits = ir.Bitcast(ir.U32)(padded.astype(ir.BF16).astype(ir.F32))
    bits = bits.reshape(*x.shape[:axis], pairs, 2, *x.shape[axis + 1 :]).moveaxis(axis + 1, 0)
    return ir.Bitcast(ir.F32)(bits[0] >> 16 | bits[1])


def _mask_view(mask: Value, batch: Dim, key_heads: Dim, sharing: Dim, queries: Dim, keys: Dim) -> tuple[Value, Strided]:
    """The mask with queries last: the same for all of them, or else stored so, once for all layers."""
    while isinstance(mask.op, ir.Broadcast) and mask.node is not None and mask.node.operands[0].rank == 4:
        mask = mask.node.operands[0]
    own_batch, own_heads, own_queries, _ = mask.shape
    heads = (1, 1) if own_heads == 1 else (key_heads, sharing)
    mask = mask.broadcast_to([own_batch, dims.product(heads), own_queries, keys])
    mask = mask.reshape(own_batch, *heads, own_queries, keys)
    shape = [batch, key_heads, keys, sharing * queries]
    if heads[1] == own_queries == 1:
        return strided_view(mask.reshape(own_batch, heads[0], keys, 1).broadcast_to(shape), contiguous=None)
    mask = mask.broadcast_to([own_batch, heads[0], sharing, queries, keys]).transpose(0, 1, 4, 2, 3)
    return strided_view(mask.reshape(own_batch, heads[0], keys, sharing * queries).broadcast_to(shape))
