"""How each paper scores a slice, and groups slices by the size of their metal."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from skimage.metrics import mean_squared_error, peak_signal_noise_ratio, structural_similarity

from ctmar.networks.scalings import WATER_PER_CM
from training.data.datasets import Sample
from training.fitting.perceptual import lpips_network

WINDOWS = ((-1024, 3072), (-200, 300))
REGIONS = ("without metal", "with metal")
# Wang et al.'s settings, in place of scikit-image's.
GAUSSIAN_SSIM = {"gaussian_weights": True, "sigma": 1.5, "use_sample_covariance": False}

Scores = dict[str, float]


class Protocol:
    bare = True
    """Whether weight files run without the steps that the product puts around them."""
    decimals: Mapping[str, int] = {}
    """For each measure, by the start of its name; otherwise 2."""
    ceilings: Mapping[str, float] = {}
    """The values that the normalised gain takes as perfect."""

    def score(self, sample: Sample, outputs: Mapping[str, np.ndarray]) -> dict[str, Scores]:
        return {name: self._by_region(sample, output) for name, output in outputs.items()}

    def groups(self, areas: Sequence[int]) -> dict[str, np.ndarray]:
        """Which cases, given their metal's pixel counts, each row of the table averages."""
        return {}

    def measure(self, output: np.ndarray, clean: np.ndarray) -> Scores:
        raise NotImplementedError

    def _by_region(self, sample: Sample, output: np.ndarray) -> Scores:
        # As in the released code, metal that is left out still counts, as pixels of no error.
        images = [np.where(sample.metal, -1024, hu) for hu in (output, sample.clean)], (output, sample.clean)
        scores = zip(REGIONS, (self.measure(*pair) for pair in images))
        return {f"{name}, {region}": value for region, values in scores for name, value in values.items()}


def windowed(hu: np.ndarray, window: tuple[int, int]) -> np.ndarray:
    low, high = window
    return (hu.astype(np.float64).clip(low, high) - low) / (high - low)


def _psnr_and_ssim(output: np.ndarray, clean: np.ndarray, peak: float) -> tuple[float, float]:
    with np.errstate(divide="ignore"):
        psnr = peak_signal_noise_ratio(clean, output, data_range=peak)
    return psnr, structural_similarity(clean, output, data_range=peak, **GAUSSIAN_SSIM)


class GraphMARProtocol(Protocol):
    """The mean over two windows, in five groups from small metal to large."""

    ceilings: Mapping[str, float] = {"PSNR": 50.0, "SSIM": 100.0}

    def measure(self, output: np.ndarray, clean: np.ndarray) -> Scores:
        psnr, ssim = np.mean([_psnr_and_ssim(windowed(output, w), windowed(clean, w), 1) for w in WINDOWS], 0)
        return {"PSNR": psnr, "SSIM %": 100 * ssim}

    def groups(self, areas: Sequence[int]) -> dict[str, np.ndarray]:
        fifths = [sizes for sizes in np.array_split(np.unique(areas), 5) if len(sizes)]
        return {f"{sizes[0]}–{sizes[-1]} px": np.isin(areas, sizes) for sizes in fifths}


class MARMambaProtocol(Protocol):
    """On 8-bit pictures of attenuation from 0 to 1 per cm, as the released code saves them."""

    decimals: Mapping[str, int] = {"SSIM": 4, "LPIPS": 4}

    def __init__(self, lpips_device: torch.device | None) -> None:
        self.device, self.lpips = lpips_device, lpips_network(lpips_device) if lpips_device else None

    def measure(self, output: np.ndarray, clean: np.ndarray) -> Scores:
        greys = [
            np.floor(255 * WATER_PER_CM * (1 + hu / 1000.0) + 0.5).clip(0, 255).astype(float) for hu in (output, clean)
        ]
        # Video luma spans 219 levels but is given a peak of 255, which adds 1.32 dB.
        found, true = (16 + grey * (219 / 255) for grey in greys)
        psnr, ssim = _psnr_and_ssim(found, true, 255)
        scores = {"PSNR": psnr, "SSIM": ssim, "RMSE": mean_squared_error(*greys) ** 0.5}
        if self.lpips is not None:
            pictures = (torch.tensor(grey / 127.5 - 1, dtype=torch.float32, device=self.device) for grey in greys)
            scores["LPIPS"] = float(self.lpips(*(picture.expand(1, 3, -1, -1) for picture in pictures)))
        return scores

    def groups(self, areas: Sequence[int]) -> dict[str, np.ndarray]:
        classes = size_class(np.array(areas))
        return {name: classes == index for index, name in enumerate(("large", "medium", "small", "tiny"))}


def size_class(areas: np.ndarray) -> np.ndarray:
    """0 for large to 3 for tiny. The limits lie midway between the paper's groups of SynDeepLesion's test masks."""
    return np.digitize(areas, (666, 189, 82))
