"""The image-based measures of the AAPM CT-MAR challenge. Its regions were placed by hand; these are placed by rule."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np
from scipy import ndimage
from skimage.metrics import structural_similarity

from ctmar.volume.body import body_mask
from training.data.datasets import Sample
from training.evaluation.methods import Method
from training.evaluation.protocols import Protocol, Scores

BONE_HU = 150
METAL_MARGIN_HU = 250
BLURS = (0, 0.4, 0.5, 0.75, 1)
"""The Gaussian blurs of the truth that score 0 to 4 for sharpness."""
NOISE_RADIUS = 8
NEAR_PIXELS = 10
STREAK_PIXELS = (10, 40)


class AAPMProtocol(Protocol):
    """Each measure, and its score from 0 (as the truth) through 2 (as NMAR) to 4 (as the uncorrected slice)."""

    bare = False
    decimals: Mapping[str, int] = {"SSIM": 4, "Bone Dice": 3, "Metal Dice": 3}

    def __init__(self, nmar: Method) -> None:
        self.nmar = nmar

    def score(self, sample: Sample, outputs: Mapping[str, np.ndarray]) -> dict[str, Scores]:
        regions = Regions(sample)
        truth = regions.measure(np.where(sample.metal, regions.metal_hu + 1, sample.clean))
        anchors = regions.measure(self.nmar(sample)), regions.measure(sample.corrupted)
        blurred = [regions.sharpness(ndimage.gaussian_filter(sample.clean, sigma)) for sigma in BLURS]

        def graded(measures: Scores) -> Scores:
            def grade(*names: str) -> float:
                return float(np.mean([_between(*(abs(m[n] - truth[n]) for m in (measures, *anchors))) for n in names]))

            scores = {
                "CT number": grade("RMSE, HU"),
                "noise": float(np.clip(4 * (measures["Noise, HU"] / max(truth["Noise, HU"], 1e-6) - 1), 0, 4)),
                "sharpness": float(np.interp(-measures["Sharpness"], np.negative(blurred), range(5))),
                "streaks": grade("Streak amplitude, HU"),
                "overall integrity": grade("SSIM"),
                "bone": grade("Bone volume change, %", "Bone Dice"),
                "metal": grade("Metal volume change, %", "Metal Dice"),
            }
            scores["mean"] = float(np.nanmean(list(scores.values())))
            return measures | {f"Score, {name}": score for name, score in scores.items()}

        return {name: graded(regions.measure(output)) for name, output in outputs.items()}


def _between(error: float, nmar: float, uncorrected: float) -> float:
    if 0 < nmar < uncorrected:
        return float(np.interp(error, (0, nmar, uncorrected), (0, 2, 4)))
    return float(np.minimum(4, 4 * error / max(uncorrected, 1e-9)))  # NMAR did no good here, so it marks nothing.


class Regions:
    """Where each measure looks. They depend on the case alone, so all methods get the same ones."""

    def __init__(self, sample: Sample) -> None:
        self.clean, self.metal = clean, metal = sample.clean, sample.metal
        distance = ndimage.distance_transform_edt(~metal)
        self.body = body_mask(clean) & ~metal
        self.near = distance <= NEAR_PIXELS
        self.metal_hu = clean[self.near & ~metal].max() + METAL_MARGIN_HU
        # A ring around the metal lies across all its streaks.
        self.ring = self.body & (distance > STREAK_PIXELS[0]) & (distance <= STREAK_PIXELS[1])

        smooth, away = ndimage.gaussian_filter(clean, 1.5), self.body & ~self.near
        tissue = away & (ndimage.minimum_filter(smooth, 7) > -200)
        slope = np.hypot(*np.gradient(smooth))
        self.edges = tissue & (slope >= np.percentile(slope[tissue], 90)) if tissue.any() else tissue

        size = 2 * NOISE_RADIUS + 1
        spread = ndimage.maximum_filter(smooth, size) - ndimage.minimum_filter(smooth, size)
        artifact = ndimage.uniform_filter(np.abs(sample.corrupted - clean), size)
        soft = ndimage.minimum_filter(away & (np.abs(smooth) < 200), size, mode="constant")
        row, column = np.unravel_index(np.where(soft, spread + artifact, np.inf).argmin(), clean.shape)
        rows, columns = np.indices(clean.shape)
        self.quiet = (np.hypot(rows - row, columns - column) <= NOISE_RADIUS) & soft.any()

    def sharpness(self, hu: np.ndarray) -> float:
        gradient = np.hypot(ndimage.sobel(hu, 0), ndimage.sobel(hu, 1))
        return float(np.percentile(gradient[self.edges], 90)) if self.edges.any() else np.nan

    def measure(self, hu: np.ndarray) -> Scores:
        """A measure whose region is empty in this case is NaN, and is left out of the table's mean."""
        error = hu - self.clean
        streaks = np.sort(error[self.ring])
        extreme = max(1, len(streaks) // 20)
        _, similarity = structural_similarity(
            self.clean, np.where(self.metal, self.clean, hu), data_range=5000, full=True
        )
        return {
            "RMSE, HU": float(np.sqrt(np.mean(error[self.body] ** 2))),
            "Noise, HU": float(hu[self.quiet].std()) if self.quiet.any() else np.nan,
            "Sharpness": self.sharpness(hu),
            "Streak amplitude, HU": float(streaks[-extreme:].mean() - streaks[:extreme].mean())
            if len(streaks)
            else np.nan,
            "SSIM": float(similarity[self.body].mean()),
            **_overlap("Bone", (hu > BONE_HU) & self.body, (self.clean > BONE_HU) & self.body),
            **_overlap("Metal", (hu > self.metal_hu) & self.near, self.metal),
        }


def _overlap(name: str, found: np.ndarray, true: np.ndarray) -> Scores:
    size = true.sum() or np.nan
    return {
        f"{name} volume change, %": 100 * abs(found.sum() - size) / size,
        f"{name} Dice": 2 * (found & true).sum() / (found.sum() + size),
    }
