"""A case: a graph, inputs of several sizes, and the settings to try it under. All follow from one seed."""

import functools
from dataclasses import dataclass, field

from netkiln import ir
from netkiln.backends.cpu.target import FAMILIES
from random_graphs import classical, layers, library, primitives, quantized, recurrences, spellings  # noqa: F401
from random_graphs.drawing import MOVES, Drawing, random_array
from random_graphs.oracle import Oracle

FORMATS = ["onnx", "nnef", "onnx", "mlpackage", "onnx", "json", "text"]


@dataclass
class Case:
    graph: ir.Graph
    runs: list[dict]
    target: str
    threads: int
    guard: str
    divides_finely: bool = False
    """Whether small tensors get the several tasks and chunks that only large ones would."""
    cache_bytes: int | None = None
    """The target's second-level cache, if not this machine's. Its other caches keep their proportions."""
    templates: bool = True
    precision: str = "fp32"
    state: dict[str, str] = field(default_factory=dict)
    format: str | None = None
    """What a small graph is also saved as."""
    form: str | None = None
    """How a network holds its numbers."""
    layers: int = 0

    @functools.cached_property
    def oracles(self):
        return [Oracle(self.graph, inputs) for inputs in self.runs]

    def __str__(self):
        settings = {name: value for name, value in vars(self).items() if isinstance(value, str | int | dict)}
        shapes = [{name: x.shape for name, x in inputs.items()} for inputs in self.runs]
        return f"{settings}\n{shapes}\n{self.graph}"


def draw_case(seed):
    d = Drawing(seed)
    # Each module of moves has added its own on import.
    # A few favoured moves make long chains of one kind, which an even mix almost never does.
    moves = MOVES | dict.fromkeys(d.choices(list(MOVES), list(MOVES.values()), k=d.choice([0, 3, 4, 6])), 100)
    with d.builder:
        d.builder.input("sizes", ir.TensorType(ir.BOOL, tuple(d.symbols)))
        d.value()
        for _ in range(d.choice([2, 2, 3, 4, 6, 12])):
            d.step(moves)
        read = {x for node in d.builder.nodes for x in node.operands}
        outputs = [d.pool[-1], *(x for x in d.pool[:-1] if d.chance(0.08 if x in read else 0.8))]
        outputs += outputs[:1] * d.chance(0.05)
        graph = d.builder.finish({f"y{at}": y for at, y in enumerate(outputs)})
    wild = d.chance(0.3)
    runs = [
        {
            name: random_array(d.arrays, type.substitute(sizes).shape, type.dtype, wild)
            for name, type in graph.declared.items()
        }
        for sizes in d.runs[: 3 if d.symbols else 1]
    ]
    target, guard = list(FAMILIES)[seed % len(FAMILIES)], d.choice(["end", "end", "start", ""])
    threads, templates = d.choice([1, 1, 2, 3]), d.chance(0.93)
    divided = {"divides_finely": True, "cache_bytes": 4 << 10} if threads > 1 else {}
    format = FORMATS[seed % len(FORMATS)]
    return Case(graph, runs, target, threads, guard, templates=templates, format=format, **divided)
