"""The templates for attention, and the layout of their operands."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Literal

from netkiln import ir
from netkiln.backends.cpu.micro.tile import MAX_ROWS, widest
from netkiln.backends.cpu.templates.settings import Settings
from netkiln.ir import Dim, Value, dims
from netkiln.ops.attention import Attention
from netkiln.plan.launch import THREADS
from netkiln.plan.masks.limits import Limits, with_limits
from netkiln.plan.regions import Cut, Need, Work
from netkiln.plan.template import Template
from netkiln.plan.views import VIEWS, Strided, strided_view
from netkiln.plan.windows import Axis

KEY_CHUNK = 128
"""The keys that few queries meet at a time. It is fixed, so that the number of threads never changes a sum."""
MOST_LANES = 16
MOST_TOGETHER = 6
"""The most of the few queries that share each load of a key."""

_MAX_HEAD_SIZE = 1024
_QUERIES_WORTH_ROUNDING = 32
_MOST_FEW_QUERIES = 16
_MOST_BUNDLED_QUERIES = 256
_OVERRUN_BYTES = 16 << 10
"""The CPU fetches ahead past the last value, and must not take lines that the next thread is writing."""
_EVEN_BUNDLES_FOR_A_THREAD, _UNEVEN_BUNDLES_FOR_A_THREAD = 6, 24

Role = Literal["queries", "keys", "values", "mask", "gate", "first", "stop", "before", "after"]
"""What an input is. The last four are those of `Limits`."""


class AttentionTemplate(Template, abstract=True):
    """What both kernels know. The heads that share a key head count as more queries, position by position."""

    op: Attention
    batch: Dim
    key_heads: Dim
    sharing: Dim
    positions: Dim
    keys: Dim
    head_size: int
    value_size: int
    roles: tuple[Role, ...]
    element_types: tuple[ir.DType, ...]
    views: tuple[Strided, ...]
    """Queries [B, Hkv, sharing, S, D], keys and values [B, Hkv, T, D], and all else [B, Hkv, T, S * sharing]."""
    causal_offset: Dim | None
    few_positions: int
    """With no more positions than this the queries are *few*, and the lanes run along the head and the keys."""
    outside_replaces: bool = False
    outside_is_hidden: bool = False
    """As in `Limits`."""

    takes_epilogue = False

    @property
    def queries(self) -> Dim:
        """Those of one key head."""
        return self.positions * self.sharing

    @property
    def is_few(self) -> Dim:
        """1 or 0."""
        return dims.is_less(self.positions, self.few_positions + 1) if self.few_positions else 0

    @property
    def chunks(self) -> Dim:
        return dims.ceildiv(self.keys, KEY_CHUNK)

    @property
    def key_dtype(self) -> ir.DType:
        """That of the values too."""
        return self.element_types[self.roles.index("keys")]

    @property
    def partial_size(self) -> int:
        """The floats that one chunk of keys gives one query: the weighted values, the peak and the sum of weights."""
        return padded(self.value_size) + MOST_LANES

    @property
    def _ticks_of_few(self) -> Dim:
        """For each key. Reading it from memory takes about a tick for each byte."""
        return (self.head_size + self.value_size) * (self.key_dtype.itemsize + self.queries // 4)

    @property
    def _scratch_of_few(self) -> int:
        return 4 * MOST_TOGETHER * (KEY_CHUNK + padded(self.head_size) + self.partial_size)

    @property
    def result_axes(self) -> Sequence[Axis]:
        return [Axis(self.batch, 0)]

    @property
    def input_needs(self) -> Sequence[Need]:
        return [Need(slot, (Axis(self.batch, view.strides[0]),)) for slot, view in enumerate(self.views)]

    @property
    def _all_flops(self) -> Dim:
        return 2 * self.batch * self.key_heads * self.queries * self.keys * (self.head_size + self.value_size)


class PartialAttention(AttentionTemplate, abstract=True):
    """What each chunk of keys gives to few queries, so that even one head fills many threads. For many it is empty."""

    @property
    def extents(self) -> tuple[Dim, ...]:
        return self.batch, self.chunks, self.key_heads, self.queries * self.is_few, self.partial_size

    @property
    def work(self) -> Work:
        """Each row is one chunk of one key head. Heads come last, since a state has them side by side in memory."""
        heads = self.batch * self.key_heads
        return Work(heads * self.keys * self._ticks_of_few, Cut(heads * self.chunks))

    @property
    def scratch_bytes(self) -> int:
        return self._scratch_of_few

    @property
    def flops(self) -> Dim:
        return self._all_flops * self.is_few


class TiledAttention(AttentionTemplate, abstract=True):
    """Attention with an online softmax. The result is [batch, positions, heads, value size].

    Many queries lie along the lanes, a *tile* at a time, so the softmax needs no horizontal step.
    """

    width: int = 0
    """The queries in a tile."""
    has_partials: bool = False
    """Whether a last input has the `PartialAttention`. If not, few queries have only one chunk of keys."""
    heads_first: bool = False
    """Whether the result is [batch, heads, positions, value size] instead."""
    in_pairs: bool = False
    """Whether it multiplies in bfloat16. Each word then holds two elements of a key, or one of each of two values."""

    @property
    def extents(self) -> tuple[Dim, ...]:
        heads = self.key_heads * self.sharing
        return self.batch, *((heads, self.positions) if self.heads_first else (self.positions, heads)), self.value_size

    @property
    def key_block(self) -> int:
        """The keys that a tile meets at a time. Their scores must stay in L1."""
        return min(192 if self.width <= 16 else 96, padded(dims.high(self.keys)))

    @property
    def tiles(self) -> Dim:
        return dims.ceildiv(self.queries, self.width)

    @property
    def bundled(self) -> Dim:
        """The tiles in a *bundle*. They take turns at each block of keys, which is then fetched and copied once.

        Bundles are as large as leaves the threads enough to share. No sum depends on them.
        """
        is_even = self.causal_offset is None and not {"first", "stop"} & set(self.roles)
        wanted = THREADS * (_EVEN_BUNDLES_FOR_A_THREAD if is_even else _UNEVEN_BUNDLES_FOR_A_THREAD)
        most = min(_MOST_BUNDLED_QUERIES // self.width, dims.high(self.tiles))
        limit = dims.maximum(dims.minimum(self.batch * self.key_heads * self.tiles // wanted, most), 1)
        equal = dims.ceildiv(self.tiles, dims.ceildiv(self.tiles, limit))
        return dims.maximum(dims.minimum(equal, most), 1)

    @property
    def bundles(self) -> Dim:
        """Those of one key head. Few queries count as one."""
        return dims.select(self.is_few, 1, dims.ceildiv(self.tiles, self.bundled))

    @property
    def work(self) -> Work:
        """Each row is one bundle."""
        heads = self.batch * self.key_heads
        many = self.tiles * (self.keys + 8) * 2 * (self.head_size + self.value_size)
        joining = self.queries * self.chunks * self.partial_size
        few = joining if self.has_partials else (self.keys + 8) * self._ticks_of_few
        return Work(heads * dims.select(self.is_few, few, many), Cut(heads * self.bundles))

    @property
    def input_needs(self) -> Sequence[Need]:
        of_sample = self.chunks * self.key_heads * self.queries * self.is_few * self.partial_size
        partials = [Need(len(self.views), (Axis(self.batch, of_sample),))] if self.has_partials else []
        return [*super().input_needs, *partials]

    @property
    def tile_floats(self) -> int:
        """The scratch of one tile: its queries and its results, then its peaks and its sums of weights."""
        return self.width * (padded(self.head_size) + padded(self.value_size) + 2)

    @property
    def scratch_bytes(self) -> int:
        for_each_key = self.width + copied_stride(self.head_size) + copied_stride(self.value_size)
        many = (self.key_block + MAX_ROWS) * for_each_key + dims.high(self.bundled) * self.tile_floats
        return max(4 * many + min(many, _OVERRUN_BYTES), self._scratch_of_few)

    @property
    def flops(self) -> Dim:
        return self._all_flops * (1 - self.is_few) if self.has_partials else self._all_flops


def padded(size: int) -> int:
    """Rounded up to whole vectors."""
    return size + -size % MOST_LANES


def copied_stride(size: int) -> int:
    """For keys or values in scratch: an odd number of lines, so that the rows meet every set of L1."""
    return padded(size) | MOST_LANES


def claim_attention(
    op: Attention, q: Value, k: Value, v: Value, *masks: Value, settings: Settings, heads_first: bool
) -> Value | None:
    batch, heads, positions, head_size = q.shape
    _, key_heads, keys, value_size = v.shape
    sharing, target = dims.divide_exactly(heads, key_heads), settings.target
    if q.dtype != ir.F32 or sharing is None or max(dims.high(head_size), dims.high(value_size)) > _MAX_HEAD_SIZE:
        return None
    if not isinstance(head_size, int) or not isinstance(value_size, int):
        return None
    # Rounding the keys and the values is a pass over them, which only many queries pay for.
    has_many_queries = positions == keys != 1 or dims.low(positions) >= _QUERIES_WORTH_ROUNDING
    in_pairs = settings.precision == "bf16" and target.has_fast_bf16 and has_many_queries and head_size % 2 == 0
    if in_pairs:
        k, v = _in_pairs(k, axis=3), _in_pairs(v, axis=2)
    elif (narrow_k := _unwidened(k)) is not None and (narrow_v := _unwidened(v)) is not None:
        k, v = narrow_k, narrow_v
    k, v = (x.broadcast_to([batch, key_heads, *x.shape[2:]]) for x in (k, v))
    q = q.reshape(batch, key_heads, sharing, positions, head_size)
    operands: dict[Role, tuple[Value, Strided]] = {
        "queries": strided_view(q),
        "keys": strided_view(k),
        "values": strided_view(v),
    }
    inner_masks, limits = with_limits(masks, positions, keys)
    for role, mask in _by_role(inner_masks, limits).items():
        operands[role] = _mask_view(mask, batch, key_heads, sharing, positions, keys)
    sources, views = zip(*operands.values(), strict=True)

    few_positions = max(min(target.lanes // 2, _MOST_FEW_QUERIES // dims.high(sharing)), 1)
    shared: dict[str, Any] = {
        "op": op.replace(causal_offset=None),
        "batch": batch,
        "key_heads": key_heads,
        "sharing": sharing,
        "positions": positions,
        "keys": keys,
        "head_size": head_size,
        "value_size": value_size,
        "roles": tuple(operands),
        "element_types": tuple(source.dtype for source in sources),
        "views": views,
        "causal_offset": op.causal_offset,
        "few_positions": 0 if in_pairs or dims.low(positions) > few_positions else few_positions,
        "outside_replaces": limits is not None and limits.replaces,
        "outside_is_hidden": limits is not None and limits.is_hidden,
    }
    has_partials = shared["few_positions"] > 0 and keys != positions and dims.high(keys) > KEY_CHUNK
    partials = [PartialAttention(**shared)(*sources)] if has_partials else []
    width = widest(target) * target.lanes
    template = TiledAttention(**shared, width=width, has_partials=has_partials, heads_first=heads_first)
    y = template.replace(in_pairs=in_pairs)(*sources, *partials)
    return y if heads_first else y.transpose(0, 2, 1, 3)


def _by_role(masks: Sequence[Value], limits: Limits | None) -> dict[Role, Value]:
    roles: tuple[Role, ...] = ("mask", "gate")
    found: dict[Role, Value | None] = dict(zip(roles, masks, strict=False))
    if limits is not None:
        found |= {"first": limits.first, "stop": limits.stop, "before": limits.before, "after": limits.after}
    return {role: value for role, value in found.items() if value is not None}


def _unwidened(x: Value) -> Value | None:
    """The same numbers as float16, if that is what they were cast from."""
    if (node := x.node) is None or x.is_constant:
        return None
    if isinstance(node.op, ir.Cast):
        return node.operands[0] if node.operands[0].dtype == ir.F16 else None
    if isinstance(node.op, VIEWS) and (source := _unwidened(node.operands[0])) is not None:
        return node.op(source)
    return None


def _in_pairs(x: Value, axis: int) -> Value:
    """Rounded to bfloat16, with each two neighbours along the axis in one word. An odd one out is paired with 0."""
    pairs = dims.ceildiv(x.shape[axis], 2)
    even = ir.pad(x, [(0, 2 * pairs - x.shape[axis]), *[(0, 0)] * (x.rank - 1 - axis)])
    bits = ir.Bitcast(ir.U32)(even.astype(ir.BF16).astype(ir.F32))
    bits = bits.reshape(*x.shape[:axis], pairs, 2, *x.shape[axis + 1 :]).moveaxis(axis + 1, 0)
    return ir.Bitcast(ir.F32)(bits[0] >> 16 | bits[1])


def _mask_view(
    mask: Value, batch: Dim, key_heads: Dim, sharing: Dim, positions: Dim, keys: Dim
) -> tuple[Value, Strided]:
    """The mask with queries last: the same for all of them, or else stored so, once for all layers."""
    while isinstance(mask.op, ir.Broadcast) and mask.node is not None and mask.node.operands[0].rank == 4:
        mask = mask.node.operands[0]
    own_batch, own_heads, own_positions, own_keys = mask.shape
    heads = (1, 1) if own_heads == 1 else (key_heads, sharing)
    own_keys = 1 if own_keys == 1 else keys
    mask = mask.broadcast_to([own_batch, dims.product(heads), own_positions, own_keys])
    mask = mask.reshape(own_batch, *heads, own_positions, own_keys)
    shape = [batch, key_heads, keys, positions * sharing]
    if heads[1] == own_positions == 1:
        return strided_view(mask.reshape(own_batch, heads[0], own_keys, 1).broadcast_to(shape), contiguous=None)
    mask = mask.broadcast_to([own_batch, heads[0], sharing, positions, own_keys]).transpose(0, 1, 4, 3, 2)
    return strided_view(mask.reshape(own_batch, heads[0], own_keys, positions * sharing).broadcast_to(shape))
