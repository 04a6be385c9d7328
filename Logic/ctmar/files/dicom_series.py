"""Sorting a heap of DICOM files into stacks of slices."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from ctmar.errors import MarError, SeriesChoiceError
from ctmar.files.dicom_headers import Frame, Header, damaged_error, discreet, read_header
from ctmar.files.dicom_stacks import Stack, axes_of, grouped, repeats, stacks_of

_MOST_PAGES = 9
"""A summary or a report is no longer than this."""


@dataclass(frozen=True)
class Series:
    """Parallel slices of one size, in order along their normal."""

    header: Header
    """That of one of its files."""
    frames: tuple[Frame, ...]
    damaged: tuple[Path, ...] = ()
    """Unreadable files that may belong to it."""
    label: str = ""
    """What chooses it: the series number, with .1, .2 and so on where that is shared."""
    left_out: tuple[Path, ...] = ()
    """Files of the same series that are not among its slices, and empty files beside them."""
    guess: str = ""
    """How the slices were placed, if their files do not say where they lie."""

    @property
    def files(self) -> tuple[Path, ...]:
        return (*dict.fromkeys(frame.path for frame in self.frames), *self.damaged, *self.left_out)

    @property
    def positions(self) -> np.ndarray:
        return np.array([frame.position for frame in self.frames])

    @property
    def padding(self) -> tuple[float, float] | None:
        return Counter(frame.padding for frame in self.frames).most_common(1)[0][0]

    @property
    def lps_affine(self) -> np.ndarray:
        """With the mean step from slice to slice."""
        first, last = self.frames[0], self.frames[-1]
        affine = np.eye(4)
        affine[:3] = np.c_[axes_of(first) * (first.thickness or 1, *first.pixel_spacing), first.position]
        if len(self.frames) > 1:
            affine[:3, 0] = np.subtract(last.position, first.position) / (len(self.frames) - 1)
        return affine

    def check(self) -> None:
        """Refuse what is not one whole CT volume."""
        if self.damaged:
            raise damaged_error(self.damaged[0])
        if self.header.modality != "CT":
            raise MarError(f"The series is {_name(self.header.modality)}, not CT. Give a CT series.")
        if not self.frames[0].position:
            raise MarError(
                "The slices have no positions, and their numbers and thickness do not give any. Export them again."
            )
        if repeats(self.frames):
            raise MarError("The series has several images at one position, as 4D data has. Export one phase of it.")


def _name(modality: str) -> str:
    return {"PT": "PET", "": "of no modality"}.get(modality) or "".join(filter(str.isalnum, modality))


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
    blank = [header.path for header in headers if header.blank]
    found: list[Series] = []
    pictures: list[Series] = []
    for members in _of_one_series([header for header in headers if not (header.damaged or header.blank)]):
        slices = [header for header in members if header.frames]
        stacks, strays = stacks_of([frame for header in slices for frame in header.frames], keep_copies)
        others = [*(frame.path for frame in strays), *(header.path for header in members if not header.frames)]
        for stack in stacks:
            first, files = slices[0], {frame.path for frame in stack.frames}
            folders = {path.parent for path in files}
            lost = tuple(
                header.path
                for header in damaged
                if (header.path.parent in folders and first.series.startswith(header.series))
                or (header.series and header.series == first.series and not keep_copies)
            )
            left_out = [path for path in others if path.parent in folders or not keep_copies]
            left_out += [path for path in blank if path.parent in folders]
            series = Series(first, stack.frames, lost, left_out=tuple(dict.fromkeys(left_out)), guess=stack.guess)
            (pictures if _may_be_a_picture(first, stack) else found).append(series)
    found = found or [series for series in pictures if not (series.header.secondary and series.guess)]
    return sorted(found, key=lambda series: (series.header.number, series.header.series, series.frames[0].acquisition))


def _of_one_series(headers: Sequence[Header]) -> Iterator[list[Header]]:
    """Anonymisers blank the series UID or give everyone the same, so it is never trusted alone."""

    def key(header: Header) -> tuple[object, ...]:
        has_uid = header.series or header.study
        return header.series, header.patient, header.number, header.modality, has_uid or header.path.parent

    for members in grouped(headers, key):
        parts = sorted(grouped(members, lambda header: (header.study, header.space)), key=_slice_count, reverse=True)
        if _slice_count(parts[0]) <= 1:  # Others give every file a frame of reference of its own.
            yield from grouped(members, lambda header: header.study)
            continue
        lone = [replace(header, frames=()) for part in parts if _slice_count(part) <= 1 for header in part]
        yield [*parts[0], *lone]
        yield from (part for part in parts[1:] if _slice_count(part) > 1)


def _slice_count(headers: Sequence[Header]) -> int:
    return sum(len(header.frames) for header in headers)


def _may_be_a_picture(header: Header, stack: Stack) -> bool:
    """Summaries and key images copy the modality and often the geometry of their study."""
    if header.secondary:
        return len(stack.frames) <= (_MOST_PAGES if stack.guess else 1)
    return bool(stack.guess) and len(stack.frames) == 1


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
    if path.is_file() and any(header.blank for header in headers):
        return damaged_error(path)
    modalities = sorted({_name(header.modality) for header in headers if header.modality})
    if "CT" in modalities:
        return MarError(
            f"{path} holds only scouts, reports, colour pictures or images without a pixel size. Give the CT slices."
        )
    if modalities:
        return MarError(f"{path} holds {' and '.join(modalities)}, not CT. Give a CT series.")
    if path.is_dir():
        return MarError(f"{path} is a folder without DICOM images. Name one scan file, or correct it as a batch.")
    return MarError(f"{path} is not DICOM, and is not named as a NIfTI, NRRD or MetaImage file. Convert it to one.")
