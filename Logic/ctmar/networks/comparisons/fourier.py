"""The spectral path of a fast Fourier convolution (Chi et al. 2020), which FredNet and ProCT share."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor, nn


class Spectral(nn.Module):
    """A 1×1 convolution of the spectrum, which reaches the whole image."""

    def __init__(self, width: int, norm: Callable[[int], nn.Module], bias: bool) -> None:
        super().__init__()
        half = width // 2
        self.narrow = nn.Sequential(nn.Conv2d(width, half, 1, bias=False), norm(half), nn.ReLU())
        self.mix = nn.Sequential(nn.Conv2d(2 * half, 2 * half, 1, bias=bias), norm(2 * half), nn.ReLU())
        self.widen = nn.Conv2d(half, width, 1, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        x = self.narrow(x)
        # Half precision has no FFT of most sizes, and the spectrum's mean can overflow it.
        with torch.autocast(x.device.type, enabled=False):
            spectrum = torch.fft.rfft2(x.float(), norm="ortho")
            parts = self.mix(torch.stack([spectrum.real, spectrum.imag], 2).flatten(1, 2))
            mixed = torch.fft.irfft2(torch.complex(parts[:, 0::2], parts[:, 1::2]), x.shape[2:], norm="ortho")
        return self.widen(x + mixed)
