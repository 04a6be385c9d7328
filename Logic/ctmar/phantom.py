"""A drawn pelvis and lumbar spine with implants and their streaks. It needs only numpy and scipy.

Positions are in mm from the middle of the slice: x towards the patient's left, y towards the back.
"""

from __future__ import annotations

from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from scipy import fft, ndimage

FIELD_MM = 380.0
SLICE_GAP_MM = 40.0
LOWEST_HU, HIGHEST_HU = -1024, 3071
FAT, MUSCLE, CORTEX = -100.0, 52.0, 1050.0

# A 120 kVp beam in five bins (40, 50, 60, 80 and 100 keV), and attenuation per mm in each, from NIST's tables.
SPECTRUM = np.array([0.14, 0.22, 0.26, 0.24, 0.14])
WATER = np.array([0.2683, 0.2269, 0.2059, 0.1837, 0.1707]) / 10
TITANIUM = np.array([2.214, 1.213, 0.7661, 0.4052, 0.2721]) * 4.5 / 10
PHOTONS, SCATTERED_PHOTONS, ELECTRONIC_NOISE = 2e6, 8.0, 3.0


@dataclass(frozen=True)
class Phantom:
    """Five axial slices, from the thighs up, as (slices, front to back, patient's right to left)."""

    clean: np.ndarray
    """What an ideal scanner would show, implants included, in HU."""
    corrupted: np.ndarray
    metal: np.ndarray
    spacing: tuple[float, float, float]
    """In mm, as (z, y, x)."""


class _Slice:
    """Paints tissues. A shape is its signed distance in mm, negative inside, which gives edges their partial volume."""

    def __init__(self, size: int, random: np.random.Generator) -> None:
        self.size, self.random, self.pixel = size, random, FIELD_MM / size
        self.y, self.x = (np.indices((size, size), np.float32) - (size - 1) / 2) * self.pixel
        # Anatomy is drawn once and mirrored, on a warped grid so that no outline is regular and the sides differ.
        self.warped_x = self.x + 1.1 * self.texture(22) + 0.3 * self.texture(6)
        self.warped_y = self.y + 1.1 * self.texture(22) + 0.3 * self.texture(6)
        self.hu = np.full((size, size), -1000, np.float32)
        self.metal = np.zeros((size, size), np.float32)

    def texture(self, grain_mm: float) -> np.ndarray:
        noise = fft.rfft2(self.random.standard_normal((self.size, self.size), np.float32))
        field = fft.irfft2(ndimage.fourier_gaussian(noise, grain_mm / self.pixel, self.size), (self.size, self.size))
        return (field - field.mean()) / field.std()

    def oval(self, x: float, y: float, width: float, height: float, tilt: float = 0, mirror: bool = True) -> np.ndarray:
        """An ellipse with the given half axes, turned by `tilt` degrees."""
        across, down = (np.abs(self.warped_x) if mirror else self.warped_x) - x, self.warped_y - y
        cos, sin = float(np.cos(np.radians(tilt))), float(np.sin(np.radians(tilt)))
        u, v = (across * cos + down * sin) / width, (down * cos - across * sin) / height
        radius = np.sqrt(u * u + v * v) + 1e-6
        return (radius - 1) * radius / (np.sqrt((u / width) ** 2 + (v / height) ** 2) + 1e-9)

    def rod(self, *joints: tuple[float, float, float], rigid: bool = False, mirror: bool = True) -> np.ndarray:
        """A chain of tapering rods through (x, y, radius). Implants are `rigid`: the warp leaves them straight."""
        across, down = (self.x, self.y) if rigid else (self.warped_x, self.warped_y)
        across = np.abs(across) if mirror else across
        distance = np.full_like(across, np.inf)
        for (x, y, radius), (next_x, next_y, next_radius) in pairwise(joints):
            dx, dy = next_x - x, next_y - y
            along = (((across - x) * dx + (down - y) * dy) / (dx * dx + dy * dy)).clip(0, 1)
            gap = np.sqrt((across - x - along * dx) ** 2 + (down - y - along * dy) ** 2)
            distance = np.minimum(distance, gap - radius - along * (next_radius - radius))
        return distance

    def share(self, shape: np.ndarray) -> np.ndarray:
        return (0.5 - shape / self.pixel).clip(0, 1)

    def paint(self, shape: np.ndarray, hu: float | np.ndarray) -> None:
        self.hu += self.share(shape) * (hu - self.hu)

    def body(self, outline: np.ndarray) -> None:
        self.paint(outline, 25)
        strands = 22 * (1 - 5 * np.abs(self.texture(4))).clip(0, 1)
        self.paint(outline + 1.8, FAT + 4 * self.texture(2) + strands)

    def muscles(self, *shapes: np.ndarray) -> None:
        marbled = MUSCLE + 3 * self.texture(3) - 45 * (self.texture(1.5) - 1.3).clip(0, 2)
        for shape in shapes:
            self.paint(shape - 1.2, FAT)
            self.paint(shape, marbled)

    def bone(self, *parts: np.ndarray, cortex_mm: float = 1.8, marrow: float = 190) -> None:
        shape = _union(*parts, rounding=1.5)
        self.paint(shape, CORTEX)
        self.paint(shape + cortex_mm + 0.35 * self.texture(5), marrow + 65 * self.texture(0.8) + 30 * self.texture(5))

    def bowel(self, *loops: tuple[float, float, float]) -> None:
        for x, y, radius in loops:
            loop = self.oval(x, y, radius * 1.25, radius, self.random.uniform(0, 180), mirror=False)
            self.paint(loop, 65)
            self.paint(loop + 2.5, 20)
            if self.random.random() < 0.45:
                self.paint(np.maximum(loop + 2.5, self.y - y + 0.15 * radius), -950)

    def implant(self, *parts: np.ndarray) -> None:
        self.metal = np.maximum(self.metal, self.share(np.minimum.reduce(parts)))


def _union(*shapes: np.ndarray, rounding: float) -> np.ndarray:
    """Join shapes, filling the creases between them."""
    joined = shapes[0]
    for shape in shapes[1:]:
        overlap = (4 * rounding - np.abs(joined - shape)).clip(0)
        joined = np.minimum(joined, shape) - overlap * overlap / (16 * rounding)
    return joined


def _pelvis_outline(s: _Slice) -> np.ndarray:
    return _union(s.oval(0, -8, 150, 92), s.oval(78, 14, 92, 90), rounding=3)


def _thighs(s: _Slice) -> None:
    """Just below the hip joints, with a stem in each femur."""
    s.body(_pelvis_outline(s))
    s.muscles(s.oval(84, 58, 62, 25, -14), s.oval(112, -18, 34, 38), s.oval(50, -26, 30, 30), s.oval(82, 22, 34, 11))
    s.muscles(s.oval(132, -46, 15, 11, 50), s.oval(104, -60, 14, 10), s.oval(84, -66, 10, 7), s.oval(30, 8, 8, 26, -20))
    s.paint(np.minimum(s.oval(67, -58, 4.5, 4.5), s.oval(57, -58, 5, 4.5)), 140)
    s.paint(s.oval(0, -6, 17, 16), 42)
    s.paint(s.oval(0, 27, 11, 13), 38)
    s.bone(s.rod((7, -52, 6), (13, -40, 6), (24, -20, 4)))
    s.bone(s.rod((38, 8, 4), (52, 28, 11), (60, 34, 11)))
    s.bone(s.oval(112, -4, 20, 18), s.rod((108, 2, 10), (94, 13, 6)), cortex_mm=4, marrow=130)
    s.implant(s.rod((107, -4, 7.5), (116, -5, 7), rigid=True))


def _hips(s: _Slice) -> None:
    """Through the femoral heads, one of them replaced."""
    s.body(_pelvis_outline(s))
    s.muscles(s.oval(78, 64, 64, 22, -12), s.oval(130, -4, 18, 42), s.oval(52, 8, 9, 34), s.oval(92, 31, 30, 8, -10))
    s.muscles(s.oval(86, -52, 19, 14), s.oval(116, -50, 14, 11, 40), s.oval(19, -76, 18, 6, 5))
    s.paint(np.minimum(s.oval(60, -60, 4.5, 4.5), s.oval(50, -57, 5, 5)), 140)
    s.paint(s.oval(0, -28, 36, 31), 45)
    s.paint(s.oval(0, -28, 36, 31) + 3, 8)
    s.paint(s.oval(11, 13, 12, 5, 15), 38)
    s.paint(s.oval(0, 37, 15, 14), 42)
    s.paint(s.oval(0, 35, 9, 7), -950)
    s.bone(s.oval(0, 70, 9, 5))
    joint = s.oval(88, -10, 26, 26)
    s.paint(joint - 2, 60)
    socket = _union(s.rod((66, -38, 9), (61, -10, 4), (70, 20, 12)), s.rod((60, 33, 3), (88, 21, 6)), rounding=2)
    s.bone(np.maximum(socket, -joint))
    s.bone(s.oval(88, -10, 22.5, 22.5, mirror=False), cortex_mm=1.2, marrow=300)
    s.bone(s.oval(124, 8, 10, 16, 15), marrow=140)
    s.implant(s.rod((-85, -10, 16), (-85.1, -10, 16), rigid=True, mirror=False))
    s.implant(s.rod((-85, -10, 6), (-108, -4, 5.5), rigid=True, mirror=False))


def _sacrum(s: _Slice) -> None:
    """The iliac wings, with no metal."""
    s.body(_union(s.oval(0, -6, 152, 98), s.oval(60, 22, 92, 80), rounding=3))
    s.muscles(s.oval(100, 24, 54, 24, -48), s.oval(72, 69, 44, 14, -26), s.oval(80, -10, 36, 13, -50))
    s.muscles(s.oval(54, -18, 15, 17), s.oval(25, -82, 24, 6, 7), s.rod((56, -76, 3), (90, -62, 7), (108, -46, 6)))
    s.muscles(s.oval(17, 72, 15, 11))
    s.paint(np.minimum(s.oval(32, 2, 4.5, 4.5), s.oval(37, 11, 5.5, 5)), 140)
    s.bowel((-62, -52, 13), (-28, -56, 10), (2, -60, 9), (32, -56, 10), (66, -52, 10), (-14, -28, 11), (18, -24, 10))
    s.bone(s.rod((117, -32, 7), (100, 0, 4), (78, 26, 4), (60, 46, 9), (42, 72, 7)))
    s.bone(s.oval(0, 36, 24, 18), s.rod((15, 38, 13), (42, 36, 13)), s.rod((36, 44, 9), (0, 60, 4)), cortex_mm=1.3)
    s.paint(s.oval(0, 52, 11, 4.5), 15)
    s.paint(s.oval(24, 40, 5, 6), -20)


def _lumbar(s: _Slice, upper: bool) -> None:
    """A vertebra, with pedicle screws below and the rods that join them above."""
    s.body(_union(s.oval(0, -8, 148, 102), s.oval(48, 26, 84, 72), rounding=3))
    wall = s.oval(0, -8, 128, 86)
    for depth in (2, 8, 13):
        s.muscles(np.maximum.reduce([np.abs(wall + depth) - 2.3, 52 - np.abs(s.x), s.y - 46]))
    s.muscles(s.oval(26, -86, 24, 6, 7), s.oval(29, 62, 27, 21, -8), s.oval(66, 42, 19, 8, -25), s.oval(43, 12, 16, 19))
    s.paint(s.oval(8, -18, 9, 9, mirror=False), 160)
    s.paint(s.oval(-17, -15, 11, 8, mirror=False), 105)
    s.bowel((-86, -22, 17), (92, -14, 11), (-50, -50, 11), (-18, -58, 10), (14, -54, 11), (46, -54, 10), (62, -28, 9))
    if upper:
        kidney = s.oval(80, 17, 17, 14, -35)
        s.paint(kidney, 150)
        s.paint(kidney + 6, 85)
    s.paint(s.oval(0, 39, 10, 8), 18)
    arch = s.rod((14, 24, 5.5), (15, 40, 5), (18, 49, 6), (0, 52, 3.5), (0, 74, 3))
    s.bone(s.oval(0, 12, 24, 18), arch, s.rod((17, 38, 4), (40, 36, 2.5)), cortex_mm=1.5)
    if upper:
        s.implant(s.rod((21, 60, 3.5), (21.1, 60, 3.5), rigid=True))
    else:
        s.implant(s.rod((9, 4, 2.2), (11, 14, 3.2), (19, 52, 3.2), (20, 57, 6.5), (21, 62, 6.5), rigid=True))


def _project(image: np.ndarray, pixel: float, angles: np.ndarray, bins: int) -> np.ndarray:
    """Parallel-beam line integrals in mm, as (views, bins), on a detector whose bins are a pixel wide."""
    values = image[image > 0] * pixel
    y, x = np.array((image > 0).nonzero()) - (len(image) - 1) / 2
    sinogram = np.empty((len(angles), bins))
    for view, angle in zip(sinogram, angles):
        position = x * np.cos(angle) + y * np.sin(angle) + (bins - 1) / 2
        below = position.astype(int)
        above_share = values * (position - below)
        view[:] = np.bincount(below, values - above_share, bins) + np.bincount(below + 1, above_share, bins)
    return sinogram


def _reconstruct(sinograms: np.ndarray, pixel: float, angles: np.ndarray, size: int) -> np.ndarray:
    """Filtered back-projection of (slices, views, bins), with the smooth kernel of a body scan."""
    bins, fine = sinograms.shape[-1], 4
    offsets = fft.fftfreq(2 * bins, 1 / (2 * bins)).round()
    ramp = np.where(offsets % 2 == 1, -1 / (np.pi * np.maximum(np.abs(offsets), 1)) ** 2, 0)
    ramp[0] = 0.25
    response = fft.rfft(ramp).real * np.cos(np.pi * fft.rfftfreq(2 * bins))
    # Upsampling each view lets a look-up stand in for interpolation.
    filtered = fine * fft.irfft(fft.rfft(sinograms, 2 * bins) * response, 2 * bins * fine)[..., : bins * fine]
    axis = (np.arange(size) - (size - 1) / 2) * fine
    images = np.zeros((size, size, len(sinograms)), np.float32)
    for view, angle in zip(np.ascontiguousarray(filtered.transpose(1, 2, 0), np.float32), angles):
        position = np.add.outer(axis * np.sin(angle) + (bins - 1) / 2 * fine + 0.5, axis * np.cos(angle))
        images += view.take(position.astype(np.intp), axis=0)
    return images.transpose(2, 0, 1) * np.pi / (len(angles) * pixel)


def _metal_error(s: _Slice, angles: np.ndarray, bins: int) -> np.ndarray:
    """What metal adds to each ray, in mm of water, once the scanner has corrected for beam hardening in water."""
    metal_mm = ndimage.gaussian_filter1d(_project(s.metal, s.pixel, angles, bins), 0.5)
    # The body only sets how hard and how dim the beam is, so a coarse projection of it is enough.
    density = ndimage.zoom(ndimage.uniform_filter(1 + s.hu / 1000, 4), 0.25, order=1).clip(0)
    coarse = _project(density, FIELD_MM / len(density), angles, bins // 4)
    trace = metal_mm > 0.01
    water_mm = ndimage.zoom(coarse, (1, 4), order=1)[trace]
    attenuation = np.outer(water_mm, WATER) + np.outer(metal_mm[trace], TITANIUM - WATER)
    counts = s.random.poisson(PHOTONS * np.exp(-attenuation) @ SPECTRUM + SCATTERED_PHOTONS)
    measured = -np.log(s.random.normal(counts, ELECTRONIC_NOISE).clip(1) / PHOTONS)
    depths = np.arange(1000.0)
    error = np.zeros_like(metal_mm)
    error[trace] = np.interp(measured, -np.log(np.exp(-np.outer(depths, WATER)) @ SPECTRUM), depths) - water_mm
    return error


def _stored(hu: np.ndarray) -> np.ndarray:
    return np.rint(hu).clip(LOWEST_HU, HIGHEST_HU).astype(np.int16)


def make_phantom(seed: int = 0, size: int = 384) -> Phantom:
    """Draw the phantom, `size` pixels wide. The seed sets its irregularities and its noise."""
    slices = [_Slice(size, random) for random in np.random.default_rng(seed).spawn(5)]
    _thighs(slices[0])
    _hips(slices[1])
    _sacrum(slices[2])
    _lumbar(slices[3], upper=False)
    _lumbar(slices[4], upper=True)
    pixel = FIELD_MM / size
    anatomy = np.array([ndimage.gaussian_filter(s.hu, 0.6) + 9 * s.texture(0.6 * pixel) for s in slices])
    metal = np.array([s.metal >= 0.5 for s in slices])

    angles = np.linspace(0, np.pi, size * 3 // 2, endpoint=False)
    bins = 4 * (size * 3 // 8 + 2)  # Wider than the slice's diagonal.
    implanted = np.flatnonzero(metal.any(axis=(1, 2)))
    errors = np.array([_metal_error(slices[index], angles, bins) for index in implanted])
    corrupted = anatomy.copy()
    corrupted[implanted] += 1000 * _reconstruct(errors, pixel, angles, size)
    return Phantom(
        _stored(np.where(metal, HIGHEST_HU, anatomy)), _stored(corrupted), metal, (SLICE_GAP_MM, pixel, pixel)
    )
