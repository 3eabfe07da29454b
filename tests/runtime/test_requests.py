"""Runs that want only some outputs, that give places for them, or that are stopped."""

import itertools
import signal
import time

import numpy as np
import pytest
from support.onnx_text import assert_same, expected, floats, model_bytes
from support.processes import linux_only, output_of, start_python

import netkiln
from netkiln import api
from netkiln.errors import InputError, StoppedError
from netkiln.formats.onnx import read
from netkiln.runtime.builds import Options
from netkiln.runtime.requests import Request, StopFlag

BRANCHING = """net (float[n, 8] x, int64 trips, bool flag, string[k] words)
    => (float[] soft, float[] picked, int64[] count, float[] grown, float[] either, seq(float[]) parts, string[] loud)
    <float zero = {0}, int64[1] flat = {-1}> {
    turned = Transpose(x)
    square = MatMul(x, turned)
    soft = Softmax(square)
    line = Reshape(x, flat)
    positive = Greater(line, zero)
    kept = Compress(line, positive)
    again = Compress(line, positive)
    exponent = Exp(again)
    picked = Add(kept, exponent)
    count = Shape(kept)
    grown = Loop(trips, "", kept) <body = body (int64 at, bool on, float[?] old) => (bool still, float[?] new) {
        still = Identity(on)
        new = Concat <axis = 0> (line, old, line)
    }>
    either = If(flag) <
        then_branch = yes () => (float[] a) { a = Tanh(grown) },
        else_branch = no () => (float[] b) { b = Neg(line) }
    >
    parts = SplitToSequence(square)
    loud = StringNormalizer <case_change_action = "UPPER", locale = "C"> (words)
}"""


@pytest.mark.parametrize("guard", ["", "end"])
def test_any_subset_of_the_outputs_is_right(guard, monkeypatch):
    monkeypatch.setenv("NETKILN_GUARD", guard)
    content = model_bytes(BRANCHING)
    model = netkiln.compile(read(content))
    subsets = [names for size in (1, 2) for names in itertools.combinations(model.outputs, size)]
    for number, names in enumerate(subsets):
        # The sizes change from run to run, so whatever a skipped node left in the frame is stale.
        words = np.array(["a", "b"], object)
        inputs = {"x": floats(1 + number % 5, 8), "trips": np.array(number % 3), "flag": np.array(number % 2 == 0)}
        wanted = dict(zip(model.outputs, expected(content, inputs | {"words": words}), strict=True))
        got = model.run_request(inputs | {"words": words}, Request(frozenset(names)))
        assert set(got) == set(names)
        for name in names:
            assert_same(got[name], wanted[name])
    assert len(model._variants) == 1
    assert list(model.run(inputs | {"words": words})) == list(model.outputs)


def test_only_the_kernels_of_wanted_outputs_run():
    model = api.open_model(read(model_bytes(BRANCHING)), Options(profile=True), 1)
    inputs = {"x": floats(3, 8), "trips": 2, "flag": True, "words": ["a"]}

    def operators(*names):
        model.run_request(inputs, Request(frozenset(names), launched=(launched := [])))
        return {operator for launch in launched for operator in launch.site.operators}

    telling = {"MatMul", "Softmax", "Exp", "Concat", "Tanh"}
    assert operators("soft") & telling == {"MatMul", "Softmax"}
    assert operators("parts") & telling == {"MatMul"}
    assert operators("grown") & telling == {"Concat"}
    assert operators("either", "picked") & telling == {"Exp", "Concat", "Tanh"}


def test_checks_still_guard_the_outputs_that_are_wanted():
    text = """net (float[n] x, int64[1] at, int64[2] shape) => (float[] taken, float[] folded, float[] plain) {
        taken = Gather(x, at)
        shaped = Reshape(x, shape)
        folded = Exp(shaped)
        plain = Neg(x)
    }"""
    model = netkiln.compile(read(model_bytes(text)))
    inputs = {"x": np.float32([1, 2]), "at": [7], "shape": [3, 1000]}
    assert model.run_request(inputs, Request(frozenset(["plain"])))["plain"].tolist() == [-1, -2]
    for name in ("taken", "folded"):
        with pytest.raises(InputError):
            model.run_request(inputs, Request(frozenset([name])))


def test_an_output_is_made_in_a_destination_that_suits_it():
    model = netkiln.compile(read(model_bytes("net (float[n] x) => (float[n] y, float[n] z) { y = Neg(x) z = Abs(x) }")))
    places = {"y": np.zeros(2, np.float32), "z": np.zeros(1, np.float32)}
    got = model.run_request({"x": np.float32([1, -2])}, Request(destinations=places))
    assert got["y"] is places["y"]
    assert (got["y"].tolist(), got["z"].tolist(), places["z"].tolist()) == ([-1, 2], [1, 2], [0])


def test_a_stop_flag_ends_one_run_and_no_later_one():
    model = netkiln.compile(read(model_bytes("net (float[n] x) => (float[n] y) { y = Neg(x) }")))
    with pytest.raises(StoppedError):
        model.run_request({"x": np.float32([1])}, Request(stop=StopFlag(True)))
    assert model.run({"x": np.float32([1])})["y"].tolist() == [-1]


@linux_only
def test_ctrl_c_stops_a_long_run_that_has_no_loop():
    """The interpreter must still be in the first half of its table."""
    process = start_python("""
        import signal
        from netkiln.build import take, tanh, trace
        signal.signal(signal.SIGINT, signal.default_int_handler)
        def chain(x, at):
            y = x
            for _ in range(300):
                y = tanh(y @ x)
            return take(y, at, 0)
        model = netkiln.compile(trace(chain, x="f32[n, n]", at="i64[]"), threads=1)
        small, large = np.zeros((2, 2), np.float32), np.zeros((2048, 2048), np.float32)
        try:
            print(model.run({"x": small, "at": 0})["output"], flush=True)
            model.run({"x": large, "at": 0})
        except KeyboardInterrupt:
            (workspace,) = next(iter(model._variants.values()))._idle
            position = workspace.frame[netkiln.backends.cpu.runtime.program.Slot.POSITION]
            left = len(workspace.program.table) // 8 - position  # of which each of the launches has over 8 words
            print(left > 150 * 8, model.run({"x": small, "at": 0})["output"])
    """)
    assert process.stdout.readline() == "[0. 0.]\n"
    time.sleep(0.2)
    process.send_signal(signal.SIGINT)
    assert output_of(process) == "True [0. 0.]"
