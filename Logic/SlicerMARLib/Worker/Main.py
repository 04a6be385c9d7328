"""The worker process, run as a script: Main.py FOLDER IDLE_SECONDS IMPORT_FOLDER...

Each line of input names a job's folder inside FOLDER. The job's request is there, and its events and arrays are
written there. Removing a job's folder abandons the job. The end of input, which also comes when Slicer crashes, ends
the process at once and removes FOLDER.
"""

from __future__ import annotations

import json
import os
import queue
import runpy
import shutil
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, NoReturn


def pip(folder: Path, report: Callable[..., None], arguments: list[str], scratch: str) -> dict[str, Any]:
    """It runs inside this process, so that ending the process ends it."""
    sys.argv, tempfile.tempdir = ["pip", *arguments], scratch
    try:
        runpy.run_module("pip", run_name="__main__")
    except SystemExit as ended:
        return {"failed": bool(ended.code)}
    return {"failed": False}


def runJob(folder: Path) -> None:
    def report(**event: Any) -> None:
        with open(folder / "events", "a", encoding="ascii") as events:
            events.write(json.dumps({**event, "time": time.monotonic()}) + "\n")

    try:
        request = json.loads((folder / "request").read_text("ascii"))
        name = request.pop("task")
        task = pip if name == "pip" else getattr(__import__("Tasks"), name)
        report(result=task(folder, report, **request))
    except Exception as error:
        if folder.is_dir():
            traceback.print_exc()
        with suppress(OSError):
            report(error=str(error), kind=type(error).__name__)


def main(folder: Path, idleSeconds: float) -> None:
    def end() -> NoReturn:
        shutil.rmtree(folder, ignore_errors=True)
        os._exit(0)

    def listen(put: Callable[[str], None]) -> None:
        for line in requests:
            put(line.strip())
        end()

    # On Windows, loading a library hangs while a thread waits on standard input, so the wait is on a copy.
    requests = os.fdopen(os.dup(0))
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    (folder / "pid").write_text(str(os.getpid()))
    jobs: queue.SimpleQueue[str] = queue.SimpleQueue()
    threading.Thread(target=listen, args=(jobs.put,), daemon=True).start()
    with suppress(queue.Empty):
        for name in iter(partial(jobs.get, timeout=idleSeconds), None):
            runJob(folder / name)
    end()


if __name__ == "__main__":
    sys.path[:0] = sys.argv[3:]
    main(Path(sys.argv[1]), float(sys.argv[2]))
