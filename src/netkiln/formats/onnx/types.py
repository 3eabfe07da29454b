"""ONNX's types as ours, and back."""

from collections.abc import Callable

from netkiln import ir
from netkiln.errors import UnsupportedError
from netkiln.formats.onnx.library import onnx
from netkiln.formats.onnx.tensors import CODES, dtype_of


def text_of(label: str | bytes) -> str:
    """Protobuf hands over as bytes a string that is not UTF-8."""
    return label if isinstance(label, str) else label.decode(errors="backslashreplace")


def read_type(proto: onnx.TypeProto, open_dim: Callable[[str], ir.Dim]) -> ir.Type:
    """`open_dim` gives the size for a dim's name. A sequence's elements may each have their own."""
    match proto.WhichOneof("value"):
        case "tensor_type":
            dtype, shape = dtype_of(proto.tensor_type.elem_type), _sizes(proto.tensor_type)
            if shape is None:
                return ir.UnknownType(dtype)
            return ir.TensorType(dtype, tuple(size if isinstance(size, int) else open_dim(size) for size in shape))
        case "sequence_type" if proto.sequence_type.elem_type.HasField("tensor_type"):
            element = proto.sequence_type.elem_type.tensor_type
            shape = _sizes(element)
            fixed = None if shape is None else tuple(size if isinstance(size, int) else None for size in shape)
            return ir.SequenceType(dtype_of(element.elem_type), fixed)
        case "optional_type":
            # An absent value has no sizes, so it cannot share any with other inputs.
            return ir.OptionalType(read_type(proto.optional_type.elem_type, lambda name: open_dim("")))
    raise UnsupportedError("a value is not a tensor, a sequence of tensors or an optional")


def _sizes(tensor: onnx.TypeProto.Tensor) -> list[int | str] | None:
    if not tensor.HasField("shape"):
        return None
    return [
        dim.dim_value if dim.HasField("dim_value") and dim.dim_value >= 0 else dim.dim_param for dim in tensor.shape.dim
    ]


def type_proto(type: ir.Type, name_of: Callable[[ir.Expr], str | None] = lambda dim: None) -> onnx.TypeProto:
    if isinstance(type, ir.OptionalType):
        return onnx.helper.make_optional_type_proto(type_proto(type.content, name_of))
    shape = None if isinstance(type, ir.UnknownType) else type.shape
    sizes = None if shape is None else [name_of(size) if isinstance(size, ir.Expr) else size for size in shape]
    tensor = onnx.helper.make_tensor_type_proto(0 if type.dtype is None else CODES[type.dtype], sizes)
    return onnx.helper.make_sequence_type_proto(tensor) if isinstance(type, ir.SequenceType) else tensor
