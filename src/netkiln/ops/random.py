"""Random draws. An element's bits are a hash of its index, the seed, the node's stream and the run."""

import math
import zlib
from dataclasses import KW_ONLY

from netkiln import ir
from netkiln.errors import ModelError
from netkiln.ir import Dim, DType, Value

_GOLDEN = 0x9E3779B97F4A7C15


def _mixed(bits: Value) -> Value:
    """SplitMix64's finaliser."""
    bits = (bits ^ (bits >> 30)) * 0xBF58476D1CE4E5B9
    bits = (bits ^ (bits >> 27)) * 0x94D049BB133111EB
    return bits ^ (bits >> 31)


class Random(ir.Op, abstract=True):
    """A fresh tensor on each run. Build one with `draw`; its inputs are the iterations of the loops around it."""

    shape: tuple[Dim, ...]
    dtype: DType = ir.F32
    _: KW_ONLY
    seed: int = 0
    stream: int = 0
    run: Dim = ir.RUN_COUNT

    folds = False

    def draw(self) -> Value:
        """Add a node whose numbers differ from every other node's, and from one iteration to the next."""
        builder: ir.Builder | None = ir.current_builder()
        place = []
        while builder is not None:
            place.append(len(builder.nodes))
            builder = builder.parent
        return self.replace(stream=zlib.crc32(str(place).encode()))(*ir.current_builder().iterations)

    def unit(self, lane: int, iterations: tuple[Value, ...]) -> Value:
        """Numbers in [0, 1), in float32 or float64. Each lane is independent of the others."""
        if self.dtype not in ir.FLOATS:
            raise ModelError(f"{self.name} gives floats, not {self.dtype}")
        key = ir.constant(self.seed % 2**64, ir.U64)
        for part in (*map(ir.constant, (self.stream, lane, self.run)), *iterations):
            key = _mixed(key + _GOLDEN) ^ part.astype(ir.U64)
        index = ir.iota(ir.dims.product(self.shape)).reshape(*self.shape).astype(ir.U64)
        bits = _mixed(_mixed(key) + index * _GOLDEN)
        if self.dtype == ir.F64:
            return (bits >> 11).astype(ir.F64) * 2.0**-53
        return (bits >> 40).astype(ir.I32).astype(ir.F32) * 2.0**-24


class RandomUniform(Random):
    low: float = 0.0
    high: float = 1.0

    def expand(self, *iterations: Value) -> Value:
        return (self.low + (self.high - self.low) * self.unit(0, iterations)).astype(self.dtype)


class RandomNormal(Random):
    """By Box and Muller's transform."""

    mean: float = 0.0
    deviation: float = 1.0

    def expand(self, *iterations: Value) -> Value:
        radius = ir.sqrt(-2 * ir.log(1 - self.unit(0, iterations)))
        return (self.mean + self.deviation * radius * ir.cos(math.tau * self.unit(1, iterations))).astype(self.dtype)


def bernoulli(chance: Value, seed: int = 0) -> Value:
    """Bools, each true with its own probability."""
    return RandomUniform(chance.shape, ir.dtypes.working_type(chance.dtype), seed=seed).draw() < chance


def multinomial(logits: Value, samples: Dim, seed: int = 0) -> Value:
    """Class indices [..., samples], drawn with replacement from unnormalised log probabilities [..., classes]."""
    logits = logits.astype(ir.dtypes.working_type(logits.dtype))
    sums = ir.Prefix("sum", logits.axis(-1))(ir.exp(logits - logits.max(-1, keep_dims=True)))
    marks = RandomUniform((*logits.shape[:-1], samples), logits.dtype, seed=seed).draw() * sums[..., -1:]
    return (sums[..., None, :-1] <= marks[..., None]).astype(ir.I64).sum(-1)


def dropout(x: Value, ratio: Value, seed: int = 0) -> tuple[Value, Value]:
    """Zeroes a share of the elements and scales the rest up to make good. Also gives which were kept."""
    ratio = ratio.astype(ir.dtypes.working_type(x.dtype))
    kept = ~bernoulli(ratio.broadcast_to(x.shape), seed)
    return ir.where(kept, x.astype(ratio.dtype) / (1 - ratio), 0).astype(x.dtype), kept
