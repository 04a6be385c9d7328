"""The Fréchet Inception distance of corrected real slices from metal-free ones, for scans without a truth."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ctmar import METHODS, find_metal
from ctmar.devices import choose_device
from ctmar.engine import Engine
from ctmar.errors import MarError
from training.data.volumes import find_volumes
from training.evaluation.methods import open_engine
from training.evaluation.protocols import WINDOWS, windowed
from training.evaluation.quality import markdown_table
from training.evaluation.report import INPUT
from training.fitting import perceptual


def evaluate(scans: Path, reference: Path, methods: Sequence[str], device_name: str = "auto") -> str:
    """Compares the slices of `scans` that hold metal with those of `reference` that hold none."""
    device, _ = choose_device(device_name)
    metrics = [perceptual.frechet_distance(device) for _ in WINDOWS]
    correctors: dict[str, Engine | Path] = {INPUT: scans}
    for name in methods:
        correctors[name] = Path(name) if name not in METHODS and Path(name).is_dir() else open_engine(name, device_name)
    known = _add(metrics, (hu[~metal.any((1, 2))] for _, hu, metal in _volumes(reference)), device, real=True)
    columns = {}
    for name, corrector in correctors.items():
        count = _add(metrics, _corrected(scans, corrector), device, real=False)
        if min(count, known) < 2:
            raise MarError(
                f"FID needs many slices, and found {count} with metal and {known} without. Check the folders."
            )
        columns[name] = {
            f"FID, {low} to {high} HU (n = {count} against {known})": f"{float(metric.compute()):.2f}"
            for (low, high), metric in zip(WINDOWS, metrics)
        }
        for metric in metrics:
            metric.reset()
    return markdown_table(columns)


def _volumes(folder: Path) -> Iterator[tuple[Path, np.ndarray, np.ndarray]]:
    for volume in find_volumes(folder):
        hu, spacing = volume.read()
        yield volume.path.relative_to(folder), hu, find_metal(hu, spacing, calibrate=False)


def _corrected(scans: Path, corrector: Engine | Path) -> Iterator[np.ndarray]:
    stored = iter(find_volumes(corrector, corrected_too=corrector != scans) if isinstance(corrector, Path) else ())
    for name, hu, metal in _volumes(scans):
        if isinstance(corrector, Engine):
            output = corrector.correct(hu, metal, outlined=True).corrected
        else:
            match = next((volume for volume in stored if volume.path == corrector / name), None)
            if match is None or (output := match.read()[0]).shape != hu.shape:
                raise MarError(
                    f"{corrector / name} is missing, or not its input's size. Save the method's output there."
                )
        yield output[metal.any((1, 2))]


def _add(metrics: list[Any], volumes: Iterable[np.ndarray], device: torch.device, real: bool) -> int:
    count = 0
    for volume in volumes:
        for hu in volume:
            for window, metric in zip(WINDOWS, metrics):
                picture = torch.from_numpy(np.rint(255 * windowed(hu, window)).astype(np.uint8)).to(device)
                metric.update(picture.repeat(1, 3, 1, 1), real=real)
        count += len(volume)
    return count
