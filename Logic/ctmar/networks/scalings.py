"""How a slice becomes a network's input, and its output a slice. Weights name the scaling they were trained with."""

from __future__ import annotations

from typing import Protocol

import torch
from torch import Tensor

from ctmar.planes import Planes

WATER_PER_CM = 0.192


class Scaling(Protocol):
    in_channels: int
    out_channels: int
    guided: bool

    def encode(self, planes: Planes) -> Tensor: ...

    def decode(self, planes: Planes, output: Tensor) -> Tensor: ...


def _compress(hu: Tensor) -> Tensor:
    """Linear in soft tissue, logarithmic in metal. This is asinh, written out because torch's is not vectorised."""
    size = hu.abs() / 250
    return torch.log(size + torch.sqrt(size * size + 1)).copysign(hu)


class Guided:
    """The network sees the classical corrections, and chooses for each pixel how much of each to apply."""

    in_channels, out_channels, guided = 12, 5, True

    def encode(self, planes: Planes) -> Tensor:
        hu, (li, nmar, hardening, bone_nmar, long_paths, coverage), geometry = planes
        images = [hu, hu + nmar, hu + hardening, 2 * nmar, 4 * (li - nmar), 4 * (bone_nmar - nmar), 2 * long_paths]
        down, right = geometry.offsets.split(1, 1)
        squared = down * down + right * right
        safe = squared.clamp_min(1)
        place = [torch.exp(squared.sqrt() / -40), (right * right - down * down) / safe, 2 * right * down / safe]
        return torch.cat([_compress(torch.cat(images, 1)), (squared == 0).float(), 2 * coverage, *place], 1)

    def decode(self, planes: Planes, output: Tensor) -> Tensor:
        guides = planes.guides
        changes = torch.cat([guides.nmar, guides.bone_nmar - guides.nmar, guides.hardening, guides.long_paths], 1)
        return planes.hu + (output[:, :4] * changes).sum(1, keepdim=True) + 200 * output[:, 4:]


class Unguided:
    """The same compression of the slice alone."""

    in_channels, out_channels, guided = 1, 1, False

    def encode(self, planes: Planes) -> Tensor:
        return _compress(planes.hu)

    def decode(self, planes: Planes, output: Tensor) -> Tensor:
        return planes.hu + 200 * output


class Window(Unguided):
    """The GraphMAR paper's: -1024 to 3072 HU as 0 to 1, with a global residual."""

    def encode(self, planes: Planes) -> Tensor:
        return (planes.hu.clamp(-1024, 3072) + 1024) / 4096

    def decode(self, planes: Planes, output: Tensor) -> Tensor:
        return planes.hu.clamp(-1024, 3072) + 4096 * output


class Dual(Unguided):
    """For DuDoNet++: the same scale, unclipped so that projection recovers the measured rays, and the metal mask.

    The second output is the change after the sinogram network alone.
    """

    in_channels, out_channels = 2, 2

    def encode(self, planes: Planes) -> Tensor:
        return torch.cat([(planes.hu + 1024) / 4096, planes.metal.float()], 1)

    def decode(self, planes: Planes, output: Tensor) -> Tensor:
        return planes.hu + 4096 * output


class Attenuation(Unguided):
    """The MARMamba authors': 2 mu - 1 goes in, and the network's own residual brings mu out."""

    SATURATED_HU = (2900, 4096)
    METAL_HU = 12000.0

    def encode(self, planes: Planes) -> Tensor:
        # Their network knows metal only by its true brightness, which clinical files cut off.
        hu, (low, high) = planes.hu, self.SATURATED_HU
        peak = hu.amax((2, 3), keepdim=True)
        hu = torch.where((hu >= peak) & (peak >= low) & (peak <= high), self.METAL_HU, hu)
        return 2 * WATER_PER_CM * (1 + hu / 1000) - 1

    def decode(self, planes: Planes, output: Tensor) -> Tensor:
        return (output / WATER_PER_CM - 1) * 1000


SCALINGS: dict[str, Scaling] = {
    "guided": Guided(),
    "unguided": Unguided(),
    "window": Window(),
    "dual": Dual(),
    "attenuation": Attenuation(),
}
