"""Which packages a Slicer lacks, where each should come from, and what to tell the user beforehand."""

from __future__ import annotations

import importlib.metadata
import importlib.util
import os
import re
import shutil
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from ctmar import MarError
from SlicerMARLib.Translation import tr as _
from SlicerMARLib.Worker.Folders import packageFolder

Versions = Mapping[str, str]
OLDEST = {
    "torch": "2.2",
    "numba": "0.59",
    "safetensors": "0.4",
    "scikit-image": "0.22",
    "scipy": "1.11",
    "numpy": "1.26",
}
"""What the worker imports, besides the pydicom that every Slicer has."""
CPU_INDEX = "https://download.pytorch.org/whl/cpu"
_GIGABYTES = {"without torch": 0.6, "CPU": 1.5, "CUDA": 6.0}


@dataclass(frozen=True)
class Plan:
    requirements: tuple[str, ...]
    """For the worker's folder. It has its own numpy and scipy, since numba often lags behind Slicer's."""
    torch: str | None = None
    """The versions of torch to install, or None to use Slicer's."""
    tryExtension: bool = False
    """Whether to ask the PyTorch extension for it first."""
    cpuIndex: str | None = None
    """Where to get a build without CUDA, since the one for Linux on PyPI brings NVIDIA's libraries."""
    wheels: str | None = None
    system: str = sys.platform

    @property
    def gigabytes(self) -> float:
        """What the worker's folder will hold."""
        if self.wheels:  # Wheels unpack to about three times their size.
            return 3 * sum(path.stat().st_size for path in Path(self.wheels).glob("*.whl")) / 1e9
        isCUDA = self.system == "linux" and not self.cpuIndex
        return _GIGABYTES["without torch" if not self.torch else "CUDA" if isCUDA else "CPU"]

    @property
    def question(self) -> str:
        packages = [*([f"torch{self.torch}"] if self.torch else []), *self.requirements]
        lines = [
            _("Metal artifact reduction needs these Python packages: {packages}.").format(packages=", ".join(packages)),
            _("They come from {source} and take about {size:.1f} GB in {folder}.").format(
                source=self.wheels or "pypi.org", size=self.gigabytes, folder=packageFolder()
            ),
        ]
        if self.cpuIndex:
            text = _("No NVIDIA driver was found, so torch is the small build for the CPU, from {index}.")
            lines.append(text.format(index=self.cpuIndex))
        if self.tryExtension:
            lines.append(
                _(
                    "The PyTorch extension is asked for torch first, which it puts into Slicer, with up to 6 GB for an "
                    "NVIDIA card. Slicer does not respond meanwhile. It may change Slicer's pip, and no other package."
                )
            )
        elif self.system == "win32" and self.torch and not self.wheels:
            lines.append(_("This torch runs on the CPU. To use an NVIDIA card, install the PyTorch extension first."))
        lines.append(_("This takes a few minutes, once. No scan leaves this computer. Install?"))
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
    downloadsTorch = needsTorch and not wheels
    wantsCPU = downloadsTorch and system == "linux" and not shutil.which("nvidia-smi")
    return Plan(
        tuple(requirements),
        torch if needsTorch else None,
        downloadsTorch and hasExtension and system != "darwin",  # On macOS it would replace Slicer's numpy.
        os.environ.get("SLICERMAR_CPU_INDEX", CPU_INDEX) if wantsCPU else None,
        wheels or None,
        system,
    )
