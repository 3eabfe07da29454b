"""What a model holds, and what each stage of the compiler makes of it."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from netkiln import formats, ir
from netkiln.analysis.seeded import choose_sizes
from netkiln.backends.cpu.kernels import Kernels
from netkiln.backends.cpu.llvm.machine import assembly
from netkiln.errors import UnsupportedError
from netkiln.files import skimming
from netkiln.plan.launch import Batches, Launch, launch_of, members_of
from netkiln.runtime.builds import Options, Variant
from netkiln.runtime.compiler import Compiler, kernels_for
from netkiln.runtime.variants import prepare

Stage = Literal["graph", "rewritten", "primitives", "kernels", "assembly"]


@dataclass(frozen=True)
class Summary:
    inputs: dict[str, str]
    outputs: dict[str, str]
    operators: dict[str, int]
    """How many nodes of each operator, constants apart."""
    parameters: int
    parameter_bytes: int


@dataclass(frozen=True)
class Work:
    """Loops count once, and branches both. A chain is one launch."""

    launches: int
    flops: int | None
    """None if it depends on data."""
    sizes: dict[str, int]
    """Those of the inputs' free dims at which the FLOPs are counted."""


def summarise(graph: ir.Graph) -> Summary:
    operators = [node.op for node in graph.walk()]
    arrays = {id(op.array): op.array for op in operators if isinstance(op, ir.Constant)}.values()
    names = Counter(op.name for op in operators if not isinstance(op, ir.Constant | ir.Dims | ir.Check))
    return Summary(
        {name: str(type) for name, type in graph.declared.items()},
        {name: str(value.type) for name, value in graph.outputs.items()},
        dict(names.most_common()),
        sum(array.size for array in arrays),
        sum(array.nbytes for array in arrays),
    )


def stored_operators(path: Path) -> Counter[str]:
    """An ONNX file's nodes as they are stored, since reading folds many away; for other formats, as they are read."""
    if formats.detect(path) is not formats.ONNX:
        return Counter(summarise(formats.read(path)).operators)
    from netkiln.formats.onnx.functions import all_nodes
    from netkiln.formats.onnx.parsing import parse

    with skimming(path) as content:
        return Counter(node.op_type for node in all_nodes(parse(content).graph.node))


def count_work(graph: ir.Graph, options: Options) -> Work:
    with Compiler(options, graph.name) as compiler:
        launches = _launches(compiler.plan(_rewritten(graph, options)))
    sizes = choose_sizes(graph, dict(options.dims), {})
    flops = ir.dims.substitute(sum(launch.kernel.flops for launch in launches), sizes)
    named: Mapping[str, int] = {str(symbol): int(size) for symbol, size in sizes.items()}
    return Work(len(launches), flops if isinstance(flops, int) else None, dict(sorted(named.items())))


def listing(graph: ir.Graph, options: Options, stage: Stage) -> str:
    if stage == "graph":
        return str(graph)
    with Compiler(options, graph.name) as compiler:
        graph = _rewritten(graph, options)
        if stage in ("rewritten", "primitives"):
            return str(graph if stage == "rewritten" else ir.expand(graph))
        planned = compiler.plan(graph)
        kernels = kernels_for(planned, compiler.target)
        if stage == "assembly":
            return assembly(kernels.finish())
    return "\n".join(_launch_lines(planned.walk(), kernels, indent=""))


def _launch_lines(nodes: Iterable[ir.Node], kernels: Kernels, indent: str) -> Iterator[str]:
    """A line for each launch. Those that run inside another stand beneath it."""
    for node in nodes:
        if isinstance(node.op, Batches):
            yield f"{indent}for a few of the {node.op.samples} samples at a time:"
        elif isinstance(node.op, Launch):
            number = kernels.number(kernels.routine(node.op.kernel).function)
            inputs, outputs = (", ".join(str(x.type) for x in values) for values in (node.operands, node.outputs))
            names = "" if node.op.members else ", ".join(dict.fromkeys(origin.name for origin in node.op.origins))
            ending = ":" if node.op.members else f"  # {names}"
            yield f"{indent}kernel{number} {node.op.kernel.kind}({inputs}) -> {outputs}{ending}"
        yield from _launch_lines(members_of(node), kernels, indent + "    ")


def _rewritten(graph: ir.Graph, options: Options) -> ir.Graph:
    prepared = prepare(graph, options, Variant(), {}).graph
    if prepared is None:
        raise UnsupportedError("the model's ranks depend on its inputs, so it has no code until it runs")
    return prepared


def _launches(planned: ir.Graph) -> list[Launch]:
    groups = (node.op.members if isinstance(node.op, Batches) else [node] for node in planned.walk())
    return [launch_of(node) for group in groups for node in group if isinstance(node.op, Launch)]
