"""What the panel says about its work: progress, the outcome, and errors with what to do about them here."""

from __future__ import annotations

import logging
import time
from collections.abc import Callable
from typing import Any

from ctmar import MarError
from ctmar.errors import ClippedError, UnknownScaleError
from SlicerMARLib.Translation import tr as _
from SlicerMARLib.UI.Form import Form
from SlicerMARLib.Worker.Run import Cancelled, Run

_SLOW_START_SECONDS = 8


class Status:
    """`circumstances` describes what an error may depend on. The error goes when that changes."""

    def __init__(self, form: Form, circumstances: Callable[[], Any]) -> None:
        self._form, self._circumstances = form, circumstances
        self._failedUnder: Any = None
        self._isCaption = False
        self._activity, self._coldSince = "", float("inf")

    @property
    def failed(self) -> bool:
        return self._failedUnder is not None

    def say(self, text: str) -> None:
        self._failedUnder, self._isCaption = None, False
        self._form.statusLabel.text = text
        self._form.statusLabel.styleSheet = ""

    def caption(self, text: str) -> None:
        """Say what the views show, until `dropCaption`."""
        self.say(text)
        self._isCaption = True

    def dropCaption(self) -> None:
        if self._isCaption:
            self.say("")

    def fail(self, error: Exception) -> None:
        self.say(explain(error))
        if not isinstance(error, Cancelled):
            self._form.statusLabel.styleSheet = "color: #d9362b; font-weight: bold"
        self._failedUnder = self._circumstances()

    def dropStaleError(self) -> None:
        if self.failed and self._failedUnder != self._circumstances():
            self.say("")

    def begin(self, activity: str, mayCompile: bool = False) -> None:
        self._activity, self._coldSince = activity, time.monotonic() if mayCompile else float("inf")
        self.say(activity)

    def showProgress(self, run: Run[Any] | None) -> None:
        form = self._form
        form.cancelButton.enabled = form.progressBar.visible = run is not None
        if run is not None:
            form.progressBar.setRange(0, run.total * max(1, run.frames) if run.done or run.frame else 0)
            form.progressBar.value = run.frame * run.total + run.done
            self.say(self._progressText(run))
            if run.device:
                form.showDevice(run.device)

    def _progressText(self, run: Run[Any]) -> str:
        if not (run.done or run.frame):
            isSlow = time.monotonic() - self._coldSince > _SLOW_START_SECONDS
            return f"{self._activity} {_('The first run takes longer.') if isSlow else run.detail}".strip()
        parts = [_("Frame {frame} of {frames}.").format(frame=run.frame + 1, frames=run.frames)] if run.frames else []
        parts.append(_("Slice {done} of {total}.").format(done=run.done, total=run.total))
        if (seconds := run.secondsLeft) and seconds < 90:
            parts.append(_("About {seconds} s left.").format(seconds=round(seconds)))
        elif seconds:
            parts.append(_("About {minutes} min left.").format(minutes=round(seconds / 60)))
        return " ".join(parts)


def explain(error: Exception) -> str:
    if isinstance(error, MemoryError):
        return _("The computer ran out of memory. Delete earlier results or crop the volume, and try again.")
    if isinstance(error, OSError):
        return _("A file could not be written ({detail}). Check the folder and its free space.").format(detail=error)
    if not isinstance(error, MarError):
        logging.error("Metal artifact reduction failed", exc_info=error)
        return _("Something unexpected failed ({detail}). Please report it with the error log.").format(detail=error)
    if isinstance(error, UnknownScaleError):
        return str(error) + " " + _("Here, that is Voxel values under Advanced.")
    if isinstance(error, ClippedError):
        return str(error) + " " + _("Here, set Metal to Threshold or Segment.")
    return str(error)
