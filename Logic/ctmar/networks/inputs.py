"""Preparing slices for a model: the one path for correcting, training and evaluating."""

from __future__ import annotations

from functools import partial

import numpy as np
import torch
from torch import Tensor

from ctmar.networks.model import Model
from ctmar.networks.weights import shipped_model
from ctmar.planes import Planes, describe, stack_planes
from ctmar.planes.guidance import AIR_HU, guides
from ctmar.planes.remending import remended_guides

HU_RANGE = (-8000.0, 30000.0)


def as_slices(hu: np.ndarray, padding: np.ndarray, device: torch.device) -> Tensor:
    """(B, H, W) as (B, 1, H, W) on the device, with air for padding and values in the range that training showed."""
    values = np.where(padding, np.float32(AIR_HU), hu.clip(*HU_RANGE)).astype(np.float32)
    return torch.from_numpy(values).to(device)[:, None]


def planes_for(
    model: Model, hu: Tensor, trace: np.ndarray, implant: np.ndarray, precision: torch.dtype = torch.float32
) -> Tensor:
    """The stack that `model` takes for slices (B, 1, H, W), whose trace and implants are (B, H, W)."""
    if model.scaling.guidance != "remended":
        return describe(hu, trace, model.scaling.guidance == "classical", model.uses_graphs)
    masks = [torch.from_numpy(mask).to(hu.device)[:, None] for mask in (trace, implant)]
    changes = remended_guides(hu, masks[0], masks[1], partial(_first_pass, precision))
    return stack_planes(hu, changes, masks[0], masks[1].float(), trace if model.uses_graphs else None)


def first_pass_planes(hu: Tensor, trace: Tensor, implant: Tensor) -> Tensor:
    """The stack of the first pass, for what `halved` returns."""
    return stack_planes(hu, guides(hu, trace, fill=True), trace, implant)


def _first_pass(precision: torch.dtype, hu: Tensor, trace: Tensor, implant: Tensor) -> tuple[Tensor, Tensor]:
    stack = first_pass_planes(hu, trace, implant)
    with torch.no_grad():
        return shipped_model("first-pass", hu.device)(stack, precision).hu, Planes.of(stack).guides.coverage
