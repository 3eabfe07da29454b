"""ONNX Runtime's GroupQueryAttention, which also keeps the cache and applies rotary positions."""

import math

from netkiln import ir
from netkiln.formats.caches import UpdateCache
from netkiln.formats.onnx.rows.microsoft import needed, padded, refuse_attributes, refuse_inputs
from netkiln.formats.onnx.rows.microsoft_attention import wide_scores, with_scale
from netkiln.formats.onnx.rows.microsoft_rotary import rotated
from netkiln.formats.onnx.rows.quantization import MICROSOFT
from netkiln.formats.onnx.table import Source, reads
from netkiln.ir import I64, Value, dims
from netkiln.ops.attention import Attention, merge_heads, split_heads
from netkiln.ops.normalization import RmsNorm
from netkiln.ops.shapes import split

_NO_SCORES, _BEFORE_SOFTMAX, _AFTER_SOFTMAX = 0, 1, 2
"""The values of `qk_output`."""


@reads("GroupQueryAttention", domain=MICROSOFT)
def read_group_query_attention(node: Source, q: Value, *optional: Value | None) -> list[Value | None]:
    k, v, past_k, past_v, last, total, cos, sin, positions, bias, sinks, *rare = padded(optional, 16)
    k_scale, v_scale, q_gain, k_gain, query_lengths = rare
    refuse_inputs(k_scale=k_scale, v_scale=v_scale, query_seqlens=query_lengths)
    refuse_attributes(node, sliding_window_cache=0, k_quant_type="NONE", v_quant_type="NONE")
    last, total = needed(seqlens_k=last, total_sequence_length=total)
    heads, shared_heads, (batch, count, _) = node.attr("num_heads"), node.attr("kv_num_heads"), q.shape
    if k is None or v is None:
        q, k, v = split(split_heads(q, heads + 2 * shared_heads), [heads, shared_heads, shared_heads], 1)
    else:
        q, k, v = split_heads(q, heads), split_heads(k, shared_heads), split_heads(v, shared_heads)
    added = k.shape[2]
    if added != count:
        # A layer that reads another's cache brings no keys. Rows of zeros stand in, and never reach the cache.
        ir.require_equal(added * (added - count), 0, "there must be a new key for each query, or none at all")
        k, v = (ir.pad(x, [(0, count - added), (0, 0)]) for x in (k, v))
    q, k = _normalised(node, q, q_gain, "q"), _normalised(node, k, k_gain, "k")

    # A step as long as the whole sequence is a first prompt, in which shorter items are padded on the right.
    total_length, past_length = ir.size_of(total), 0 if past_k is None else past_k.shape[2]
    length, lengths = dims.maximum(total_length, past_length), last.astype(I64).reshape(batch, 1) + 1
    is_first = ir.equal(total.reshape(), count)
    starts = ir.where(is_first, 0, lengths - count)
    cached = starts if added == count else ir.where(ir.equal(ir.constant(added), 0), lengths, starts)
    fits = (starts >= 0) & (cached <= past_length) & (starts + count <= length) & (lengths <= length)
    ir.require(fits, '"seqlens_k" and "total_sequence_length" do not suit the cache and the queries')
    own_places = starts + ir.iota(count)
    if node.attr("do_rotary", 0):
        (cos, sin), interleaved = needed(cos_cache=cos, sin_cache=sin), node.attr("rotary_interleaved", 0)
        # A first prompt counts on from the first of the positions given, and ignores the rest.
        places = own_places if positions is None else ir.where(is_first, positions[0, 0] + own_places, positions)
        q, k = (rotated(x, places, cos, sin, interleaved) for x in (q, k))
    update = UpdateCache(added, total_length)
    keys, values = update(k, cached, past_k), update(v, cached, past_v)

    op, q = with_scale(Attention(node.attr("scale", 0.0), softcap=node.attr("softcap", 0.0)), q)
    if node.attr("causal", 1):
        newest = ir.minimum(own_places, lengths - 1)  # a query that is padding sees no key that is padding
        op, behind = op.replace(causal_offset=length - count), newest.reshape(batch, 1, count, 1) - ir.iota(length)
        window = node.attr("local_window_size", -1)
        seen = (behind >= 0) & (behind < window) if window >= 0 else behind >= 0
    else:
        refuse_attributes(node, local_window_size=-1)
        seen = ir.iota(length) < lengths.reshape(batch, 1, 1, 1)
    mask = seen
    if bias is not None:
        mask = ir.where(mask, ir.pad(bias[..., :length], [(0, dims.maximum(length - bias.shape[3], 0))]), -math.inf)
    k, v = keys, values
    if has_sinks := node.attr("smooth_softmax", 0) == 1 or sinks is not None:
        op, (k, v, mask) = op.replace(causal_offset=None), _with_sinks(q, k, v, mask, sinks)
    outputs: list[Value | None] = [merge_heads(op(q, k, v, mask)), keys, values]

    stage = node.choice("qk_output", _NO_SCORES, _BEFORE_SOFTMAX, _AFTER_SOFTMAX)
    if node.wants(3) and stage != _NO_SCORES:
        scores = wide_scores(op, q, k, mask)
        scores = (op.soften(scores) if stage == _AFTER_SOFTMAX else scores)[..., int(has_sinks) :]
        outputs.append(ir.where(seen, scores, 0)[..., :total_length].astype(q.dtype))
    return outputs


def _normalised(node: Source, x: Value, gain: Value | None, letter: str) -> Value:
    epsilon = node.attr(f"{letter}_norm_epsilon", node.attr("qk_norm_epsilon", 1e-6))
    return x if gain is None else RmsNorm((3,), epsilon)(x, gain)


def _with_sinks(q: Value, k: Value, v: Value, mask: Value, sinks: Value | None) -> tuple[Value, Value, Value]:
    """The keys, values and mask after a sink: one more key, with a fixed score for each head and a value of zeros."""
    if mask.dtype == ir.BOOL:
        mask = ir.where(mask, ir.constant(0, q.dtype), -math.inf)
    scores = ir.constant(0, q.dtype) if sinks is None else sinks.reshape(-1, 1, 1)
    mask = ir.concat([scores.broadcast_to((*q.shape[:3], 1)), mask.broadcast_to((*q.shape[:3], k.shape[2]))], 3)
    k, v = (ir.pad(x, [(1, 0), (0, 0)]) for x in (k, v))
    return k, v, mask
