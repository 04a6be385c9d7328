"""The result that the panel is showing: its views, its window and its blend."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import slicer
import slicer.util

from ctmar import MarError
from SlicerMARLib.Nodes import Views
from SlicerMARLib.Nodes.Blender import Blender
from SlicerMARLib.Nodes.Colours import setWindow
from SlicerMARLib.Nodes.OutputNodes import ROLE, OutputNodes
from SlicerMARLib.Nodes.Settings import Settings
from SlicerMARLib.Nodes.Volumes import isUsable
from SlicerMARLib.Translation import tr as _
from SlicerMARLib.UI.Runner import Runner, timer
from SlicerMARLib.Worker.Run import Run

_DRAW_MILLISECONDS = 60  # Lets the views draw, and the slider move on, before the unseen slices are blended.


class ResultView:
    def __init__(self, onError: Callable[[Exception], None]) -> None:
        self._onError = onError
        self._blender: Blender | None = None
        self._blend = (0.5, 1.0)
        self._seen: Any = None
        self._timer = timer(_DRAW_MILLISECONDS, self._step)
        self._frameTimer = timer(_DRAW_MILLISECONDS, lambda: Views.frame(slicer.mrmlScene, self._seen))
        self._subtracting = Runner(onError)

    @property
    def outputs(self) -> OutputNodes | None:
        return self._blender.outputs if self._blender and isUsable(self._blender.outputs.corrected) else None

    @property
    def busy(self) -> bool:
        return bool(self._blender and self._blender.busy) or self._frameTimer.active or bool(self._subtracting.run)

    def select(self, outputs: OutputNodes | None) -> None:
        self.finish()
        self._blender = Blender(outputs) if outputs else None

    def follow(self, settings: Settings) -> None:
        """Blend as the sliders say. A newly chosen result moves the sliders instead."""
        refusal = None
        try:
            outputs = OutputNodes.of(settings["result"])
            wanted = settings["attentionThreshold"], settings["tau"]
            if outputs != self.outputs:
                self.select(outputs)
            elif outputs and self._blender and outputs.blend == self._blend != wanted:
                self._blender.start(*wanted, Views.visiblePlanes(outputs.corrected))
                self._timer.start(_DRAW_MILLISECONDS)
        except (MarError, MemoryError) as error:
            refusal = error
        if outputs := self.outputs:  # Also after a refusal, or a blend from the console.
            self._blend = settings["attentionThreshold"], settings["tau"] = outputs.blend
        if refusal:
            self._onError(refusal)

    def show(self, settings: Settings) -> str:
        """Put the result into the views, and return what they then show."""
        self._subtracting.cancel()
        if not (self._blender and (outputs := self.outputs)):
            return ""
        blender, wantsDifference = self._blender, settings["view"] == "difference" and not outputs.sequence
        before = outputs.input or outputs.corrected
        labels = outputs.labels if settings["showLabels"] else None
        overlay = outputs.uncertainty if settings["showUncertainty"] else None
        Views.compare(before, (wantsDifference and outputs.difference) or outputs.corrected, labels, overlay)
        if wantsDifference and not outputs.difference:
            subtract = Run(lambda run: blender.addDifference(), lambda: self.outputs == outputs)
            self._subtracting.start(lambda: subtract, lambda node: Views.compare(before, node, labels, overlay))
        if not outputs.input:
            return ""
        text = (
            _("Left: before. Right: what {method} changed.") if wantsDifference else _("Left: before. Right: {method}.")
        )
        return text.format(method=outputs.title)

    def arrange(self, layout: int = Views.SIDE_BY_SIDE) -> None:
        """Link the views of before and after, and give them the same window and zoom."""
        if outputs := self.outputs:
            if outputs.input and (display := outputs.corrected.GetDisplayNode()):
                setWindow(outputs.input, display.GetWindow(), display.GetLevel())
            self._seen = Views.arrange(outputs.corrected, layout)
            if self._seen is not None:
                self._frameTimer.start()  # The views get their new size only from Qt's event loop.

    def showIn3D(self) -> None:
        if (outputs := self.outputs) and (node := outputs.segmentation):
            node.CreateClosedSurfaceRepresentation()
            for other in slicer.util.getNodesByClass("vtkMRMLSegmentationNode"):
                if other.GetAttribute(ROLE) and other.GetDisplayNode():  # Those of other results would hide it.
                    other.GetDisplayNode().SetVisibility(other is node)
            self.arrange(Views.WITH_3D)
            if manager := slicer.app.layoutManager():
                view = manager.threeDWidget(0).threeDView()
                view.resetFocalPoint()
                view.resetCamera()

    def setWindow(self, preset: tuple[float, float]) -> None:
        if outputs := self.outputs:
            for node in filter(None, (outputs.input, outputs.corrected)):
                outputs.setWindowHU(node, *preset)

    def finish(self) -> None:
        self._timer.stop()
        self._subtracting.cancel()
        if self._blender:
            with self._reporting():
                self._blender.finish()

    def _step(self) -> None:
        if self._blender:
            with self._reporting():
                self._blender.step()
            if self._blender.busy:
                self._timer.start(1)

    @contextmanager
    def _reporting(self) -> Iterator[None]:
        try:
            yield
        except (MarError, MemoryError) as error:
            self._onError(error)
