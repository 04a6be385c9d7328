"""The checkout, in the desktop Slicer that CTMAR_SLICER names. It needs a screen, and Apply pressed once before."""

import os
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


@pytest.mark.skipif(not os.environ.get("CTMAR_SLICER"), reason="CTMAR_SLICER does not name Slicer's executable")
def test_the_panel_works_in_desktop_slicer():
    modules = [ROOT / "GraphMARModule", ROOT / "MARMambaModule"]
    command = [os.environ["CTMAR_SLICER"], "--no-splash", "--disable-settings", "--ignore-slicerrc"]
    command += ["--additional-module-paths", *modules, "--python-script", Path(__file__).with_name("in_slicer.py")]
    environment = {name: value for name, value in os.environ.items() if name not in ("PYTHONPATH", "QT_QPA_PLATFORM")}
    ended = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=1800)
    assert ended.returncode == 0 and "\nOK" in ended.stdout + ended.stderr, ended.stdout + ended.stderr
