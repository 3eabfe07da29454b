import json as json_text
import time
from typing import Annotated

import typer

from netkiln.cli import options as shared
from netkiln.cli.terminal import print_json, print_table, say
from netkiln.contents import cache_folder
from netkiln.runtime import entries


def cache(
    clear: Annotated[bool, typer.Option("--clear", help="Remove all that netkiln keeps there.")] = False,
    json: shared.Json = False,
) -> None:
    """Show the cache's folder and its entries, or clear it."""
    folder = str(cache_folder().absolute())
    if clear:
        files, size = entries.clear()
        if json:
            print_json({"folder": folder, "removed_files": files, "removed_bytes": size})
        else:
            say(f"{folder}: removed {files:,} files, {_megabytes(size)} MB")
        return
    found = entries.contents()
    if json:
        print_json({"folder": folder, **vars(found)})
        return
    say(folder)
    if found.entries:
        print_table(["~model", "target", "build", ">MB", "last used", "options"], map(_row, found.entries))
    size = sum(entry.bytes for entry in found.entries)
    say(f"entries: {len(found.entries):,}, {_megabytes(size)} MB")
    say(f"kernels and records: {found.other_files:,}, {_megabytes(found.other_bytes)} MB")


def _row(entry: entries.Entry) -> list[str]:
    notes = [f"{name}={json_text.dumps(value, separators=(',', ':'))}" for name, value in (entry.options or {}).items()]
    if not entry.is_current:
        notes.append("(another version's)" if entry.model else "(damaged, or another version's)")
    used = time.strftime("%Y-%m-%d %H:%M", time.localtime(entry.last_used))
    names = entry.model or entry.file, entry.target or "", entry.build or ""
    return [*names, _megabytes(entry.bytes), used, " ".join(notes)]


def _megabytes(size: int) -> str:
    return f"{size / 2**20:,.1f}"
