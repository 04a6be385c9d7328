"""Keeping widgets and the settings they show in step."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import slicer

from SlicerMARLib.Nodes.Settings import DEFAULTS, NODES, Settings


class Binding:
    """Calls `onEdit` with the changed settings when the user edits a control, and not when `show` does."""

    def __init__(self, controls: dict[str, Any], onEdit: Callable[[dict[str, Any]], None]) -> None:
        self._controls, self._onEdit, self._showing = controls, onEdit, True
        for name, widget in controls.items():
            self._connect(name, widget)
        self._showing = False

    def show(self, settings: Settings) -> None:
        self._showing = True
        try:
            for name, widget in self._controls.items():
                _setValue(name, widget, settings)
        finally:
            self._showing = False

    def _connect(self, name: str, widget: Any) -> None:
        def edited(value: Any) -> None:
            if not self._showing:
                self._onEdit({name: value})

        def segmentEdited() -> None:
            if not self._showing:  # Both at once, since the widget's two signals come in no promised order.
                self._onEdit({"metalSegmentation": widget.currentNode(), name: widget.currentSegmentID()})

        if name in NODES:
            widget.setMRMLScene(slicer.mrmlScene)
            widget.connect("currentNodeChanged(vtkMRMLNode*)", edited)
        elif name == "metalSegmentID":
            widget.setMRMLScene(slicer.mrmlScene)
            widget.connect("currentNodeChanged(vtkMRMLNode*)", segmentEdited)
            widget.connect("currentSegmentChanged(QString)", segmentEdited)
        elif name == "weights":
            widget.connect("currentPathChanged(QString)", edited)
        elif isinstance(DEFAULTS[name], bool):
            widget.connect("toggled(bool)", edited)
        elif isinstance(DEFAULTS[name], float):
            widget.connect("valueChanged(double)", edited)
        else:
            widget.connect("currentIndexChanged(int)", lambda index: edited(widget.itemData(index)))


def _setValue(name: str, widget: Any, settings: Settings) -> None:
    value = settings[name]
    if name in NODES:
        widget.setCurrentNode(value)
    elif name == "metalSegmentID":
        if widget.currentNode() is not settings["metalSegmentation"]:
            widget.setCurrentNode(settings["metalSegmentation"])
        if widget.currentNode() and widget.currentSegmentID() != value:
            widget.setCurrentSegmentID(value)
    elif name == "weights":
        if widget.currentPath != value:  # Setting it again would move the cursor of someone typing.
            widget.currentPath = value
    elif isinstance(value, bool):
        widget.checked = value
    elif isinstance(value, float):
        widget.value = value
    else:
        widget.currentIndex = max(0, widget.findData(value))
