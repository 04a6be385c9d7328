"""The stack of images that describes a slice to a network, in training and in use alike."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ctmar.kernels.raster import nearest_offsets
from ctmar.planes.density import density_map
from ctmar.planes.graphs import Geometry
from ctmar.planes.guidance import Guides, guides

PLANE_COUNT = 10
OFFSET_PLANES = (7, 8)


class Planes(NamedTuple):
    """Named views of a stack (B, PLANE_COUNT, H, W)."""

    hu: Tensor
    guides: Guides
    geometry: Geometry

    @classmethod
    def of(cls, stack: Tensor) -> Planes:
        hu, changes, offsets, density = stack.split([1, 6, 2, 1], 1)
        return cls(hu, Guides(*changes.split(1, 1)), Geometry(offsets, density))

    @property
    def metal(self) -> Tensor:
        return (self.geometry.offsets == 0).all(1, keepdim=True)


def describe(hu: Tensor, metal: np.ndarray, guided: bool = True, graphs: bool = True) -> Tensor:
    """The stack for slices (B, 1, H, W) with metal (B, H, W). Planes that are not asked for are left blank."""
    mask = torch.from_numpy(metal).to(hu.device)
    changes = guides(hu, mask[:, None]) if guided else [torch.zeros_like(hu)] * len(Guides._fields)
    density = torch.stack([density_map(one, hu.device) for one in metal])[:, None] if graphs else torch.ones_like(hu)
    return torch.cat([hu, *changes, nearest_offsets(mask), density], 1)
