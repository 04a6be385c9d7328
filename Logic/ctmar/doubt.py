"""Telling the user where the result is probably still wrong."""

from __future__ import annotations

from itertools import groupby

import numpy as np

from ctmar.result import DOUBTFUL_HU
from ctmar.volume.axial import AxialScan

SIZEABLE_MM2 = 500.0
_MOST_RUNS = 12


def doubt_notes(uncertainty: np.ndarray, volume: AxialScan, indices: np.ndarray) -> list[str]:
    """A note, if a sizeable part of any of these axial slices is doubtful. It numbers them as the input does."""
    axial, pixel_mm2 = volume.orientation.view(uncertainty), volume.spacing[1] * volume.spacing[2]
    numbers = range(len(axial))[:: volume.orientation.steps[0]]
    doubtful = [numbers[i] for i in indices if np.count_nonzero(axial[i] > DOUBTFUL_HU) * pixel_mm2 >= SIZEABLE_MM2]
    if not doubtful:
        return []
    return [
        f"Part of {'slices' if len(doubtful) > 1 else 'slice'} {_runs(doubtful)} (counted from 0) is probably still "
        f"wrong by over {DOUBTFUL_HU:.0f} HU. The uncertainty shows where."
    ]


def _runs(numbers: list[int]) -> str:
    runs = [[number for _, number in run] for _, run in groupby(enumerate(sorted(numbers)), lambda at: at[1] - at[0])]
    names = [f"{run[0]} to {run[-1]}" if len(run) > 1 else str(run[0]) for run in runs]
    if len(names) > _MOST_RUNS:
        names[_MOST_RUNS - 1 :] = [f"and others up to {runs[-1][-1]}"]
    return ", ".join(names)
