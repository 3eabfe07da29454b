"""Finds float32 weights that 16 bits hold exactly, as in the export of a model that was published in 16 bits.

A product of few rows runs as fast as memory gives it weights, so storing half their bytes nearly doubles its speed. Its
sums have the same bits either way.
"""

from __future__ import annotations

import numpy as np

from netkiln import ir
from netkiln.backends.cpu.micro.floats import LosslessHalves, UpperHalves
from netkiln.backends.cpu.micro.tile import Microkernel
from netkiln.backends.cpu.target import Target
from netkiln.ir import Array, Dim, dims

_FEW_ROWS = 16
_SAMPLE = 4096


def may_be_few(rows: Dim) -> bool:
    """Whether they are few for one token of one sample. For many rows, widening the weights would only cost time."""
    return dims.high(dims.substitute(rows, dict.fromkeys(ir.symbols_of([rows]), 1))) <= _FEW_ROWS


def lossless_halves(weights: Array, target: Target) -> Microkernel | None:
    numbers = weights.reshape(-1)
    # Weights that were trained in float32 fail at once, on a sample.
    parts = numbers[:: max(len(numbers) // _SAMPLE, 1)], numbers
    if all(_fits_bfloat16(part) for part in parts):
        return UpperHalves()
    if target.widens_halves and all(_fits_float16(part) for part in parts):
        return LosslessHalves(stored=ir.F16)
    return None


def _fits_bfloat16(numbers: Array) -> bool:
    return not np.bitwise_or.reduce(numbers.view(np.uint32)) & 0xFFFF


def _fits_float16(numbers: Array) -> bool:
    with np.errstate(over="ignore"):
        return np.array_equal(numbers.astype(np.float16), numbers)
