"""A sample of a scan's values, without its padding."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

Bound = np.ndarray | float

_SAMPLE_SIZE = 200_000
_LEAST_PADDING_SHARE = 0.005
_FLAT = 2.0  # Resampling leaves padding this near to its value.
_NOISE = 60.0  # Air that is clipped has noise this far above it.
_ALONE, _ALONE_IF_RINGING = 1.05, 2.0
_MOST_RIM_SHARE = 0.05


@dataclass(frozen=True)
class Histogram:
    values: np.ndarray
    """Sorted."""

    @property
    def lowest(self) -> float:
        return float(self.values[0])

    @property
    def is_whole(self) -> bool:
        return bool((self.values % 1 == 0).all())

    def __len__(self) -> int:
        return len(self.values)

    def share(self, low: Bound = -np.inf, high: Bound = np.inf) -> np.ndarray:
        return (np.searchsorted(self.values, high, "right") - np.searchsorted(self.values, low)) / len(self)

    def near(self, centre: Bound, reach: Bound) -> np.ndarray:
        return self.share(centre - reach, centre + reach)

    def quantile(self, share: Bound) -> np.ndarray:
        return self.values[(np.asarray(share) * (len(self) - 1)).astype(int)]

    def within(self, low: float = -np.inf, high: float = np.inf) -> Histogram:
        return Histogram(self.values[np.searchsorted(self.values, low) : np.searchsorted(self.values, high, "right")])

    def without_padding(self, below: float) -> Histogram:
        """Padding is a frequent value that stands alone. Resampling leaves a rim between it and the next peak."""
        for value in np.unique(self.quantile(np.linspace(0, 1, 100))):
            flat = self.near(value, _FLAT)
            if value > below or not _LEAST_PADDING_SHARE < flat < 1:
                continue
            under, over = (
                self.share(value - _NOISE, value + _FLAT) - flat,
                self.share(value - _FLAT, value + _NOISE) - flat,
            )
            if flat + over < flat * (_ALONE_IF_RINGING if under > over / 3 else _ALONE):
                rest = self.within(value + _NOISE)
                if value > self.quantile(_MOST_RIM_SHARE) + _NOISE or not len(rest):  # Not the lowest of the peaks.
                    return Histogram(self.values[np.abs(self.values - value) > _FLAT])
                next_peak = float(rest.quantile(_MOST_RIM_SHARE))
                return rest.within(next_peak - (next_peak - value) / 5)
        return self


def sample(volume: np.ndarray, padding: tuple[float, float] | None = None) -> tuple[Histogram, float]:
    """Values from all over (slices, rows, columns), and the share of them that equal their neighbour in the row."""
    if volume.size <= _SAMPLE_SIZE:
        values, flat = volume.ravel(), volume[..., 1:] == volume[..., :-1]
    else:
        places = np.sort(np.random.default_rng(0).integers(volume.size, size=_SAMPLE_SIZE))
        slices, rows, columns = np.unravel_index(places, volume.shape)
        values = volume[slices, rows, columns]
        # A background that is masked or clipped is flat in any scan.
        flat = (values == volume[slices, rows, columns - 1])[values > np.fmin.reduce(values)]
    values = values[~np.isnan(values)].astype(np.float64)
    if padding:
        values = values[(values < padding[0]) | (values > padding[1])]
    return Histogram(np.sort(values)), float(flat.mean()) if flat.size else 0.0
