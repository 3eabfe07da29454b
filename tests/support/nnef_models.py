"""Small NNEF models written as text, and the answers of the format's two other engines."""

from pathlib import Path

import numpy as np
import pytest

import netkiln
from netkiln.formats.nnef.tensors import encode_tensor
from netkiln.reference import evaluate

CASES = Path(__file__).parents[1] / "nnef" / "cases"
KHRONOS = "extension KHR_enable_fragment_definitions, KHR_enable_operator_expressions;"
TRACT = "".join(f"extension tract_registry tract_{name};" for name in ("core", "onnx", "transformers"))


def floats(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def declaration(name, array):
    kind = {"f": "scalar", "i": "integer", "b": "logical"}[array.dtype.kind]
    return f"{name} = external<{kind}>(shape = {list(array.shape)});"


def write_model(folder, body, inputs, heading=KHRONOS, outputs="y", **variables):
    """A folder whose graph declares the inputs, and then has these statements."""
    externals = "\n".join(declaration(name, array) for name, array in inputs.items())
    text = f"version 1.0;\n{heading}\ngraph g({', '.join(inputs)}) -> ({outputs})\n{{\n{externals}\n{body}\n}}\n"
    (folder / "graph.nnef").write_text(text)
    for label, array in variables.items():
        (folder / f"{label}.dat").write_bytes(encode_tensor(array))
    return folder


def by_netkiln(path, inputs):
    return list(evaluate(netkiln.load(path), inputs).values())


def by_tract(path, inputs):
    tract = pytest.importorskip("tract")  # it has no wheel for Linux on Arm
    model = tract.nnef().with_onnx().with_tract_transformers().load(str(path)).into_runnable()
    return [y.to_numpy() for y in model.run([np.array(x, order="C") for x in inputs.values()])]


def by_khronos(path, inputs, lowered=()):
    """Its integers have 32 bits, and here become our 64."""
    nnef = pytest.importorskip("nnef", reason="it has no wheel for ARM Linux")
    with nnef.Session(str(path), lowered=list(lowered)) as run:
        outputs = run(*(np.array(x, np.int32 if x.dtype == np.int64 else x.dtype, order="C") for x in inputs.values()))
        return [np.array(y, np.int64 if y.dtype == np.int32 else y.dtype) for y in outputs]


def assert_agree(got, want):
    for one, other in zip(got, want, strict=True):
        np.testing.assert_allclose(one, other, rtol=1e-4, atol=1e-5, strict=True)
