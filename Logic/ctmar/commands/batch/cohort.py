"""The scans under a folder, and where each one's outputs go."""

from __future__ import annotations

import os
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from ctmar.files.dicom_series import find_series, labelled, read_headers, walk
from ctmar.files.dicom_stacks import grouped
from ctmar.files.images import SUFFIXES, suffix_of
from ctmar.files.job import Job


@dataclass(frozen=True)
class Case:
    name: str
    """Its path from the input folder, with the series number for DICOM."""
    job: Job | None = None
    status: str = ""
    """For a case without a job: "failed" or "skipped"."""
    message: str = ""


def find_cases(settings: Job, form: str | None, extras: Collection[str]) -> list[Case]:
    """`settings` has the two folders as its input and output. `form` is "dicom", a suffix, or None to keep each's."""
    unreadable: list[Path] = []
    files = list(walk(settings.input, settings.output, unreadable))
    images = [path for path in files if path.name.lower().endswith(SUFFIXES)]
    closed = "The folder cannot be read. Check its permissions."
    cases = [Case(path.relative_to(settings.input).as_posix(), None, "failed", closed) for path in unreadable]
    for path in images:
        suffix, relative = suffix_of(path), path.relative_to(settings.input)
        stem = settings.output / relative.with_name(path.name[: -len(suffix)])
        cases.append(Case(relative.as_posix(), _named(replace(settings, input=path), stem, form or suffix, extras)))
    cases += _dicom_cases(sorted(set(files) - set(images)), settings, form or "dicom", extras)
    cases.sort(key=lambda case: case.name)

    claimed: set[str] = set()
    for index, case in enumerate(cases):
        outputs = {str(path).casefold() for path in case.job.files} if case.job else set()
        if outputs & claimed:
            cases[index] = Case(case.name, None, "failed", "Another scan's output has the same name. Rename one scan.")
        claimed |= outputs
    return cases


def _dicom_cases(files: list[Path], settings: Job, form: str, extras: Collection[str]) -> Iterator[Case]:
    headers = read_headers(files)
    found = find_series(headers, keep_copies=True)
    for neighbours in grouped(found, lambda series: _common_folder(series.files)):
        folder = _common_folder(neighbours[0].files)
        for stacks in grouped(labelled(neighbours), lambda series: frozenset(series.files)):
            for stack, series in enumerate(stacks):
                relative = folder.relative_to(settings.input) / f"series-{series.label}"
                if series.header.modality != "CT":
                    yield Case(relative.as_posix(), None, "skipped", "The series is not CT.")
                elif series.header.corrected:
                    yield Case(relative.as_posix(), None, "skipped", "The series is already corrected.")
                else:
                    job = replace(settings, input=folder, dicom_files=series.files, stack=stack)
                    yield Case(relative.as_posix(), _named(job, settings.output / relative, form, extras))
    accounted = {path for series in found for path in series.damaged}
    for folder in {header.path.parent for header in headers if header.damaged and header.path not in accounted}:
        message = "The folder holds incomplete or damaged DICOM files. Copy or export them again."
        yield Case(folder.relative_to(settings.input).as_posix(), None, "failed", message)


def _common_folder(files: Collection[Path]) -> Path:
    return Path(os.path.commonpath({path.parent for path in files}))  # type: ignore[call-overload]


def _named(job: Job, stem: Path, form: str, extras: Collection[str]) -> Job:
    is_dicom = form == "dicom"
    suffix = ".nrrd" if is_dicom else form

    def extra(part: str, ending: str) -> Path | None:
        return Path(f"{stem}.{part}{ending}") if part in extras else None

    return replace(
        job,
        output=stem if is_dicom else Path(f"{stem}{form}"),
        dicom_output=is_dicom,
        labels=extra("labels", suffix),
        attention=extra("attention", suffix),
        report=extra("report", ".html"),
    )
