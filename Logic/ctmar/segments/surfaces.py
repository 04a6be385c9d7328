"""Closed, smooth triangle meshes of segments."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike
from PIL import Image
from scipy import sparse
from skimage.measure import marching_cubes

from ctmar.segments import METAL, SEGMENTS, Segment
from ctmar.volume.field import bounds

MOST_FACES = 1_000_000  # 50 MB of STL, which printers' software opens without complaint.
_TAUBIN_STEPS = (0.7, -0.5)
_MASK_ROUNDS, _SHARE_ROUNDS = 8, 2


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
    matrix = np.asarray(affine, float)
    field, strides = _coarsened(field, np.linalg.norm(matrix[:3, :3], axis=0))
    # Just off the middle, so that two voxels that share only an edge never tie and always part.
    points, faces, _, _ = marching_cubes(np.pad(field, 1), 127.6)
    points = _smoothed(points, faces, _MASK_ROUNDS if share is None else _SHARE_ROUNDS)
    indices = (points - 0.5) * strides - 0.5 + [span.start for span in box]
    indices = indices.clip(-0.5, np.subtract(mask.shape, 0.5))  # What the scan cuts through ends flat.
    vertices = (indices @ matrix[:3, :3].T + matrix[:3, 3]).astype(np.float32)
    return Mesh(vertices, faces[:, ::-1] if np.linalg.det(matrix[:3, :3]) > 0 else faces)


def _coarsened(field: np.ndarray, voxel: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The field on the finest grid that gives about `MOST_FACES` at most, and that grid's steps in voxels."""
    mask = field > 127
    faces = np.array([2 * np.count_nonzero(np.diff(mask, axis=axis)) for axis in range(3)])
    strides, pitch = np.ones(3), voxel.min()
    while (faces * strides).sum() / strides.prod() > MOST_FACES:
        pitch *= 1.03
        strides = np.maximum(1, pitch / voxel)
    shape = np.ceil(field.shape / strides).astype(int).tolist()
    strides = np.divide(field.shape, shape)
    if strides[1:].max() > 1:
        field = np.stack([_resized(plane, shape[1:]) for plane in field])
    if strides[0] > 1:
        field = _resized(field.reshape(len(field), -1), (shape[0], field[0].size)).reshape(shape)
    return field, strides


def _resized(plane: np.ndarray, shape: Sequence[int]) -> np.ndarray:
    return np.asarray(Image.fromarray(plane).resize((shape[1], shape[0]), Image.Resampling.HAMMING))


def _smoothed(points: np.ndarray, faces: np.ndarray, rounds: int) -> np.ndarray:
    """Taubin's smoothing, without its shrinking of thin parts. Only vertices move, so the topology stays."""
    starts, ends = faces.ravel(), faces[:, [1, 2, 0]].ravel()
    mean = sparse.csr_array(((1 / np.bincount(starts)).astype(np.float32)[starts], (starts, ends)))
    lines = points.T.copy()
    for line in lines:
        for step in _TAUBIN_STEPS * rounds:
            line += step * (mean @ line - line)
    first, second, third = (lines[:, corner] for corner in faces.T)
    of_faces = np.cross(second - first, third - first, axis=0)
    normals = np.array([np.bincount(starts, part.repeat(3)) for part in of_faces], np.float32)
    normals /= np.linalg.norm(normals, axis=0) + 1e-20
    # Round a step, the moves in and out cancel. Round a wire they all point in, and are given back.
    lost = ((points.T - lines) * normals).sum(axis=0)
    for _ in range(3 * rounds):
        lost = 0.2 * lost + 0.8 * (mean @ lost)
    return (lines + lost * normals).T
