"""Operators at symbolic sizes, and in corners that ONNX's node tests leave out. ONNX Runtime gives the answers."""

import numpy as np
import onnx
import pytest
from support.onnx_cases import ENGINES
from support.single_nodes import Fixed, assert_matches
from support.symbolic_nodes import normal, save_symbolic

import netkiln
from netkiln.formats.onnx.table import TABLE


def ints(*values):
    return np.array(values, np.int64)


def fixed(*values):
    return Fixed(ints(*values))


IMAGE, CUBE, MATRIX = normal(2, 4, 7, 6), normal(3, 4, 5), normal(4, 5)
CHANNELS = [Fixed(abs(normal(4, n))[:, 0].copy()) for n in range(1, 5)]
POOL = {"kernel_shape": [3, 2], "strides": [2, 3]}
SPECIAL = np.float32([0, -0.0, 1e-20, -1e-5, 0.5, -1, 1, 3, -30, 89, -89, 1e30, np.inf, -np.inf, np.nan])
ROWS, UPDATES = ints([2], [0], [2], [-1]), normal(4, 4, 5)
CROPPING, CROP = "tf_crop_and_resize", Fixed(np.float32([0, 0, 0, 0.3, 1, 1, 1, 0.9]))  # 0.3 * 5 is a tie
QKV = [normal(2, 4, 3, 8), normal(2, 2, 5, 8), normal(2, 2, 5, 6)]

CASES = [
    *((name, [SPECIAL], {}) for name in ("Asin", "Acos", "Sinh", "Cosh", "Asinh", "Acosh", "Atanh", "IsInf")),
    *((name, [SPECIAL[:-3]], {}) for name in ("Softplus", "Sigmoid", "Elu", "Selu", "Softsign", "HardSwish", "Sign")),
    ("Clip", [MATRIX], {"version": 9, "min": -0.5}),
    ("Pow", [ints(2, -3, 4), np.float32([3, 2, 0.5])], {}),
    ("Where", [MATRIX > 0, MATRIX, MATRIX[:1]], {}),
    ("BitShift", [np.uint8([1, 200]), np.uint8([7, 2])], {"direction": "LEFT"}),
    ("Gemm", [MATRIX, normal(3, 4), normal(3)], {"transA": 1, "transB": 1, "alpha": 0.5, "beta": 2.0}),
    ("Reshape", [CUBE, fixed(0, -1)], {}),
    ("Reshape", [CUBE, ints(0, -1, 2)], {"static": [(1, 0)]}),
    ("Reshape", [normal(0, 3), ints(3, 0)], {"static": [(1, 0)], "allowzero": 1}),
    ("Flatten", [CUBE], {"axis": -1}),
    ("Expand", [normal(3, 1), ints(2, 1, 4)], {"static": [(1, 0)]}),
    ("Tile", [MATRIX, ints(2, 3)], {"static": [(1, 0)]}),
    ("Split", [CUBE], {"axis": 2, "num_outputs": 3, "outputs": 3}),
    ("Split", [CUBE, ints(1, 3)], {"axis": 1, "outputs": 2, "static": [(1, 0)]}),
    ("Slice", [CUBE], {"version": 9, "starts": [1, -3], "ends": [100, -1]}),
    ("Slice", [CUBE, fixed(-100, 3), fixed(-200, 0), fixed(0, 2), fixed(-1, -2)], {}),
    ("Slice", [CUBE, ints(-2, 9), ints(2**62, -9), fixed(1, 2), fixed(1, -2)], {"static": [(1, 0), (2, 0)]}),
    ("Pad", [MATRIX, ints(1, -2, -1, 3)], {"static": [(1, 0)]}),
    ("Pad", [MATRIX], {"version": 10, "pads": [1, 0, 0, 2], "value": 3.0}),
    *(("Pad", [MATRIX, fixed(2, -1, 1, 3)], {"mode": mode}) for mode in ("reflect", "edge")),
    ("Pad", [MATRIX, fixed(2, 1, 1, 3)], {"mode": "wrap"}),
    ("Range", [np.int32(7), np.int32(-4), np.int32(-3)], {}),
    ("Trilu", [CUBE, np.int64(-1)], {"upper": 0}),
    ("EyeLike", [MATRIX], {"k": 1}),
    ("GatherElements", [CUBE, ints([[-1, 0]], [[2, 1]])], {"axis": 1}),
    ("GatherND", [CUBE, ints([[1]], [[-1]], [[0]])], {"batch_dims": 1, "static": [(1, 2)]}),
    *(("ScatterND", [CUBE, ROWS, UPDATES], {"reduction": kind, "static": [(1, 1)]}) for kind in ("add", "max")),
    ("Scatter", [MATRIX, ints([1, 0], [3, 2]), normal(2, 2)], {"version": 9}),
    ("OneHot", [ints(0, -1, 5), np.int64(3), np.float32([2, 7])], {"axis": 0}),
    ("NonZero", [CUBE > 0.5], {}),
    ("Compress", [CUBE, np.array([True, False, True])], {"axis": 2}),
    ("CumSum", [CUBE, Fixed(np.int64(1))], {"exclusive": 1, "reverse": 1}),
    ("ArgMin", [CUBE.round()], {"axis": 1, "select_last_index": 1}),
    ("ReduceMean", [np.int32([[1, 2], [-7, 2]])], {"version": 13, "axes": [1]}),
    ("ReduceLogSumExp", [100 * CUBE, fixed(0, -1)], {"keepdims": 0}),
    *((name, [CUBE], {"version": 11}) for name in ("Softmax", "LogSoftmax", "Hardmax")),
    ("Hardmax", [normal(3, 0)], {}),
    ("Resize", [IMAGE, CROP, Fixed(np.float32([1, 1, 1, 0.5]))], {"coordinate_transformation_mode": CROPPING}),
    ("LayerNormalization", [CUBE, Fixed(MATRIX)], {"axis": 1, "outputs": 3}),
    ("BatchNormalization", [IMAGE, *CHANNELS], {"version": 9}),
    ("InstanceNormalization", [IMAGE, *CHANNELS[:2]], {}),
    ("GroupNormalization", [IMAGE, *CHANNELS[:2]], {"num_groups": 2}),
    ("LRN", [IMAGE], {"size": 3, "alpha": 0.5}),
    ("Conv", [IMAGE, Fixed(normal(6, 2, 3, 2))], {"group": 2, "strides": [2, 3], "auto_pad": "SAME_LOWER"}),
    ("ConvTranspose", [IMAGE, Fixed(normal(4, 3, 3, 2))], {"group": 2, "strides": [2, 3], "output_padding": [1, 2]}),
    ("ConvTranspose", [IMAGE, Fixed(normal(4, 1, 3, 3))], {"strides": [2, 2], "output_shape": [14, 12]}),
    ("MaxPool", [IMAGE], {**POOL, "ceil_mode": 1, "pads": [1, 0, 1, 1], "outputs": 2}),
    ("MaxPool", [IMAGE], {**POOL, "storage_order": 1, "outputs": 2}),
    ("MaxPool", [IMAGE], {**POOL, "strides": [2, 1], "auto_pad": "SAME_UPPER"}),
    ("AveragePool", [IMAGE], {**POOL, "auto_pad": "SAME_UPPER"}),
    ("AveragePool", [IMAGE], {**POOL, "ceil_mode": 1, "pads": [1, 1, 0, 0], "count_include_pad": 1}),
    ("LpPool", [IMAGE], {**POOL, "p": 3, "dilations": [2, 1]}),
    ("GlobalLpPool", [IMAGE], {"p": 3}),
    ("Attention", [*QKV, normal(3, 5)], {"version": 23, "scale": 0.3}),
    ("Attention", QKV, {"version": 23, "is_causal": 1, "static": [(0, 3)]}),
    ("RotaryEmbedding", [QKV[0], normal(2, 3, 4), normal(2, 3, 4) / 2], {"version": 23, "interleaved": 1}),
]


@pytest.fixture(params=CASES, ids=[f"{case[0]}-{at}" for at, case in enumerate(CASES)])
def case(request, tmp_path):
    op_type, inputs, options = request.param
    path, feeds = save_symbolic(tmp_path, op_type, inputs, **options)
    return path, feeds, ENGINES["onnxruntime"](path, feeds)


@pytest.mark.parametrize("engine", ["reference", pytest.param("compile", marks=pytest.mark.slow)])
def test_operator_matches_onnx_runtime(case, engine):
    path, feeds, expected = case
    assert_matches(ENGINES[engine](path, feeds), expected)


@pytest.mark.parametrize("opset", [13, 18, 23])
def test_written_operator_is_valid_and_runs_in_onnx_runtime(case, opset):
    path, feeds, expected = case
    netkiln.save(netkiln.load(path), saved := path.with_name("saved.onnx"), opset=opset)
    onnx.checker.check_model(saved, full_check=True)
    assert onnx.load(saved).opset_import[0].version == opset
    assert_matches(ENGINES["onnxruntime"](saved, feeds), expected)


def test_no_operator_has_two_readers_in_one_opset():
    for name, entries in TABLE.complete().readers.items():
        assert all(sum(entry.suits(opset) for entry in entries) <= 1 for opset in range(64)), name


def test_written_primitives_run_in_onnx_runtime(case):
    path, feeds, expected = case
    netkiln.save(netkiln.ir.expand(netkiln.load(path)), saved := path.with_name("saved.onnx"))
    onnx.checker.check_model(saved, full_check=True)
    assert_matches(ENGINES["onnxruntime"](saved, feeds), expected)
