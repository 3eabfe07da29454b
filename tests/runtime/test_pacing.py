import gc
import sys

import numpy as np
import pytest

import netkiln
from netkiln import build
from netkiln.runtime.pacing import for_compiling


def settings():
    return gc.get_threshold(), sys.getswitchinterval()


def test_a_compile_puts_pythons_settings_back_even_if_it_fails():
    usual, graph = settings(), build.trace(lambda x: x + 1, x="f32[n]")
    assert netkiln.compile(graph).run({"x": np.ones(1, np.float32)}).popitem()[1] == 2
    assert settings() == usual
    with pytest.raises(netkiln.Error):
        netkiln.compile(graph, disable=["nonsense"])
    assert settings() == usual


def test_of_compiles_that_overlap_the_last_to_end_puts_them_back():
    usual, first, second = settings(), for_compiling(), for_compiling()
    first.__enter__()
    second.__enter__()
    first.__exit__(None, None, None)
    assert settings() != usual
    second.__exit__(None, None, None)
    assert settings() == usual
