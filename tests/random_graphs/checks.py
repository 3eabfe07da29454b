"""The checks of one case. Each returns the names of what it compared, or raises."""

import os
import tempfile
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from unittest import mock

import numpy as np
import onnxruntime
from onnxruntime.capi import onnxruntime_pybind11_state as peer_errors

import netkiln
from netkiln import ir
from netkiln.errors import InputError, UnsupportedError
from netkiln.ops.random import Random
from netkiln.ops.signal import CosineWindow, Dft
from netkiln.ops.strings import StringSplit
from netkiln.reference import evaluate

onnxruntime.set_default_logger_severity(4)

_PEER_REFUSALS = (
    peer_errors.Fail,
    peer_errors.NotImplemented,
    peer_errors.InvalidGraph,
    peer_errors.InvalidArgument,
    peer_errors.RuntimeException,
)
_PEER_ERROR = 3e-7  # its sigmoid, tanh and erf have an absolute error, however small the result
_UNDEFINED_ON_INTEGERS = (ir.Div, ir.Rem, ir.Pow, ir.ShiftLeft, ir.ShiftRight, ir.FloorDiv, ir.FloorMod)


class DisagreementError(Exception):
    pass


def _hold(oracle, outputs):
    if objection := oracle.objection(outputs):
        raise DisagreementError(objection)


@contextmanager
def _divided_finely():
    """Small tensors get the several tasks, chunks and slabs that only large ones would."""
    with (
        mock.patch("netkiln.plan.template._WORK_PER_TASK", 1),
        mock.patch("netkiln.plan.loops._CHUNK", 32),
        mock.patch("netkiln.plan.product._SLABS_IN_L2", 512),
    ):
        yield


def compiled(case, oracles):
    with (
        _divided_finely() if case.threads > 1 else nullcontext(),
        mock.patch.dict(os.environ, NETKILN_TARGET=case.target, NETKILN_GUARD=case.guard),
        suppress(*[InputError] * all(oracle.outputs is None for oracle in oracles)),
        netkiln.compile(case.graph, threads=case.threads, templates=case.templates) as model,
    ):
        for oracle in oracles:
            if oracle.outputs is None:
                with suppress(netkiln.Error):  # fused code need not compute the element that is at fault
                    model.run(oracle.inputs)
            else:
                _hold(oracle, model.run(oracle.inputs))
    return ["compiled", *["guarded"] * bool(case.guard)]


def written(case, oracles):
    oracles = [x for x in oracles if x.outputs is not None and not _meets(x, _LOSSES.get(case.format))]
    if not oracles:
        return []
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, f"model.{case.format}")
        if case.format == "text":
            graph = ir.parse(ir.show(case.graph, most=None))
        else:
            try:
                netkiln.save(case.graph, path)
            except UnsupportedError:
                return []
            graph = netkiln.load(path)
        for oracle in oracles:
            # Another format's operator may refuse an empty tensor.
            with suppress(*[InputError] * any(not x.size for x in oracle.inputs.values())):
                _hold(oracle, evaluate(graph, oracle.inputs))
        return [case.format, *(_run_peer(path, oracles) if case.format == "onnx" else [])]


def _meets(oracle, doubt):
    """Whether `doubt(op, *operands, result)` holds for any input or node of the run."""
    if doubt is None:
        return False
    return any(
        isinstance(op, Random)  # another format draws its own numbers
        or doubt(op, *(np.zeros(x.shape, bool) if x.dtype == ir.STRING else x for x in arrays))
        for op, arrays in oracle.steps
    )


def _casts_out_of_range(op, *arrays):
    x, y = arrays[0], arrays[-1]
    if not isinstance(op, ir.Cast) or x.dtype not in ir.FLOATS or y.dtype == ir.BOOL:
        return False
    before, after = x.astype(float), y.astype(float)
    return np.any(np.trunc(before) != after if y.dtype in ir.INTEGERS else np.isnan(before) > np.isnan(after))


def _is_rounded_in_onnx(op, *arrays):
    if arrays[-1].dtype == ir.dtypes.BY_NAME["f8e8m0"]:  # ONNX casts 0 and negative numbers to it in its own way
        return True
    has_float_attribute = op is not None and any(isinstance(x, float) for x in op.attributes().values())
    return (has_float_attribute and arrays[0].dtype == ir.F64) or _casts_out_of_range(op, *arrays)


def _is_open_in_onnx(op, *arrays):
    """What the specification leaves to the engine, or NumPy cannot hand over."""
    if any(x.dtype.kind not in "fiub" or x.dtype in ir.NARROW_FLOATS or not x.size for x in arrays):
        return True
    if isinstance(op, _UNDEFINED_ON_INTEGERS) and arrays[0].dtype in ir.INTEGERS:
        return not np.all((arrays[1] > 0) & (arrays[1] < 8))
    if isinstance(op, StringSplit) and op.delimiter:
        return True  # ONNX's reference finds one part in "", and ONNX Runtime none
    if isinstance(op, Dft) and op.inverse and op.onesided and arrays[0].shape[op.axis] != op.length // 2 + 1:
        return True  # ONNX Runtime does not cut or pad the bins as ONNX's reference does
    if isinstance(op, ir.Reduce) and op.kind == "prod" and arrays[0].dtype in ir.INTEGERS:
        arrays = [np.prod(np.maximum(abs(arrays[0].astype(float)), 1), op.axes)]  # it saturates what overflows
    return _casts_out_of_range(op, *arrays) or not all(np.all(np.abs(x.astype(float)) < 2**24) for x in arrays)


def _is_too_wide(op, *arrays):
    wide = (x.dtype == ir.F64 or (x.dtype in ir.INTEGERS and np.any(abs(x.astype(float)) >= 2**30)) for x in arrays)
    return any(wide) or isinstance(op, CosineWindow) or _casts_out_of_range(op, *arrays)


_LOSSES = {"onnx": _is_rounded_in_onnx, "mlpackage": _is_too_wide}
"""What a format cannot keep."""


def _run_peer(path, oracles):
    if not (oracles := [oracle for oracle in oracles if not _meets(oracle, _is_open_in_onnx)]):
        return []
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    try:
        session = onnxruntime.InferenceSession(path, options)
        results = [session.run(None, oracle.inputs) for oracle in oracles]
    except _PEER_REFUSALS:
        return []
    for oracle, arrays in zip(oracles, results, strict=True):
        if objection := oracle.objection(dict(zip(oracle.outputs, arrays, strict=True)), _PEER_ERROR):
            raise DisagreementError(f"in ONNX Runtime, {objection}")
    return ["onnxruntime"]


CHECKS = {"compiled": compiled, "written": written}
