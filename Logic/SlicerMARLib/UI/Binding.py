"""Keeping widgets and the settings they show in step."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import slicer

from SlicerMARLib.Nodes.Settings import DEFAULTS, NODES, Settings


class Binding:
    """Calls `onEdit` with a setting and its value when the user changes a control, and not when `show` does.

    A node selector also moves by itself as the scene changes. That only calls `onStray`, so that it is put back.
    """

    def __init__(
        self, controls: dict[str, Any], onEdit: Callable[[str, Any], None], onStray: Callable[[], None]
    ) -> None:
        self._controls, self._onEdit, self._onStray, self._muted = controls, onEdit, onStray, True
        self._segments: list[tuple[str, str]] = []
        for name, widget in controls.items():
            self._connect(name, widget)
        self._muted = False

    def show(self, settings: Settings) -> None:
        self._muted = True
        try:
            self._listSegments(settings["metalSegmentation"])
            for name, widget in self._controls.items():
                _setValue(name, widget, settings[name])
        finally:
            self._muted = False

    def release(self) -> None:
        """Reload only hides the old widgets, which would go on following the scene."""
        self._muted = True
        for name in NODES:
            self._controls[name].setMRMLScene(None)

    def _connect(self, name: str, widget: Any) -> None:
        def edited(value: Any) -> None:
            if not self._muted:
                self._onEdit(name, value)

        def strayed() -> None:
            if not self._muted:
                self._onStray()

        if name in NODES:
            widget.setMRMLScene(slicer.mrmlScene)
            widget.connect("nodeActivated(vtkMRMLNode*)", edited)
            widget.connect("currentNodeChanged(vtkMRMLNode*)", strayed)
        elif name == "weights":
            widget.connect("currentPathChanged(QString)", edited)
        elif isinstance(DEFAULTS[name], bool):
            widget.connect("toggled(bool)", edited)
        elif isinstance(DEFAULTS[name], float):
            widget.connect("valueChanged(double)", edited)
        else:
            widget.connect("currentIndexChanged(int)", lambda index: edited(widget.itemData(index)))

    def _listSegments(self, node: Any) -> None:
        identifiers = node.GetSegmentation().GetSegmentIDs() if node else ()
        segments = [(node.GetSegmentation().GetSegment(one).GetName(), one) for one in identifiers]
        if segments != self._segments:
            self._segments, box = segments, self._controls["metalSegmentID"]
            box.clear()
            for title, identifier in segments:
                box.addItem(title, identifier)


def _setValue(name: str, widget: Any, value: Any) -> None:
    if name in NODES:
        if widget.currentNode() is not value:
            widget.setCurrentNode(value)
    elif name == "weights":
        if widget.currentPath != value:  # Setting it again would move the cursor of someone typing.
            widget.currentPath = value
    elif isinstance(value, bool):
        widget.checked = value
    elif isinstance(value, float):
        widget.value = value
    else:
        widget.currentIndex = widget.findData(value)
