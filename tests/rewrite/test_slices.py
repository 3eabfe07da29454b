import numpy as np
import pytest

import netkiln
from netkiln import build, ir, reference
from netkiln.errors import InputError
from netkiln.ops.attention import Attention, merge_heads, split_heads
from netkiln.ops.normalization import LayerNorm, RmsNorm, Softmax
from netkiln.ops.quantization import BlockMatMul, Dequantize, dynamic_product
from netkiln.rewrite import rewrite

RNG = np.random.default_rng(0)
W, HEAD = (RNG.standard_normal(shape, np.float32) / 3 for shape in ((12, 12), (12, 19)))
CODES = RNG.integers(-8, 8, (12, 19), np.int8)
PRODUCTS = ("mat_mul", "block_mat_mul", "integer_mat_mul", "attention")


def product_rows(graph, tokens=7):
    """How many rows each product computes for one sample."""
    sizes = {ir.symbol("b"): 1, ir.symbol("n"): tokens}
    shapes = [node.output.type.substitute(sizes).shape for node in graph.walk() if node.op.name in PRODUCTS]
    return [shape[-2] for shape in shapes]


def check(function, rows, lengths=(0, 1, 7), compiled=False):
    graph = build.trace(function, x="f32[b, n, 12]")
    moved = rewrite(graph, compiling=True)
    assert rows is None or product_rows(moved) == rows
    run = netkiln.compile(graph).run if compiled else lambda inputs: reference.evaluate(moved, inputs)
    for tokens in lengths:
        inputs = {"x": np.random.default_rng(tokens).standard_normal((2, tokens, 12), np.float32)}
        got = run(inputs)
        for name, expected in reference.evaluate(graph, inputs).items():
            assert got[name].shape == expected.shape
            np.testing.assert_allclose(got[name], expected, rtol=1e-4, atol=1e-5)


def decoder(x):
    q, k, v = (split_heads(x @ (W * gain), 3) for gain in (1, 2, 3))
    x = x + merge_heads(Attention(0.5, causal_offset=0)(q, k, v))
    return RmsNorm((2,))(x + ir.tanh(x @ W)) @ HEAD


def test_the_last_layer_computes_one_token_but_all_keys_and_values():
    check(lambda x: decoder(x)[:, -1:], [1, 7, 7, 1, 1, 1], compiled=True)


@pytest.mark.parametrize(
    ("layer", "rows"),
    [
        (lambda x: (x.reshape(-1, 12) @ HEAD + 1).reshape(*x.shape[:2], 19), [1]),
        (lambda x: (x.swapaxes(0, 1).reshape(-1, 12) @ HEAD).reshape(x.shape[1], x.shape[0], 19).swapaxes(0, 1), [1]),
        (lambda x: x @ Dequantize(1)(ir.constant(CODES), ir.constant(HEAD[0])), [1]),
        (lambda x: BlockMatMul(4)(x, ir.constant(CODES), ir.constant(HEAD[:3])), [1]),
        (lambda x: dynamic_product(x @ W, ir.constant(CODES), ir.constant(np.float32(0.1))), [7, 1]),
        (lambda x: LayerNorm((2,))(x @ W) * ir.iota(x.shape[1]).astype(np.float32)[:, None], [1]),
        (lambda x: ir.concat([x, (x @ W)[..., :4]], 2).sum(0, keep_dims=True), [1]),
        (lambda x: Softmax((1,))(x @ W), [7]),
        (lambda x: ir.Prefix("sum", 1)(x @ W) @ HEAD, [7, 1]),
        (lambda x: (x @ W).reshape(x.shape[0], 12, x.shape[1]).swapaxes(1, 2), [7]),
        (lambda x: (x @ W) @ x.swapaxes(1, 2), [1, 1]),
    ],
)
def test_a_slice_moves_as_far_as_it_is_exact(layer, rows):
    check(lambda x: layer(x)[:, -1:], rows, lengths=(1, 7))


@pytest.mark.parametrize(("part", "rows"), [(slice(2, 4), 2), (slice(-3, -1), 2), (slice(1, None), 7)])
def test_other_narrow_slices_move(part, rows):
    check(lambda x: decoder(x)[:, part], [rows, 7, 7, rows, rows, rows], lengths=(1, 3, 7))


@pytest.mark.parametrize("index", [0, -1, [-1]])
def test_a_gather_of_one_index_moves_and_is_still_checked(index):
    def pick(x):
        return ir.take(x @ W, ir.constant(np.array(index)), 1)

    check(pick, [1], lengths=(1, 7))
    with pytest.raises(InputError, match="out of range"):
        netkiln.compile(build.trace(pick, x="f32[b, n, 12]")).run({"x": np.zeros((1, 0, 12), np.float32)})


def test_a_slice_stops_at_a_value_of_which_more_is_needed():
    check(lambda x: {"hidden": x @ W, "last": (x @ W @ HEAD)[:, -1:]}, [7, 1])
    check(lambda x: (x @ W)[:, -1:] + (x @ W)[:, :1], [7])


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize(("other", "rows"), [(lambda x: x, [1, 1]), (lambda x: ir.concat([x, x * 2], 1), [1, 1])])
def test_a_slice_moves_into_branches(other, rows, sign):
    def merged(x):
        return ir.cond(x.sum() * sign > 0, lambda: [x @ HEAD], lambda: [other(x) @ (HEAD * 2)])[0]

    check(lambda x: merged(x)[:, -1:], rows, compiled=True)
    check(lambda x: (y := merged(x))[:, -1:] * ir.constant(y.shape[1]).astype(np.float32), None)


def test_the_rule_can_be_disabled_and_is_not_saved():
    graph = build.trace(lambda x: (x @ W)[:, -1:], x="f32[b, n, 12]")
    assert product_rows(rewrite(graph, compiling=True, disabled=["move_slices_up"])) == [7]
    assert product_rows(rewrite(graph)) == [7]
