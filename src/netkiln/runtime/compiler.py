"""Takes a graph through every layer to a build."""

from __future__ import annotations

import functools
import io
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple, Self

from netkiln import formats, ir
from netkiln.backends.cpu.kernels import Kernels
from netkiln.backends.cpu.llvm.emit import Module
from netkiln.backends.cpu.llvm.machine import host_target
from netkiln.backends.cpu.llvm.objects import merged
from netkiln.backends.cpu.planning import plan
from netkiln.backends.cpu.runtime.driver import build_program
from netkiln.backends.cpu.runtime.interpreter import emit_array_entry, emit_interpreter
from netkiln.backends.cpu.target import Target
from netkiln.errors import UnsupportedError
from netkiln.plan.launch import Launch, with_members
from netkiln.plan.planner import OnKernel
from netkiln.runtime import cache, entries, pacing
from netkiln.runtime.builds import Build, Compiled, Options, Variant
from netkiln.runtime.export.targets import name_of_target
from netkiln.runtime.fingerprint import code_has_changed
from netkiln.runtime.objects import Objects
from netkiln.runtime.packer import Packer
from netkiln.runtime.progress import Progress
from netkiln.runtime.threads import default_threads
from netkiln.runtime.variants import Prepared, prepare
from netkiln.runtime.weights import WeightWriter, aligned_in_place

_MOST_THREADS = 8  # Python writes functions no faster than so many can compile them


def kernels_for(planned: ir.Graph, target: Target) -> Kernels:
    """The code of all that the graph may launch."""
    _include_all(kernels := Kernels(target), planned)
    return kernels


def _include_all(kernels: Kernels, planned: ir.Graph) -> None:
    for node in with_members(planned.walk()):
        if isinstance(node.op, Launch):
            kernels.include(node.op.kernel)


@functools.cache
def interpreter_text(target: Target) -> str:
    module = Module(target)
    emit_interpreter(module)
    emit_array_entry(module)
    return str(module)


class _Code(NamedTuple):
    """A planned graph whose functions have all been written, and are being compiled."""

    planned: ir.Graph
    kernels: Kernels
    objects: list[str]
    """The key of each function's object."""


class Compiler:
    def __init__(self, options: Options, title: str, target: Target | None = None) -> None:
        self.options, self.title, self.target = options, title, target or host_target()
        self._progress = Progress(title)
        # The calling thread keeps a core for itself, and compiles kernels too once it has nothing else to do.
        threads = min(max(default_threads() - 1, 1), _MOST_THREADS)
        self._objects, self._packer = Objects(self.target, threads), Packer(threads)
        self._on_exit = ExitStack()

    def __enter__(self) -> Self:
        self._on_exit.enter_context(pacing.for_compiling())
        self._on_exit.enter_context(self._progress)
        self._on_exit.callback(self._objects.abandon)
        self._on_exit.callback(self._packer.abandon)
        return self

    def __exit__(self, *exception: object) -> None:
        self._on_exit.close()

    def _stage(self, doing: str) -> None:
        self._progress.stage = doing

    def read(self, path: Path, snapshots: dict[Path, memoryview] | None = None) -> ir.Graph:
        self._stage("reading")
        self._objects.uses_disk = True
        self._objects.request(interpreter_text(self.target))  # LLVM needs no GIL, so it works beside the reader
        return formats.read(path, dict(self.options.shapes), self.options.signature, snapshots)

    def plan(
        self, graph: ir.Graph, on_kernel: OnKernel | None = None, on_lowered: Callable[[ir.Graph], None] | None = None
    ) -> ir.Graph:
        self._stage("planning")
        precision = self.options.precision
        if precision == "tf32" or precision == "fp16":
            raise UnsupportedError(
                f'the precision "{precision}" needs the device "cuda"; a CPU has fp32, bf16 and int8'
            )
        return plan(
            graph,
            self.target,
            precision=precision,
            templates=self.options.templates,
            on_kernel=on_kernel,
            on_lowered=on_lowered,
        )

    def build(
        self,
        graph: ir.Graph,
        variant: Variant,
        inputs: Mapping[str, Any],
        key: str | None = None,
        before_storing: Callable[[], None] = lambda: None,
    ) -> Build:
        """With a key, the build goes into the cache if it can."""
        self._stage("rewriting")
        self._objects.uses_disk = key is not None
        self._objects.request(interpreter_text(self.target))
        prepared = prepare(graph, self.options, variant, inputs)
        code = None if prepared.graph is None else self._start_code(prepared.graph)

        def make(weights: WeightWriter) -> Build:
            weights.in_huge_pages = bool(prepared.interface.state)  # such a model reads them all for each token
            compiled = None if code is None else self._finish_code(prepared, code, weights)
            weights.finish()
            before_storing()
            return Build(prepared.interface, compiled)

        if key is not None and not code_has_changed():
            label = entries.label(self.title, name_of_target(self.target), self.options, variant)
            if stored := cache.store(key, make, label):
                return stored
        build = make(WeightWriter(file := io.BytesIO()))
        return build._replace(weights=aligned_in_place(file))

    def _start_code(self, graph: ir.Graph) -> _Code:
        """Other threads compile each function as soon as it is written, and pack weights, while this one plans."""
        keys: list[str] = []
        kernels = Kernels(self.target, lambda k: keys.append(self._objects.request(k.module.alone(k))))
        planned = self.plan(graph, on_kernel=kernels.routine, on_lowered=self._packer.start)
        _include_all(kernels, planned)
        kernels.finish()
        return _Code(planned, kernels, keys)

    def _finish_code(self, prepared: Prepared, code: _Code, weights: WeightWriter) -> Compiled:
        self._stage("compiling kernels, and packing weights")
        interpreter = self._objects.request(interpreter_text(self.target))
        program = build_program(
            code.planned,
            code.kernels,
            weights.store,
            profile=self.options.profile,
            elements_of=self._packer.elements_of,
        )
        objects = self._objects.collect()
        interpreter_code = merged([objects[interpreter]])
        kernel_code = merged([objects[key] for key in code.objects])
        packings = prepared.input_packings, prepared.output_packings
        return Compiled(program, interpreter_code, kernel_code, *packings, prepared.appended)
