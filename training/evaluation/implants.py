"""Is the implant whole, is nothing else taken for one, and does the uncertainty say where the result is wrong?"""

from __future__ import annotations

import numpy as np
from scipy import ndimage, stats

from training.simulator.slices import Pair

WRONG_HU = 40


def outline_rows(pair: Pair, found: np.ndarray, output: np.ndarray) -> dict[str, float]:
    true, hu = pair.metal, pair.corrupted
    if not true.any():
        return {
            "Without metal: slices with some found, %": 100.0 * found.any(),
            "Without metal: RMS change, HU": float(np.sqrt(np.mean((output - hu)[hu > -500] ** 2))),
        }
    rows = {"Outline mismatch, %": float(100 * (found ^ true).sum() / (found.sum() + true.sum()))}
    if (bright := true & (hu > 1500)).any():
        rows["Metal erased, %"] = float(100 * np.mean(output[bright] < hu[bright] / 2))
    return rows


def surroundings_rows(
    error: np.ndarray, uncertainty: np.ndarray | None, body: np.ndarray, millimetres: np.ndarray
) -> dict[str, float]:
    rows, size = {}, np.abs(error) * body
    if (close := body & (millimetres < 10)).any():
        rows["RMSE within 10 mm"] = float(np.sqrt(np.mean(error[close] ** 2)))
    if uncertainty is None:
        return rows
    if (near := body & (millimetres < 30)).any():
        rows["Uncertainty: errors within twice it, %"] = float(100 * np.mean((size <= 2 * uncertainty)[near]))
    wrong, stated = (ndimage.gaussian_filter(size, 2) > WRONG_HU)[body], uncertainty[body]
    if 20 < wrong.sum() < wrong.size - 20:
        wins = stats.mannwhitneyu(stated[wrong], stated[~wrong]).statistic
        rows["Uncertainty: AUC × 100"] = float(100 * wins / wrong.sum() / (~wrong).sum())
    return rows
