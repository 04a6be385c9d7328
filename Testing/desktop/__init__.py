"""Enough of desktop Slicer to run the modules in a real Qt window, on a slicer-core scene."""

import importlib.util
import os
import sys
import unittest
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import slicer
import slicer.util
from PySide6 import QtCore, QtWidgets

from desktop import pythonqt, widgets
from desktop.pythonqt import Exposed, Wrapped

ROOT = Path(__file__).parents[2]
QT_WIDGETS = ("QCheckBox", "QComboBox", "QFormLayout", "QHBoxLayout", "QLabel", "QProgressBar", "QPushButton")
qt = SimpleNamespace(
    **{name: Exposed(getattr(QtWidgets, name)) for name in QT_WIDGETS}, QTimer=Exposed(QtCore.QTimer), Qt=QtCore.Qt
)
ctk = SimpleNamespace(**{name: Exposed(one) for name, one in vars(widgets).items() if name.startswith("ctk")})
MRML_WIDGETS = {name: Exposed(one) for name, one in vars(widgets).items() if name.startswith("qMRML")}


class ScriptedLoadableModule:
    def __init__(self, parent):
        self.parent = parent


class ScriptedLoadableModuleWidget:
    def __init__(self, parent):
        self.parent, self.layout = parent, parent.layout()
        self.moduleName = type(self).__name__.removesuffix("Widget")

    def setup(self):
        pass


class ModuleWindow(pythonqt.StandIn):
    properties = {"isEntered": False}  # noqa: RUF012


class Desktop:
    def __init__(self, logics, module_folder):
        self.logics, self.module_folder = logics, module_folder
        self.widgets, self.questions, self.on_startup = {}, [], []
        self.answer, self.folder = True, ""

    def module(self, name):
        """Load a module file as Slicer does, by its path."""
        spec = importlib.util.spec_from_file_location(name, Path(self.module_folder or ROOT / name, f"{name}.py"))
        sys.modules[name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules[name])
        return sys.modules[name]

    def widget(self, name):
        if name not in self.widgets:
            window = ModuleWindow()
            QtWidgets.QVBoxLayout(window)
            self._set_up(name, Wrapped(window))
            window.show()
        return self.widgets[name]

    def _set_up(self, name, parent):
        self.widgets[name] = getattr(self.module(name), f"{name}Widget")(parent)
        self.widgets[name].setup()

    def select(self, name):
        """Switch to a module, or with None to one of Slicer's own."""
        for widget in self.widgets.values():
            if widget.parent.isEntered:
                widget.parent.isEntered = False
                widget.exit()
        if name:
            self.widget(name).parent.isEntered = True
            self.widget(name).enter()

    def reload(self, name):
        """The old widgets live on, and enter() is not called."""
        self.widgets[name].cleanup()
        self._set_up(name, self.widgets[name].parent)

    def resize_views(self, layout, event):
        """A view gets its new size only from the event loop, and is zoomed as it does."""
        size = (420, 840) if layout.GetViewArrangement() == layout.SlicerLayoutSideBySideView else (420, 420)
        for name in ("Red", "Yellow"):
            QtCore.QTimer.singleShot(0, lambda name=name: self.logics[name].ResizeSliceNode(*size))

    def confirm(self, text):
        self.questions.append(text)
        return self.answer


@contextmanager
def open_desktop(logics, module_folder=None):
    os.environ.setdefault("QT_QPA_PLATFORM", "offscreen")
    application = QtWidgets.QApplication.instance() or QtWidgets.QApplication([])
    desktop = Desktop(logics, module_folder)
    app = SimpleNamespace(
        processEvents=application.processEvents,
        applicationLogic=lambda: logics["Application"],
        layoutManager=lambda: None,
        connect=lambda signature, callback: desktop.on_startup.append(callback),
    )
    bases = SimpleNamespace(
        ScriptedLoadableModule=ScriptedLoadableModule,
        ScriptedLoadableModuleWidget=ScriptedLoadableModuleWidget,
        ScriptedLoadableModuleTest=unittest.TestCase,
    )
    qt.QFileDialog = SimpleNamespace(getExistingDirectory=lambda parent, title: str(desktop.folder))
    slicer.mrmlScene.GetFirstNodeByClass("vtkMRMLLayoutNode").AddObserver("ModifiedEvent", desktop.resize_views)
    util = {
        "getModuleWidget": desktop.widget,
        "selectModule": desktop.select,
        "reloadScriptedModule": desktop.reload,
        "confirmOkCancelDisplay": desktop.confirm,
        "mainWindow": lambda: None,
    }
    stand_ins = {"qt": qt, "ctk": ctk, "slicer.ScriptedLoadableModule": bases}
    sys.modules.update(stand_ins)
    pythonqt.logged_errors.clear()
    try:
        if parts := sys.modules.get("SlicerMARLib.ModuleParts"):
            importlib.reload(parts)  # It may have been imported without a desktop.
        with (
            mock.patch.multiple(slicer, create=True, app=app, **MRML_WIDGETS),
            mock.patch.multiple(slicer.util, **util),
        ):
            try:
                yield desktop
            finally:
                for widget in desktop.widgets.values():
                    widget.cleanup()
                    widget.parent.close()
                slicer.mrmlScene.Clear()
    finally:
        for name in stand_ins:
            del sys.modules[name]
    if pythonqt.logged_errors:
        raise pythonqt.logged_errors[0]
