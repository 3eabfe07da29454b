"""Weights that other threads pack are the right ones, in whatever rounds they fall."""

import threading

import numpy as np
from support.compiled import random_array, trace

import netkiln
from netkiln.runtime import packer


def test_weights_are_packed_in_rounds_on_other_threads(monkeypatch):
    rng, threads, packed = np.random.default_rng(0), set(), packer._packed
    monkeypatch.setattr(packer, "_WORTH_A_THREAD", 5_000)
    monkeypatch.setattr(packer, "_ROUND_BYTES", 40_000)
    monkeypatch.setattr(packer, "_packed", lambda weight: threads.add(threading.current_thread()) or packed(weight))
    sizes = [20, 20, 70, 64, 64, 300, 64, 50, 64, 64, 33]
    matrices = [random_array(rng, (sizes[at], sizes[at + 1])) for at in range(len(sizes) - 1)]

    def network(x):
        for matrix in matrices:
            x = abs(x @ matrix)
        return x

    x = random_array(rng, (7, 20))
    expected = network(x.astype(np.float64))
    found = netkiln.compile(trace(network, x=(7, 20))).run({"x": x})["y0"]
    np.testing.assert_allclose(found, expected, 0, 1e-5 * expected.max())
    assert threads - {threading.current_thread()}
