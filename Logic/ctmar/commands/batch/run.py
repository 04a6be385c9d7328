"""`ctmar batch`: correct every scan under a folder, here or on a Dask cluster."""

from __future__ import annotations

import os
import re
import time
from collections.abc import Callable, Collection, Generator
from contextlib import closing
from dataclasses import asdict, replace
from itertools import islice
from pathlib import Path

from ctmar.commands.advice import explain
from ctmar.commands.batch.cohort import find_cases
from ctmar.commands.batch.journal import CORRECTED, FAILED, JOURNAL, NO_METAL, Record, sole_journal
from ctmar.commands.batch.plan import plan
from ctmar.commands.batch.summary import SUMMARY, summarise
from ctmar.errors import MarError
from ctmar.files.job import Job
from ctmar.files.outputs import check_outputs
from ctmar.volume.checks import OUT_OF_MEMORY

_OTHER_MAKER = "Its output is from an earlier version or other weights than this row and the files added since."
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
) -> tuple[list[Record], list[Path]]:
    """Correct what is not yet done, and return the rows of the summary, and the files that hold it.

    `settings` has the two folders as its input and output. `announce` gets each new row, its count and their total.
    """
    settings = _checked(settings)
    cases = find_cases(settings, form, extras)
    settings.output.mkdir(exist_ok=True)
    check_outputs([settings.output / SUMMARY], [], settings.overwrite or (settings.output / JOURNAL).exists())
    with sole_journal(settings.output) as journal:
        rows, jobs = plan(cases, journal)
        for job in islice(jobs.values(), 1):
            job.check_settings()
        journal.add(*(rows[name] for name in jobs))

        def starting(name: str) -> None:
            journal.add({**rows[name], "attempts": rows[name]["attempts"] + 1})

        summarised = time.monotonic()
        try:
            with closing(_here(jobs, starting) if cluster is None else _on_cluster(jobs, cluster)) as finished:
                for count, (name, outcome) in enumerate(finished, 1):
                    rows[name] = _concluded(rows[name], outcome, settings)
                    journal.add(rows[name])
                    if announce:
                        announce(rows[name], count, len(jobs))
                    if time.monotonic() - summarised > _SECONDS_BETWEEN_SUMMARIES:
                        summarise(rows.values(), journal, settings.overwrite)
                        summarised = time.monotonic()
        finally:
            written = summarise(rows.values(), journal, settings.overwrite)
    return list(rows.values()), written


def _concluded(row: Record, outcome: Record, settings: Job) -> Record:
    row = {**row, **outcome, "message": _discreet(outcome["message"], settings)}
    if row["status"] != FAILED:
        row["made"] = {**row["made"], **row["writing"]}
        if row["kept_maker"] not in (None, row["maker"]):
            row["message"] = f"{row['message']} {_OTHER_MAKER}".lstrip()
    return row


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
