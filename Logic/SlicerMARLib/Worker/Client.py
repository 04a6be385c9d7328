"""Slicer's side of the worker process. Nothing here waits for a job or needs a thread: callers poll."""

from __future__ import annotations

import atexit
import itertools
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

import numpy as np

from ctmar import MarError, errors
from SlicerMARLib.Steps import WORKING, Steps
from SlicerMARLib.Translation import tr as _
from SlicerMARLib.Worker import Arrays
from SlicerMARLib.Worker.Folders import SOURCES, kernelCache, packageFolder

IDLE_SECONDS = 300.0
"""Left without work for this long, the process ends and gives its memory back."""
_GRACE_SECONDS = 2.0


class Worker:
    """One warm process, started when needed, that does its jobs in turn. Scans reach it through a private folder."""

    def __init__(self) -> None:
        self.process: subprocess.Popen[bytes] | None = None
        self.folder = Path()
        self.jobs: list[WorkerJob] = []
        self.warmFor: set[str] = set()
        """The methods that this process has run, whose code is therefore loaded and compiled."""
        self._numbers = itertools.count()
        self._lastUsed = 0.0

    @property
    def running(self) -> bool:
        return self.process is not None and self.process.poll() is None

    def newJob(self) -> WorkerJob:
        aboutToEnd = not self.jobs and time.monotonic() - self._lastUsed > 0.8 * IDLE_SECONDS
        if aboutToEnd or not self.running:
            self.stop()
            self._start()
        self.jobs.append(WorkerJob(self, self.folder / str(next(self._numbers))))
        return self.jobs[-1]

    def release(self, job: WorkerJob) -> None:
        if job in self.jobs:
            self.jobs.remove(job)
        self._lastUsed = time.monotonic()
        shutil.rmtree(job.folder, ignore_errors=True)

    def stopIfIdle(self) -> None:
        if not self.jobs:
            self.stop()

    def stop(self) -> None:
        """End the process, which frees the GPU, and remove its files."""
        process, self.process, self.jobs, self.warmFor = self.process, None, [], set()
        if process is None:
            return
        assert process.stdin is not None
        pid = None
        with suppress(OSError, ValueError):  # Read first: the process removes the file as it ends.
            pid = int((self.folder / "pid").read_text())
        process.stdin.close()
        try:
            process.wait(_GRACE_SECONDS)
        except subprocess.TimeoutExpired:
            # In Slicer, `process` is only a launcher, and the interpreter would outlive it.
            with suppress(OSError):
                os.kill(pid or process.pid, getattr(signal, "SIGKILL", signal.SIGTERM))
            process.kill()
            process.wait()
        shutil.rmtree(self.folder, ignore_errors=True)

    def output(self) -> list[str]:
        """The lines that the process has printed."""
        with suppress(OSError):
            return (self.folder / "log").read_text("utf-8", "replace").strip().splitlines()
        return []

    def _start(self) -> None:
        self.folder = Path(tempfile.mkdtemp(prefix="SlicerMAR-"))
        environment = {**os.environ, "PYTHONIOENCODING": "utf-8", "PYTHONUNBUFFERED": "1"}
        if cache := kernelCache():
            environment.setdefault("NUMBA_CACHE_DIR", str(cache))
        script = Path(__file__).with_name("Main.py")
        with open(self.folder / "log", "ab") as log:
            self.process = subprocess.Popen(
                [sys.executable, script, self.folder, str(IDLE_SECONDS), packageFolder(), SOURCES],
                bufsize=0,
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                env=environment,
                creationflags=getattr(subprocess, "CREATE_NO_WINDOW", 0),
            )


class WorkerJob:
    def __init__(self, worker: Worker, folder: Path) -> None:
        self.worker, self.folder = worker, folder
        self.result: dict[str, Any] | None = None
        self._read = 0

    def submit(self, task: str, arrays: Mapping[str, np.ndarray | None], request: dict[str, Any]) -> Steps[None]:
        """Queue one of the functions of Tasks."""
        process = self.worker.process
        assert process is not None and process.stdin is not None
        try:
            self.folder.mkdir()
            for name, array in arrays.items():
                if array is not None:
                    with closing(Arrays.write(self.folder, name, array)) as planes:
                        yield from (WORKING for _plane in planes)
            (self.folder / "events").touch()
            (self.folder / "request").write_text(json.dumps({"task": task, **request}, default=float), "ascii")
            process.stdin.write(f"{self.folder.name}\n".encode())
        except OSError as error:
            self.cancel()
            raise MarError(_explain("OSError", str(error))) from error

    def poll(self) -> list[dict[str, Any]]:
        """The events since the last call. Sets `result` once there is one, and raises MarError if the job failed."""
        alive = self in self.worker.jobs and self.worker.running  # Asked first, so that no last word is missed.
        events = []
        with suppress(FileNotFoundError), open(self.folder / "events", "rb") as file:
            file.seek(self._read)
            lines = [line for line in file if line.endswith(b"\n")]
            self._read += sum(map(len, lines))
            events = [json.loads(line) for line in lines]
        for event in events:
            if "error" in event:
                if event["kind"] in vars(errors):
                    raise vars(errors)[event["kind"]](event["error"])
                raise MarError(_explain(event["kind"], event["error"]))
            self.result = event.get("result")
        if self.result is None and not alive:
            message = _(
                "The worker process ended unexpectedly, most often for lack of memory. Close other programs or "
                "crop the volume, and try again. If it ends at once, press Reinstall packages under Advanced."
            )
            raise MarError(" ".join([message, *(f"({line.strip()})" for line in self.worker.output()[-1:])]))
        return events

    def array(self, name: str) -> Any:
        """A view of a file, to be copied and let go before the job is closed: Windows cannot remove it till then."""
        return Arrays.read(self.folder, name, mapped=True)

    def close(self) -> None:
        """Remove the job's files. An unfinished job is dropped at its next report, and the process stays warm."""
        self.worker.release(self)

    def cancel(self) -> None:
        """Stop at once, by ending the process, unless another job is waiting for it."""
        self.close()
        self.worker.stopIfIdle()


def _explain(kind: str, detail: str) -> str:
    if kind.endswith("MemoryError") or "can't allocate memory" in detail:
        text = _("The computer ran out of memory ({detail}). Close other programs, or crop the volume.")
    elif kind in ("ImportError", "ModuleNotFoundError") or "DLL" in detail or ".dll" in detail:
        text = _("A Python package does not load ({detail}). Press Reinstall packages under Advanced.")
    elif kind in ("OSError", "PermissionError"):
        text = _("A temporary file could not be used ({detail}). Check that the disk has free space.")
    else:
        text = _("The work failed ({detail}). Choose the CPU under Advanced and try again, or report this message.")
    return text.format(detail=" ".join(f"{kind}: {detail}".split()))


sharedWorker = Worker()
"""Serves both modules and the console, so that there is never more than one copy of torch in memory."""
atexit.register(sharedWorker.stop)
