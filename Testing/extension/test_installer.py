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
from SlicerMARLib.Worker import Folders
from SlicerMARLib.Worker.Client import Worker
from SlicerMARLib.Worker.Plan import Plan, installedVersions, isReady, makePlan, missing

SLICER = {"numpy": "2.4.6", "scipy": "1.17.1"}
COMPLETE = {**SLICER, "torch": "2.12.1+cu126", "numba": "0.63.0", "safetensors": "0.7.0", "scikit-image": "0.26"}


@pytest.fixture
def logic(tmp_path, monkeypatch):
    monkeypatch.setenv("SLICERMAR_HOME", str(tmp_path / "home é"))
    for name in [name for name in os.environ if name.startswith("PIP_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("PIP_CONFIG_FILE", os.devnull)
    logic = GraphMARLogic(Worker())
    yield logic
    assert not logic.worker.running


def add_wheel(folder, name, number):
    folder.mkdir(parents=True, exist_ok=True)
    path, info = folder / f"{name}-{number}-py3-none-any.whl", f"{name}-{number}.dist-info"
    with zipfile.ZipFile(path, "w") as wheel:
        wheel.writestr(f"{name}.py", "raise ImportError('the copy in the package folder')")
        wheel.writestr(f"{info}/METADATA", f"Metadata-Version: 2.1\nName: {name}\nVersion: {number}\n")
        wheel.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        wheel.writestr(f"{info}/RECORD", "")
    return path


@pytest.fixture
def wheels(tmp_path):
    for name in ("safetensors", "other", "torch"):
        add_wheel(tmp_path / "my wheels", name, "99.0")
    return str(tmp_path / "my wheels")


def allows(plan, name, number):
    requirements = map(Requirement, [*plan.requirements, f"torch{plan.torch}" if plan.torch else "none"])
    (requirement,) = (one for one in requirements if one.name == name)
    return number in requirement.specifier


def installed_by(logic, plan, confirm=lambda question: False):
    logic.startInstall(plan, confirm).wait()
    return installedVersions([str(Folders.packageFolder())])


def use_extension(monkeypatch, install_torch):
    extension = SimpleNamespace(PyTorchUtilsLogic=lambda: SimpleNamespace(installTorch=install_torch))
    monkeypatch.setitem(sys.modules, "PyTorchUtils", extension)


def test_missing_names_what_is_absent_old_or_incompatible():
    assert missing(SLICER) == ["torch", "numba", "safetensors", "scikit-image"]
    assert missing(COMPLETE) == []
    assert missing({**COMPLETE, "torch": "1.13.1"}) == ["torch"]
    assert missing({**COMPLETE, "torch": "2.2.2"}) == ["numpy"]
    assert isReady()


def test_macos_bypasses_the_extension_and_gets_its_own_numpy():
    plan = makePlan(None, SLICER, "darwin", hasExtension=True)
    assert not plan.tryExtension
    assert allows(plan, "torch", "2.2.2") and allows(plan, "numpy", "1.26.4") and not allows(plan, "numpy", "2.0.2")


def test_windows_avoids_torch_2_13_0():
    plan = makePlan(None, SLICER, "win32", hasExtension=False)
    assert allows(plan, "torch", "2.12.1") and not allows(plan, "torch", "2.13.0")
    assert makePlan(None, SLICER, "win32", hasExtension=True).tryExtension


@pytest.mark.parametrize(("driver", "size"), [(None, "1.5 GB"), ("/usr/bin/nvidia-smi", "6.0 GB")])
def test_linux_gets_cuda_only_with_a_driver_and_hears_the_size_first(monkeypatch, driver, size):
    monkeypatch.setattr("shutil.which", lambda name: driver)
    plan = makePlan(None, SLICER, "linux", hasExtension=False)
    assert bool(plan.cpuIndex) == (driver is None)
    assert size in plan.question


def test_the_cpu_build_wins_and_the_large_one_needs_consent(logic, wheels, tmp_path):
    index, questions = tmp_path / "index", []
    plan = Plan((), ">=2.3", cpuIndex=index.as_uri(), wheels=wheels)
    with pytest.raises(MarError, match="Installation failed"):
        installed_by(logic, plan, questions.append)
    assert "could not be had" in questions[0]
    assert not list(Folders.dataFolder().iterdir())
    wheel = add_wheel(index / "torch", "torch", "98.0+cpu")
    (index / "torch/index.html").write_text(f'<a href="{wheel.name}">torch</a>')
    assert installed_by(logic, plan) == {"torch": "98.0+cpu"}


def test_a_usable_torch_is_kept_and_wheels_bypass_the_extension(wheels, tmp_path):
    kept = makePlan(None, {**SLICER, "torch": "2.8.0"}, "linux", hasExtension=True)
    assert not (kept.tryExtension or kept.torch or kept.cpuIndex)
    offline = makePlan(wheels, SLICER, "linux", hasExtension=True)
    assert not (offline.tryExtension or offline.cpuIndex) and allows(offline, "torch", "2.12.1")
    assert wheels in offline.question and "pypi.org" not in offline.question
    with pytest.raises(MarError, match=r"no \.whl files"):
        makePlan(str(tmp_path))


def test_wheels_go_whole_into_a_folder_that_only_the_worker_sees(logic, wheels):
    def contents():
        return installedVersions([str(Folders.packageFolder())]), list(Folders.dataFolder().iterdir())

    own = version("safetensors")
    logic.startInstall(Plan(("safetensors>=99",), wheels=wheels)).wait()
    installed = {"safetensors": "99.0"}, [Folders.packageFolder()]
    assert contents() == installed
    assert version("safetensors") == own

    with pytest.raises(MarError, match=r"other>=100.*missing wheels"):
        logic.startInstall(Plan(("other>=100",), wheels=wheels)).wait()
    cancelled = logic.startInstall(Plan(("other",), wheels=wheels))
    cancelled.poll()
    cancelled.cancel()
    assert contents() == installed


def test_the_worker_prefers_its_folder_and_names_a_broken_package(logic):
    Folders.packageFolder().mkdir(parents=True)
    (Folders.packageFolder() / "torch.py").write_text("raise ImportError('half installed')")
    with pytest.raises(MarError, match=r"half installed.*Reinstall packages"):
        logic.startDescribeDevice().wait()
    logic.worker.stop()


def test_the_extension_installs_torch_with_everything_but_pip_pinned(logic, wheels, monkeypatch):
    seen = {}

    def install_torch(**options):
        address = os.environ["PIP_CONSTRAINT"].split()[-1]
        seen.update(options, pins=Path(url2pathname(urlparse(address).path)).read_text().split())

    use_extension(monkeypatch, install_torch)
    assert installed_by(logic, Plan(("other",), ">=2.3", True, wheels=wheels)) == {"other": "99.0"}
    assert (seen["askConfirmation"], seen["torchVersionRequirement"]) == (False, ">=2.3")
    assert f"numpy=={version('numpy')}" in seen["pins"]
    assert not any(pin.startswith(("torch", "pip==")) for pin in seen["pins"])
    assert "PIP_CONSTRAINT" not in os.environ


def test_torch_goes_into_the_workers_folder_if_the_extension_fails(logic, wheels, monkeypatch):
    use_extension(monkeypatch, lambda **options: 1 / 0)
    assert installed_by(logic, Plan((), ">=2.3", True, wheels=wheels)) == {"torch": "99.0"}
