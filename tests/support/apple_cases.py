"""Small ONNX models that meet the faults and limits of Apple's runtime."""

from typing import NamedTuple

import numpy as np
import onnx
from check import Case
from onnx.reference import ReferenceEvaluator

import netkiln


class Trap(NamedTuple):
    text: str
    inputs: dict
    weights: dict = {}  # noqa: RUF012 (never changed)
    precision: str = "fp32"
    answer: np.ndarray | None = None
    """Without one, ONNX's reference evaluator gives it."""


def _ramp(*shape):
    return np.arange(1, 1 + np.prod(shape), dtype=np.float32).reshape(shape) / 2


_TWO = {"two": np.float32(2)}
_SCALES = np.float32([1e-8, 2e-8, 1e-6, 1e-3])
_CODES = np.random.default_rng(0).integers(0, 127, (64, 4), np.int8)
_BYTES = np.random.default_rng(1).integers(100, 255, (1, 64), np.uint8)
_POOL = 'kernel_shape=[2], strides=[2], auto_pad="SAME_LOWER"'
_CACHE = "(float[1,p,4] past, float[1,n,4] x) => (float[1,?,4] y) { y = Concat<axis=1>(past, x) }"

TRAPS = {
    "input_with_default": Trap("(float[2] x, float[2] w = {3, 4}) => (float[2] y) { y = Mul(x, w) }", {"x": _ramp(2)}),
    "no_inputs": Trap("() => (float[2] y) { y = Neg(w) }", {}, {"w": _ramp(2)}),
    "pow_of_two": Trap("(float[6] x) => (float[6] y) { y = Pow(two, x) }", {"x": _ramp(6)}, _TWO),
    "pow_of_two_fp16": Trap("(float[6] x) => (float[6] y) { y = Pow(two, x) }", {"x": _ramp(6)}, _TWO, "fp16"),
    "pow_of_integer_two": Trap(
        "(int32[3] x) => (int32[3] y) { y = Pow(two, x) }", {"x": np.int32([0, 3, 12])}, {"two": np.int32(2)}
    ),
    "pow_of_broadcast_two": Trap(
        "(float[1] x, float[n] z) => (float[n] y) { s = Shape(z) b = Expand(two, s) y = Pow(b, x) }",
        {"x": np.float32([5]), "z": _ramp(3)},
        _TWO,
    ),
    "max_pool_same_lower": Trap(
        f"(float[1,1,n] x) => (float[1,1,?] y) {{ y = MaxPool<{_POOL}>(x) }}",
        {"x": _ramp(1, 1, 5)},
        answer=np.float32([[[0.5, 1.5, 2.5]]]),  # the reference evaluator loses the first window
    ),
    "average_pool_same_lower": Trap(
        f"(float[1,1,n] x) => (float[1,1,?] y) {{ y = AveragePool<{_POOL}>(x) }}", {"x": _ramp(1, 1, 5)}
    ),
    "concat_of_empty": Trap(
        "(float[2,3] x) => (float[4,3] y) { y = Concat<axis=0>(x, none, x) }", {"x": _ramp(2, 3)}, {"none": _ramp(0, 3)}
    ),
    "block_of_one": Trap(
        """(float[1,2,2,3] x) => (float[1,2,2,3] y) {
            d = DepthToSpace<blocksize=1>(x) y = SpaceToDepth<blocksize=1>(d) }""",
        {"x": _ramp(1, 2, 2, 3)},
    ),
    "reshape_to_threes": Trap(
        "(float[n] x) => (float[?,3] y) { y = Reshape(x, shape) }", {"x": _ramp(6)}, {"shape": np.int64([-1, 3])}
    ),
    "long_pool": Trap(
        "(float[1,1,n] x) => (float[1,1,?] y) { y = MaxPool<kernel_shape=[8000]>(x) }", {"x": _ramp(1, 1, 8002)}
    ),
    "constant_index": Trap("(float[n] x) => (float y) { y = Gather(x, at) }", {"x": _ramp(12)}, {"at": np.int64(9)}),
    "cache": Trap(_CACHE, {"past": _ramp(1, 3, 4), "x": _ramp(1, 2, 4)}),
    "empty_cache": Trap(_CACHE, {"past": _ramp(1, 0, 4), "x": _ramp(1, 2, 4)}),
    "tiny_weight_scales": Trap(
        "(float[1,64] x) => (float[1,4] y) { w = DequantizeLinear<axis=1>(q, s) y = MatMul(x, w) }",
        {"x": _BYTES.astype(np.float32)},
        {"q": _CODES, "s": _SCALES},
        "fp16",
    ),
    "tiny_scales_of_integer_sums": Trap(
        "(uint8[1,64] x) => (float[1,4] y) { a = MatMulInteger(x, q) c = Cast<to=1>(a) y = Mul(c, s) }",
        {"x": _BYTES},
        {"q": _CODES, "s": _SCALES},
        "fp16",
    ),
    "product_of_scales": Trap(
        """(uint8[1,64] x, float[1] step) => (float[1,4] y) {
            a = MatMulInteger(x, q) c = Cast<to=1>(a) both = Mul(step, s) y = Mul(c, both) }""",
        {"x": _BYTES, "step": np.float32([1e-4])},
        {"q": _CODES, "s": np.full(4, 1e-4, np.float32)},
        "fp16",
    ),
    "scales_beyond_float16": Trap(
        "(float[4] x) => (float[4] y) { small = Div(x, huge) y = Mul(small, huge) }",
        {"x": 1000 * _ramp(4)},
        {"huge": np.float32(1e6)},
        "fp16",
    ),
}


def written_case(name, folder):
    """The case of the package that netkiln writes for one of the traps."""
    text, inputs, weights, precision, answer = TRAPS[name]
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 21]> trap {text}')
    model.graph.initializer.extend(onnx.numpy_helper.from_array(np.asarray(x), key) for key, x in weights.items())
    onnx.save(model, folder / "trap.onnx")
    netkiln.save(netkiln.load(folder / "trap.onnx"), path := folder / "trap.mlpackage", precision=precision)
    expected = ReferenceEvaluator(model).run(None, inputs)[0] if answer is None else answer
    return Case(name, path, inputs, {"y": np.asarray(expected)}, 1e-5 if precision == "fp32" else 1e-2, 0)
