"""Masks as exporters spell them, held to attention written out in NumPy."""

import math

import numpy as np
import pytest
from support.compiled import assert_agrees, kernel_kinds, launches, trace

import netkiln
from netkiln import ir
from netkiln.ops.attention import Attention, GatedAttention
from netkiln.ops.indexing import ScatterND
from netkiln.ops.shapes import Trilu
from netkiln.reference import evaluate
from netkiln.rewrite import rewrite

LEAST = float(np.finfo(np.float32).min)
WINDOW, CONTEXT = 40, 420
TYPES = {
    "q": ("b", 6, "s", 19),
    "k": ("b", 2, "s", 19),
    "past": ("b", 2, "p", 19),
    "real": (ir.I64, ("b", 1, 1, ir.symbol("p") + ir.symbol("s"))),
}


def added(kept, fill=LEAST):
    return ir.where(kept, ir.constant(0, ir.F32), fill)


def positions(s, p):
    return (ir.iota(s) + p).reshape(1, 1, s, 1), ir.iota(p + s).reshape(1, 1, 1, p + s)


def compared(s, p, real):
    query, key = positions(s, p)
    return [added((key <= query) & (real > 0))]


def windowed(s, p, real):
    query, key = positions(s, p)
    return [(key > query - WINDOW) & (key <= query) & (real > 0)]


def mildly_filled(s, p, real):
    query, key = positions(s, p)
    return [added(query - key >= 0, -1e4) + (1 - real.astype(ir.F32)) * -1e4]


def counted(s, p, real):
    """The positions depend on the data."""
    query, key = positions(s, p)
    newest = ir.minimum(query, real.sum(3, keep_dims=True) - 1)
    return [added((newest - key >= 0) & (newest - key < WINDOW), -math.inf)]


def assigned(s, p, real):
    query, key = positions(s, p)
    shape = (real.shape[0], 1, s, p + s)
    causal = Trilu()(ir.full([s, p + s], LEAST, ir.F32), ir.constant(1)) * (key > query).astype(ir.F32)
    causal = causal.broadcast_to(shape)
    counts = [ir.iota(size).reshape(size, *[1] * (3 - axis)) for axis, size in enumerate(shape)]
    indices = ir.concat([count.broadcast_to(shape).unsqueeze(4) for count in counts], 4)
    return [ScatterND()(causal, indices, ir.where(ir.equal(causal + real.astype(ir.F32), 0), LEAST, causal))]


def joined(s, p, real):
    square = ir.where(ir.iota(s) < (ir.iota(s) + 1).reshape(s, 1), 0, ir.full([s, s], LEAST, ir.F32))
    return [ir.concat([ir.full([s, p], 0, ir.F32), square], 1).reshape(1, 1, s, p + s) + added(real > 0)]


def sliced_constant(s, p, real):
    ones = np.ones((1, 1, CONTEXT, CONTEXT), bool)
    kept = ir.constant(np.tril(ones) & ~np.tril(ones, -WINDOW))[:, :, p : p + s, : p + s]
    ir.require_equal(kept.shape[2], s, "too long")
    ir.require_equal(kept.shape[3], p + s, "too long")
    kept = kept.reshape(1, 1, s, p + s)
    return [added(kept) + (1 - real.astype(ir.F32)) * LEAST, kept]


def with_first_keys(s, p, real):
    """No limits describe it, so the stored mask is searched."""
    query, key = positions(s, p)
    return [added(((key > query - WINDOW) | (key < 4)) & (key <= query) & (real > 0))]


def one_column(s, p, real):
    """Its comparison is with one key's number, which all the keys then share."""
    query, _ = positions(s, p)
    return [added((ir.iota(5) <= query - 3)[..., :1].broadcast_to([1, 1, s, p + s]) & (real > 0))]


def attending(masks_of):
    def function(q, k, past, real):
        keys = ir.concat([past, k], 2)
        masks = masks_of(q.shape[2], past.shape[2], real)
        op = Attention(0.3) if len(masks) == 1 else GatedAttention(Attention(0.3))
        return op(q, keys, -keys, *masks)

    return trace(function, **TYPES)


def expected(masks_of, inputs):
    masks = trace(lambda q, k, past, real: masks_of(q.shape[2], past.shape[2], real), **TYPES)
    mask, *gates = evaluate(masks, inputs).values()
    keys = np.concatenate([inputs["past"], inputs["k"]], 2).repeat(3, 1)
    scores = np.float32(0.3) * inputs["q"] @ keys.swapaxes(2, 3)
    scores = np.where(gates[0], scores, 0) if gates else scores
    with np.errstate(all="ignore"):
        scores = np.where(mask, scores, -np.inf) if mask.dtype == bool else scores + mask
        weights = np.exp(scores.astype(np.float64) - scores.max(3, keepdims=True))
        return weights / weights.sum(3, keepdims=True) @ -keys


def stores_whole_mask(graph):
    both = {ir.symbol("s"), ir.symbol("p")}
    for node in launches(rewrite(graph, compiling=True)):
        for y in node.outputs if node.op.kernel.kind == "loops" else ():
            if any(both <= set(monomial) for monomial in ir.dims.terms(y.size)):
                return True
    return False


PROVED = [compared, windowed, mildly_filled, counted, assigned, joined, sliced_constant]


@pytest.mark.parametrize(("seed", "masks_of"), list(enumerate([*PROVED, with_first_keys, one_column])))
def test_masks(rng, masks_of):
    graph = attending(masks_of)
    assert stores_whole_mask(graph) == (masks_of not in PROVED)
    alone, shared = netkiln.compile(graph, threads=1), netkiln.compile(graph, threads=3)
    # The first sample's padding covers no row, some rows or all rows wholly.
    for s, p, padding in [(1, 0, 0), (1, 400, 150), (2, 300, 301), (1, 260, 261), (150, 0, 20), (140, 270, 280)]:
        shapes = {"q": (2, 6, s, 19), "k": (2, 2, s, 19), "past": (2, 2, p, 19)}
        inputs = {name: rng.standard_normal(shape, np.float32) for name, shape in shapes.items()}
        inputs["real"] = (np.arange(p + s) >= np.array([padding, 0]).reshape(2, 1, 1, 1)).astype(np.int64)
        got = alone.run(inputs)["y0"]
        np.testing.assert_array_equal(got, shared.run(inputs)["y0"])
        # Float32 keeps a score that has gained -10,000 only to 0.001.
        np.testing.assert_allclose(got, expected(masks_of, inputs), atol=3e-3 if masks_of is mildly_filled else 1e-5)


@pytest.mark.parametrize("s", [1, 70])
def test_keys_outside_the_window_are_not_read(s):
    rng = np.random.default_rng(s)
    shapes = {"q": (1, 6, s, 19), "k": (1, 2, s, 19), "past": (1, 2, 300, 19)}
    inputs = {name: rng.standard_normal(shape, np.float32) for name, shape in shapes.items()}
    inputs["real"] = np.ones((1, 1, 1, 300 + s), np.int64)
    want = expected(windowed, inputs)
    inputs["past"][:, :, :200] = np.nan
    np.testing.assert_allclose(netkiln.compile(attending(windowed)).run(inputs)["y0"], want, atol=1e-5)


@pytest.mark.usefixtures("each_family")
def test_float16_keys_are_read_in_place_and_within_their_bounds(monkeypatch):
    def function(q, k, v):
        return Attention(0.3, k.shape[2] - q.shape[2])(q, k.astype(ir.F32), v.astype(ir.F32))

    monkeypatch.setenv("NETKILN_GUARD", "end")
    graph = trace(function, q=("b", 14, "s", 19), k=(ir.F16, ("b", 2, "t", 19)), v=(ir.F16, ("b", 2, "t", 43)))
    assert kernel_kinds(graph)[:2] == ["partial_attention", "tiled_attention"]
    assert_agrees(graph, *(dict(zip("bst", own, strict=True)) for own in [(1, 1, 1), (3, 2, 257), (2, 230, 301)]))


def test_a_window_never_parts_a_pair_of_bfloat16_values(monkeypatch):
    def function(q, k, v):
        query, key = positions(q.shape[2], 0)
        return Attention(0.3)(q, k, v, (key > query - WINDOW) & (key <= query))

    monkeypatch.setattr("netkiln.backends.cpu.target.Target.has_fast_bf16", True)
    graph = trace(function, q=(1, 6, "s", 20), k=(1, 2, "s", 20), v=(1, 2, "s", 20))
    assert_agrees(graph, {"s": 1}, {"s": 251}, tolerance=2e-2, precision="bf16")
