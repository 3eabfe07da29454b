"""Packed codes and GGUF blocks."""

from netkiln import ir
from netkiln.errors import ModelError
from netkiln.formats.onnx.table import Attr, Row, Source, reads, rows
from netkiln.formats.onnx.tensors import CODES, TYPE_NAMES
from netkiln.ir import F32, U8, U32, Value
from netkiln.ir.lazy_dtypes import TypeTable
from netkiln.ops.bit_packing import DequantizePacked, PackCodes, UnpackCodes

_FLOATS = TypeTable({code: name for code, name in TYPE_NAMES.items() if name in ("f32", "f16", "bf16", "f64")})

rows(
    Row(
        "DequantizePacked",
        DequantizePacked,
        since=29,
        format=Attr("format"),
        shape=Attr("shape"),
        output_dtype=Attr("dtype", CODES[F32], _FLOATS),
    )
)


def _coding(node: Source, x: Value) -> tuple[int, int, int]:
    """The radix, the group size and the axis."""
    axis = x.axis(node.attr("axis", -1))
    if "bits" not in node.attributes:
        return node.attr("radix"), node.attr("group_size"), axis
    if "radix" in node.attributes or "group_size" in node.attributes:
        raise ModelError('"bits" cannot be given with "radix" or "group_size"')
    return 2 ** node.choice("bits", *range(1, 9)), 1, axis


@reads("Pack", since=29)
def read_pack(node: Source, codes: Value) -> Value:
    node.choice("output_type", CODES[U8], CODES[U32])
    return PackCodes(*_coding(node, codes), node.dtype("output_type", U8))(codes)


@reads("Unpack", since=29)
def read_unpack(node: Source, words: Value, count: Value) -> Value:
    return UnpackCodes(*_coding(node, words), ir.size_of(count))(words)
