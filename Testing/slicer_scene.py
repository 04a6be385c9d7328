"""A real MRML scene from slicer-core, set up as the desktop application sets up its own."""

from contextlib import contextmanager

import numpy as np
import slicer
import slicer.util
import vtk
from vtk.util.numpy_support import vtk_to_numpy

VIEWS = {"Red": "Axial", "Yellow": "Sagittal", "Green": "Coronal"}


@contextmanager
def open_scene(cache_folder):
    """The scene, and its logics by name: those of modules, of the application and of each slice view."""
    scene = slicer.mrmlScene = slicer.vtkMRMLScene()
    cache = slicer.vtkCacheManager()
    cache.SetRemoteCacheDirectory(str(cache_folder))
    data_io = slicer.vtkDataIOManager()
    data_io.SetCacheManager(cache)
    scene.SetDataIOManager(data_io)

    application = slicer.vtkSlicerApplicationLogic()
    application.SetMRMLScene(scene)
    logics = {
        "Colors": slicer.vtkSlicerColorLogic(),
        "Volumes": slicer.vtkSlicerVolumesLogic(),
        "Segmentations": slicer.vtkSlicerSegmentationsModuleLogic(),
        "Sequences": slicer.vtkSlicerSequencesLogic(),
    }
    for name, logic in logics.items():
        logic.SetMRMLApplicationLogic(application)
        logic.SetMRMLScene(scene)
        application.SetModuleLogic(name, logic)
    logics["Colors"].AddDefaultColorNodes()
    slicer.vtkMRMLSliceNode.AddDefaultSliceOrientationPresets(scene)
    layout = scene.AddNode(slicer.vtkMRMLLayoutNode())
    for arrangement in ("SideBySide", "Conventional", "FourUp"):
        layout.AddLayoutDescription(getattr(layout, f"SlicerLayout{arrangement}View"), "<layout/>")
    views = vtk.vtkCollection()
    for name, orientation in VIEWS.items():
        view = logics[name] = slicer.vtkMRMLSliceLogic()
        view.SetMRMLApplicationLogic(application)
        view.SetMRMLScene(scene)
        view.AddSliceNode(name).SetOrientation(orientation)
        view.ResizeSliceNode(420, 420)
        views.AddItem(view)
    application.SetSliceLogics(views)
    try:
        yield scene, {**logics, "Application": application}
    finally:
        scene.Clear()
        del slicer.mrmlScene


def render(view):
    """What a slice logic would put on screen, as (rows, columns, RGB)."""
    view.UpdatePipeline()
    source = view.GetImageDataConnection().GetProducer()
    source.Update()
    image = source.GetOutputDataObject(0)
    rgba = vtk_to_numpy(image.GetPointData().GetScalars()).reshape(*image.GetDimensions()[1::-1], 4)[::-1]
    return rgba[..., :3] * (rgba[..., 3:] > 0)


def ijk_to_ras(node):
    matrix = vtk.vtkMatrix4x4()
    node.GetIJKToRASMatrix(matrix)
    return slicer.util.arrayFromVTKMatrix(matrix)


def add_phantom(phantom, name="CT"):
    """Slightly turned and off centre, so that a lost geometry shows."""
    cos, sin = np.cos(0.2), np.sin(0.2)
    matrix = np.array([[-cos, sin, 0, 190], [-sin, -cos, 0, 170], [0, 0, 1, -35], [0, 0, 0, 1]])
    matrix[:3, :3] *= phantom.spacing[::-1]
    return slicer.util.addVolumeFromArray(phantom.corrupted, matrix, name)


def add_sequence(frames):
    """Move volumes out of the scene, into a sequence."""
    sequence = slicer.mrmlScene.AddNewNodeByClass("vtkMRMLSequenceNode", "4D")
    for number, frame in enumerate(frames):
        sequence.SetDataNodeAtValue(frame, str(10 * number))
        slicer.mrmlScene.RemoveNode(frame)
    return sequence


def segment_voxels(segmentation, identifier, volume):
    """A segment on a volume's grid, as Slicer's own export gives it."""
    labels = slicer.mrmlScene.AddNewNodeByClass("vtkMRMLLabelMapVolumeNode")
    export = slicer.vtkSlicerSegmentationsModuleLogic.ExportSegmentsToLabelmapNode
    assert export(segmentation, [identifier], labels, volume, slicer.vtkSegmentation.EXTENT_REFERENCE_GEOMETRY)
    return slicer.util.arrayFromVolume(labels) > 0


def reopen(scene, path):
    assert scene.WriteToMRB(str(path))
    scene.Clear()
    assert scene.ReadFromMRB(str(path), True)
