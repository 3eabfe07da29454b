"""Compiles a model's graphs for generation. What is done to a graph is part of its key, so a warm start reads none."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from netkiln import api
from netkiln.runtime.builds import Options, Precision
from netkiln.runtime.model import Model
from netkiln.runtime.sources import FileSource

if TYPE_CHECKING:
    from netkiln.ir import Graph


class Recipe(NamedTuple):
    weight_bits: int | None
    precision: Precision | None
    """None leaves it to the weights."""
    threads: int | None

    def compile(self, path: Path, *, keeps_state: bool = False, opening: bool = False) -> Model:
        derivation = f"generate(weight_bits={self.weight_bits}, precision={self.precision})"
        options = api.make_options(self.precision or "fp32")
        options = options._replace(auto_state=keeps_state, opening=opening, derivation=derivation)
        return Model(_Source(path, options, self), api.thread_count(self.threads))


class _Source(FileSource):
    def __init__(self, path: Path, options: Options, recipe: Recipe) -> None:
        super().__init__(path, options)
        self._recipe = recipe

    def derive(self, graph: Graph) -> tuple[Graph, Options]:
        from netkiln.generate import graphs

        graph = graphs.for_generation(graph, self._recipe.weight_bits)
        is_quantised = self._recipe.weight_bits is not None or graphs.has_block_weights(graph)
        precision = self._recipe.precision or ("int8" if is_quantised else "fp32")
        keeps_state = self.options.auto_state and graphs.has_caches(graph)
        return graph, self.options._replace(precision=precision, auto_state=keeps_state)
