"""A wheel built from the checkout is complete: installed elsewhere, it corrects a scan."""

import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
import SimpleITK as sitk

from ctmar.phantom import make_phantom

ROOT = Path(__file__).parents[2]


def pip(*arguments):
    subprocess.run([sys.executable, "-m", "pip", *arguments, "--quiet", "--no-deps", "--no-index"], check=True)


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    # From a copy, because setuptools would reuse what earlier builds left in the checkout.
    source = tmp_path_factory.mktemp("source")
    shutil.copytree(ROOT / "Logic", source / "Logic", ignore=shutil.ignore_patterns("__pycache__", "*.egg-info"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    pip("wheel", source, "--no-build-isolation", "--wheel-dir", source / "dist")
    (built,) = (source / "dist").iterdir()
    return built


def test_the_wheel_holds_every_source_file_and_both_networks(wheel):
    with zipfile.ZipFile(wheel) as archive:
        names = set(archive.namelist())
    assert {path.relative_to(ROOT / "Logic").as_posix() for path in (ROOT / "Logic").rglob("*.py")} <= names
    assert {"ctmar/networks/shipped/graphmar.safetensors", "ctmar/networks/shipped/marmamba.safetensors"} <= names


def test_the_installed_command_corrects_a_scan_outside_the_checkout(wheel, tmp_path):
    site = tmp_path / "site"
    pip("install", wheel, "--target", site)
    phantom = make_phantom(size=128)
    scan = sitk.GetImageFromArray(phantom.corrupted[:1])
    scan.SetSpacing(phantom.spacing[::-1])
    sitk.WriteImage(scan, tmp_path / "in.nii.gz")

    def run(*command):
        return subprocess.check_output(command, cwd=tmp_path, env={**os.environ, "PYTHONPATH": str(site)}, text=True)

    assert run(sys.executable, "-c", "import ctmar; print(ctmar.__file__)").startswith(str(site))
    assert "graphmar" in run(site / "bin" / "ctmar", "correct", "in.nii.gz", "out.nii.gz")
    corrected = sitk.GetArrayFromImage(sitk.ReadImage(tmp_path / "out.nii.gz"))
    assert np.any(corrected != phantom.corrupted[:1])
