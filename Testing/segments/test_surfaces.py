"""Surfaces, and their STL files as VTK reads them."""

import numpy as np
import pytest
from scipy import ndimage

from ctmar.files.stl import write_stl
from ctmar.segments import surfaces
from ctmar.segments.surfaces import surface
from meshes import measure

Z, Y, X = np.indices((30, 30, 30)) - 14.3
RADIUS = np.sqrt(Z**2 + Y**2 + X**2)


def measured(mesh):
    return measure(mesh.vertices[mesh.faces])


@pytest.mark.parametrize("seed", range(6))
def test_any_mask_gives_a_closed_manifold(seed):
    random = np.random.default_rng(seed)
    share = random.integers(0, 256, (10, 11, 12), np.uint8)
    assert measured(surface(share > 40 * seed + 20, np.eye(4))).is_closed_manifold
    assert measured(surface(share > 127, np.eye(4), share)).is_closed_manifold


def test_shells_and_tunnels_are_those_of_the_voxels():
    ring = np.hypot(np.hypot(X, Y) - 10, Z) < 3
    assert measured(surface(ring | (RADIUS < 3), np.eye(4)))[:3] == (True, 2, 1)


@pytest.mark.parametrize("mirror", [1, -1])
def test_a_ball_is_smooth_full_size_and_in_its_place(mirror):
    affine = np.array([[0, 0, 0.5 * mirror, -90], [0, 0.5, 0, 200], [0.5, 0, 0, -700], [0, 0, 0, 1]])
    mesh = surface(RADIUS < 10, affine)
    radii = np.linalg.norm(mesh.vertices - (affine @ (14.3, 14.3, 14.3, 1))[:3], axis=1)
    assert radii.mean() == pytest.approx(5, abs=0.02) and radii.std() < 0.05
    assert measured(mesh).volume == pytest.approx(4 / 3 * np.pi * 5**3, rel=0.015)


@pytest.mark.parametrize("mask", [(np.abs(X) < 1) & (np.abs(Y) < 1), (np.abs(Z) < 0.5) & (RADIUS < 12)])
def test_a_wire_and_a_plate_do_not_shrink(mask):
    assert measured(surface(mask, np.eye(4))).volume == pytest.approx(mask.sum(), rel=0.15)


def test_the_share_places_a_rod_between_voxels():
    fine = np.hypot(*(np.indices((160, 160)) / 10 - 0.45 - 7.3)) < 2.2
    share = np.rint(255 * fine.reshape(16, 10, 16, 10).mean(axis=(1, 3))).astype(np.uint8)[None].repeat(20, 0)
    errors = []
    for given in (share, None):
        points = surface(share > 127, np.eye(4), given).vertices
        radii = np.linalg.norm(points[np.abs(points[:, 0] - 10) < 4, 1:] - 7.3, axis=1)
        errors.append(np.sqrt(np.mean((radii - 2.2) ** 2)))
    assert errors[0] < min(0.08, errors[1])


def test_a_large_surface_is_made_coarser_in_the_same_place(monkeypatch):
    monkeypatch.setattr(surfaces, "MOST_FACES", 1500)
    mask = RADIUS < 12
    mesh = surface(mask, np.eye(4))
    assert len(mesh.faces) < 1600 and measured(mesh)[:3] == (True, 1, 0)
    assert measured(mesh).volume == pytest.approx(mask.sum(), rel=0.03)
    np.testing.assert_allclose(mesh.vertices.mean(axis=0), ndimage.center_of_mass(mask), atol=0.15)


def test_vtk_reads_the_file(tmp_path):
    geometry = pytest.importorskip("vtkmodules.vtkIOGeometry")
    mesh = surface(RADIUS < 5, np.diag([1, 2, 3, 1]))
    write_stl(tmp_path / "ball.stl", mesh)
    reader = geometry.vtkSTLReader()
    reader.SetFileName(str(tmp_path / "ball.stl"))
    reader.Update()
    read = reader.GetOutput()
    assert (read.GetNumberOfPoints(), read.GetNumberOfCells()) == (len(mesh.vertices), len(mesh.faces))
    assert read.GetBounds()[1::2] == pytest.approx(mesh.vertices.max(axis=0)) and "SPACE=LPS" in reader.GetHeader()
