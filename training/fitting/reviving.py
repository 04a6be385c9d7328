"""Giving a U-Net back the units whose ReLUs never open. They get no gradient, so training alone cannot."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from ctmar.networks.model import Model
from ctmar.networks.unet import Residual

_LEAST_OPEN = 1e-3  # Units that serve only beside the metal are rare too, but not this rare.


@torch.no_grad()
def revive(model: Model, stack: Tensor) -> None:
    """Draw new weights for the units that are dead on these crops. The output stays as it is, but for their share."""
    inputs: dict[nn.Module, Tensor] = {}
    blocks = [layer for layer in model.modules() if isinstance(layer, Residual)]
    hooks = [block.register_forward_pre_hook(lambda block, given: inputs.update({block: given[0]})) for block in blocks]
    model(stack)
    for hook in hooks:
        hook.remove()
    for block in blocks:
        first, x = block.first, inputs[block]
        assert first.bias is not None
        dead = (first(x) > 0).float().mean((0, 2, 3)) < _LEAST_OPEN
        fresh = torch.randn_like(first.weight[dead]) / first.weight[0].numel() ** 0.5
        # This bias opens each about half of the time.
        first.weight[dead], first.bias[dead] = fresh, -fresh.sum((2, 3)) @ x.mean((0, 2, 3))
        block.second.weight[:, dead] = 0
