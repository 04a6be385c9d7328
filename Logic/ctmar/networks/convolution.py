"""The layer for `kernels.convolution`."""

from __future__ import annotations

from torch import Tensor, nn

from ctmar.kernels.convolution import convolve


class Conv3x3(nn.Conv2d):
    """`nn.Conv2d(inputs, outputs, 3, padding=1)`, which is faster on a CPU if `inputs` is a multiple of 16."""

    def __init__(self, inputs: int, outputs: int, bias: bool = True) -> None:
        super().__init__(inputs, outputs, 3, padding=1, bias=bias)

    def forward(self, x: Tensor, add: Tensor | None = None, relu: bool = False) -> Tensor:  # type: ignore[override]
        return convolve(x, self.weight, self.bias, add, relu)
