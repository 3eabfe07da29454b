"""Depthwise convolutions of bytes on CPUs with a dot product of four, which then sums down a column of the window.

Widening bytes to floats would cost those CPUs nearly as much as the multiplications.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from netkiln import ir
from netkiln.backends.cpu.llvm.values import I32, U8, Val
from netkiln.backends.cpu.micro.integers import dot_product_of
from netkiln.ir import Value

QUAD = 4


def lines_together(lines: int) -> int:
    """How many of a window's lines share one dot product: the fewest that need no more products than four would."""
    return math.ceil(lines / math.ceil(lines / QUAD))


def pack_quads(w: Value, window: Sequence[int]) -> Value:
    """Signed bytes [taps, channels] as words [stacks of lines * taps along a line, channels], padded with zeros."""
    lines, channels = math.prod(window[:-1]), w.shape[-1]
    together = lines_together(lines)
    stacks = ir.pad(w.reshape(lines, window[-1], channels), [(0, -lines % together), (0, 0), (0, 0)])
    quads = ir.pad(stacks.reshape(-1, together, window[-1], channels).moveaxis(1, -1), [(0, QUAD - together)])
    return ir.constant(quads.constant().copy().view("<i4").reshape(-1, int(channels)))


def interleaved(lines: Sequence[Val]) -> Val:
    """A word for each channel, with its byte from each line. The spare bytes meet weights of zero."""
    lanes = lines[0].ty.lanes
    if len(lines) == 1:
        return lines[0].to(U8).to(I32)
    # A shuffle of bytes stays within 16 of them, so a shuffle of words first gives each 16 the bytes of four channels.
    count = lanes // QUAD
    words, *others = (_repeated(line.bits_as(I32), lanes) for line in lines)
    for nth, own in enumerate(others, 1):
        words = words.shuffle([lanes + at if at // count == nth else at for at in range(lanes)], own)
    words = _kept(words)
    if count > 1:
        words = _kept(words.shuffle([line * count + at for at in range(count) for line in range(QUAD)]))
    blocks = range(0, QUAD * lanes, QUAD * QUAD)
    order = [block + line * QUAD + at for block in blocks for at in range(QUAD) for line in range(QUAD)]
    return words.bits_as(U8).shuffle(order).bits_as(I32)


def _repeated(x: Val, lanes: int) -> Val:
    return x.splat(lanes) if x.ty.lanes == 1 else x.shuffle([at % x.ty.lanes for at in range(lanes)])


def _kept(x: Val) -> Val:
    """LLVM would merge the shuffles into one, and spell that out in twice as many instructions."""
    return x.k.in_order(x) if dot_product_of(x.k.target) else x
