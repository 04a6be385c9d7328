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

PLANE_COUNT = 12
OFFSET_PLANES = slice(7, 9)


class Planes(NamedTuple):
    """Named views of a stack (B, PLANE_COUNT, H, W)."""

    hu: Tensor
    guides: Guides
    geometry: Geometry
    implant: Tensor
    brightness: Tensor
    """The slice as a share of its peak, which tells where it saturates."""

    @classmethod
    def of(cls, stack: Tensor) -> Planes:
        hu, changes, offsets, density, implant, brightness = stack.split([1, 6, 2, 1, 1, 1], 1)
        return cls(hu, Guides(*changes.split(1, 1)), Geometry(offsets, density), implant, brightness)

    @property
    def metal(self) -> Tensor:
        """The trace."""
        return (self.geometry.offsets == 0).all(1, keepdim=True)


def describe(hu: Tensor, metal: np.ndarray, guided: bool = True, graphs: bool = True) -> Tensor:
    """The stack for slices (B, 1, H, W) with metal (B, H, W). Planes that are not asked for are left blank."""
    mask = torch.from_numpy(metal).to(hu.device)[:, None]
    return stack_planes(hu, guides(hu, mask) if guided else None, mask, mask.float(), metal if graphs else None)


def stack_planes(
    hu: Tensor, changes: Guides | None, trace: Tensor, implant: Tensor, graph_metal: np.ndarray | None = None
) -> Tensor:
    """`graph_metal` is the trace on the host, for networks that need its density graph."""
    changes = changes or Guides(*[torch.zeros_like(hu)] * len(Guides._fields))
    density = torch.ones_like(hu)
    if graph_metal is not None:
        density = density_map(graph_metal, hu.device)[:, None]
    brightness = hu / hu.amax((2, 3), keepdim=True).clamp_min(1)
    return torch.cat([hu, *changes, nearest_offsets(trace[:, 0]), density, implant, brightness], 1)
