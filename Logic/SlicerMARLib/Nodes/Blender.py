"""Reblending a stored correction in place: what is on screen at once, and the rest in short steps."""

from __future__ import annotations

import time
from collections.abc import Iterable

import numpy as np
import slicer.util

import ctmar
from ctmar.result import cast_like
from SlicerMARLib.Nodes.OutputNodes import PREFIX, OutputNodes, setWindow
from SlicerMARLib.Nodes.Volumes import Volume, addBeside, fingerprint, hasVoxels, inScene, volumeLike
from SlicerMARLib.Translation import tr as _

Plane = tuple[int, int]
"""An array axis, and an index along it."""
DIFFERENCE_WINDOW_HU = 400


class Blender:
    def __init__(self, outputs: OutputNodes) -> None:
        self.outputs = outputs
        self._waiting: list[int] = []
        self._checkedAt: int | None = None

    @property
    def busy(self) -> bool:
        return bool(self._waiting)

    def start(self, threshold: float, tau: float, visible: Iterable[Plane] = ()) -> None:
        """Update the `visible` planes now. `step` or `finish` does the others."""
        self._update(visible, threshold, tau)
        self.outputs.recordBlend(threshold, tau)
        self._waiting = list(range(self.outputs.corrected.GetImageData().GetDimensions()[2]))

    def step(self, seconds: float = 0.03) -> None:
        deadline = time.perf_counter() + seconds

        def planes() -> Iterable[Plane]:
            while self._waiting and time.perf_counter() < deadline:
                yield 0, self._waiting.pop()

        if not inScene(self.outputs.corrected):
            self._waiting = []
        if self._waiting:
            try:
                self._update(planes(), *self.outputs.blend)
            except ctmar.MarError:
                self._waiting = []
                self._restore()
                raise

    def finish(self) -> None:
        self.step(float("inf"))

    def addDifference(self) -> Volume:
        """The volume of corrected minus input, which follows the blend from then on."""
        outputs = self.outputs
        if outputs.difference is None:
            self.finish()
            before, after = self._original(), slicer.util.arrayFromVolume(outputs.corrected)
            change = np.empty(after.shape, np.float32 if after.dtype.kind == "f" else np.int16)
            for index in range(len(after)):
                change[index] = _subtract(after[index], before[index], change.dtype)
            node = volumeLike(outputs.corrected, "vtkMRMLScalarVolumeNode", change)
            node.SetAttribute(PREFIX + "Role", "Difference")
            name = _("{name} difference").format(name=outputs.corrected.GetName())
            outputs.attach("Difference", addBeside(outputs.corrected, node, name))
            setWindow(node, DIFFERENCE_WINDOW_HU * outputs.record["perHU"], 0)
        return outputs.difference

    def _original(self) -> np.ndarray:
        node = self.outputs.original
        if node is None or not hasVoxels(node):
            raise ctmar.MarError(_("The input of this result was deleted. Load it and apply again."))
        voxels, changedAt = slicer.util.arrayFromVolume(node), node.GetImageData().GetMTime()
        if changedAt != self._checkedAt and fingerprint(voxels) != self.outputs.record["fingerprint"]:
            raise ctmar.MarError(_("The input was edited after this result was made. Apply again."))
        self._checkedAt = changedAt
        return voxels

    def _update(self, planes: Iterable[Plane], threshold: float, tau: float) -> None:
        outputs, original = self.outputs, self._original()
        targets = [outputs.corrected, *filter(None, [outputs.difference])]
        nodes = [outputs.unblended, outputs.attention, *targets]
        if not all(
            node and hasVoxels(node) and slicer.util.arrayFromVolume(node).shape == original.shape for node in nodes
        ):
            raise ctmar.MarError(_("Part of this result was deleted or resampled. Apply again."))
        full, attention, shown, *differences = map(slicer.util.arrayFromVolume, nodes)
        ctmar.blend(original[:0], full[:0], attention[:0], threshold, tau)  # Refuses bad values before any change.
        for axis, index in planes:
            before, after, size, target, *changes = (
                np.moveaxis(array, axis, 0)[index : index + 1]
                for array in (original, full, attention, shown, *differences)
            )
            target[:] = ctmar.blend(before, after, size, threshold, tau)
            for change in changes:
                change[:] = _subtract(target, before, change.dtype)
        for node in targets:
            slicer.util.arrayFromVolumeModified(node)
            node.StorableModified()

    def _restore(self) -> None:
        """A blend that cannot be finished gives way to the full correction, so that no mixture stays."""
        outputs = self.outputs
        if outputs.unblended is not None and hasVoxels(outputs.unblended):
            slicer.util.updateVolumeFromArray(outputs.corrected, slicer.util.arrayFromVolume(outputs.unblended))
            outputs.recordBlend(outputs.blend[0], 1.0)


def _subtract(after: np.ndarray, before: np.ndarray, dtype: np.dtype) -> np.ndarray:
    return cast_like(np.subtract(after, before, dtype=np.float32), dtype)
