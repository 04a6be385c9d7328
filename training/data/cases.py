"""Training cases on disk: one half-precision array (rows, columns, planes) each, with guidance already computed."""

from __future__ import annotations

import itertools
import multiprocessing
import os
from collections import deque
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

from ctmar.engine import HU_RANGE
from ctmar.filters import artifact_size
from ctmar.planes import PLANE_COUNT, describe
from ctmar.result import FULL_ATTENTION_HU
from training.data.volumes import Volume
from training.simulator.anatomy import Source, read_sources
from training.simulator.chance import Chance
from training.simulator.settings import Settings
from training.simulator.slices import Pair, simulate

CASE_PLANES = PLANE_COUNT + 3
AIR_WEIGHT = 0.25


class Batch(NamedTuple):
    """Named views of cases stacked as (B, CASE_PLANES, H, W)."""

    stack: Tensor
    clean: Tensor
    attention: Tensor
    weight: Tensor
    """How much each pixel counts: 0 in metal and padding, less in air than in the body."""

    @classmethod
    def of(cls, cases: Tensor) -> Batch:
        return cls(*cases.split([PLANE_COUNT, 1, 1, 1], 1))


def to_case(pair: Pair) -> np.ndarray:
    corrupted, clean, metal, field = (
        torch.from_numpy(np.ascontiguousarray(part)).float()[None, None]
        for part in (pair.corrupted.clip(*HU_RANGE), pair.clean, pair.metal, pair.field)
    )
    stack = describe(corrupted, np.ascontiguousarray(pair.metal)[None])
    attention = (artifact_size(corrupted - clean, metal) / FULL_ATTENTION_HU).clamp_max(1)
    weight = field * (1 - metal) * torch.where(clean > -950, 1.0, AIR_WEIGHT)
    planes = torch.cat([stack, clean, attention, weight], 1)[0].clamp(-6e4, 6e4)
    return planes.permute(1, 2, 0).half().contiguous().numpy()


def case_path(folder: Path, index: int) -> Path:
    return folder / f"{index:08}.npy"


def write_case(pair: Pair, path: Path) -> None:
    """The file appears whole, so a trainer may read the folder while it fills."""
    partial = path.with_suffix(".partial")
    with partial.open("wb") as file:
        np.save(file, to_case(pair))
    os.replace(partial, path)


_job: tuple[list[Source], Settings, int, Path]


def _start_worker(*job: object) -> None:
    global _job
    _job = job  # type: ignore[assignment]
    torch.set_num_threads(1)


def _simulate_one(index: int) -> None:
    sources, settings, seed, folder = _job
    if not case_path(folder, index).exists():
        write_case(simulate(sources, settings, Chance(seed, index)), case_path(folder, index))


def simulate_folder(
    clean: Path | list[Volume],
    folder: Path,
    count: int,
    settings: Settings,
    seed: int = 0,
    workers: int = 1,
    keep: int | None = None,
) -> None:
    """Write `count` cases, each a function of the seed and its number alone. Those already there are skipped.

    With `keep`, only the newest that many stay on disk, for a trainer that reads them as they come.
    """
    job = (read_sources(clean), settings, seed, folder)
    folder.mkdir(parents=True, exist_ok=True)
    for index in tqdm(_in_order(job, count, workers), "Simulating", count, unit="case", mininterval=1):
        if keep and index >= keep:
            case_path(folder, index - keep).unlink(missing_ok=True)


def _in_order(job: tuple[list[Source], Settings, int, Path], count: int, workers: int) -> Iterator[int]:
    """Yields each number once its case is written."""
    with multiprocessing.Pool(workers, _start_worker, job) as pool:
        numbers = iter(range(count))
        running = deque(pool.apply_async(_simulate_one, (n,)) for n in itertools.islice(numbers, 8 * workers))
        for index in range(count):
            running.popleft().get()
            running.extend(pool.apply_async(_simulate_one, (n,)) for n in itertools.islice(numbers, 1))
            yield index
