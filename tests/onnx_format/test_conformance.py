"""ONNX's node tests through `netkiln.backend`, and the cases whose answers ONNX Runtime gave."""

import os
import random
from pathlib import Path

import numpy as np
import onnx
import pytest
from check import folder_cases
from support.onnx_cases import check_outputs, node_case, node_names, run

import netkiln.backend
from netkiln.errors import UnsupportedError

pytestmark = pytest.mark.filterwarnings("ignore:ignoring a false shape annotation")

REFUSED_DOMAINS = {"ai.onnx.preview.training"}
CASES = list(folder_cases(Path(__file__).parent / "cases"))
SHARDS = 64


def shard(number):
    names = node_names()
    random.Random(0).shuffle(names)
    return map(node_case, names[number::SHARDS])


def is_refused(model):
    return not REFUSED_DOMAINS.isdisjoint(node.domain for node in model.graph.node)


every_shard = pytest.mark.parametrize(
    "number", [0, *(pytest.param(number, marks=pytest.mark.slow) for number in range(1, SHARDS))]
)


@every_shard
def test_node_tests_through_the_backend(number, subtests, monkeypatch):
    if "NETKILN_GUARD" not in os.environ:
        monkeypatch.setenv("NETKILN_GUARD", ("", "end", "start")[number % 3])
    for case in shard(number):
        with subtests.test(case.name):
            if is_refused(model := onnx.load(case.path)):
                with pytest.raises(UnsupportedError, match="not the domain"):
                    netkiln.backend.prepare(model)
            else:
                outputs = netkiln.backend.run_model(model, list(case.inputs.values()))
                check_outputs(dict(zip(case.outputs, outputs, strict=True)), case)


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
@pytest.mark.parametrize(
    ("engine", "via"),
    [("reference", None), ("reference", "onnx"), pytest.param("compile", None, marks=pytest.mark.slow)],
)
def test_case(case, engine, via):
    check_outputs(run(case, engine, via), case)


def test_the_backend_runs_one_node():
    node = onnx.helper.make_node("Softmax", ["x"], ["y"], axis=0)
    outputs = netkiln.backend.run_node(node, [np.zeros((2, 2), np.float32)], opset_version=11)
    assert outputs["y"].tolist() == outputs[0].tolist() == [[0.25, 0.25], [0.25, 0.25]]
    assert netkiln.backend.supports_device("CPU") and not netkiln.backend.supports_device("CUDA:1")
