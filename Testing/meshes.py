"""Measuring a mesh as a printer's software would: from its triangles alone, with equal corners merged."""

from typing import NamedTuple

import numpy as np
from scipy import sparse


class Measures(NamedTuple):
    is_closed_manifold: bool
    shells: int
    tunnels: int
    volume: float


def triangles_in(path):
    return np.fromfile(path, [("normal", "<f4", 3), ("corners", "<f4", (3, 3)), ("", "<u2")], offset=84)["corners"]


def _count_groups(one, other, count):
    links = sparse.coo_array((np.ones(len(one)), (one, other)), shape=(count, count))
    return sparse.csgraph.connected_components(links, directed=False)[0]


def measure(triangles):
    vertices, faces = np.unique(triangles.reshape(-1, 3), axis=0, return_inverse=True)
    faces, count = faces.reshape(-1, 3).astype(np.int64), len(vertices)
    starts, ends = faces.ravel(), faces[:, [1, 2, 0]].ravel()
    edges, arriving = starts * count + ends, starts * count + faces[:, [2, 0, 1]].ravel()
    order = edges.argsort()
    is_closed = np.diff(edges[order]).all() and np.array_equal(edges[order], np.sort(arriving))
    # The triangles round each vertex must form one fan.
    is_manifold = is_closed and _count_groups(order, arriving.argsort(), len(edges)) == count
    shells = _count_groups(starts, ends, count)
    volume = np.linalg.det(triangles.astype(float) - vertices[0]).sum() / 6
    return Measures(bool(is_manifold), shells, shells - (count - len(faces) // 2) // 2, volume)
