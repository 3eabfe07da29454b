"""Runs the packages that netkiln writes in Apple's runtime, which only macOS has."""

import json
import platform
import sys
from pathlib import Path

import numpy as np
import pytest
from check import compare, folder_cases
from support import onnx_cases
from support.apple_cases import TRAPS, written_case
from support.coreml import ct

import netkiln
from netkiln.errors import UnsupportedError

pytestmark = pytest.mark.skipif(sys.platform != "darwin", reason="Apple's runtime needs macOS")

_ARRAY_TYPES = {"FLOAT32": np.float32, "FLOAT16": np.float16, "INT32": np.int32}
_MACOS_15_SPECIFICATION = 9


def as_feature(array, feature):
    """A scalar travels as a vector of one, and more than five axes with the leading ones merged."""
    described = feature.type.multiArrayType
    array = np.atleast_1d(array).astype(_ARRAY_TYPES[described.ArrayDataType.Name(described.dataType)])
    return array.reshape(-1, *array.shape[-4:]) if array.ndim > 5 else array


def check_in_apples_runtime(path, case):
    spec = ct.utils.load_spec(str(path))
    if spec.specificationVersion >= _MACOS_15_SPECIFICATION and int(platform.mac_ver()[0].split(".")[0]) < 15:
        pytest.skip("a model with no inputs needs macOS 15")
    ports = json.loads(spec.description.metadata.userDefined["netkiln.interface"])["ports"]
    features = {x.name: as_feature(case.inputs[ports[x.name]["name"]], x) for x in spec.description.input}
    # The GPU and the Neural Engine may compute in float16 whatever the program says.
    found = ct.models.MLModel(str(path), compute_units=ct.ComputeUnit.CPU_ONLY).predict(features)
    outputs = {ports[name]["name"]: np.asarray(array) for name, array in found.items()}
    for name, expected in case.outputs.items():
        got = outputs[name]
        if not 1 <= expected.ndim <= 5:
            got = got.reshape(expected.shape)
        compare(got.astype(expected.dtype), expected, case)


@pytest.mark.parametrize("name", TRAPS)
def test_what_the_writer_works_around(name, tmp_path, request):
    if name == "empty_cache":
        request.applymarker(pytest.mark.xfail(reason="Apple does not say whether an input may be empty"))
    case = written_case(name, tmp_path)
    check_in_apples_runtime(case.path, case)


@pytest.mark.parametrize("case", list(folder_cases(Path(__file__).parent / "cases")), ids=lambda case: case.name)
def test_coremltools_models_written_again(case, tmp_path):
    netkiln.save(netkiln.load(case.path), path := tmp_path / "again.mlpackage")
    check_in_apples_runtime(path, case)


@pytest.mark.slow
@pytest.mark.parametrize("part", range(10))
def test_onnx_node_tests(part, tmp_path):
    """Those with an empty tensor are left out, since Core ML does not promise to take one."""
    failures = {}
    for case in map(onnx_cases.node_case, onnx_cases.node_names()[part::10]):
        try:
            netkiln.save(netkiln.load(case.path), path := tmp_path / f"{case.name}.mlpackage")
        except UnsupportedError:
            continue
        if all(np.size(x) for x in (*case.inputs.values(), *case.outputs.values())):
            try:
                check_in_apples_runtime(path, case)
            except Exception as error:  # coremltools raises the base class too
                failures[case.name] = str(error)[:200]
    assert not failures
