"""The result that the panel is showing: its views, its window and its blend."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from ctmar import MarError
from SlicerMARLib.Nodes import Views
from SlicerMARLib.Nodes.Blender import Blender
from SlicerMARLib.Nodes.OutputNodes import BONE, SOFT_TISSUE, OutputNodes, setWindow, setWindowHU
from SlicerMARLib.Nodes.Settings import Settings
from SlicerMARLib.Nodes.Volumes import inScene
from SlicerMARLib.UI.Runner import timer

_DRAW_MILLISECONDS = 60  # Lets the views draw, and the slider move on, before the unseen slices are blended.


class ResultView:
    def __init__(self, onError: Callable[[Exception], None]) -> None:
        self._onError = onError
        self._blender: Blender | None = None
        self._blend = (0.5, 1.0)
        self._timer = timer(_DRAW_MILLISECONDS, self._step)

    @property
    def outputs(self) -> OutputNodes | None:
        return self._blender.outputs if self._blender and inScene(self._blender.outputs.corrected) else None

    @property
    def busy(self) -> bool:
        return self._blender is not None and self._blender.busy

    def select(self, outputs: OutputNodes | None) -> None:
        self.finish()
        self._blender = Blender(outputs) if outputs else None

    def follow(self, settings: Settings) -> None:
        """Blend as the sliders say. A newly chosen result moves the sliders instead."""
        with self._reporting():
            outputs = OutputNodes.of(settings["result"])
            wanted = settings["attentionThreshold"], settings["tau"]
            if outputs != self.outputs:
                self.select(outputs)
            elif outputs and self._blender and outputs.blend == self._blend != wanted:
                self._blender.start(*wanted, Views.visiblePlanes(outputs.corrected))
                self._timer.start(_DRAW_MILLISECONDS)
        if outputs := self.outputs:  # Also after a refusal, or a blend from the console.
            self._blend = settings["attentionThreshold"], settings["tau"] = outputs.blend

    def show(self, settings: Settings, arrange: bool) -> None:
        if not (self._blender and (outputs := self.outputs)):
            return
        before, after = outputs.input or outputs.corrected, outputs.corrected
        if arrange and (display := after.GetDisplayNode()):
            setWindow(before, display.GetWindow(), display.GetLevel())
        with self._reporting():
            if settings["view"] == "difference":
                after = self._blender.addDifference()
        Views.compare(before, after, outputs.labels if settings["showLabels"] else None, arrange)

    def showSoftTissue(self) -> None:
        self._setWindow(SOFT_TISSUE)

    def showBone(self) -> None:
        self._setWindow(BONE)

    def finish(self) -> None:
        self._timer.stop()
        if self._blender:
            with self._reporting():
                self._blender.finish()

    def _setWindow(self, preset: tuple[float, float]) -> None:
        if outputs := self.outputs:
            for node in filter(None, (outputs.input, outputs.corrected)):
                setWindowHU(outputs, node, preset)

    def _step(self) -> None:
        if self._blender:
            with self._reporting():
                self._blender.step()
        if self.busy:
            self._timer.start(1)

    @contextmanager
    def _reporting(self) -> Iterator[None]:
        try:
            yield
        except (MarError, MemoryError) as error:
            self._onError(error)
