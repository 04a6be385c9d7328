"""Turning the worker's metal and bone labels into a segmentation node."""

from __future__ import annotations

import numpy as np
import slicer
import vtk

from SlicerMARLib.Nodes.OutputNodes import OutputNodes
from SlicerMARLib.Nodes.Volumes import addBeside, volumeLike
from SlicerMARLib.Translation import tr as _

BONE_HU = 200.0


def addSegmentation(outputs: OutputNodes, labels: np.ndarray) -> slicer.vtkMRMLSegmentationNode:
    """`labels` has 1 for metal and 2 for bone. The segments' IDs are "Metal" and "Bone" in every language."""
    volume = volumeLike(outputs.corrected, "vtkMRMLLabelMapVolumeNode", labels)
    image, matrix = slicer.vtkOrientedImageData(), vtk.vtkMatrix4x4()
    image.ShallowCopy(volume.GetImageData())
    volume.GetIJKToRASMatrix(matrix)
    image.SetImageToWorldMatrix(matrix)

    node = slicer.vtkMRMLSegmentationNode()
    for value, identifier, name, colour in (
        (1, "Metal", _("Metal"), (0.2, 0.6, 1.0)),
        (2, "Bone", _("Bone"), (0.95, 0.84, 0.57)),
    ):
        segment = slicer.vtkSegment()
        segment.SetName(name)
        segment.SetColor(*colour)
        segment.SetLabelValue(value)
        segment.AddRepresentation(slicer.vtkSegmentationConverter.GetBinaryLabelmapRepresentationName(), image)
        node.GetSegmentation().AddSegment(segment, identifier)
    addBeside(outputs.corrected, node, _("{name} segmentation").format(name=outputs.corrected.GetName()))
    node.SetReferenceImageGeometryParameterFromVolumeNode(outputs.corrected)
    outputs.attach("Segmentation", node)
    return node
