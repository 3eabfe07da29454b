"""Recurrent layers, on blobs [steps, batch, size, 1, 1]."""

from collections.abc import Sequence

from netkiln import ir
from netkiln.formats.coreml.network.table import layer, weights
from netkiln.formats.coreml.rows.recurrent import ACTIVATIONS, results
from netkiln.formats.coreml.schema import Message
from netkiln.formats.coreml.table import Values
from netkiln.ir import Value
from netkiln.ops.recurrent import Activation, Gru, Lstm, Rnn

_LIMIT = 50.0
"""Core ML's bound on the gates' sums, and by default on an LSTM's cell state."""

_NAMES = {"ReLU": "relu", "scaledTanh": "scaled_tanh", "sigmoidHard": "hard_sigmoid"}
_LSTM_GATES = ("inputGate", "outputGate", "forgetGate", "blockInput")
_GRU_GATES = ("updateGate", "resetGate", "outputGate")


def _activation(p: Message) -> Activation:
    """coremltools leaves alpha and beta unset, which means MIL's values."""
    kind = p.WhichOneof("NonlinearityType")
    standard = ACTIVATIONS[_NAMES.get(kind, kind)]
    settings = getattr(p, kind)
    return (standard[0], settings.alpha, settings.beta) if settings.ListFields() else standard


def _clip(activations: Sequence[Activation]) -> float | None:
    return None if all(name in ("sigmoid", "tanh") for name, _, _ in activations) else _LIMIT


def _stacked(p: Message, gates: Sequence[str], suffix: str, *shape: int) -> Value:
    return ir.concat([weights(getattr(p, gate + suffix), *shape) for gate in gates])


def _matrices(p: Message, stored: Message, gates: Sequence[str]) -> list[Value]:
    widths = {"WeightMatrix": p.inputVectorSize, "RecursionMatrix": p.outputVectorSize}
    return [_stacked(stored, gates, suffix, p.outputVectorSize, width) for suffix, width in widths.items()]


def _steps(x: Value, reverse: bool) -> Value:
    return x.squeeze(3, 4)[:: -1 if reverse else 1]


def _as_blobs(sequence: bool, found: Values) -> Values:
    return [y.unsqueeze(*range(3 - y.rank))[..., None, None] for y in results(sequence, *found)]


@layer("simpleRecurrent")
def _rnn(p: Message, x: Value, hidden: Value | None = None) -> Values:
    size, activations = p.outputVectorSize, (_activation(p.activation),)
    matrices = weights(p.weightMatrix, size, p.inputVectorSize), weights(p.recursionMatrix, size, size)
    bias = weights(p.biasVector, size) if p.hasBiasVector else None
    op = Rnn(activations=activations, clip=_clip(activations))
    return _as_blobs(p.sequenceOutput, op.apply(_steps(x, p.reverseInput), *matrices, bias, None, hidden))


@layer("gru")
def _gru(p: Message, x: Value, hidden: Value | None = None) -> Values:
    activations = tuple(map(_activation, p.activations))
    bias = _stacked(p, _GRU_GATES, "BiasVector", p.outputVectorSize) if p.hasBiasVectors else None
    op = Gru(activations=activations, clip=_clip(activations))
    return _as_blobs(
        p.sequenceOutput, op.apply(_steps(x, p.reverseInput), *_matrices(p, p, _GRU_GATES), bias, None, hidden)
    )


def _one_way(p: Message, stored: Message, chosen: Sequence[Message], x: Value, states: Values, reverse: bool) -> Values:
    options, size, activations = p.params, p.outputVectorSize, tuple(map(_activation, chosen))
    bias = (
        _stacked(stored, _LSTM_GATES, "BiasVector", size) if options.hasBiasVectors else ir.full([4 * size], 0, ir.F32)
    )
    if options.forgetBias:
        bias = bias + ir.pad(ir.full([size], 1, ir.F32), [(2 * size, size)])
    peepholes = _stacked(stored, _LSTM_GATES[:3], "PeepholeVector", size) if options.hasPeepholeVectors else None
    op = Lstm(
        activations=activations,
        reverse=reverse,
        clip=_clip(activations),
        coupled=options.coupledInputAndForgetGate,
        cell_clip=options.cellClipThreshold or _LIMIT,
    )
    hidden, cell = (*states, None, None)[:2]
    return op.apply(x, *_matrices(p, stored, _LSTM_GATES), bias, None, hidden, cell, peepholes)


@layer("uniDirectionalLSTM")
def _lstm(p: Message, x: Value, *states: Value) -> Values:
    found = _one_way(p, p.weightParams, p.activations, _steps(x, p.reverseInput), states, False)
    return _as_blobs(p.params.sequenceOutput, found)


@layer("biDirectionalLSTM")
def _bidirectional_lstm(p: Message, x: Value, *states: Value) -> Values:
    (ahead, behind), steps, sequence = p.weightParams, _steps(x, False), p.params.sequenceOutput
    first, *forward = _as_blobs(sequence, _one_way(p, ahead, p.activationsForwardLSTM, steps, states[:2], False))
    second, *backward = _as_blobs(sequence, _one_way(p, behind, p.activationsBackwardLSTM, steps, states[2:], True))
    return [ir.concat([first, second], 2), *forward, *backward]
