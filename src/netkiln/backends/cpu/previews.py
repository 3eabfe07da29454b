"""Gives the threads that compile something to do while a graph is still being lowered.

A large template's loops take the longest to compile, and do not depend on its epilogue, which is not chosen until
later. So the template is previewed with no epilogue at all. The real kernel then finds most of its functions made.
"""

from netkiln.backends.cpu.micro.tile import Tile
from netkiln.backends.cpu.templates.channelwise.plan import Channelwise
from netkiln.backends.cpu.templates.pixelwise.plan import Pixelwise
from netkiln.backends.cpu.templates.product.plan import Product
from netkiln.backends.cpu.templates.winograd.plan import Winograd
from netkiln.ir import Node
from netkiln.plan.planner import OnKernel
from netkiln.plan.template import Scheduled, Template
from netkiln.plan.terms import Store, Total, Var, flat_index

WORTH_PREVIEWS = 200
"""A graph of fewer nodes is lowered too soon to pay for the unused epilogues."""


class Previews:
    def __init__(self, on_kernel: OnKernel) -> None:
        self._on_kernel, self._seen = on_kernel, set[tuple[object, ...]]()

    def note(self, node: Node) -> None:
        """Previews the node if it is the first large template of its kind."""
        template = node.op
        if not isinstance(template, Product | Winograd | Pixelwise | Channelwise):
            return
        if (kind := _kind_of(template)) not in self._seen:
            self._seen.add(kind)
            coordinates = tuple(Var(number, extent) for number, extent in enumerate(template.extents))
            store = Store(len(node.operands), flat_index(coordinates), Total(template.total_dtype, coordinates))
            self._on_kernel(Scheduled(template, coordinates, store))


def _kind_of(template: Template) -> tuple[object, ...]:
    """Roughly what its loops depend on: its tile, its switches and its numbers of axes. A miss only costs time."""
    fields = template.attributes().values()
    compiled_in = [field for field in fields if isinstance(field, Tile | bool)]
    return type(template), *compiled_in, *(len(field) for field in fields if type(field) is tuple)
