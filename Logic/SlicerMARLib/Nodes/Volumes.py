"""Reading volume nodes as arrays, making volumes from arrays, and adding them to the scene."""

from __future__ import annotations

import zlib
from typing import Any, TypeAlias

import numpy as np
import slicer
import slicer.util
import vtk
from vtk.util.numpy_support import get_vtk_array_type

from ctmar import MarError
from SlicerMARLib.Nodes.Geometry import indexToRAS
from SlicerMARLib.Steps import WORKING, Steps
from SlicerMARLib.Translation import tr as _

VolumeNode: TypeAlias = slicer.vtkMRMLScalarVolumeNode
SCALAR, LABEL_MAP = "vtkMRMLScalarVolumeNode", "vtkMRMLLabelMapVolumeNode"


def checkInput(node: Any) -> None:
    """Refuse a node that cannot hold a CT scan. Messages leave out its name, which is often the patient's."""
    if not isinstance(node, slicer.vtkMRMLScalarVolumeNode):
        raise MarError(_("The input is not a scalar volume. Choose a CT volume."))
    image = node.GetImageData()
    if node.IsA(LABEL_MAP):
        raise MarError(_("The input is a label map. Choose a CT volume."))
    if not hasVoxels(node):
        raise MarError(_("The input holds no image. Load a CT volume and choose it."))
    if node.IsA("vtkMRMLTensorVolumeNode") or image.GetNumberOfScalarComponents() > 1:
        raise MarError(_("The input has several values per voxel, as colour and 4D data do. Choose a CT volume."))
    if not inScene(node):
        raise MarError(_("The input is not in a scene. Add it to the scene first."))


def hasVoxels(node: VolumeNode) -> bool:
    image = node.GetImageData()
    return image is not None and image.GetPointData().GetScalars() is not None and image.GetNumberOfPoints() > 0


def inScene(node: slicer.vtkMRMLNode | None) -> bool:
    return node is not None and node.GetScene() is not None and node.GetScene().GetNodeByID(node.GetID()) is node


def isUsable(node: VolumeNode | None) -> bool:
    return node is not None and inScene(node) and hasVoxels(node)


def nodesOfClass(scene: slicer.vtkMRMLScene, className: str) -> list[Any]:
    return [scene.GetNthNodeByClass(index, className) for index in range(scene.GetNumberOfNodesByClass(className))]


def removeNode(node: slicer.vtkMRMLNode | None) -> None:
    """Remove a node together with its display and storage nodes."""
    if node is not None and inScene(node):
        scene = node.GetScene()
        displays = [node.GetNthDisplayNode(index) for index in range(node.GetNumberOfDisplayNodes())]
        for part in (node, *displays, node.GetStorageNode()):
            if inScene(part):
                scene.RemoveNode(part)


def checksum(voxels: np.ndarray, grid: VolumeNode) -> Steps[str]:
    """Tells whether voxels were edited. It allows for Slicer reversing a left-handed `grid` as a scene is reopened."""
    total = 0
    for plane in voxels[:: -1 if np.linalg.det(indexToRAS(grid)) > 0 else 1]:
        total = zlib.crc32(np.ascontiguousarray(plane).data, total)
        yield WORKING
    return f"{voxels.shape} {total:08x}"


def volumeLike(model: VolumeNode, className: str, dtype: Any, shape: Any = None, start: Any = (0, 0, 0)) -> VolumeNode:
    """An unfilled volume in no scene, on the grid of `model`. `start` is the index there of its first voxel."""
    image = vtk.vtkImageData()
    image.SetDimensions(model.GetImageData().GetDimensions() if shape is None else shape[::-1])
    image.AllocateScalars(get_vtk_array_type(dtype), 1)
    node = getattr(slicer, className)()
    node.CopyOrientation(model)
    node.SetOrigin((indexToRAS(model) @ [*start, 1])[:3])
    node.SetAndObserveImageData(image)
    return node


def volumeOf(voxels: np.ndarray, model: VolumeNode, className: str, start: Any = (0, 0, 0)) -> Steps[VolumeNode]:
    """As `volumeLike`, with a copy of `voxels`."""
    node = volumeLike(model, className, voxels.dtype, voxels.shape, start)
    for target, plane in zip(slicer.util.arrayFromVolume(node), voxels):
        target[:] = plane
        yield WORKING
    return node


def addBeside(model: VolumeNode, node: Any, name: str, listed: bool = True) -> Any:
    """Add a node under the parent transform and the subject hierarchy parent of `model`."""
    scene = model.GetScene()
    node.SetName(scene.GenerateUniqueName(name) if scene.GetFirstNodeByName(name) else name)
    if not listed:
        # Not HideFromEditors: Slicer's Save dialog leaves such nodes out.
        node.SetAttribute(
            slicer.vtkMRMLSubjectHierarchyConstants.GetSubjectHierarchyExcludeFromTreeAttributeName(), "1"
        )
    scene.AddNode(node)
    node.SetAndObserveTransformNodeID(model.GetTransformNodeID())
    if node.GetClassName() == SCALAR:
        # The default display node would first spend half a second on a histogram, for a window that is not used.
        display = slicer.vtkMRMLScalarVolumeDisplayNode()
        display.AutoWindowLevelOff()
        scene.AddNode(display).SetDefaultColorMap()
        node.SetAndObserveDisplayNodeID(display.GetID())
    else:
        node.CreateDefaultDisplayNodes()
    hierarchy = scene.GetSubjectHierarchyNode()
    if listed and (modelItem := hierarchy.GetItemByDataNode(model)):
        parent = hierarchy.GetItemParent(modelItem)
        hierarchy.SetItemParent(hierarchy.GetItemByDataNode(node) or hierarchy.CreateItem(parent, node), parent)
    return node
