"""Reblending a stored correction in place: what is on screen at once, and the rest in short steps.

A voxel that does not hold what the last blend put there was edited by the user. It is marked, and never blended again.
"""

from __future__ import annotations

import math
import time
from collections.abc import Iterable
from typing import Any, ClassVar

import numpy as np
from slicer.util import arrayFromVolume, arrayFromVolumeModified

import ctmar
from ctmar.result import METAL, cast_like
from SlicerMARLib.Nodes.Colours import setWindow
from SlicerMARLib.Nodes.OutputNodes import OutputNodes
from SlicerMARLib.Nodes.Volumes import SCALAR, VolumeNode, checksum, isUsable, volumeLike
from SlicerMARLib.Steps import WORKING, Steps, atOnce
from SlicerMARLib.Translation import tr as _

Plane = tuple[int, int]
"""An array axis, and an index along it."""
DIFFERENCE_WINDOW_HU = 400


class Blender:
    _unfinished: ClassVar[dict[OutputNodes, Blender]] = {}

    def __init__(self, outputs: OutputNodes) -> None:
        self.outputs = outputs
        self._waiting: list[int] = []
        self._checkedAt: int | None = None
        self._blends: list[tuple[float, float]] = []
        self._written: list[np.ndarray] = []
        """For each plane of each axis, the place in `_blends` of the last that was written to it."""

    @classmethod
    def settle(cls, outputs: OutputNodes) -> None:
        """Finish any blend of this result that is under way."""
        if blender := cls._unfinished.get(outputs):
            blender.finish()

    @property
    def busy(self) -> bool:
        return bool(self._waiting)

    def start(self, threshold: float, tau: float, visible: Iterable[Plane] = ()) -> None:
        """Update the `visible` planes now. `step` or `finish` does the others."""
        if not self.busy:
            self.settle(self.outputs)
        sources = self._sources()
        _blend(sources, slice(0), (threshold, tau))  # Refuses bad values before any change.
        if not self.busy:
            self._blends, self._written = [self.outputs.blend], [np.zeros(size, int) for size in sources[0].shape]
        self._blends.append((threshold, tau))
        self.outputs.recordBlend(threshold, tau)
        self._waiting, self._unfinished[self.outputs] = list(range(len(sources[0]))), self
        self._update(visible, sources)

    def step(self, seconds: float = 0.03) -> None:
        deadline = time.perf_counter() + seconds

        def planes() -> Iterable[Plane]:
            while self._waiting and time.perf_counter() < deadline:
                yield 0, self._waiting.pop()

        try:
            if self.busy and isUsable(self.outputs.corrected):
                self._update(planes(), self._sources())
            else:
                self._waiting = []
        except ctmar.MarError:
            self._waiting = []
            self._restore()
            raise
        finally:
            if not self.busy and self._unfinished.get(self.outputs) is self:
                del self._unfinished[self.outputs]

    def finish(self) -> None:
        self.step(math.inf)

    def addDifference(self) -> Steps[VolumeNode]:
        """The volume of corrected minus input, which follows the blend from then on."""
        outputs = self.outputs
        while outputs.difference is None:
            self.settle(outputs)
            before, after, blend = self._sources()[0], arrayFromVolume(outputs.corrected), outputs.blend
            node = volumeLike(outputs.corrected, SCALAR, np.float32 if after.dtype.kind == "f" else np.int16)
            for index, change in enumerate(arrayFromVolume(node)):
                change[:] = _subtract(after[index], before[index], change.dtype)
                yield WORKING
            if outputs.blend == blend:
                setWindow(outputs.add("Difference", node), DIFFERENCE_WINDOW_HU * outputs.record["perHU"], 0)
        return outputs.difference

    def _sources(self) -> list[np.ndarray]:
        """The input, the full correction and the attention, if they and all that is written to still fit together."""
        outputs, node = self.outputs, self.outputs.original
        if outputs.sequence:
            raise ctmar.MarError(_("A sequence is not blended or subtracted. Correct one frame for that."))
        if not isUsable(node):
            raise ctmar.MarError(_("The input of this result was deleted. Load it and apply again."))
        original, changedAt = arrayFromVolume(node), node.GetImageData().GetMTime()
        parts = [outputs.unblended, outputs.attention, outputs.corrected]
        parts += filter(None, [outputs.difference, outputs.part("Edits")])
        if not all(isUsable(part) and arrayFromVolume(part).shape == original.shape for part in parts):
            raise ctmar.MarError(_("Part of this result was deleted or resampled. Apply again."))
        if changedAt != self._checkedAt and not _isInput(original, outputs):
            raise ctmar.MarError(_("The input was edited after this result was made. Apply again."))
        self._checkedAt = changedAt
        return [original, *map(arrayFromVolume, parts[:2])]

    def _update(self, planes: Iterable[Plane], sources: list[np.ndarray]) -> None:
        outputs, difference = self.outputs, self.outputs.difference
        shown = arrayFromVolume(outputs.corrected)
        for axis, index in planes:
            at = (slice(None),) * axis + (slice(index, index + 1),)
            parts, target = [np.ascontiguousarray(source[at]) for source in sources], shown[at]
            expected = self._lastWritten(at, parts)
            edited = self._markEdits(at, _differs(target, expected))
            np.copyto(target, _blend(parts, ..., self._blends[-1]), "unsafe", where=~edited)
            self._written[axis][index] = len(self._blends) - 1
            if difference:
                change = arrayFromVolume(difference)[at]
                change[:] = _subtract(target, parts[0], change.dtype)
        for node in filter(None, (outputs.corrected, difference, outputs.part("Edits"))):
            arrayFromVolumeModified(node)
            node.StorableModified()

    def _lastWritten(self, at: tuple[slice, ...], parts: list[np.ndarray]) -> np.ndarray:
        """What one plane should hold: its own last blend, crossed by the lines of planes that were written since."""
        stamps = [along[span] for along, span in zip(self._written, (*at, slice(None), slice(None)))]
        own = stamps[len(at) - 1][0]
        expected = _blend(parts, ..., self._blends[own])
        later = {(stamp, axis) for axis, along in enumerate(stamps) for stamp in set(along[along > own].tolist())}
        for stamp, axis in sorted(later):
            lines = (slice(None),) * axis + (np.flatnonzero(stamps[axis] == stamp),)
            expected[lines] = _blend(parts, lines, self._blends[stamp])
        return expected

    def _markEdits(self, at: tuple[slice, ...], changed: np.ndarray) -> np.ndarray:
        """The voxels of a plane that the user has edited, now or earlier."""
        node = self.outputs.part("Edits")
        if node is None:
            if not changed.any():
                return changed
            node = volumeLike(self.outputs.corrected, SCALAR, np.uint8)
            arrayFromVolume(node)[:] = 0
            self.outputs.add("Edits", node)
        marks = arrayFromVolume(node)[at]
        marks |= changed
        return marks > 0

    def _restore(self) -> None:
        """Where a blend that cannot be finished has been, it gives way to the full correction."""
        outputs, marks = self.outputs, self.outputs.part("Edits")
        shown = arrayFromVolume(outputs.corrected)
        if isUsable(outputs.unblended) and (full := arrayFromVolume(outputs.unblended)).shape == shown.shape:
            slices, rows, columns = (stamps > 0 for stamps in self._written)
            reached = slices[:, None, None] | rows[:, None] | columns
            np.copyto(shown, full, "unsafe", where=reached & (arrayFromVolume(marks) == 0) if marks else reached)
            arrayFromVolumeModified(outputs.corrected)
        outputs.recordBlend(*self._blends[0])


def _blend(sources: list[np.ndarray], at: Any, blend: tuple[float, float]) -> np.ndarray:
    original, full, attention = (source[at] for source in sources)
    return ctmar.blend(original, full, attention, *blend)


def _differs(one: np.ndarray, other: np.ndarray) -> np.ndarray:
    return (one != other) & ((one == one) | (other == other))  # Some scans are padded with NaN.


def _isInput(voxels: np.ndarray, outputs: OutputNodes) -> bool:
    record = outputs.record
    if "checksum" in record:
        return record["checksum"] == atOnce(checksum(voxels, outputs.corrected))
    # Format 1 has only a sum. A flip passes that, but also moves the implants, whose voxels a correction keeps.
    metal = arrayFromVolume(outputs.labels) == METAL if isUsable(outputs.labels) else slice(0)
    total = math.fsum(voxels.sum(axis=(1, 2), dtype=np.float64))
    return record["fingerprint"] == f"{voxels.shape} {total!r}" and np.array_equal(
        voxels[metal], arrayFromVolume(outputs.unblended)[metal]
    )


def _subtract(after: np.ndarray, before: np.ndarray, dtype: np.dtype) -> np.ndarray:
    return cast_like(np.subtract(after, before, dtype=np.float32), dtype)
