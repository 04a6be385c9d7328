"""What the simulator varies, and over what ranges."""

from __future__ import annotations

from dataclasses import dataclass, field

Range = tuple[float, float]


@dataclass(frozen=True)
class Settings:
    """Pairs are ranges, single numbers are probabilities, and tables are relative weights."""

    sizes: dict[int, float] = field(default_factory=lambda: {256: 2, 320: 2, 416: 2, 512: 4})
    """Pixels across the slice."""
    pixel_mm: Range = (0.1, 1.3)
    small_field: float = 0.3
    """A field of view that cuts through the body."""
    augment: float = 1.0
    """Warping, contrast changes and added noise."""
    shrunken: float = 0.3
    body_scale: Range = (0.35, 1.0)
    """How large a shrunken body is to the X-rays. Small bodies harden the beam less before the metal does."""

    scenes: dict[str, float] = field(
        default_factory=lambda: {
            "spine": 17,
            "hip": 12,
            "knee": 2,
            "plate": 4,
            "pins": 11,
            "dental": 17,
            "blobs": 11,
            "clips": 6,
            "wires": 5,
            "port": 5,
            "skin": 3,
            "outside": 1,
            "iodine": 9,
            "barium": 1,
            "teeth": 3,
            "bare": 6,
        }
    )
    """The last four hold no metal, but something as bright."""
    second_scene: float = 0.15
    findings: float = 0.75
    """Gas, calcifications, fractures, gaps and faint lesions beside the implants."""
    metals: dict[str, float] | None = None
    """Replaces each scene's own choice of metals."""
    partial_volume: float = 0.4
    """An implant that changes through the slice's thickness."""
    faint: float = 0.07
    """Artifacts scaled towards nothing, as beside an implant's end or after a scanner's own correction."""

    kvp: dict[int, float] = field(default_factory=lambda: {80: 0.4, 100: 2, 120: 6, 140: 2})
    filter_mm: Range = (2.0, 12.0)
    """Aluminium."""
    photons: Range = (1.5e5, 6e6)
    electronic_noise: Range = (0.5, 12.0)
    scatter: Range = (4e-4, 1e-1)
    """Scatter as a share of what the same ray carries without metal."""
    views: Range = (700, 1700)
    """Per turn, at 512 pixels. Smaller slices get fewer, by the square root."""
    source_distance: Range = (0.95, 4.0)
    """From the centre, in image widths."""
    bin_pixels: Range = (0.65, 1.6)
    """Detector pitch at the centre of rotation."""
    scanner_tricks: float = 1.0
    """A bowtie, crosstalk, smoothed rays, corrections of scatter and hardening, varied kernels and motion."""
    descattered: float = 0.42
    """Among those, a scatter correction. It mostly overshoots on the faintest rays."""
    idealised: float = 0.14
    """Titanium in a noiseless, sharp scanner without scatter, as in the usual simulation (Zhang and Yu 2018)."""
    cone_beam: float = 0.06
    """A scale on which bone and teeth are as bright as metal, with shading, and often very small pixels."""
    saturated: float = 0.75
    """Values cut off, mostly at 12 bits."""
    reworked: float = 0.15
    """Smoothed or resampled after saturating."""
    rough_masks: float = 1.0
    """A mask with the faults of an automatic outline, a threshold or a drawing, in place of the true one."""


def _published(size: int, pixel_mm: float, body_scale: float, bin_pixels: float) -> Settings:
    """Zhang and Yu's simulation: titanium, 120 kVp, and 640 views from 1075 pixels away. The outlines are ours."""

    def fixed(value: float) -> Range:
        return value, value

    return Settings(
        sizes={size: 1},
        pixel_mm=fixed(pixel_mm / body_scale),
        small_field=0,
        augment=0,
        shrunken=1,
        body_scale=fixed(body_scale),
        scenes={"blobs": 1},
        second_scene=0,
        findings=0,
        cone_beam=0,
        reworked=0,
        rough_masks=0,
        metals={"titanium": 1},
        partial_volume=0,
        faint=0,
        kvp={120: 1},
        filter_mm=fixed(2.5),  # A mean of 55 keV.
        photons=fixed(2e7),
        electronic_noise=fixed(1e-3),
        scatter=fixed(1e-6),
        views=fixed(640 * (512 / size) ** 0.5),
        source_distance=fixed(1075 / size),
        bin_pixels=fixed(bin_pixels),
        scanner_tricks=0,
        idealised=0,
        saturated=0,
    )


PRESETS = {
    "varied": Settings(),
    # Implants that are lost in their own saturated streaks, which are rare among the varied cases.
    "drowned": Settings(
        scenes={"pins": 7, "spine": 1, "dental": 2},
        shrunken=0,
        faint=0,
        scatter=(2e-3, 1e-1),
        descattered=0.9,
        idealised=0,
        cone_beam=0,
        saturated=1,
    ),
    # 641 bins over twice the diagonal, at twice the distance. A 41 cm field is shrunk to 15.36 cm.
    "syndeeplesion": _published(416, 153.6 / 416, body_scale=0.375, bin_pixels=416 * 2**0.5 / 641),
    # The detector's width is not published: here its 640 bins just cover the slice.
    "ddmar": _published(512, 0.8, body_scale=1.0, bin_pixels=1.2),
}
