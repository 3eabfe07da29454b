"""What the static mode does for accuracy by default: balancing, rounding against the data, and widening."""

import json
from pathlib import Path

import numpy as np
import onnx
import pytest
from support.onnx_cases import ENGINES

import netkiln
from netkiln import ir
from netkiln.build import named, trace
from netkiln.ops.activations import Relu, Silu
from netkiln.ops.convolution import Conv, ConvTranspose
from netkiln.ops.pooling import MaxPool
from netkiln.ops.recurrent import Gru, Lstm
from netkiln.quantize import Parameters, quantize, simulate
from netkiln.quantize.layers import Wiring, find_layers
from netkiln.quantize.moves import Moves
from netkiln.quantize.sketches import Channels, Patches
from netkiln.reference import evaluate
from netkiln.rewrite import rewrite

f32 = np.float32
STORED = Path(__file__).with_name("parameters_v2.json")
POINT, SAME = Conv((1,), (1,), ((0, 0),)), Conv((1,), (1,), ((1, 1),))


def normal(seed, *shape):
    return np.random.default_rng(seed).standard_normal(shape, f32)


def decibels(got, want):
    return 10 * np.log10(np.sum(np.square(want, dtype=float)) / np.sum(np.square(got - want, dtype=float)))


def run(graph, x):
    return next(iter(evaluate(graph, {"x": x}).values()))


def lopsided():
    """Channels of very unlike sizes after a Relu and after a SiLU, and then channels far from 0."""
    sizes = np.geomspace(1, 200, 8, dtype=f32)

    def network(x):
        x = named("first", Relu()(POINT(x, normal(1, 8, 6, 1) * sizes[:, None, None])))
        x = Silu()(SAME(x, normal(2, 8, 8, 3) * sizes[:, None, None] / sizes[:, None] / 4))
        x = POINT(x, normal(3, 8, 8, 1) / sizes[:, None], 100 * normal(4, 8))
        weights = normal(5, 5, 8, 1)
        return {"y": POINT(x, weights, -weights[..., 0] @ (100 * normal(4, 8)))}

    return trace(network, x="f32[1, 6, 200]")


SIGNALS = [normal(seed, 1, 6, 200) for seed in range(10, 18)]
UNSEEN = normal(20, 1, 6, 200)


@pytest.fixture(scope="module")
def tuned():
    return quantize(lopsided(), SIGNALS, weight_bits=7)


def test_balancing_saves_a_model_that_plain_ranges_ruin(tuned, tmp_path):
    wanted = run(lopsided(), UNSEEN)
    assert decibels(run(quantize(lopsided(), SIGNALS, tune=False).graph, UNSEEN), wanted) < 10
    netkiln.save(tuned.graph, path := tmp_path / "tuned.onnx")
    assert decibels(ENGINES["onnxruntime"](path, {"x": UNSEEN})["y"], wanted) > 22
    assert tuned.widened == []


def test_seven_bit_weights_stay_within_their_range(tuned):
    constants = [node.output.constant() for node in tuned.graph.nodes if isinstance(node.op, ir.Constant)]
    codes = [array.astype(int) for array in constants if array.dtype == np.int8 and array.ndim == 3]
    assert [np.abs(array).max() for array in codes] == [63] * 4


def test_the_file_reproduces_the_tuning_without_data(tuned, tmp_path):
    tuned.parameters.save(path := tmp_path / "parameters.json")
    np.testing.assert_array_equal(run(quantize(lopsided(), parameters=path).graph, UNSEEN), run(tuned.graph, UNSEEN))


def test_the_simulator_takes_the_weights_and_the_widths(tuned):
    wanted = run(lopsided(), UNSEEN)
    assert decibels(simulate(lopsided(), SIGNALS, UNSEEN).layers["y"].real, wanted) < 10
    layers = simulate(lopsided(), SIGNALS, UNSEEN, parameters=tuned.parameters).layers
    assert decibels(layers["y"].real, wanted) > 16  # 22, less the bit that symmetric formats spend on a sign
    assert (layers["first"].bits, layers["y"].bits) == (8, 16)
    on_the_cpu = tuned.graph.outputs["y"].node.inputs[1].node.inputs[0].constant()
    np.testing.assert_array_equal(layers["y"].constants["weights"], on_the_cpu)


def test_any_balance_keeps_the_meaning_of_a_tangled_model():
    def network(x):
        x = x.transpose(0, 2, 1)
        wide = Relu()(SAME(x, normal(1, 8, 6, 3), normal(2, 8)).transpose(0, 2, 1)).transpose(0, 2, 1)
        left, right = wide[:, :4], wide[:, :3:-1]
        inner = right + SAME.replace(groups=4)(right, normal(3, 4, 1, 3))
        joined = ir.concat([left, inner, MaxPool((3,), (1,), (1,), ((1, 1),))(right)], 1)
        grouped = POINT.replace(groups=2)(joined, normal(4, 6, 6, 1))
        grown = ConvTranspose((2,), (1,), ((0, 0),))(grouped, normal(5, 6, 3, 2))
        padded = POINT(ir.pad(grouped[:, :, ::2], [(0, 0), (0, 0), (1, 0)], 0), normal(6, 2, 6, 3))
        branch = ir.cond(x.sum() > -1e9, lambda: [POINT(grown, normal(7, 3, 3, 1))], lambda: [grown])[0]
        return {"y": branch @ normal(8, 18, 4), "padded": padded, "joined": joined, "mean": grouped.sum(2)}

    graph, inputs = trace(network, x="f32[2, 9, 6]"), {"x": normal(0, 2, 9, 6)}
    graph = rewrite(graph)
    wiring, rng = Wiring(graph), np.random.default_rng(0)
    moves = Moves(wiring, find_layers(graph, wiring))
    counts = {wiring.names[x]: x.shape[axis] for x, axis in moves.axes.items() if x not in moves.parts}
    assert len(counts) >= 6
    for shifted in (False, True):
        balance = {
            name: {"gains": list(rng.uniform(0.2, 5, n)), "shifts": list(rng.normal(size=n)) if shifted else None}
            for name, n in counts.items()
        }
        got = evaluate(quantize(graph, parameters=Parameters(balance=balance)).graph, inputs)
        for name, wanted in evaluate(graph, inputs).items():
            assert decibels(got[name], wanted) > 100


@pytest.mark.parametrize("depth", [24, 301])
def test_rounding_against_correlated_inputs_beats_the_nearest_integers(depth):
    matrix, mixing = normal(0, depth, 16), normal(1, 4, depth)
    graph = trace(lambda x: {"y": x @ matrix}, x=f"f32[n, {depth}]")
    parameters = quantize(graph, [normal(seed, 300, 4) @ mixing for seed in (2, 3)], weight_bits=7).parameters
    parameters.layers["y"].input = "float"
    x, scales = normal(4, 200, 4) @ mixing, np.abs(matrix).max(0) / 63
    nearest = decibels(x @ (np.rint(matrix / scales) * scales), x @ matrix)
    assert decibels(run(quantize(graph, parameters=parameters).graph, x), x @ matrix) > nearest + 6


def test_patches_are_the_windows_that_a_convolution_sees():
    conv, weights = Conv((2, 1), (1, 2), ((1, 0), (2, 1)), 2), normal(0, 4, 3, 3, 2)
    graph, x = trace(lambda x: conv(x, weights), x="f32[2, 6, 7, 5]"), normal(1, 2, 6, 7, 5) + 3
    patches = Patches(find_layers(graph, Wiring(graph))[0], 1)
    patches.add(x)
    y, rows = run(graph, x), weights.reshape(2, 2, -1)
    np.testing.assert_allclose((rows @ patches.means()[..., None]).ravel(), y.mean((0, 2, 3)), rtol=1e-4)
    variances = np.einsum("goi,gij,goj->go", rows, patches.covariances()[:, 0], rows)
    np.testing.assert_allclose(variances.ravel(), y.var((0, 2, 3)), rtol=1e-4)


def test_a_long_stream_is_sketched_fairly():
    channels = Channels(2, 1)
    for at in range(100):
        channels.add(normal(at, 20_000, 2) * f32([1, 3 if at < 50 else 1]))
    assert channels.summary()[2] == pytest.approx([1, 5], rel=0.05)


def cancelling(before):
    """Its last layer takes the difference of two nearly equal channels, which no balance can help."""

    def network(x):
        x = named("harmless", x @ normal(0, 64, 64)) if before else x
        twins = named("twins", x[:, :1] + x[:, 1:3] / 300)
        return {"difference": twins @ f32([[1], [-1]])}

    return trace(network, x="f32[n, 64]")


def test_a_harmful_layer_stays_in_float_by_default():
    graph, x = cancelling(before=True), normal(1, 300, 64)
    result = quantize(graph, x)
    assert result.widened == ["difference"]
    assert decibels(run(result.graph, x), run(graph, x)) >= 20


def test_a_missed_target_is_a_warning_that_names_the_worst_layer():
    with pytest.warns(UserWarning, match='of the 20 dB wanted; its most harmful layers are "difference"'):
        result = quantize(cancelling(before=False), normal(1, 300, 64))
    assert result.snr < 20


@pytest.mark.parametrize("layer", [Lstm(), Gru()], ids=["lstm", "gru"])
def test_the_weights_of_recurrent_layers_become_bytes(tmp_path, layer):
    rows, x = layer.gates * 32, normal(0, 5, 1, 48)
    graph = trace(
        lambda x: {"y": layer.apply(x, normal(1, rows, 48) / 7, normal(2, rows, 32) / 6)[0]}, x="f32[5, 1, 48]"
    )
    netkiln.save(quantize(graph, x).graph, path := tmp_path / "model.onnx")
    assert path.stat().st_size < rows * 80 * 2
    assert 30 < decibels(ENGINES["onnxruntime"](path, {"x": x})["y"], run(graph, x)) < 60


@pytest.mark.parametrize("calibrated_on", [(6, 9), (6, 6)])
def test_dims_of_one_name_may_differ(tmp_path, calibrated_on):
    def model(x):
        y = Conv((1, 1), (1, 1), ((0, 0), (0, 0)))(x, normal(0, 4, 5, 1, 1))
        return {"y": y.reshape(1, 4, y.shape[2] * y.shape[3])}

    netkiln.save(trace(model, x="f32[1, 5, h, w]"), path := tmp_path / "model.onnx")
    stored = onnx.load(path)
    stored.graph.output[0].type.tensor_type.ClearField("shape")
    del stored.graph.value_info[:]
    for dim in stored.graph.input[0].type.tensor_type.shape.dim[2:]:
        dim.dim_param = "?"
    onnx.save(stored, path)
    result, x = quantize(path, normal(1, 1, 5, *calibrated_on)), normal(2, 1, 5, 3, 7) / 2
    for graph in (result.graph, quantize(path, parameters=result.parameters).graph):
        assert decibels(run(graph, x), ENGINES["onnxruntime"](path, {"x": x})["y"]) > 25


def test_layers_in_a_loop_are_balanced_and_keep_their_names():
    sizes = np.geomspace(1, 100, 8, dtype=f32)

    def network(x):
        first = named("first", x @ (normal(0, 8, 8) * sizes))

        def step(_, state):
            return ir.Step(
                [ir.tanh(state @ (normal(1, 8, 8) / 4) + (first * state) @ (normal(2, 8, 8) / 8 / sizes[:, None]))], []
            )

        return {"y": ir.loop(3, [ir.tanh(x)], step)[0]}

    graph, x = trace(network, x="f32[n, 8]"), normal(3, 200, 8)
    result = quantize(graph, x)
    assert result.parameters.balance
    assert [layer.input for layer in result.parameters.layers.values()] == ["static"] * 3
    assert "first" in result.parameters.layers
    assert decibels(run(result.graph, x), run(graph, x)) > 25


def two_by_two():
    return trace(lambda x: {"layer": POINT(x, f32([[1.0, -0.3], [0.5, 0.9]])[..., None])}, x="f32[1, 2, 3]")


def test_the_stored_file_keeps_its_meaning():
    x, gains, shifts = f32([[0.52, -1.3, 9], [4, 0.22, -7]]), np.array([2, 0.5]), np.array([-1, 3])
    balanced = np.array([[1.0, -0.3], [0.5, 0.9]]) / gains
    rounded_x = np.clip(np.rint((x * gains[:, None] + shifts[:, None]) / 0.1), -128, 127) * 0.1
    scales = np.array([[0.125], [0.015625]])
    codes = np.array([[4 + 1, -5], [16 - 1, 63]])
    bias = (np.array([0.5, -0.25]) - balanced @ shifts)[:, None]
    wanted = (codes * scales) @ rounded_x + np.rint(bias / (0.1 * scales)) * (0.1 * scales)
    np.testing.assert_allclose(run(quantize(two_by_two(), parameters=STORED).graph, x[None])[0], wanted, rtol=1e-5)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda content: content["balance"]["x"].update(gains=[1]), '"x" has 2 channels'),
        (lambda content: content["balance"]["x"].update(gains=[1, -1]), "balance: x: gains: 1"),
        (lambda content: content["balance"].update(other={"gains": [1]}), 'no tensor called "other" to balance'),
        (lambda content: content["layers"]["layer"].update(offsets="not/zlib"), 'offsets of "layer" are damaged'),
        (lambda content: content["layers"]["layer"].update(offsets="eJxjAAAAAQAB"), "not for 4 weights"),
        (lambda content: content["layers"]["layer"].update(bias_shifts=[0]), "needs 2 bias_shifts"),
    ],
)
def test_a_bad_file_is_named_with_its_fault(tmp_path, edit, message):
    edit(content := json.loads(STORED.read_text()))
    (path := tmp_path / "edited.json").write_text(json.dumps(content))
    with pytest.raises(netkiln.Error, match=f"edited.json.*{message}"):
        quantize(two_by_two(), parameters=path)
