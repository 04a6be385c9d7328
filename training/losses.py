"""Loss terms, each one number per sample. A recipe weighs them."""

from __future__ import annotations

from collections.abc import Callable, Mapping

import torch
from torch import Tensor
from torch.nn import functional

from ctmar.model import Prediction
from ctmar.planes import Planes
from training.cases import Batch

BONE_HU = 250.0

Term = Callable[[Prediction, Batch], Tensor]


def _mean(values: Tensor, weight: Tensor) -> Tensor:
    return (values * weight).sum((1, 2, 3)) / weight.sum((1, 2, 3)).clamp_min(100)


def _error(prediction: Prediction, batch: Batch) -> Tensor:
    return torch.where(batch.weight > 0, prediction.hu - batch.clean, 0)


def _soften(images: Tensor) -> Tensor:
    """A 3 x 3 binomial blur, without the border."""
    images = images[..., :-2, :] + 2 * images[..., 1:-1, :] + images[..., 2:, :]
    return (images[..., :-2] + 2 * images[..., 1:-1] + images[..., 2:]) / 16


def restoration(prediction: Prediction, batch: Batch) -> Tensor:
    """Absolute, squared, low-contrast and bone errors, under a root so that severe cases do not drown mild ones."""
    error, weight = _error(prediction, batch), batch.weight
    absolute = _mean(torch.sqrt(error * error + 4) - 2, weight)
    root_mean_square = torch.sqrt(_mean(error * error, weight) + 1)
    # Noise hides faint bands and lesions from a per-pixel loss, but not from a reader.
    broad = _mean(functional.avg_pool2d(error, 8).abs(), functional.avg_pool2d(weight, 8))
    clean = _soften(batch.clean)
    found, true = (torch.sigmoid((image - BONE_HU) / 60) for image in (clean + _soften(error), clean))
    bone = _mean((found - true).abs(), weight[..., 1:-1, 1:-1])
    return torch.sqrt(absolute + 0.35 * root_mean_square + 0.5 * broad + 600 * bone + 2)


def attention(prediction: Prediction, batch: Batch) -> Tensor:
    """Distance from the true size of the artifact. Overshooting a saturated target costs nothing."""
    assert prediction.attention is not None
    predicted = torch.where(batch.attention >= 1, prediction.attention.clamp_max(1), prediction.attention)
    return _mean(torch.sqrt((predicted - batch.attention) ** 2 + 1e-3), batch.weight)


def _normalised(images: Tensor) -> Tensor:
    low, high = images.amin((2, 3), keepdim=True), images.amax((2, 3), keepdim=True)
    return (images - low) / (high - low + 1e-8)


def alignment(prediction: Prediction, batch: Batch) -> Tensor:
    """GraphMAR's: attention against the density graph, at a quarter size, over samples with several implants."""
    assert prediction.attention is not None
    density = Planes.of(batch.stack).geometry.density
    predicted, target = (_normalised(functional.avg_pool2d(image, 4)) for image in (prediction.attention, density))
    eligible = (target.amax((1, 2, 3)) > 0).float()
    return ((predicted - target) ** 2).mean((1, 2, 3)) * eligible / eligible.mean().clamp_min(1e-6)


TERMS: dict[str, Term] = {term.__name__: term for term in (restoration, attention, alignment)}


def total_loss(weights: Mapping[str, float], prediction: Prediction, batch: Batch) -> Tensor:
    return torch.stack([weight * TERMS[name](prediction, batch).mean() for name, weight in weights.items()]).sum()


def body_rmse(prediction: Prediction, batch: Batch) -> Tensor:
    return torch.sqrt(_mean(_error(prediction, batch) ** 2, (batch.weight == 1).float()))
