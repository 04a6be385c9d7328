"""Sequences of volumes, such as a 4D CT. A browser shows one frame of each in a volume of the scene, its proxy."""

from __future__ import annotations

from typing import Any

import slicer
import slicer.util

from ctmar import MarError
from SlicerMARLib.Nodes.Volumes import VolumeNode, checkInput, inScene, nodesOfClass
from SlicerMARLib.Translation import tr as _


def _browsers(node: Any) -> list[Any]:
    return nodesOfClass(node.GetScene(), "vtkMRMLSequenceBrowserNode") if inScene(node) else []


def sequenceShownBy(volume: VolumeNode | None) -> Any:
    return next(filter(None, (browser.GetSequenceNode(volume) for browser in _browsers(volume))), None)


def sequenceOf(node: Any) -> Any:
    """The sequence that a sequence or browser node stands for. None for any other node."""
    if isinstance(node, slicer.vtkMRMLSequenceBrowserNode):
        return node.GetMasterSequenceNode()
    return node if isinstance(node, slicer.vtkMRMLSequenceNode) else None


def framesOf(sequence: Any) -> dict[str, VolumeNode]:
    """The volumes of a sequence, by their index value."""
    count = sequence.GetNumberOfDataNodes()
    if not count or not inScene(sequence):
        raise MarError(_("The sequence is empty, or not in a scene. Load a 4D CT and choose it."))
    frames = {sequence.GetNthIndexValue(number): sequence.GetNthDataNode(number) for number in range(count)}
    for frame in frames.values():
        checkInput(frame)
    return frames


def _browserOf(sequence: Any) -> Any:
    return next((one for one in _browsers(sequence) if one.IsSynchronizedSequenceNode(sequence, True)), None)


def proxyOf(sequence: Any) -> VolumeNode | None:
    browser = _browserOf(sequence)
    return browser.GetProxyNode(sequence) if browser else None


def shownIndexValue(sequence: Any) -> str:
    """That of the frame on screen. A sequence that nothing shows yet is given a browser and a proxy."""
    browser = _browserOf(sequence)
    if browser is None:
        browser = sequence.GetScene().AddNewNodeByClass("vtkMRMLSequenceBrowserNode", sequence.GetName())
        browser.SetAndObserveMasterSequenceNodeID(sequence.GetID())
    if browser.GetProxyNode(sequence) is None:
        browser.AddProxyNode(sequence.GetNthDataNode(0), sequence).CopyContent(sequence.GetNthDataNode(0))
    shown = browser.GetMasterSequenceNode().GetNthIndexValue(max(0, browser.GetSelectedItemNumber()))
    return sequence.GetNthIndexValue(max(0, sequence.GetItemNumberFromIndexValue(shown, False)))


def addSequence(model: Any, frames: dict[str, VolumeNode], proxy: VolumeNode) -> None:
    """Add a sequence that plays in step with `model`, in `proxy`. It takes over the voxels of `frames`."""
    sequence = model.GetScene().AddNewNodeByClass("vtkMRMLSequenceNode", proxy.GetName())
    sequence.SetIndexName(model.GetIndexName())
    sequence.SetIndexUnit(model.GetIndexUnit())
    sequence.SetIndexType(model.GetIndexType())
    for value, frame in frames.items():
        image = frame.GetImageData()
        frame.SetAndObserveImageData(None)  # Or it would be copied.
        for name in proxy.GetAttributeNames():
            frame.SetAttribute(name, proxy.GetAttribute(name))  # Playing gives the proxy those of each frame.
        sequence.SetDataNodeAtValue(frame, value).SetAndObserveImageData(image)
    browser = _browserOf(model)
    with slicer.util.NodeModify(browser):
        browser.AddSynchronizedSequenceNode(sequence)
        browser.AddProxyNode(proxy, sequence, False)
        browser.SetSaveChanges(sequence, True)  # Or playing on would erase the user's edits of a frame.


def removeSequence(proxy: VolumeNode) -> None:
    if sequence := sequenceShownBy(proxy):
        _browserOf(sequence).RemoveSynchronizedSequenceNode(sequence.GetID())
        proxy.GetScene().RemoveNode(sequence)
