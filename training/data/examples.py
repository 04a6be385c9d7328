"""A case as one model is trained on it: that model's input planes, and the targets."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ctmar.filters import artifact_size, shrink
from ctmar.metal.proposals import PROPOSED_HU
from ctmar.metal.trace import trace_of
from ctmar.networks.inputs import Masks, as_slices, first_pass_planes, planes_for
from ctmar.networks.model import Model
from ctmar.planes import PLANE_COUNT, Planes, describe
from ctmar.planes.guidance import grid_step
from ctmar.planes.remending import halved
from ctmar.result import FULL_ATTENTION_HU
from ctmar.volume.field import bounds
from training.simulator.slices import Pair

EXAMPLE_PLANES = PLANE_COUNT + 4
AIR_WEIGHT = 0.25
_UNDER_METAL_WEIGHT = 0.2
_EDGE_SHARE = 0.25  # From this share of metal up, a pixel's true value is not that of tissue.


class Batch(NamedTuple):
    """Named views of examples stacked as (B, EXAMPLE_PLANES, H, W)."""

    stack: Tensor
    clean: Tensor
    attention: Tensor
    outline: Tensor
    """The implants' true share, and -1 in what only looks like metal."""
    weight: Tensor
    """How much each pixel counts: 0 in metal and padding, less in air than in the body."""

    @classmethod
    def of(cls, examples: Tensor) -> Batch:
        return cls(*examples.split([PLANE_COUNT, 1, 1, 1, 1], 1))


@torch.no_grad()
def example_of(pair: Pair, model: Model, device: torch.device) -> Tensor | None:
    """(H, W, EXAMPLE_PLANES) in half precision, or None if the case has nothing to teach this model."""
    batch = _for_outline(pair, device) if model.spec.scaling == "outline" else _for_correction(pair, model, device)
    return None if batch is None else torch.cat(batch, 1)[0].clamp(-6e4, 6e4).permute(1, 2, 0).half()


def _image(values: np.ndarray, device: torch.device) -> Tensor:
    return torch.from_numpy(np.ascontiguousarray(values)).to(device, torch.float32)[None, None]


def _for_correction(pair: Pair, model: Model, device: torch.device) -> Batch | None:
    if not pair.metal.any():
        return None
    hu, trace = as_slices(pair.corrupted[None], ~pair.field[None], device), trace_of(pair.corrupted, pair.metal)
    clean, field = _image(pair.clean, device), _image(pair.field, device)
    hidden = trace
    if model.scaling.fills_trace:
        hidden = pair.metal
        if pair.outline is not None:
            hidden = hidden | ((pair.outline > _EDGE_SHARE) & (pair.clean < pair.corrupted / 2))
    attention = (artifact_size(hu - clean, _image(trace, device)) / FULL_ATTENTION_HU).clamp_max(1)
    weight = field * torch.where(clean > -950, 1.0, AIR_WEIGHT)
    if model.scaling.guidance != "halved":
        stack = planes_for(model, hu, Masks.of(trace[None], pair.metal[None], device))
        return Batch(stack, clean, attention, torch.zeros_like(hu), weight * _image(~hidden, device))
    # The first pass is projected whole, so it must give plausible tissue under the metal too.
    weight = weight * (1 - (1 - _UNDER_METAL_WEIGHT) * _image(hidden, device))
    stack = first_pass_planes(*halved(hu, _image(trace, device) > 0, _image(pair.metal, device)))
    return Batch(stack, *(shrink(image, 2 * grid_step(hu)) for image in (clean, attention, 0 * hu, weight)))


def _for_outline(pair: Pair, device: torch.device) -> Batch | None:
    if pair.outline is None or pair.agent is None:
        return None
    # Crops are drawn near these: the implants and whatever else would be proposed.
    places = (pair.outline >= 0.5) | (pair.corrupted >= PROPOSED_HU)
    if not places.any():
        return None
    box = bounds(places, 64)
    hu = as_slices(pair.corrupted[box][None], ~pair.field[box][None], device)
    stack = describe(hu, np.ascontiguousarray(places[box])[None], guided=False, graphs=False)
    outline = _image(np.where(pair.agent & (pair.outline < 0.5), -1, pair.outline)[box], device)
    return Batch(stack, Planes.of(stack).hu, 0 * hu, outline, torch.ones_like(hu))
