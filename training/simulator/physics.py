"""What implants do to a scan.

Only the difference that they make to the rays through them is reconstructed. Added to the clean slice, it leaves the
anatomy and its noise as a real scanner made them.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np
import torch
from scipy import ndimage
from torch import Tensor

from ctmar.volume.field import Box
from training.simulator import spectra
from training.simulator.anatomy import Anatomy
from training.simulator.chance import Chance
from training.simulator.fan import Fan, Paths
from training.simulator.scenes import Implant
from training.simulator.settings import Settings

SUBRAYS = 4  # Across each detector bin, taken in turn from the slice's upper and lower half.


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


def _halves(implant: Implant, anatomy: Anatomy, settings: Settings, chance: Chance) -> Paths:
    """Path lengths, in pixels, through the implant in the two halves of the slice's thickness."""
    partial = chance.happens(settings.partial_volume)
    shift = chance.normal(0, chance.scale(0.2, 1.2), 2) if partial else np.zeros(2)
    shrink = chance.uniform(1, 1.5) if partial and chance.happens(0.4) else 1.0
    fill = chance.uniform(0.15, 1) if partial and chance.happens(0.25) else 1.0
    radius = implant.shape.radius + float(np.hypot(*shift)) + anatomy.pixel_mm
    cells = int(np.clip(4 * radius / anatomy.pixel_mm, 24, 150))
    fine = ((np.arange(2 * cells, dtype=np.float32) + 0.5) / cells - 1) * radius
    y, x = fine[:, None], fine[None]
    upper = implant.share(implant.centre[0] + y, implant.centre[1] + x)
    lower = implant.share(implant.centre[0] + y * shrink + shift[0], implant.centre[1] + x * shrink + shift[1]) * fill
    images = torch.nn.functional.avg_pool2d(torch.from_numpy(np.stack([upper, lower]).astype(np.float32)), 2)
    centre = implant.centre / anatomy.pixel_mm
    return Paths(images, 2 * radius / cells / anatomy.pixel_mm, int(np.clip(2.5 * cells, 90, 360)), tuple(centre))


def metal_effect(anatomy: Anatomy, implants: list[Implant], box: Box, settings: Settings, chance: Chance) -> np.ndarray:
    """The implants and their artifacts, in HU to add to the slice."""
    size = len(anatomy.hu)
    views = round(chance.uniform(*settings.views) * (size / 512) ** 0.5)
    tricks = chance.happens(settings.scanner_tricks)
    # A scanner's detector does not get finer when its field of view is zoomed in.
    coarse = float(np.clip(0.55 / anatomy.pixel_mm, 1, 2.2)) ** (tricks * chance.uniform(0, 1.2))
    fan = Fan(
        size,
        views,
        size * chance.scale(*settings.source_distance),
        chance.scale(*settings.bin_pixels) * coarse,
        chance.uniform(0, 2 * math.pi),
        0.25 * chance.happens(0.6) * tricks,
    )
    mm = anatomy.pixel_mm * (chance.uniform(*settings.body_scale) if chance.happens(settings.shrunken) else 1)
    beam = Beam(
        spectra.spectrum(chance.pick(settings.kvp), chance.uniform(*settings.filter_mm), tricks and chance.happens(0.6))
    )

    halves = [_halves(implant, anatomy, settings, chance) for implant in implants]
    shadows = [fan.shadow(*paths.centre, paths.reach / 1.35) for paths in halves]
    crossed = torch.stack(shadows).any(0)
    view, index = crossed.nonzero().unbind(1)
    aperture = chance.uniform(0.9, 1.8) if tricks else 1.0
    spread = ((torch.arange(SUBRAYS) + 0.5) / SUBRAYS - 0.5) * fan.pitch * aperture
    angle, offset = fan.rays(view[:, None], fan.positions[index, None] + spread)
    if tricks and chance.happens(0.15):
        offset = offset + chance.uniform(0, 0.8) * torch.sin(chance.uniform(0.3, 2) * fan.turns[view, None])

    metals = sorted({implant.material for implant in implants})
    lengths = torch.zeros(len(view), SUBRAYS, len(metals))
    upper = torch.tensor([True, False, False, True])
    for implant, paths, shadow in zip(implants, halves, shadows):
        near = shadow[crossed].nonzero()[:, 0]
        first, second = paths.along(angle[near], offset[near])
        lengths[near, :, metals.index(implant.material)] += mm * torch.where(upper, first, second)
    hit = lengths.sum((1, 2)) > 0
    view, index, lengths = view[hit], index[hit], lengths[hit]

    tissue = _tissue_paths(anatomy).along(angle[hit, 1:2], offset[hit, 1:2])[..., 0].T * mm
    displaced = torch.stack([lengths.sum(2), torch.zeros(lengths.shape[:2])], 2)
    without = beam.transmit(["water", "bone"], tissue)
    through = beam.transmit(
        ["water", "bone", *metals], torch.cat([(tissue[:, None] - displaced).clamp_min(0), lengths], 2)
    )
    # A helical scan weighs the slice's two halves differently from view to view.
    sway = (
        chance.uniform(0, 0.9)
        * tricks
        * torch.sin(chance.uniform(0.5, 3) * fan.turns[view, None] + chance.uniform(0, 7))
    )
    through = (through * (1 + torch.where(upper, sway, -sway))).mean(1)

    sinogram = torch.zeros(crossed.shape)
    scatter = chance.scale(*settings.scatter) * without
    ideal = beam.as_water((through + scatter) / (1 + scatter / without))
    measured = beam.as_water(
        _detect(through + scatter, without + scatter, view, index, settings, tricks, chance) / (1 + scatter / without)
    )
    baseline = beam.as_water(without)
    if tricks and chance.happens(0.2):
        # The scanner's own hardening correction, which assumes some other material.
        slope = torch.tensor([spectra.at_reference(name) / spectra.at_reference("water") - 1 for name in metals])
        shortfall = lengths.mean(1) @ slope - (ideal - baseline)
        measured = measured + chance.uniform(0, 0.7) * shortfall.clamp(0, 600)
    sinogram[view, index] = (measured - baseline) * (1000 / mm)
    effect = fan.reconstruct(sinogram, box)
    return _apply_kernel(effect, coarse, chance) if tricks else effect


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
    photons = max(chance.scale(*settings.photons), 150 / float(without.quantile(0.02)))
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
    kind = chance.pick({"ramp": 4, "soft": 4, "sharp": 1.5})
    if kind == "soft":
        return ndimage.gaussian_filter(effect, coarse * chance.uniform(0.35, 1.1))
    if kind == "sharp":
        return effect + chance.uniform(0.2, 1.0) * (
            effect - ndimage.gaussian_filter(effect, coarse * chance.uniform(0.8, 1.5))
        )
    return effect
