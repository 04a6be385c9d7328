"""What implants do to a scan.

Only the difference that they make to the rays through them is reconstructed. Added to the clean slice, it leaves the
anatomy and its noise as a real scanner made them.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from scipy import ndimage
from torch import Tensor

from training.simulator import spectra
from training.simulator.anatomy import Anatomy
from training.simulator.chance import Chance
from training.simulator.fan import SYMMETRIES, Fan, Paths
from training.simulator.sections import Section
from training.simulator.settings import Settings

SUBRAYS = 4  # Across each detector bin, taken in turn from the slice's upper and lower half.
UPPER = torch.tensor([True, False, False, True])


@dataclass(frozen=True)
class Beam:
    """A spectrum, and the water correction that a scanner calibrates for it."""

    shares: np.ndarray

    def transmit(self, materials: list[str], millimetres: Tensor) -> Tensor:
        """The share of the signal that passes lengths (..., materials)."""
        used = self.shares > 1e-4
        table = torch.from_numpy(np.stack([spectra.per_mm(name)[used] for name in materials])).float()
        return (millimetres @ -table).clamp_(-60, 20).exp_() @ torch.from_numpy(self.shares[used]).float()

    def as_water(self, signal: Tensor) -> Tensor:
        """The thickness of water, in mm, that passes this share."""
        depths = torch.linspace(-30, 1500, 400)
        losses = -self.transmit(["water"], depths[:, None]).log()
        return torch.from_numpy(np.interp(-signal.log().numpy(), losses.numpy(), depths.numpy())).float()


def metal_effect(anatomy: Anatomy, sections: list[Section], settings: Settings, chance: Chance) -> np.ndarray:
    """The implants and their artifacts, in HU to add to the slice."""
    tricks = chance.happens(settings.scanner_tricks)
    # A scanner's detector does not get finer when its field of view is zoomed in.
    coarse = float(np.clip(0.55 / anatomy.pixel_mm, 1, 2.2)) ** (tricks * chance.uniform(0, 1.2))
    fan = _draw_fan(anatomy, sections, coarse, tricks, settings, chance)
    mm = anatomy.pixel_mm * (chance.uniform(*settings.body_scale) if chance.happens(settings.shrunken) else 1)
    beam = Beam(
        spectra.spectrum(chance.pick(settings.kvp), chance.uniform(*settings.filter_mm), tricks and chance.happens(0.6))
    )
    rays = _cross(fan, sections, anatomy.pixel_mm, tricks, chance)
    view, index, lengths = rays.view, rays.bin, rays.lengths * mm

    tissue = _tissue_paths(anatomy).along(rays.angle, rays.offset)[..., 0].T * mm
    bowtie = (rays.offset * mm / 150).square().clamp_max(1.5) * (tricks * chance.uniform(0, 20))
    tissue, around = torch.cat([tissue, bowtie], 1), ["water", "bone", "aluminium"]
    displaced = torch.nn.functional.pad(lengths.sum(2, keepdim=True), (0, 2))
    without = beam.transmit(around, tissue)
    through = beam.transmit(
        [*around, *rays.metals], torch.cat([(tissue[:, None] - displaced).clamp_min(0), lengths], 2)
    )
    # A helical scan weighs the slice's two halves differently from view to view.
    turns = chance.uniform(0.5, 3) * fan.turns[view, None] + chance.uniform(0, 7)
    sway = chance.uniform(0, 0.9) * tricks * torch.sin(turns)
    through = (through * (1 + torch.where(UPPER, sway, -sway))).mean(1)
    if tricks and chance.happens(0.5):
        share = through / without
        through = without * torch.lerp(share, (share.roll(1) + share.roll(-1)) / 2, chance.uniform(0.02, 0.2))

    descattered = tricks and chance.happens(settings.descattered)
    scatter = chance.scale(*settings.scatter) * (chance.scale(0.005, 0.5) if descattered else 1) * without
    measured = beam.as_water(
        _detect(through + scatter, without + scatter, view, index, settings, tricks, chance) / (1 + scatter / without)
    )
    baseline = beam.as_water(without)
    if descattered and chance.happens(0.7):
        measured = measured + _over_correction(beam.as_water(through), float(baseline.median()), chance)
    elif tricks and chance.happens(0.17):
        # The scanner's own hardening correction, which assumes some other material.
        ideal = beam.as_water((through + scatter) / (1 + scatter / without))
        slope = torch.tensor([spectra.at_reference(name) / spectra.at_reference("water") - 1 for name in rays.metals])
        shortfall = lengths.mean(1) @ slope - (ideal - baseline)
        measured = measured + chance.uniform(0, 0.7) * shortfall.clamp(0, 600)
    sinogram = torch.zeros(fan.views, len(fan.positions))
    sinogram[view, index] = (measured - baseline) * (1000 / mm)
    effect = fan.reconstruct(sinogram)
    return _apply_kernel(effect, coarse, chance) if tricks else effect


def _over_correction(depth: Tensor, body: float, chance: Chance) -> Tensor:
    """Too much scatter is subtracted from the faintest rays, which turns their band bright. All is in mm of water."""
    faintest = np.quantile(depth.numpy(), 1 - chance.scale(0.008, 0.6))
    knee = float(np.clip(faintest, body + chance.uniform(60, 220), body + chance.uniform(280, 550)))
    span = float(np.clip((float(depth.max()) - knee) * chance.uniform(0.15, 1), 25, chance.scale(80, 400)))
    return chance.scale(120, 900) * ((depth - knee) / span).clamp(0, 1)


def _draw_fan(
    anatomy: Anatomy, sections: list[Section], coarse: float, tricks: bool, settings: Settings, chance: Chance
) -> Fan:
    size = len(anatomy.hu)
    reach = max(float(np.hypot(*section.implant.centre)) + section.radius for section in sections) / anatomy.pixel_mm
    return Fan(
        size,
        SYMMETRIES * round(chance.uniform(*settings.views) * (size / 512) ** 0.5 / SYMMETRIES),
        max(size * chance.scale(*settings.source_distance), 1.5 * reach),
        chance.scale(*settings.bin_pixels) * coarse,
        0.25 * chance.happens(0.6) * tricks,
        reach,
    )


class Rays(NamedTuple):
    """The detector's readings that metal changes, and their neighbours, in the sinogram's order."""

    view: Tensor
    bin: Tensor
    angle: Tensor
    offset: Tensor
    metals: list[str]
    lengths: Tensor
    """(readings, SUBRAYS, metals), in pixels."""


def _cross(fan: Fan, sections: list[Section], pixel_mm: float, tricks: bool, chance: Chance) -> Rays:
    halves = [section.paths(pixel_mm) for section in sections]
    shadows = [fan.shadow(*paths.centre, paths.reach / 1.35) for paths in halves]
    crossed = torch.stack(shadows).any(0)
    view, index = crossed.nonzero().unbind(1)
    aperture = chance.uniform(0.9, 2.0) if tricks else 1.0
    spread = ((torch.arange(SUBRAYS) + 0.5) / SUBRAYS - 0.5) * fan.pitch * aperture
    angle, offset = fan.rays(view[:, None], fan.positions[index, None] + spread)
    if tricks and chance.happens(0.12):
        phase = chance.uniform(0.3, 2) * fan.turns[view, None] + chance.uniform(0, 7)
        offset = offset + chance.uniform(0, 0.8) * torch.sin(phase)

    metals = sorted({section.implant.material for section in sections})
    lengths = torch.zeros(len(view), SUBRAYS, len(metals))
    for section, paths, shadow in zip(sections, halves, shadows):
        near = shadow[crossed].nonzero()[:, 0]
        first, second = paths.along(angle[near], offset[near])
        lengths[near, :, metals.index(section.implant.material)] += torch.where(UPPER, first, second)
    hit = lengths.sum((1, 2)) > 0
    hit = hit | hit.roll(1) | hit.roll(-1)
    return Rays(view[hit], index[hit], angle[hit, 1:2], offset[hit, 1:2], metals, lengths[hit])


def _tissue_paths(anatomy: Anatomy) -> Paths:
    """Lengths of water and of bone, which share each pixel as in Zhang and Yu 2018."""
    density = np.maximum(1 + anatomy.overview / 1000, 0)
    bone = np.clip((anatomy.overview - 100) / 1400, 0, 1)
    images = np.stack(
        [(1 - bone) * density, bone * density * spectra.at_reference("water") / spectra.at_reference("bone")]
    )
    return Paths(torch.from_numpy(images).float(), anatomy.overview_mm / anatomy.pixel_mm, 120)


def _detect(
    signal: Tensor, without: Tensor, view: Tensor, index: Tensor, settings: Settings, tricks: bool, chance: Chance
) -> Tensor:
    """Add the noise that the metal brings; the clean slice already has the rest."""
    # No one scans with so few photons that the body alone starves the detector.
    photons = max(chance.scale(*settings.photons), 150 / float(np.quantile(without.numpy(), 0.02)))
    counts, electronic = signal * photons, chance.scale(*settings.electronic_noise)
    variance = (counts + electronic**2) * (1 - signal / without).clamp_min(0)
    noise = torch.from_numpy(chance.standard_normal(len(counts), np.float32))
    noisy = counts + variance.sqrt() * noise
    if tricks and chance.happens(0.5):
        neighbours = (view.roll(1) == view.roll(-1)) & (index.roll(-1) - index.roll(1) == 2)
        smoothed = torch.where(neighbours, (noisy.roll(1) + noisy + noisy.roll(-1)) / 3, noisy)
        noisy = torch.lerp(noisy, smoothed, torch.exp(-counts / chance.scale(10, 300)))
    floor = chance.scale(0.5, 20) if tricks else 1.0
    return (noisy + torch.sqrt(noisy * noisy + 4 * floor**2)) / (2 * photons)


def _apply_kernel(effect: np.ndarray, coarse: float, chance: Chance) -> np.ndarray:
    kind = chance.pick({"ramp": 2.5, "soft": 4, "standard": 2.5, "sharp": 1.5})
    if kind == "standard":  # It cuts the highest frequencies and lifts the middle ones, so edges overshoot.
        effect = ndimage.gaussian_filter(effect, coarse * chance.uniform(0.5, 0.9))
        return effect + chance.uniform(0.2, 0.9) * (effect - ndimage.gaussian_filter(effect, coarse * 1.2))
    if kind == "soft":
        return ndimage.gaussian_filter(effect, coarse * chance.uniform(0.35, 1.1))
    if kind == "sharp":
        return effect + chance.uniform(0.2, 1.0) * (
            effect - ndimage.gaussian_filter(effect, coarse * chance.uniform(0.8, 1.5))
        )
    return effect
