"""Where a volume's voxels lie. An index is (slice, row, column), as in its array and in `ctmar`."""

from __future__ import annotations

import itertools
from typing import Any

import numpy as np
import slicer
import slicer.util
import vtk
from vtk.util.numpy_support import numpy_to_vtk, vtk_to_numpy

from ctmar import MarError, axial_axis
from ctmar.volume.orientation import SWAP_RAS_LPS, direction_of, spacing_of
from SlicerMARLib.Translation import tr as _

TO_IJK = np.eye(4)[[2, 1, 0, 3]]
"""Slicer's own matrices take the column first."""


def indexToRAS(node: Any) -> np.ndarray:
    """The volume's affine, before any parent transform."""
    matrix = vtk.vtkMatrix4x4()
    node.GetIJKToRASMatrix(matrix)
    affine = slicer.util.arrayFromVTKMatrix(matrix)
    affine[:, 3] = affine @ [*node.GetImageData().GetExtent()[::2], 1]
    return affine @ TO_IJK


def placement(node: Any) -> dict[str, Any]:
    """The `spacing`, `direction` and `origin` that `ctmar` takes."""
    affine = SWAP_RAS_LPS @ indexToRAS(node)
    return {"spacing": spacing_of(affine), "direction": direction_of(affine).tolist(), "origin": affine[:3, 3].tolist()}


def axialAxis(node: Any) -> int:
    """The array axis that runs from feet to head."""
    return axial_axis(placement(node)["direction"])


def applied(affine: np.ndarray, points: Any) -> np.ndarray:
    return np.atleast_2d(points) @ affine[:3, :3].T + affine[:3, 3]


def between(source: Any, target: Any) -> vtk.vtkGeneralTransform:
    """From the space under one transform node to that under another. None is the world."""
    transform = vtk.vtkGeneralTransform()
    slicer.vtkMRMLTransformNode.GetTransformBetweenNodes(source, target, transform)
    return transform


def moved(points: np.ndarray, source: Any, target: Any) -> np.ndarray:
    before, after = vtk.vtkPoints(), vtk.vtkPoints()
    before.SetData(numpy_to_vtk(np.asarray(points, float), deep=True))
    after.SetDataTypeToDouble()
    between(source, target).TransformPoints(before, after)
    return vtk_to_numpy(after.GetData())


def worldToIndex(node: Any, points: np.ndarray) -> np.ndarray:
    return applied(np.linalg.inv(indexToRAS(node)), moved(points, None, node.GetParentTransformNode()))


def indexToWorld(node: Any, index: Any) -> np.ndarray:
    return moved(applied(indexToRAS(node), index), node.GetParentTransformNode(), None)[0]


def indexToBox(node: Any, parent: Any, roi: slicer.vtkMRMLMarkupsROINode) -> list[list[float]]:
    """The affine from voxels under the transform `parent` to the region, taken as the cube from -1 to 1.

    Under a warping transform it is a fit.
    """
    if not isinstance(roi, slicer.vtkMRMLMarkupsROINode) or min(roi.GetSize()) <= 0:
        raise MarError(_("The region is not a box with a size. Draw an ROI in the Markups module, or choose None."))
    cube = np.array(list(itertools.product((-1.0, 0.0, 1.0), repeat=3)))
    corners = applied(slicer.util.arrayFromVTKMatrix(roi.GetObjectToNodeMatrix()), cube * roi.GetSize() / 2)
    indices = applied(np.linalg.inv(indexToRAS(node)), moved(corners, roi.GetParentTransformNode(), parent))
    return np.linalg.lstsq(np.c_[indices, np.ones(len(cube))], cube, rcond=None)[0].T.tolist()
