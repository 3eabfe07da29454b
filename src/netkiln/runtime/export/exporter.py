"""Compiles a model for a target, and writes its folder."""

from __future__ import annotations

import array
import ctypes
import re
import warnings
from pathlib import Path

from netkiln import ir
from netkiln.backends.cpu.llvm.link import link
from netkiln.backends.cpu.llvm.machine import compile_module, compile_text, host_target
from netkiln.backends.cpu.runtime.c_interface import FUNCTIONS, context_bytes, emit_c_interface, max_rank
from netkiln.backends.cpu.runtime.driver import build_program
from netkiln.backends.cpu.runtime.interpreter import emit_interpreter
from netkiln.backends.cpu.runtime.program import ALIGNMENT, MOST_THREADS, Mode, Program, Slot, Status
from netkiln.backends.cpu.target import Target
from netkiln.errors import InputError, UnsupportedError
from netkiln.files import pinned, replacing
from netkiln.runtime.builds import Interface, Options, Variant
from netkiln.runtime.compiler import Compiler, interpreter_text, kernels_for
from netkiln.runtime.export import linking, sources
from netkiln.runtime.export.folder import Export, Layout, require_replaceable, write_manifest
from netkiln.runtime.memory import address_of
from netkiln.runtime.variants import Prepared, prepare
from netkiln.runtime.weights import WeightWriter
from netkiln.runtime.workspace import Workspace

_IDENTIFIER = r"(?!netkiln|pthread|example$)[A-Za-z][A-Za-z0-9_]{0,63}"


def export(graph: ir.Graph, folder: Path, target: Target, name: str, options: Options, program: bool) -> None:
    if not re.fullmatch(_IDENTIFIER, name):
        raise InputError(f'the name "{name}" cannot prefix C functions: it needs letters, digits and underscores')
    require_replaceable(folder)
    with Compiler(options, name, target) as compiler, replacing(pinned(folder)) as staged:
        prepared = prepare(graph, options, Variant(), {})
        planned = compiler.plan(_self_contained(prepared))
        _refuse_host_calls(planned)
        staged.mkdir()
        interface, kernels = prepared.interface, kernels_for(planned, target)
        with (staged / f"{name}.weights").open("x+b") as file:
            weights = WeightWriter(file)
            table = build_program(planned, kernels, weights.store, profile=options.profile)
            weights.finish()

        module = kernels.finish()
        emit_interpreter(module)
        emit_c_interface(module, name, table, weights.size)
        code = compile_module(module)
        _write_libraries(staged, name, code, target)
        header = sources.header(name, interface, table, weights.size, _fixed_workspace(interface, table))
        (staged / f"{name}.h").write_text(header)
        (staged / "example.c").write_text(sources.example(name))
        if "wasm" in target.triple:
            (staged / f"{name}.mjs").write_text(sources.loader(name, interface, table))
        if program:
            linking.link_program(staged, "example.c", f"{name}.o", "example", target)
        layout = Layout(name, max_rank(table), *context_bytes(table), weights.size, table.counts_runs)
        write_manifest(staged, Export(interface, layout, code), target)


def _self_contained(prepared: Prepared) -> ir.Graph:
    if prepared.graph is None:
        raise UnsupportedError("its ranks depend on its inputs, so it has no code until it runs; fix their shapes")
    interface = prepared.interface
    for name, port in (*interface.inputs.items(), *interface.outputs.items()):
        if port.sequence or port.optional or port.dtype == ir.STRING.name:
            raise UnsupportedError(f'"{name}" is {port.text}, but an exported model takes and gives only numbers')
    return prepared.graph


def _refuse_host_calls(planned: ir.Graph) -> None:
    if calls := [str(node.origin or node.op.name) for node in planned.walk() if isinstance(node.op, ir.Call)]:
        raise UnsupportedError(f"these need Python, so they cannot be exported: {', '.join(dict.fromkeys(calls))}")


def _write_libraries(folder: Path, name: str, code: bytes, target: Target) -> None:
    symbols = [f"{name}_{function}" for function in FUNCTIONS]
    (folder / f"{name}.o").write_bytes(code)
    (folder / f"lib{name}.a").write_bytes(linking.static_library(code, symbols, target))
    if library := linking.shared_library_name(name, target):
        if linking.can_link() or "wasm" in target.triple:
            linking.link_shared(folder, f"{name}.o", library, symbols, target)
        else:
            warnings.warn(f"{library} is left out, since linking it needs: {linking.INSTALL}", stacklevel=2)


def _fixed_workspace(interface: Interface, program: Program) -> int | None:
    """A table means the same on every target, so this machine's interpreter can measure it."""
    sizes = [size for port in interface.inputs.values() for size in port.shape or ()]
    fixed = array.array("q", [size for size in sizes if isinstance(size, int)])
    if len(fixed) != len(sizes):
        return None
    host = host_target()
    interpreter, table = link(compile_text(interpreter_text(host), host)), memoryview(bytearray(program.table))
    workspace = Workspace(program, {Slot.TABLE: address_of(table), Slot.MODE: Mode.DRY})
    workspace.set_input_sizes(memoryview(fixed))
    start, peak = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p)(interpreter["netkiln_start"]), 0
    for threads in range(1, MOST_THREADS + 1):  # their number decides which chains run, and so which buffers exist
        workspace.frame[Slot.THREADS] = threads
        if start(workspace.address) != Status.DONE:
            return None
        peak = max(peak, workspace.frame[Slot.PEAK])
    return peak + ALIGNMENT
