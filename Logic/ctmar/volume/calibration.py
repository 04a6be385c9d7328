"""Telling from its values whether an image is in HU, is CT on another scale, or is not CT.

Values are taken as HU unless there is evidence against it, because a crop may hold any mixture of tissues.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from ctmar.errors import ClippedError, MarError, UnknownScaleError
from ctmar.volume.histogram import Histogram, sample
from ctmar.volume.mending import find_flaws
from ctmar.volume.peaks import LEAST_FOR_PEAKS, air_and_tissue, is_offset
from ctmar.volume.scale import AIR_TO_WATER_HU, SATURATED_HU, Scale

Calibrate = bool | tuple[float, float]
"""True decides from the histogram, False takes the values as HU, and a pair gives those of air and soft tissue."""

LEAST_METAL_HU = 2000  # A scale that ends lower cannot tell metal from teeth and cortical bone.
_USUAL_OFFSETS = (1024, 2048, 32768)
_PLATEAU_PIXELS = 12
_ADVICE = "If it is CT, calibrate it with its values for air and soft tissue, or have them taken as HU."

# What a scan in HU has.
_UNDER_AIR, _AIR_OR_PADDING = -1500, -900
_AIR, _LUNG, _DENSE_LUNG, _SOFT = (-1150, -950), (-950, -600), (-600, -250), (-250, 350)
_WATERY, _SOFT_TISSUE = (-120, 40), (-150, 130)
_LOWEST_FAT, _HIGHEST_MUSCLE, _HIGHEST_SOFT_TISSUE, _HIGHEST_CONTRAST = -200, 100, 250, 700
_LOWEST_TISSUE = -450  # On a shifted scale. A lower peak is lung or foam.
_DENSEST_BONE, _DARKEST_STREAK = 1800, -3500
_PEAK_REACH, _AIR_NOISE = 150, 30
_TISSUE_PLUS_1024 = (850, 1200)

_LABEL_MAP_FLATNESS, _MOST_LABELS = 0.85, 512
_LEAST_COUNT = 20  # Fewer voxels than this are no evidence.
_ZERO_REACH, _TINY_RANGE = 4.5, 30
_SOME, _FEW, _MANY, _MOST = 0.005, 0.03, 0.3, 0.6
_LITTLE_WATER, _NARROW_AIR = 0.2, 0.15


def find_scale(
    volume: np.ndarray,
    calibrate: Calibrate = True,
    finding_metal: bool = True,
    padding: tuple[float, float] | None = None,
) -> tuple[Scale, list[str]]:
    """The scale of axial (slices, rows, columns), and what to tell the user of it. `padding` is as declared."""
    flaws, peaks = find_flaws(volume, padding)
    highest = float(np.nanmax(peaks))
    notes = ["Metal past 32,767 had wrapped round to negative values. It counts as metal."] * flaws.has_wrapped
    scale = Scale()
    if not isinstance(calibrate, bool | np.bool_):
        scale = _given(calibrate)
    elif calibrate:
        scale, doubts = _estimate(*sample(volume, flaws.padding), highest, volume.dtype.itemsize)
        notes += doubts
    scale = replace(flaws, water=scale.water, per_hu=scale.per_hu)
    if not scale.is_hu:
        air = scale.water - AIR_TO_WATER_HU * scale.per_hu
        notes.append(
            f"The values are not HU. They were calibrated with air at {air:.6g} and soft tissue at {scale.water:.6g}, "
            "and the output keeps the input's scale."
        )
    top_hu = (highest - scale.water) / scale.per_hu
    if top_hu < SATURATED_HU and np.count_nonzero(volume[np.nanargmax(peaks)] == highest) >= _PLATEAU_PIXELS:
        if top_hu >= LEAST_METAL_HU:
            return (scale if scale.is_hu else replace(scale, ceiling=highest)), notes
        clipped = (
            f"The values are clipped at {top_hu:.0f} HU, too low to tell metal from bone. "
            "Give the unclipped scan, or say where the metal is with a mask or a threshold."
        )
        if finding_metal and not scale.is_hu:
            raise ClippedError(clipped)
        if finding_metal and top_hu > _SOFT_TISSUE[1]:
            notes.append(clipped)
    return scale, notes


def _given(levels: tuple[float, float]) -> Scale:
    pair = np.asarray(levels)
    if pair.shape != (2,) or pair.dtype.kind not in "iuf" or not (np.isfinite(pair).all() and pair[0] < pair[1]):
        raise MarError(f"The calibration {levels!r} is not usable. Give the value of air, then that of soft tissue.")
    air, tissue = map(float, pair)
    return Scale(tissue, (tissue - air) / AIR_TO_WATER_HU)


def _estimate(histogram: Histogram, flatness: float, highest: float, itemsize: int) -> tuple[Scale, list[str]]:
    if not len(histogram) or histogram.lowest == highest:
        return Scale(), []
    is_flat = flatness > _LABEL_MAP_FLATNESS and len(np.unique(histogram.values)) <= _MOST_LABELS
    if is_flat and histogram.lowest in (0, 1) and histogram.is_whole:
        raise MarError("The image is made of flat regions, as a label map is. Give the CT scan that it was drawn on.")
    histogram = histogram.without_padding(_UNDER_AIR)
    objection = _objection(histogram, highest)
    if itemsize == 1 or (objection and histogram.lowest >= 0 and highest < 2**8 and histogram.is_whole):
        raise MarError("The image has 8-bit values, as a windowed picture or a label map has. Give the original CT.")
    # A lone value near -1000 is padding on an offset scale, and on other scales is air without noise.
    unpadded = histogram.without_padding(_AIR_OR_PADDING)
    for candidate in (unpadded,) if objection or unpadded is histogram else (unpadded, histogram):
        levels = air_and_tissue(candidate, highest)
        if levels is not None and (objection or _rules_out_hu(candidate, *levels)):
            offset = next((offset for offset in _USUAL_OFFSETS if is_offset(*levels, offset)), None)
            return (Scale(offset) if offset else _given(levels)), []
        if levels is not None and levels[0] > _LUNG[1]:
            break
    if objection:
        raise UnknownScaleError(
            f"The values are not HU ({objection}), and show no clear peaks of air and soft tissue. {_ADVICE}"
        )
    return Scale(), _doubts(histogram)


def _objection(histogram: Histogram, highest: float) -> str | None:
    """Why no part of a scan in HU would have these values, if there is a reason."""
    share, lowest, low = histogram.share, histogram.lowest, histogram.quantile(_FEW)
    least = _LEAST_COUNT / len(histogram)
    if lowest >= 0 and share(0, _ZERO_REACH) >= least:
        return "they stop at zero, as in MR and PET"
    if lowest >= 0 and share(0, lowest) > max(_SOME, least):
        return f"they stop at {lowest:.6g}, far above air"
    if low > _LOWEST_FAT and histogram.near(0, 1) > _MANY:
        return "most lie at zero, as in MR and PET"
    if highest - lowest < _TINY_RANGE and abs(low) < _TINY_RANGE and not histogram.is_whole:
        return "their range is tiny"
    if len(histogram) < LEAST_FOR_PEAKS:
        return None
    if (
        share(*_TISSUE_PLUS_1024) > (_MANY if lowest >= 0 else _MOST)
        and share(_LOWEST_FAT, _HIGHEST_SOFT_TISSUE) < _FEW
    ):
        return "most lie near 1024"
    only_dense = low > _HIGHEST_SOFT_TISSUE and lowest >= 0 and share(LEAST_METAL_HU, highest - 1) > _MANY
    if only_dense or low > _DENSEST_BONE or share(high=_DARKEST_STREAK) > _MANY:
        return "most lie outside the range of tissues"
    return None


def _rules_out_hu(histogram: Histogram, air: float, tissue: float) -> bool:
    """Whether two clear peaks are not also a pair of materials in HU."""
    if air >= _AIR[0] and tissue > LEAST_METAL_HU and histogram.lowest < _LOWEST_FAT:  # The body, beside metal.
        return False
    is_air = histogram.near(air, _AIR_NOISE) > _NARROW_AIR and histogram.share(high=air - _PEAK_REACH) < _FEW
    if _AIR[0] <= air <= _LUNG[1]:  # Air or lung, beside soft tissue, contrast or dry bone.
        is_shifted = _LOWEST_TISSUE < tissue < _SOFT_TISSUE[0] or _SOFT_TISSUE[1] < tissue < _HIGHEST_CONTRAST
        # Lung can be as narrow as air, but the heart and vessels beside it are seldom so bright throughout.
        may_be_heart = 0 < tissue < _HIGHEST_SOFT_TISSUE
        is_not_lung = (air < _AIR[1] and is_air) if may_be_heart else (air < _AIR[1] or is_air)
        return bool(is_shifted and is_not_lung and _lacks_water(histogram, tissue))
    if _DENSE_LUNG[0] < air < _DENSE_LUNG[1]:  # Dense lung or a dark streak, unless it is as narrow as air is.
        return bool(is_air)
    if _SOFT[0] <= air <= _SOFT[1]:  # Soft tissue or marrow, beside dense bone.
        is_lowest = is_air or histogram.lowest >= 0
        return bool(is_offset(air, tissue, 1024) or (air > _HIGHEST_MUSCLE and is_lowest))
    return True


def _lacks_water(histogram: Histogram, tissue: float) -> bool:
    return bool(histogram.share(*_WATERY) < _LITTLE_WATER * histogram.near(tissue, _PEAK_REACH))


def _doubts(histogram: Histogram) -> list[str]:
    """A note for values that could be HU, as those of dry bone or a resin phantom are, but are not a patient's."""
    solid = histogram.within(_DENSE_LUNG[0])
    if len(solid) < LEAST_FOR_PEAKS:
        return []
    candidates = solid.quantile(np.linspace(0.01, 0.99, 99))
    centre = candidates[solid.near(candidates, _PEAK_REACH).argmax()]
    bulk = float(solid.within(centre - _PEAK_REACH, centre + _PEAK_REACH).quantile(0.5))
    if _SOFT_TISSUE[0] <= bulk <= _SOFT_TISSUE[1] or bulk < _DENSE_LUNG[0] + 2 * _PEAK_REACH:  # The tail of air.
        return []
    return [
        f"The values were taken as HU, but most tissue lies near {bulk:.0f}, not near 0. "
        "If they are on another scale, calibrate them with their values for air and soft tissue."
    ]
