"""Brings a caller's values into the form that native code reads: dense arrays, with strings as int64 handles."""

from collections.abc import Iterable, Mapping
from typing import Any, TypeAlias

import numpy as np

from netkiln.errors import InputError
from netkiln.runtime.builds import Interface, Port

Array: TypeAlias = np.ndarray[Any, Any]

STRING = "object"


def storage_type(name: str) -> np.dtype[Any]:
    if name == STRING:
        return np.dtype(np.int64)
    if name not in np.sctypeDict:
        import ml_dtypes  # noqa: F401 (gives NumPy the names of the narrow types)
    return np.dtype(name)


def accept(interface: Interface, inputs: Mapping[str, Any]) -> dict[str, Any]:
    """The inputs, with their names checked and their tensors as arrays."""
    if not isinstance(inputs, Mapping):
        raise InputError(f"the inputs must be a dict from names to arrays, not {type(inputs).__name__}")
    ports = interface.inputs
    faults = [
        f'there is no input "{name}"' for name in inputs if name not in ports and name not in interface.overridable
    ]
    faults += [
        f'the input "{name}" is missing' for name, port in ports.items() if not (port.optional or name in inputs)
    ]
    if faults:
        expected = ", ".join(f'"{name}"' for name in ports) or "none"
        raise InputError(f"{', and '.join(faults[:3])}; the model's inputs are {expected}")
    return {name: _accepted(name, content, ports.get(name)) for name, content in inputs.items()}


def _accepted(name: str, content: Any, port: Port | None) -> Any:
    if port is not None and port.optional and content is None:
        return None
    if port is not None and port.sequence:
        return [as_array(name, x, port.dtype) for x in content] if isinstance(content, list | tuple) else content
    return as_array(name, content, port.dtype if port else None)


def as_array(name: str, content: Any, dtype: str | None) -> Array:
    """An array, a DLPack or buffer object as it is; Python's numbers and lists in the wanted type, if they fit it."""
    try:
        foreign = hasattr(content, "__dlpack__") and not isinstance(content, np.ndarray)
        array: Array = np.from_dlpack(content) if foreign else np.asarray(content)
        if array.dtype.kind == "S" and dtype == STRING:
            array = np.char.decode(array, errors="surrogateescape")
        if array.dtype.kind in "UT":
            return array.astype(object)
        if type(content) in (list, tuple, int, float, bool) and dtype:
            return _converted(array, dtype)
        return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))
    except (ValueError, TypeError, BufferError, OverflowError, RuntimeError) as error:
        raise InputError(f'the input "{name}" cannot be read as an array: {error}') from None


def _converted(numbers: Array, dtype: str) -> Array:
    """Floats never become integers, and integers never wrap."""
    if dtype == STRING:
        return numbers if numbers.size else numbers.astype(object)
    is_float = "float" in dtype
    if numbers.size and numbers.dtype.kind not in ("biufV" if is_float else "biu"):
        return numbers
    converted = numbers.astype(storage_type(dtype))
    if not is_float and (changed := numbers[converted != numbers]).size:
        raise ValueError(f"{changed[0]} does not fit {dtype}")
    return converted


class Strings:
    """One run's handles. Equal strings have equal handles, so native code can compare them."""

    def __init__(self, constants: Iterable[str]) -> None:
        self._handles = {text: handle for handle, text in enumerate(constants)}

    def encode(self, array: Array) -> Array:
        """The array as native code reads it."""
        if array.dtype != STRING:
            return array if array.flags.c_contiguous and array.flags.aligned else np.array(array, order="C")
        handles = [self._handles.setdefault(_text(item), len(self._handles)) for item in array.flat]
        return np.array(handles, np.int64).reshape(array.shape)

    def decode(self, array: Array, dtype: str) -> Array:
        if dtype != STRING:
            return array
        return np.array(list(self._handles), object)[array.ravel()].reshape(array.shape)


def _text(item: object) -> str:
    if not isinstance(item, str | bytes):
        raise InputError(f"a tensor of strings holds {item!r}")
    return str(item) if isinstance(item, str) else item.decode(errors="surrogateescape")
