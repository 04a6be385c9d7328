"""How a slice becomes a network's input, and its output a slice. Weights name the scaling they were trained with."""

from __future__ import annotations

from typing import Protocol

import torch
from torch import Tensor

from ctmar.planes import Planes
from ctmar.planes.guidance import Guides

WATER_PER_CM = 0.192


class Scaling(Protocol):
    in_channels: int
    out_channels: int
    guidance: str
    """One of "none", "classical", "halved" (classical, on the slice at half size) or "remended"."""
    fills_trace: bool
    """Whether the output holds tissue inside the trace, and an uncertainty. Otherwise the trace keeps its values."""

    def encode(self, planes: Planes) -> Tensor: ...

    def decode(self, planes: Planes, output: Tensor) -> Tensor: ...


def _compress(hu: Tensor) -> Tensor:
    """Linear in soft tissue, logarithmic in metal. This is asinh, written out because torch's is not vectorised."""
    size = hu.abs() / 250
    return torch.log(size + torch.sqrt(size * size + 1)).copysign(hu)


class Guided:
    """The network sees the classical corrections, and chooses for each pixel how much of each to apply."""

    in_channels, out_channels, guidance, fills_trace = 12, 5, "classical", False

    def encode(self, planes: Planes) -> Tensor:
        hu, (rough, mended, hardening, sharper, long_paths, coverage), geometry, *_ = planes
        images = [hu, hu + mended, hu + hardening, 2 * mended, 4 * (rough - mended), 4 * (sharper - mended)]
        images.append(2 * long_paths)
        down, right = geometry.offsets.split(1, 1)
        squared = down * down + right * right
        safe = squared.clamp_min(1)
        place = [torch.exp(squared.sqrt() / -40), (right * right - down * down) / safe, 2 * right * down / safe]
        return torch.cat([_compress(torch.cat(images, 1)), (squared == 0).float(), 2 * coverage, *place], 1)

    def decode(self, planes: Planes, output: Tensor) -> Tensor:
        return planes.hu + _mix(planes.guides.mended, planes.guides, output)


def _mix(mended: Tensor, guides: Guides, output: Tensor) -> Tensor:
    changes = torch.cat([mended, guides.sharper - guides.mended, guides.hardening, guides.long_paths], 1)
    return (output[:, :4] * changes).sum(1, keepdim=True) + 200 * output[:, 4:5]


class Remended(Guided):
    """The same on the guides of two passes. The channels extend those of `Guided`, whose weights can start it.

    The second image that it decodes is the error that is expected to remain, in HU.
    """

    in_channels, out_channels, guidance, fills_trace = 15, 7, "remended", True

    def encode(self, planes: Planes) -> Tensor:
        more = [planes.implant, _saturation(planes.brightness), _compress(planes.hu + planes.guides.rough)]
        return torch.cat([super().encode(planes), *more], 1)

    def decode(self, planes: Planes, output: Tensor) -> Tensor:
        guides = planes.guides
        # In the trace the mending is thousands of HU, which no gate could meter finely enough.
        certain = guides.mended * planes.metal
        change = (
            certain + _mix(guides.mended - certain, guides, output) + output[:, 5:6] * (guides.rough - guides.mended)
        )
        return torch.cat([planes.hu + change, 20 * torch.exp(2 * output[:, 6:].clamp(-2, 2.5))], 1)


class Halved(Remended):
    """For the first pass."""

    guidance = "halved"


def _saturation(brightness: Tensor) -> Tensor:
    return torch.exp(20 * (brightness - 1))


def outline_channels(hu: Tensor, brightness: Tensor) -> Tensor:
    linear = hu.clamp(-1000, 4500) / 1500
    return torch.cat([_compress(hu) / 2, linear, _saturation(brightness), 2 * brightness.clamp_min(0) ** 2], 1)


class Outline:
    """For the network that finds implants. It decodes two logits: a pixel's share of a dense object, and its kind."""

    in_channels, out_channels, guidance, fills_trace = 4, 2, "none", False

    def encode(self, planes: Planes) -> Tensor:
        return outline_channels(planes.hu, planes.brightness)

    def decode(self, planes: Planes, output: Tensor) -> Tensor:
        return output


class Unguided:
    """The same compression of the slice alone."""

    in_channels, out_channels, guidance, fills_trace = 1, 1, "none", False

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
    "remended": Remended(),
    "halved": Halved(),
    "outline": Outline(),
    "guided": Guided(),
    "unguided": Unguided(),
    "window": Window(),
    "dual": Dual(),
    "attenuation": Attenuation(),
}
