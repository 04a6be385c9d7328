"""Segmentation nodes, to and from the labels and meshes of `ctmar.segments`."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
import slicer
import slicer.util
import vtk
from vtk.util.numpy_support import numpy_to_vtk, vtk_to_numpy

from ctmar import MarError
from ctmar.segments import BONE, METAL, SEGMENTS
from SlicerMARLib.Nodes.Geometry import TO_IJK, between, indexToRAS
from SlicerMARLib.Nodes.OutputNodes import PREFIX, OutputNodes
from SlicerMARLib.Nodes.Volumes import VolumeNode, addBeside, checksum
from SlicerMARLib.Steps import WORKING, Steps
from SlicerMARLib.Translation import tr as _

_MADE = PREFIX + "Checksum"
_BONE_OPACITY = 0.6  # Implants lie inside bone.
_LABELMAP = slicer.vtkSegmentationConverter.GetBinaryLabelmapRepresentationName()
_SURFACE = slicer.vtkSegmentationConverter.GetClosedSurfaceRepresentationName()


class Surface(NamedTuple):
    """A `ctmar` mesh on Slicer's side, which lacks the packages that make one."""

    vertices: np.ndarray
    faces: np.ndarray


def _grid(volume: VolumeNode) -> Any:
    grid = slicer.vtkOrientedImageData()
    grid.SetDimensions(volume.GetImageData().GetDimensions())
    grid.SetImageToWorldMatrix(slicer.util.vtkMatrixFromArray(indexToRAS(volume) @ TO_IJK))
    return grid


def _shape(volume: VolumeNode) -> tuple[int, ...]:
    return volume.GetImageData().GetDimensions()[::-1]


def checkSegment(segmentation: Any, segmentID: str) -> None:
    if segmentation is None or segmentation.GetSegmentation().GetSegment(segmentID or "") is None:
        raise MarError(_("The metal's segment was not found. Choose a segment, or find the metal automatically."))


def _paint(target: np.ndarray, value: int, volume: VolumeNode, parent: Any, node: Any, segmentID: str) -> Steps[None]:
    """Set the voxels of a segment in an array on the grid of `volume`, which lies under the transform `parent`."""
    node.CreateBinaryLabelmapRepresentation()
    segment, grid = node.GetSegmentation().GetSegment(segmentID), _grid(volume)
    if segment is None or (source := segment.GetRepresentation(_LABELMAP)).IsEmpty():
        return
    tools = slicer.vtkOrientedImageDataResample
    if node.GetParentTransformNode() is not parent:
        source, shared = slicer.vtkOrientedImageData(), source
        source.DeepCopy(shared)
        tools.TransformOrientedImage(source, between(node.GetParentTransformNode(), parent))
    if not (tools.DoGeometriesMatch(source, grid) and tools.DoExtentsMatch(source, grid)):
        source, unaligned = slicer.vtkOrientedImageData(), source
        if not tools.ResampleOrientedImageToReferenceOrientedImage(unaligned, grid, source) or source.IsEmpty():
            return
    extent = source.GetExtent()
    box = target[tuple(slice(extent[2 * axis], extent[2 * axis + 1] + 1) for axis in (2, 1, 0))]
    for painted, plane in zip(box, vtk_to_numpy(source.GetPointData().GetScalars()).reshape(box.shape)):
        painted[plane == segment.GetLabelValue()] = value
        yield WORKING


def segmentMask(volume: VolumeNode, parent: Any, segmentation: Any, segmentID: str) -> Steps[np.ndarray]:
    checkSegment(segmentation, segmentID)
    mask = np.zeros(_shape(volume), bool)
    yield from _paint(mask, True, volume, parent, segmentation, segmentID)
    return mask


def labelsOf(outputs: OutputNodes) -> Steps[np.ndarray]:
    """The result's segmentation as it is now, with any edits, in the values of `ctmar.segments`."""
    volume, node = outputs.corrected, outputs.segmentation
    labels = np.zeros(_shape(volume), np.uint8)
    for segment in (BONE, METAL):
        yield from _paint(labels, segment.value, volume, volume.GetParentTransformNode(), node, segment.name)
    return labels


def isEdited(outputs: OutputNodes) -> Steps[bool]:
    node = outputs.segmentation
    if list(node.GetSegmentation().GetSegmentIDs()) != [segment.name for segment in SEGMENTS]:
        return True
    labels = yield from labelsOf(outputs)
    return node.GetAttribute(_MADE) != (yield from checksum(labels, outputs.corrected))


def setSegments(outputs: OutputNodes, node: Any, labels: VolumeNode, surfaces: list[Surface], made: str) -> Any:
    """Fill the unedited segmentation `node`, or a new one if it is None. `made` is the checksum of `labels`.

    The segments' IDs are "Metal" and "Bone" in every language. Their names and colours are the user's once they exist.
    """
    isNew, node = node is None, node or slicer.vtkMRMLSegmentationNode()
    image, segmentation = _grid(labels), node.GetSegmentation()
    image.GetPointData().SetScalars(labels.GetImageData().GetPointData().GetScalars())
    names, fresh = {METAL: _("Metal"), BONE: _("Bone")}, []
    for kind, surface in zip(SEGMENTS, surfaces):
        segment = slicer.vtkSegment()
        if isNew:
            segment.SetName(names[kind])
            segment.SetColor(*kind.colour)
        else:
            segment.DeepCopyMetadata(segmentation.GetSegment(kind.name))
        segment.SetLabelValue(kind.value)
        segment.AddRepresentation(_LABELMAP, image)
        segment.AddRepresentation(_SURFACE, _polyData(*surface))
        fresh.append(segment)
    with slicer.util.NodeModify(node):
        segmentation.RemoveAllSegments()
        for kind, segment in zip(SEGMENTS, fresh):
            segmentation.AddSegment(segment, kind.name)
    if isNew:
        addBeside(outputs.corrected, node, _("{name} segmentation").format(name=outputs.corrected.GetName()))
        node.SetReferenceImageGeometryParameterFromVolumeNode(outputs.corrected)
        outputs.attach("Segmentation", node)
    node.SetAttribute(_MADE, made)
    node.GetDisplayNode().SetSegmentOpacity3D(BONE.name, _BONE_OPACITY)
    return node


def _polyData(vertices: np.ndarray, faces: np.ndarray) -> vtk.vtkPolyData:
    points, cells, surface = vtk.vtkPoints(), vtk.vtkCellArray(), vtk.vtkPolyData()
    points.SetData(numpy_to_vtk(vertices, deep=True))
    cells.SetData(3, numpy_to_vtk(faces.ravel(), deep=True, array_type=vtk.VTK_ID_TYPE))
    surface.SetPoints(points)
    surface.SetPolys(cells)
    normals = vtk.vtkTriangleMeshPointNormals()
    normals.SetInputData(surface)
    normals.Update()
    return normals.GetOutput()
