"""Operators as they were in opsets 1 to 6, where a later opset changed their inputs, attributes or broadcasting."""

from collections.abc import Sequence

from netkiln import ir
from netkiln.formats.onnx.library import onnx
from netkiln.formats.onnx.rows.arithmetic import cast
from netkiln.formats.onnx.rows.normalization import is_per_channel
from netkiln.formats.onnx.rows.random import seed_of
from netkiln.formats.onnx.rows.resize import read_upsample
from netkiln.formats.onnx.rows.shapes import padded_by_amounts, read_reshape
from netkiln.formats.onnx.table import Attr, Outputs, Row, Source, reads, rows
from netkiln.formats.onnx.tensors import dtype_of
from netkiln.ir import Value
from netkiln.ops.activations import PRelu, Selu
from netkiln.ops.random import dropout
from netkiln.ops.shapes import Tile

rows(
    Row("Concat", ir.Concat, until=3, axis=Attr("axis", 1)),
    Row("Selu", Selu, until=5, alpha=Attr("alpha", 1.6732), gamma=Attr("gamma", 1.0507)),
)


def _aligned(b: Value, rank: int, axis: int) -> Value:
    """b with enough axes of size 1 after it for its first axis to meet `axis` when it broadcasts to this rank."""
    room = rank - ir.normal_axis(axis, rank)
    if b.rank <= room:
        return b.reshape(*b.shape, *[1] * (room - b.rank))
    for size in b.shape[room:]:
        ir.require_equal(size, 1, f"{b.type} does not fit into {rank} axes from axis {axis}")
    return b.reshape(*b.shape[:room])


@reads("Add", "Sub", "Mul", "Div", "Pow", "And", "Or", "Xor", "Equal", "Less", "Greater", until=6)
def read_binary(node: Source, a: Value, b: Value) -> Outputs:
    """Without an axis, these broadcast by their last axes, as they do today. Caffe2 spells that as -1."""
    axis = node.attr("axis", -1)
    if node.attr("broadcast", 0) and axis != -1 and a.rank:
        b = _aligned(b, a.rank, axis)
    return node.read_in_opset(7, a, b)


@reads("PRelu", until=6)
def read_prelu(node: Source, x: Value, slope: Value) -> Value:
    return PRelu()(x, _aligned(slope, x.rank, 1) if is_per_channel(slope, x) else slope)


@reads("Cast", until=5)
def read_cast(node: Source, x: Value) -> Value:
    wanted = node.attr("to")
    code = onnx.TensorProto.DataType.Value(wanted.upper()) if isinstance(wanted, str) else wanted
    return cast(node, x, dtype_of(code))


@reads("Reshape", until=4)
def read_reshape_by_attribute(node: Source, x: Value) -> Value:
    return read_reshape(node, x, ir.constant(node.attr("shape"), ir.I64))


@reads("Pad", until=1)
def read_pad(node: Source, x: Value) -> Value:
    return padded_by_amounts(node, x, node.attr("paddings"))


@reads("Split", until=1)
def read_split(node: Source, x: Value, sizes: Value | None = None) -> Outputs:
    """The sizes have the data's element type, so they may be floats."""
    return node.read_in_opset(2, x, None if sizes is None else sizes.astype(ir.I64))


@reads("Tile", until=5)
def read_tile(node: Source, x: Value, count: Value, axis: Value) -> Value:
    tiled = x.axis(int(axis.constant().item()))
    return Tile(ir.with_size((1,) * x.rank, tiled, ir.size_of(count.astype(ir.I64))))(x)


@reads("Upsample", until=6)
def read_planar_upsample(node: Source, x: Value) -> Value:
    if "scales" in node.attributes:  # exporters took up opset 7's attribute before it was released
        return read_upsample(node, x)
    return read_upsample(node, x, ir.constant([1, 1, node.attr("height_scale"), node.attr("width_scale")], ir.F32))


@reads("Dropout", until=6)
def read_dropout(node: Source, x: Value) -> Sequence[Value]:
    """Only a node that says it is no test drops anything: files for inference often leave the attribute out."""
    if node.attr("is_test", 1):
        return x, ir.full(x.shape, 1, x.dtype)
    y, mask = dropout(x, ir.constant(node.attr("ratio", 0.5), ir.F32), seed_of(node))
    return y, mask.astype(x.dtype)
