"""Mending the lace of thin bone by its topology. A plain closing would also fuse every joint."""

from __future__ import annotations

from itertools import product

import numpy as np

from ctmar.segments.masks import closed, opened
from ctmar.segments.parts import Touching, Where, parts_of

_TUNNEL_MM = 4.0  # Under the foramina of the cervical vertebrae.
_THREAD_MM = 2.0
_OFFSETS = sorted(product((-1, 0, 1), repeat=3), key=np.count_nonzero)


def plug_tunnels(bone: np.ndarray, allowed: np.ndarray, voxel: np.ndarray) -> None:
    """Fill the narrow gaps that are tunnels. The gap between two bones is none."""
    gaps = closed(bone, np.maximum(1, _TUNNEL_MM / 2 / voxel)) & allowed & ~bone
    bone[_patches(bone, gaps, 1)] = True


def cut_threads(bone: np.ndarray, allowed: np.ndarray, voxel: np.ndarray) -> None:
    """Remove the thin parts that are bridges. A thin edge or plate is none."""
    thin = bone & allowed & ~opened(bone, _THREAD_MM / 2 / voxel)
    bone[_patches(bone ^ thin, thin, -1)] = False


def _patches(base: np.ndarray, patches: np.ndarray, sign: int) -> Where:
    """The connected parts of `patches` that, added to `base`, change its Euler number in the direction of `sign`.

    That number is pieces - tunnels + cavities. So a part that raises it plugs a tunnel, and one that lowers it is a
    bridge.
    """
    where, numbers = parts_of(patches, Touching.BY_CORNER)
    state = np.zeros(np.add(base.shape, 2), np.uint8)
    np.multiply(base, np.uint8(2), out=state[1:-1, 1:-1, 1:-1])
    places, flat = np.ravel_multi_index(tuple(index + 1 for index in where), state.shape), state.ravel()
    flat[places] = 1
    # Add the voxels in storage order. Each brings a vertex, and the edges, squares and cubes that it completes.
    complete = {_OFFSETS[0]: np.ones(len(places), bool)}
    change = np.ones(len(places), np.int8)
    for offset in _OFFSETS[1:]:
        step = int(np.dot(offset, state.strides))
        cell = flat[places + step] > (step > 0)
        for axis in np.flatnonzero(offset):
            cell &= complete[(*offset[:axis], 0, *offset[axis + 1 :])]
        complete[offset] = cell
        change += cell * np.int8((-1) ** np.count_nonzero(offset))
    chosen = (sign * np.bincount(numbers, change) > 0)[numbers]
    return tuple(index[chosen] for index in where)
