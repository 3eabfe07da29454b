"""ONNX's node tests, saved as NNEF. A case may be refused, but an answer must be right."""

import contextlib
import random
import re

import numpy as np
import pytest
from support.nnef_models import TRACT, by_netkiln, by_tract, write_model
from support.onnx_cases import check_outputs, compare, node_case, node_names

import netkiln
from netkiln import errors

SHARDS = 96

# Where tract's answer is wrong: the node tests that it spoils, one statement that shows the fault, and the true answer.
TRACT_FAULTS = {
    "the greatest of -inf is the least finite float": (
        r"attention_.*(nan_robustness|fullymasked|mode3_softmax_precision|structural_empty|rank4_mask).*expanded",
        "y = max_reduce(a, axes = [0]);",
        {"a": np.float32([-np.inf, -np.inf])},
        np.float32([-np.inf]),
    ),
    "a division is a product with the reciprocal": (
        r"dynamicquantizelinear(_expanded)?$",
        "y = div(a, b);",
        {"a": np.float32([-2.5, 0.5]), "b": np.float32([5 / 255])},
        np.float32([-2.5, 0.5]) / np.float32(5 / 255),
    ),
}
ROUNDED_TOO_OFTEN = r"logsoftmax_small_log_probability_float16.*expanded(_ver18)?$"
SPOILED = "|".join([ROUNDED_TOO_OFTEN, *(pattern for pattern, *_ in TRACT_FAULTS.values())])


@pytest.mark.parametrize("fault", TRACT_FAULTS)
def test_the_fault_is_tracts_own(fault, tmp_path):
    _, body, inputs, want = TRACT_FAULTS[fault]
    model = write_model(tmp_path, body, inputs, TRACT)
    assert np.array_equal(by_netkiln(model, inputs)[0], want)
    assert not np.array_equal(by_tract(model, inputs)[0], want)


def test_tract_loses_small_float16_logarithms_in_the_onnx_file_too():
    tract, names = pytest.importorskip("tract"), node_names(ROUNDED_TOO_OFTEN)
    assert names
    for case in map(node_case, names):
        (y,) = tract.onnx().load(str(case.path)).into_model().into_runnable().run(list(case.inputs.values()))
        with pytest.raises(AssertionError, match="Not equal to tolerance"):
            compare([y.to_numpy()], list(case.outputs.values()), case)


def tier(number):
    return [pytest.mark.slow] * (number > 0) + [pytest.mark.exhaustive] * (number % 12 > 0)


@pytest.mark.parametrize("number", [pytest.param(number, marks=tier(number)) for number in range(SHARDS)])
def test_node_tests(number, tmp_path, subtests):
    tract, names, written = pytest.importorskip("tract"), node_names(), 0
    random.Random(0).shuffle(names)
    for case in map(node_case, shard := names[number::SHARDS]):
        try:
            netkiln.save(netkiln.load(case.path), path := tmp_path / f"{case.name}.nnef")
        except errors.UnsupportedError:
            continue
        written += 1
        with subtests.test(case.name):
            check_outputs(netkiln.compile(path).run(case.inputs), case)
            if not re.search(SPOILED, case.name):
                with contextlib.suppress(tract.TractError):
                    compare(by_tract(path, case.inputs), list(case.outputs.values()), case)
    assert written > len(shard) / 3
