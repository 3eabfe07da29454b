"""The `onnx` package, imported only when more than its protobuf messages is needed.

Importing it imports ml_dtypes, which takes longer than compiling a small model. Reading most models needs only the
messages, so the modules here take `onnx` from this one: any other attribute of it imports the real package.
"""

import importlib
import importlib.machinery
import importlib.util
import sys
from types import ModuleType
from typing import TYPE_CHECKING, Any

from google.protobuf.internal import api_implementation

__all__ = ["AttributeProto", "TensorProto", "attribute_value", "onnx"]

_FROM_MESSAGES = ("Proto", "IR_VERSION")


def _messages() -> ModuleType:
    """The module of messages, run apart from its package and left out of sys.modules.

    A later `import onnx` runs it again and gets the same classes, since upb keeps one for each type of message.
    """
    if "onnx" not in sys.modules and api_implementation.Type() == "upb":
        package = importlib.util.find_spec("onnx")
        folders = package.submodule_search_locations if package else None
        spec = importlib.machinery.PathFinder.find_spec("onnx.onnx_ml_pb2", folders or [])
        if spec and spec.loader:
            spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
            return module
    return importlib.import_module("onnx")


class _Package:
    def __init__(self) -> None:
        vars(self).update({name: kind for name, kind in vars(_messages()).items() if name.endswith(_FROM_MESSAGES)})

    def __getattr__(self, name: str) -> Any:
        return getattr(importlib.import_module("onnx"), name)


if TYPE_CHECKING:
    import onnx
    from onnx import AttributeProto, TensorProto
else:
    onnx = _Package()
    AttributeProto, TensorProto = onnx.AttributeProto, onnx.TensorProto

_SINGLE = {AttributeProto.FLOAT: "f", AttributeProto.INT: "i", AttributeProto.STRING: "s"}
_SINGLE |= {AttributeProto.TENSOR: "t", AttributeProto.GRAPH: "g"}
_REPEATED = {AttributeProto.FLOATS: "floats", AttributeProto.INTS: "ints", AttributeProto.STRINGS: "strings"}


def attribute_value(attribute: AttributeProto) -> Any:
    """As `onnx.helper.get_attribute_value`, which is left the rare kinds."""
    if not attribute.ref_attr_name:
        if attribute.type in _SINGLE:
            return getattr(attribute, _SINGLE[attribute.type])
        if attribute.type in _REPEATED:
            return list(getattr(attribute, _REPEATED[attribute.type]))
    return onnx.helper.get_attribute_value(attribute)
