"""Linear layers, depthwise convolutions and norms for few channels and very many pixels, channels last.

The first axis of every argument counts independent layers that share one launch. The usual kernels leave most of a
GPU idle on such shapes, above all for the weights' gradients, so Triton kernels take over where they work.
"""

from __future__ import annotations

from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from ctmar.kernels.gpu import triton_passes
from ctmar.kernels.scan.trust import constant_when_compiled, require_agreement

_WIDEST = 128


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """(groups, ..., inputs) through weights (groups, outputs, inputs) and biases (groups, outputs)."""
    if uses_triton(x.device, weight.dtype) and max(weight.shape[1:]) <= _WIDEST:
        from ctmar.kernels.mamba import on_triton

        x = _autocast(x)
        # Full precision is for inference, where cuBLAS does well enough and needs less shared memory.
        if x.dtype != torch.float32:
            return on_triton.linear(x, weight, bias)
    return plain_linear(x, weight, bias)


def depthwise(x: Tensor, weight: Tensor, bias: Tensor, left: int) -> Tensor:
    """(groups, batch, height, width, channels) through weights (groups, channels, rows, columns), padded with zeros.

    The window is centred vertically and reaches `left` pixels to the left.
    """
    if uses_triton(x.device, weight.dtype):
        from ctmar.kernels.mamba import on_triton

        return on_triton.depthwise(x, weight, bias, left)
    return plain_depthwise(x, weight, bias, left)


def norm(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """The layer norm of (groups, ..., channels), with weights and biases (groups, channels)."""
    # Training leaves it to torch.compile, which fuses it with its neighbours.
    if not torch.is_grad_enabled() and uses_triton(x.device, weight.dtype):
        from ctmar.kernels.mamba import on_triton

        return on_triton.norm(x, weight, bias)
    return plain_norm(x, weight, bias)


def plain_norm(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    if len(x) == 1:
        return F.layer_norm(x, x.shape[-1:], weight.squeeze(0), bias.squeeze(0))
    shape = (len(x), *[1] * (x.ndim - 2), -1)
    return F.layer_norm(x, x.shape[-1:]) * weight.view(shape) + bias.view(shape)


def plain_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    rows = x.flatten(1, -2)
    result = rows @ weight.mT if bias is None else torch.baddbmm(bias[:, None], rows, weight.mT)
    return result.unflatten(1, x.shape[1:-1])


def plain_depthwise(x: Tensor, weight: Tensor, bias: Tensor, left: int) -> Tensor:
    _, channels, rows, columns = weight.shape
    images = F.pad(x, (0, 0, left, columns - 1 - left)).permute(0, 1, 4, 2, 3)
    results = [
        F.conv2d(image, taps[:, None], offset, padding=(rows // 2, 0), groups=channels).permute(0, 2, 3, 1)
        for image, taps, offset in zip(images, weight, bias)
    ]
    return torch.stack(results)


@constant_when_compiled
def uses_triton(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether layers with weights of this type run on the Triton kernels."""
    return dtype == torch.float32 and triton_passes(check_triton, device)


def check_triton(device: torch.device) -> None:
    """Raise unless the Triton kernels agree with plain torch, on small whole numbers that every type holds exactly."""
    from ctmar.kernels.mamba import on_triton

    seeded = torch.Generator().manual_seed(0)

    def whole(*shape: int) -> Tensor:
        return torch.randint(-3, 4, shape, generator=seeded).float().to(device)

    x, bias = whole(2, 2, 11, 19, 12), whole(2, 12)
    require_agreement(
        "the linear layer",
        lambda x, *layer: on_triton.linear(x.half(), *layer),
        lambda *tensors: plain_linear(*(tensor.double() for tensor in tensors)).half(),
        [x, whole(2, 12, 12), bias],
    )
    require_agreement(
        "the depthwise convolution",
        partial(on_triton.depthwise, left=1),
        lambda x, weight, bias: plain_depthwise(x.double(), weight.double(), bias.double(), left=1),
        [x, whole(2, 12, 3, 3), bias],
    )
    require_agreement("the norm", torch.no_grad()(on_triton.norm), torch.no_grad()(plain_norm), [x, whole(2, 12), bias])


def _autocast(x: Tensor) -> Tensor:
    return x.to(torch.get_autocast_dtype(x.device.type)) if torch.is_autocast_enabled(x.device.type) else x
