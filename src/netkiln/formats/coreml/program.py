"""Reads an ML Program's blocks."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

from netkiln import ir
from netkiln.errors import ModelError, UnsupportedError
from netkiln.formats.coreml import rows  # noqa: F401 (fills the table)
from netkiln.formats.coreml.nesting import block_limits
from netkiln.formats.coreml.schema import OPSETS, Message
from netkiln.formats.coreml.table import TABLE, Source, Values, reading
from netkiln.formats.coreml.tensors import Constants, element_of
from netkiln.formats.nesting import Nesting


@dataclass
class Scope:
    opset: int
    constants: Constants
    nesting: Nesting
    values: ChainMap[str, ir.Value]
    """By name. A state stands for its latest content."""

    def lookup(self, name: str) -> ir.Value:
        if name not in self.values:
            raise ModelError(f'"{name}" is not defined')
        return self.values[name]

    def call(self, block: Message, arguments: Values = ()) -> list[ir.Value]:
        """The outputs of a nested block."""
        given = {parameter.name: x for parameter, x in zip(block.inputs, arguments, strict=True)}
        return replace(self, values=self.values.new_child(given)).run(block)

    def run(self, block: Message) -> list[ir.Value]:
        with self.nesting.inside(len(block.operations)):
            for operation in block.operations:
                with reading(ir.Origin(operation.outputs[0].name if operation.outputs else "", operation.type)):
                    self._read(operation)
        return [self.lookup(name) for name in block.outputs]

    def _read(self, operation: Message) -> None:
        arguments = {
            name: [self.lookup(b.name) if b.name else self._constant(b.value) for b in argument.arguments]
            for name, argument in operation.inputs.items()
            if argument.arguments
        }
        if operation.type.startswith("const"):
            arguments |= {name: [self._constant(x)] for name, x in operation.attributes.items() if name != "name"}
        read = TABLE.reader(operation.type, self.opset)
        assert read is not None
        found = read(Source(operation, arguments, self))
        results = [found] if isinstance(found, ir.Value) else found
        if len(results) < len(operation.outputs):
            raise ModelError(f"it gives {len(results)} outputs, not {len(operation.outputs)}")
        for declared, result in zip(operation.outputs, results, strict=False):
            value = self.values[declared.name] = _as_declared(result, declared.type)
            value.name = value.name or declared.name

    def _constant(self, value: Message) -> ir.Value:
        return ir.constant(self.constants.array(value))


def _as_declared(value: ir.Value, declared: Message) -> ir.Value:
    """Operators give their natural types, such as int64 for indices. MIL also mixes up scalars and vectors of one."""
    tensor = declared.stateType.wrappedType.tensorType if declared.HasField("stateType") else declared.tensorType
    if not tensor.dataType or value.dtype == ir.STRING:
        return value
    if value.size == 1 and {value.rank, tensor.rank} == {0, 1}:
        value = value.reshape(*[1] * tensor.rank)
    return value.astype(element_of(tensor).dtype)


def _operations(block: Message) -> Iterator[Message]:
    for operation in block.operations:
        yield operation
        for inner in operation.blocks:
            yield from _operations(inner)


def run_function(function: Message, constants: Constants, features: Mapping[str, ir.Value]) -> Mapping[str, ir.Value]:
    """Every value that the function names."""
    if function.opset not in OPSETS or function.opset not in function.block_specializations:
        raise UnsupportedError(f'the operator set "{function.opset}" is not one of {", ".join(OPSETS)}')
    opset, block = OPSETS[function.opset], function.block_specializations[function.opset]
    kinds = [operation.type for operation in _operations(block)]
    if lacking := sorted(kind for kind in set(kinds) if TABLE.reader(kind, opset) is None):
        raise UnsupportedError(f"these operators are not supported: {', '.join(lacking)}")
    scope = Scope(opset, constants, block_limits(len(kinds)), ChainMap(dict(features)))
    scope.values.update({x.name: _as_declared(scope.lookup(x.name), x.type) for x in function.inputs})
    scope.run(block)
    return scope.values
