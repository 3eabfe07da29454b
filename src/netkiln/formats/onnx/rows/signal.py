"""Fourier transforms, windows and mel filters."""

import numpy as np

from netkiln import ir
from netkiln.formats.onnx.emitter import Emitter
from netkiln.formats.onnx.table import Source, reads, writes
from netkiln.ir import Value
from netkiln.ops.signal import CosineWindow, Dft, MelWeightMatrix, Stft


@reads("DFT", since=17)
def _read_dft(node: Source, x: Value, length: Value | None = None, axis: Value | None = None) -> Value:
    along = x.axis(node.attr("axis", 1 if node.opset < 20 else -2) if axis is None else axis.constant().item())
    inverse, onesided = bool(node.attr("inverse", 0)), bool(node.attr("onesided", 0))
    default = 2 * (x.shape[along] - 1) if inverse and onesided else x.shape[along]
    return Dft(along, default if length is None else ir.size_of(length), inverse, onesided)(x)


@writes(Dft, since=17)
def _write_dft(out: Emitter, op: Dft, x: Value) -> str:
    length, inverse, onesided = out.scalar(op.length), int(op.inverse), int(op.onesided)
    if out.opset < 20:
        return out.op("DFT", x, length, axis=op.axis, inverse=inverse, onesided=onesided)
    return out.op("DFT", x, length, np.int64(op.axis), inverse=inverse, onesided=onesided)


@reads("STFT", since=17)
def _read_stft(
    node: Source, signal: Value, step: Value, window: Value | None = None, frame: Value | None = None
) -> Value:
    signal = signal[..., None] if signal.rank == 2 else signal  # as PyTorch's exporters leave a real signal
    length = window.size if window is not None else signal.shape[1] if frame is None else ir.size_of(frame)
    if frame is not None:
        ir.require_equal(length, ir.size_of(frame), "a window of {0} does not suit frames of {1}")
    return Stft(length, ir.size_of(step), bool(node.attr("onesided", 1)))(signal, window)


@writes(Stft, since=17, when=lambda node: node.output.rank == 4)
def _write_stft(out: Emitter, op: Stft, signal: Value, window: Value | None = None) -> str:
    return out.op("STFT", signal, out.scalar(op.step), window, out.scalar(op.frame_length), onesided=int(op.onesided))


@reads("HannWindow", "HammingWindow", "BlackmanWindow", since=17)
def _read_window(node: Source, size: Value) -> Value:
    hamming = (25 / 46, 21 / 46) if node.opset < 29 else (node.attr("alpha", 0.54), node.attr("beta", 0.46))
    coefficients = {"HannWindow": (0.5, 0.5), "BlackmanWindow": (0.42, 0.5, 0.08)}.get(node.proto.op_type, hamming)
    periodic, dtype = bool(node.attr("periodic", 1)), node.dtype("output_datatype", ir.F32)
    return CosineWindow(ir.size_of(size), coefficients, periodic, dtype)()


@reads("MelWeightMatrix", since=17)
def _read_mel_weights(node: Source, bands: Value, length: Value, rate: Value, lowest: Value, highest: Value) -> Value:
    op = MelWeightMatrix(ir.size_of(bands), ir.size_of(length), node.dtype("output_datatype", ir.F32))
    return op(rate.reshape(), lowest.reshape(), highest.reshape())
