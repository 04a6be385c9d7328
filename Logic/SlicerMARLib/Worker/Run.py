"""Work in progress: polled by the panel, or waited for by the console."""

from __future__ import annotations

import time
from collections.abc import Callable, Generator, Mapping
from contextlib import contextmanager
from typing import Any, Generic, TypeVar

from ctmar import MarError
from ctmar.api import Progress
from SlicerMARLib.Steps import WAITING, Steps
from SlicerMARLib.Translation import tr as _
from SlicerMARLib.Worker.Client import Worker, WorkerJob

T = TypeVar("T")
_STEP_SECONDS = 0.025


class Cancelled(MarError):
    """The user stopped the work, or took away what it was for."""


class Run(Generic[T]):
    """`steps` yields whenever Slicer may get on with other things, and changes the scene only after its last yield."""

    result: T

    def __init__(self, steps: Callable[[Run[T]], Steps[T]], stillWanted: Callable[[], bool] = lambda: True) -> None:
        self.finished = False
        self.waiting = False
        """Whether the next step depends on the worker process, so that there is no hurry to poll."""
        self.done, self.total = 0, 0
        self.frame, self.frames = 0, 0
        """For a sequence, the frame that `done` and `total` count the slices of, from 0."""
        self.device = ""
        """Where the work is being done, and why there."""
        self.detail = ""
        self._firstDone: tuple[float, int] | None = None
        self._secondsEach: float | None = None
        self._keepWarm = self._over = False
        self._stillWanted = stillWanted
        self._steps = steps(self)

    @property
    def secondsLeft(self) -> float | None:
        later = self.total * max(0, self.frames - self.frame - 1)
        return None if self._secondsEach is None else self._secondsEach * (self.total - self.done + later)

    def poll(self) -> bool:
        """Take the next short step, and say whether `result` is ready. Raises MarError if the work failed."""
        if self.finished:
            return True
        if not self._stillWanted():
            self.cancel()
            raise Cancelled(_("The volume was removed, so the work was stopped."))
        deadline = time.perf_counter() + _STEP_SECONDS
        try:
            while (working := next(self._steps)) and time.perf_counter() < deadline:
                pass
            self.waiting = not working
        except StopIteration as stop:
            if self._over:
                raise Cancelled(_("Cancelled.")) from None
            self.result, self.finished = stop.value, True
        except BaseException:
            self._over = True
            raise
        return self.finished

    def wait(self, progress: Progress | None = None) -> T:
        """Block until the result is ready. An exception in `progress`, or Ctrl-C, cancels."""
        reported = (0, 0)
        try:
            while not self.poll():
                if progress and (self.done, self.total) != reported:
                    progress(*(reported := (self.done, self.total)))
                time.sleep(0.01 if self.waiting else 0)
        finally:
            self.cancel()
        return self.result

    def cancel(self, keepWarm: bool = False) -> None:
        """Stop, leaving the scene as it was. Unless `keepWarm`, the worker process is ended."""
        self._keepWarm, self._over = keepWarm, True
        self._steps.close()

    @contextmanager
    def job(self, worker: Worker) -> Generator[WorkerJob, None, None]:
        """A new job, whose files are removed however the block is left."""
        job = worker.newJob()
        try:
            yield job
        except GeneratorExit:
            if not self._keepWarm:
                job.cancel()
            raise
        finally:
            job.close()
            if not job.worker.running:
                job.worker.stop()

    def perform(
        self, job: WorkerJob, task: str, arrays: Mapping[str, Any] | None = None, **request: Any
    ) -> Steps[dict[str, Any]]:
        """Have the worker do one of the functions of Tasks, and yield until it has the result."""
        yield from job.submit(task, arrays or {}, request)
        self._firstDone = None
        while job.result is None:
            for event in job.poll():
                self.device = event.get("device", self.device)
                if "done" in event:
                    self.done, self.total = event["done"], event["total"]
                    self._estimate(event["time"])
            yield WAITING
        return job.result

    def _estimate(self, now: float) -> None:
        """The clock starts after the first slice, which also pays for loading and compiling."""
        if self._firstDone is None:
            self._firstDone = (now, self.done) if self.done else None
        elif self.done > self._firstDone[1]:
            self._secondsEach = (now - self._firstDone[0]) / (self.done - self._firstDone[1])
