"""Training cases on disk: one array of named fields each. They hold no guidance, so they serve every network."""

from __future__ import annotations

import hashlib
import os
from pathlib import Path

import numpy as np
from tqdm import tqdm

from ctmar.errors import MarError
from training.data.volumes import StoredScan
from training.data.workers import in_workers
from training.simulator.anatomy import Source, read_sources
from training.simulator.chance import Chance
from training.simulator.settings import Settings
from training.simulator.slices import Pair, simulate

_FIELDS = np.dtype(
    [("corrupted", "i2"), ("clean", "f2"), ("metal", "?"), ("field", "?"), ("outline", "u1"), ("agent", "?")]
)
_WITHOUT_OUTLINE = np.dtype(_FIELDS.descr[:4])


def case_path(folder: Path, index: int) -> Path:
    return folder / f"{index:08}.npy"


def write_case(pair: Pair, path: Path) -> None:
    """The file appears whole, so a trainer may read the folder while it fills."""
    case = np.empty(pair.clean.shape, _WITHOUT_OUTLINE if pair.outline is None else _FIELDS)
    case["corrupted"], case["clean"] = np.rint(pair.corrupted).clip(-32000, 32000), pair.clean.clip(-32000, 32000)
    case["metal"], case["field"] = pair.metal, pair.field
    if pair.outline is not None:
        case["outline"], case["agent"] = np.rint(255 * pair.outline), pair.agent
    partial = path.with_suffix(".partial")
    with partial.open("wb") as file:
        np.save(file, case)
    os.replace(partial, path)


def read_case(path: Path) -> Pair:
    case = np.load(path)
    if case.dtype.names is None:
        return _from_planes(case.astype(np.float32))
    corrupted, clean = (case[name].astype(np.float32) for name in ("corrupted", "clean"))
    truth = {"outline": case["outline"] / np.float32(255), "agent": case["agent"]} if case.dtype == _FIELDS else {}
    return Pair(corrupted, clean, case["metal"].copy(), case["field"].copy(), 1.0, **truth)


def _from_planes(planes: np.ndarray) -> Pair:
    """Release 0.1 stored the slice, six guides, two offsets from the metal, density, truth, attention and weight."""
    metal = (planes[..., 7:9] == 0).all(2)
    return Pair(planes[..., 0].copy(), planes[..., 10].copy(), metal, (planes[..., 12] > 0) | metal, 1.0)


def claim(folder: Path, lines: list[str]) -> None:
    """Note what a folder's cases are made from, and refuse one that holds others: patients would cross the split."""
    record, text = folder / "sources.txt", "\n".join(lines) + "\n"
    if record.read_text(encoding="utf-8") != text if record.exists() else any(folder.rglob("*.npy")):
        raise MarError(f"{folder} holds cases from other data, another split or another seed. Choose a new folder.")
    folder.mkdir(parents=True, exist_ok=True)
    record.write_text(text, encoding="utf-8")


def _simulate_one(index: int, sources: list[Source], settings: Settings, seed: int, folder: Path) -> None:
    if not case_path(folder, index).exists():
        write_case(simulate(sources, settings, Chance(seed, index)), case_path(folder, index))


def simulate_folder(
    clean: Path | list[StoredScan],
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
    sources, digest = read_sources(clean), hashlib.sha256()
    for source in sources:
        digest.update(source.hu.tobytes())
    claim(folder, [f"slices {digest.hexdigest()}", f"seed {seed}", repr(settings)])  # A digest names no one.
    first = min((int(path.stem) for path in folder.glob("[0-9]*.npy")), default=0) if keep else 0
    done = in_workers(_simulate_one, range(first, count), workers, sources, settings, seed, folder)
    for index in tqdm(done, "Simulating", count, initial=first, unit="case", mininterval=1):
        if keep and index >= keep:
            case_path(folder, index - keep).unlink(missing_ok=True)
