"""What the simulator varies, and over what ranges."""

from __future__ import annotations

from dataclasses import dataclass, field

Range = tuple[float, float]


@dataclass(frozen=True)
class Settings:
    """Pairs are ranges, single numbers are probabilities, and tables are relative weights."""

    sizes: dict[int, float] = field(default_factory=lambda: {256: 2, 320: 2, 416: 2, 512: 4})
    """Pixels across the slice."""
    pixel_mm: Range = (0.2, 1.3)
    small_field: float = 0.3
    """A field of view that cuts through the body."""
    augment: float = 1.0
    """Warping, contrast changes and added noise."""
    shrunken: float = 0.3
    body_scale: Range = (0.35, 1.0)
    """How large a shrunken body is to the X-rays. Small bodies harden the beam less before the metal does."""

    scenes: dict[str, float] = field(
        default_factory=lambda: {
            "spine": 22,
            "hip": 16,
            "dental": 16,
            "blobs": 22,
            "plate": 5,
            "clips": 8,
            "skin": 5,
            "iodine": 4,
        }
    )
    second_scene: float = 0.15
    metals: dict[str, float] | None = None
    """Replaces each scene's own choice of metals."""
    partial_volume: float = 0.4
    """An implant that changes through the slice's thickness."""
    faint: float = 0.06
    """Artifacts scaled towards nothing, as beside an implant's end or after a scanner's own correction."""

    kvp: dict[int, float] = field(default_factory=lambda: {80: 0.4, 100: 2, 120: 6, 140: 2})
    filter_mm: Range = (2.0, 12.0)
    """Aluminium."""
    photons: Range = (1e5, 3e7)
    electronic_noise: Range = (0.5, 12.0)
    scatter: Range = (1e-5, 3e-2)
    """Scatter as a share of what the same ray carries without metal."""
    views: Range = (400, 1500)
    """Per turn."""
    source_distance: Range = (0.95, 4.0)
    """From the centre, in image widths."""
    bin_pixels: Range = (0.65, 1.6)
    """Detector pitch at the centre of rotation."""
    scanner_tricks: float = 1.0
    """Smoothing of starved rays, partial hardening correction, varied kernels and motion."""
    idealised: float = 0.2
    """Titanium in a noiseless, sharp scanner without scatter, as in the usual simulation (Zhang and Yu 2018)."""
    saturated: float = 0.65
    """Values cut off at 12 bits."""


PRESETS = {"varied": Settings()}
