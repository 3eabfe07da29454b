"""Parses a model's file without copying its large initializers: those become references into the file."""

from collections.abc import Callable, Iterator

from google.protobuf.message import DecodeError, Message

from netkiln.contents import Slices
from netkiln.errors import ModelError, UnsupportedError
from netkiln.formats.onnx.advice import ORT_FORMAT
from netkiln.formats.onnx.fields import settle
from netkiln.formats.onnx.library import onnx
from netkiln.formats.onnx.tensors import OWN_FILE

_LARGE = 1 << 16
_VARINT, _BYTES, _FIXED_WIDTHS = 0, 2, {1: 8, 5: 4}


def parse(content: memoryview | Slices) -> onnx.ModelProto:
    def merge(message: Message, span: range, special: int, handle: Callable[[range], None]) -> None:
        """Parse the span into the message, but hand over each large field with the special number."""
        done = span.start
        for number, start, payload in _fields(content, span):
            if number == special and len(payload) >= _LARGE:
                message.MergeFromString(content[done:start])
                handle(payload)
                done = payload.stop
        message.MergeFromString(content[done : span.stop])

    def graph(span: range) -> None:
        merge(model.graph, span, onnx.GraphProto.INITIALIZER_FIELD_NUMBER, initializer)

    def initializer(span: range) -> None:
        merge(tensor := model.graph.initializer.add(), span, onnx.TensorProto.RAW_DATA_FIELD_NUMBER, raw_data)
        if ("location", OWN_FILE) in ((entry.key, entry.value) for entry in tensor.external_data):
            tensor.data_location = onnx.TensorProto.EXTERNAL  # only now, since a later field may say DEFAULT

    def raw_data(span: range) -> None:
        tensor = model.graph.initializer[-1]
        for key, value in {"location": OWN_FILE, "offset": span.start, "length": len(span)}.items():
            tensor.external_data.add(key=key, value=str(value))

    if content[4:8] == b"ORTM":
        raise UnsupportedError(ORT_FORMAT)
    model = onnx.ModelProto()
    try:
        merge(model, range(len(content)), onnx.ModelProto.GRAPH_FIELD_NUMBER, graph)
    except DecodeError:
        raise ModelError("this is not an ONNX model, or it is truncated or damaged") from None
    if not model.HasField("graph"):
        raise ModelError("this is not an ONNX model: it has no graph")
    settle(model)
    return model


def _fields(content: memoryview | Slices, span: range) -> Iterator[tuple[int, int, range]]:
    """Each field's number, where it starts, and where its payload lies."""
    at = span.start

    def varint() -> int:
        nonlocal at
        value = 0
        for count, byte in enumerate(content[at : min(at + 10, span.stop)]):
            value |= (byte & 0x7F) << 7 * count
            if byte < 0x80:
                at += count + 1
                return value
        raise DecodeError

    while (start := at) < span.stop:
        number, kind = divmod(varint(), 8)
        length = _FIXED_WIDTHS.get(kind)
        if kind in (_VARINT, _BYTES):
            length = varint() * (kind == _BYTES)
        if not number or length is None or at + length > span.stop:
            raise DecodeError
        at += length
        yield number, start, range(at - length, at)
