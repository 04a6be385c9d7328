"""The tutorial, and what only the real application does to the panel. test_desktop.py runs this inside Slicer."""

import sys
import tempfile
import unittest
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

import numpy as np
import pydicom
import slicer
from slicer.util import arrayFromVolume

from ctmar.phantom import make_phantom
from desktop_user import answering, choose, open_module, press, run_and_quit, wait
from slicer_scene import add_phantom, add_sequence
from SlicerMARLib.SelfTest import clickThroughTutorial

scene, layouts, hierarchy = slicer.mrmlScene, slicer.app.layoutManager(), slicer.mrmlScene.GetSubjectHierarchyNode
FOUR_UP = slicer.vtkMRMLLayoutNode.SlicerLayoutFourUpView


def shown(layer="Background"):
    views = [layouts.sliceWidget(name).sliceLogic() for name in ("Red", "Yellow")]
    return [getattr(view, f"Get{layer}Layer")().GetVolumeNode() for view in views]


def volumes():
    return {node.GetName() for node in slicer.util.getNodesByClass("vtkMRMLVolumeNode")}


class InSlicer(unittest.TestCase):
    def setUp(self):
        scene.Clear()
        layouts.setLayout(FOUR_UP)
        self.folder = Path(self.enterContext(tempfile.TemporaryDirectory()))
        self.panel = open_module()

    def corrected(self):
        add_phantom(make_phantom(size=128))
        choose(self.panel, "method", "li")
        press(self.panel, "apply")
        return self.panel.results.outputs

    def reopen(self):
        self.assertTrue(slicer.util.saveScene(str(self.folder / "scene.mrb")))
        scene.Clear()
        wait(self.panel)
        slicer.util.loadScene(str(self.folder / "scene.mrb"))
        wait(self.panel)
        return self.panel.results.outputs

    def test_tutorial(self):
        panel = self.panel
        press(panel, "sample")
        self.assertEqual(shown("Label")[0].GetName(), "Metal found")
        press(panel, "apply")
        nodes = panel.results.outputs
        self.assertEqual(shown(), [nodes.input, nodes.corrected])
        width = nodes.input.GetImageData().GetDimensions()[0] * nodes.input.GetSpacing()[0]
        for name in ("Red", "Yellow"):
            self.assertAlmostEqual(min(layouts.sliceWidget(name).mrmlSliceNode().GetFieldOfView()[:2]), width, delta=9)
        panel.form.controls["showUncertainty"].click()
        self.assertEqual(shown("Foreground"), [None, nodes.uncertainty])
        press(panel, "segment")
        self.assertTrue(layouts.threeDWidget(0).visible)
        with answering(self.folder) as questions:
            press(panel, "save")
            press(panel, "export")
        self.assertIn("made-up patient ID", *questions)
        self.assertEqual(len(list((self.folder / "graphmar-1").iterdir())), 5)
        for name in ("Metal", "Bone"):
            model, storage = slicer.vtkMRMLModelNode(), slicer.vtkMRMLModelStorageNode()
            storage.SetFileName(str(self.folder / f"{name.lower()}.stl"))
            self.assertTrue(storage.ReadData(model))
            surface = nodes.segmentation.GetClosedSurfaceInternalRepresentation(name)
            np.testing.assert_allclose(model.GetPolyData().GetBounds(), surface.GetBounds(), atol=0.01)

    def test_reload_and_test(self):
        old = open_module("MARMambaModule")
        slicer.util.reloadScriptedModule("MARMambaModule")
        clickThroughTutorial(self, "MARMambaModule")
        self.assertIsNone(old.form.controls["input"].mrmlScene())

    def test_the_comparison_survives_reopening_and_other_modules(self):
        self.corrected()
        nodes = self.reopen()
        self.assertEqual(shown(), [nodes.input, nodes.corrected])
        other = open_module("MARMambaModule")
        choose(other, "method", "nmar")
        press(other, "apply")
        open_module()
        self.assertEqual(shown(), [nodes.input, nodes.corrected])

    def test_deleting_nodes_chooses_nothing_and_leaves_nothing_hidden(self):
        panel, first = self.panel, self.corrected()
        press(panel, "apply")
        nodes, controls = panel.results.outputs, panel.form.controls
        slicer.vtkSlicerSubjectHierarchyModuleLogic.CloneSubjectHierarchyItem(
            hierarchy(), hierarchy().GetItemByDataNode(nodes.corrected)
        )
        rois = [scene.AddNewNodeByClass("vtkMRMLMarkupsROINode") for _ in range(2)]
        choose(panel, "roi", rois[0])
        self.assertEqual(controls["result"].nodeCount(), 2)
        layouts.setLayout(FOUR_UP)
        for node in (first.corrected, rois[0], nodes.input):
            hierarchy().RemoveItem(hierarchy().GetItemByDataNode(node))
            wait(panel)
        self.assertEqual(layouts.layout, FOUR_UP)
        chosen = [controls[name].currentNode() for name in ("input", "roi", "result")]
        self.assertEqual(chosen, [None, None, nodes.corrected])
        self.assertEqual(sum("unblended" in name for name in volumes()), 1)

    def test_a_dicom_patient_keeps_its_identity_and_goes_whole(self):
        from DICOMLib import DICOMUtils

        first = self.panel.logic.exportDICOM(self.corrected(), self.folder / "scan", [])
        scene.Clear()
        with DICOMUtils.TemporaryDICOMDatabase(str(self.folder / "database")) as database:
            DICOMUtils.importDicom(str(self.folder / "scan"), database)
            DICOMUtils.loadPatientByUID(database.patients()[0])
            choose(self.panel, "method", "li")
            press(self.panel, "apply")
            with answering(self.folder) as questions:
                press(self.panel, "export")
        self.assertEqual(questions, [])
        exported = next((self.folder / "li-1").iterdir())
        self.assertEqual(*(pydicom.dcmread(path).PatientID for path in (first[0], exported)))
        study = hierarchy().GetItemParent(hierarchy().GetItemByDataNode(self.panel.settings["input"]))
        hierarchy().RemoveItem(hierarchy().GetItemParent(study))
        wait(self.panel)
        self.assertEqual(volumes(), set())

    def test_edits_survive_the_sliders_and_segmenting_again(self):
        panel, nodes = self.panel, self.corrected()
        arrayFromVolume(nodes.corrected)[3, 60:70, 60:70] = 77
        slicer.util.arrayFromVolumeModified(nodes.corrected)
        panel.form.controls["tau"].value = 0.2
        press(panel, "segment")
        self.assertTrue((arrayFromVolume(nodes.corrected)[3, 60:70, 60:70] == 77).all())
        slicer.util.selectModule("SegmentEditor")
        open_module()
        press(panel, "segment")
        self.assertNotIn("edited", panel.form.statusLabel.text)
        bone = slicer.util.arrayFromSegmentBinaryLabelmap(nodes.segmentation, "Bone", nodes.input)
        bone[:, :, :64] = 0
        slicer.util.updateSegmentBinaryLabelmapFromArray(bone, nodes.segmentation, "Bone", nodes.input)
        press(panel, "segment")
        self.assertIn("edited", panel.form.statusLabel.text)
        np.testing.assert_array_equal(
            slicer.util.arrayFromSegmentBinaryLabelmap(nodes.segmentation, "Bone", nodes.input), bone
        )

    def test_a_sequence_plays_with_its_correction_after_reopening(self):
        frames = [add_phantom(make_phantom(size=96)) for _ in range(2)]
        arrayFromVolume(frames[1])[:] = arrayFromVolume(frames[1])[..., ::-1]
        browser = scene.AddNewNodeByClass("vtkMRMLSequenceBrowserNode")
        browser.SetAndObserveMasterSequenceNodeID(add_sequence(frames).GetID())
        choose(self.panel, "method", "li")
        press(self.panel, "apply")
        nodes = self.reopen()
        for number in (1, 0):
            scene.GetFirstNodeByClass("vtkMRMLSequenceBrowserNode").SetSelectedItemNumber(number)
            wait(self.panel)
            self.assertEqual((self.panel.results.outputs, shown()), (nodes, [nodes.input, nodes.corrected]))
            before, after, metal = (arrayFromVolume(node) for node in (nodes.input, nodes.corrected, nodes.labels))
            np.testing.assert_array_equal(before[metal == 3], after[metal == 3])
            self.assertTrue((metal == 3).any() and (before != after).any())


def main():
    loader = unittest.TestLoader()
    loader.testNamePatterns = [f"*{word}*" for word in sys.argv[1:]] or None
    suite = loader.loadTestsFromTestCase(InSlicer)
    assert unittest.TextTestRunner(sys.__stderr__, verbosity=2).run(suite).wasSuccessful()


run_and_quit(main)
