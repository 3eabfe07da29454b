"""ONNX Runtime's attention operators and rotary positions."""

import math

from netkiln import ir
from netkiln.errors import UnsupportedError
from netkiln.formats.onnx.rows.microsoft import needed, padded, plus, refuse_attributes, refuse_inputs
from netkiln.formats.onnx.rows.quantization import MICROSOFT, read_integer_product
from netkiln.formats.onnx.table import Source, reads
from netkiln.ir import F32, I64, Dim, Value, dims
from netkiln.ops.attention import Attention, RotaryEmbedding, merge_heads, split_heads
from netkiln.ops.normalization import RmsNorm
from netkiln.ops.shapes import split


def _attend(op: Attention, q: Value, k: Value, v: Value, mask: Value | None) -> Value:
    """A scale of 0 stands for the default, which may depend on a symbolic head size."""
    if not op.scale and isinstance(size := q.shape[3], int):
        op = op.replace(scale=1 / math.sqrt(size))
    elif not op.scale:
        op, q = op.replace(scale=1.0), q / ir.sqrt(ir.constant(size, F32)).astype(q.dtype)
    return merge_heads(op(q, k, v, mask))


def _kept_keys(mask: Value, batch: Dim, length: Dim) -> Value:
    """Each form of a padding mask as bools of rank 4. A vector holds lengths, or ends and then starts."""
    if mask.rank in (2, 3):
        return (mask > 0).unsqueeze(*range(1, 5 - mask.rank))
    if mask.rank != 1:
        raise UnsupportedError(f"the mask {mask.type} is not supported")
    known = isinstance(surplus := mask.size - batch, int)
    if known and surplus not in (0, batch):
        raise UnsupportedError(f"the mask {mask.type} is not supported for a batch of {batch}")
    ir.require_equal(surplus * (surplus - batch), 0, "the mask must have one or two numbers for each item")
    bounds = ir.concat([mask.astype(I64), ir.full([batch], 0, I64)])[: 2 * batch].reshape(2, batch, 1, 1, 1)
    return (ir.iota(length) < bounds[0]) & (ir.iota(length) >= bounds[1])


def _padded_attention(node: Source, q: Value, k: Value, v: Value, mask: Value | None, bias: Value | None) -> Value:
    if mask is not None:
        fill = ir.constant(node.attr("mask_filter_value", -10000.0), q.dtype)
        bias = plus(ir.where(_kept_keys(mask, q.shape[0], k.shape[2]), 0, fill), bias)
    offset = k.shape[2] - q.shape[2] if node.attr("unidirectional", 0) else None
    return _attend(Attention(node.attr("scale", 0.0), offset), q, k, v, bias)


def _self_attention(
    node: Source, projected: Value, mask: Value | None, past: Value | None, bias: Value | None = None
) -> tuple[Value, Value]:
    refuse_attributes(node, do_rotary=0, past_present_share_buffer=0)
    sizes = node.attr("qkv_hidden_sizes", ()) or [projected.shape[2] // 3] * 3
    q, k, v = (split_heads(x, node.attr("num_heads")) for x in split(projected, sizes, 2))
    if past is not None:
        k, v = ir.concat([past[0], k], 2), ir.concat([past[1], v], 2)
    y = _padded_attention(node, q, k, v, mask, bias)
    return y, ir.stack([k, v]) if node.wants(1) else y


@reads("Attention", domain=MICROSOFT)
def read_attention(node: Source, x: Value, weights: Value, *optional: Value | None) -> tuple[Value, Value]:
    bias, mask, past, score_bias, past_length = padded(optional, 5)
    refuse_inputs(past_sequence_length=past_length)
    return _self_attention(node, plus(x @ weights, bias), mask, past, score_bias)


@reads("QAttention", domain=MICROSOFT)
def read_quantized_attention(
    node: Source, x: Value, weights: Value, bias: Value, x_scale: Value, w_scale: Value, *optional: Value | None
) -> tuple[Value, Value]:
    mask, x_zero, w_zero, past = padded(optional, 4)
    sums = read_integer_product(node, x, weights, x_zero, w_zero)
    projected = (sums.astype(F32) * (x_scale.astype(F32) * w_scale.astype(F32))).astype(bias.dtype) + bias
    return _self_attention(node, projected, mask, past)


@reads("MultiHeadAttention", domain=MICROSOFT)
def read_multi_head_attention(node: Source, q: Value, *optional: Value | None) -> tuple[Value, Value, Value]:
    k, v, bias, mask, score_bias, past_k, past_v, past_length, indirection = padded(optional, 9)
    refuse_inputs(past_sequence_length=past_length, cache_indirection=indirection)
    if node.wants(3):
        raise UnsupportedError('the output "qk" is not supported')
    heads = node.attr("num_heads")
    if q.rank == 5:
        q, k, v = _unpacked(q, 3)
    elif k is not None and k.rank == 5:
        k, v = _unpacked(k, 2)
    k, v = needed(key=k, value=v)
    if bias is not None:
        width = q.shape[2]
        q = q + bias[:width]
        if k.rank == 3:  # keys that are already split into heads come from a cache, and have had theirs
            k, v = k + bias[width : 2 * width], v + bias[2 * width :]
    q, k, v = (split_heads(x, heads) if x.rank == 3 else x for x in (q, k, v))
    if node.attr("unidirectional", 0):
        message = '"unidirectional" is supported only with one query, or with a new key for each query'
        ir.require_equal((q.shape[2] - 1) * (k.shape[2] - q.shape[2]), 0, message)
    if past_k is not None:
        k, v = ir.concat([past_k, k], 2), ir.concat([*needed(past_value=past_v), v], 2)
    return _padded_attention(node, q, k, v, mask, score_bias), k, v


def _unpacked(x: Value, count: int) -> list[Value]:
    """[batch, positions, heads, count, size] as that many tensors of [batch, positions, heads * size]."""
    return [part.reshape(*x.shape[:2], x.shape[2] * x.shape[4]) for part in split(x, [1] * count, 3)]


def _rotated(x: Value, positions: Value, cos: Value, sin: Value, interleaved: int) -> Value:
    """x is [batch, heads, positions, size], and the positions are [batch or 1, positions]."""
    ir.require(positions >= 0, "a position is negative")
    return RotaryEmbedding(bool(interleaved))(x, *(ir.take(table, positions).unsqueeze(1) for table in (cos, sin)))


@reads("RotaryEmbedding", domain=MICROSOFT)
def read_rotary_embedding(node: Source, x: Value, positions: Value, cos: Value, sin: Value) -> Value:
    refuse_attributes(node, is_packed_batching=0)
    if width := node.attr("rotary_embedding_dim", 0):
        cos, sin = cos[:, : width // 2], sin[:, : width // 2]
    y = x if x.rank == 4 else split_heads(x, node.attr("num_heads", 0) or int(x.shape[2] // (2 * cos.shape[1])))
    if positions.rank < 2:  # the first position
        positions = (positions.reshape() + ir.iota(y.shape[2])).unsqueeze(0)
    y = _rotated(y, positions, cos, sin, node.attr("interleaved", 0))
    return y if x.rank == 4 else merge_heads(y)


def _appended(past: Value | None, new: Value, starts: Value, length: Dim) -> Value:
    """A cache of this length: each item's first `starts` rows of the past, then its new rows, then zeros."""
    batch, heads, count, size = new.shape
    places = ir.iota(length) - starts.reshape(batch, 1, 1)
    rows = ir.iota(batch * heads).reshape(batch, heads, 1) * count + ir.minimum(ir.maximum(places, 0), count - 1)
    places = places.unsqueeze(3)
    fresh = ir.where(places < count, ir.take(new.reshape(batch * heads * count, size), rows), 0)
    return ir.where(places < 0, 0 if past is None else ir.pad(past, [(0, length - past.shape[2]), (0, 0)]), fresh)


@reads("GroupQueryAttention", domain=MICROSOFT)
def read_group_query_attention(node: Source, q: Value, *optional: Value | None) -> tuple[Value, Value, Value]:
    k, v, past_k, past_v, last, total, cos, sin, positions, bias, sinks, *rare = padded(optional, 16)
    k_scale, v_scale, q_gain, k_gain, query_lengths = rare
    refuse_inputs(k_scale=k_scale, v_scale=v_scale, query_seqlens=query_lengths)
    refuse_attributes(node, qk_output=0, sliding_window_cache=0, k_quant_type="NONE", v_quant_type="NONE")
    last, total = needed(seqlens_k=last, total_sequence_length=total)
    heads, shared_heads, (batch, count, _) = node.attr("num_heads"), node.attr("kv_num_heads"), q.shape
    if k is None or v is None:
        q, k, v = split(split_heads(q, heads + 2 * shared_heads), [heads, shared_heads, shared_heads], 1)
    else:
        q, k, v = split_heads(q, heads), split_heads(k, shared_heads), split_heads(v, shared_heads)
    ir.require_equal(k.shape[2], count, "{0} keys with {1} queries are not supported")
    q, k = _normalised(node, q, q_gain, "q"), _normalised(node, k, k_gain, "k")

    # A step as long as the whole sequence is a first prompt, in which shorter items are padded on the right.
    total_length, past_length = ir.size_of(total), 0 if past_k is None else past_k.shape[2]
    length, lengths = dims.maximum(total_length, past_length), last.astype(I64).reshape(batch, 1) + 1
    is_first = ir.equal(total.reshape(), count)
    starts = ir.where(is_first, 0, lengths - count)
    fits = (starts >= 0) & (starts <= past_length) & (starts + count <= length) & (lengths <= length)
    ir.require(fits, '"seqlens_k" and "total_sequence_length" do not suit the cache and the queries')
    own_places = starts + ir.iota(count)
    if node.attr("do_rotary", 0):
        (cos, sin), interleaved = needed(cos_cache=cos, sin_cache=sin), node.attr("rotary_interleaved", 0)
        # A first prompt counts on from the first of the positions given, and ignores the rest.
        places = own_places if positions is None else ir.where(is_first, positions[0, 0] + own_places, positions)
        q, k = (_rotated(x, places, cos, sin, interleaved) for x in (q, k))
    keys, values = _appended(past_k, k, starts, length), _appended(past_v, v, starts, length)

    op = Attention(node.attr("scale", 0.0), softcap=node.attr("softcap", 0.0))
    mask = ir.iota(length) < lengths.reshape(batch, 1, 1, 1)
    if node.attr("causal", 1):
        op, behind = op.replace(causal_offset=length - count), own_places.reshape(batch, 1, count, 1) - ir.iota(length)
        window = node.attr("local_window_size", -1)
        mask = (behind >= 0) & (behind < window) if window >= 0 else behind >= 0
    if bias is not None:
        mask = ir.where(mask, ir.pad(bias[..., :length], [(0, dims.maximum(length - bias.shape[3], 0))]), -math.inf)
    if sinks is None and node.attr("smooth_softmax", 0) != 1:
        return _attend(op, q, keys, values, mask), keys, values
    return _attend_with_sinks(op, q, keys, values, mask, sinks), keys, values


def _normalised(node: Source, x: Value, gain: Value | None, letter: str) -> Value:
    epsilon = node.attr(f"{letter}_norm_epsilon", node.attr("qk_norm_epsilon", 1e-6))
    return x if gain is None else RmsNorm((3,), epsilon)(x, gain)


def _attend_with_sinks(op: Attention, q: Value, k: Value, v: Value, mask: Value, sinks: Value | None) -> Value:
    """A sink is one more key, with a fixed score for each head and a value of zeros."""
    if mask.dtype == ir.BOOL:
        mask = ir.where(mask, ir.constant(0, q.dtype), -math.inf)
    scores = ir.constant(0, q.dtype) if sinks is None else sinks.reshape(-1, 1, 1)
    mask = ir.concat([scores.broadcast_to((*q.shape[:3], 1)), mask.broadcast_to((*q.shape[:3], k.shape[2]))], 3)
    k, v = (ir.pad(x, [(1, 0), (0, 0)]) for x in (k, v))
    return _attend(op.replace(causal_offset=None), q, k, v, mask)
