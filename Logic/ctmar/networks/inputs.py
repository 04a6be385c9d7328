"""Preparing slices for a model: the one path for correcting, training and evaluating."""

from __future__ import annotations

from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ctmar.networks.model import Model
from ctmar.networks.weights import shipped_model
from ctmar.planes import Planes, stack_planes
from ctmar.planes.guidance import AIR_HU, guides
from ctmar.planes.remending import remended_guides

HU_RANGE = (-8000.0, 30000.0)


class Masks(NamedTuple):
    """Of slices (B, 1, H, W), on their device."""

    trace: Tensor
    implant: Tensor
    host_trace: np.ndarray
    """(B, H, W). Graphs are laid out on the host."""

    @classmethod
    def of(cls, trace: np.ndarray, implant: np.ndarray, device: torch.device) -> Masks:
        both = torch.from_numpy(np.stack([trace, implant], 1)).to(device)
        return cls(both[:, :1], both[:, 1:], trace)


def in_range(hu: Tensor, padding: Tensor) -> Tensor:
    """With air for padding, and values in the range that training showed."""
    return hu.clamp(*HU_RANGE).masked_fill_(padding, AIR_HU)


def as_slices(hu: np.ndarray, padding: np.ndarray, device: torch.device) -> Tensor:
    """(B, H, W) as (B, 1, H, W) on the device, and `in_range`."""
    both = torch.from_numpy(np.stack([hu, padding], 1, dtype=np.float32, casting="unsafe")).to(device)
    return in_range(both[:, :1], both[:, 1:] > 0)


def planes_for(model: Model, hu: Tensor, masks: Masks, precision: torch.dtype = torch.float32) -> Tensor:
    """The stack that `model` takes for slices (B, 1, H, W)."""
    trace, implant, changes = masks.trace, masks.trace, None
    if model.scaling.guidance == "remended":
        implant = masks.implant
        changes = remended_guides(hu, trace, implant, partial(_first_pass, precision))
    elif model.scaling.guidance == "classical":
        changes = guides(hu, trace)
    return stack_planes(hu, changes, trace, implant.float(), masks.host_trace if model.uses_graphs else None)


def first_pass_planes(hu: Tensor, trace: Tensor, implant: Tensor) -> Tensor:
    """The stack of the first pass, for what `halved` returns."""
    return stack_planes(hu, guides(hu, trace, fill=True), trace, implant)


def _first_pass(precision: torch.dtype, hu: Tensor, trace: Tensor, implant: Tensor) -> tuple[Tensor, Tensor]:
    stack = first_pass_planes(hu, trace, implant)
    with torch.no_grad():
        return shipped_model("first-pass", hu.device)(stack, precision).hu, Planes.of(stack).guides.coverage
