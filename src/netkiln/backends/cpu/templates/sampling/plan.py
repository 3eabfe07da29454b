"""The template for reading an image at positions that arrive as data, as GridSample and DeformConv do."""

from __future__ import annotations

import functools
from typing import NamedTuple

from netkiln import ir
from netkiln.backends.cpu.templates.product.plan import padding_row
from netkiln.ir import Dim, Value, dims
from netkiln.ops.sampling import Sample
from netkiln.plan.fusion import Fusion
from netkiln.plan.regions import Cut, Work
from netkiln.plan.template import Template
from netkiln.plan.terms import Scalar, Var
from netkiln.plan.tracing import Tracer, expanding_builder

BLOCK = 64
"""Points whose neighbours are found together."""
_MOST_NEIGHBOURS = 16
_FEW_CHANNELS = 4


class NeighbourTerms(NamedTuple):
    offset: Scalar
    weight: Scalar
    inside: Scalar


class Sampling(Template, abstract=True):
    """Its inputs are points[images, points, axes], pixels[images, *sizes, channels], and one pixel of the fill.

    It finds a block of points' neighbours with lanes along the points, and sums them with lanes along the channels.
    """

    op: Sample
    images: Dim
    sizes: tuple[Dim, ...]
    points: Dim
    channels: Dim

    takes_epilogue = False

    @property
    def extents(self) -> tuple[Dim, ...]:
        return self.images, self.points, self.channels

    @functools.cached_property
    def neighbours(self) -> tuple[Var, list[NeighbourTerms]]:
        """A variable that runs over all images' points, and each neighbour of that point."""
        with expanding_builder() as builder:
            builder.symbols |= self.symbols
            points = builder.parameter(ir.TensorType(ir.F32, (self.images * self.points, len(self.sizes))))
            found = self.op.neighbours(points, self.sizes)
        tracer = Tracer(Fusion(stored={points}), [points])
        (point,) = tracer.variables(points.shape[:1])
        return point, [NeighbourTerms(*(tracer.read(x, (point.index,)) for x in each)) for each in found]

    @property
    def blocks(self) -> Dim:
        return dims.ceildiv(self.points, BLOCK)

    @property
    def work(self) -> Work:
        return Work(self.images * self.points * (16 + self.channels), Cut(self.images * self.blocks))

    @property
    def scratch_bytes(self) -> int:
        """An address and a weight for each neighbour."""
        return _MOST_NEIGHBOURS * BLOCK * (8 + 4)

    @property
    def flops(self) -> Dim:
        return 2 * dims.product(self.extents) * len(self.neighbours[1])


class PlaneSampling(Sampling, abstract=True):
    """For few channels, which it reads in place from pixels[images, channels, *sizes], with lanes along the points."""

    @property
    def extents(self) -> tuple[Dim, ...]:
        return self.images, self.channels, self.points


def claim_sample(op: Sample, x: Value, points: Value) -> Value | None:
    images, channels, *sizes = x.shape
    count, pixels, neighbours = dims.product(points.shape[1:-1]), dims.product(sizes), len(op.steps) ** len(sizes)
    if x.dtype != ir.F32 or points.dtype != ir.F32 or neighbours > _MOST_NEIGHBOURS:
        return None
    ir.require_at_most(dims.minimum(images * count * channels, 1), pixels, "an empty image cannot be sampled")
    has_few_reads = 4 * neighbours * dims.high(count) < dims.low(pixels)
    if not isinstance(x.op, ir.Transpose) and (dims.high(channels) <= _FEW_CHANNELS or has_few_reads):
        # Putting the channels last would cost more than it saves.
        planes = PlaneSampling(op, images, tuple(sizes), count, channels)(points, x)
        return planes.reshape(images, channels, *points.shape[1:-1])
    template = Sampling(op, images, tuple(sizes), count, channels)
    samples = template(points, x.moveaxis(1, -1), padding_row(ir.constant(op.fill, ir.F32), channels))
    return samples.reshape(*points.shape[:-1], channels).moveaxis(-1, 1)
