"""What the choice of templates depends on, and what they all share."""

from __future__ import annotations

from typing import Literal, NamedTuple

from netkiln.backends.cpu.target import Target

SUMS_BYTES = 12 << 10
"""The sums that wait for their epilogue, which should leave room in L1 for the rows that make them."""

CpuPrecision = Literal["fp32", "bf16", "int8"]

Combine = Literal["weigh", "sum", "max"]
"""What a window does with its taps."""


class Settings(NamedTuple):
    target: Target
    precision: CpuPrecision = "fp32"
