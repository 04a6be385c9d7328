"""The scans of a batch, and where each one's outputs go."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass, replace
from pathlib import Path

from ctmar.commands.batch.journal import FAILED, SKIPPED
from ctmar.errors import MarError
from ctmar.files.images import suffix_of
from ctmar.files.job import Job
from ctmar.files.search import Found, find_scans


@dataclass(frozen=True)
class Case:
    name: str
    """Its path from the input folder, with the series number for DICOM."""
    job: Job | None = None
    status: str = ""
    """For a case without a job: failed or skipped."""
    message: str = ""


def find_cases(settings: Job, form: str | None, extras: Collection[str]) -> list[Case]:
    """`settings` has the two folders as its input and output. `form` is "dicom", a suffix, or None to keep each's."""
    scans = find_scans(settings.input, settings.output)
    if all(scan.problem and not (scan.series or scan.is_broken) for scan in scans):
        hint = f"{scans[0].name}: {scans[0].problem}" if scans else "Check the name."
        raise MarError(f"{settings.input} holds no DICOM series and no NIfTI, NRRD or MetaImage file. {hint}")
    cases = []
    claimed: set[str] = set()
    for scan in scans:
        if scan.problem:
            cases.append(Case(scan.name, None, FAILED if scan.is_broken else SKIPPED, scan.problem))
            continue
        job = _job(scan, settings, form, extras)
        outputs = {str(path).casefold() for path in job.files}
        clash = Case(scan.name, None, FAILED, "Another scan's output has the same name. Rename one scan.")
        cases.append(clash if outputs & claimed else Case(scan.name, job))
        claimed |= outputs
    return cases


def _job(scan: Found, settings: Job, form: str | None, extras: Collection[str]) -> Job:
    own = "" if scan.series else suffix_of(scan.path)
    stem, form = settings.output / scan.name[: len(scan.name) - len(own)], form or own or "dicom"
    is_dicom = form == "dicom"
    suffix = ".nrrd" if is_dicom else form
    endings = {
        **{part: f".{part}{suffix}" for part in ("labels", "attention", "uncertainty")},
        "segments": ".seg.dcm" if is_dicom and scan.series else f".seg{suffix}",
        "models": ".models",
        "report": ".report.html",
    }
    return replace(
        settings,
        input=scan.path,
        dicom_files=scan.series.files if scan.series else (),
        stack=scan.stack,
        output=stem if is_dicom else Path(f"{stem}{form}"),
        dicom_output=is_dicom,
        **{part: Path(f"{stem}{endings[part]}") for part in extras},  # type: ignore[arg-type]
    )
