"""The state of a network that is being drawn: its sizes, its number format, its weights and its outputs."""

import math
import random

import numpy as np

from netkiln import ir
from netkiln.ir import dims
from netkiln.ir.dtypes import I4, U4
from netkiln.ops import activations, normalization, quantization, recurrent
from netkiln.ops.attention import Attention
from netkiln.ops.convolution import Convolution
from netkiln.ops.quantization import Dequantize, Quantize

FORMS = {"float": 12, "quantised": 3, "narrow weights": 2, "bf16 products": 1.5, "bf16": 1, "f16": 0.5}
MOST_ELEMENTS = 50_000
MOST_PRODUCTS = 12_000_000
_CHANNELS = [1, 2, 3, 4, 5, 6, 7, 8, 8, 12, 13, 16, 16, 17, 20, 24, 24, 31, 32, 32, 33, 40, 48, 64, 65, 96, 130, 272]
_ACTIVATIONS = [
    *[activations.Relu()] * 4,
    *[lambda x: x] * 3,
    *(activations.Silu(), activations.HardSwish(), activations.LeakyRelu(0.1), activations.Gelu("tanh")),
    *(activations.Gelu(), activations.Elu(), ir.tanh, lambda x: activations.Clip()(x, 0.0, 6.0)),
]
_LOOSENING = {
    (Convolution, ir.MatMul, Attention, quantization.IntegerMatMul, quantization.BlockMatMul): 1,
    (recurrent.Recurrent, ir.Loop): 2,
    (normalization.Normalization, Quantize): 0.7,
    (ir.Reindex, ir.Concat): 0,
}
"""How much an operator widens the error bounds, counted in products. Any other counts a twentieth."""


class Network(random.Random):
    """Blocks take and give [batch, channels, *places], whatever layout they use inside."""

    def __init__(self, seed):
        super().__init__(seed)
        self.arrays, self.builder = np.random.default_rng(seed), ir.Builder()
        (self.form,) = self.choices(list(FORMS), list(FORMS.values()))
        self.dtype = {"bf16": ir.BF16, "f16": ir.F16}.get(self.form, ir.F32)
        self.runs, self.layers, self.outputs, self.state = [{}, {}], 0, {}, {}
        self._shown = set()
        self._most_loosening = {"float": 2.5, "narrow weights": 2.5, "quantised": 1.3}.get(self.form, 0)
        self._codes = self.choice([ir.U8, ir.U8, ir.I8])
        self._usual_activations = self.sample(_ACTIVATIONS, 2)

    def chance(self, probability=0.5):
        return self.random() < probability

    def symbol(self, name, *sizes):
        """A new symbol, with its size in each run."""
        symbol = ir.symbol(name)
        for run, size in zip(self.runs, sizes, strict=True):
            run[symbol] = size
        return symbol

    def sizes(self, size):
        return [dims.substitute(size, run) for run in self.runs]

    def most(self, *shape):
        return max(self.sizes(dims.product(shape)))

    def places(self, x):
        return self.most(x.shape[0], *x.shape[2:])

    def channels(self, x, share=1):
        """A count of channels that fits at each of x's places, `share` times over."""
        fitting = [count for count in _CHANNELS if count * share * self.places(x) <= MOST_ELEMENTS] or [1]
        return self.choice(fitting[len(fitting) // 3 :] if self.chance(0.6) else fitting)

    def input(self, shape, dtype=None):
        return self.builder.input(f"x{len(self.builder.inputs)}", ir.TensorType(dtype or self.dtype, tuple(shape)))

    def draw_inputs(self, graph):
        def array(type):
            normal = self.arrays.standard_normal(type.shape, np.float32)
            return normal > -0.8 if type.dtype == ir.BOOL else ir.dtypes.convert(normal, type.dtype)

        return [{name: array(type.substitute(run)) for name, type in graph.declared.items()} for run in self.runs]

    def show(self, x):
        """Makes x an output, and gives the name."""
        name = f"y{len(self.outputs)}"
        self._shown.add(_untransposed(x))
        self.outputs[name] = x
        return name

    def judged(self, x, loosening=1):
        """x, which becomes an output if the bounds would otherwise be too loose after the next layer."""
        if (so_far := self._loosening(x, {})) > 0 and so_far + loosening > self._most_loosening:
            shown = _untransposed(x)
            shown = shown.node.operands[0] if isinstance(shown.op, Dequantize) else shown
            # Most kernels store channels last, so that layout saves a copy.
            is_stored_last = shown.rank > 2 and isinstance(shown.shape[1], int) and shown.shape[1:2] == x.shape[1:2]
            self.show(shown.moveaxis(1, -1) if is_stored_last and self.chance(0.9) else shown)
        return x

    def _loosening(self, x, known):
        if x in self._shown or x.node is None or x.is_constant:
            return 0
        if x not in known:
            own = next((count for kinds, count in _LOOSENING.items() if isinstance(x.op, kinds)), 0.05)
            known[x] = own + max((self._loosening(y, known) for y in x.node.operands), default=0)
        return known[x]

    def floats(self, shape, scale=1.0, mean=0.0):
        """A constant that bfloat16 holds exactly if products round to that, so that their bounds stay tight."""
        array = self.arrays.standard_normal(shape, np.float32) * np.float32(scale) + np.float32(mean)
        return ir.constant(array.astype(ir.BF16) if self.form == "bf16 products" else array, self.dtype)

    def weights(self, shape, depth, axis):
        """For sums of `depth` terms that stay near 1. The output channels lie along `axis`."""
        scale = 1.2 / math.sqrt(depth)
        if self.form == "quantised":
            return self._coded(shape, scale, self.choice([ir.I8, ir.I8, ir.U8]), self.choice([axis, axis, None]))
        if self.form != "narrow weights":
            return self.floats(shape, scale)
        match self.randrange(4):
            case 0:
                return self.floats(shape, scale).astype(self.choice([ir.F16, ir.BF16])).astype(ir.F32)
            case 1:
                return ir.take(self.floats([16], scale), ir.constant(self.arrays.integers(16, size=shape), ir.U8))
            case 2:
                return self._coded(shape, scale, self.choice([I4, U4, ir.I8]), 1 - axis, self.choice([16, 32]))
        return self._coded(shape, scale, self.choice([ir.I8, ir.U8, I4]), axis)

    def _coded(self, shape, scale, dtype, axis, block=0):
        has_seven_bits = dtype == ir.I8 and shape[0] % 8 == 0
        least, most = (-64, 63) if has_seven_bits else ir.dtypes.limits(dtype)
        sizes = () if axis is None else ir.with_size(shape, axis, -(-shape[axis] // block)) if block else (shape[axis],)
        steps = ir.constant(self.arrays.uniform(3, 4, sizes) * scale / (most - least), ir.F32)
        middle = (least + most + 1) // 2
        has_zero = middle or self.chance(0.2)
        zero = ir.constant(middle + self.arrays.integers(-1, 1, sizes), dtype) if has_zero else None
        return Dequantize(axis, block)(ir.constant(self.arrays.integers(least, most + 1, shape), dtype), steps, zero)

    def bias(self, count):
        return self.floats([count], 0.3) if self.chance(0.8) else None

    def activated(self, x):
        return self.stored(self.choice(self._usual_activations)(x))

    def stored(self, x):
        """x as it passes from one layer to the next."""
        if self.form != "quantised" or isinstance(x.op, Dequantize) or self.chance(0.05):
            return x
        least, _ = ir.dtypes.limits(self._codes)
        scale = np.float32(self.choice([0.02, 0.031, 0.031]))
        zero = ir.constant(least + self.choice([0, 101, 128, 128]), self._codes)
        return Dequantize()(Quantize(self._codes)(x, scale, zero), scale, zero)

    def dense(self, x, outputs):
        """A product over the last axis."""
        self.layers += 1
        x, depth = self.judged(x), x.shape[-1]
        if self.form == "quantised" and not isinstance(x.op, Dequantize) and self.chance():
            codes = ir.constant(self.arrays.integers(-127, 128, (depth, outputs)), ir.I8)
            y = quantization.dynamic_product(x, codes, ir.constant(1 / 64 / math.sqrt(depth), ir.F32))
        elif self.chance():
            y = x @ self.weights([depth, outputs], depth, 1)
        else:
            y = x @ self.weights([outputs, depth], depth, 0).transpose()
        return y if (bias := self.bias(outputs)) is None else y + bias


def _untransposed(x):
    while isinstance(x.op, ir.Transpose):
        x = x.node.operands[0]
    return x
