"""Where the extension keeps what it installs and compiles. No scan is ever written there."""

from __future__ import annotations

import os
import platform
import sys
from pathlib import Path

SOURCES = Path(__file__).resolve().parents[2]
"""The folder that holds `SlicerMARLib` and `ctmar`."""


def dataFolder() -> Path:
    """Writable even when Slicer's own folder is not, and short, because torch's paths strain the Windows limit."""
    if chosen := os.environ.get("SLICERMAR_HOME"):
        return Path(chosen)
    if sys.platform == "darwin":
        return Path.home() / "Library/Application Support/SlicerMAR"
    variable = "LOCALAPPDATA" if sys.platform == "win32" else "XDG_DATA_HOME"
    return Path(os.environ.get(variable) or Path.home() / ".local/share") / "SlicerMAR"


def packageFolder() -> Path:
    """Packages that only the worker sees."""
    return dataFolder() / f"py{sys.version_info.major}{sys.version_info.minor}-{platform.machine().lower()}"


def kernelCache() -> Path | None:
    """For numba's compiled kernels. None in a checkout, which shares its own `__pycache__` with the command line."""
    return None if (SOURCES.parent / "pyproject.toml").is_file() else dataFolder() / "kernels"
