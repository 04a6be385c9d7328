"""Work in progress: polled by the panel, or waited for by the console."""

from __future__ import annotations

import time
from collections.abc import Callable, Generator
from contextlib import contextmanager
from typing import Any, Generic, TypeVar

from ctmar import MarError
from ctmar.api import Progress
from SlicerMARLib.Translation import tr as _
from SlicerMARLib.Worker.Client import Job

T = TypeVar("T")
Steps = Generator[None, None, T]


class Cancelled(MarError):
    """The user stopped the work, or took away what it was for."""


class Run(Generic[T]):
    """`steps` yields whenever Slicer may get on with other things, and changes the scene only after its last yield."""

    result: T

    def __init__(self, steps: Callable[[Run[T]], Steps[T]], stillWanted: Callable[[], bool] = lambda: True) -> None:
        self.finished = False
        self.done, self.total = 0, 0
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
        return None if self._secondsEach is None else self._secondsEach * (self.total - self.done)

    def poll(self) -> bool:
        """Take the next short step, and say whether `result` is ready. Raises MarError if the work failed."""
        if self.finished:
            return True
        if not self._stillWanted():
            self.cancel()
            raise Cancelled(_("The volume was removed, so the work was stopped."))
        try:
            next(self._steps)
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
                time.sleep(0.01)
        finally:
            self.cancel()
        return self.result

    def cancel(self, keepWarm: bool = False) -> None:
        """Stop, leaving the scene as it was. Unless `keepWarm`, the worker process is ended."""
        self._keepWarm, self._over = keepWarm, True
        self._steps.close()

    @contextmanager
    def owning(self, job: Job) -> Generator[Job, None, None]:
        """Remove the job's files however the block is left."""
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

    def follow(self, job: Job) -> Steps[dict[str, Any]]:
        """Yield until the job has its result."""
        while job.result is None:
            for event in job.poll():
                self.device = event.get("device", self.device)
                if "done" in event:
                    self.done, self.total = event["done"], event["total"]
                    self._estimate(event["time"])
            yield
        return job.result

    def _estimate(self, now: float) -> None:
        """The clock starts after the first slice, which also pays for loading and compiling."""
        if self._firstDone is None:
            self._firstDone = (now, self.done) if self.done else None
        elif self.done > self._firstDone[1]:
            self._secondsEach = (now - self._firstDone[0]) / (self.done - self._firstDone[1])
