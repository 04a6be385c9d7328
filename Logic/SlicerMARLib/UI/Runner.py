"""Polling one Run at a time from Qt's event loop."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import qt

from SlicerMARLib.Worker.Run import Run

POLL_MILLISECONDS = 30


def timer(milliseconds: int, callback: Callable[[], None], repeat: bool = False) -> Any:
    made = qt.QTimer()
    made.interval = milliseconds
    made.setSingleShot(not repeat)
    made.connect("timeout()", callback)
    return made


class Runner:
    def __init__(self, onError: Callable[[Exception], None], onChange: Callable[[], None] = lambda: None) -> None:
        self.run: Run[Any] | None = None
        self._onError, self._onChange = onError, onChange
        self._timer = timer(POLL_MILLISECONDS, self._poll)

    def start(self, begin: Callable[[], Run[Any]], onResult: Callable[[Any], None]) -> None:
        """Drop any earlier run. An error in `begin`, the run or `onResult` goes to `onError`."""
        self.cancel(keepWarm=True)
        try:
            self.run, self._onResult = begin(), onResult
            self._timer.start(0)
        except Exception as error:
            self._onError(error)
        self._onChange()

    def cancel(self, keepWarm: bool = False) -> None:
        run, self.run = self.run, None
        self._timer.stop()
        if run is not None:
            run.cancel(keepWarm)
            self._onChange()

    def _poll(self) -> None:
        """The timer is armed only afterwards, so a step that opens a dialog is not entered twice."""
        run = self.run
        if run is None:
            return
        try:
            if run.poll():
                self.run = None
                self._onResult(run.result)
            else:
                self._timer.start(POLL_MILLISECONDS if run.waiting else 1)
        except Exception as error:
            self.run = None
            self._onError(error)
        self._onChange()
