"""Which outputs of a batch are still to be written. One that exists is replaced only on request: it may be edited.

A scan's record names outputs by their part in `Job.parts`:
    made: the fingerprint with which each was written.
    writing: the same for those that are planned.
    replacing: how those that were to be overwritten looked at the time.
"""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from dataclasses import replace
from itertools import combinations
from pathlib import Path

from ctmar.commands.batch.cohort import Case
from ctmar.commands.batch.journal import CORRECTED, FAILED, NO_METAL, WAITING, Journal, Record
from ctmar.files.images import files_of, suffix_of
from ctmar.files.job import Job


def plan(cases: Sequence[Case], journal: Journal) -> tuple[dict[str, Record], dict[str, Job]]:
    """Every case's row, and the jobs that are left."""
    rows: dict[str, Record] = {}
    jobs: dict[str, Job] = {}
    for case in cases:
        rows[case.name] = {"input": case.name, "status": case.status, "message": case.message}
        if case.job:
            row, job = _plan_one(case.job, journal.records.get(case.name, {}), journal.folder)
            rows[case.name] |= row
            jobs |= {case.name: job} if job else {}
    # A scan that killed the last run goes last, so that it cannot block the others for ever.
    return rows, dict(sorted(jobs.items(), key=lambda item: rows[item[0]]["attempts"]))


def _plan_one(job: Job, earlier: Record, folder: Path) -> tuple[Record, Job | None]:
    status, inputs = (
        earlier.get("status"),
        [_stamp(path) for path in (*(job.dicom_files or [job.input]), job.weights) if path],
    )
    wanted = {part: _fingerprint(job, inputs, part) for part in job.parts}
    made = earlier["made"] if "made" in earlier else _made_by_format_1(job, inputs, earlier)
    unfinished: Record = earlier if status == WAITING else {}
    writing, replacing = unfinished.get("writing", {}), unfinished.get("replacing", {})
    # What an interrupted run finished counts as made, unless something else had that name before.
    made = {**made, **{part: mark for part, mark in writing.items() if part not in replacing}}
    kept, replaced = {}, {}
    for part, path in job.parts.items():
        files = files_of(path) if part in job.images else sorted(path.iterdir()) if path.is_dir() else [path]
        stamps = [_stamp(file) for file in files]
        if not any(stamps):
            continue
        is_ours = made.get(part) == wanted[part]
        if job.overwrite or replacing.get(part) == stamps or (is_ours and not path.exists()):
            replaced[part] = stamps
        elif is_ours:
            kept[part] = path
        else:
            name = path.relative_to(folder).as_posix()
            message = f"The output {name} exists, from another input or other settings. Pass --overwrite to replace it."
            return {"status": FAILED, "message": message}, None
    if len(kept) == len(wanted) and status in (CORRECTED, NO_METAL):
        return earlier, None
    row = {
        "output": job.output.relative_to(folder).as_posix(),
        "status": WAITING,
        "attempts": unfinished.get("attempts", 0),
        "made": {part: mark for part, mark in made.items() if part in kept or part not in wanted},
        "writing": {part: mark for part, mark in wanted.items() if part not in kept},
        "replacing": replaced,
        "kept_maker": earlier.get("kept_maker") or earlier.get("maker", "") if "output" in kept else None,
    }
    report = job.report and job.report.relative_to(folder).as_posix()
    row["report"] = report or (earlier.get("report") if kept else None)
    return row, replace(job, overwrite=bool(replaced), kept=frozenset(kept.values()))


def _stamp(path: Path) -> list[int] | None:
    return [(status := path.stat()).st_size, status.st_mtime_ns] if path.exists() else None


def _digest(*values: object) -> str:
    return hashlib.sha256(repr(values).encode()).hexdigest()


def _fingerprint(job: Job, inputs: object, part: str) -> str:
    """It changes with the input and with whatever decides this part."""
    threshold = job.bone_threshold if part == "segments" or part.endswith(".stl") else None
    return _digest(inputs, job.method, job.metal_threshold, job.calibrate, job.blend, threshold, job.output.name)[:16]


def _made_by_format_1(job: Job, inputs: object, earlier: Record) -> dict[str, str]:
    """That format had one fingerprint for a scan, which covered the names of whichever outputs were asked for."""
    if earlier.get("status") not in (CORRECTED, NO_METAL) or job.blend:
        return {}
    suffix = "" if job.dicom_output else suffix_of(job.output)
    stem = job.output.name.removesuffix(suffix)
    extras = {part: f"{stem}.{part}{suffix or '.nrrd'}" for part in ("labels", "attention")}
    extras["report"] = f"{stem}.report.html"
    for parts in (parts for count in range(len(extras) + 1) for parts in combinations(extras, count)):
        names = [job.output.name, *(extras[part] for part in parts)]
        if earlier["fingerprint"] == _digest(inputs, (job.method, job.metal_threshold, job.calibrate, names)):
            return {part: _fingerprint(job, inputs, part) for part in ("output", *parts)}
    return {}
