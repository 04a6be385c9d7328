"""Reading volume nodes, segments and regions as arrays, and making volumes from arrays."""

from __future__ import annotations

import itertools
import math
from typing import Any, TypeAlias

import numpy as np
import slicer
import slicer.util
import vtk
from vtk.util.numpy_support import vtk_to_numpy

from ctmar import MarError, axial_axis
from SlicerMARLib.Translation import tr as _

Volume: TypeAlias = slicer.vtkMRMLScalarVolumeNode


def checkInput(node: Any) -> None:
    """Refuse a node that cannot hold a CT scan. Messages leave out its name, which is often the patient's."""
    if isinstance(node, slicer.vtkMRMLNode) and (
        node.IsA("vtkMRMLSequenceNode") or node.IsA("vtkMRMLSequenceBrowserNode")
    ):
        raise MarError(_("The input is a sequence (4D). Choose the volume that shows one of its frames."))
    if not isinstance(node, slicer.vtkMRMLScalarVolumeNode):
        raise MarError(_("The input is not a scalar volume. Choose a CT volume."))
    image = node.GetImageData()
    if node.IsA("vtkMRMLLabelMapVolumeNode"):
        raise MarError(_("The input is a label map. Choose a CT volume."))
    if not hasVoxels(node):
        raise MarError(_("The input holds no image. Load a CT volume and choose it."))
    if node.IsA("vtkMRMLTensorVolumeNode") or image.GetNumberOfScalarComponents() > 1:
        raise MarError(_("The input has several values per voxel, as colour and 4D data do. Choose a CT volume."))
    if not inScene(node):
        raise MarError(_("The input is not in a scene. Add it to the scene first."))


def hasVoxels(node: Volume) -> bool:
    image = node.GetImageData()
    return image is not None and image.GetPointData().GetScalars() is not None and image.GetNumberOfPoints() > 0


def inScene(node: slicer.vtkMRMLNode | None) -> bool:
    return node is not None and node.GetScene() is not None and node.GetScene().GetNodeByID(node.GetID()) is node


def nodesOfClass(scene: slicer.vtkMRMLScene, className: str) -> list[Any]:
    return [scene.GetNthNodeByClass(index, className) for index in range(scene.GetNumberOfNodesByClass(className))]


def removeNode(node: slicer.vtkMRMLNode | None) -> None:
    """Remove a node together with its display and storage nodes."""
    if node is not None and inScene(node):
        scene = node.GetScene()
        for part in (node.GetDisplayNode(), node.GetStorageNode(), node):
            if inScene(part):
                scene.RemoveNode(part)


def dicomFiles(node: Volume | None) -> list[str]:
    """The files that a volume was loaded from through the DICOM module. No files, if it came another way."""
    identifiers = (node.GetAttribute("DICOM.instanceUIDs") or "").split() if node else []
    database = getattr(slicer, "dicomDatabase", None)
    files = [database.fileForInstance(identifier) if database else "" for identifier in identifiers]
    if node is None or not all(files):
        raise MarError(_("The input's DICOM files were not found. Import them again, or pass them as sourceFiles."))
    return list(dict.fromkeys(files))


def fingerprint(voxels: np.ndarray) -> str:
    """Tells whether voxels were edited. Reopening a scene may reverse the slices, so their order does not count."""
    return f"{voxels.shape} {math.fsum(voxels.sum(axis=(1, 2), dtype=np.float64))!r}"


def indexToRAS(node: Volume) -> np.ndarray:
    """From (column, row, slice) of the node's array to RAS, before any parent transform."""
    matrix = vtk.vtkMatrix4x4()
    node.GetIJKToRASMatrix(matrix)
    affine = slicer.util.arrayFromVTKMatrix(matrix)
    affine[:, 3] = affine @ [*node.GetImageData().GetExtent()[::2], 1]
    return affine


def direction(node: Volume) -> np.ndarray:
    """As `ctmar.correct` takes it: column j is array axis j in the patient's LPS space."""
    axes = indexToRAS(node)[:3, 2::-1] * [[-1], [-1], [1]]
    return axes / np.linalg.norm(axes, axis=0)


def axialAxis(node: Volume) -> int:
    """The array axis that runs from feet to head."""
    return axial_axis(direction(node))


def _through(points: np.ndarray, source: Any, target: Any) -> np.ndarray:
    transform = vtk.vtkGeneralTransform()
    slicer.vtkMRMLTransformNode.GetTransformBetweenNodes(source, target, transform)
    return np.array([transform.TransformPoint(*point) for point in np.atleast_2d(points)])


def worldToIndex(node: Volume, points: Any) -> np.ndarray:
    """World points as rows of (column, row, slice)."""
    inverse = np.linalg.inv(indexToRAS(node))
    return _through(np.asarray(points), None, node.GetParentTransformNode()) @ inverse[:3, :3].T + inverse[:3, 3]


def indexToWorld(node: Volume, point: Any) -> np.ndarray:
    return _through((indexToRAS(node) @ [*point, 1])[:3], node.GetParentTransformNode(), None)[0]


def indexToBox(node: Volume, roi: slicer.vtkMRMLMarkupsROINode) -> list[list[float]]:
    """The affine map from voxels to the region, taken as the cube from -1 to 1. A fit, under a warping transform."""
    if not isinstance(roi, slicer.vtkMRMLMarkupsROINode) or min(roi.GetSize()) <= 0:
        raise MarError(_("The region is not a box with a size. Draw an ROI in the Markups module, or choose None."))
    cube = np.array(list(itertools.product((-1.0, 0.0, 1.0), repeat=3)))
    toNode = slicer.util.arrayFromVTKMatrix(roi.GetObjectToNodeMatrix())
    corners = (cube * roi.GetSize() / 2) @ toNode[:3, :3].T + toNode[:3, 3]
    indices = worldToIndex(node, _through(corners, roi.GetParentTransformNode(), None))
    return np.linalg.lstsq(np.c_[indices, np.ones(len(cube))], cube, rcond=None)[0].T.tolist()


def segmentMask(node: Volume, segmentation: slicer.vtkMRMLSegmentationNode | None, segmentID: str) -> np.ndarray:
    """A segment on the volume's own grid."""
    if segmentation is None or segmentation.GetSegmentation().GetSegment(segmentID or "") is None:
        raise MarError(_("The metal's segment was not found. Choose a segment, or find the metal automatically."))
    segmentation.CreateBinaryLabelmapRepresentation()
    source, resampled = slicer.vtkOrientedImageData(), slicer.vtkOrientedImageData()
    segmentation.GetBinaryLabelmapRepresentation(segmentID, source)
    mask = np.zeros(slicer.util.arrayFromVolume(node).shape, bool)
    if source.IsEmpty():
        return mask
    grid, toVolume = slicer.vtkOrientedImageData(), vtk.vtkGeneralTransform()
    grid.SetDimensions(mask.shape[::-1])
    grid.SetImageToWorldMatrix(slicer.util.vtkMatrixFromArray(indexToRAS(node)))
    parents = segmentation.GetParentTransformNode(), node.GetParentTransformNode()
    if parents[0] is not parents[1]:
        slicer.vtkMRMLTransformNode.GetTransformBetweenNodes(*parents, toVolume)
        slicer.vtkOrientedImageDataResample.TransformOrientedImage(source, toVolume)
    resample = slicer.vtkOrientedImageDataResample.ResampleOrientedImageToReferenceOrientedImage
    if resample(source, grid, resampled) and not resampled.IsEmpty():
        extent = resampled.GetExtent()
        box = tuple(slice(extent[2 * axis], extent[2 * axis + 1] + 1) for axis in (2, 1, 0))
        mask[box] = vtk_to_numpy(resampled.GetPointData().GetScalars()).reshape(mask[box].shape) > 0
    return mask


def volumeLike(model: Volume, className: str, voxels: np.ndarray, start: Any = (0, 0, 0)) -> Volume:
    """A volume in no scene, on the grid of `model`. `start` is the (column, row, slice) of its first voxel."""
    node = getattr(slicer, className)()
    node.CopyOrientation(model)
    node.SetOrigin((indexToRAS(model) @ [*start, 1])[:3])
    slicer.util.updateVolumeFromArray(node, voxels)
    return node


def addBeside(model: Volume, node: Any, name: str, listed: bool = True) -> Any:
    """Add a node under the parent transform and the subject hierarchy parent of `model`."""
    scene = model.GetScene()
    node.SetName(scene.GenerateUniqueName(name))
    if not listed:
        # Not HideFromEditors: Slicer's Save dialog leaves such nodes out.
        node.SetAttribute(
            slicer.vtkMRMLSubjectHierarchyConstants.GetSubjectHierarchyExcludeFromTreeAttributeName(), "1"
        )
    scene.AddNode(node)
    node.SetAndObserveTransformNodeID(model.GetTransformNodeID())
    if node.GetClassName() == "vtkMRMLScalarVolumeNode":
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
