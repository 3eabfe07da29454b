"""MoE and QMoE, beside ONNX Runtime's CPU kernels."""

import ml_dtypes
import numpy as np
import onnx
import pytest
from support.onnx_cases import ENGINES
from support.single_nodes import Fixed, assert_matches, check_node, on_both_engines, save_node

import netkiln
from netkiln.backends.cpu.llvm.machine import host_target
from netkiln.backends.cpu.planning import plan
from netkiln.errors import ModelError, UnsupportedError
from netkiln.plan.launch import single_launches

EXPERTS, WIDTH, INNER, TOKENS = 5, 128, 64, 7
SWIGLU = {
    "activation_type": "swiglu",
    "swiglu_fusion": 1,
    "activation_alpha": 1.702,
    "activation_beta": 1.0,
    "swiglu_limit": 0.7,
}


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape).astype(np.float32)


def random_bytes(*shape):
    return np.random.default_rng(shape).integers(256, size=shape, dtype=np.uint8)


X = normal(TOKENS, WIDTH)
ROUTER = normal(TOKENS, EXPERTS)
ROUTER[0] = 1  # a tie
ROUTER[:, 1] = -9  # an expert with no rows


def float_inputs(gated=False, width=19, inner=11, tokens=(TOKENS,)):
    first = inner * (1 + gated)
    weights = [normal(EXPERTS, first, width) / 4, normal(EXPERTS, first), normal(EXPERTS, width, inner) / 3]
    return [normal(*tokens, width), ROUTER[: np.prod(tokens)], *map(Fixed, [*weights, normal(EXPERTS, width)])]


@on_both_engines
@pytest.mark.parametrize(
    "attributes",
    [
        {},
        {"k": 2, "activation_type": "gelu", "normalize_routing_weights": 1},
        {"k": 5, "activation_type": "silu"},
        {"k": 3, "activation_type": "identity", "activation_alpha": 2.0},
        {"k": 2, **SWIGLU},
    ],
    ids=str,
)
def test_moe(engine, attributes, tmp_path):
    check_node(engine, tmp_path, "MoE", float_inputs("swiglu_fusion" in attributes, tokens=(2, 3)), **attributes)


@on_both_engines
def test_weights_that_are_inputs_and_have_the_older_shapes(engine, tmp_path):
    x, router, first, _, last, _ = float_inputs()
    first, last = (y.array.reshape(y.array.swapaxes(1, 2).shape) for y in (first, last))
    check_node(engine, tmp_path, "MoE", [x, router, first, None, last], k=2)


def test_a_gate_in_the_first_half_is_the_interleaved_one_reordered(tmp_path):
    inputs = float_inputs(gated=True)
    feeds = save_node(path := tmp_path / "model.onnx", "MoE", inputs, k=2, **SWIGLU)
    want = ENGINES["onnxruntime"](path, feeds)
    inputs[2:4] = [Fixed(np.concatenate([y.array[:, 0::2], y.array[:, 1::2]], 1)) for y in inputs[2:4]]
    save_node(path, "MoE", inputs, k=2, **SWIGLU | {"swiglu_fusion": 2})
    assert_matches(ENGINES["reference"](path, feeds), want)


def quantized_inputs(bits=4, block=0, zero_points=False, dtype=np.float32, scale_type=None):
    layers, zeros = [], []
    for outputs, depth in ((2 * INNER, WIDTH), (WIDTH, INNER)):
        grid = (outputs, depth // block) if block else (outputs,)
        scales = abs(normal(EXPERTS, *grid)) + 0.5
        scales = scales.astype(scale_type) if scale_type else (scales / 2**bits / 4).astype(dtype)
        layers += [random_bytes(EXPERTS, outputs, depth * bits // 8), scales, normal(EXPERTS, outputs).astype(dtype)]
        zeros.append(Fixed(random_bytes(EXPERTS, *grid[:-1], -(-grid[-1] * bits // 8))) if zero_points else None)
    return [X.astype(dtype), ROUTER.astype(dtype), *map(Fixed, layers), None, None, None, *zeros, None]


@on_both_engines
@pytest.mark.parametrize(
    ("bits", "block", "zero_points", "more"),
    [
        (2, 0, True, {}),
        (2, 16, False, {}),
        (4, 0, False, {}),
        (4, 16, True, {}),
        (4, 32, False, {"accuracy_level": 4}),
        (4, 64, True, {"accuracy_level": 4}),
        (8, 0, True, {}),
        (8, 32, False, {}),
        (4, 32, False, {"weights_prepacked": 1}),
        (2, 64, False, {"weights_prepacked": 1, "normalize_routing_weights": 1}),
    ],
    ids=str,
)
def test_qmoe(engine, bits, block, zero_points, more, tmp_path):
    settings = {"k": 2, "expert_weight_bits": bits, "block_size": block or None, **SWIGLU, **more}
    check_node(engine, tmp_path, "QMoE", quantized_inputs(bits, block, zero_points), **settings)


@on_both_engines
@pytest.mark.parametrize(
    ("kind", "block", "scale_type"), [("fp4", 32, ml_dtypes.float8_e8m0fnu), ("nvfp4", 16, ml_dtypes.float8_e4m3fn)]
)
def test_four_bit_floats(engine, kind, block, scale_type, tmp_path):
    # These are powers of two, since ONNX Runtime rounds each weight to 16 bits.
    global_scales = [Fixed(np.float32([1, 2, 4, 1, 2]) / size) for size in (128, 64)]
    inputs = [*quantized_inputs(4, block, scale_type=scale_type), None, *global_scales]
    settings = {"k": 2, "quant_type": kind, "block_size": block, "weights_prepacked": 1, "version": 24}
    check_node(engine, tmp_path, "QMoE", inputs, **settings, **SWIGLU)


@on_both_engines
@pytest.mark.parametrize("bits", [3, 4])
def test_half_precision(engine, bits, tmp_path):
    settings = {"k": 2, "expert_weight_bits": bits, "block_size": 32, "weights_prepacked": 0, **SWIGLU}
    feeds = save_node(path := tmp_path / "model.onnx", "QMoE", quantized_inputs(bits, 32, dtype=np.float16), **settings)
    got, want = (ENGINES[name](path, feeds)["y0"] for name in (engine, "onnxruntime"))
    np.testing.assert_allclose(got, want, rtol=2e-3, atol=2e-3, strict=True)


@pytest.mark.parametrize("normalizes", [0, 1])
@pytest.mark.parametrize("prepacked", [0, 1])
def test_gains_of_their_own(normalizes, prepacked, tmp_path):
    inputs = [*quantized_inputs(block=32), normal(1, TOKENS, EXPERTS)[0] + 0.5]
    settings = {"k": 3, "block_size": 32, "normalize_routing_weights": normalizes, "weights_prepacked": prepacked}
    check_node("reference", tmp_path, "QMoE", inputs, **settings, **SWIGLU)


def with_any_number_of_tokens(path):
    model = onnx.load(path)
    for info in model.graph.input:
        info.type.tensor_type.shape.dim[0].dim_param = "tokens"
    onnx.save(model, path)


def test_only_the_chosen_experts_are_computed(tmp_path):
    """An expert that is computed and then given no weight would spread its NaNs."""
    inputs = float_inputs()
    inputs[2].array[1] = np.nan
    feeds = save_node(path := tmp_path / "model.onnx", "MoE", inputs, k=2, activation_type="silu")
    with_any_number_of_tokens(path)
    kernels = {node.op.kernel for node in single_launches(plan(netkiln.load(path), host_target()))}
    assert [kernel.kind for kernel in kernels].count("expert_product") == 2
    want = ENGINES["onnxruntime"](path, feeds)["y0"]
    assert np.isfinite(want).all()
    model = netkiln.compile(path, threads=3)
    for rows in (np.arange(0), np.arange(1), np.arange(700) % TOKENS):
        assert_matches(model.run({name: x[rows] for name, x in feeds.items()}), {"y0": want[rows]})


@pytest.mark.parametrize(("suffix", "engine"), [("onnx", "onnxruntime"), ("json", "reference")])
def test_a_saved_mixture_means_the_same(suffix, engine, tmp_path):
    feeds = save_node(path := tmp_path / "model.onnx", "QMoE", quantized_inputs(block=32), k=2, block_size=32, **SWIGLU)
    netkiln.save(netkiln.load(path), saved := tmp_path / f"saved.{suffix}")
    assert_matches(ENGINES[engine](saved, feeds), ENGINES["onnxruntime"](path, feeds))


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"k": 6}, ModelError, "top 6 cannot be taken from 5"),
        ({"fc1_expert_weight_bits": 8}, ModelError, r"the weights are u8\[5, 128, 64\], but must be"),
        ({"block_size": 16}, ModelError, "the scales are"),
        ({"swiglu_fusion": 0}, UnsupportedError, "swiglu_fusion of 1 or 2"),
        ({"swiglu_limit_after_activation": 1}, UnsupportedError, "swiglu_limit_after_activation"),
        ({"quant_type": "fp8"}, UnsupportedError, "GPU kernels"),
    ],
)
def test_what_does_not_fit_is_refused(change, error, message, tmp_path):
    save_node(
        path := tmp_path / "model.onnx", "QMoE", quantized_inputs(block=32), **{"block_size": 32} | SWIGLU | change
    )
    with pytest.raises(error, match=f"QMoE.*{message}"):
        netkiln.load(path)
