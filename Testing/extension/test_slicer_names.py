"""Every Slicer and CTK name in use exists in the desktop application.

The panel can reach no widget member that its stand-in lacks, so checking the stand-ins checks the panel.
"""

import ast
import json
import re
from pathlib import Path

import pytest
import slicer

from desktop import MRML_WIDGETS, ctk, widgets

ROOT = Path(__file__).parents[2]
SOURCES = [*ROOT.glob("Logic/SlicerMARLib/**/*.py"), *ROOT.glob("*Module/*Module.py")]
NODES = [node for path in SOURCES for node in ast.walk(ast.parse(path.read_text("utf-8")))]
DOTTED = {ast.unparse(node) for node in NODES if isinstance(node, ast.Attribute)}
FROM_QT = {"text", "connect"}  # The list leaves out what is inherited from Qt's own classes.


@pytest.fixture(params=["v5.8.0", "v5.12.3", "HEAD"])
def api(request, shared):
    return json.loads((shared / "reference/slicer_api.json").read_text())["versions"][request.param]


def members(api, name, *kinds):
    found = {}
    while name in api["qt_classes"]:
        for kind in kinds:
            own = api["qt_classes"][name].get(kind) or {}
            found = {**(own if isinstance(own, dict) else dict.fromkeys(own)), **found}
        name = api["qt_classes"][name]["base"]
    return found


def used(prefix):
    names = {match[1] for name in DOTTED if (match := re.fullmatch(re.escape(prefix) + r"\.(\w+)", name))}
    assert names, prefix
    return names


def test_stand_ins_have_only_what_the_real_widgets_expose(api):
    assert used("ctk") == set(vars(ctk))
    for name in [*vars(ctk), *MRML_WIDGETS]:
        stand_in, properties = getattr(widgets, name), members(api, name, "properties")
        assert name in api["qt_classes"]
        assert all(properties[one]["writable"] for one in set(stand_in.properties) - FROM_QT), name
        assert set(stand_in.methods) <= set(members(api, name, "slots", "invokables")) - set(properties), name
        for signature in stand_in.signals:
            signal, types = signature.rstrip(")").split("(")
            assert types in members(api, name, "signals")[signal]


def test_names_under_slicer_exist(api):
    python = api["python"]
    assert used("slicer.util") <= {*python["slicer.util"]["functions"], *python["slicer.util"]["classes"]}
    assert used("slicer.app") - FROM_QT <= set(members(api, "qSlicerApplication", "slots", "invokables", "decorators"))
    assert "startupCompleted" in members(api, "qSlicerApplication", "signals")
    assert used("database") <= set(members(api, "ctkDICOMDatabase", "invokables"))
    assert used("parent") <= set(members(api, "qSlicerScriptedLoadableModule", "properties"))
    for name in used("slicer") - {"app", "util", "mrmlScene", *MRML_WIDGETS}:
        assert name.startswith("vtk") and hasattr(slicer, name), name
    for node in NODES:
        if isinstance(node, ast.ImportFrom) and node.module.startswith("slicer."):
            module = python[node.module]
            assert {alias.name for alias in node.names} <= {*module["functions"], *module["classes"]}


@pytest.mark.parametrize(
    ("module", "owner", "method"),
    [
        ("SampleData", "SampleDataLogic", "registerCustomSampleDataSource"),
        ("PyTorchUtils", "PyTorchUtilsLogic", "installTorch"),
    ],
)
def test_calls_into_other_modules_use_real_keywords(api, module, owner, method):
    (call,) = (node for node in NODES if isinstance(node, ast.Call) and getattr(node.func, "attr", "") == method)
    assert {one.arg for one in call.keywords} <= set(
        api["python"][module]["classes"][owner]["methods"][method]["params"]
    )


def test_translated_strings_are_literals_that_the_extractor_can_see():
    calls = [node for node in NODES if isinstance(node, ast.Call) and getattr(node.func, "id", "") == "_"]
    assert calls and all(isinstance(call.args[0], ast.Constant) for call in calls)


def test_only_the_ui_imports_qt():
    importing = {
        path.parent.name
        for path in SOURCES
        if re.search(r"^\s*(import|from) (qt|ctk)\b", path.read_text("utf-8"), re.M)
    }
    assert importing == {"UI"}
