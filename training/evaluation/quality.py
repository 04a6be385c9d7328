"""Judging methods on simulated cases: error, bone, implants, attention, uncertainty and findings."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from scipy import ndimage
from tqdm import tqdm

from ctmar.engine import Correction, Engine
from ctmar.metal import HALF, metal_share
from ctmar.volume.body import body_mask
from training.evaluation import findings, implants
from training.fitting.losses import BONE_HU
from training.simulator.anatomy import read_sources
from training.simulator.chance import Chance
from training.simulator.settings import Settings
from training.simulator.slices import Pair, simulate

ARTIFACT_HU = 50
NEAR_MM = 15


@dataclass(frozen=True)
class Trial:
    """The same scan twice, with the same random draws: as it is, and with lesions. `pair.metal` is the truth."""

    pair: Pair
    with_lesions: Pair
    lesions: np.ndarray
    found: np.ndarray
    """The outline that every method is given."""


def trials(clean: Path, count: int, seed: int, settings: Settings) -> Iterator[Trial]:
    sources, settings = read_sources(clean), replace(settings, rough_masks=0)
    for index in range(count):
        lesions = findings.Lesions(Chance(seed, index, 1))
        pair = simulate(sources, settings, Chance(seed, index))
        other = simulate(sources, settings, Chance(seed, index), lesions) if pair.metal.any() else pair
        yield Trial(pair, other, lesions.image[other.box], metal_share(pair.corrupted[None], 1.0)[0] >= HALF)


def area_under_curve(scores: np.ndarray, positive: np.ndarray) -> float:
    """The chance that a positive outscores a negative, for scores from 0 to 1 in 1024 steps. Ties count half."""
    hits, others = (np.bincount((scores[side] * 1023).astype(int), minlength=1024) for side in (positive, ~positive))
    return float((hits * (others.cumsum() - others / 2)).sum() / max(1, hits.sum() * others.sum()))


def bone_mismatch(output: np.ndarray, clean: np.ndarray, region: np.ndarray) -> tuple[int, int]:
    """The pixels on which a bone threshold disagrees, and the bone pixels of both images."""
    found, true = ((ndimage.gaussian_filter(image, 0.8) > BONE_HU) & region for image in (output, clean))
    return int((found ^ true).sum()), int(found.sum() + true.sum())


class Tally:
    """One method's measurements. Without an engine, the uncorrected input's."""

    def __init__(self, engine: Engine | None) -> None:
        self.engine = engine
        self.errors: dict[str, list[float]] = defaultdict(list)
        self.bone = np.zeros(2)
        self.attention: list[tuple[np.ndarray, np.ndarray, bool]] = []
        self.mean_attention: dict[str, list[float]] = defaultdict(list)
        self.lesions: list[tuple[float, float]] = []
        self.blobs = 0

    def _correct(self, hu: np.ndarray, metal: np.ndarray) -> Correction:
        if self.engine is None:
            return Correction(hu, np.zeros_like(hu), None)
        corrected, attention, doubt = self.engine.correct(hu[None], metal[None], outlined=True)
        return Correction(corrected[0], attention[0], None if doubt is None else doubt[0])

    def _note(self, rows: Mapping[str, float]) -> None:
        for name, value in rows.items():
            self.errors[name].append(value)

    def add(self, trial: Trial) -> np.ndarray:
        """Measure one case, and return its correction."""
        pair = trial.pair
        output, attention, uncertainty = self._correct(pair.corrupted, trial.found)
        self._note(implants.outline_rows(pair, trial.found, output) if self.engine else {})
        if not pair.metal.any():
            return output
        distance = ndimage.distance_transform_edt(~pair.metal)
        body = body_mask(pair.clean) & pair.field & (distance > 1)
        if not body.any():
            return output
        error = np.maximum(output, -1000) - np.maximum(pair.clean, -1000)
        # The outline's mistakes have their own rows.
        rmse = float(np.sqrt(np.mean(error[body & ~trial.found] ** 2)))
        self._note({"RMSE, HU": rmse, f"RMSE, {pair.scene}": rmse})
        self._note(implants.surroundings_rows(error, uncertainty, body, distance * pair.pixel_mm))
        self._note(findings.grain_rows(output, pair))
        near = body & (distance > 2) & (distance * pair.pixel_mm < NEAR_MM)
        self.bone += bone_mismatch(np.where(pair.metal, pair.clean, output), pair.clean, near)

        artifact = np.abs(pair.corrupted - pair.clean)[body]
        single = ndimage.label(pair.metal, np.ones((3, 3)))[1] == 1
        self.attention.append((attention[body], artifact > ARTIFACT_HU, single))
        if artifact.mean() < 10 or artifact.mean() > 100:
            self.mean_attention["under 10" if artifact.mean() < 10 else "over 100"].append(attention[body].mean())
        if trial.with_lesions.box == pair.box and trial.lesions.shape == output.shape:
            with_lesions = self._correct(trial.with_lesions.corrupted, trial.found).corrected
            self.lesions += findings.survival(trial.lesions, with_lesions, output, pair)
        if (spots := findings.small_findings(pair)).any():
            kept = self._correct(pair.corrupted + spots, trial.found).corrected - output
            self._note({"Gas and calcifications 4–8 mm away, % lost": findings.lost(spots, kept)})
        self.blobs += findings.invented_blobs(output, pair)
        return output

    def rows(self) -> dict[str, str]:
        rows = {name: f"{np.mean(values):.1f}" for name, values in sorted(self.errors.items())}
        rows[f"Bone mismatch within {NEAR_MM} mm, %"] = f"{100 * self.bone[0] / max(1, self.bone[1]):.1f}"
        for name, kinds in (("all cases", (True, False)), ("single implants", (True,))):
            chosen = [parts for *parts, single in self.attention if single in kinds]
            if chosen and self.engine:
                rows[f"Attention AUC, {name}"] = f"{area_under_curve(*map(np.concatenate, zip(*chosen))):.3f}"
        for name, values in sorted(self.mean_attention.items()) if self.engine else ():
            rows[f"Mean attention, artifact {name} HU"] = f"{np.mean(values):.2f}"
        distances, shares = np.array(self.lesions).reshape(-1, 2).T
        spans = [*zip((0, *findings.DISTANCE_BINS_MM[1:-1]), findings.DISTANCE_BINS_MM[1:]), (20, 1000)]
        for near, far in spans:
            kept = 100 * shares[(distances >= near) & (distances < far)]
            span = f"from {near} mm" if far == 1000 else f"{near}–{far} mm"
            if len(kept):
                low, high = np.percentile(kept, [10, 90])
                rows[f"Lesion contrast kept, {span}, % (n = {len(kept)})"] = f"{kept.mean():.0f} ({low:.0f}–{high:.0f})"
        return rows | {"Invented blobs": str(self.blobs)}


def markdown_table(columns: Mapping[str, Mapping[str, str]]) -> str:
    names = dict.fromkeys(name for column in sorted(columns.values(), key=len, reverse=True) for name in column)
    lines = [["", *columns], ["---"] * (len(columns) + 1)]
    lines += [[name, *(column.get(name, "") for column in columns.values())] for name in names]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def evaluate(
    engines: Mapping[str, Engine], clean: Path, count: int, seed: int, settings: Settings, sheet: Path | None = None
) -> str:
    """A table with a column for the input and for each engine. The sheet shows the first cases."""
    tallies = {"uncorrected": Tally(None)} | {name: Tally(engine) for name, engine in engines.items()}
    pictures: list[dict[str, np.ndarray]] = []
    for trial in tqdm(trials(clean, count, seed, settings), "Evaluating", count, unit="case", mininterval=2):
        outputs = {name: tally.add(trial) for name, tally in tallies.items()}
        if len(pictures) < 8:
            pictures.append(outputs | {"truth": np.where(trial.pair.metal, trial.pair.corrupted, trial.pair.clean)})
    if sheet:
        _draw(pictures, sheet)
    return markdown_table({name: tally.rows() for name, tally in tallies.items()})


def _draw(pictures: list[dict[str, np.ndarray]], sheet: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(4 * len(pictures[0]), 4 * len(pictures)), layout="constrained")
    for images, row in zip(pictures, figure.subplots(len(pictures), len(pictures[0]), squeeze=False)):
        for axes, (name, image) in zip(row, images.items()):
            axes.imshow(image, cmap="gray", vmin=-300, vmax=700)
            axes.set_title(name)
            axes.set_axis_off()
    figure.savefig(sheet, dpi=110)
