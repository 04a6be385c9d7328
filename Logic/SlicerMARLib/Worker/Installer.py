"""Installing what the networks need, without touching any package that Slicer has.

Everything goes into a folder that only the worker sees, which appears whole or not at all. The exception is torch when
the PyTorch extension is there to choose a build for the graphics card.
"""

from __future__ import annotations

import logging
import os
import re
import shutil
import tempfile
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from ctmar import MarError
from SlicerMARLib.Steps import WAITING, Steps
from SlicerMARLib.Translation import tr as _
from SlicerMARLib.Worker.Client import Worker
from SlicerMARLib.Worker.Folders import packageFolder
from SlicerMARLib.Worker.Plan import Plan, installedVersions, missing
from SlicerMARLib.Worker.Run import Run

Confirm = Callable[[str], bool]
# light-the-torch patches pip, so it needs one that it knows, and torch sets bounds for setuptools.
_NOT_PINNED = re.compile(r"torch.*|triton|sympy|nvidia-.*|cuda-.*|light-the-torch|pip|setuptools")
_PIP_OPTIONS = ("--only-binary=:all:", "--progress-bar=off", "--no-input", "--no-cache-dir", "--retries=2")


def install(run: Run[Any], worker: Worker, plan: Plan, confirm: Confirm) -> Steps[None]:
    """`confirm` is asked before taking more room than `plan.question` said."""
    if worker.jobs:
        raise MarError(_("Other work is still running. Let it finish or cancel it, then install."))
    if plan.torch and plan.tryExtension:
        run.detail = _("The PyTorch extension is installing torch.")
        yield WAITING
        plan = replace(plan, torch=None if _extensionInstalls(plan.torch) else plan.torch, tryExtension=False)
    folder = packageFolder()
    scratch = folder.with_suffix(".new")  # Not in the temporary folder, which is often small, or in memory.
    staged = scratch / "p"
    try:
        shutil.rmtree(scratch, ignore_errors=True)
        scratch.mkdir(parents=True)
        arguments = ["install", "--target", str(staged), "--no-warn-conflicts", *plan.requirements]
        arguments += ["--no-index", "--find-links", plan.wheels] if plan.wheels else []
        if plan.torch:
            arguments.append((yield from _chooseTorch(run, worker, plan, scratch, confirm)))
        if failure := (yield from _pip(run, worker, arguments, scratch)):
            raise MarError(_advice(failure, plan))
        if folder.exists():
            folder.rename(scratch / "old")
        staged.rename(folder)
    except OSError as error:
        message = _("The packages could not be put in place ({detail}). Close other Slicer windows and try again.")
        raise MarError(message.format(detail=error)) from error
    finally:
        run.detail = ""
        worker.stop()
        shutil.rmtree(scratch, ignore_errors=True)


def _chooseTorch(run: Run[Any], worker: Worker, plan: Plan, scratch: Path, confirm: Confirm) -> Steps[str]:
    """What to ask pip for. A CPU build is fetched first and named by its file, so that pip cannot take another."""
    requirement = f"torch{plan.torch}"
    if plan.cpuIndex:
        arguments = ["download", "--no-deps", "--dest", str(scratch), "--index-url", plan.cpuIndex, requirement]
        failure = yield from _pip(run, worker, arguments, scratch)
        if wheel := next(scratch.glob("torch-*+cpu*.whl"), None):
            return str(wheel)
        text = _("The small build of torch could not be had from {index}. The one on pypi.org also runs on the CPU.")
        if not confirm(text.format(index=plan.cpuIndex) + "\n\n" + replace(plan, cpuIndex=None).question):
            raise MarError(_advice(failure or _("no build of torch for the CPU was found"), plan))
    return requirement


def _pip(run: Run[Any], worker: Worker, arguments: list[str], scratch: Path) -> Steps[str | None]:
    """The result is pip's complaint, if it failed."""
    worker.stop()  # A warm worker holds the old packages open, and pip runs only once in a process.
    with run.job(worker) as job:
        arguments = [*arguments, *_PIP_OPTIONS, "--disable-pip-version-check"]
        for step in run.perform(job, "pip", arguments=arguments, scratch=str(scratch)):
            run.detail = "".join(worker.output()[-1:]).strip()[:120]
            yield step
    output = worker.output()
    worker.stop()
    if job.result and not job.result["failed"]:
        return None
    return next((line for line in output if line.startswith("ERROR")), "".join(output[-1:])).strip() or "pip"


def _advice(failure: str, plan: Plan) -> str:
    if plan.wheels:
        text = _("Installation failed ({detail}). Add the missing wheels for this Python and system to the folder.")
    else:
        text = _("Installation failed ({detail}). Behind a firewall, choose a folder of wheels under Advanced.")
    return text.format(detail=failure)


def _extensionInstalls(versions: str) -> bool:
    """Whether Slicer has a torch after the PyTorch extension has tried."""
    before = os.environ.get("PIP_CONSTRAINT")
    pins = [f"{name}=={version}" for name, version in installedVersions().items() if not _NOT_PINNED.fullmatch(name)]
    with tempfile.TemporaryDirectory() as folder:
        constraints = Path(folder, "constraints.txt")
        constraints.write_text("\n".join(pins), "utf-8")
        os.environ["PIP_CONSTRAINT"] = f"{before or ''} {constraints.as_uri()}".strip()  # Holds the rest in place.
        try:
            import PyTorchUtils

            PyTorchUtils.PyTorchUtilsLogic().installTorch(askConfirmation=False, torchVersionRequirement=versions)
        except Exception:
            logging.warning("The PyTorch extension failed, so torch goes into the worker's folder.", exc_info=True)
            return False
        finally:
            del os.environ["PIP_CONSTRAINT"]
            os.environ.update({"PIP_CONSTRAINT": before} if before else {})
    return "torch" not in missing(installedVersions())
