"""The archive, the CMake build and a plain checkout each give Slicer working modules."""

import ast
import importlib.metadata
import json
import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from SlicerMARLib.Worker.Folders import packageFolder
from SlicerMARLib.Worker.Plan import OLDEST

ROOT = Path(__file__).parents[2]
NAME = "MetalArtifactReduction"
MODULES = "lib/Slicer-5.12/qt-scripted-modules"
IN_SLICER, WITH_TORCH = {"numpy", "scipy", "pillow", "pydicom", "simpleitk"}, {"jinja2"}

# Slicer's macros need a Slicer build tree. This copies what they are given to where they would install it.
SLICER_CONFIG = """
set(Slicer_USE_FILE "${CMAKE_CURRENT_LIST_DIR}/empty.cmake")
set(Slicer_EXTENSION_GENERATE_CONFIG "${Slicer_USE_FILE}")
set(Slicer_EXTENSION_CPACK "${Slicer_USE_FILE}")
function(slicerMacroBuildScriptedModule)
  cmake_parse_arguments(MY "WITH_GENERIC_TESTS" "NAME" "SCRIPTS;RESOURCES" ${ARGN})
  if(MY_UNPARSED_ARGUMENTS OR NOT MY_SCRIPTS)
    message(FATAL_ERROR "Bad arguments: ${ARGN}")
  endif()
  foreach(file IN LISTS MY_SCRIPTS MY_RESOURCES)
    configure_file("${file}" "${CMAKE_BINARY_DIR}/installed/${file}" COPYONLY)
  endforeach()
endfunction()
"""

MAIN_JOB = """
import sys, tempfile
from pathlib import Path
modules, testing, *absent = sys.argv[1:]
sys.path = [folder for folder in sys.path if not Path(folder, "ctmar").exists()] + [modules, testing]
sys.modules.update(dict.fromkeys(absent))
from desktop import open_desktop
from slicer_scene import open_scene
with open_scene(tempfile.gettempdir()) as (scene, logics), open_desktop(logics, modules) as desktop:
    desktop.module("GraphMARModule").GraphMARModuleTest().runTest()
    import ctmar
    from SlicerMARLib.SelfTest import settle
    assert ctmar.__file__.startswith(modules)
    panel, desktop.folder = desktop.widget("GraphMARModule").panel, Path.cwd()
    for button in (panel.form.saveButton, panel.form.exportButton):
        button.click()
        settle(panel)
        assert panel.form.statusLabel.text.startswith(("Saved", "Exported")), panel.form.statusLabel.text
"""


def build(folder, *options):
    command = [sys.executable, ROOT / "Packaging/build_extension.py", "--output", folder, *options]
    subprocess.run(command, check=True, capture_output=True)
    (archive,) = folder.glob("*.zip")
    return archive


def files_in(folder):
    paths = (path for path in folder.rglob("*") if path.is_file() and "__pycache__" not in path.parts)
    return {path.relative_to(folder).as_posix() for path in paths}


@pytest.fixture(scope="module")
def unpacked(tmp_path_factory):
    folder = tmp_path_factory.mktemp("extension é")
    shutil.unpack_archive(build(folder, "--slicer", "5.10", "--slicer", "5.12.3"), folder)
    return folder / NAME


def test_the_archive_is_laid_out_as_the_extensions_manager_expects(unpacked):
    files = files_in(unpacked / MODULES)
    assert files == files_in(unpacked / MODULES.replace("5.12", "5.10"))
    assert {name for name in files if "/" not in name} == {"GraphMARModule.py", "MARMambaModule.py"}
    assert {"ctmar/networks/shipped/marmamba.safetensors", "Resources/Icons/MARMambaModule.png"} <= files
    lines = (unpacked / f"share/Slicer-5.12/{NAME}.s4ext").read_text().splitlines()
    description = dict(line.split(" ", 1) for line in lines)
    entry = json.loads((unpacked.parent / f"{NAME}.json").read_text())
    assert (entry["scm_url"], entry["category"]) == (description["scmurl"], "Filtering")
    assert entry["scm_url"].endswith(f"/Slicer{NAME}.git") and "$schema" in entry
    for key in ("iconurl", "screenshoturls"):
        assert (ROOT / re.search("Resources/.*", description[key])[0]).is_file()
    assert (unpacked / "share/Slicer-5.12/LICENSE").is_file()


def test_the_macos_archive_has_the_revision_in_its_paths(tmp_path):
    with zipfile.ZipFile(build(tmp_path, "--slicer", "5.12", "--macos-revision", "34045")) as archive:
        assert f"{NAME}/Slicer.app/Contents/Extensions-34045/{NAME}/{MODULES}/GraphMARModule.py" in archive.namelist()


@pytest.mark.skipif(not shutil.which("cmake"), reason="needs CMake")
def test_cmake_installs_the_same_files(unpacked, tmp_path):
    (tmp_path / "SlicerConfig.cmake").write_text(SLICER_CONFIG)
    (tmp_path / "empty.cmake").touch()
    subprocess.run(["cmake", "-S", ROOT, "-B", tmp_path / "build", f"-DSlicer_DIR={tmp_path}"], check=True)
    assert files_in(tmp_path / "build/installed") == files_in(unpacked / MODULES)


def modules_of(packages):
    found = importlib.metadata.packages_distributions()
    return {module for module, names in found.items() if {name.lower().replace("_", "-") for name in names} & packages}


def test_the_unpacked_archive_passes_its_self_test_with_only_the_packages_that_users_have(
    unpacked, tmp_path, monkeypatch
):
    monkeypatch.setenv("SLICERMAR_HOME", str(tmp_path / "home"))
    for name in ("NUMBA_CACHE_DIR", "PYTHONPATH"):
        monkeypatch.delenv(name, raising=False)
    listed = re.search(r"^dependencies = \[(.*?)^\]", (ROOT / "pyproject.toml").read_text(), re.S | re.M)[1]
    not_in_slicer = set(re.findall(r'^ +"([\w-]+)', listed.lower(), re.M)) - IN_SLICER
    packageFolder().mkdir(parents=True)
    for module in modules_of(not_in_slicer - set(OLDEST) - WITH_TORCH):
        (packageFolder() / f"{module}.py").write_text("raise ModuleNotFoundError(__name__ + ' is not installed')")
    command = [sys.executable, "-c", MAIN_JOB, unpacked / MODULES, ROOT / "Testing", *modules_of(not_in_slicer)]
    subprocess.run(command, cwd=tmp_path, check=True)
    assert list((tmp_path / "home/kernels").rglob("*.nbi"))
    assert not list(unpacked.rglob("*.nbi"))


@pytest.mark.parametrize("name", ["GraphMAR", "MARMamba"])
def test_a_module_in_a_checkout_is_found_and_loads_nothing_heavy(name):
    folder = ROOT / f"{name}Module"
    classes = [node for node in ast.parse((folder / f"{name}Module.py").read_text()).body if hasattr(node, "bases")]
    assert (classes[0].name, ast.unparse(classes[0].bases[0])) == (f"{name}Module", "ScriptedLoadableModule")
    assert not (folder / "__init__.py").exists()
    script = (
        "import os, sys; sys.path = [one for one in sys.path if not os.path.isdir(one + '/ctmar')]; "
        f"from {name}Module import {name}Logic; "
        f"print({name}Logic.method, *{{'torch', 'numba', 'scipy', 'SimpleITK', 'pydicom', 'qt'}} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], cwd=folder, text=True).split() == [name.lower()]
