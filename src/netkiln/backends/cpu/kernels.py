"""Generates the function of each kernel."""

from __future__ import annotations

import importlib
from collections.abc import Callable

from netkiln.backends.cpu.llvm.emit import Function, Module
from netkiln.backends.cpu.llvm.values import ADDRESS, I32, I64
from netkiln.backends.cpu.target import Target
from netkiln.backends.cpu.templates.attention.plan import PartialAttention, TiledAttention
from netkiln.backends.cpu.templates.calls import Entry, Routine
from netkiln.backends.cpu.templates.chain import emit_chain
from netkiln.backends.cpu.templates.channelwise.plan import Channelwise
from netkiln.backends.cpu.templates.compaction import Compaction, emit_compaction
from netkiln.backends.cpu.templates.expressions import Evaluator
from netkiln.backends.cpu.templates.loops.lines import emit_lines
from netkiln.backends.cpu.templates.loops.nest import emit_loops, emit_updates
from netkiln.backends.cpu.templates.parts import emit_parts
from netkiln.backends.cpu.templates.pixelwise.plan import Pixelwise
from netkiln.backends.cpu.templates.product.code import emit_product
from netkiln.backends.cpu.templates.product.experts import ExpertProduct
from netkiln.backends.cpu.templates.product.plan import Product
from netkiln.backends.cpu.templates.ranking.plan import ColumnSelection, Selection, ShortSelection, Suppression
from netkiln.backends.cpu.templates.recurrence.plan import Recurrence
from netkiln.backends.cpu.templates.rounding.plan import RoundedRows
from netkiln.backends.cpu.templates.running.plan import Running
from netkiln.backends.cpu.templates.sampling.plan import PlaneSampling, Sampling
from netkiln.backends.cpu.templates.softmax.plan import RowSoftmax
from netkiln.backends.cpu.templates.together import emit_together
from netkiln.backends.cpu.templates.trees.plan import TreeWalk
from netkiln.backends.cpu.templates.winograd.plan import Winograd
from netkiln.plan.chain import Chain
from netkiln.plan.launch import Kernel
from netkiln.plan.loops import Loops
from netkiln.plan.parts import Parts
from netkiln.plan.serial import LineKernel, Updates
from netkiln.plan.siblings import Together
from netkiln.plan.template import Scheduled


def _when_needed(name: str) -> Callable[..., None]:
    """A generator in the package of templates. Its module is imported only for a model that has such a kernel."""
    module, function = f"netkiln.backends.cpu.templates.{name}".split(":")
    return lambda *arguments: getattr(importlib.import_module(module), function)(*arguments)


_GENERATORS: dict[type, Callable[..., None]] = {
    Loops: emit_loops,
    Updates: emit_updates,
    LineKernel: emit_lines,
    Selection: _when_needed("ranking.selection:emit_selection"),
    ColumnSelection: _when_needed("ranking.selection:emit_column_selection"),
    ShortSelection: _when_needed("ranking.selection:emit_short_selection"),
    Suppression: _when_needed("ranking.suppression:emit_suppression"),
    Recurrence: _when_needed("recurrence.code:emit_recurrence"),
    Sampling: _when_needed("sampling.code:emit_sampling"),
    PlaneSampling: _when_needed("sampling.code:emit_plane_sampling"),
    Compaction: emit_compaction,
    Running: _when_needed("running.code:emit_running"),
    Product: emit_product,
    ExpertProduct: emit_product,
    Winograd: _when_needed("winograd.code:emit_winograd"),
    Pixelwise: _when_needed("pixelwise.code:emit_pixelwise"),
    RoundedRows: _when_needed("rounding.code:emit_rounding"),
    RowSoftmax: _when_needed("softmax.code:emit_softmax"),
    Channelwise: _when_needed("channelwise.code:emit_channelwise"),
    TiledAttention: _when_needed("attention.code:emit_attention"),
    PartialAttention: _when_needed("attention.code:emit_partial_attention"),
    TreeWalk: _when_needed("trees.code:emit_tree_walk"),
}


class Kernels:
    """The code of one model's kernels. Each is generated when it is first asked for."""

    def __init__(self, target: Target, on_written: Callable[[Function], None] = lambda function: None) -> None:
        """`on_written` is told of each function as soon as it is whole."""
        self.module, self._on_written = Module(target, on_written), on_written
        self._routines: dict[Kernel, Routine] = {}
        self._numbers: dict[Entry, int] = {}

    def routine(self, kernel: Kernel) -> Routine:
        if (routine := self._routines.get(kernel)) is None:
            routine = self._routines[kernel] = self._generate(kernel)
        return routine

    def include(self, kernel: Kernel) -> None:
        """Lets a program launch the kernel."""
        routine = self.routine(kernel)
        for entry in (x for x in (routine.function, *routine.arguments) if isinstance(x, Entry)):
            self._numbers.setdefault(entry, len(self._numbers))

    def number(self, entry: Entry) -> int:
        """What a program calls the function by."""
        return self._numbers[entry]

    def finish(self) -> Module:
        """The module, with an exported `netkiln_kernel(number)` that gives each function's address."""
        k = self.module.function("netkiln_kernel", ADDRESS, I64, exported=True)
        entries = list(self._numbers)
        for number in k.switch(k.parameters[0], range(len(entries))):
            k.ret(k.address_of(entries[number].name))
        k.ret(k.int(0).to(ADDRESS))
        self._on_written(k)
        return self.module

    def _generate(self, kernel: Kernel) -> Routine:
        e = Evaluator(self.module.draft(I32, ADDRESS, ADDRESS, ADDRESS))
        scratch_bytes, usual_bytes, label = kernel.scratch_bytes, 0, kernel.kind
        if isinstance(kernel, Chain):
            scratch_bytes, usual_bytes = emit_chain(e, kernel, [self.routine(x.kernel) for x in kernel.stages])
        elif isinstance(kernel, Together):
            emit_together(e, kernel, [self.routine(sibling.kernel) for sibling in kernel.siblings])
            label = "together"
        elif isinstance(kernel, Parts):
            emit_parts(e, kernel, [self.routine(part.kernel) for part in kernel.parts])
        elif isinstance(kernel, Scheduled):
            _GENERATORS[type(kernel.template)](e, kernel, kernel.template)
        else:
            _GENERATORS[type(kernel)](e, kernel)
        e.k.ret(0)
        return Routine(e.finish(label), tuple(e.arguments), scratch_bytes, usual_bytes)
