"""What a compile is asked for, and what it yields."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from netkiln.backends.cpu.runtime.program import Program
from netkiln.runtime.conventions import Conventions

if TYPE_CHECKING:
    from netkiln.backends.cpu.llvm.link import Image
    from netkiln.packing import Packing

Precision = Literal["fp32", "tf32", "fp16", "bf16", "int8"]


class Options(NamedTuple):
    """All that decides a model's code, apart from the model and the CPU."""

    precision: Precision = "fp32"
    dims: tuple[tuple[str, int], ...] = ()
    shapes: tuple[tuple[str, tuple[int | str, ...]], ...] = ()
    rewrites: bool = True
    disable: tuple[str, ...] = ()
    templates: bool = True
    state: tuple[tuple[str, str], ...] = ()
    profile: bool = False
    signature: str | None = None
    auto_state: bool = False
    opening: bool = False
    """Whether the build is for the first run of a merged decoder."""
    derivation: str = ""
    """Names what a `FileSource` does to the graph that it reads."""


class Variant(NamedTuple):
    """Which of a model's builds. Number 0 needs no inputs; a later one is made for inputs that suit none before it."""

    number: int = 0
    overridden: tuple[str, ...] = ()
    """The inputs with defaults that the caller gives."""


class Port(NamedTuple):
    """An input or an output. A size is a number, a formula, or None where a sequence's elements may differ."""

    dtype: str | None
    """NumPy's name for the element type, with "object" for strings; None if only a run can tell."""
    shape: tuple[int | str | None, ...] | None
    """None if only a run can tell the rank."""
    sequence: bool
    optional: bool
    text: str

    def __repr__(self) -> str:
        return self.text


class State(NamedTuple):
    """An input that takes an output of the run before."""

    output: str
    axis: int | None
    """The one that grows. Compiled code takes and gives the state with that axis moved to the front."""
    is_own: bool = False
    """Whether it is one of the model's own variables, rather than a pair that the caller named."""
    first: Any = None
    """A variable's first value as an array, unless that is zeros of its one possible shape."""
    length_axis: int | None = None
    """For a cache that is replaced on each run and so has no `axis`, the one along which it lengthens."""


class Interface(NamedTuple):
    inputs: dict[str, Port]
    outputs: dict[str, Port]
    overridable: frozenset[str] = frozenset()
    generic: bool = False
    """Whether ranks depend on the inputs, so that each build is a specialisation."""
    state: Mapping[str, State] = {}
    conventions: Conventions | None = None
    held: Mapping[str, str] = {}
    """The state that no run changes, such as a cross-attention cache, with the outputs that fill it at the opening."""
    is_merged: bool = False
    """Whether a sequence's first run needs the build that `Options.opening` asks for."""
    halved: frozenset[str] = frozenset()
    """The float32 parts of the state that compiled code takes and gives as float16."""


class Compiled(NamedTuple):
    program: Program
    interpreter: Image
    kernels: Image
    input_packings: Sequence[Packing] = ()
    output_packings: Sequence[Packing] = ()
    appended: Mapping[str, str] = {}
    """The state inputs whose outputs may start at the same address."""


class Build(NamedTuple):
    interface: Interface
    compiled: Compiled | None = None
    """None for a generic model's first variant."""
    weights: memoryview | None = None
