"""Runs both directions of a layer that is too large for the recurrence template, in one loop.

Each step is then one product of two groups. The threads meet half as often, and since every step is cut alike, each
thread reads the same part of the weights every time.
"""

from __future__ import annotations

from collections.abc import Sequence

from netkiln import ir
from netkiln.ir import Value
from netkiln.ops.recurrent import Recurrent


def run_stacked(layers: Sequence[Recurrent], given: Sequence[Sequence[Value | None]]) -> list[Value]:
    """The outputs of each of some like layers. `given` has all the inputs of each, with None for absent ones."""
    layer, directions = layers[0], [_Direction(each, *inputs) for each, inputs in zip(layers, given, strict=True)]
    steps = directions[0].sums.shape[0]
    matrices = [ir.stack(list(own)) for own in zip(*(each.matrices for each in directions), strict=True)]
    first_states = [ir.stack(list(own)) for own in zip(*(each.first_states for each in directions), strict=True)]
    extras = [each.extra for each in directions if each.extra is not None]
    extra = ir.stack(extras) if extras else None

    def step(done: Value, *states: Value) -> ir.Step:
        times = [steps - 1 - done if each.reverse else done for each in layers]
        sums = ir.stack([ir.take(each.sums, time) for each, time in zip(directions, times, strict=True)])
        following = layer.cell(sums, states, lambda which, x: x @ matrices[which], extra)
        running = [time < x.lengths for x, time in zip(directions, times, strict=True) if x.lengths is not None]
        if running:  # past its length, a sequence's state rests
            following = [ir.where(ir.stack(running), new, old) for new, old in zip(following, states, strict=True)]
        return ir.Step(following, following[:1])

    *last_states, hidden = ir.loop(steps, first_states, step)
    outputs = []
    for number, (each, direction) in enumerate(zip(layers, directions, strict=True)):
        outputs += each.results(hidden[:, number], [state[number] for state in last_states], direction.lengths)
    return outputs


class _Direction:
    """What one direction's loop needs, all of which can be found before it."""

    def __init__(self, layer: Recurrent, *inputs: Value | None) -> None:
        x, w, r, bias, lengths, *first, extra = inputs
        assert x is not None and w is not None and r is not None
        self.sums, self.matrices = layer.project(x, w, r, bias), layer.matrices(r)
        self.first_states = layer.first_states(self.sums, first)
        self.lengths = None if lengths is None else layer.checked_lengths(self.sums, lengths)
        self.extra = None if extra is None else extra.reshape(1, layer.extra_gates * r.shape[1])
