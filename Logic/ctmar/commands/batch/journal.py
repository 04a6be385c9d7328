"""What a batch has done, for resuming it and for its summary."""

from __future__ import annotations

import csv
import json
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from ctmar.errors import MarError
from ctmar.files.outputs import check_outputs, staged_outputs

FORMAT_VERSION = 1
SUMMARY = "summary.csv"
COLUMNS = ("input", "output", "status", "method", "device", "slices", "metal_slices", "seconds", "message")

Record = dict[str, Any]


class Journal:
    """One JSON line for each change of state. It is apart from the summary, which users edit and sort."""

    def __init__(self, folder: Path, overwrite: bool) -> None:
        self.folder, self.path = folder, folder / ".ctmar-journal.jsonl"
        self.records: dict[str, Record] = {}
        check_outputs([folder / SUMMARY], [], overwrite or self.path.exists())
        self.path.touch()
        for line in self.path.read_bytes().splitlines():
            with suppress(json.JSONDecodeError):  # A line that a kill or a full disk cut short.
                record = json.loads(line)
                if record["version"] > FORMAT_VERSION:
                    raise MarError(f"A newer ctmar wrote {folder}. Update ctmar, or choose another output folder.")
                self.records[record["input"]] = record

    def add(self, *records: Record) -> None:
        with self.path.open("a", encoding="ascii") as file:
            for record in records:
                file.write("\n" + json.dumps({**record, "version": FORMAT_VERSION}))
                self.records[record["input"]] = record

    def summarise(self, rows: Iterable[Record]) -> None:
        with (
            staged_outputs([], overwrite=True) as stage,
            stage(self.folder / SUMMARY).open("w", encoding="utf-8", errors="backslashreplace", newline="") as file,
        ):
            writer = csv.writer(file)
            writer.writerow(COLUMNS)
            writer.writerows([_cell(str(row.get(column, ""))) for column in COLUMNS] for row in rows)


def _cell(text: str) -> str:
    """A spreadsheet runs a cell that starts like a formula. Only a path can, and ./ leaves it the same path."""
    return "./" + text if text.lstrip().startswith(("=", "+", "-", "@")) else text
