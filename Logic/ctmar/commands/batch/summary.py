"""The table and the index page of a batch."""

from __future__ import annotations

import csv
import hashlib
import io
import os
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from urllib.parse import quote

from ctmar.commands.batch.journal import FAILED, Journal, Record
from ctmar.errors import MarError
from ctmar.files.outputs import staged_outputs
from ctmar.report.pages import fill

SUMMARY, INDEX = "summary.csv", "index.html"
_FORMAT_1_COLUMNS = ("input", "output", "status", "method", "device", "slices", "metal_slices", "seconds", "message")
COLUMNS = (*_FORMAT_1_COLUMNS, "artifact_cm3", "uncertain_cm3")
_MOST_COPIES = 100


def summarise(rows: Collection[Record], journal: Journal, overwrite: bool) -> list[Path]:
    """Write the table and the page, and return where they went."""
    texts = [{column: "" if row.get(column) is None else str(row[column]) for column in COLUMNS} for row in rows]
    table = io.StringIO()
    csv.writer(table).writerows([COLUMNS, *([_cell(text) for text in row.values()] for row in texts)])
    ranked = sorted(zip(rows, texts), key=lambda pair: _doubt(pair[0]), reverse=True)
    page = fill("index.html", rows=[{**text, "link": _link(row, journal.folder)} for row, text in ranked])
    return [_publish(name, text, journal, overwrite) for name, text in ((SUMMARY, table.getvalue()), (INDEX, page))]


def _doubt(row: Record) -> tuple[bool, float, float]:
    return row["status"] == FAILED, row.get("uncertain_cm3") or 0, row.get("artifact_cm3") or 0


def _link(row: Record, folder: Path) -> str:
    report = row.get("report")
    return quote(os.fsencode(report)) if report and (folder / report).is_file() else ""


def _cell(text: str) -> str:
    """A spreadsheet runs a cell that starts like a formula. Only a path can, and ./ leaves it the same path."""
    return "./" + text if text.lstrip().startswith(("=", "+", "-", "@")) else text


def _publish(name: str, text: str, journal: Journal, overwrite: bool) -> Path:
    """Under its own name or, if the user has changed that file or a program holds it open, under a numbered one."""
    first, content = journal.folder / name, text.encode(errors="backslashreplace")
    if (digest := hashlib.sha256(content).hexdigest()) not in journal.digests:
        journal.add({"digest": digest})
    for path in (first, *(first.with_stem(f"{first.stem}-{number}") for number in range(2, _MOST_COPIES))):
        with suppress(PermissionError):  # Windows, while Excel has it open.
            if (overwrite and path == first) or _is_free(path, journal):
                with staged_outputs([], overwrite=True) as stage:
                    stage(path).write_bytes(content)
                return path
    raise MarError(f"{first} cannot be written. Check the folder's permissions.")


def _is_free(path: Path, journal: Journal) -> bool:
    if not path.is_file():
        return not path.exists()
    content, aside = path.read_bytes(), path.with_stem(f"{path.stem}-old")
    # That format kept no digests, so nothing tells whether its summary was edited.
    if content.startswith(",".join(_FORMAT_1_COLUMNS).encode() + b"\r\n") and not aside.exists():
        path.rename(aside)
        return True
    return hashlib.sha256(content).hexdigest() in journal.digests
