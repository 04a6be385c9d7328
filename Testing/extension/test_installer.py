"""What gets installed on each system, and a real pip run from a folder of wheels."""

import os
import sys
import zipfile
from importlib.metadata import version
from pathlib import Path
from types import SimpleNamespace
from urllib.parse import urlparse
from urllib.request import url2pathname

import pytest
from packaging.requirements import Requirement

from ctmar import MarError
from SlicerMARLib import GraphMARLogic
from SlicerMARLib.Worker import Folders, Installer
from SlicerMARLib.Worker.Client import Worker
from SlicerMARLib.Worker.Installer import Plan, installedVersions, makePlan, missing

SLICER = {"numpy": "2.4.6", "scipy": "1.17.1"}
COMPLETE = {**SLICER, "torch": "2.12.1+cu126", "numba": "0.63.0", "safetensors": "0.7.0"}


@pytest.fixture
def logic(tmp_path, monkeypatch):
    monkeypatch.setenv("SLICERMAR_HOME", str(tmp_path / "home é"))
    logic = GraphMARLogic(Worker())
    yield logic
    assert not logic.worker.running


@pytest.fixture
def wheels(tmp_path):
    folder = tmp_path / "my wheels"
    folder.mkdir()
    for name in ("safetensors", "other"):
        with zipfile.ZipFile(folder / f"{name}-99.0-py3-none-any.whl", "w") as wheel:
            info = f"{name}-99.0.dist-info"
            wheel.writestr(f"{name}.py", "raise ImportError('the copy in the package folder')")
            wheel.writestr(f"{info}/METADATA", f"Metadata-Version: 2.1\nName: {name}\nVersion: 99.0\n")
            wheel.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
            wheel.writestr(f"{info}/RECORD", "")
    return str(folder)


def allows(plan, name, number):
    (requirement,) = (one for one in map(Requirement, plan.requirements) if one.name == name)
    return number in requirement.specifier


def test_missing_names_what_is_absent_old_or_incompatible():
    assert missing(SLICER) == ["torch", "numba", "safetensors"]
    assert missing(COMPLETE) == []
    assert missing({**COMPLETE, "torch": "1.13.1"}) == ["torch"]
    assert missing({**COMPLETE, "torch": "2.2.2"}) == ["numpy"]
    assert Installer.isReady()


def test_macos_bypasses_the_extension_and_gets_its_own_numpy():
    plan = makePlan(None, SLICER, "darwin", hasExtension=True)
    assert plan.torchFromExtension is None
    assert allows(plan, "torch", "2.2.2") and allows(plan, "numpy", "1.26.4") and not allows(plan, "numpy", "2.0.2")


def test_windows_avoids_torch_2_13_0():
    plan = makePlan(None, SLICER, "win32", hasExtension=False)
    assert allows(plan, "torch", "2.12.1") and not allows(plan, "torch", "2.13.0")
    assert "2.13.0" not in Requirement("torch" + makePlan(None, SLICER, "win32", True).torchFromExtension).specifier


def test_a_usable_torch_is_kept_and_wheels_bypass_the_extension(wheels, tmp_path):
    kept = makePlan(None, {**SLICER, "torch": "2.8.0"}, "linux", hasExtension=True)
    assert kept.torchFromExtension is None and "torch" not in " ".join(kept.requirements)
    offline = makePlan(wheels, SLICER, "linux", hasExtension=True)
    assert offline.torchFromExtension is None and allows(offline, "torch", "2.12.1")
    assert wheels in offline.question and "pypi.org" not in offline.question
    with pytest.raises(MarError, match=r"no \.whl files"):
        makePlan(str(tmp_path))


def test_wheels_go_whole_into_a_folder_that_only_the_worker_sees(logic, wheels):
    def contents():
        return installedVersions([str(Folders.packageFolder())]), list(Folders.dataFolder().iterdir())

    own = version("safetensors")
    logic.startInstall(Plan(("safetensors>=99",), None, wheels)).wait()
    installed = {"safetensors": "99.0"}, [Folders.packageFolder()]
    assert contents() == installed
    assert version("safetensors") == own

    with pytest.raises(MarError, match=r"other>=100.*missing wheels"):
        logic.startInstall(Plan(("other>=100",), None, wheels)).wait()
    cancelled = logic.startInstall(Plan(("other",), None, wheels))
    cancelled.poll()
    cancelled.cancel()
    assert contents() == installed


def test_the_worker_prefers_its_folder_and_names_a_broken_package(logic):
    Folders.packageFolder().mkdir(parents=True)
    (Folders.packageFolder() / "torch.py").write_text("raise ImportError('half installed')")
    with pytest.raises(MarError, match=r"half installed.*Reinstall packages"):
        logic.startDescribeDevice().wait()
    logic.worker.stop()


def test_the_extension_installs_torch_with_everything_else_pinned(logic, wheels, monkeypatch):
    seen = {}

    def install_torch(**options):
        address = os.environ["PIP_CONSTRAINT"].split()[-1]
        seen.update(options, pins=Path(url2pathname(urlparse(address).path)).read_text().split())

    extension = SimpleNamespace(PyTorchUtilsLogic=lambda: SimpleNamespace(installTorch=install_torch))
    monkeypatch.setitem(sys.modules, "PyTorchUtils", extension)
    before = os.environ.get("PIP_CONSTRAINT")
    logic.startInstall(Plan(("other",), ">=2.3", wheels)).wait()
    assert (seen["askConfirmation"], seen["torchVersionRequirement"]) == (False, ">=2.3")
    assert f"numpy=={version('numpy')}" in seen["pins"]
    assert not any(pin.startswith("torch") for pin in seen["pins"])
    assert os.environ.get("PIP_CONSTRAINT") == before
