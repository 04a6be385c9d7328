"""Sorting a heap of DICOM files into stacks of slices."""

from __future__ import annotations

import os
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypeVar

import numpy as np

from ctmar.errors import MarError, SeriesChoiceError
from ctmar.files.dicom_headers import Frame, Header, damaged_error, discreet, read_header

SAME_PLACE_MM = 0.005
Item = TypeVar("Item")


@dataclass(frozen=True)
class Series:
    """Parallel slices of one size, in order along their normal."""

    header: Header
    """That of one of its files."""
    frames: tuple[Frame, ...]
    damaged: tuple[Path, ...] = ()
    """Unreadable files that may belong to it."""
    label: str = ""
    """What `--series` takes: the series number, with .1, .2 and so on where that is shared."""

    @property
    def files(self) -> tuple[Path, ...]:
        return (*dict.fromkeys(frame.path for frame in self.frames), *self.damaged)

    @property
    def positions(self) -> np.ndarray:
        return np.array([frame.position for frame in self.frames])

    @property
    def axes(self) -> np.ndarray:
        """As columns: the normal, and the directions in which the row and the column index grow."""
        return _axes(self.frames[0])

    def check(self) -> None:
        """Refuse what is not one whole CT volume."""
        if self.damaged:
            raise damaged_error(self.damaged[0])
        if self.header.modality != "CT":
            raise MarError(f"The series is {_name(self.header.modality)}, not CT. Give a CT series.")
        if _repeats(self.frames):
            raise MarError("The series has several images at one position, as 4D data has. Export one phase of it.")


def _name(modality: str) -> str:
    return {"PT": "PET", "": "of no modality"}.get(modality) or "".join(filter(str.isalnum, modality))


def _axes(frame: Frame) -> np.ndarray:
    across, down = np.reshape(frame.orientation, (2, 3))
    axes = np.c_[np.cross(across, down), down, across]
    return axes / np.linalg.norm(axes, axis=0).clip(1e-9)


def _heights(frames: Sequence[Frame]) -> np.ndarray:
    return np.array([frame.position for frame in frames]) @ _axes(frames[0])[:, 0]


def _repeats(frames: Sequence[Frame]) -> bool:
    return bool((np.diff(np.sort(_heights(frames))) < SAME_PLACE_MM).any())


def grouped(items: Iterable[Item], key: Callable[[Item], Hashable]) -> list[list[Item]]:
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return list(groups.values())


def walk(folder: Path, leaving_out: Path | None = None, unreadable: list[Path] | None = None) -> Iterator[Path]:
    """Files in and under `folder`. Hidden ones, such as unfinished outputs and macOS's ._ files, are passed over."""

    def fail(error: OSError) -> None:
        if Path(error.filename) == folder:
            raise error
        if unreadable is not None:
            unreadable.append(Path(error.filename))

    seen = {leaving_out.resolve()} if leaving_out else set()
    for parent, folders, files in os.walk(folder, onerror=fail, followlinks=True):
        if Path(parent).resolve() in seen:
            folders.clear()
            continue
        seen.add(Path(parent).resolve())
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        yield from filter(Path.is_file, (Path(parent, name) for name in sorted(files) if not name.startswith(".")))


def read_headers(files: Iterable[Path]) -> list[Header]:
    headers = []
    with discreet():
        for path in files:
            try:
                headers.append(read_header(path))
            except OSError:
                headers.append(Header(path, damaged=True))
    return [header for header in headers if header]


def find_series(headers: Sequence[Header], keep_copies: bool = False) -> list[Series]:
    """Every stack of slices. With `keep_copies`, a series that was copied to a second folder counts twice."""
    damaged = [header for header in headers if header.damaged]
    found = []
    for members in grouped((header for header in headers if header.frames), lambda header: header.series):
        stacks = _parallel([frame for header in members for frame in header.frames])
        # A lone image beside a stack is the picture that shows where its slices lie.
        for stack in [stack for stack in stacks if len(stack) > 1] or stacks:
            copies = grouped(stack, lambda f: (f.instance, f.position, f.index, keep_copies and f.path.parent))
            for frames in _phases([same[0] for same in copies]):
                folders = {frame.path.parent for frame in frames}
                lost = tuple(
                    header.path
                    for header in damaged
                    if (header.path.parent in folders and members[0].series.startswith(header.series))
                    or (header.series == members[0].series and not keep_copies)
                )
                found.append(Series(members[0], tuple(frames[i] for i in _heights(frames).argsort()), lost))
    return sorted(found, key=lambda series: (series.header.number, series.header.series, series.frames[0].acquisition))


def _parallel(frames: Sequence[Frame]) -> list[list[Frame]]:
    stacks: list[list[Frame]] = []
    for same in grouped(frames, lambda frame: (*frame.shape, *frame.pixel_spacing, *frame.orientation)):
        grids = ([*f.shape, *f.pixel_spacing, *f.orientation] for f in (same[0], *(stack[0] for stack in stacks)))
        own = next(grids)
        match = next((stack for stack, grid in zip(stacks, grids) if np.allclose(own, grid, 0, 1e-3)), None)
        if match is None:
            stacks.append(same)
        else:
            match += same
    return stacks


def _phases(frames: list[Frame]) -> list[list[Frame]]:
    """One series may pass over the same place twice. Its passes are told apart where the files allow it."""
    if not _repeats(frames):
        return [frames]
    for key in (lambda f: f.path.parent, lambda f: f.acquisition, lambda f: (f.path.parent, f.acquisition)):
        parts = grouped(frames, key)
        if all(len(part) > 1 and not _repeats(part) for part in parts):
            return parts
    return [frames]


def labelled(found: Sequence[Series]) -> list[Series]:
    totals = Counter(series.header.number for series in found)
    seen: Counter[int] = Counter()
    result = []
    for series in found:
        number = series.header.number
        seen[number] += 1
        result.append(replace(series, label=f"{number}.{seen[number]}" if totals[number] > 1 else str(number)))
    return result


def choose_series(path: Path, wanted: str | int | None = None) -> Series:
    """The one CT series in a folder or a file, or the one whose number or UID is `wanted`."""
    if path.name.upper() == "DICOMDIR" and path.is_file():
        path = path.parent
    headers = read_headers(walk(path) if path.is_dir() else [path])
    found = labelled(find_series(headers))
    if not found:
        raise _nothing_found(path, headers)
    scans = [series for series in found if series.header.modality == "CT"] or found[:1]
    if wanted is None:
        matches = [series for series in scans if not series.header.corrected] or scans
    else:
        matches = [s for s in found if str(wanted).strip() in (s.label, str(s.header.number), s.header.series)]
    if len(matches) == 1:
        return matches[0]
    listing = "; ".join(f"{s.label} ({s.header.description!r}, {len(s.frames)} slices)" for s in matches or scans)
    problem = f"holds {len(matches)} CT series" if matches else f"has no series {wanted}"
    raise SeriesChoiceError(f"{path} {problem}. Choose one of: {listing}.")


def only_series(files: Sequence[Path], stack: int) -> Series:
    """The series that `files` were listed for. `stack` counts, from 0, the stacks of a file that holds several."""
    headers = read_headers(files)
    found = find_series(headers)
    if not found:
        raise _nothing_found(files[0], headers)
    return found[stack]


def _nothing_found(path: Path, headers: Sequence[Header]) -> MarError:
    for header in headers:
        if header.damaged:
            return damaged_error(header.path)
    modalities = sorted({_name(header.modality) for header in headers if header.modality})
    if "CT" in modalities:
        return MarError(
            f"{path} holds only scouts, reports, colour pictures or images without a position. Give the CT slices."
        )
    if modalities:
        return MarError(f"{path} holds {' and '.join(modalities)}, not CT. Give a CT series.")
    if path.is_dir():
        return MarError(f"{path} is a folder without DICOM images. Name one scan file, or correct it as a batch.")
    return MarError(f"{path} is not DICOM, and is not named as a NIfTI, NRRD or MetaImage file. Convert it to one.")
