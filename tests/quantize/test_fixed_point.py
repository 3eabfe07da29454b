"""The fixed-point simulator, against an independent implementation on big integers."""

import json
import math
import operator

import numpy as np
import pytest
from support.big_integers import ROUNDINGS, Machine

import netkiln
from netkiln import ir
from netkiln.build import named, trace
from netkiln.ops.activations import Clip, Gelu, Relu
from netkiln.ops.attention import Attention
from netkiln.ops.convolution import Conv, ConvTranspose
from netkiln.ops.normalization import LayerNorm
from netkiln.ops.pooling import AveragePool, MaxPool
from netkiln.ops.reductions import ArgMax, ReduceMean
from netkiln.quantize import FixedPoint, Widths, simulate
from netkiln.reference import evaluate

f32 = np.float32
LAYERS = ["x", "conv", "curve", "sum", "product", "offset", "joined", "mean", "dense"]


def check_random_machine(seed):
    rng = np.random.default_rng(seed)

    def pick(*choices):
        return choices[rng.integers(len(choices))]

    channels, length = rng.integers(1, 6), rng.integers(3, 12)
    filters, bias, offset = (rng.standard_normal(s, f32) for s in ((channels, channels, 3), channels, length))
    matrix, last_bias = rng.standard_normal((2 * channels, 3), f32), rng.standard_normal(3, f32)
    # The test input is larger than what the formats were chosen for, so that it overflows.
    data, x = (rng.standard_normal((2, channels, length), f32) * gain for gain in (1, pick(0.5, 1, 3)))
    widths = {name: Widths(pick(8, 16), pick(4, 8, 16)) for name in LAYERS}
    options = {
        "accumulator_bits": pick(12, 16, 24, 32, 48),
        "rounding": list(ROUNDINGS)[seed % len(ROUNDINGS)],
        "overflow": ("saturate", "wrap")[seed % 2],
        "power_of_two": pick(False, True),
        "per_channel": pick(False, True),
        "table_bits": pick(4, 8, 11),
    }

    def network(x):
        conv = named("conv", Relu()(Conv((1,), (1,), ((1, 1),))(x, filters, bias)))
        curve = named("curve", ir.tanh(conv))
        total = named("sum", curve - x)
        product = named("product", total * conv)
        joined = named("joined", ir.concat([named("offset", product + offset), total], 1))
        return {"dense": Clip()(named("mean", ReduceMean((2,))(joined)) @ matrix + last_bias, -1.5, 4)}

    simulation = simulate(
        trace(network, x=f"f32[n, {channels}, {length}]"), data, x, settings=FixedPoint(layers=widths, **options)
    )
    layers, machine = simulation.layers, Machine(**options)
    out = {name: (layers[name].scale * 2 ** layers[name].radix, widths[name].activations) for name in LAYERS}
    assert out["x"][0] == machine.factor(np.abs(data).max(), widths["x"].activations)
    want = {"x": machine.enter(x, out["x"])}
    want["conv"] = machine.conv(want["x"], filters, bias, widths["conv"].weights, out["conv"], clamp=(0, math.inf))
    want["curve"] = machine.table(math.tanh, want["conv"], out["curve"])
    want["sum"] = machine.aligned(operator.sub, [want["curve"], want["x"]], out["sum"])
    want["product"] = machine.multiply(want["sum"], want["conv"], out["product"])
    want["offset"] = machine.aligned(operator.add, [want["product"], offset], out["offset"])
    want["joined"] = machine.aligned(
        lambda *parts: np.concatenate(parts, 1), [want["offset"], want["sum"]], out["joined"]
    )
    want["mean"] = machine.mean(want["joined"], out["mean"])
    want["dense"] = machine.dense(
        want["mean"], matrix, last_bias, widths["dense"].weights, out["dense"], clamp=(-1.5, 4)
    )
    assert list(layers) == LAYERS
    for name, tensor in want.items():
        got = layers[name]
        assert got.integers.tolist() == tensor.q.tolist(), name
        assert (got.saturated, got.accumulator_overflows) == (tensor.saturated, tensor.accumulator_overflows), name
    return simulation, x


@pytest.mark.parametrize("seed", range(5))
def test_every_layer_matches_big_integers_bit_for_bit(seed):
    simulation, x = check_random_machine(seed)
    np.testing.assert_array_equal(evaluate(simulation.graph, {"x": x})["dense"], f32(simulation.layers["dense"].real))


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(5, 65))
def test_many_more_machines_match(seed):
    check_random_machine(seed)


@pytest.mark.parametrize("rounding", ROUNDINGS)
def test_shifts_round_ties_and_extremes_as_defined(rounding):
    numbers = np.array([*range(-9, 10), 2**62, -(2**62), 2**61, -(2**61), 2**62 - 1])[:, None]
    shifts = np.array([0, 1, 2, 3, 62])
    graph = trace(lambda x: FixedPoint(rounding=rounding).shifted(x, shifts), x="i64[n, 1]")
    want = Machine(32, rounding, "wrap", False, False, 8).shift(numbers, shifts)
    assert netkiln.compile(graph).run({"x": numbers})["output"].tolist() == want.tolist()


def normal(seed, *shape):
    return np.random.default_rng(seed).standard_normal(shape, f32)


def vision(x):
    geometry = ((2, 2), (2, 2), (1, 1), ((0, 1), (1, 0)))
    grown = ConvTranspose((2, 2), (1, 1), ((0, 0), (0, 0)))(x, normal(1, 2, 3, 2, 2), normal(2, 3))
    return AveragePool(*geometry)(
        MaxPool(*geometry)(ir.where(grown < 0.5, grown * 0.1, ir.pad(grown, [(1, 0)])[..., 1:]))
    )


def transformer(x):
    attended = Attention(0.4)(x, x @ (normal(1, 6, 6) / 3), Gelu()(x))
    y = LayerNorm((3,))(attended + x, normal(2, 6), normal(3, 6))
    return {"y": y, "best": ArgMax(3)(y)}


@pytest.mark.parametrize("network", [vision, transformer])
def test_sixteen_bits_follow_the_float_model_closely(network):
    graph, x = trace(network, x="f32[1, 2, 5, 6]"), normal(0, 1, 2, 5, 6)
    simulation = simulate(graph, x, settings=FixedPoint(Widths(16, 16), accumulator_bits=48, table_bits=12))
    got = evaluate(simulation.graph, {"x": x})
    for name, want in evaluate(graph, {"x": x}).items():
        np.testing.assert_allclose(got[name], want, atol=0.01)
    products = [n for n in simulation.graph.nodes if isinstance(n.op, ir.MatMul | ConvTranspose)]
    assert products and all(node.output.dtype == ir.I64 for node in products)


def test_a_channel_with_vanishing_weights_keeps_its_bias():
    graph = trace(lambda x: x @ (normal(1, 4, 2) * f32([1, 1e-12])) + f32([0, 3]), x="f32[5, 4]")
    output = simulate(graph, normal(0, 5, 4)).layers["output"]
    assert output.accumulator_overflows == 0
    np.testing.assert_allclose(output.real[:, 1], 3, atol=0.05)


def test_the_dump_holds_all_that_recomputes_a_layer(tmp_path):
    graph = trace(lambda x: {"../dense": x @ normal(1, 4, 3) + normal(2, 3)}, x="f32[2, 4]")
    simulate(graph, normal(0, 2, 4), settings=FixedPoint(rounding="floor")).dump(folder := tmp_path / "vectors")
    manifest = json.loads((folder / "manifest.json").read_text())
    assert (manifest["version"], manifest["settings"]["rounding"]) == (1, "floor")
    assert [(entry["name"], entry["file"], entry["inputs"]) for entry in manifest["layers"]] == [
        ("x", "0000_x.npz", []),
        ("../dense", "0001_dense.npz", ["x"]),
    ]
    x, dense = (dict(np.load(folder / entry["file"])) for entry in manifest["layers"])
    sums = x["integers"].astype(int) @ dense["weights"] + dense["bias"]
    np.testing.assert_array_equal(dense["integers"], np.clip(sums * dense["multiplier"] >> dense["shift"], -128, 127))
    np.testing.assert_allclose(dense["reference"], normal(0, 2, 4) @ normal(1, 4, 3) + normal(2, 3), rtol=1e-5)
    entry = manifest["layers"][1]
    np.testing.assert_array_equal(dense["real"], dense["integers"] / (entry["scale"] * 2 ** entry["radix"]))


@pytest.mark.parametrize(
    ("network", "data", "settings", "message"),
    [
        (lambda x: -x, [normal(0, 2), normal(0, 3)], {}, "sample 2: a simulation has fixed shapes"),
        (lambda x: -x, normal(0, 2), {"layers": {"missing": Widths()}}, 'no layer is called "missing"'),
        (lambda x: -x, normal(0, 2), {"accumulator_bits": 64}, "from 8 to 48, not 64"),
        (lambda x: x.astype(ir.I32), normal(0, 2), {}, "no layer for cast"),
    ],
)
def test_what_cannot_be_simulated_is_explained(network, data, settings, message):
    with pytest.raises(netkiln.Error, match=message):
        simulate(trace(network, x="f32[n]"), data, settings=FixedPoint(**settings))


def test_stored_formats_give_stored_vectors_whatever_the_data(tmp_path):
    graph, x = trace(lambda x: ir.tanh(x @ normal(1, 4, 3)), x="f32[2, 4]"), normal(0, 2, 4)
    settings = FixedPoint(layers={"output": Widths(16, 4)}, rounding="floor")
    simulate(graph, normal(2, 2, 4) * 3, x, settings=settings).dump(tmp_path)
    again = simulate(graph, x, formats=tmp_path)
    assert json.loads(json.dumps(again.manifest())) == json.loads((tmp_path / "manifest.json").read_text())
    np.testing.assert_array_equal(again.layers["output"].integers, np.load(tmp_path / "0002_output.npz")["integers"])
    with pytest.raises(netkiln.Error, match='"output" has 16 bits there, and 8 here'):
        simulate(graph, x, formats=tmp_path, settings=FixedPoint())
    with pytest.raises(netkiln.Error, match="are these its test vectors"):
        simulate(trace(lambda x: -x, x="f32[2, 4]"), x, formats=tmp_path)
    (tmp_path / "manifest.json").write_text('{"version": 2}')
    with pytest.raises(netkiln.Error, match=r"manifest\.json: version"):
        simulate(graph, x, formats=tmp_path)


def test_a_spelled_out_hard_swish_keeps_the_layers_that_stored_vectors_have():
    graph = trace(lambda x: named("product", x * named("ramp", Clip()(x + 3, 0.0, 6.0))) / 6, x="f32[4]")
    assert list(simulate(graph, normal(0, 4)).layers) == ["x", "ramp", "product", "output"]
