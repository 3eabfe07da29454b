"""Which operators each format reads and writes."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from netkiln import formats, ir, plugins
from netkiln.formats.table import Table


@dataclass(frozen=True)
class Coverage:
    reads: list[str]
    """In the format's own names."""
    writes: list[str]
    """netkiln's operators that the format has a spelling for. Others are expanded into these, or refused."""


def coverage(format: formats.Format) -> Coverage:
    plugins.load()
    with formats.package_of(format):
        reads, table = _TABLES[format]()
    written = [] if table is None else [op for op, rows in (*table.writers.items(), *table.lowerings.items()) if rows]
    plugins.import_all("ops")
    writes = [name for name, op in ir.OPERATORS.items() if format is formats.NATIVE or issubclass(op, tuple(written))]
    return Coverage(sorted(set(reads), key=lambda name: (name.lower(), name)), sorted(writes))


_Found = tuple[Iterable[str], Table[Any, Any] | None]


def _names(table: Table[Any, Any]) -> list[str]:
    return [f"{domain}.{name}" if domain else name for (domain, name), rows in table.readers.items() if rows]


def _onnx() -> _Found:
    import onnx

    from netkiln.formats.onnx.table import TABLE

    schemas: list[Any] = list(onnx.defs.get_all_schemas())
    defined = [x.name for x in schemas if not x.domain and (x.has_function or x.has_context_dependent_function)]
    return _names(TABLE.complete()) + defined, TABLE


def _core_ml() -> _Found:
    from netkiln.formats.coreml.network.blobs import CONTROL
    from netkiln.formats.coreml.network.table import LAYERS
    from netkiln.formats.coreml.table import TABLE

    return _names(TABLE) + [f"layer.{name}" for name in (*LAYERS, *CONTROL)], TABLE


def _nnef() -> _Found:
    from netkiln.formats.nnef.table import READERS, TRACT

    return READERS, TRACT


def _tensorflow() -> _Found:
    from netkiln.formats.tensorflow.reader import operator_names

    return operator_names(), None


def _tflite() -> _Found:
    from netkiln.formats.tflite.translation import CONTROL, OPERATORS

    return [name.removeprefix("CUSTOM ") for name in (*OPERATORS, *CONTROL)], None


def _torch() -> _Found:
    from netkiln.formats.torch.table import ROWS

    return ROWS, None


def _native() -> _Found:
    plugins.import_all("ops")
    return ir.OPERATORS, None


_TABLES: dict[formats.Format, Callable[[], _Found]] = {
    formats.ONNX: _onnx,
    formats.CORE_ML: _core_ml,
    formats.NNEF: _nnef,
    formats.TENSORFLOW: _tensorflow,
    formats.TFLITE: _tflite,
    formats.TORCH: _torch,
    formats.NATIVE: _native,
}


def as_markdown(found: dict[formats.Format, Coverage]) -> str:
    """The text of docs/operators.md."""
    lines = [
        "# Operators\n",
        "`netkiln ops --markdown` writes this page, and `netkiln ops FORMAT` lists one format.\n",
        "## What each format reads\n",
        "| format | count | its operators |\n|---|---|---|",
    ]
    lines += [
        f"| {x.title} | {len(y.reads)} | `{'` `'.join(y.reads)}` |" for x, y in found.items() if x is not formats.NATIVE
    ]
    writers = {format.title: each.writes for format, each in found.items() if each.writes}
    lines += [
        "\n## What each format writes\n",
        "A tick means that the format has a spelling for the operator, in at least some of its forms. Any other node "
        "is expanded into simpler operators; one that cannot be is refused by name.\n",
        f"| netkiln's operator | {' | '.join(writers)} |\n|---|{'---|' * len(writers)}",
    ]
    for name in sorted({name for names in writers.values() for name in names}):
        lines.append(f"| `{name}` | {' | '.join('✓' * (name in names) for names in writers.values())} |")
    return "\n".join(lines)
