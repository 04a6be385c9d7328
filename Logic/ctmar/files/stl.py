"""Meshes as binary STL."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from ctmar.segments.surfaces import Mesh

_HEADER = b"ctmar model, in mm. Research use only. SPACE=LPS"  # Slicer reads the coordinate system from here.
_TRIANGLE = np.dtype([("normal", "<f4", 3), ("corners", "<f4", (3, 3)), ("unused", "<u2")])


def write_stl(path: Path, mesh: Mesh) -> None:
    """Write a mesh whose vertices are in LPS. It needs only numpy."""
    triangles = np.zeros(len(mesh.faces), _TRIANGLE)
    triangles["corners"] = corners = mesh.vertices[mesh.faces]
    normals = np.cross(corners[:, 1] - corners[:, 0], corners[:, 2] - corners[:, 0])
    triangles["normal"] = normals / np.linalg.norm(normals, axis=1, keepdims=True).clip(1e-20)
    with path.open("wb") as file:
        file.write(_HEADER.ljust(80) + len(triangles).to_bytes(4, "little"))
        file.write(triangles.data)
