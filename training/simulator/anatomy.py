"""Metal-free slices: reading them, and drawing varied views of them."""

from __future__ import annotations

import math
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from scipy import ndimage
from torch.nn import functional

from ctmar.errors import MarError
from ctmar.volume.field import find_padding
from training.data.volumes import StoredScan, find_volumes
from training.simulator.chance import Chance
from training.simulator.settings import Settings

MOST_SLICES = 64  # Per volume: neighbouring thin slices add memory and little variety.
OVERVIEW = 160
METAL_HU = 2900  # Enamel and dense bone stay below it, so a slice that reaches it is not used.


@dataclass(frozen=True)
class Source:
    hu: np.ndarray
    pixel_mm: float
    weight: float
    area_cm2: float
    bone_share: float
    lung_share: float


def read_sources(clean: Path | list[StoredScan]) -> list[Source]:
    """The slices of the given volumes, or of all below a folder, less those with metal or without a body."""
    sources = []
    for stored in find_volumes(clean) if isinstance(clean, Path) else clean:
        volume, (*_, row_mm, pixel_mm) = stored.read()
        if not math.isclose(row_mm, pixel_mm, rel_tol=0.05):  # A coronal or sagittal reformat.
            continue
        volume = volume[:: math.ceil(len(volume) / MOST_SLICES)]
        for hu in volume:
            body = np.count_nonzero(hu > -500)
            if body > 1000 and np.count_nonzero(hu >= METAL_HU) < 3:
                tissue = np.where(find_padding(hu), -1000, hu).clip(-1024, 3071).astype(np.int16)
                shares = (np.count_nonzero(part) / body for part in (hu > 250, (hu > -920) & (hu < -650)))
                sources.append(Source(tissue, pixel_mm, len(volume) ** -0.4, body * pixel_mm**2 / 100, *shares))
    if not sources:
        where = clean if isinstance(clean, Path) else "A part of the scans"
        raise MarError(f"{where} holds no metal-free CT slices. Give DICOM, NIfTI, NRRD or MetaImage volumes in HU.")
    return sources


@dataclass
class Anatomy:
    """A square slice, and the whole body that the X-rays cross, which may reach past it."""

    hu: np.ndarray
    pixel_mm: float
    overview: np.ndarray
    overview_mm: float
    """The overview's pixel size. It has the same centre as the slice."""
    field: np.ndarray
    """Inside the reconstructed field of view."""

    def grid(self) -> tuple[np.ndarray, np.ndarray]:
        """y and x of the pixels in mm from the centre, as a column and a row."""
        y, x = ((np.arange(size, dtype=np.float32) - (size - 1) / 2) * self.pixel_mm for size in self.hu.shape)
        return y[:, None], x[None]


def pick_source(sources: list[Source], scene: str, chance: Chance) -> Source:
    """Favour bony slices, whole bodies for spines and hips, heads for teeth, and chests for iodine."""
    weights = np.array([source.weight * min(0.03 + source.bone_share, 0.15) for source in sources])
    area = np.array([source.area_cm2 for source in sources])
    whole = np.array([min(source.hu.shape) >= 400 for source in sources])
    if scene in ("dental", "teeth"):
        weights *= np.where(whole & (area < 330), 12, 1)
    elif scene in ("spine", "hip"):
        weights *= np.where(whole, np.where(area < 330, 2.5, 6), 1)
    elif scene == "iodine":
        weights *= np.where(whole & np.array([source.lung_share > 0.12 for source in sources]), 12, 1)
    elif scene == "bare":
        weights *= np.array([source.bone_share for source in sources]) * np.where(whole, 2.5, 1)
    else:
        weights *= np.where(whole, 2.5, 1) * np.where(whole & (area < 330), 2, 1)
    return sources[chance.index(weights)]


def draw_anatomy(source: Source, scene: str, settings: Settings, chance: Chance, cone_beam: bool = False) -> Anatomy:
    size = chance.pick(settings.sizes)
    height, width = source.hu.shape
    body = np.argwhere(source.hu[::4, ::4] > -300) * 4
    middle = np.median(body, 0) - [(height - 1) / 2, (width - 1) / 2]
    augment = chance.happens(settings.augment)
    small = chance.happens(0.6 if cone_beam else settings.small_field)
    if small:
        pixel_mm = (chance.uniform(50, 170) if cone_beam else chance.uniform(110, 260)) / size
        centre = _bone_near_midline(source.hu, chance) if scene in ("spine", "blobs") else middle
        centre = centre + chance.normal(0, 0.1 * size * pixel_mm / source.pixel_mm, 2)
    else:
        span = max(height, width) * source.pixel_mm
        pixel_mm = span / size * (chance.uniform(0.75, 1.15) if augment else 1)
        centre = (middle * chance.random() + chance.normal(0, 8, 2)) * augment
    pixel_mm = float(np.clip(pixel_mm, *settings.pixel_mm))
    # Some slices keep their own pixels, and so their real noise.
    native = augment and 0.7 < pixel_mm / source.pixel_mm < 1.4 and chance.happens(0.4)
    angle = chance.normal(0, 0.2) if augment and not native else 0.0
    if native:
        pixel_mm = source.pixel_mm
        centre = np.round(centre) + (np.array([height, width]) - size) % 2 / 2
    zoom = pixel_mm / source.pixel_mm

    warp = 5.0 / source.pixel_mm * chance.random() if augment and not native else 0.0
    hu = _resample(source.hu, size, zoom, angle, centre, warp, chance)
    reach = math.hypot(height, width) * 0.8 + 2 * math.hypot(*centre)
    overview = _resample(source.hu, OVERVIEW, reach / OVERVIEW, angle, centre, 0.0, chance)
    if augment:
        hu = _retexture(_recontrast(hu, chance), zoom, native, chance)
    radius = np.hypot(*(np.indices(hu.shape) - (size - 1) / 2))
    field = radius <= size / 2 if chance.happens(0.6) else np.ones(hu.shape, bool)
    return Anatomy(hu.clip(-1024, 2450), pixel_mm, overview, reach / OVERVIEW * source.pixel_mm, field)


def _bone_near_midline(hu: np.ndarray, chance: Chance) -> np.ndarray:
    midline = np.median(np.nonzero(hu > -300)[1])
    weights = ((hu > 200) + 1e-3 * (hu > -300)) * np.exp(-0.5 * ((np.arange(hu.shape[1]) - midline) / 30) ** 2)
    return np.unravel_index(chance.index(weights), hu.shape) - (np.array(hu.shape) - 1) / 2


def _resample(
    hu: np.ndarray, size: int, zoom: float, angle: float, centre: np.ndarray, warp: float, chance: Chance
) -> np.ndarray:
    line = (torch.arange(size) - (size - 1) / 2) * zoom
    y, x = torch.meshgrid(line, line, indexing="ij")
    cos, sin = math.cos(angle), math.sin(angle)
    grid = torch.stack([cos * x - sin * y + centre[1], sin * x + cos * y + centre[0]])[None]
    if warp:
        knots = torch.from_numpy(chance.normal(0, warp * min(1.0, zoom * size / 400), (1, 2, 7, 7))).float()
        grid += functional.interpolate(knots, size, mode="bicubic")
    grid = grid.permute(0, 2, 3, 1) * (2 / torch.tensor(hu.shape[::-1]))
    density = torch.from_numpy(hu.astype(np.float32) + 1000)[None, None]
    return functional.grid_sample(density, grid, mode="bicubic", align_corners=False)[0, 0].numpy() - 1000


def _recontrast(hu: np.ndarray, chance: Chance) -> np.ndarray:
    """Other tube voltages, contrast agents and bone densities."""
    fat, tissue = chance.normal(0, 12), chance.normal(0, 10)
    enhanced = 160 * chance.uniform(0.85, 1.4)
    bone = chance.scale(0.8, 1.7)
    levels = [-2000, -1000, -100, 40, 160, 1000, 4000]
    mapped = [-2000, -1000, -100 + fat, 40 + tissue, enhanced, enhanced + 840 * bone, enhanced + 840 * bone + 2400]
    return np.interp(hu, levels, mapped).astype(np.float32)


def _retexture(hu: np.ndarray, zoom: float, native: bool, chance: Chance) -> np.ndarray:
    """Other kernels and doses. Enlarged slices get back the sharp edges and fine noise of a true small field."""
    if native and chance.happens(0.6):
        return hu
    if zoom < 0.8 or chance.happens(0.2):
        hu = hu + chance.uniform(0, 1.5) * (hu - ndimage.gaussian_filter(hu, max(1.0, 1 / zoom)))
    elif chance.happens(0.3):
        hu = ndimage.gaussian_filter(hu, chance.uniform(0.4, 1.0))
    if chance.happens(0.85 if zoom < 0.8 else 0.4):
        white = chance.standard_normal(hu.shape, np.float32)
        grain = chance.uniform(0.45, 1.1)
        noise = ndimage.gaussian_filter(white, (grain, grain * chance.scale(0.8, 2.2)))
        noise -= 0.8 * ndimage.gaussian_filter(noise, 2.0)
        level = chance.scale(4, 70 if zoom < 0.8 else 25)
        hu = hu + noise * (level / noise.std()) * np.where(hu > -950, 1, 0.4).astype(np.float32)
    return hu


def paint(anatomy: Anatomy, share: np.ndarray, hu: float | np.ndarray) -> None:
    """Replace a share of each pixel's tissue, blurred like the rest of the slice and keeping its noise."""
    share = share.astype(np.float32)
    base = ndimage.gaussian_filter(anatomy.hu, 1.0)
    anatomy.hu += ndimage.gaussian_filter(share * (hu - base), max(0.6, 0.3 / anatomy.pixel_mm))
