"""SOAP (Vyas et al. 2024): Adam along the principal axes of each layer's gradients.

A kernel's outputs, inputs and taps each have their own axes, which keeps the matrices small enough for a CPU.
"""

from __future__ import annotations

from collections.abc import Iterable

import torch
from torch import Tensor, nn

_MOMENTUM = 0.95
_MEMORY = 0.99
_REALIGN_STEPS = 32


class Soap(torch.optim.Optimizer):
    """The weights of a group have one shape, and are handled as a batch. Call `realign` after each step."""

    def __init__(self, groups: list[list[nn.Parameter]], rate: Tensor, weight_decay: float) -> None:
        super().__init__([{"params": group} for group in groups], {"lr": rate, "weight_decay": weight_decay, "age": 0})

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for group in self.param_groups:
            parameters = group["params"]
            weights = torch.stack(parameters)
            gradient = torch.stack([parameter.grad for parameter in parameters]).reshape(*weights.shape[:3], -1)
            state = self.state[parameters[0]]
            if not state:
                state.update(_first_state(gradient))
            for side, scatter in enumerate(state["scatters"], 1):
                rows = gradient.movedim(side, 1).flatten(2)
                scatter.baddbmm_(rows, rows.mT, beta=_MEMORY, alpha=1 - _MEMORY)
            gradient = _along(gradient, state["axes"])
            momentum = state["momentum"].lerp_(gradient, 1 - _MOMENTUM)
            power = state["power"].lerp_(gradient.square(), 1 - _MEMORY)
            filled = state["filled"].mul_(_MEMORY).add_(1 - _MEMORY)
            change = _along(momentum / (power / filled).sqrt_().add_(1e-12), (axes.mT for axes in state["axes"]))
            weights -= group["lr"] * (change.reshape(weights.shape) + group["weight_decay"] * weights)
            torch._foreach_copy_(parameters, list(weights))

    @torch.no_grad()
    def realign(self) -> None:
        """Now and then, find the axes anew. It is no part of `step`, since a CUDA graph cannot hold it."""
        for group in self.param_groups:
            group["age"] += 1
            if group["age"] % _REALIGN_STEPS and group["age"].bit_count() > 1:
                continue
            state = self.state[group["params"][0]]
            turns = []
            for axes, scatter in zip(state["axes"], state["scatters"]):
                new = _principal_axes(scatter)
                turns.append(axes.mT @ new)
                axes.copy_(new)
            state["momentum"].copy_(_along(state["momentum"], turns))
            state["power"].copy_(_along(state["power"], (turn.square() for turn in turns)))


def _first_state(gradient: Tensor) -> dict[str, Tensor | list[Tensor]]:
    count, *sides = gradient.shape
    return {
        "momentum": gradient.new_zeros(gradient.shape),
        "power": gradient.new_zeros(gradient.shape),
        "filled": gradient.new_zeros(()),
        "scatters": [gradient.new_zeros(count, side, side) for side in sides],
        "axes": [torch.eye(side).to(gradient).repeat(count, 1, 1) for side in sides],
    }


def _principal_axes(scatter: Tensor) -> Tensor:
    # In float32, the solver can fail on the many zeros that closed ReLUs leave.
    return torch.linalg.eigh(scatter.double().nan_to_num(0, 0, 0)).eigenvectors.to(scatter.dtype)


def _along(values: Tensor, axes: Iterable[Tensor]) -> Tensor:
    """(count, outputs, inputs, taps) in other axes. Each product moves a side to the end; three restore the order."""
    for matrix in axes:
        count, first, second, third = values.shape
        values = (values.reshape(count, first, -1).mT @ matrix).view(count, second, third, first)
    return values
