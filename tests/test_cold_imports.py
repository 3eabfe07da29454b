"""A first compile imports only what its model needs, and the shortcuts leave the packages whole."""

import subprocess
import sys
import textwrap

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import helper

import netkiln
from netkiln import formats, ir
from netkiln.formats.onnx.tensors import CODES, DTYPES, Tensors

MODEL = """<ir_version: 9, opset_import: ["": 17]>
g (float[n, 2, 5, 5] x) => (float[n, 48] y)
<float[3, 2, 2, 2] w = {%s}, int64[2] rows = {0, -1}> {
    c = Conv <kernel_shape = [2, 2]> (x, w)
    h = Cast <to = 10> (c)
    f = Cast <to = 1> (h)
    r = Reshape (f, rows)
    y = Softmax (r)
}""" % ", ".join(["0.5"] * 24)  # noqa: UP031

UNNEEDED = {"ml_dtypes", "onnx", "pydantic", "rich", "typer", "safetensors", "torch", "importlib.metadata"}


def output_of(script, *arguments):
    command = [sys.executable, "-c", textwrap.dedent(script), *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout.split()


@pytest.fixture
def path(tmp_path, monkeypatch):
    monkeypatch.setenv("NETKILN_CACHE_DIR", str(tmp_path / "cache"))
    onnx.save(onnx.parser.parse_model(MODEL), tmp_path / "model.onnx")
    return tmp_path / "model.onnx"


def test_a_plain_compile_imports_nothing_slow(path):
    script = """
        import sys, numpy as np, netkiln
        y = netkiln.compile(sys.argv[1], shapes={"x": [1, 2, 5, 5]}).run({"x": np.ones((1, 2, 5, 5), "f")})["y"]
        assert abs(y * 48 - 1).max() < 1e-6
        print(*sys.modules)"""
    modules = set(output_of(script, path))
    assert "netkiln.plan" in modules
    assert not UNNEEDED & modules
    assert not {"netkiln.formats.onnx.rows.microsoft", "netkiln.backends.cpu.templates.trees.code"} & modules
    assert not any(f"netkiln.formats.{f.package}" in modules for f in formats.FORMATS if f is not formats.ONNX)


def test_onnx_is_whole_when_imported_after_a_model_was_read(path):
    script = """
        import pickle, sys, netkiln
        graph = netkiln.load(sys.argv[1])
        from netkiln.formats.onnx import library
        assert "onnx" not in sys.modules
        import onnx
        assert onnx.ModelProto is onnx.onnx_ml_pb2.ModelProto is library.onnx.ModelProto
        netkiln.save(graph, sys.argv[1])
        onnx.checker.check_model(pickle.loads(pickle.dumps(onnx.load(sys.argv[1]))), full_check=True)"""
    output_of(script, path)


def test_the_sets_of_types_know_those_that_the_user_imports_later():
    script = """
        import sys, numpy as np
        from netkiln import ir
        assert np.dtype("complex64") not in ir.ANY and ir.F16 in ir.FLOATS - ir.dtypes.TINY_FLOATS
        assert "ml_dtypes" not in sys.modules
        import ml_dtypes
        assert np.zeros(1, ml_dtypes.float8_e5m2).dtype in ir.FLOATS
        assert np.dtype(ml_dtypes.int4) in ir.SIGNED and np.dtype(ml_dtypes.int4) not in ir.FLOATS
        assert np.dtype(ml_dtypes.float8_e3m4) not in ir.ANY
        assert ir.BF16 == ml_dtypes.bfloat16"""
    output_of(script)


def test_a_set_of_types_mixes_with_plain_sets():
    halves, complex64 = {np.dtype(np.float16), np.dtype(ml_dtypes.bfloat16)}, np.dtype(np.complex64)
    assert ir.NARROW_FLOATS - ir.dtypes.TINY_FLOATS == halves == halves & ir.FLOATS == ir.FLOATS & halves
    assert halves <= ir.FLOATS and not halves <= ir.INTEGERS and halves - ir.FLOATS == set()
    assert {complex64} | ir.dtypes.HALVES == halves | {complex64}
    assert hash(ir.dtypes.HALVES) == hash(frozenset(halves))


def test_the_type_codes_are_onnxs():
    expected = {code: helper.tensor_dtype_to_np_dtype(code) for code in helper.get_all_tensor_dtypes()}
    assert dict(DTYPES) == {code: dtype for code, dtype in expected.items() if dtype.kind != "c"}


@pytest.mark.parametrize("raw", [False, True])
@pytest.mark.parametrize("dtype", "?bBhHiIlLefd")
def test_tensors_decode_as_onnx_encodes_them(dtype, raw):
    array = np.array([[0, 1, -3], [100, -128, 70000]]).clip(None, 60000).astype(dtype)
    tensor = helper.make_tensor("t", CODES[array.dtype], array.shape, array.tobytes() if raw else array, raw)
    np.testing.assert_array_equal(Tensors(memoryview(b"")).array(tensor), array, strict=True)
    tensor.dims[0] = 3
    with pytest.raises(netkiln.Error, match="does not make"):
        Tensors(memoryview(b"")).array(tensor)
