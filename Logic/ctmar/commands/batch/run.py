"""`ctmar batch`: correct every scan under a folder, here or on a Dask cluster."""

from __future__ import annotations

import hashlib
import os
import re
import time
from collections.abc import Callable, Collection, Generator, Sequence
from contextlib import closing
from dataclasses import asdict, replace
from pathlib import Path

from ctmar.commands.advice import explain
from ctmar.commands.batch.cohort import Case, find_cases
from ctmar.commands.batch.journal import Journal, Record
from ctmar.errors import MarError
from ctmar.files.job import Job
from ctmar.volume.checks import OUT_OF_MEMORY

CORRECTED, NO_METAL, FAILED, WAITING = "corrected", "no metal", "failed", "waiting"
_SECONDS_BETWEEN_SUMMARIES = 5
_CONNECT_SECONDS = 10
_UID = re.compile(r"\d+(\.\d+){4,}")

Finished = Generator[tuple[str, Record], None, None]


def run_batch(
    settings: Job,
    form: str | None = None,
    extras: Collection[str] = (),
    cluster: str | None = None,
    announce: Callable[[Record, int, int], None] | None = None,
) -> list[Record]:
    """Correct what is not yet done, and return the rows of the summary.

    `settings` has the two folders as its input and output. `announce` gets each new row, its count and their total.
    """
    settings = _checked(settings)
    cases = find_cases(settings, form, extras)
    if not cases:
        raise MarError(f"{settings.input} holds no DICOM series and no NIfTI, NRRD or MetaImage file. Check the name.")
    settings.output.mkdir(exist_ok=True)
    journal = Journal(settings.output, settings.overwrite)
    rows, jobs = _plan(cases, settings, journal)
    journal.add(*(rows[name] for name in jobs))

    def starting(name: str) -> None:
        journal.add({**rows[name], "attempts": rows[name]["attempts"] + 1})

    summarised = 0.0
    try:
        with closing(_here(jobs, starting) if cluster is None else _on_cluster(jobs, cluster)) as finished:
            for count, (name, outcome) in enumerate(finished, 1):
                rows[name] = {**rows[name], **outcome, "message": _discreet(outcome["message"], settings)}
                journal.add(rows[name])
                if announce:
                    announce(rows[name], count, len(jobs))
                if time.monotonic() - summarised > _SECONDS_BETWEEN_SUMMARIES:
                    journal.summarise(rows.values())
                    summarised = time.monotonic()
    finally:
        journal.summarise(rows.values())
    return list(rows.values())


def _checked(settings: Job) -> Job:
    """With absolute paths, which a cluster's workers need."""
    source, target = (Path(os.path.abspath(path)) for path in (settings.input, settings.output))
    if not source.is_dir():
        raise MarError(f"There is no folder {settings.input}. Check the name, or use 'ctmar correct' for one file.")
    if not target.parent.is_dir():
        raise MarError(f"There is no folder {target.parent}. Create it, or choose another output.")
    if source.resolve().is_relative_to(target.resolve()):
        raise MarError(f"{settings.output} holds the inputs. Choose another output folder.")
    if settings.weights and not settings.weights.is_file():
        raise MarError(f"The weights file {settings.weights} does not exist. Check the path.")
    return replace(settings, input=source, output=target, weights=settings.weights and settings.weights.absolute())


def _stamp(path: Path) -> list[int] | None:
    return [(status := path.stat()).st_size, status.st_mtime_ns] if path.exists() else None


def _fingerprint(job: Job) -> str:
    """It changes with the input and with whatever decides the result."""
    files = [_stamp(path) for path in (*(job.dicom_files or [job.input]), *filter(None, [job.weights]))]
    choices = job.method, job.metal_threshold, job.calibrate, [path.name for path in job.outputs]
    return hashlib.sha256(repr((files, choices)).encode()).hexdigest()


def _plan(cases: Sequence[Case], settings: Job, journal: Journal) -> tuple[dict[str, Record], dict[str, Job]]:
    """Every case's row, and the jobs that are left."""
    rows: dict[str, Record] = {}
    jobs = {}
    for case in cases:
        row: Record = {"input": case.name, "status": case.status, "message": case.message}
        rows[case.name] = row
        if (job := case.job) is None:
            continue
        fingerprint, earlier = _fingerprint(job), journal.records.get(case.name, {})
        is_same = earlier.get("fingerprint") == fingerprint and not settings.overwrite
        is_done = earlier.get("status") in (CORRECTED, NO_METAL)
        if is_same and is_done and all(path.exists() for path in job.files):
            rows[case.name] = earlier
            continue
        exists = any(path.exists() for path in job.files)
        # The batch may replace what it wrote itself, and what an interrupted run was told to replace.
        if exists and not (settings.overwrite or (is_same and earlier["status"] != FAILED)):
            message = "Its output exists, from another input or other settings. Pass --overwrite to replace it."
            row.update(status=FAILED, message=message)
            continue
        row.update(
            output=job.output.relative_to(settings.output).as_posix(),
            status=WAITING,
            fingerprint=fingerprint,
            attempts=earlier["attempts"] if earlier.get("status") == WAITING else 0,
        )
        jobs[case.name] = replace(job, overwrite=exists)
    # A scan that killed the last run goes last, so that it cannot block the others for ever.
    return rows, dict(sorted(jobs.items(), key=lambda item: rows[item[0]]["attempts"]))


def attempt(job: Job) -> Record:
    """Run one job, whatever goes wrong with it."""
    try:
        job.output.parent.mkdir(parents=True, exist_ok=True)
        outcome = asdict(job.run())
    except Exception as error:
        return _failure(error)
    status = CORRECTED if outcome["metal_slices"] else NO_METAL
    message = " ".join(outcome.pop("notes"))
    return {**outcome, "status": status, "seconds": round(outcome["seconds"], 1), "message": message}


def _failure(error: BaseException) -> Record:
    # The text of an unforeseen error could quote a header.
    message = f"It failed with {type(error).__name__}. Run 'ctmar correct' on this scan for the details."
    if isinstance(error, MarError | OSError):
        message = explain(error)
    return {"status": FAILED, "output": "", "message": OUT_OF_MEMORY if isinstance(error, MemoryError) else message}


def _discreet(message: str, settings: Job) -> str:
    """With relative paths, and without the UIDs that DICOM files are often named by."""
    for folder in sorted((str(settings.input), str(settings.output)), key=len, reverse=True):
        message = message.replace(folder + os.sep, "").replace(folder, ".")
    if settings.weights:
        message = message.replace(str(settings.weights), settings.weights.name)
    return _UID.sub("<UID>", message)


def _here(jobs: dict[str, Job], starting: Callable[[str], None]) -> Finished:
    for name, job in jobs.items():
        starting(name)
        yield name, attempt(job)


def _on_cluster(jobs: dict[str, Job], address: str) -> Finished:
    try:
        from distributed import Client, as_completed
    except ImportError as error:
        raise MarError("--cluster needs Dask. Install it with: pip install 'dask[distributed]'") from error
    try:
        client = Client(address, timeout=_CONNECT_SECONDS, set_as_default=False)
    except (OSError, ValueError) as error:
        raise MarError(f"No Dask scheduler answers at {address}. Check the address, and that it runs.") from error
    with client:
        names = {client.submit(attempt, job, pure=False): name for name, job in jobs.items()}
        for future in as_completed(names, loop=client.loop):
            try:
                outcome = future.result()
            except Exception as error:  # The worker died, or lacks this package.
                outcome = _failure(error)
            yield names[future], outcome
