"""The metal that Apply would use, looked for whenever the input or the way to find it changes."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from SlicerMARLib.Correction import FoundMetal
from SlicerMARLib.MARLogic import MARLogic
from SlicerMARLib.Nodes.Settings import Settings
from SlicerMARLib.Nodes.Volumes import VolumeNode, removeNode
from SlicerMARLib.Translation import tr as _
from SlicerMARLib.UI.Runner import Runner, timer
from SlicerMARLib.UI.Status import explain
from SlicerMARLib.Worker import Plan

_DELAY_MILLISECONDS = 300  # So that dragging the threshold starts one search, not dozens.


class MetalView:
    def __init__(self, logic: MARLogic, label: Any, onFound: Callable[[VolumeNode, FoundMetal], None]) -> None:
        self.found: FoundMetal | None = None
        self._logic, self._label, self._onFound = logic, label, onFound
        self._wanted: Any = None
        self._search = Runner(lambda error: self._say(explain(error)))
        self._timer = timer(_DELAY_MILLISECONDS, self._find)

    @property
    def busy(self) -> bool:
        return self._timer.active or self._search.run is not None

    def follow(self, settings: Settings) -> None:
        volume = settings["input"]
        image = volume and volume.GetImageData()
        wanted = volume, settings.metalOptions(), image and image.GetMTime()
        if wanted == self._wanted:
            return
        self.forget()
        self._wanted = wanted
        if volume is None:
            self._say(_("Load a CT volume, or the sample."))
        elif settings["metalSource"] == "automatic" and not Plan.isReady():
            self._say(_("Finding the metal needs Python packages. Press Apply to install them."))
        else:
            self._say(_("Looking for metal…"))
            self._timer.start()

    def stop(self) -> None:
        """Drop the search, which would keep the worker alive."""
        if self.busy:
            self._say("")
        self._timer.stop()
        self._search.cancel()

    def forget(self) -> None:
        self._timer.stop()
        self._search.cancel(keepWarm=True)
        found, self.found, self._wanted = self.found, None, None
        removeNode(found.node if found else None)

    def _find(self) -> None:
        volume, options, _changedAt = self._wanted

        def show(found: FoundMetal) -> None:
            self.found = found
            none = _("No metal was found. If there is some, choose Threshold or Segment.")
            self._say(_("Slices with metal: {count}.").format(count=found.sliceCount) if found.sliceCount else none)
            self._onFound(volume, found)

        self._search.start(lambda: self._logic.startFindMetal(volume, **options), show)

    def _say(self, text: str) -> None:
        self._label.text = text
