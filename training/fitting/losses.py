"""Loss terms, each one number per sample. A recipe weighs them."""

from __future__ import annotations

from collections.abc import Callable, Mapping

import torch
from torch import Tensor
from torch.nn import functional

from ctmar.errors import MarError
from ctmar.metal.proposals import FAINT_HU
from ctmar.networks.model import Prediction
from ctmar.networks.scalings import WATER_PER_CM
from ctmar.planes import Planes
from training.data.examples import Batch
from training.data.twins import CROPS_PER_TWIN
from training.fitting.perceptual import lpips_network
from training.fitting.team import team_mean

BONE_HU = 250.0
_FAINT_CONTRAST_HU = 20.0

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


def uncertainty(prediction: Prediction, batch: Batch) -> Tensor:
    """The likelihood of the error under a Laplace distribution of the stated size. It does not move the correction."""
    assert prediction.second is not None
    return _mean(
        (_error(prediction, batch).detach().abs() + 0.5) / prediction.second + prediction.second.log(), batch.weight
    )


def grain(prediction: Prediction, batch: Batch) -> Tensor:
    """How far the local strength of the finest detail is from the truth's. Without it, mended tissue turns to wax."""
    images = torch.cat([batch.clean + _error(prediction, batch), batch.clean], 1)
    detail = (images[..., 1:-1, 1:-1] - _soften(images)).square()
    found, true = torch.sqrt(functional.avg_pool2d(detail, 6) + 1).split(1, 1)
    return _mean((found - true).abs(), functional.avg_pool2d(batch.weight[..., 1:-1, 1:-1], 6))


def response(prediction: Prediction, batch: Batch) -> Tensor:
    """For each twin, the share of its added findings' contrast that the correction does not pass on.

    The artifacts cancel between twins. They drown a faint lesion in every other term, which is content to erase it.
    """
    twins = len(batch.clean) // (CROPS_PER_TWIN + 1)
    added, lost = (_soften(image[-twins:] - image[:twins]).abs() for image in (batch.clean, _error(prediction, batch)))
    weight = torch.minimum(batch.weight[-twins:], batch.weight[:twins])[..., 1:-1, 1:-1]
    return _mean(lost / (added + _FAINT_CONTRAST_HU), weight * added / (added + _FAINT_CONTRAST_HU))


def outline(prediction: Prediction, batch: Batch) -> Tensor:
    """Each pixel's share of metal, the overlap of the whole outline, and which bright things are metal."""
    assert prediction.second is not None
    logits, true, hu = prediction.hu, batch.outline.clamp_min(0), batch.clean
    known, solid = batch.weight * (batch.outline >= 0), (true >= 0.5).float()
    bright = torch.maximum((hu >= FAINT_HU).float(), solid)
    # Dividing by the bright area makes a wire count as much as a hip.
    area = (bright * batch.weight).sum((1, 2, 3)).clamp_min(40)
    pixels = (functional.binary_cross_entropy_with_logits(logits, true, reduction="none") * known).sum((1, 2, 3)) / area
    found = torch.sigmoid(2 * logits) * known
    mismatch = (found + solid - 2 * found * solid).sum((1, 2, 3)) / ((found + solid).sum((1, 2, 3)) + 10)
    beside = functional.max_pool2d(solid, 7, 1, 3)
    kinds = functional.binary_cross_entropy_with_logits(prediction.second, beside, reduction="none")
    return pixels + mismatch + 0.7 * (kinds * bright * batch.weight).sum((1, 2, 3)) / area


def attention(prediction: Prediction, batch: Batch) -> Tensor:
    """Distance from the true size of the artifact. Overshooting a saturated target costs nothing."""
    assert prediction.attention is not None
    predicted = torch.where(batch.attention >= 1, prediction.attention.clamp_max(1), prediction.attention)
    return _mean(torch.sqrt((predicted - batch.attention) ** 2 + 1e-3), batch.weight)


def _normalised(images: Tensor) -> Tensor:
    low, high = images.amin((2, 3), keepdim=True), images.amax((2, 3), keepdim=True)
    return (images - low) / (high - low + 1e-8)


def _quartered(prediction: Prediction, batch: Batch) -> tuple[Tensor, Tensor, Tensor]:
    """Attention and density at a quarter size, and weights that average over the samples with several implants."""
    assert prediction.attention is not None
    density = Planes.of(batch.stack).geometry.density
    predicted, target = (_normalised(functional.avg_pool2d(image, 4)) for image in (prediction.attention, density))
    eligible = (target.amax((1, 2, 3)) > 0).float()
    return predicted, target, eligible / team_mean(eligible.mean()).clamp_min(1e-6)


def alignment(prediction: Prediction, batch: Batch) -> Tensor:
    """GraphMAR's: the squared distance of the attention from the density graph."""
    predicted, target, weight = _quartered(prediction, batch)
    return ((predicted - target) ** 2).mean((1, 2, 3)) * weight


def alignment_kl(prediction: Prediction, batch: Batch) -> Tensor:
    """Its ablation: the same two maps as distributions over the pixels, and their Kullback-Leibler divergence."""
    *maps, weight = _quartered(prediction, batch)
    predicted, target = (functional.normalize(image.flatten(1) + 1e-6, 1) for image in maps)
    return (target * (target.log() - predicted.log())).sum(1) * weight


def _scanned(batch: Batch) -> Tensor:
    """The papers' losses count every pixel of the scan alike, those under the metal too."""
    return ((batch.weight > 0) | Planes.of(batch.stack).metal).float()


def l1(prediction: Prediction, batch: Batch) -> Tensor:
    """GraphMAR's, with -1024 to 3072 HU as 0 to 1."""
    return _mean((prediction.hu - batch.clean.clamp(-1024, 3072)).abs() / 4096, _scanned(batch))


def intermediate(prediction: Prediction, batch: Batch) -> Tensor:
    """DuDoNet++'s: the same for the slice that its sinogram network gives, outside the metal."""
    assert prediction.second is not None
    return _mean((prediction.second - batch.clean).abs() / 4096, (batch.weight > 0).float())


def pseudo_huber(prediction: Prediction, batch: Batch) -> Tensor:
    """MARMamba's, for each pixel's error in attenuation, as in the released code."""
    error = (prediction.hu - batch.clean) * (WATER_PER_CM / 1000)
    return _mean(torch.sqrt(error * error + 0.03**2) - 0.03, _scanned(batch))


def lpips(prediction: Prediction, batch: Batch) -> Tensor:
    """MARMamba's. The released code passes attenuation as it is, not mapped to the range that LPIPS expects."""
    output = torch.where(_scanned(batch) > 0, prediction.hu, batch.clean)
    images = (WATER_PER_CM * (1 + hu / 1000).expand(-1, 3, -1, -1) for hu in (output, batch.clean))
    return lpips_network(output.device)(*images).flatten()


TERMS: dict[str, Term] = {
    term.__name__: term
    for term in (
        restoration,
        uncertainty,
        grain,
        response,
        outline,
        attention,
        alignment,
        alignment_kl,
        l1,
        intermediate,
        pseudo_huber,
        lpips,
    )
}


def check_terms(weights: Mapping[str, float], scaling: str, device: torch.device) -> None:
    """Refuse, before any case is read, a loss that cannot be computed."""
    for name in weights.keys() - TERMS.keys():
        raise MarError(f"There is no loss term {name!r}. Choose from {', '.join(TERMS)}.")
    if "intermediate" in weights and scaling != "dual":
        raise MarError("Only DuDoNet++ has an intermediate slice. Set loss.intermediate = 0.")
    if ("outline" in weights) != (scaling == "outline"):
        raise MarError("The loss term `outline` and the scaling of that name go together. Use both or neither.")
    if "lpips" in weights:
        lpips_network(device)


def total_loss(weights: Mapping[str, float], prediction: Prediction, batch: Batch) -> Tensor:
    return torch.stack([weight * TERMS[name](prediction, batch).mean() for name, weight in weights.items()]).sum()


def body_rmse(prediction: Prediction, batch: Batch) -> Tensor:
    return torch.sqrt(_mean(_error(prediction, batch) ** 2, (batch.weight > 0.5).float()))


def outline_mismatch(prediction: Prediction, batch: Batch) -> Tensor:
    assert prediction.second is not None
    found, true = (
        (prediction.hu > 0) & (prediction.second > 0) & (batch.weight > 0),
        batch.outline * batch.weight >= 0.5,
    )
    return 100 * (found ^ true).sum((1, 2, 3)) / (found.sum((1, 2, 3)) + true.sum((1, 2, 3))).clamp_min(20)


def validation_measures(scaling: str) -> dict[str, Term]:
    """The one named "loss" chooses the best weights, whatever a recipe trains with."""
    if scaling == "outline":
        return {"loss": outline, "mismatch": outline_mismatch}
    return {"loss": restoration, "rmse": body_rmse}
