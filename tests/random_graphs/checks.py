"""The checks of one case. Each returns counts of what it compared and what it skipped, or raises."""

import re
import tempfile
from collections import Counter
from contextlib import suppress
from pathlib import Path

import numpy as np
import onnxruntime
from onnxruntime.capi import onnxruntime_pybind11_state as peer_errors

import netkiln
from netkiln import ir
from netkiln.errors import InputError, UnsupportedError
from netkiln.ops.quantization import DynamicLstm, IntegerConv, IntegerMatMul
from netkiln.ops.random import Random
from netkiln.ops.signal import CosineWindow, Dft
from netkiln.ops.strings import StringSplit
from netkiln.reference import evaluate
from random_graphs.bounds import Allowance, bound_outputs
from random_graphs.compiling import compiler_for, rounds_operands
from random_graphs.intervals import UndecidedError
from random_graphs.oracle import objection_to, tightness

onnxruntime.set_default_logger_severity(4)

_PEER_REFUSALS = (
    peer_errors.Fail,
    peer_errors.NotImplemented,
    peer_errors.InvalidGraph,
    peer_errors.InvalidArgument,
    peer_errors.RuntimeException,
)
_PEER_ALLOWANCE = Allowance(sigmoid_error=3e-7, resize_ulps=2, fourier_ulps=4)
_UNDEFINED_ON_INTEGERS = (ir.Div, ir.Rem, ir.Pow, ir.ShiftLeft, ir.ShiftRight, ir.FloorDiv, ir.FloorMod)


class DisagreementError(Exception):
    pass


def _hold(objection, where=""):
    if objection:
        raise DisagreementError(where + objection)


def _skipped(what, why):
    """The count of one skip. Its cause loses the names and numbers that differ from one graph to the next."""
    cause = re.sub(r'\w*\[.*?\]|".*?"|-?\b\d+\b', "_", str(getattr(why, "cause", why)))
    return Counter([f"skipped {what}: {cause}"])


def compiled(case):
    """Any refusal is a fault, unless the reference refuses the same inputs."""
    if all(oracle.outputs is None for oracle in case.oracles):
        with suppress(netkiln.Error), compiler_for(case) as compile_for, compile_for(case.threads) as model:
            model.run(case.runs[0])
        return _skipped("a graph, as the reference refuses all its inputs", case.oracles[0].refusal)
    counts = Counter()
    with compiler_for(case) as compile_for, compile_for(case.threads) as model:
        for oracle in case.oracles:
            if oracle.outputs is None:
                with suppress(netkiln.Error):  # fused code need not compute the element that is at fault
                    model.run(oracle.inputs)
                counts += _skipped("a run, as the reference refuses its inputs", oracle.refusal)
                continue
            outputs = model.run(oracle.inputs)
            try:
                _hold(oracle.objection(outputs))
                counts.update({"runs": 1, **tightness(oracle.bounds())})
            except UndecidedError as error:
                counts += _skipped("a run", error)
    if not counts["runs"]:
        return counts + _skipped("a graph", "none of its runs could be judged")
    return counts + Counter(["compiled", *["guarded"] * bool(case.guard)])


def network(case):
    """Every run is within its bounds on several threads, and gives the same bits on one."""
    with compiler_for(case) as compile_for:
        shared, alone = (_run_in_turn(case, compile_for(threads)) for threads in (case.threads, 1))
        allowance = Allowance(fuses_halves=True, bf16_products=rounds_operands(case))
    counts = Counter(["networks", f"networks, {case.form}", *["networks with state"] * bool(case.state)])
    for (inputs, outputs), (_, others) in zip(shared, alone, strict=True):
        bounds = bound_outputs(case.graph, inputs, allowance, anchors=outputs)
        _hold(objection_to(outputs, bounds))
        for name, array in outputs.items():
            if array.tobytes() != others[name].tobytes():
                raise DisagreementError(f"{name} differs between 1 and {case.threads} threads")
        counts.update({"runs": 1, **tightness(bounds)})
    return counts + Counter(layers=case.layers)


def _run_in_turn(case, model):
    """Each run's inputs and outputs. A model with state keeps its own, which is added to both."""
    found = []
    with model:
        if not case.state:
            return [(inputs, model.run(inputs)) for inputs in case.runs]
        model.reset({name: case.runs[0][name] for name in case.state})
        for inputs in case.runs:
            before = model.state
            outputs = model.run({name: x for name, x in inputs.items() if name not in before})
            outputs |= {case.state[name]: array for name, array in model.state.items()}
            found.append((inputs | before, {name: outputs[name] for name in case.graph.outputs}))
    return found


def written(case):
    oracles = [x for x in case.oracles if x.outputs is not None and not _meets(x, _LOSSES.get(case.format))]
    if not oracles:
        return _skipped(case.format, "no run has only values that the format can hold")
    counts = Counter()
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, f"model.{case.format}")
        if case.format == "text":
            graph = ir.parse(ir.show(case.graph, most=None))
        else:
            try:
                netkiln.save(case.graph, path)
            except UnsupportedError:
                return _skipped(case.format, "the format cannot express the graph")
            graph = netkiln.load(path)
        for oracle in oracles:
            try:
                _hold(oracle.objection_to_translation(evaluate(graph, oracle.inputs), graph))
                counts[case.format] = 1
            except UndecidedError as error:
                return _skipped(case.format, error)
            except InputError:
                if all(x.size for x in oracle.inputs.values()):
                    raise
                counts += _skipped(f"a run of {case.format}", "its operator refuses an empty tensor")
        return counts + (_run_peer(path, graph, oracles) if case.format == "onnx" else Counter())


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
    if isinstance(op, StringSplit) and op.max_splits >= 0:
        return True  # ONNX Runtime keeps a line break at the end of the last part
    if isinstance(op, Dft) and op.inverse and op.onesided and arrays[0].shape[op.axis] != op.length // 2 + 1:
        return True  # ONNX Runtime does not cut or pad the bins as ONNX's reference does
    if isinstance(op, ir.Reduce) and op.kind == "prod" and arrays[0].dtype in ir.INTEGERS:
        arrays = [np.prod(np.maximum(abs(arrays[0].astype(float)), 1), op.axes)]  # it saturates what overflows
    return _casts_out_of_range(op, *arrays) or not all(np.all(np.abs(x.astype(float)) < 2**24) for x in arrays)


def _may_saturate(op, *arrays):
    return isinstance(op, IntegerMatMul | IntegerConv | DynamicLstm) and any(x.dtype == ir.I8 for x in arrays[1:])


def _is_too_wide(op, *arrays):
    wide = (x.dtype == ir.F64 or (x.dtype in ir.INTEGERS and np.any(abs(x.astype(float)) >= 2**30)) for x in arrays)
    return any(wide) or isinstance(op, CosineWindow) or _casts_out_of_range(op, *arrays)


_LOSSES = {"onnx": _is_rounded_in_onnx, "mlpackage": _is_too_wide}
"""What a format cannot keep."""


def _run_peer(path, graph, oracles):
    if not (oracles := [oracle for oracle in oracles if not _meets(oracle, _is_open_in_onnx)]):
        return _skipped("onnxruntime", "the specification leaves the answer open")
    if any(_meets(oracle, _may_saturate) for oracle in oracles):
        return _skipped("onnxruntime", "its products with signed bytes saturate on CPUs without VNNI")
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    try:
        session = onnxruntime.InferenceSession(path, options)
        results = [session.run(None, oracle.inputs) for oracle in oracles]
    except _PEER_REFUSALS:
        return _skipped("onnxruntime", "it refuses the model")
    for oracle, arrays in zip(oracles, results, strict=True):
        outputs = dict(zip(oracle.outputs, arrays, strict=True))
        _hold(oracle.objection_to_translation(outputs, graph, _PEER_ALLOWANCE), "in ONNX Runtime, ")
    return Counter(["onnxruntime"])
