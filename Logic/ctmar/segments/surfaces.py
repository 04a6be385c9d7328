"""Closed, smooth triangle meshes of segments."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike
from scipy import sparse
from skimage.measure import marching_cubes

from ctmar.segments import METAL, SEGMENTS, Segment
from ctmar.segments.masks import bounds

_TAUBIN_STEPS = (0.6, -0.62)  # The second step undoes the shrinking of the first.
_MASK_ROUNDS, _SHARE_ROUNDS = 20, 3


@dataclass(frozen=True)
class Mesh:
    vertices: np.ndarray
    """(n, 3) float32, in mm."""
    faces: np.ndarray
    """(m, 3) indices of vertices, anticlockwise when seen from outside."""


def surfaces(labels: np.ndarray, affine: ArrayLike, metal_share: np.ndarray | None = None) -> dict[Segment, Mesh]:
    """The mesh of each of `SEGMENTS`. That of an empty segment has no faces.

    Args:
        labels: From `bone.segment`.
        affine: The 4×4 matrix from an index of `labels`, (slice, row, column, 1), to mm.
        metal_share: `Result.metal_share`, which places the implant's surface between voxels.
    """
    return {
        segment: surface(labels == segment.value, affine, metal_share if segment == METAL else None)
        for segment in SEGMENTS
    }


def surface(mask: np.ndarray, affine: ArrayLike, share: np.ndarray | None = None) -> Mesh:
    """The watertight, manifold surface of a mask. `share` is how full each voxel is, from 0 to 255."""
    if not mask.any():
        return Mesh(np.empty((0, 3), np.float32), np.empty((0, 3), np.int32))
    mask = np.array(mask, ndmin=3)
    box = bounds(mask, 1)
    field = mask[box] * np.uint8(255)
    if share is not None:
        partial = share.reshape(mask.shape)[box]
        field = np.where(mask[box], np.maximum(partial, 128), np.minimum(partial, 127))
    points, faces, _, _ = marching_cubes(np.pad(field, 1), 127.6)
    points = _smoothed(points, faces, _MASK_ROUNDS if share is None else _SHARE_ROUNDS)
    matrix = np.asarray(affine, float)
    vertices = (points + [span.start - 1 for span in box]) @ matrix[:3, :3].T + matrix[:3, 3]
    return Mesh(vertices.astype(np.float32), faces[:, ::-1] if np.linalg.det(matrix[:3, :3]) > 0 else faces)


def _smoothed(points: np.ndarray, faces: np.ndarray, rounds: int) -> np.ndarray:
    starts, ends = faces.ravel(), faces[:, [1, 2, 0]].ravel()
    weights = (1 / np.bincount(starts)).astype(np.float32)
    mean = sparse.csr_array((weights[starts], (starts, ends)))
    for step in _TAUBIN_STEPS * rounds:
        points = points + step * (mean @ points - points)
    return points
