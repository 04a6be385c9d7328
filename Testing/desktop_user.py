"""Using the panel in desktop Slicer as a person does. It runs inside Slicer, which has no pytest."""

import sys
import time
import traceback
from contextlib import contextmanager

import qt
import slicer

from SlicerMARLib.SelfTest import settle
from SlicerMARLib.Worker.Plan import isReady


def open_module(name="GraphMARModule"):
    slicer.util.selectModule(name)
    panel = slicer.util.getModuleWidget(name).panel
    wait(panel)
    return panel


def wait(panel):
    """Until the panel is idle, and Slicer has drawn what it did."""
    for _ in range(10):
        slicer.app.processEvents()
        settle(panel)
        time.sleep(0.02)


def press(panel, name):
    button = getattr(panel.form, name + "Button")
    assert button.enabled, panel.form.statusLabel.text
    button.click()
    wait(panel)


def choose(panel, name, value):
    control = panel.form.controls[name]
    if isinstance(value, str):
        control.currentIndex = control.findData(value)
    else:
        control.setCurrentNode(value)
        box = control.findChild(qt.QComboBox)
        box.activated(box.currentIndex)
    wait(panel)


@contextmanager
def answering(folder):
    """Accept every dialog, with `folder` where it asks for one. Yields the questions that were asked."""
    questions, timer = [], qt.QTimer()

    def answer():
        dialog = slicer.app.activeModalWidget()
        if dialog and dialog.inherits("QFileDialog"):
            dialog.setDirectory(str(folder))
            dialog.accept()
        elif dialog:
            questions.append(dialog.text)
            dialog.button(qt.QMessageBox.Ok).click()

    timer.connect("timeout()", answer)
    timer.start(200)
    try:
        yield questions
    finally:
        timer.stop()


def run_and_quit(main):
    """Slicer's exit status is 0 if `main` raises nothing."""

    def run():
        status = 1
        try:
            assert isReady(), "Press Apply once in this Slicer, to install the packages."
            qt.QCoreApplication.setAttribute(qt.Qt.AA_DontUseNativeDialogs)
            slicer.util.mainWindow().resize(1280, 800)
            main()
            status = 0
        except BaseException:
            traceback.print_exc(file=sys.__stderr__)
        slicer.util.exit(status)

    qt.QTimer.singleShot(0, run)
