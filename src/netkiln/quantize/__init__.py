"""Quantisation for speed, and a bit-true simulator of fixed-point accelerators."""

from netkiln.media import Preprocessing
from netkiln.quantize.fixed_point.arithmetic import FixedPoint, Widths
from netkiln.quantize.fixed_point.simulation import Simulation, simulate
from netkiln.quantize.parameters import Parameters
from netkiln.quantize.quantizer import Quantized, quantize
from netkiln.quantize.samples import Media

__all__ = [
    "FixedPoint",
    "Media",
    "Parameters",
    "Preprocessing",
    "Quantized",
    "Simulation",
    "Widths",
    "quantize",
    "simulate",
]
