"""A compiled model."""

from __future__ import annotations

import gc
import itertools
import os
from collections.abc import Callable, Mapping
from typing import Any, NoReturn, Protocol, Self

from netkiln import forks
from netkiln.errors import AssumptionError, Error, InputError, in_file
from netkiln.runtime.arrays import accept
from netkiln.runtime.builds import Build, Interface, Port, Variant
from netkiln.runtime.executable import Executable
from netkiln.runtime.requests import Request
from netkiln.runtime.sources import Source

_MOST_VARIANTS = 64
_WORTH_COLLECTING = 8 << 20  # the bytes of weights at which the source's graph is dropped at once


class Runner(Protocol):
    interface: Interface

    def run(self, inputs: Mapping[str, Any]) -> dict[str, Any]: ...


class Unbuilt:
    def __init__(self, interface: Interface) -> None:
        self.interface = interface

    def run(self, inputs: Mapping[str, Any], request: Request | None = None) -> NoReturn:
        raise AssumptionError("a generic model has no code until it has inputs")


class Model:
    """Any number of threads may run one model at once."""

    def __init__(self, source: Source, threads: int, first_run: int = 0) -> None:
        """Random operators draw from the number of the run, which starts at `first_run`."""
        self.threads, self._source = threads, source
        self._runs, self._compiling = itertools.count(first_run), forks.Lock()
        self._variants: dict[Variant, Runner] = {}
        with in_file(source.name):
            first, _ = self._variant(Variant(), {}, anew=False)
        self._interface = first.interface
        self._run_first: Callable[..., dict[str, Any]] = first.run

    @property
    def inputs(self) -> dict[str, Port]:
        return dict(self._interface.inputs)

    @property
    def outputs(self) -> dict[str, Port]:
        return dict(self._interface.outputs)

    def run(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        """The outputs by name, in the graph's order. They belong to the caller."""
        conventions = self._interface.conventions
        return conventions.outputs(self._run(conventions.inputs(inputs))) if conventions else self._run(inputs)

    def run_request(self, inputs: Mapping[str, Any], request: Request | None) -> dict[str, Any]:
        """As `run`, for a model that was compiled for the CPU."""
        if conventions := self._interface.conventions:
            return conventions.outputs(self._run(conventions.inputs(inputs), request))
        return self._run(inputs, request)

    def _run(self, inputs: Mapping[str, Any], request: Request | None = None) -> dict[str, Any]:
        try:
            try:
                return self._run_first(inputs) if request is None else self._run_first(inputs, request)
            except AssumptionError:
                pass
            return self._run_later_variants(self._accept(inputs), request)
        except Error as error:
            error.file = error.file or self._source.name
            raise

    def _accept(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        return accept(self._interface, inputs)

    def _run_later_variants(self, inputs: Mapping[str, Any], request: Request | None) -> dict[str, Any]:
        overridden = tuple(sorted(self._interface.overridable & inputs.keys()))
        for number in itertools.count(1):
            variant = Variant(min(number, _MOST_VARIANTS), overridden)
            executable, made_for_these = self._variant(variant, inputs, anew=number > _MOST_VARIANTS)
            try:
                if request is not None and isinstance(executable, Executable):
                    return executable.run(inputs, request)
                return executable.run(inputs)
            except AssumptionError as error:
                # A generic model's first specialisation is optimistic, so its failure proves nothing.
                if not executable.interface.generic or (made_for_these and number > 1):
                    raise InputError(error.cause, node=error.node) from None
        raise AssertionError

    def _variant(self, variant: Variant, inputs: Mapping[str, Any], anew: bool) -> tuple[Runner, bool]:
        """The executable, and whether it had to be compiled."""
        if not anew and (known := self._variants.get(variant)):
            return known, False
        with self._compiling:
            if not anew and (known := self._variants.get(variant)):
                return known, False
            self._variants[variant], compiled = self._make(variant, inputs, anew)
            return self._variants[variant], compiled

    def _make(self, variant: Variant, inputs: Mapping[str, Any], anew: bool) -> tuple[Runner, bool]:
        build = None if anew else self._source.cached(variant)
        return self._link(build or self._compile(variant, inputs)), build is None

    def _compile(self, variant: Variant, inputs: Mapping[str, Any]) -> Build:
        from netkiln.runtime import pacing  # a warm start does without it

        with pacing.for_compiling():  # from here, so that it covers the import of the compiler too
            build = self._source.compile(variant, inputs)
            if len(build.weights or b"") > _WORTH_COLLECTING:
                gc.collect(1)  # nothing of the compile has reached the oldest generation
        return build

    def _link(self, build: Build) -> Runner:
        if build.compiled is None:
            return Unbuilt(build.interface)
        kind = Executable
        if os.environ.get("NETKILN_GUARD"):
            from netkiln.runtime.guard import GuardedExecutable as kind
        return kind(build, self.threads, self._runs)

    def close(self) -> None:
        """Give back the threads and the memory, as soon as any runs in progress have ended."""
        self._run_first = _run_closed
        self._variants.clear()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[Any, ...]:
        return Model, (self._source, self.threads)

    def __repr__(self) -> str:
        return f"<Model {self.inputs} -> {self.outputs}>"


def _run_closed(inputs: Mapping[str, Any], request: Request | None = None) -> NoReturn:
    raise Error("the model is closed")
