"""Arranging slice views, through their MRML nodes. A scene without views is left alone."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import slicer
import slicer.util

from SlicerMARLib.Nodes.Blender import Plane
from SlicerMARLib.Nodes.Volumes import Volume, axialAxis, indexToWorld, nodesOfClass, worldToIndex

BEFORE, AFTER = "Red", "Yellow"
LABEL_OPACITY, METAL_OPACITY = 0.4, 0.9
_MOST_PLANES = 8


def _sliceNode(scene: slicer.vtkMRMLScene, name: str) -> Any:
    return scene.GetSingletonNode(name, "vtkMRMLSliceNode")


def _composite(scene: slicer.vtkMRMLScene, name: str) -> Any:
    return scene.GetSingletonNode(name, "vtkMRMLSliceCompositeNode")


def _setLayers(composite: Any, background: Volume, labels: Any, opacity: float = LABEL_OPACITY) -> None:
    composite.SetBackgroundVolumeID(background.GetID())
    composite.SetForegroundVolumeID(None)
    composite.SetLabelVolumeID(labels.GetID() if labels else None)
    composite.SetLabelOpacity(opacity)


def showMetal(volume: Volume, metal: Any) -> None:
    for composite in nodesOfClass(volume.GetScene(), "vtkMRMLSliceCompositeNode"):
        _setLayers(composite, volume, metal, METAL_OPACITY)


def lookAt(volume: Volume, focus: list[float] | None) -> None:
    """Fit the views to a volume, and bring them to the voxel `focus`."""
    for node in nodesOfClass(volume.GetScene(), "vtkMRMLSliceNode"):
        if logic := slicer.app.applicationLogic().GetSliceLogic(node):
            logic.FitSliceToAll()
        if focus:
            node.JumpSliceByOffsetting(*indexToWorld(volume, focus))


def compare(before: Volume, after: Volume, labels: Any, arrange: bool) -> None:
    """Show two volumes. With `arrange`, also put the two views side by side, axial and linked."""
    scene = after.GetScene()
    left, right = _sliceNode(scene, BEFORE), _sliceNode(scene, AFTER)
    if left is None or right is None:
        return
    for composite in nodesOfClass(scene, "vtkMRMLSliceCompositeNode"):
        _setLayers(composite, after, None)
    _setLayers(_composite(scene, BEFORE), before, labels)
    if not arrange:
        return
    if layout := scene.GetFirstNodeByClass("vtkMRMLLayoutNode"):
        layout.SetViewArrangement(slicer.vtkMRMLLayoutNode.SlicerLayoutSideBySideView)
    if left.GetOrientation() in ("Sagittal", "Coronal"):
        left.SetOrientationToAxial()
    if min(after.GetImageData().GetDimensions()) == 1:  # One tilted slice is seen whole only in its own plane.
        left.RotateToVolumePlane(after)
        left.JumpSliceByOffsetting(*indexToWorld(after, (np.array(after.GetImageData().GetDimensions()) - 1) / 2))
    right.GetSliceToRAS().DeepCopy(left.GetSliceToRAS())
    right.SetXYZOrigin(*left.GetXYZOrigin())
    width = left.GetFieldOfView()[0]
    for name, node in ((BEFORE, left), (AFTER, right)):
        columns, rows, _depth = node.GetDimensions()
        node.SetFieldOfView(width, width * rows / columns, node.GetFieldOfView()[2])
        node.UpdateMatrices()
        _composite(scene, name).SetLinkedControl(True)
        _composite(scene, name).SetHotLinkedControl(True)


def _pointsOnScreen(node: Any, fractions: list[tuple[float, float]]) -> np.ndarray:
    columns, rows, _depth = node.GetDimensions()
    toWorld = slicer.util.arrayFromVTKMatrix(node.GetXYToRAS())
    return np.array([(toWorld @ [x * columns, y * rows, 0, 1])[:3] for x, y in fractions])


def currentSlice(volume: Volume) -> int:
    """The axial slice of `volume` in the middle of the red view, or else the nearest one."""
    axis, node = 2 - axialAxis(volume), _sliceNode(volume.GetScene(), BEFORE)
    count = volume.GetImageData().GetDimensions()[axis]
    if node is None:
        return count // 2
    return int(np.clip(round(worldToIndex(volume, _pointsOnScreen(node, [(0.5, 0.5)]))[0, axis]), 0, count - 1))


def visiblePlanes(volume: Volume) -> set[Plane]:
    """The planes of the array that slice views draw from. A steeply oblique view crosses too many, and is left out."""
    planes: set[Plane] = set()
    shape = volume.GetImageData().GetDimensions()[::-1]
    for node in nodesOfClass(volume.GetScene(), "vtkMRMLSliceNode"):
        corners = worldToIndex(volume, _pointsOnScreen(node, [(0, 0), (0, 1), (1, 0), (1, 1)]))[:, ::-1]
        axis = int(np.ptp(corners, axis=0).argmin())
        first, last = math.floor(corners[:, axis].min()), math.ceil(corners[:, axis].max())
        crossed = range(max(first, 0), min(last + 1, shape[axis]))
        if len(crossed) <= _MOST_PLANES:
            planes.update((axis, index) for index in crossed)
    return planes
