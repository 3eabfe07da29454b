"""Written packages avoid what coremltools' source says that Apple's runtime refuses or gets wrong."""

import numpy as np
import onnx
import pytest
from check import compare
from support.apple_cases import TRAPS, written_case
from support.coreml import judge, operators, random

import netkiln
from netkiln import ir
from netkiln.ops.convolution import same_pads
from netkiln.ops.pooling import AveragePool, MaxPool
from netkiln.ops.quantization import Dequantize
from netkiln.ops.spatial import DepthToSpace, SpaceToDepth
from netkiln.reference import evaluate

N, M = ir.symbol("n"), ir.symbol("m")


@pytest.fixture
def written(tmp_path):
    """Gives the judged spec of a function's package, and a function that runs the package."""

    def write(body, *types, **options):
        with ir.Builder() as builder:
            inputs = [builder.input(name, ir.TensorType(t[0], t[1:])) for name, t in zip("xy", types, strict=False)]
            graph = builder.finish({"out": body(*inputs)})
        netkiln.save(graph, path := tmp_path / "model.mlpackage", **options)
        loaded = netkiln.load(path)
        return judge(path), lambda *arrays: evaluate(loaded, dict(zip("xy", arrays, strict=False)))["out"]

    return write


@pytest.mark.parametrize("name", TRAPS)
def test_the_cases_for_apples_runtime_are_right_in_netkiln(name, tmp_path):
    case = written_case(name, tmp_path)
    assert not {"pow", "depth_to_space", "space_to_depth"} & set(operators(judge(case.path)))
    compare(evaluate(netkiln.load(case.path), case.inputs)["y"], case.outputs["y"], case)


def test_an_onnx_input_with_a_default_becomes_a_constant(tmp_path):
    text = (
        '<ir_version: 8, opset_import: ["": 17]> g (float[2] x, float[2] w = {3, 4}) => (float[2] y) { y = Mul(x, w) }'
    )
    onnx.save(onnx.parser.parse_model(text), tmp_path / "model.onnx")
    netkiln.save(netkiln.load(tmp_path / "model.onnx"), path := tmp_path / "model.mlpackage")
    assert [x.name for x in judge(path).description.input] == ["x"]
    assert evaluate(netkiln.load(path), {"x": np.float32([1, 2])})["y"].tolist() == [3, 8]


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize("base", [np.float32(2), np.full((2, 1), 2, "f4"), np.float32(2.0004), np.int32(2)], ids=repr)
def test_pow_never_has_a_constant_base_of_two(base, precision, written):
    x = np.array([0, 1, 3, 12], base.dtype)
    spec, run = written(lambda x: ir.Pow()(ir.constant(base), x), (x.dtype, 4), precision=precision)
    assert "pow" not in operators(spec)
    np.testing.assert_allclose(run(x), base**x, rtol=1e-6 if precision == "fp32" else 5e-3)


@pytest.mark.parametrize(("op", "combine"), [(MaxPool, np.max), (AveragePool, np.mean)])
def test_a_pool_over_one_axis_is_never_same_lower(op, combine, written):
    spec, run = written(lambda x: op((2,), (2,), (1,), same_pads([N], [2], [2], [1], lower=True))(x), (ir.F32, 1, 1, N))
    assert "same_lower" not in str(spec)
    x = random(1, 1, 5)
    np.testing.assert_allclose(run(x)[0, 0], [combine(x[0, 0, a:b]) for a, b in ((0, 1), (1, 3), (3, 5))], rtol=1e-6)


def test_concat_gets_no_empty_operand(written):
    x = random(2, 3)
    for body, wanted, joins in (
        (lambda x: ir.concat([x[:0], x]), x, 0),
        (lambda x: ir.concat([x, x[:0], x]), np.concatenate([x, x]), 1),
        (lambda x: ir.concat([x[:0], x[:0]], 1), np.zeros((0, 6)), 0),
    ):
        spec, run = written(body, (ir.F32, 2, 3))
        block = spec.mlProgram.functions["main"].block_specializations["CoreML7"]
        assert [len(op.inputs["values"].arguments) for op in block.operations if op.type == "concat"] == [2] * joins
        np.testing.assert_array_equal(run(x), wanted, strict=wanted.size > 0)


@pytest.mark.parametrize("op", [DepthToSpace, SpaceToDepth])
@pytest.mark.parametrize("mode", ["DCR", "CRD"])
def test_a_block_of_one_is_left_out(op, mode, written):
    spec, run = written(op(1, mode), (ir.F32, 1, 2, 2, 3))
    assert operators(spec) == ["identity"]
    np.testing.assert_array_equal(run(x := random(1, 2, 2, 3)), x)


def test_a_model_without_inputs_asks_for_ios_18(written):
    spec, run = written(lambda: ir.constant(np.float32([1, 2])))
    assert (spec.specificationVersion, spec.mlProgram.functions["main"].opset) == (9, "CoreML8")
    assert run().tolist() == [1, 2]


def pool_if_long(x):
    pool = MaxPool((80,), (1,), (1,), ((0, 0),))
    return ir.cond(ir.constant(N) >= 80, lambda: [pool(x[None, None]).sum()], lambda: [x.sum()])[0]


@pytest.mark.parametrize(
    ("body", "shapes", "wanted"),
    [
        (lambda x: x.reshape(-1, 3), [[N]], [(3, 3, 4095)]),
        (lambda x: x.reshape(-1, 7).reshape(-1, 11), [[N]], [(77, 77, 4081)]),
        (lambda x: MaxPool((8000,), (1,), (1,), ((0, 0),))(x[None, None]), [[N]], [(8000, 8000, 16000)]),
        (lambda x: x + ir.constant(random(512))[:N], [[N]], [(1, 1, 512)]),
        (lambda x: x + ir.take(ir.constant(random(512)), ir.iota(N)), [[N]], [(1, 1, 512)]),
        (lambda x: ir.take(x, np.array([2, -70])), [[N]], [(70, 70, 4096)]),
        (pool_if_long, [[N]], [(1, 80, 4096)]),
        (lambda x, y: x.reshape(-1, 101).sum() + y.reshape(-1, 5), [[N], [M]], [(101, 101, 4040), (5, 5, 4095)]),
        (lambda past, new: ir.concat([past, new]).sum() * new, [[N], [M]], [(0, 1, 4096), (1, 1, 4096)]),
    ],
)
def test_the_model_runs_at_its_default_sizes_and_at_the_ends_of_its_ranges(body, shapes, wanted, written):
    spec, run = written(body, *((ir.F32, *shape) for shape in shapes))
    arrays = [x.type.multiArrayType for x in spec.description.input]
    ranges = [
        (x.shapeRange.sizeRanges[0].lowerBound, x.shape[0], x.shapeRange.sizeRanges[0].upperBound) for x in arrays
    ]
    assert ranges == wanted
    for sizes in list(zip(*ranges, strict=True))[:2]:
        assert run(*map(random, sizes)).size


@pytest.mark.parametrize(("scale", "stays_packed"), [(2e-8, False), (1e-6, False), (1e-3, True)])
def test_a_tiny_scale_survives_float16(scale, stays_packed, written):
    codes = np.arange(100, 124, dtype=np.int8)
    spec, run = written(
        lambda x: x * Dequantize()(ir.constant(codes), np.float32(scale)), (ir.F32, 24), precision="fp16"
    )
    assert ("constexpr_affine_dequantize" in operators(spec)) == stays_packed
    np.testing.assert_allclose(run(np.full(24, 1000, "f4")), 1000 * scale * codes.astype(float), rtol=2e-3, atol=4e-5)
