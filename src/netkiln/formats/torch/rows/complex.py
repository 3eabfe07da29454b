"""Fourier transforms, windows, and the few operators on complex tensors that models use around them."""

from collections.abc import Sequence
from typing import Any

from netkiln import ir
from netkiln.formats.torch.program import flattened
from netkiln.formats.torch.rows import pointwise, shapes  # noqa: F401 (their rows are extended here)
from netkiln.formats.torch.table import ROWS, Complex, Row, Scalar, cast, reads, rows
from netkiln.ir import Dim, Value, dims
from netkiln.ops.arithmetic import atan2
from netkiln.ops.signal import CosineWindow, Dft


def _packed(z: Complex) -> Value:
    return ir.stack([z.real, z.imag], -1)


def _unpacked(x: Value) -> Complex:
    return Complex(x[..., 0], x[..., 1])


def _transformed(x: Value, steps: Sequence[Dft], normalization: int) -> Value:
    """PyTorch's normalisations divide by 1, by the root of the length, or by the length."""
    for step in steps:
        x = step(x)
    power = steps[0].inverse - normalization / 2
    return x * ir.constant(dims.product(step.length for step in steps), x.dtype) ** power if power else x


@reads("_fft_r2c")
def _real_to_complex(x: Value, dim: Sequence[int], normalization: int, onesided: bool) -> Complex:
    steps = [Dft(x.axis(axis), x.shape[axis], onesided=onesided and axis == dim[-1]) for axis in reversed(dim)]
    return _unpacked(_transformed(x[..., None], steps, normalization))


@reads("_fft_c2c")
def _complex_to_complex(z: Complex, dim: Sequence[int], normalization: int, forward: bool) -> Complex:
    steps = [Dft(z.real.axis(axis), z.real.shape[axis], inverse=not forward) for axis in dim]
    return _unpacked(_transformed(_packed(z), steps, normalization))


@reads("_fft_c2r")
def _complex_to_real(z: Complex, dim: Sequence[int], normalization: int, last_dim_size: Dim) -> Value:
    steps = [Dft(z.real.axis(axis), z.real.shape[axis], inverse=True) for axis in dim]
    steps[-1] = steps[-1].replace(length=last_dim_size, onesided=True)
    return _transformed(_packed(z), steps, normalization)[..., 0]


def _window(*coefficients: float) -> Row:
    def row(size: Dim, periodic: bool = True, *, dtype: ir.DType) -> Value:
        return ir.where(ir.constant(size) > 1, CosineWindow(size, coefficients, periodic, dtype)(), 1)

    return row


rows(
    {
        "hann_window hann_window.periodic": _window(0.5, 0.5),
        "hamming_window hamming_window.periodic": _window(0.54, 0.46),
        "blackman_window blackman_window.periodic": _window(0.42, 0.5, 0.08),
    }
)


def _as_complex(z: "Complex | Scalar", part: ir.DType) -> Complex:
    return z if isinstance(z, Complex) else Complex(real := cast(z, part), ir.full(real.shape, 0, part))


def _also_on_complex(name: str, function: Row) -> None:
    """Extends a row. Its function sees every operand as complex."""
    on_reals = ROWS[name]

    def row(*operands: "Complex | Scalar", dtype: ir.DType, **kwargs: Any) -> Any:
        part = next((z.real.dtype for z in operands if isinstance(z, Complex)), None)
        if part is None:
            return on_reals(*operands, dtype=dtype, **kwargs)
        return function(*(_as_complex(z, part) for z in operands), **kwargs)

    ROWS[name] = row


def _also_on_parts(name: str) -> None:
    """Extends a row that only moves elements."""
    on_reals = ROWS[name]

    def row(z: Any, *args: Any, **kwargs: Any) -> Any:
        if not isinstance(z, Complex):
            return on_reals(z, *args, **kwargs)
        return list(map(Complex, *(flattened(on_reals(part, *args, **kwargs)) for part in (z.real, z.imag))))

    ROWS[name] = row


_MOVES = "alias clone view reshape permute transpose.int expand slice.Tensor select.int unsqueeze squeeze.dim"
for _name in [*_MOVES.split(), "squeeze.dims"]:
    _also_on_parts(_name)
_also_on_complex("abs", lambda z: ir.sqrt(z.real * z.real + z.imag * z.imag))
_also_on_complex("add.Tensor", lambda a, b: Complex(a.real + b.real, a.imag + b.imag))
_also_on_complex("sub.Tensor", lambda a, b: Complex(a.real - b.real, a.imag - b.imag))
_also_on_complex(
    "mul.Tensor", lambda a, b: Complex(a.real * b.real - a.imag * b.imag, a.real * b.imag + a.imag * b.real)
)

rows(
    {"view_as_real": _packed, "view_as_complex": _unpacked, "real": lambda z: z.real, "imag": lambda z: z.imag},
    view=True,
)
rows(
    {
        "complex": lambda real, imag: Complex(
            *(x.broadcast_to(ir.broadcast_shapes(real.shape, imag.shape)) for x in (real, imag))
        ),
        "polar": lambda abs, angle: Complex(abs * ir.cos(angle), abs * ir.sin(angle)),
        "angle": lambda z: atan2(z.imag, z.real),
    }
)
