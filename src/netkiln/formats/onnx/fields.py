"""Every field of ONNX's messages is used, harmless or refused. One pass enforces that, and mends old files."""

from collections.abc import Iterator
from typing import Any

from google.protobuf.message import Message
from google.protobuf.unknown_fields import UnknownFieldSet

from netkiln.errors import ModelError, UnsupportedError
from netkiln.formats.onnx.library import AttributeProto, onnx
from netkiln.formats.onnx.types import text_of

_VALUE_FIELDS = {
    "f": AttributeProto.FLOAT,
    "i": AttributeProto.INT,
    "s": AttributeProto.STRING,
    "t": AttributeProto.TENSOR,
    "g": AttributeProto.GRAPH,
    "sparse_tensor": AttributeProto.SPARSE_TENSOR,
    "tp": AttributeProto.TYPE_PROTO,
    "floats": AttributeProto.FLOATS,
    "ints": AttributeProto.INTS,
    "strings": AttributeProto.STRINGS,
    "tensors": AttributeProto.TENSORS,
    "graphs": AttributeProto.GRAPHS,
    "sparse_tensors": AttributeProto.SPARSE_TENSORS,
    "type_protos": AttributeProto.TYPE_PROTOS,
}
"""The field of an attribute that holds a value of each type."""

USED = {
    "ModelProto": "ir_version opset_import graph metadata_props functions",
    "OperatorSetIdProto": "domain version",
    "StringStringEntryProto": "key value",
    "GraphProto": "node name initializer sparse_initializer input output value_info",
    "FunctionProto": "name domain overload input output attribute_proto node opset_import",
    "NodeProto": "input output name op_type domain overload attribute",
    "AttributeProto": "name ref_attr_name type " + " ".join(_VALUE_FIELDS),
    "TensorProto": "name dims data_type data_location external_data raw_data "
    "float_data double_data int32_data int64_data uint64_data string_data",
    "SparseTensorProto": "values indices dims",
    "ValueInfoProto": "name type",
    "TypeProto": "tensor_type sequence_type optional_type map_type sparse_tensor_type opaque_type",
    "Tensor": "elem_type shape",
    "Sequence": "elem_type",
    "Optional": "elem_type",
    "Map": "key_type value_type",
    "TensorShapeProto": "dim",
    "Dimension": "dim_value dim_param",
}
"""The fields of each message that the reader acts on. `read_type` refuses the kinds of type that it cannot hold."""

_NOTES = "text for people and tools"
HARMLESS = {
    "doc_string": _NOTES,
    "metadata_props": _NOTES,
    "denotation": _NOTES,
    "ModelProto.producer_name": _NOTES,
    "ModelProto.producer_version": _NOTES,
    "ModelProto.domain": _NOTES,
    "ModelProto.model_version": _NOTES,
    "ModelProto.training_info": "inference runs the main graph on the initializers as they are stored",
    "ModelProto.configuration": "a hint on how to spread the work over devices",
    "NodeProto.device_configurations": "a hint on how to spread the work over devices",
    "GraphProto.quantization_annotation": "a note for quantisers; each operator takes its scales as inputs",
    "FunctionProto.attribute": "it lists names, and the body refers to those that it needs",
    "FunctionProto.value_info": "types are inferred",
    "SparseTensor.elem_type": "an input of this type is refused, and other types are inferred",
    "SparseTensor.shape": "an input of this type is refused, and other types are inferred",
    "Opaque.domain": "an input of this type is refused, and other types are inferred",
    "Opaque.name": "an input of this type is refused, and other types are inferred",
}
"""Why each of these cannot change a result. A bare name stands for that field in any message."""

REFUSED = {"TensorProto.segment": "it is one segment of a larger tensor"}

_OPERATOR_FIELDS = ("NodeProto.op_type", "NodeProto.domain")


def settle(model: onnx.ModelProto) -> None:
    """Refuse the fields that cannot be honoured, give each attribute its type, and make every name valid text."""
    if not all(isinstance(info.name, str) for info in (*model.graph.input, *model.graph.output)):
        raise ModelError("the name of an input or an output is not UTF-8")
    # An old file's unknown fields are ones that ONNX has retired. A newer file's may mean anything.
    is_newer = model.ir_version > onnx.IR_VERSION
    pending: list[Message] = [model]
    while pending:
        message = pending.pop()
        if is_newer and len(UnknownFieldSet(message)):
            raise UnsupportedError(
                f"it has IR version {model.ir_version}, and a {message.DESCRIPTOR.name} with a field "
                f"that version {onnx.IR_VERSION} lacks; a newer onnx package may read it"
            )
        pending += _settle_fields(message)


def _settle_fields(message: Message) -> Iterator[Message]:
    """Settles the message's own fields, and yields the messages inside it."""
    fields = message.ListFields()
    if isinstance(message, AttributeProto) and not message.ref_attr_name:
        _settle_type(message, {field.name: value for field, value in fields if field.name in _VALUE_FIELDS})
    for field, value in fields:
        if field.type == field.TYPE_MESSAGE:
            if cause := REFUSED.get(field.full_name.removeprefix("onnx.")):
                raise UnsupportedError(f'"{text_of(getattr(message, "name", ""))}" is not supported: {cause}')
            yield from [value] if isinstance(value, Message) else value
        elif field.type == field.TYPE_STRING and not isinstance(value, str):
            # Protobuf hands over as bytes a string that is not UTF-8, and refuses to copy it into another message.
            if isinstance(value, bytes):
                if field.full_name.endswith(_OPERATOR_FIELDS):
                    raise ModelError("the name or the domain of an operator is not UTF-8")
                setattr(message, field.name, text_of(value))
            elif bytes in map(type, value):
                value[:] = [text_of(item) for item in value]


def _settle_type(attribute: AttributeProto, values: dict[str, Any]) -> None:
    """Attributes had no type in IR version 1, and some writers still leave it out."""
    if attribute.type in (_VALUE_FIELDS[name] for name in values):
        return
    name = text_of(attribute.name)
    meant = [field for field, value in values.items() if value] or list(values)  # a writer may fill all with zeros
    if attribute.type == AttributeProto.UNDEFINED:
        if len(meant) > 1:
            raise ModelError(f'the attribute "{name}" has no type, and values of several: {", ".join(meant)}')
        if meant:
            attribute.type = _VALUE_FIELDS[meant[0]]
    elif any(values.values()):
        stated = AttributeProto.AttributeType.Name(attribute.type)
        raise ModelError(f'the attribute "{name}" has the type {stated}, but its value is in the field "{meant[0]}"')
