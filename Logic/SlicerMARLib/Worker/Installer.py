"""Installing what the networks need, without touching any package that Slicer has.

Everything goes into a folder that only the worker sees, which appears whole or not at all. The exception is torch when
the PyTorch extension is there to choose a build for the graphics card.
"""

from __future__ import annotations

import importlib.metadata
import importlib.util
import os
import re
import shutil
import sys
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ctmar import MarError
from SlicerMARLib.Translation import tr as _
from SlicerMARLib.Worker.Client import Worker
from SlicerMARLib.Worker.Folders import packageFolder
from SlicerMARLib.Worker.Run import Run, Steps

Versions = Mapping[str, str]
OLDEST = {"torch": "2.2", "numba": "0.59", "safetensors": "0.4", "numpy": "1.26", "scipy": "1.11"}
_TORCH_FAMILY = re.compile(r"torch.*|triton|sympy|nvidia-.*|cuda-.*|light-the-torch")


@dataclass(frozen=True)
class Plan:
    requirements: tuple[str, ...]
    """For the worker's folder. It has its own numpy and scipy, since numba often lags behind Slicer's."""
    torchFromExtension: str | None
    """The versions to ask the PyTorch extension for, or None to leave it out."""
    wheels: str | None

    @property
    def question(self) -> str:
        lines = [
            _("Metal artifact reduction needs these Python packages: {packages}.").format(
                packages=", ".join(self.requirements)
            ),
            _("They come from {source} and go into {folder}. Slicer's own packages stay as they are.").format(
                source=self.wheels or "pypi.org", folder=packageFolder()
            ),
        ]
        if self.torchFromExtension:
            lines.append(_("The PyTorch extension will install torch. Slicer does not respond while it does."))
        elif sys.platform == "win32" and not self.wheels and any("torch" in name for name in self.requirements):
            lines.append(_("This torch runs on the CPU. To use an NVIDIA card, install the PyTorch extension first."))
        lines.append(_("This takes a few minutes and up to several GB, once. No scan leaves this computer. Install?"))
        return "\n\n".join(lines)


def installedVersions(folders: list[str] | None = None) -> dict[str, str]:
    """What Python would import from `folders`, by default Slicer's, found without importing it."""
    found = reversed(list(importlib.metadata.distributions(path=folders or sys.path)))
    named = (one.metadata for one in found)
    return {one["Name"].lower().replace("_", "-"): one["Version"] for one in named if "Name" in one}


def _release(version: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", version)[:2]))


def missing(versions: Versions) -> list[str]:
    """The packages that are absent, too old or at odds with each other."""
    names = [name for name, oldest in OLDEST.items() if _release(versions.get(name, "0")) < _release(oldest)]
    if not names and _release(versions["torch"]) < (2, 3) and _release(versions["numpy"]) >= (2,):
        return ["numpy"]  # torch 2.2 cannot exchange arrays with numpy 2.
    return names


def isReady() -> bool:
    versions = {}
    for name in OLDEST:  # By name, because listing every package is slow and this precedes every run.
        for found in importlib.metadata.distributions(name=name, path=[str(packageFolder()), *sys.path]):
            versions[name] = found.version
            break
    return not missing(versions)


def makePlan(
    wheels: str | None = None,
    versions: Versions | None = None,
    system: str = sys.platform,
    hasExtension: bool | None = None,
) -> Plan:
    """What to install into a Slicer that has `versions`. The defaults describe this one."""
    versions = installedVersions() if versions is None else versions
    if hasExtension is None:
        hasExtension = importlib.util.find_spec("PyTorchUtils") is not None
    if wheels and not any(Path(wheels).glob("*.whl")):
        raise MarError(_("The folder of wheels holds no .whl files. Choose another under Advanced, or clear it."))
    needsTorch = "torch" in missing(versions)
    oldNumpy = system == "darwin" if needsTorch else _release(versions["torch"]) < (2, 3)
    requirements = [f"{name}>={oldest}" for name, oldest in OLDEST.items() if name not in ("torch", "numpy")]
    requirements.append(f"numpy>={OLDEST['numpy']}" + (",<2" if oldNumpy else ""))
    # The paths in torch 2.13.0 are too long for Windows. Intel macOS, which Slicer is built for, ends at 2.2.2.
    torch = {"darwin": ">=2.2", "win32": ">=2.3,!=2.13.0"}.get(system, ">=2.3")
    # On macOS that extension replaces Slicer's numpy, and behind a firewall it cannot download.
    fromExtension = needsTorch and hasExtension and system != "darwin" and not wheels
    if needsTorch and not fromExtension:
        requirements.insert(0, f"torch{torch}")
    return Plan(tuple(requirements), torch if fromExtension else None, wheels or None)


def install(run: Run[Any], worker: Worker, plan: Plan) -> Steps[None]:
    if worker.jobs:
        raise MarError(_("Other work is still running. Let it finish or cancel it, then install."))
    if plan.torchFromExtension:
        run.detail = _("The PyTorch extension is installing torch.")
        yield
        _installTorchWithExtension(plan.torchFromExtension)
    folder = packageFolder()
    staged, replaced = folder.with_suffix(".new"), folder.with_suffix(".old")
    arguments = ["install", "--target", str(staged), "--only-binary=:all:", "--progress-bar=off", "--no-input"]
    arguments += ["--no-warn-conflicts", "--disable-pip-version-check", "--retries=2"]
    arguments += ["--no-index", "--find-links", plan.wheels] if plan.wheels else []
    worker.stop()  # A warm worker holds the old packages open.
    try:
        for leftover in (staged, replaced):
            shutil.rmtree(leftover, ignore_errors=True)
        with run.owning(worker.submit("install", arguments=[*arguments, *plan.requirements])) as job:
            for _step in run.follow(job):
                run.detail = "".join(worker.output()[-1:]).strip()[:120]
                yield
        if job.result is None or job.result["failed"]:
            raise MarError(_pipFailure(worker.output(), plan))
        worker.stop()
        if folder.exists():
            folder.rename(replaced)
        staged.rename(folder)
    except OSError as error:
        message = _("The packages could not be put in place ({detail}). Close other Slicer windows and try again.")
        raise MarError(message.format(detail=error)) from error
    finally:
        run.detail = ""
        worker.stop()
        for leftover in (staged, replaced):
            shutil.rmtree(leftover, ignore_errors=True)


def _pipFailure(output: list[str], plan: Plan) -> str:
    cause = next((line for line in output if line.startswith("ERROR")), "".join(output[-1:]))
    if plan.wheels:
        text = _("Installation failed ({detail}). Add the missing wheels for this Python and system to the folder.")
    else:
        text = _("Installation failed ({detail}). Behind a firewall, choose a folder of wheels under Advanced.")
    return text.format(detail=cause.strip())


def _installTorchWithExtension(versions: str) -> None:
    import PyTorchUtils

    before = os.environ.get("PIP_CONSTRAINT")
    pins = [f"{name}=={version}" for name, version in installedVersions().items() if not _TORCH_FAMILY.fullmatch(name)]
    with tempfile.TemporaryDirectory() as folder:
        constraints = Path(folder, "constraints.txt")
        constraints.write_text("\n".join(pins), "utf-8")
        os.environ["PIP_CONSTRAINT"] = f"{before or ''} {constraints.as_uri()}".strip()  # Holds the rest in place.
        try:
            PyTorchUtils.PyTorchUtilsLogic().installTorch(askConfirmation=False, torchVersionRequirement=versions)
        except Exception as error:
            message = _(
                "The PyTorch extension could not install torch ({detail}). Try its PyTorch Utils module or, behind "
                "a firewall, choose a folder of wheels under Advanced."
            )
            raise MarError(message.format(detail=error)) from error
        finally:
            del os.environ["PIP_CONSTRAINT"]
            os.environ.update({"PIP_CONSTRAINT": before} if before else {})
