"""Post-training quantisation: choose parameters from the weights and the calibration data, then apply them."""

from __future__ import annotations

import itertools
import math
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace
from os import PathLike
from typing import get_args

import numpy as np

from netkiln import api, ir
from netkiln.errors import InputError, UnsupportedError, in_file
from netkiln.ir import Graph, TensorType
from netkiln.quantize.apply import apply_parameters
from netkiln.quantize.balancing import balance
from netkiln.quantize.calibration import Mode, Settings, plain_parameters
from netkiln.quantize.judging import Judge
from netkiln.quantize.layers import Wiring, find_layers
from netkiln.quantize.matrices import tune_matrices
from netkiln.quantize.parameters import MAX_GROUP_SIZE, Parameters
from netkiln.quantize.samples import Data, Sample, read_samples
from netkiln.quantize.statistics import RangeMethod, check_range_method
from netkiln.quantize.tuning import Tuning
from netkiln.quantize.widening import Widening
from netkiln.rewrite import rewrite
from netkiln.runtime.export.targets import target_named

JUDGED_SAMPLES = 16
"""The SNR is measured on this many samples from the start of the data; only those are kept in memory."""
DEFAULT_SNR = 20.0
_DEFAULT_ALLOWANCE = 0.95
"""The share of the work that may stay in float for a target that the user did not ask for."""
_DEFAULT_MARGIN = 2.0
"""A search flatters the data that it ran on, so it aims this many decibels above that target."""
_BOLD_BELOW = 25.0
"""Below this SNR, rounding does more harm than a bold balance is likely to do by clipping other data."""
_WORTH_THE_RISK = 4.0
"""Above that SNR, a bold balance must gain so many decibels."""
_NAMED_LAYERS = 3


@dataclass(frozen=True)
class Quantized:
    graph: Graph
    parameters: Parameters
    snr: float | None
    """The worst float output's SNR in dB against the float model, if there was data to measure it on."""
    widened: list[str]
    """The layers that were widened to reach the target SNR."""


def quantize(
    model: Graph | str | PathLike[str],
    data: Data | None = None,
    *,
    mode: Mode = "static",
    ranges: RangeMethod = "mse",
    percentile: float = 99.99,
    per_channel: bool = True,
    bias_correction: bool = True,
    weight_bits: int = 8,
    group_size: int = 32,
    min_snr: float | None = None,
    parameters: Parameters | str | PathLike[str] | None = None,
    progress: bool = False,
    tune: bool = True,
    prefer_7_bits: bool | None = None,
) -> Quantized:
    """Quantise a float32 model; docs/quantization.md explains the options. Given `parameters` replace calibration."""
    check_range_method(ranges, percentile)
    if mode not in get_args(Mode):
        raise InputError(f"the mode is one of {get_args(Mode)}, not {mode!r}")
    if weight_bits != 8 and (weight_bits, mode) not in ((7, "static"), (7, "dynamic"), (4, "weights")):
        choices = 'weights have 8 bits, 7 in the modes "static" and "dynamic", or 4 in the mode "weights"'
        raise InputError(f'{choices}; not {weight_bits} in the mode "{mode}"')
    if not 0 <= group_size <= MAX_GROUP_SIZE:
        raise InputError(f"a group size lies between 0 and {MAX_GROUP_SIZE}, not at {group_size}")
    if min_snr is not None and math.isnan(min_snr):
        raise InputError("the target SNR must be a number")
    if data is None and (min_snr is not None or (mode == "static" and parameters is None)):
        raise InputError(f"{'static quantisation' if min_snr is None else 'a target SNR'} needs calibration data")

    graph = rewrite(model if isinstance(model, Graph) else api.load(model))
    if not find_layers(graph, Wiring(graph)):
        cause = (
            "the model has no convolution, matrix product, recurrent layer or embedding with constant float32 weights"
        )
        raise UnsupportedError(cause, file=None if isinstance(model, Graph) else str(model))
    samples = iter(()) if data is None else read_samples(data, graph, progress)
    judged = list(itertools.islice(samples, JUDGED_SAMPLES))

    source = parameters if isinstance(parameters, str | PathLike) else None
    tunes, tuning = tune and mode == "static" and parameters is None, None
    if isinstance(parameters, str | PathLike):
        parameters = Parameters.load(parameters)
    distinct_dims = _needs_distinct_dims(graph, judged) if parameters is None else parameters.distinct_dims
    graph = as_calibrated(graph, distinct_dims)
    if parameters is None:
        bits = 7 if tunes and (_seven_bits_are_faster() if prefer_7_bits is None else prefer_7_bits) else weight_bits
        settings = Settings(mode, ranges, percentile, per_channel, bias_correction, bits, group_size, progress)
        if tunes:
            tuning = Tuning(graph, itertools.chain(judged, samples), settings)
            parameters = tuning.parameters(is_bold=False)
        else:
            parameters = plain_parameters(graph, itertools.chain(judged, samples) if judged else None, settings)
        if tune and mode == "weights":
            tune_matrices(graph, parameters)
        parameters.distinct_dims = distinct_dims

    judge = Judge(graph, judged) if judged else None
    with in_file(source):
        if judge is None or not judge.names:
            if min_snr is not None:
                raise InputError("the model has no float output, so it has no SNR to aim for")
            return Quantized(apply_parameters(graph, parameters), parameters, None, [])
        work = tuning.work if tuning else {}
        widening = Widening(balance(graph, parameters.balance), parameters, judge, work, progress)
        if tuning:
            widening = _bolder(widening, tuning)
        target = min_snr if min_snr is not None else DEFAULT_SNR if tunes else -math.inf
        allowance, margin = (_DEFAULT_ALLOWANCE, _DEFAULT_MARGIN) if min_snr is None else (1, 0)
        best, worst = widening.reach(target, allowance, margin)
    if best.snr < target:
        warnings.warn(_shortfall(best.snr, target, worst), stacklevel=2)
    return Quantized(best.graph, best.parameters, best.snr, best.widened)


def _bolder(cautious: Widening, tuning: Tuning) -> Widening:
    """The same with a bold balance, if that is better."""
    parameters = tuning.parameters(is_bold=True)
    parameters.distinct_dims = cautious.parameters.distinct_dims
    if parameters.balance == cautious.parameters.balance:
        return cautious
    bold = replace(cautious, graph=balance(tuning.graph, parameters.balance), parameters=parameters)
    to_beat = cautious.narrow.snr + (0 if cautious.narrow.snr < _BOLD_BELOW else _WORTH_THE_RISK)
    return bold if bold.narrow.snr > to_beat else cautious


def _seven_bits_are_faster() -> bool:
    """Without VNNI, x86 adds pairs of byte products in 16 bits, where only those by 7-bit weights always fit."""
    features = target_named("host").features
    return "avx2" in features and not features & {"avxvnni", "avx512vnni"}


def as_calibrated(graph: Graph, distinct_dims: bool) -> Graph:
    """The reading of the model whose tensors the parameters name."""
    return graph.reread() if distinct_dims and graph.reread is not None else graph


def _needs_distinct_dims(graph: Graph, samples: Sequence[Sample]) -> bool:
    """Whether input dims that share a name may differ: they do in a sample, or one input has the name twice."""
    if graph.reread is None:
        return False
    shapes = {name: type.shape for name, type in graph.declared.items() if isinstance(type, TensorType)}
    for shape in shapes.values():
        symbols = [size for size in shape if isinstance(size, ir.Expr)]
        if len(set(symbols)) < len(symbols):
            return True
    for sample in samples:
        given = [(shape, np.shape(sample.inputs[name])) for name, shape in shapes.items() if name in sample.inputs]
        meanings = {pair for shape, sizes in given for pair in zip(shape, sizes, strict=True)}
        if len({dim for dim, _ in meanings}) < len(meanings):
            return True
    return False


def _shortfall(snr: float, target: float, worst: Sequence[str]) -> str:
    message = f"the quantised model reaches only {snr:.1f} dB of the {target:g} dB wanted"
    if not worst:
        return f"{message}, even with every layer widened"
    names = ", ".join(f'"{name}"' for name in worst[:_NAMED_LAYERS])
    return f"{message}; its most harmful layers are {names}"
