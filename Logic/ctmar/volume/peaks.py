"""Finding air and soft tissue in a histogram on any scale."""

from __future__ import annotations

import numpy as np

from ctmar.volume.histogram import Bound, Histogram
from ctmar.volume.scale import AIR_TO_WATER_HU

LEAST_FOR_PEAKS = 4000

# Ranges in HU, on the scale that a pair of candidates would give.
_AIR, _AIR_CORE = (-1150, -850), (-1050, -950)
_TISSUE, _TISSUE_CORE = (-200, 200), (-120, 120)
_BETWEEN = (-650, -350)
_UNDER_AIR, _SOLID, _BONE, _ENAMEL = -1300, -600, 700, 1500

_LEAST_AIR, _LEAST_TISSUE = 0.03, 0.04
_LEAST_TISSUE_OF_SOLID, _MOST_ENAMEL_OF_SOLID = 0.55, 0.06
_MOST_BETWEEN_OF_TISSUE, _MOST_BETWEEN_OF_AIR = 0.2, 0.5
_MOST_UNDER_AIR, _MOST_STREAKS_OF_AIR = 0.01, 0.15
_WIDE_SPAN = 500
_PEAK_REACH = 0.2
# Foam and lung lie just above air, and fat lies just below water.
_AIR_QUANTILE, _TISSUE_QUANTILE = 0.35, 0.55
_AIR_IN_HU, _TISSUE_IN_HU = (-1060, -850), (-140, 110)


def air_and_tissue(histogram: Histogram, highest: float) -> tuple[float, float] | None:
    """Two narrow peaks with little between them, no more than streaks below, and bone above."""
    if len(histogram) < LEAST_FOR_PEAKS:
        return None
    candidates = histogram.quantile(np.linspace(0.01, 0.99, 99))
    air, tissue = (candidates[index] for index in np.triu_indices(len(candidates), 1))
    span = tissue - air

    def value(hu: float) -> np.ndarray:
        return tissue + span * hu / AIR_TO_WATER_HU

    def share(low_hu: float, high_hu: float) -> np.ndarray:
        return histogram.share(value(low_hu), value(high_hu))

    in_air, in_tissue, solid = share(*_AIR), share(*_TISSUE), histogram.share(value(_SOLID))
    clear = (
        (span > 0)
        & (span >= np.minimum(air / 2, _WIDE_SPAN))  # Fat and muscle are two peaks as well, but close ones.
        & (in_air >= _LEAST_AIR)
        & (in_tissue >= np.maximum(_LEAST_TISSUE, _LEAST_TISSUE_OF_SOLID * solid))
        & (share(*_BETWEEN) <= np.minimum(_MOST_BETWEEN_OF_TISSUE * in_tissue, _MOST_BETWEEN_OF_AIR * in_air))
        & (histogram.share(high=value(_UNDER_AIR)) <= np.maximum(_MOST_UNDER_AIR, _MOST_STREAKS_OF_AIR * in_air))
        & (highest >= value(_BONE))
        # In MR, fat or fluid outshines muscle over much of the body. In CT, only enamel and metal do.
        & ((histogram.share(value(_ENAMEL)) <= _MOST_ENAMEL_OF_SOLID * solid) | is_offset(air, tissue, 1024))
    )
    if not clear.any():
        return None
    best = np.where(clear, share(*_AIR_CORE) + share(*_TISSUE_CORE), -1).argmax()

    def level(centre: float, quantile: float) -> float:
        reach = _PEAK_REACH * span[best]
        return float(histogram.within(centre - reach, centre + reach).quantile(quantile))

    return level(air[best], _AIR_QUANTILE), level(tissue[best], _TISSUE_QUANTILE)


def is_offset(air: Bound, tissue: Bound, offset: float) -> np.ndarray:
    """Whether the two peaks are those of HU plus `offset`."""
    return np.logical_and(_among(air - offset, _AIR_IN_HU), _among(tissue - offset, _TISSUE_IN_HU))


def _among(value: Bound, ends: tuple[int, int]) -> np.ndarray:
    return np.logical_and(value >= ends[0], value <= ends[1])
