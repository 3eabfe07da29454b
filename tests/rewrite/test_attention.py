import numpy as np
import pytest
from support.rewriting import assert_computes, normal, operators, rewritten, sample, softmax

import netkiln
from netkiln.rewrite import rewrite

LEAST = float(np.finfo(np.float32).min)
KEEP = normal(3, 1, 5, 7) > 0
KEEP[1, 0, 2] = False  # a row that sees no key


def attend(scores, weights="p", key_heads=4, keys="k", values="v", outputs="y"):
    keyed = f"f32[n, {key_heads}, t, 8]"
    inputs = f"q: f32[n, 4, s, 8], k: {keyed}, v: {keyed}, bias: f32[n, 1, 1, t], keep: bool[n, 1, s, t]"
    return rewritten(f"""graph({inputs}) -> {outputs}:
        kt = transpose({keys}, order=[0, 1, 3, 2])
        p = softmax({scores}, axes=[3])
        y = {weights} @ {values}""")


def expected(scores, weights=lambda p: p, heads=lambda x: x):
    def formula(q, k, v, bias, keep):
        return weights(softmax(scores(q @ heads(k).swapaxes(2, 3), bias, keep))) @ heads(v)

    return formula


@pytest.mark.parametrize(
    "scores",
    [
        "q @ kt / 4",
        "0.25 * (q @ kt)",
        "(q / 4) @ kt",
        "(q * 0.5) @ (kt * 0.5)",
        "q @ reshape(transpose(reshape(k * 0.25, shape=[-1, t, 8]), order=[0, 2, 1]), shape=[n, 4, 8, t])",
        "einsum(q, k, equation='bhsd,bhtd->bhst') / 4",
        "q @ kt / 4 + broadcast(f32(0), shape=[n, 1, s, t])",
    ],
)
def test_every_place_for_the_scale_gives_one_node(scores):
    graph = attend(scores)
    assert operators(graph) == ["attention"]
    assert_computes(graph, expected(lambda s, bias, keep: s / 4))


@pytest.mark.parametrize(
    ("scores", "formula"),
    [
        ("bias + q @ kt / 4", lambda s, bias, keep: s / 4 + bias),
        ("(q @ kt + bias) / 4 + bias", lambda s, bias, keep: (s + bias) / 4 + bias),
        ("q @ kt + broadcast(bias, shape=[n, 4, s, t])", lambda s, bias, keep: s + bias),
        ("q @ kt + where(keep, f32(0), f32(-inf))", lambda s, bias, keep: s + np.where(keep, 0, -np.inf)),
        ("where(keep, q @ kt, -inf)", lambda s, bias, keep: np.where(keep, s, -np.inf)),
        (f"where(~keep, {LEAST}, q @ kt)", lambda s, bias, keep: np.where(keep, s, LEAST)),
        ("where(keep, q @ kt, -1e9)", lambda s, bias, keep: np.where(keep, s, -1e9)),
        ("tanh(q @ kt / 6) * 3 + bias", lambda s, bias, keep: np.tanh(s / 6) * 3 + bias),
    ],
)
@pytest.mark.parametrize("guarded", [False, True])
def test_masks_keep_their_meaning_in_a_row_that_sees_nothing(scores, formula, guarded):
    graph = rewrite(attend(scores, "where(is_nan(p), 0, p)" if guarded else "p"), compiling=True)
    assert "softmax" not in operators(graph)
    poisoned = normal(3, 4, 7, 8)
    poisoned[0, 1, 3] = np.nan
    assert_computes(graph, expected(formula, np.nan_to_num if guarded else lambda p: p), keep=KEEP, k=poisoned)


@pytest.mark.parametrize(
    ("scores", "formula"),
    [
        ("where(keep, q @ kt, -2)", lambda s, bias, keep: np.where(keep, s, -2)),
        ("where(keep, q @ kt, bias)", lambda s, bias, keep: np.where(keep, s, bias)),
        ("q @ kt * bias", lambda s, bias, keep: s * bias),
        ("tanh(q @ kt + bias)", lambda s, bias, keep: np.tanh(s + bias)),
        ("cast(cast(q @ kt, dtype=i32), dtype=f32)", lambda s, bias, keep: np.trunc(s)),
    ],
)
def test_other_scores_are_not_attention(scores, formula):
    graph = attend(scores)
    assert "attention" not in operators(graph)
    assert_computes(graph, expected(formula), keep=KEEP)


@pytest.mark.parametrize(
    ("scores", "formula"),
    [
        (f"where(keep, q @ kt / 4, {LEAST}) + bias", lambda s, bias, keep: np.where(keep, s / 4, LEAST) + bias),
        ("where(~keep, -inf, q @ kt + bias) / 4", lambda s, bias, keep: np.where(keep, s + bias, -np.inf) / 4),
        ("where(keep, q @ kt, -2)", lambda s, bias, keep: np.where(keep, s, -2)),
    ],
)
def test_scores_that_are_both_replaced_and_added_to_compile_as_attention(scores, formula):
    repeated = "gather({}, i64([0, 0, 1, 1]), axis=1)".format
    graph = attend(scores, key_heads=2, keys=repeated("k"), values=repeated("v"))
    assert "softmax" not in operators(rewrite(graph, compiling=True))
    padding = np.where(normal(3, 1, 1, 7) > 0, 0.5, LEAST)  # some rows see padding alone
    inputs = sample(graph, keep=KEEP, bias=padding)
    inputs["k"][0, 1, 3] = np.nan
    with np.errstate(all="ignore"), netkiln.compile(graph) as model:
        wanted = expected(formula, heads=lambda x: x.repeat(2, 1))(**inputs)
        np.testing.assert_allclose(model.run(inputs)["y"], wanted, rtol=1e-5, atol=1e-5)


def test_a_finite_fill_outweighs_scores_of_minus_infinity():
    graph = rewritten("""graph(q: f32[1, 1], k: f32[1, 2], v: f32[2, 1], keep: bool[2]) -> y:
        y = softmax(where(keep, q @ k, -1e9), axes=[1]) @ v""")
    inputs = sample(graph, q=[[1]], k=[[-np.inf, 1]], v=[[3], [5]], keep=[True, False])
    assert netkiln.compile(graph).run(inputs)["y"] == 5


@pytest.mark.parametrize(
    "change", [{"outputs": "y, p"}, {"weights": "where(is_nan(p), 1, p)"}, {"weights": "softmax(q @ kt, axes=[2])"}]
)
def test_weights_that_are_read_elsewhere_or_made_otherwise_stay(change):
    assert "attention" not in operators(attend("q @ kt", **change))


@pytest.mark.parametrize(
    ("repeat", "shared"),
    [
        ("reshape(broadcast({}[:, :, none], shape=[n, 2, 2, t, 8]), shape=[n, 4, t, 8])", True),
        ("reshape(tile({}[:, :, none], repeats=[1, 1, 2, 1, 1]), shape=[n, 4, t, 8])", True),
        ("gather({}, i64([0, 0, 1, 1]), axis=1)", True),
        ("gather({}, i64([0, 1, 0, 1]), axis=1)", False),
        ("tile({}, repeats=[1, 2, 1, 1])", False),
        ("reshape(broadcast({}[:, none], shape=[n, 2, 2, t, 8]), shape=[n, 4, t, 8])", False),
    ],
)
def test_heads_repeated_in_place_are_shared(repeat, shared):
    graph = attend("q @ (kt * 0.5)", key_heads=2, keys=repeat.format("k"), values=repeat.format("v"))
    assert (operators(graph) == ["attention"]) == shared
    heads = [0, 0, 1, 1] if shared else [0, 1, 0, 1]
    assert_computes(graph, expected(lambda s, bias, keep: s / 2, heads=lambda x: x[:, heads]))


def test_empty_scores_may_be_reshaped_to_more_heads():
    graph = rewritten("""graph(q: f32[1, 3, 0, 4], k: f32[1, 3, 4, 2], v: f32[1, 3, 2, 5], bias: f32[2]) -> y:
        y = reshape(softmax(reshape(q @ k, shape=[1, 6, 0, 2]) + bias, axes=[3]), shape=[1, 3, 0, 2]) @ v""")
    assert_computes(graph, lambda q, k, v, bias: np.zeros((1, 3, 0, 5)))


def test_one_key_head_that_broadcasts_is_shared():
    graph = attend("q @ kt", key_heads=1)
    assert operators(graph) == ["attention"]
    assert_computes(graph, expected(lambda s, bias, keep: s))


def test_batched_products_of_rank_three_get_their_heads_back():
    flat = "reshape({}, shape=[-1, {}, 8])".format
    product = f"{flat('q', 's')} @ transpose({flat('k', 't')}, order=[0, 2, 1])"
    graph = rewritten(f"""graph(q: f32[n, 4, s, 8], k: f32[n, 4, t, 8], v: f32[n, 4, t, 8], bias: f32[n, 1, s, t]) -> y:
        scores = reshape(reshape({product}, shape=[n, 4, s, t]) + bias, shape=[-1, s, t])
        y = reshape(softmax(scores, axes=[2]) @ {flat("v", "t")}, shape=[n, 4, s, 8])""")
    assert operators(graph) == ["attention"]
    assert_computes(graph, lambda q, k, v, bias: softmax(q @ k.swapaxes(2, 3) + bias) @ v)


@pytest.mark.parametrize(
    ("batch", "mask"),
    [("", "t"), ("n, ", "n, 1, t"), ("n, ", "s, t"), ("n, 2, 3, ", "3, s, t"), ("n, 2, 3, ", "n, 1, 1, 1, t")],
)
def test_any_number_of_batch_axes(batch, mask):
    inputs = f"q: f32[{batch}s, 8], k: f32[{batch}8, t], v: f32[{batch}t, 6], bias: f32[{mask}]"
    graph = rewritten(f"graph({inputs}) -> y:\n    y = softmax(q @ k + bias, axes=[-1]) @ v")
    assert "attention" in operators(graph)
    assert_computes(graph, lambda q, k, v, bias: softmax(q @ k + bias) @ v)


@pytest.mark.parametrize(("stored", "inner", "recognised"), [("f16", "f32", True), ("f32", "f16", False)])
def test_a_softmax_in_a_wider_type_is_attention(stored, inner, recognised):
    graph = rewritten(f"""graph(q: {stored}[s, 8], k: {stored}[8, t], v: {stored}[t, 6]) -> y:
        y = cast(softmax(cast(q @ k, dtype={inner}), axes=[1]), dtype={stored}) @ v""")
    assert ("attention" in operators(graph)) == recognised
    assert_computes(graph, lambda q, k, v: softmax(q @ k) @ v, tolerance=1e-2)


@pytest.mark.parametrize("mask", ["f32[n, 1, s, t]", "bool[1, 6, s, t]"])
def test_attention_with_shared_heads_survives_being_saved_in_plain_operators(mask, tmp_path):
    source = rewritten(f"""graph(q: f32[n, 6, s, 4], k: f32[n, 2, t, 4], v: f32[n, 2, t, 3], mask: {mask}) -> y:
        y = attention(q, k, v, mask, scale=0.5)""")
    netkiln.save(source, path := tmp_path / "model.onnx", opset=21)
    graph = rewrite(netkiln.load(path))
    assert operators(graph) == ["attention"]

    def formula(q, k, v, mask):
        scores = q @ k.repeat(3, 1).swapaxes(2, 3) / 2
        return softmax(np.where(mask, scores, -np.inf) if mask.dtype == bool else scores + mask) @ v.repeat(3, 1)

    assert_computes(graph, formula)
