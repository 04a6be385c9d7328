"""Meshes as binary STL."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from ctmar.errors import MarError
from ctmar.files.outputs import staged_outputs

if TYPE_CHECKING:
    from ctmar.segments import Segment
    from ctmar.segments.surfaces import Mesh

_HEADER = b"ctmar model, in mm. Research use only. SPACE=LPS"  # Slicer reads the coordinate system from here.
_TRIANGLE = np.dtype([("normal", "<f4", 3), ("corners", "<f4", (3, 3)), ("unused", "<u2")])


def write_stl(path: Path, mesh: Mesh) -> None:
    """Write a mesh whose vertices are in LPS. It needs only numpy."""
    triangles = np.zeros(len(mesh.faces), _TRIANGLE)
    triangles["corners"] = corners = mesh.vertices[mesh.faces]
    normals = np.cross(corners[:, 1] - corners[:, 0], corners[:, 2] - corners[:, 0])
    triangles["normal"] = normals / np.linalg.norm(normals, axis=1, keepdims=True).clip(1e-20)
    try:
        with path.open("wb") as file:
            file.write(_HEADER.ljust(80) + len(triangles).to_bytes(4, "little"))
            file.write(triangles.data)
    except OSError as error:
        raise MarError(f"{path.name} could not be written. Check that the disk is not full.") from error


@contextmanager
def model_folder(folder: Path | None) -> Iterator[None]:
    """Make the folder if it is missing, and remove it again if nothing goes into it."""
    if folder is None or folder.is_dir():
        yield
        return
    folder.mkdir()
    try:
        yield
    finally:
        with suppress(OSError):
            folder.rmdir()


def save_models(folder: str | os.PathLike[str], meshes: Mapping[Segment, Mesh], overwrite: bool = False) -> list[Path]:
    """Write `Result.surfaces()` as metal.stl and bone.stl, both or neither, and return the files."""
    paths = [Path(folder, segment.model_name) for segment in meshes]
    with model_folder(Path(folder)), staged_outputs([], overwrite) as stage:
        for path, mesh in zip(paths, meshes.values()):
            write_stl(stage(path), mesh)
    return paths
