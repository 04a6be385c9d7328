"""Published sets of corrupted and clean slices, read as they are downloaded."""

from __future__ import annotations

import re
import zipfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache, cached_property, partial
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from scipy import sparse
from scipy.sparse import csgraph
from tqdm import tqdm

from ctmar.errors import MarError
from ctmar.networks.scalings import WATER_PER_CM
from ctmar.planes.guidance import AIR_HU
from ctmar.volume.field import find_padding
from training.data.cases import case_path, claim, write_case
from training.data.workers import in_workers
from training.simulator.slices import Pair

_ALIKE_HU = 70  # RMS between two thumbnails.
METAL_HU = 2500  # As the papers find it.

Arrays = tuple[np.ndarray, np.ndarray, np.ndarray]
"""The corrupted and the clean slice in HU, and the set's own metal mask."""


@dataclass(frozen=True)
class Sample:
    name: str
    corrupted: np.ndarray
    clean: np.ndarray
    metal: np.ndarray

    @cached_property
    def pair(self) -> Pair:
        """As a network meets it in use: with air for padding, and the metal found by its brightness."""
        field = ~find_padding(self.corrupted)
        found = self.corrupted >= METAL_HU
        corrupted, clean = (np.where(field, hu, np.float32(AIR_HU)) for hu in (self.corrupted, self.clean))
        return Pair(corrupted, clean, found if found.any() else self.metal, field, pixel_mm=1.0)


@dataclass(frozen=True)
class Entry:
    name: str
    patient: str | None
    """Cases that share it are held out together. None where the layout does not tell."""
    load: Callable[[], Arrays]

    def read(self) -> Sample:
        try:
            corrupted, clean, metal = (np.squeeze(part) for part in self.load())
        except (OSError, EOFError, LookupError, ValueError, zipfile.BadZipFile) as error:
            raise MarError(f"The case {self.name} cannot be read ({error}). Download or unpack it again.") from error
        if not corrupted.shape == clean.shape == metal.shape or clean.ndim != 2:
            raise MarError(f"The images of the case {self.name} are not slices of one size. Check its files.")
        if not (np.isfinite(corrupted).all() and np.isfinite(clean).all() and metal.any()):
            raise MarError(f"The case {self.name} has missing values or no metal. Repair or remove it.")
        return Sample(self.name, corrupted.astype(np.float32), clean.astype(np.float32), metal != 0)


def open_dataset(root: Path, split: str) -> list[Entry]:
    """The cases below `root`, in whichever layout it has. AAPM's and plain pairs have no splits."""
    for layout in (_syndeeplesion, _quadnet, _aapm, _pairs):
        if entries := list(layout(root, split)):
            if len({entry.name for entry in entries}) < len(entries):
                raise MarError(f"{root} holds several cases of one name. Give a folder with one copy of the set.")
            return entries
    raise MarError(
        f"{root} holds no {split!r} cases as SynDeepLesion, Quad-Net or AAPM lay them out, nor .npz pairs. "
        "Check the folder and --split against docs/training.md."
    )


def _to_hu(attenuation: np.ndarray) -> np.ndarray:
    return (attenuation / WATER_PER_CM - 1) * 1000


@cache
def _masks(path: Path) -> np.ndarray:
    return np.ascontiguousarray(np.load(path).transpose(2, 0, 1), np.uint8)


def _mask(path: Path, index: int, like: np.ndarray) -> np.ndarray:
    """Resized as 8-bit values of 0 and 1, which gives the published pixel counts."""
    return np.asarray(Image.fromarray(_masks(path)[index]).resize(like.shape[:-3:-1], Image.Resampling.BILINEAR))


def _numbers(path: Path) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", path.stem)]


def _syndeeplesion(root: Path, split: str) -> Iterator[Entry]:
    listing = root / f"{split}_640geo_dir.txt"
    if not listing.is_file():
        return
    # The full download nests this folder deeply.
    images = next((path for path in root.rglob(f"{split}_640geo") if path.is_dir()), root / f"{split}_640geo")
    for line in listing.read_text(encoding="utf-8-sig").split():
        folder = (images / line).parent
        files = sorted(folder.glob("[0-9]*.h5"), key=_numbers)
        if not files:
            raise MarError(f"{listing.name} lists {folder}, which holds no cases. Unpack it, or remove the line.")
        for path in files:
            name = f"{folder.parent.name}_{folder.name}_{path.stem}"
            yield Entry(name, name.split("_")[0], partial(_read_syndeeplesion, path, root / f"{split}mask.npy"))


def _read_syndeeplesion(path: Path, masks: Path) -> Arrays:
    import h5py

    with h5py.File(path) as case, h5py.File(path.with_name("gt.h5")) as truth:
        corrupted, clean = _to_hu(case["ma_CT"][()]), _to_hu(truth["image"][()])
    return corrupted, clean, _mask(masks, int(path.stem), clean)


def _quadnet(root: Path, split: str) -> Iterator[Entry]:
    for path in sorted((root / split / "ma_ct").glob("ma_ct_*_*.npy"), key=_numbers):
        image, metal = path.stem.split("_")[-2:]
        yield Entry(f"{image}_{metal}", image, partial(_read_quadnet, path, image, metal))


def _read_quadnet(path: Path, image: str, metal: str) -> Arrays:
    folder = path.parents[1]
    clean = _to_hu(np.load(folder / "gt_ct" / f"gt_ct_{image}.npy"))
    return _to_hu(np.load(path)), clean, _mask(folder / "mask.npy", int(metal), clean)


def _aapm(root: Path, split: str) -> Iterator[Entry]:
    for path in sorted(root.rglob("Baseline/training_*_metalart_img*.raw"), key=_numbers):
        _, part, _, number, _ = path.stem.split("_")
        yield Entry(f"{part}_{number}", None, partial(_read_aapm, path))


def _read_aapm(path: Path) -> Arrays:
    width, height, _ = _numbers(path)[-3:]

    def image(folder: str, kind: str) -> np.ndarray:
        return np.fromfile(path.parents[1] / folder / path.name.replace("metalart", kind), "<f4").reshape(height, width)

    return image("Baseline", "metalart"), image("Target", "nometal"), image("Mask", "metalonlymask") >= 0.5


def _pairs(root: Path, split: str) -> Iterator[Entry]:
    for path in sorted(root.glob("*.npz")):
        yield Entry(path.stem, None, partial(_read_pair, path))


def _read_pair(path: Path) -> Arrays:
    with np.load(path) as arrays:
        return arrays["corrupted"], arrays["clean"], arrays["metal"]


def hold_out(patients: list[str], share: float) -> set[str]:
    """A fixed draw of this share of the patients: at least one, and never all."""
    names = sorted(set(patients))
    if len(names) < 2 or not 0 < share < 1:
        raise MarError("Validation needs a patient of its own. Give two or more, and a share between 0 and 1.")
    count = min(len(names) - 1, max(1, round(share * len(names))))
    return {names[index] for index in np.random.default_rng(0).permutation(len(names))[:count]}


def _by_anatomy(entries: list[Entry]) -> list[str]:
    """A stand-in for patients: slices that look alike are one group, and so is a chain of them through a body."""
    small = (
        Image.fromarray(entry.read().clean.clip(AIR_HU)).resize((16, 16), Image.Resampling.BOX) for entry in entries
    )
    thumbnails = torch.from_numpy(np.stack([np.asarray(image).ravel() for image in small]))
    alike = [
        sparse.csr_matrix(torch.cdist(rows, thumbnails).numpy() < 16 * _ALIKE_HU) for rows in thumbnails.split(1024)
    ]
    return [str(group) for group in csgraph.connected_components(sparse.vstack(alike), directed=False)[1]]


def convert(root: Path, folder: Path, split: str = "train", share: float = 0.02, workers: int = 1) -> None:
    """Write a set as cases, into `train` and `val` below `folder`. A stopped run goes on where it was."""
    entries = open_dataset(root, split)
    patients = [entry.patient for entry in entries if entry.patient] or _by_anatomy(entries)
    held = hold_out(patients, share)
    parts = ["val" if patient in held else "train" for patient in patients]
    claim(folder, [f"{part} {entry.name}" for part, entry in zip(parts, entries)])
    # The trainer holds a window of consecutive files, which must not be one slice with all its implants.
    places = np.random.default_rng(0).permutation(len(entries))
    jobs = [(entry, case_path(folder / part, at)) for entry, part, at in zip(entries, parts, places)]
    for part in ("train", "val"):
        (folder / part).mkdir(exist_ok=True)
    waiting = [(entry, path) for entry, path in jobs if not path.exists()]
    for _ in tqdm(in_workers(_convert_one, waiting, workers), "Converting", len(waiting), unit="case"):
        pass


def _convert_one(job: tuple[Entry, Path]) -> None:
    write_case(job[0].read().pair, job[1])
