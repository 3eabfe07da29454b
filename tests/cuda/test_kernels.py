"""The generated kernels against the reference evaluator, at sizes that fill no block exactly."""

import numpy as np
import pytest
from support.compiled import random_array, random_inputs, trace

import netkiln
from netkiln import ir
from netkiln.errors import InputError
from netkiln.ops.activations import Gelu, Relu
from netkiln.ops.attention import Attention, merge_heads, split_heads
from netkiln.ops.convolution import Conv, ConvTranspose
from netkiln.ops.normalization import LayerNorm, Softmax
from netkiln.ops.pooling import MaxPool
from netkiln.reference import evaluate

pytestmark = pytest.mark.usefixtures("device")

TOLERANCES = {"fp32": 1e-5, "tf32": 5e-3, "fp16": 5e-3, "bf16": 4e-2}


def weights(*shape):
    return ir.constant(random_array(np.random.default_rng(shape), shape) / np.float32(np.prod(shape) ** 0.25))


def assert_right(graph, *cases, precision="fp32", tolerance=None):
    """Each case is either the sizes of random inputs, or the inputs. Floats are within a share of the largest."""
    with netkiln.compile(graph, device="cuda", precision=precision) as model:
        for case in cases or [{}]:
            inputs = case if case.keys() == graph.inputs.keys() else random_inputs(graph, case)
            got = model.run(inputs)
            for name, want in evaluate(graph, inputs).items():
                assert (got[name].dtype, got[name].shape) == (want.dtype, want.shape)
                if want.dtype in ir.FLOATS:
                    found, want = got[name].astype(float), want.astype(float)
                    share = TOLERANCES[precision] if tolerance is None else tolerance
                    np.testing.assert_allclose(
                        found, want, 0, share * np.abs(want[np.isfinite(want)]).max(initial=0), err_msg=name
                    )
                else:
                    np.testing.assert_array_equal(got[name], want, err_msg=name)


def test_tf32_factors_are_rounded_to_the_nearest():
    # float16 has the same 10 bits of mantissa, so within its range NumPy gives the expected values.
    x = np.random.default_rng(0).uniform(-9, 9, (20, 16)).astype(np.float32)
    x[0, :2] = 1 + 2.0**-11, 1 + 3 * 2.0**-11  # ties
    x[1:3] = np.int32([[0x7FFFFFFF], [0x7F800001]]).view(np.float32)
    with np.errstate(invalid="ignore"):
        expected = x.astype(np.float16).astype(np.float32)
    with netkiln.compile(
        trace(lambda a, b: a @ b, a=("m", "k"), b=("k", "n")), device="cuda", precision="tf32"
    ) as model:
        (left,) = model.run({"a": x, "b": np.eye(16, dtype=np.float32)}).values()
        (right,) = model.run({"a": np.eye(16, dtype=np.float32), "b": x.T}).values()
    np.testing.assert_array_equal(left, expected)
    np.testing.assert_array_equal(right, expected.T)


def test_maps_views_and_reductions():
    def function(x, y):
        joined = ir.concat([ir.pad(x, [(1, 2)], 7.0), x[:, ::-2]], 1)
        return (
            Softmax((1,))(joined),
            LayerNorm((1,))(x, weights(19)),
            x.sum([0]),
            (x.transpose() + y).max([0, 1]),
            y.min([0]),
        )

    graph = trace(function, x=("n", 19), y=("n",))
    assert_right(graph, {"n": 1}, {"n": 300}, {"n": 0})


def test_rows_longer_than_a_block_keep_nan():
    x = random_array(np.random.default_rng(0), (3, 1100))
    x[1, 1050] = np.nan
    assert_right(trace(lambda x: (x - x.max([1], keep_dims=True), (x > 3).max([1])), x=(3, "n")), {"x": x})


@pytest.mark.parametrize("dtype", [ir.I8, ir.U8, ir.I64, ir.U64], ids=str)
def test_integer_corner_cases(dtype):
    least, most = ir.dtypes.limits(dtype)
    numbers = np.array([x for x in (least, -3, -1, 0, 1, 2, 7, 8, 64, most) if x >= least], dtype)
    ops = (ir.Div(), ir.Rem(), ir.Pow(), ir.ShiftLeft(), ir.ShiftRight(), ir.Max(), ir.Less())
    graph = trace(
        lambda a, b: ir.stack([ir.Xor()(*(op(x, y).astype(dtype) for x, y in ((a, b), (~b, -abs(a))))) for op in ops]),
        a=(dtype, ("n", 1)),
        b=(dtype, ("m",)),
    )
    assert_right(graph, {"a": numbers[:, None], "b": numbers})


@pytest.mark.parametrize("dtype", [ir.F32, ir.F64], ids=str)
def test_casts_saturate_and_round(dtype):
    x = np.array([np.nan, np.inf, -np.inf, -0.0, 300.5, -2.5, 2**31, -1e19, 1e19, 65520, 1 + 2**-8], dtype)
    types = (ir.I32, ir.U8, ir.I64, ir.U64, ir.BOOL, ir.F16, ir.BF16)
    assert_right(trace(lambda x: [x.astype(to) for to in types], x=(dtype, (11,))), {"x": x}, tolerance=0)


def test_scans_sorts_and_scatters():
    def function(x, at):
        rounded = ir.where(x > 2, np.nan, ir.floor(x))
        scattered = [ir.Scatter(kind)(x, at, ir.take(x, at[::-1]) + 1) for kind in ("set", "sum")]
        return (
            ir.Prefix("sum", 1)(x),
            ir.Prefix("max", 0)(x),
            ir.Sort(1, True)(rounded),
            ir.Sort(0)(rounded),
            *scattered,
        )

    x = random_array(np.random.default_rng(0), (3, 270))
    assert_right(trace(function, x=(3, "n"), at=(ir.I64, (4,))), {"x": x, "at": np.array([2, -1, 0, 2])})


@pytest.mark.parametrize("precision", TOLERANCES)
def test_transformer_layer(precision):
    def layer(x, mask):
        q, k, v = (split_heads(x @ weights(48, 48 + at)[:, :48], 2) for at in range(3))
        x = LayerNorm((2,))(x + merge_heads(Attention(0.2)(q, k, v, mask)))
        return Gelu()(x @ weights(48, 70) + weights(70)) @ weights(70, 48)

    graph = trace(layer, x=("b", 67, 48), mask=(ir.BOOL, ("b", 1, 1, 67)))
    assert_right(graph, {"b": 2}, precision=precision)


def test_products_of_inputs_in_any_layout():
    graph = trace(
        lambda a, b: (a @ b, ir.contract("gmk,gkn->ngm", a, b) + 1, a[0] @ a[1].transpose()),
        a=(2, "m", "k"),
        b=(2, "k", 21),
    )
    assert_right(graph, {"m": 70, "k": 37}, {"m": 1, "k": 1}, {"m": 3, "k": 0})


def test_enough_rows_take_the_largest_tile():
    graph = trace(lambda x: Relu()(x @ weights(64, 1280)), x=("n", 64))
    assert_right(graph, {"n": 1500}, {"n": 5}, precision="fp16")


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_convolutional_network(precision):
    def network(x):
        x = Relu()(Conv((2, 2), (1, 1), ((2, 1), (1, 2)))(x, weights(32, 3, 5, 5), weights(32)))
        x = MaxPool((3, 3), (2, 2), (1, 1), ((1, 1), (1, 1)))(x)
        x = Relu()(x + Conv((1, 1), (2, 1), ((2, 2), (1, 1)), 2)(x, weights(32, 16, 3, 3)))
        x = Conv((1, 1), (1, 1), ((1, 1), (1, 1)), 32)(x, weights(32, 1, 3, 3))
        return ConvTranspose((2, 2), (1, 1), ((0, 1), (1, 0)))(x, weights(32, 5, 3, 3))

    assert_right(trace(network, x=("b", 3, "h", 17)), {"b": 2, "h": 21}, {"b": 1, "h": 6}, precision=precision)


@pytest.mark.parametrize("masked_rows", ["nan", "zero"])
def test_causal_grouped_attention_with_rows_that_see_nothing(masked_rows):
    def attend(q, k, v, mask):
        return Attention(0.3, k.shape[2] - q.shape[2], 5.0, masked_rows)(q, k, v, mask)

    graph = trace(attend, q=(1, 4, "s", 10), k=(1, 2, "t", 10), v=(1, 2, "t", 20), mask=(1, 4, "s", "t"))
    assert_right(graph, {"s": 3, "t": 70}, {"s": 40, "t": 35}, {"s": 2, "t": 0})


def test_attention_whose_scores_are_both_replaced_and_added_to():
    def attend(q, k, v, keep, bias):
        return Softmax((2,))(ir.where(keep, q @ k, -2) + bias) @ v

    graph = trace(attend, q=(2, 3, 10), k=(2, 10, "t"), v=(2, "t", 20), keep=(ir.BOOL, (3, "t")), bias=(2, 1, "t"))
    assert_right(graph, {"t": 70})


@pytest.mark.filterwarnings("ignore:All-NaN")
def test_a_row_zeroed_for_a_nan_score_still_shows_an_infinite_value():
    graph = trace(Attention(0.3, masked_rows="zero"), q=(1, 1, 3, 10), k=(1, 1, "t", 10), v=(1, 1, "t", 20))
    inputs = random_inputs(graph, {"t": 70})
    inputs["q"][0, 0, 1, 0], inputs["v"][0, 0, 69, 2] = np.nan, np.inf
    row = netkiln.compile(graph, device="cuda").run(inputs)["y0"][0, 0, 1]
    np.testing.assert_array_equal(row, np.where(np.arange(20) == 2, np.nan, 0))


def test_an_index_that_only_an_empty_reduction_uses_is_not_checked():
    def function(x, at):
        return (x * ir.take(np.float32([1, 2]), at.broadcast_to(x.shape))).sum([1])

    graph = trace(function, x=(3, "n"), at=(ir.I64, (3, 1)))
    assert_right(graph, {"x": np.zeros((3, 0), np.float32), "at": np.array([[0], [5], [1]])})


def test_branches_loops_and_sizes_from_data():
    def function(x, count):
        grown, sums = ir.loop(count, [x], lambda at, y: ir.Step([ir.concat([y, x + at.astype(ir.F32)])], [y.sum([0])]))
        (chosen,) = ir.cond(count > 1, lambda: [x[::2] * 2], lambda: [x])
        return grown, sums, chosen, ir.iota(ir.size_of(count) + x.shape[0]), x

    x = random_array(np.random.default_rng(0), (3, 2))
    graph = trace(function, x=("n", 2), count=(ir.I64, ()))
    assert_right(graph, *({"x": x, "count": np.array(count)} for count in (3, 0)))


def test_a_failed_check_names_its_node_and_the_model_runs_on():
    def function(at):
        ir.require(at < 100, "that is far too much")
        with at.builder.at(ir.Origin("embed", "Gather")):
            return ir.take(ir.constant(np.arange(200, dtype=np.float32).reshape(10, 20)), at)

    model = netkiln.compile(trace(function, at=(ir.I64, ("n",))), device="cuda")
    with pytest.raises(InputError, match=r'"embed" \(Gather\): index -11 is out of range for an axis of size 10'):
        model.run({"at": [1, -11, 2]})
    with pytest.raises(InputError, match="far too much"):
        model.run({"at": [1, 2**40, 2]})
    assert model.run({"at": [1, -1, 2]})["y0"][:, 0].tolist() == [20, 180, 40]


def test_sizes_that_break_an_assumption_get_another_build():
    graph = trace(lambda a, b: a + b, a=("n",), b=("m",))
    assert_right(graph, {"n": 3, "m": 3}, {"n": 3, "m": 1})
    with pytest.raises(InputError, match="do not broadcast"):
        netkiln.compile(graph, device="cuda").run(random_inputs(graph, {"n": 3, "m": 2}))
