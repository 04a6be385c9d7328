"""What a batch has done, for resuming it."""

from __future__ import annotations

import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from ctmar.errors import MarError

FORMAT_VERSION = 2
JOURNAL = ".ctmar-journal.jsonl"
CORRECTED, NO_METAL, FAILED, SKIPPED, WAITING = "corrected", "no metal", "failed", "skipped", "waiting"

Record = dict[str, Any]


class Journal:
    """One JSON line for each change of state. It is apart from the summary, which users edit and sort."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.path = folder, folder / JOURNAL
        self.records: dict[str, Record] = {}
        """The latest of each scan."""
        self.digests: set[str] = set()
        """Those of the summaries and index pages that were written."""
        self.path.touch()
        for line in self.path.read_bytes().splitlines():
            with suppress(json.JSONDecodeError):  # A line that a kill or a full disk cut short.
                record = json.loads(line)
                if record["version"] > FORMAT_VERSION:
                    raise MarError(f"A newer ctmar wrote {folder}. Update ctmar, or choose another output folder.")
                self._note(record)

    def add(self, *records: Record) -> None:
        with self.path.open("a", encoding="ascii") as file:
            for record in records:
                file.write("\n" + json.dumps({**record, "version": FORMAT_VERSION}))
                self._note(record)

    def _note(self, record: Record) -> None:
        if "digest" in record:
            self.digests.add(record["digest"])
        else:
            self.records[record["input"]] = record


@contextmanager
def sole_journal(folder: Path) -> Iterator[Journal]:
    """The folder's journal, for one batch at a time. The system frees the lock however that batch ends."""
    lock = FileLock(folder / ".ctmar-lock", timeout=0)
    try:
        lock.acquire()
    except Timeout:
        raise MarError(f"Another batch is writing to {folder}. Wait for it, or choose another folder.") from None
    try:
        yield Journal(folder)
    finally:
        lock.release()
