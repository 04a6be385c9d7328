"""Optimisers whose steps can be replayed from a CUDA graph: their rates are tensors."""

from __future__ import annotations

import functools
from collections import defaultdict

import torch
from torch import Tensor, nn

from ctmar.networks.model import Model
from training.fitting.recipe import Optimiser
from training.fitting.soap import Soap


class Muon(torch.optim.Optimizer):
    """Momentum, orthogonalised for each weight matrix (Jordan et al. 2024), and scaled to AdamW's step size.

    torch's own takes no convolutions and handles one matrix at a time; here those of one shape are a batch.
    """

    def __init__(self, groups: list[list[nn.Parameter]], rate: Tensor, weight_decay: float, narrow: int = 0) -> None:
        self.narrow = narrow
        super().__init__([{"params": group} for group in groups], {"lr": rate, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for group in self.param_groups:
            parameters = group["params"]
            gradient = torch.stack([parameter.grad for parameter in parameters]).flatten(2)
            state = self.state[parameters[0]]
            if not state:
                state["momentum"] = torch.zeros_like(gradient)
            direction = _orthogonalised(gradient.lerp_(state["momentum"].lerp_(gradient, 0.05), 0.95))
            weights = torch.stack(parameters)
            slowing = min(1.0, self.narrow / min(weights.shape[1:3])) ** 1.5 if self.narrow else 1.0
            change = 0.2 * slowing * max(direction.shape[1:]) ** 0.5 * direction.reshape(weights.shape)
            weights -= group["lr"] * (change + group["weight_decay"] * weights)
            torch._foreach_copy_(parameters, list(weights))


def _orthogonalised(matrices: Tensor) -> Tensor:
    """Five Newton-Schulz steps, which bring every singular value near one."""
    tall = matrices.shape[1] > matrices.shape[2]
    x = matrices.mT if tall else matrices
    x = (x / (x.norm(dim=(1, 2), keepdim=True) + 1e-12)).to(torch.bfloat16 if x.is_cuda else x.dtype)
    identity = torch.eye(x.shape[1], dtype=x.dtype, device=x.device)
    # Steps can be chained on the small Gram matrix, which spares a CPU most of the work but needs float32.
    for chained in [1] * 5 if x.is_cuda else [5]:
        gram = x @ x.mT
        factors: list[Tensor] = []
        for _ in range(chained):
            if factors:
                gram = factors[-1] @ gram @ factors[-1]
            factors.append(torch.baddbmm(gram, gram, gram, beta=-4.775, alpha=2.0315).add_(identity, alpha=3.4445))
        x = functools.reduce(torch.bmm, reversed(factors)) @ x
    return (x.mT if tall else x).float()


def build_optimisers(model: Model, settings: Optimiser, rate: Tensor) -> list[torch.optim.Optimizer]:
    matrices = []
    if settings.name != "adamw":
        layers = [layer for layer in model.modules() if isinstance(layer, nn.Linear | nn.Conv2d | nn.ConvTranspose2d)]
        matrices = [
            layer.weight for layer in layers if layer is not model.network.head and min(layer.weight.shape[:2]) >= 4
        ]
    taken = {id(matrix) for matrix in matrices}
    others = [parameter for parameter in model.parameters() if id(parameter) not in taken]
    decay = 0.0 if matrices else settings.weight_decay
    on_gpu = rate.is_cuda
    adam = torch.optim.AdamW(others, rate, settings.betas, weight_decay=decay, fused=on_gpu, capturable=on_gpu)
    if not matrices:
        return [adam]
    by_shape = defaultdict(list)
    for matrix in matrices:
        by_shape[matrix.shape].append(matrix)
    groups: list = list(by_shape.values())
    if settings.name == "soap":
        return [adam, Soap(groups, rate, settings.weight_decay)]
    return [adam, Muon(groups, rate, settings.weight_decay, settings.narrow)]
