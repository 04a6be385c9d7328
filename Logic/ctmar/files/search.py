"""Finding the scans under a folder, and accounting for what only looks like one."""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from ctmar.files.dicom_headers import Header
from ctmar.files.dicom_series import Series, find_series, labelled, read_headers, walk
from ctmar.files.dicom_stacks import grouped
from ctmar.files.images import SUFFIXES

_ARCHIVES = (".zip", ".7z", ".rar", ".tar", ".tgz", ".gz", ".bz2", ".xz", ".zst", ".iso")
_OTHER_VOLUMES = (".tif", ".tiff", ".mnc", ".mgh", ".mgz", ".vtk", ".vti", ".gipl", ".am", ".vol", ".isq", ".aim")
_ARRAYS = (".npy", ".npz", ".mat", ".h5", ".hdf5")
_DATA_FILES = (".raw", ".zraw", ".img", ".raw.gz", ".img.gz")
_HEADERS = (".mhd", ".nhdr", ".hdr")
_PICTURES = (".png", ".jpg", ".jpeg", ".bmp", ".jp2")
_LEAST_STACK = 10


@dataclass(frozen=True)
class Found:
    name: str
    """Its path from the folder that was searched, with the series number for DICOM."""
    path: Path
    """A file, or the folder of a DICOM series."""
    series: Series | None = None
    stack: int = 0
    """Which stack of the series' files, since one multi-frame file may hold several."""
    problem: str = ""
    """Why it is not a scan to work on. It is empty for one that is."""
    is_broken: bool = False
    """Whether the problem is damage, and not only what kind of thing it is."""


def find_scans(
    folder: Path, leaving_out: Path | None = None, *, keep_copies: bool = True, more_suffixes: Sequence[str] = ()
) -> list[Found]:
    """The volume files and DICOM series in and under `folder`, in the order of their names.

    Without `keep_copies`, a series that was copied to a second folder counts once. Files that end in one of
    `more_suffixes` count as volumes.
    """
    closed: list[Path] = []
    files = list(walk(folder, leaving_out, closed))
    volumes = {path for path in files if path.name.lower().endswith((*SUFFIXES, *more_suffixes))}
    headers = read_headers(path for path in files if path not in volumes)
    dicom = {header.path for header in headers if not header.blank}

    def name(path: Path) -> str:
        return path.relative_to(folder).as_posix()

    problem = "The folder cannot be read. Check its permissions."
    found = [
        *(Found(name(path), path) for path in volumes),
        *(Found(name(path), path, problem=problem, is_broken=True) for path in closed),
        *(Found(name(path), path, problem=why) for path, why in _unread(sorted({*files} - volumes - dicom), volumes)),
        *_series(headers, folder, keep_copies),
    ]
    return sorted(found, key=lambda one: one.name)


def _series(headers: Sequence[Header], top: Path, keep_copies: bool) -> Iterator[Found]:
    found = find_series(headers, keep_copies)
    for neighbours in grouped(found, lambda series: _common_folder(series.files)):
        folder = _common_folder(neighbours[0].files)
        for stacks in grouped(labelled(neighbours), lambda series: frozenset(series.files)):
            for stack, series in enumerate(stacks):
                problem = "The series is already corrected." if series.header.corrected else ""
                problem = problem if series.header.modality == "CT" else "The series is not CT."
                name = (folder.relative_to(top) / f"series-{series.label}").as_posix()
                yield Found(name, folder, series, stack, problem)
    accounted = {path for series in found for path in series.damaged}
    for folder in {header.path.parent for header in headers if header.damaged and header.path not in accounted}:
        problem = "The folder holds incomplete or damaged DICOM files. Copy or export them again."
        yield Found(folder.relative_to(top).as_posix(), folder, problem=problem, is_broken=True)


def _common_folder(files: Collection[Path]) -> Path:
    return Path(os.path.commonpath({path.parent for path in files}))  # type: ignore[call-overload]


def _unread(files: Sequence[Path], volumes: Collection[Path]) -> Iterator[tuple[Path, str]]:
    """Files in formats that often hold scans. A stack of pictures counts once."""
    has_header = {path.parent for path in volumes if path.suffix.lower() in _HEADERS}
    kinds = defaultdict(list)
    for path in files:
        if not (path.parent in has_header and path.name.lower().endswith(_DATA_FILES)):
            kinds[path.parent, path.suffix.lower()].append(path)
    convert = "This format is not read. If it holds a scan, convert it to NIfTI, NRRD or DICOM."
    for (folder, suffix), paths in kinds.items():
        if suffix in (*_PICTURES, ".tif", ".tiff") and len(paths) >= _LEAST_STACK:
            yield folder / f"*{suffix}", convert
        elif suffix in _ARCHIVES:
            yield from ((path, "Archives are not opened. If it holds scans, unpack it.") for path in paths)
        elif suffix in (*_OTHER_VOLUMES, *_ARRAYS, *_DATA_FILES):
            yield from ((path, convert) for path in paths)
