"""Arranging slice views, through their MRML nodes. A scene without views is left alone."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import slicer
import slicer.util

from SlicerMARLib.Nodes.Blender import Plane
from SlicerMARLib.Nodes.Geometry import applied, axialAxis, indexToWorld, worldToIndex
from SlicerMARLib.Nodes.Volumes import VolumeNode, nodesOfClass

BEFORE, AFTER = "Red", "Yellow"
SIDE_BY_SIDE = slicer.vtkMRMLLayoutNode.SlicerLayoutSideBySideView
WITH_3D = slicer.vtkMRMLLayoutNode.SlicerLayoutConventionalView
LABEL_OPACITY, METAL_OPACITY, OVERLAY_OPACITY = 0.4, 0.9, 0.6
_MOST_PLANES = 8


def _sliceNode(scene: slicer.vtkMRMLScene, name: str) -> Any:
    return scene.GetSingletonNode(name, "vtkMRMLSliceNode")


def _composite(scene: slicer.vtkMRMLScene, name: str) -> Any:
    return scene.GetSingletonNode(name, "vtkMRMLSliceCompositeNode")


def _setLayers(composite: Any, background: VolumeNode, labels: Any, opacity: float, overlay: Any = None) -> None:
    with slicer.util.NodeModify(composite):
        composite.SetBackgroundVolumeID(background.GetID())
        composite.SetForegroundVolumeID(overlay.GetID() if overlay else None)
        composite.SetLabelVolumeID(labels.GetID() if labels else None)
        composite.SetLabelOpacity(opacity)
        if overlay:
            composite.SetForegroundOpacity(OVERLAY_OPACITY)


def showMetal(volume: VolumeNode, metal: Any) -> None:
    for composite in nodesOfClass(volume.GetScene(), "vtkMRMLSliceCompositeNode"):
        _setLayers(composite, volume, metal, METAL_OPACITY)


def lookAt(volume: VolumeNode, focus: list[float] | None) -> None:
    """Fit the views to a volume, and bring them to the voxel `focus`."""
    for node in nodesOfClass(volume.GetScene(), "vtkMRMLSliceNode"):
        if logic := slicer.app.applicationLogic().GetSliceLogic(node):
            logic.FitSliceToAll()
        if focus:
            node.JumpSliceByOffsetting(*indexToWorld(volume, focus))


def compare(before: VolumeNode, after: VolumeNode, labels: Any, overlay: Any) -> None:
    """The red view shows `before` with `labels`, and every other view `after` with `overlay`."""
    for composite in nodesOfClass(after.GetScene(), "vtkMRMLSliceCompositeNode"):
        if composite.GetSingletonTag() == BEFORE:
            _setLayers(composite, before, labels, LABEL_OPACITY)
        else:
            _setLayers(composite, after, None, LABEL_OPACITY, overlay)


def layoutOf(scene: slicer.vtkMRMLScene) -> int | None:
    layout = scene.GetFirstNodeByClass("vtkMRMLLayoutNode")
    return layout.GetViewArrangement() if layout else None


def arrange(volume: VolumeNode, layout: int) -> np.ndarray | None:
    """Put the two views beside each other, axial and linked. The result is for `frame`, once they have their size."""
    scene = volume.GetScene()
    left, right = _sliceNode(scene, BEFORE), _sliceNode(scene, AFTER)
    if left is None or right is None or layoutOf(scene) is None:
        return None
    shape = np.array(volume.GetImageData().GetDimensions()[::-1])
    widest = np.delete(shape * volume.GetSpacing()[::-1], axialAxis(volume)).max()
    seen = np.minimum(left.GetFieldOfView()[:2], widest)
    scene.GetFirstNodeByClass("vtkMRMLLayoutNode").SetViewArrangement(layout)
    if left.GetOrientation() in ("Sagittal", "Coronal"):
        left.SetOrientationToAxial()
    if shape.min() == 1:  # One tilted slice is seen whole only in its own plane.
        left.RotateToVolumePlane(volume)
        left.JumpSliceByOffsetting(*indexToWorld(volume, (shape - 1) / 2))
    right.GetSliceToRAS().DeepCopy(left.GetSliceToRAS())
    right.SetXYZOrigin(*left.GetXYZOrigin())
    right.UpdateMatrices()
    for name in (BEFORE, AFTER):
        _composite(scene, name).SetLinkedControl(True)
        _composite(scene, name).SetHotLinkedControl(True)
    frame(scene, seen)
    return seen


def frame(scene: slicer.vtkMRMLScene, seen: np.ndarray) -> None:
    """Give both views the same zoom, at which each holds the width and height `seen`, in mm."""
    nodes = [_sliceNode(scene, name) for name in (BEFORE, AFTER)]
    pixel = max((seen / node.GetDimensions()[:2]).max() for node in nodes)
    for node in nodes:
        node.SetFieldOfView(*np.multiply(node.GetDimensions()[:2], pixel), node.GetFieldOfView()[2])


def _pointsOnScreen(node: Any, fractions: list[tuple[float, float]]) -> np.ndarray:
    pixels = np.pad(np.multiply(fractions, node.GetDimensions()[:2]), ((0, 0), (0, 1)))
    return applied(slicer.util.arrayFromVTKMatrix(node.GetXYToRAS()), pixels)


def currentSlice(volume: VolumeNode) -> int:
    """The axial slice of `volume` in the middle of the red view, or else the nearest one."""
    axis, node = axialAxis(volume), _sliceNode(volume.GetScene(), BEFORE)
    count = volume.GetImageData().GetDimensions()[::-1][axis]
    if node is None:
        return count // 2
    return int(np.clip(round(worldToIndex(volume, _pointsOnScreen(node, [(0.5, 0.5)]))[0, axis]), 0, count - 1))


def visiblePlanes(volume: VolumeNode) -> set[Plane]:
    """The planes of the array that slice views draw from. A steeply oblique view crosses too many, and is left out."""
    planes: set[Plane] = set()
    shape = volume.GetImageData().GetDimensions()[::-1]
    for node in nodesOfClass(volume.GetScene(), "vtkMRMLSliceNode"):
        corners = worldToIndex(volume, _pointsOnScreen(node, [(0, 0), (0, 1), (1, 0), (1, 1)]))
        axis = int(np.ptp(corners, axis=0).argmin())
        first, last = math.floor(corners[:, axis].min()), math.ceil(corners[:, axis].max())
        crossed = range(max(first, 0), min(last + 1, shape[axis]))
        if len(crossed) <= _MOST_PLANES:
            planes.update((axis, index) for index in crossed)
    return planes
