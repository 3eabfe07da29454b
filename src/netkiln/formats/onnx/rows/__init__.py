"""ONNX's operators, a module for each family. Importing a module adds its rows to the table.

Most models need only the usual families, so the others are imported when the table first lacks something.
"""

import importlib
import pkgutil
from collections.abc import Iterable

from netkiln.formats.onnx.table import TABLE

_USUAL = (
    *("activations", "arithmetic", "control", "convolution", "indexing", "normalization", "primitives"),
    *("quantization", "recurrent", "reductions", "resize", "shapes", "spatial"),
)


def _import_families(names: Iterable[str]) -> None:
    for name in names:
        importlib.import_module(f"{__name__}.{name}")


_import_families(_USUAL)
TABLE.add_later(lambda: _import_families(module.name for module in pkgutil.iter_modules(__path__)))
