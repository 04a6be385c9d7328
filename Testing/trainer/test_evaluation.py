import dataclasses

import numpy as np
import pytest
from scipy import stats

from ctmar.engine import Engine
from training.evaluation import findings, implants, quality
from training.simulator.slices import Pair
from training_data import SMALL


def test_area_under_curve_matches_the_rank_statistic():
    random = np.random.default_rng(0)
    scores = random.integers(0, 12, 500) / 11
    positive = random.random(500) < scores
    expected = stats.mannwhitneyu(scores[positive], scores[~positive]).statistic / positive.sum() / (~positive).sum()
    assert quality.area_under_curve(scores, positive) == pytest.approx(expected)


def test_halved_lesions_and_invented_blobs_are_measured():
    flat, metal = np.zeros((80, 80)), np.zeros((80, 80), bool)
    metal[10, 40] = True
    lesion = 40.0 * (np.hypot(*(np.indices(flat.shape) - 40)) <= 4)
    pair = Pair(flat, flat, metal, np.ones_like(metal), 1.0)
    assert findings.survival(lesion, lesion / 2 + 7, flat, pair) == [pytest.approx((30, 0.5))]
    assert findings.invented_blobs(-lesion, pair) == 1
    assert findings.invented_blobs(lesion, dataclasses.replace(pair, corrupted=lesion)) == 0


def test_evaluation_sees_every_lesion_in_the_uncorrected_input(clean, tmp_path):
    table = quality.evaluate({"nmar": Engine("nmar")}, clean, 4, 0, SMALL, tmp_path / "sheet.png")
    row = next(line for line in table.splitlines() if "from 20 mm" in line)
    assert int(row.split("|")[2].split()[0]) == pytest.approx(100, abs=8)
    assert (tmp_path / "sheet.png").stat().st_size > 10_000


def test_the_rows_on_implants_count_what_they_name():
    hu, true, found = np.full((20, 20), 3000.0), np.zeros((20, 20), bool), np.zeros((20, 20), bool)
    true[:4], found[1:7] = True, True
    rows = implants.outline_rows(Pair(hu, hu, true, true, 1.0), found, hu * found)
    assert rows == pytest.approx({"Outline mismatch, %": 40, "Metal erased, %": 25})


def test_a_true_uncertainty_covers_as_a_laplace_distribution_does():
    size = np.linspace(5, 120, 150)[:, None].repeat(150, 1)
    rows = implants.surroundings_rows(np.random.default_rng(0).laplace(0, size), size, size > 0, 0 * size)
    assert rows["Uncertainty: errors within twice it, %"] == pytest.approx(100 * (1 - np.exp(-2)), abs=1)
    assert rows["Uncertainty: AUC × 100"] > 98
