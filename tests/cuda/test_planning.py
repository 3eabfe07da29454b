"""What needs neither Triton nor a GPU."""

import itertools
import random
import sys
from types import SimpleNamespace

import numpy as np
import pytest
from support.compiled import trace

import netkiln
from netkiln import ir
from netkiln.backends.cuda.arena import Arena
from netkiln.backends.cuda.program import Program
from netkiln.errors import UnsupportedError
from netkiln.ops.activations import Relu


def test_only_factors_are_stored_in_half_precision():
    def function(x):
        w = ir.constant(np.ones((64, 64), np.float32))
        hidden = Relu()(x @ w)
        return hidden @ w

    program = Program(trace(function, x=(8, 64)), "fp16")
    buffers = [[program.stored_type(x) for x in step.buffers] for steps in program.steps.values() for step in steps]
    assert buffers == [[ir.F32, ir.F16, ir.F16], [ir.F16, ir.F16, ir.F32]]


def test_no_name_from_a_model_reaches_a_kernel():
    def function(x):
        with x.builder.at(ir.Origin("secret", "secret")):
            ir.require(x > 0, "secret")
            return x + 1

    sources = Program(trace(function, x=("secret",)), "fp32").sources
    assert sources and not any("secret" in source.text for source in sources)


def test_an_element_type_is_refused_by_name():
    def function(x):
        with x.builder.at(ir.Origin("narrow", "Cast")):
            return x.astype(ir.dtypes.I4)

    with pytest.raises(UnsupportedError, match=r'"narrow" \(Cast\): the element type i4 cannot run on a GPU'):
        Program(trace(function, x=(3,)), "fp32")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"device": "cuda"}, r"netkiln\[cuda\]"),
        ({"device": "cuda:x"}, "the devices are: cpu, cuda"),
        ({"device": "cuda", "state": {"x": "y0"}}, "needs the CPU"),
        ({"precision": "fp16"}, 'needs the device "cuda"'),
    ],
)
def test_options_that_cannot_be_met(options, message, monkeypatch):
    monkeypatch.setitem(sys.modules, "netkiln.backends.cuda.driver", None)
    with pytest.raises(UnsupportedError, match=message):
        netkiln.compile(trace(lambda x: x + 1, x=(3,)), **options)


def test_live_blocks_never_overlap_and_a_repeat_gets_the_same_addresses():
    slabs = itertools.count(1 << 40, 1 << 40)
    arena = Arena(SimpleNamespace(allocate=lambda size: next(slabs), free=lambda address: None))

    def addresses():
        rng, live = random.Random(0), []
        for _ in range(300):
            live.append((arena.take(size := rng.randrange(1 << 20)), size))
            spans = sorted((block.address, block.address + size) for block, size in live)
            assert all(end <= start for (_, end), (start, _) in itertools.pairwise(spans))
            yield live[-1][0].address
            if rng.random() < 0.8:
                live.pop(rng.randrange(len(live)))

    assert list(addresses()) == list(addresses())


def test_int8_is_refused_before_a_gpu_is_sought():
    with pytest.raises(UnsupportedError, match='the precision "int8" needs the device "cpu"'):
        netkiln.compile(trace(lambda x: x + 1, x=(3,)), device="cuda", precision="int8")
