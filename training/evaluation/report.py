"""Scoring methods on a set of pairs: the table, and the sheet of error maps."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from tqdm import tqdm

from ctmar.errors import MarError
from training.data.datasets import Entry, Sample
from training.evaluation.methods import Method
from training.evaluation.protocols import Protocol, Scores, size_class
from training.evaluation.quality import markdown_table

INPUT = "uncorrected"
DISPLAY_HU = (-175, 275)
MOST_ERROR_HU = 225

Shown = tuple[Sample, dict[str, np.ndarray]]


def evaluate(
    entries: Sequence[Entry],
    methods: Mapping[str, Method],
    protocol: Protocol,
    baseline: str | None = None,
    sheet: Path | None = None,
) -> str:
    """A table of mean ± standard deviation, with a column for the input and for each method."""
    if baseline is not None and not (baseline in methods and protocol.ceilings):
        raise MarError("The normalised gain needs --protocol graphmar, and a baseline that is one of the methods.")
    scores: dict[str, list[Scores]] = defaultdict(list)
    areas: list[int] = []
    shown: dict[int, Shown] = {}
    for entry in tqdm(entries, "Evaluating", unit="case", mininterval=2):
        sample = entry.read()
        outputs = {INPUT: sample.corrupted} | {name: method(sample) for name, method in methods.items()}
        for name, values in protocol.score(sample, outputs).items():
            scores[name].append(values)
        areas.append(int(sample.metal.sum()))
        shown.setdefault(int(size_class(np.array(areas[-1]))), (sample, outputs))
    if sheet:
        _draw([shown[size] for size in sorted(shown)], sheet)
    groups = protocol.groups(areas) | {"all": np.ones(len(areas), bool)}
    return markdown_table({name: _column(name, scores, groups, protocol, baseline) for name in scores})


def normalised_gain(value: float, baseline: float, uncorrected: float, ceiling: float) -> float:
    """The GraphMAR paper's equation 6, in per cent."""
    return 100 * (value - baseline) / (ceiling - uncorrected)


def _column(
    method: str,
    scores: Mapping[str, list[Scores]],
    groups: Mapping[str, np.ndarray],
    protocol: Protocol,
    baseline: str | None,
) -> dict[str, str]:
    cells = {}
    for measure in scores[method][0]:
        values = {name: np.array([case[measure] for case in cases]) for name, cases in scores.items()}
        digits = next((count for start, count in protocol.decimals.items() if measure.startswith(start)), 2)
        ceiling = next((value for start, value in protocol.ceilings.items() if measure.startswith(start)), None)
        for group, members in groups.items():
            chosen = members & ~np.isnan(values[INPUT])
            if not chosen.any():
                continue
            row, found = f"{measure}, {group} (n = {chosen.sum()})", values[method][chosen]
            cells[row] = f"{found.mean():.{digits}f} ± {found.std() if np.isfinite(found).all() else 0:.{digits}f}"
            if baseline and ceiling and method not in (INPUT, baseline):
                gain = normalised_gain(
                    found.mean(), values[baseline][chosen].mean(), values[INPUT][chosen].mean(), ceiling
                )
                cells[row] += f" (gain {gain:+.1f}%)"
    return cells


def _draw(cases: list[Shown], sheet: Path) -> None:
    """One case of each size: the slices, and under them their absolute errors outside the metal."""
    from matplotlib.figure import Figure

    columns = len(cases[0][1]) + 1
    figure = Figure(figsize=(3 * columns, 6 * len(cases)), layout="constrained")
    grid = figure.subplots(2 * len(cases), columns)
    for (sample, outputs), slices, errors in zip(cases, grid[::2], grid[1::2]):
        for above, below, (name, hu) in zip(slices, errors, [*outputs.items(), (sample.name, sample.clean)]):
            above.imshow(hu, cmap="gray", vmin=DISPLAY_HU[0], vmax=DISPLAY_HU[1])
            above.set_title(f"truth: {name}" if hu is sample.clean else name[-36:], fontsize=9, parse_math=False)
            if hu is not sample.clean:
                error = np.ma.array(np.abs(hu.clip(-1000) - sample.clean.clip(-1000)), mask=sample.metal)
                scale = below.imshow(error, cmap="Reds", vmin=0, vmax=MOST_ERROR_HU)
            above.set_axis_off()
            below.set_axis_off()
        figure.colorbar(scale, cax=errors[-1].inset_axes((0.1, 0.1, 0.06, 0.8)), label="Absolute error, HU")
    figure.savefig(sheet, dpi=110)
