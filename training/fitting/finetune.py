"""Adapting the shipped weights to a hospital's own metal-free scans."""

from __future__ import annotations

import shutil
from dataclasses import replace
from pathlib import Path

from ctmar.errors import MarError
from ctmar.networks import weights
from training.data.cases import simulate_folder
from training.data.datasets import hold_out
from training.data.volumes import find_volumes, patients_of
from training.fitting.recipe import read_recipe
from training.fitting.team import Team
from training.fitting.trainer import Trainer, as_started, is_finished
from training.simulator.settings import Settings

HELD_OUT = 0.15
GENTLY = [
    "steps = 2000",
    "crop = 128",
    "batch = 8",
    "compile = false",
    "freeze_norms = true",
    "pool_gigabytes = 3",
    "intake = 0.5",
    "validation_crops = 128",
    "optimiser.rate = 2e-4",
]


def fine_tune(
    scans: Path,
    folder: Path,
    method: str = "graphmar",
    count: int = 1000,
    workers: int = 1,
    device: str = "auto",
    overrides: list[str] | None = None,
    settings: Settings | None = None,
) -> Path | None:
    """Simulate metal in the scans and train on it. Returns the weights that did best on the held-out patients,
    or None if the shipped ones did.

    The simulated cases show the patients, so they are private to the user, and are removed however the run ends.
    """
    start, team, cases = weights.shipped(method), Team(device), folder / "simulated-cases"
    recipe = replace(read_recipe(method, [*GENTLY, *(overrides or [])]), model=weights.load(start).spec)
    recipe = as_started(recipe, folder)
    if team.size > 1 or recipe.then:
        raise MarError("Fine-tuning is one phase in one process. For more, use simulate and train --start.")
    if not is_finished(recipe, folder):
        volumes = find_volumes(scans)
        patients = patients_of(volumes, scans)
        if len(set(patients)) < 2:
            raise MarError(f"{scans} holds scans of fewer than two patients. Put a file or folder for each in it.")
        held = hold_out(patients, HELD_OUT)
        folder.mkdir(parents=True, exist_ok=True)
        cases.mkdir(mode=0o700, exist_ok=True)
        try:
            for seed, (part, number) in enumerate({"train": count, "val": max(2, count // 10)}.items()):
                chosen = [volume for volume, patient in zip(volumes, patients) if (patient in held) == (part == "val")]
                simulate_folder(chosen, cases / part, number, settings or Settings(), seed, workers)
            Trainer(recipe, cases / "train", cases / "val", folder, team, start).run(judge_start=True)
        finally:
            shutil.rmtree(cases)
    best = folder / "best.safetensors"
    return best if best.exists() else None
