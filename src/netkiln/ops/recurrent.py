"""Recurrent layers. All that does not depend on the state is computed for every step at once, before the loop."""

from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY
from typing import ClassVar

from netkiln import ir
from netkiln.errors import ModelError
from netkiln.ir import Dim, Value
from netkiln.ops.activations import Elu, HardSigmoid, LeakyRelu, Relu, Sigmoid, Softplus, Softsign, ThresholdedRelu

Activation = tuple[str, float, float]
"""A name in ACTIVATIONS, with its alpha and beta."""

Feedback = Callable[[int, Value], Value]
"""Multiplies by one of a layer's `matrices`."""

SIGMOID, TANH = ("sigmoid", 0.0, 0.0), ("tanh", 0.0, 0.0)

ACTIVATIONS: dict[str, Callable[[Value, float, float], Value]] = {
    "relu": lambda x, alpha, beta: Relu()(x),
    "tanh": lambda x, alpha, beta: ir.tanh(x),
    "sigmoid": lambda x, alpha, beta: Sigmoid()(x),
    "affine": lambda x, alpha, beta: alpha * x + beta,
    "leaky_relu": lambda x, alpha, beta: LeakyRelu(alpha)(x),
    "thresholded_relu": lambda x, alpha, beta: ThresholdedRelu(alpha)(x),
    "scaled_tanh": lambda x, alpha, beta: alpha * ir.tanh(beta * x),
    "hard_sigmoid": lambda x, alpha, beta: HardSigmoid(alpha, beta)(x),
    "elu": lambda x, alpha, beta: Elu(alpha)(x),
    "softsign": lambda x, alpha, beta: Softsign()(x),
    "softplus": lambda x, alpha, beta: Softplus()(x),
}


class Recurrent(ir.Op, abstract=True):
    """One direction of a layer. It gives the hidden state at each step, [T, B, H], and then each last state, [B, H].

    The inputs are x[T, B, I], w[gates * H, I] and r[gates * H, H]; then, optionally, bias[gates * H], lengths[B] and
    the first states. Past a row's length its outputs are zero and its state rests; a row of no length ends as zeros.
    `clip` bounds the gates' sums before their activations.
    """

    _: KW_ONLY
    activations: tuple[Activation, ...]
    reverse: bool = False
    clip: float | None = None

    dtypes = ir.FLOATS
    widens = True
    gates: ClassVar[int]
    state_count: ClassVar[int] = 1
    extra_gates: ClassVar[int] = 0
    """How many gates the optional input after the states has a vector for."""

    def activate(self, which: int, x: Value, *, clipped: bool = True) -> Value:
        if which >= len(self.activations) or self.activations[which][0] not in ACTIVATIONS:
            raise ModelError(f"{self.name} cannot use the activations {[name for name, _, _ in self.activations]}")
        if clipped and self.clip is not None:
            x = ir.minimum(ir.maximum(x, -self.clip), self.clip)
        name, alpha, beta = self.activations[which]
        return ACTIVATIONS[name](x, alpha, beta)

    def project(self, x: Value, w: Value, r: Value, bias: Value | None) -> Value:
        """The inputs' share of the gates, [T, B, gates * H]."""
        if (x.rank, w.rank, r.rank) != (3, 2, 2):
            raise ModelError(f"{self.name} cannot take {x.type} with the weights {w.type} and {r.type}")
        for weights in (w, r):
            ir.require_equal(weights.shape[0], self.gates * r.shape[1], "the weights have {0} rows, not {1}")
        sums = x @ w.transpose()
        return sums if bias is None else sums + bias.reshape(w.shape[0])

    def matrices(self, r: Value) -> list[Value]:
        """The right operands of a step's products, in the order in which the cell uses them."""
        return [r.transpose()]

    def cell(self, sums: Value, states: Sequence[Value], feedback: Feedback, extra: Value | None) -> list[Value]:
        """The next states, the hidden one first, from the inputs' share of one step's gates."""
        raise NotImplementedError

    def first_states(self, sums: Value, given: Sequence[Value | None]) -> list[Value]:
        shape = (sums.shape[1], sums.shape[2] // self.gates)
        return [ir.full(shape, 0, sums.dtype) if state is None else state.reshape(*shape) for state in given]

    def checked_lengths(self, sums: Value, lengths: Value) -> Value:
        steps, batch, _ = sums.shape
        lengths = lengths.astype(ir.I64).reshape(batch, 1)
        ir.require((lengths >= 0) & (lengths <= steps), "a sequence's length is negative or beyond the input's")
        return lengths

    def feedback(self, r: Value) -> Feedback:
        matrices = self.matrices(r)
        return lambda which, x: x @ matrices[which]

    def scan(
        self, sums: Value, feedback: Feedback, lengths: Value | None, first: Sequence[Value | None], extra: Value | None
    ) -> list[Value]:
        """Run the cell on each step's sums."""
        steps = sums.shape[0]
        lengths = None if lengths is None else self.checked_lengths(sums, lengths)
        extra = None if extra is None else extra.reshape(self.extra_gates * (sums.shape[2] // self.gates))

        def step(done: Value, *states: Value) -> ir.Step:
            t = steps - 1 - done if self.reverse else done
            following = self.cell(ir.take(sums, t), states, feedback, extra)
            if lengths is not None:
                following = [ir.where(t < lengths, new, old) for new, old in zip(following, states, strict=True)]
            return ir.Step(following, following[:1])

        *last, hidden = ir.loop(steps, self.first_states(sums, first), step)
        return self.results(hidden, last, lengths)

    def results(self, hidden: Value, last: Sequence[Value], lengths: Value | None) -> list[Value]:
        """The layer's outputs, from the hidden states in the order in which they were computed, and the last states."""
        hidden = hidden[::-1] if self.reverse else hidden
        if lengths is None:
            return [hidden, *last]
        running = ir.iota(hidden.shape[0])[:, None, None] < lengths
        return [ir.where(running, hidden, 0), *(ir.where(lengths > 0, state, 0) for state in last)]


def _parts(sums: Value, count: int) -> list[Value]:
    gates = sums.reshape(*sums.shape[:-1], count, sums.shape[-1] // count)
    return [gates[..., at, :] for at in range(count)]


class Rnn(Recurrent):
    """Elman's network."""

    _: KW_ONLY
    activations: tuple[Activation, ...] = (TANH,)

    gates = 1

    def expand(
        self,
        x: Value,
        w: Value,
        r: Value,
        bias: Value | None = None,
        lengths: Value | None = None,
        hidden: Value | None = None,
    ) -> list[Value]:
        return self.scan(self.project(x, w, r, bias), self.feedback(r), lengths, [hidden], None)

    def cell(self, sums: Value, states: Sequence[Value], feedback: Feedback, extra: Value | None) -> list[Value]:
        return [self.activate(0, sums + feedback(0, states[0]))]


class Gru(Recurrent):
    """The gates are update, reset and candidate; the activations are the gates' and the candidate's.

    With `reset_after`, the reset gate scales the candidate's recurrent product plus `reset_bias`, not the state.
    """

    _: KW_ONLY
    activations: tuple[Activation, ...] = (SIGMOID, TANH)
    reset_after: bool = False

    gates, extra_gates = 3, 1

    def expand(
        self,
        x: Value,
        w: Value,
        r: Value,
        bias: Value | None = None,
        lengths: Value | None = None,
        hidden: Value | None = None,
        reset_bias: Value | None = None,
    ) -> list[Value]:
        return self.scan(self.project(x, w, r, bias), self.feedback(r), lengths, [hidden], reset_bias)

    def matrices(self, r: Value) -> list[Value]:
        candidate = 2 * r.shape[1]
        return [r.transpose()] if self.reset_after else [r[:candidate].transpose(), r[candidate:].transpose()]

    def cell(self, sums: Value, states: Sequence[Value], feedback: Feedback, extra: Value | None) -> list[Value]:
        (h,) = states
        given, fed = _parts(sums, 3), _parts(feedback(0, h), 3 if self.reset_after else 2)
        update, reset = (self.activate(0, given[at] + fed[at]) for at in (0, 1))
        product = fed[2] if self.reset_after else feedback(1, reset * h)
        product = product if extra is None else product + extra
        candidate = self.activate(1, given[2] + (reset * product if self.reset_after else product))
        return [(1 - update) * candidate + update * h]


class Lstm(Recurrent):
    """The gates are input, output, forget and candidate, and peepholes[3 * H] are for the first three.

    The activations are the gates', the candidate's and the output's. `coupled` makes forget 1 - input, and
    `cell_clip` bounds the cell state.
    """

    _: KW_ONLY
    activations: tuple[Activation, ...] = (SIGMOID, TANH, TANH)
    coupled: bool = False
    cell_clip: float | None = None

    gates, state_count, extra_gates = 4, 2, 3

    def expand(
        self,
        x: Value,
        w: Value,
        r: Value,
        bias: Value | None = None,
        lengths: Value | None = None,
        hidden: Value | None = None,
        state: Value | None = None,
        peepholes: Value | None = None,
    ) -> list[Value]:
        return self.scan(self.project(x, w, r, bias), self.feedback(r), lengths, [hidden, state], peepholes)

    def cell(self, sums: Value, states: Sequence[Value], feedback: Feedback, extra: Value | None) -> list[Value]:
        h, c = states
        parts, peeps = _parts(sums + feedback(0, h), 4), None if extra is None else _parts(extra, 3)

        def gate(at: int, seen: Value) -> Value:
            return self.activate(0, parts[at] if peeps is None else parts[at] + peeps[at] * seen)

        c = (1 - gate(0, c) if self.coupled else gate(2, c)) * c + gate(0, c) * self.activate(1, parts[3])
        if self.cell_clip is not None:
            c = ir.minimum(ir.maximum(c, -self.cell_clip), self.cell_clip)
        return [gate(1, c) * self.activate(2, c, clipped=False), c]


class LinearAttention(ir.Op):
    """Attention through a running sum of outer products, state[B, H, K, V].

    It takes q[B, T, H, G, K] (G queries read each state), k[B, T, H, K] and v[B, T, H, V], and gives the outputs
    [B, T, H, G, V], the last state and, with `history`, every state. `decay` is the log of the share that each step
    keeps, and broadcasts to k. `rate` broadcasts to [B, T, H, 1], and turns on the delta rule.
    """

    history: bool = False

    dtypes = ir.FLOATS
    widens = True

    def expand(
        self, q: Value, k: Value, v: Value, state: Value, decay: Value | None = None, rate: Value | None = None
    ) -> list[Value]:
        kept = None if decay is None else ir.exp(decay).broadcast_to(k.shape)
        rate = None if rate is None else rate.broadcast_to((*k.shape[:-1], 1))
        shape: tuple[Dim, ...] = (k.shape[0], *k.shape[2:], v.shape[-1])

        # A step passes over the state twice: one sum reads it for the queries and the key, and one map renews it.
        # So the queries see the old state, decayed, and the step's own news is added to what they saw.
        readers = q.shape[3]
        probes = q if rate is None else ir.concat([q, k[:, :, :, None]], 3)
        probes = probes if kept is None else probes * kept[:, :, :, None]
        overlaps = (q * k[:, :, :, None]).sum(4, keep_dims=True)

        def step(t: Value, sums: Value) -> ir.Step:
            # A matrix product would first pack the state, which costs more than these few rows do.
            seen = (ir.take(probes, t, 1)[..., None] * sums[:, :, None]).sum(3)
            news = ir.take(v, t, 1)[:, :, None]
            if rate is not None:
                news = ir.take(rate, t, 1)[..., None] * (news - seen[:, :, readers:])
            if kept is not None:
                sums = sums * ir.take(kept, t, 1)[..., None]
            sums = sums + ir.take(k, t, 1)[..., None] * news
            outputs = seen[:, :, :readers] + ir.take(overlaps, t, 1) * news
            return ir.Step([sums], [outputs, *[sums] * self.history])

        last, *collected = ir.loop(k.shape[1], [state.reshape(*shape)], step)
        outputs, *states = (y.swapaxes(0, 1) for y in collected)
        return [outputs, last, *states]
