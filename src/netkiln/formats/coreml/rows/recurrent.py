"""Recurrent layers. A reversed one gives its steps in the order that it computes them."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from netkiln import ir
from netkiln.formats.coreml.rows.reductions import like
from netkiln.formats.coreml.table import Ints, Values, reads, writes
from netkiln.ir import Value
from netkiln.ops.recurrent import SIGMOID, TANH, Activation, Gru, Lstm, Rnn

if TYPE_CHECKING:
    from netkiln.formats.coreml.emitter import Emitter, Var

ACTIVATIONS: dict[str, Activation] = {
    "sigmoid": SIGMOID,
    "tanh": TANH,
    "relu": ("relu", 0.0, 0.0),
    "linear": ("affine", 1.0, 0.0),
    "scaled_tanh": ("scaled_tanh", 1.0, 1.0),
    "hard_sigmoid": ("hard_sigmoid", 0.2, 0.5),
    "sigmoid_hard": ("hard_sigmoid", 0.2, 0.5),
}
_LSTM_GATES, _GRU_GATES = (0, 2, 1, 3), (2, 0, 1)
"""Where each of netkiln's gates lies among MIL's."""


def _activations(*names: str) -> tuple[Activation, ...]:
    return tuple(ACTIVATIONS[name] for name in names)


def _in_direction(x: Value, direction: str) -> Value:
    return x[:: {"forward": 1, "reverse": -1}[direction]]


def _reordered(gates: Value | None, order: Ints) -> Value | None:
    if gates is None:
        return None
    return ir.take(gates.reshape(len(order), -1, *gates.shape[1:]), np.array(order)).reshape(*gates.shape)


def results(sequence: bool, steps: Value, *states: Value) -> Values:
    return [steps if sequence else states[0][None], *states]


@reads("rnn")
def _rnn(
    x: Value,
    initial_h: Value,
    weight_ih: Value,
    weight_hh: Value,
    bias: Value | None = None,
    direction: str = "forward",
    output_sequence: bool = False,
    activation: str = "tanh",
) -> Values:
    op = Rnn(activations=_activations(activation))
    found = op.apply(_in_direction(x, direction), *like(x, weight_ih, weight_hh, bias), None, initial_h)
    return results(output_sequence, *found)


@reads("gru")
def _gru(
    x: Value,
    initial_h: Value,
    weight_ih: Value,
    weight_hh: Value,
    bias: Value | None = None,
    direction: str = "forward",
    output_sequence: bool = False,
    recurrent_activation: str = "sigmoid",
    activation: str = "tanh",
    reset_after: bool = False,
    input_bias: Value | None = None,
) -> Values:
    w, r, bias, input_bias = (_reordered(y, _GRU_GATES) for y in like(x, weight_ih, weight_hh, bias, input_bias))
    size, reset_bias = weight_hh.shape[1], None
    if reset_after and bias is not None:
        bias, reset_bias = ir.pad(bias[: 2 * size], [(0, size)]), bias[2 * size :]
    if input_bias is not None:
        bias = input_bias if bias is None else bias + input_bias
    op = Gru(activations=_activations(recurrent_activation, activation), reset_after=reset_after)
    return results(output_sequence, *op.apply(_in_direction(x, direction), w, r, bias, None, initial_h, reset_bias))


@reads("lstm")
def _lstm(
    x: Value,
    initial_h: Value,
    initial_c: Value,
    weight_ih: Value,
    weight_hh: Value,
    bias: Value | None = None,
    peephole: Value | None = None,
    weight_ih_back: Value | None = None,
    weight_hh_back: Value | None = None,
    bias_back: Value | None = None,
    peephole_back: Value | None = None,
    direction: str = "forward",
    output_sequence: bool = False,
    recurrent_activation: str = "sigmoid",
    cell_activation: str = "tanh",
    activation: str = "tanh",
    clip: float | None = None,
) -> Values:
    activations, size = _activations(recurrent_activation, cell_activation, activation), weight_hh.shape[1]

    def one_way(x: Value, reverse: bool, *parameters: Value | None) -> Values:
        *gates, peepholes = like(x, *parameters)
        states = (state[:, size:] if reverse else state[:, :size] for state in (initial_h, initial_c))
        weights = (_reordered(y, _LSTM_GATES) for y in gates)
        op = Lstm(activations=activations, reverse=reverse, cell_clip=clip)
        return op.apply(x, *weights, None, *states, _reordered(peepholes, _LSTM_GATES[:3]))

    forward = False, weight_ih, weight_hh, bias, peephole
    if direction != "bidirectional":
        return results(output_sequence, *one_way(_in_direction(x, direction), *forward))
    both = zip(
        one_way(x, *forward), one_way(x, True, weight_ih_back, weight_hh_back, bias_back, peephole_back), strict=True
    )
    return results(output_sequence, *(ir.concat(pair, pair[0].rank - 1) for pair in both))


def _is_plain_lstm(node: ir.Node) -> bool:
    _, w, r, bias, lengths, _, _, peepholes = (*node.inputs, *[None] * 8)[:8]
    constant = all(y is None or y.is_constant for y in (w, r, bias))
    return node.op == Lstm() and constant and lengths is None and peepholes is None


@writes(Lstm, when=_is_plain_lstm)
def _write_lstm(out: Emitter, op: Lstm, x: Value, *inputs: Value | None) -> list[Var]:
    *weights, _, hidden, state = (*inputs, *[None] * 6)[:6]
    state_type = out.node.outputs[1].type
    assert isinstance(state_type, ir.TensorType)
    zero = out.array(np.zeros((), x.dtype))
    parameters: dict[str, object] = {
        name: out.op("fill", state_type, shape=out.sizes(state_type.shape), value=zero) if first is None else first
        for name, first in (("initial_h", hidden), ("initial_c", state))
    }
    for name, gates in zip(("weight_ih", "weight_hh", "bias"), weights, strict=True):
        if gates is not None:
            parts = np.split(gates.constant(), 4)
            parameters[name] = np.concatenate([parts[at] for at in _LSTM_GATES])
    names = {"recurrent_activation": "sigmoid", "cell_activation": "tanh", "activation": "tanh"}
    return out.results("lstm", x=x, **parameters, direction="forward", output_sequence=True, **names)
