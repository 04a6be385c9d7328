"""Telling from its values whether an image is in HU, is CT on another scale, or is not CT.

Values are taken as HU unless there is evidence against it, because a crop may hold any mixture of tissues.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from ctmar.errors import ClippedError, MarError, UnknownScaleError
from ctmar.volume.checks import check_finite

Calibrate = bool | tuple[float, float]
"""True decides from the histogram, False takes the values as HU, and a pair gives those of air and soft tissue."""

SATURATED_HU = 3071
LEAST_METAL_HU = 2000  # A scale that ends lower cannot tell metal from teeth and cortical bone.
_SAMPLE_SIZE = 200_000
_LEAST_FOR_PEAKS = 4000
_USUAL_OFFSETS = (1024, 2048, 32768)
_ADVICE = "If it is CT, calibrate it with its values for air and soft tissue, or have them taken as HU."


@dataclass(frozen=True)
class Scale:
    """How a scan's values relate to HU."""

    water: float = 0.0
    per_hu: float = 1.0
    ceiling: float | None = None
    """The value at which the scanner saturated, if it did."""

    @property
    def is_hu(self) -> bool:
        return self.water == 0 and self.per_hu == 1

    def to_hu(self, values: np.ndarray) -> np.ndarray:
        """`values` themselves if they are in HU, and otherwise a copy in whole HU."""
        if self.is_hu:
            return values
        hu = np.empty_like(values, np.int16)
        outermost = int(np.abs(values.strides).argmax())  # Planes that are whole in memory convert fastest.
        for plane, target in zip(np.moveaxis(values, outermost, 0), np.moveaxis(hu, outermost, 0)):
            scaled = np.rint((plane.astype(np.float64) - self.water) / self.per_hu)
            if self.ceiling is not None:
                # Metal is known by its saturation, which an estimated scale may put a little too low.
                np.maximum(scaled, SATURATED_HU, out=scaled, where=plane >= self.ceiling)
            target[...] = scaled.clip(-32768, 32767)
        return hu


def find_scale(volume: np.ndarray, calibrate: Calibrate = True, finding_metal: bool = True) -> tuple[Scale, list[str]]:
    """The scale of axial (slices, rows, columns), and what to tell the user of it."""
    peaks = volume.max(axis=(1, 2))
    highest = float(peaks.max())
    check_finite(highest, float(volume.min()) if volume.dtype.kind == "f" else 0)
    if isinstance(calibrate, bool | np.bool_):
        scale = _estimate(volume, highest) if calibrate else Scale()
    else:
        scale = _given(calibrate)
    notes = []
    if not scale.is_hu:
        notes.append(
            f"The values are not HU. They were calibrated with air at {scale.water - 1000 * scale.per_hu:.6g} and "
            f"soft tissue at {scale.water:.6g}, and the output keeps the input's scale."
        )
    top_hu = (highest - scale.water) / scale.per_hu
    if top_hu < SATURATED_HU and _is_plateau(volume[peaks.argmax()]):
        if top_hu >= LEAST_METAL_HU:
            return (scale if scale.is_hu else replace(scale, ceiling=highest)), notes
        clipped = f"The values are clipped at {top_hu:.0f} HU, too low to tell metal from bone."
        remedy = "Give the unclipped scan, or say where the metal is with a mask or a threshold."
        if finding_metal and not scale.is_hu:
            raise ClippedError(f"{clipped} {remedy}")
        if finding_metal and top_hu > 100:
            notes.append(f"{clipped} {remedy}")
    return scale, notes


def _is_plateau(plane: np.ndarray) -> bool:
    return bool(np.count_nonzero(plane == plane.max()) >= 12)


def _given(levels: tuple[float, float]) -> Scale:
    pair = np.asarray(levels)
    if pair.shape != (2,) or pair.dtype.kind not in "iuf" or not (np.isfinite(pair).all() and pair[0] < pair[1]):
        raise MarError(f"The calibration {levels!r} is not usable. Give the value of air, then that of soft tissue.")
    air, tissue = map(float, pair)
    return Scale(tissue, (tissue - air) / 1000)


def _estimate(volume: np.ndarray, highest: float) -> Scale:
    values, flat_share = _sample(volume)
    if values[0] == highest:
        return Scale()
    if values[0] in (0, 1) and flat_share > 0.85 and len(np.unique(values)) <= 512 and (values % 1 == 0).all():
        raise MarError("The image is made of flat regions, as a label map is. Give the CT scan that it was drawn on.")
    values = _without_padding(values, -1500)
    doubt = _doubt(values, highest)
    if volume.dtype.itemsize == 1 or (doubt and values[0] >= 0 and highest <= 255 and (values % 1 == 0).all()):
        raise MarError("The image has 8-bit values, as a windowed picture or a label map has. Give the original CT.")
    levels = _air_and_tissue(_without_padding(values, -900), highest)
    if levels is not None and (doubt or _rules_out_hu(values, *levels)):
        air, tissue = levels
        for offset in _USUAL_OFFSETS:
            if _is_offset(air, tissue, offset):
                return Scale(offset)
        return _given(levels)
    if doubt:
        raise UnknownScaleError(
            f"The values are not HU ({doubt}), and show no clear peaks of air and soft tissue. {_ADVICE}"
        )
    return Scale()


def _sample(volume: np.ndarray) -> tuple[np.ndarray, float]:
    """Sorted values from all over the volume, and the share of them that equal the next in their row."""
    if volume.size <= _SAMPLE_SIZE:
        return np.sort(volume.astype(np.float64), None), float((volume[..., 1:] == volume[..., :-1]).mean())
    places = np.sort(np.random.default_rng(0).integers(volume.size, size=_SAMPLE_SIZE))
    slices, rows, columns = np.unravel_index(places, volume.shape)
    values = volume[slices, rows, columns]
    # A background that is masked or clipped is flat in any scan.
    inside = values > values.min()
    flat = (values == volume[slices, rows, columns - 1])[inside]
    return np.sort(values.astype(np.float64)), float(flat.mean()) if flat.size else 0.0


def _share(values: np.ndarray, low: np.ndarray | float, high: np.ndarray | float) -> np.ndarray:
    return (np.searchsorted(values, high, "right") - np.searchsorted(values, low)) / len(values)


def _without_padding(values: np.ndarray, below: float) -> np.ndarray:
    """Padding is one frequent value that stands alone. Air that is clipped has noise just above it."""
    for value in np.unique(values[np.linspace(0, len(values) - 1, 100).astype(int)]):
        same, near = _share(values, value, value), _share(values, value, value + 60)
        if value <= below and 0.005 < same < 1 and near < 1.05 * same:
            return values[values != value]
    return values


def _doubt(values: np.ndarray, highest: float) -> str | None:
    """Why no part of a scan in HU would have these values, if there is a reason."""
    low, quartile = np.quantile(values, (0.02, 0.25))
    if values[0] >= 0 and _share(values, 0, 4.5) * len(values) >= 20:
        return "they stop at zero, as in MR and PET"
    if values[0] >= 0 and _share(values, 0, values[0]) > max(0.005, 20 / len(values)):
        return f"they stop at {values[0]:.6g}, far above air"
    if low > -200 and _share(values, -1, 1) > 0.3:
        return "most lie at zero, as in MR and PET"
    if highest - values[0] < 30 and (values % 1 != 0).any() and abs(low) < 30:
        return "their range is tiny"
    if len(values) >= _LEAST_FOR_PEAKS:
        if _share(values, 850, 1200) > (0.3 if values[0] >= 0 else 0.6) and _share(values, -200, 250) < 0.03:
            return "most lie near 1024"
        only_dense = low > 250 and values[0] >= 0 and _share(values, LEAST_METAL_HU, highest - 1) > 0.25
        if only_dense or low > 1800 or quartile < -3500:
            return "most lie outside the range of tissues"
    return None


def _air_and_tissue(values: np.ndarray, highest: float) -> tuple[float, float] | None:
    """Two narrow peaks with little between them, nothing below, and bone above."""
    if len(values) < _LEAST_FOR_PEAKS:
        return None
    candidates = values[np.linspace(0.01 * len(values), 0.99 * len(values), 99).astype(int)]
    air, tissue = (candidates[index] for index in np.triu_indices(len(candidates), 1))
    span = tissue - air

    def share(low_hu: float, high_hu: float) -> np.ndarray:
        return _share(values, tissue + span * low_hu / 1000, tissue + span * high_hu / 1000)

    in_air, in_tissue, between = share(-1150, -850), share(-200, 200), share(-650, -350)
    clear = (
        (span > 0)
        & (span >= np.minimum(air / 2, 500))  # Fat and muscle are two peaks as well, but close ones.
        & (in_air >= 0.03)
        & (in_tissue >= 0.04)
        & (in_tissue >= 0.55 * share(-600, 1e9))
        & (between <= np.minimum(0.2 * in_tissue, 0.5 * in_air))
        & (share(-1e9, -1300) <= 0.01)
        & (highest >= tissue + 0.7 * span)
        # In MR, fat or fluid outshines muscle over much of the body. In CT, only enamel and metal do.
        & ((share(1500, 1e9) <= 0.06 * share(-600, 1e9)) | _is_offset(air, tissue, 1024))
    )
    if not clear.any():
        return None
    best = np.where(clear, share(-1050, -950) + share(-120, 120), -1).argmax()

    def level(centre: float, quantile: float) -> float:
        return float(np.quantile(values[np.abs(values - centre) <= 0.2 * span[best]], quantile))

    # Foam and lung lie just above air, and fat lies just below water.
    return level(air[best], 0.35), level(tissue[best], 0.55)


def _is_offset(air: np.ndarray | float, tissue: np.ndarray | float, offset: float) -> np.ndarray:
    return (np.abs(air - offset + 955) <= 105) & (np.abs(tissue - offset + 15) <= 125)


def _rules_out_hu(values: np.ndarray, air: float, tissue: float) -> bool:
    """Whether two clear peaks are not also a pair of materials in HU."""
    if air >= -1150 and tissue > LEAST_METAL_HU and values[0] < -200:  # The body, beside metal on an extended scale.
        return False
    if -1150 <= air <= -600:  # Air or lung, beside soft tissue, contrast or dry bone.
        shifted = 200 < tissue < 600 or -550 < tissue < -200
        lacks_water = _share(values, -120, 80) < 0.12 * _share(values, tissue - 150, tissue + 150)
        return bool(shifted and air < -950 and lacks_water)
    if -600 < air < -250:  # Dense lung or a dark streak, unless it is as narrow and as common as air is.
        return bool(values[0] > air - 150 and _share(values, air - 30, air + 30) > 0.15)
    if -250 <= air <= 350:  # Soft tissue or marrow, beside dense bone.
        return bool(_is_offset(air, tissue, 1024) or (air > 100 and values[0] >= 0))
    return True
