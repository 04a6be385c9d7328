"""The self-test of both modules: the tutorial, clicked through in the running application."""

from __future__ import annotations

import time
import unittest
from typing import Any

import numpy as np
import slicer
import slicer.util

MODULES = ("GraphMARModule", "MARMambaModule")
_MOST_SECONDS = 3600  # The first run may install torch.


def settle(panel: Any) -> None:
    """Keep the application running until the panel has nothing left to do."""
    deadline = time.monotonic() + _MOST_SECONDS
    while panel.busy:
        if time.monotonic() > deadline:
            raise TimeoutError(panel.form.statusLabel.text)
        slicer.app.processEvents()
        time.sleep(0.005)


def clickThroughTutorial(test: unittest.TestCase, moduleName: str) -> None:
    """Adds the phantom and its results to the scene, and resets the module's settings."""
    from ctmar.phantom import make_phantom

    slicer.util.selectModule(moduleName)
    panel = slicer.util.getModuleWidget(moduleName).panel
    form, voxels = panel.form, slicer.util.arrayFromVolume

    def press(button: Any) -> None:
        test.assertTrue(button.enabled, form.statusLabel.text)
        button.click()
        settle(panel)

    panel.settings.reset()
    press(form.sampleButton)
    press(form.applyButton)
    outputs, phantom = panel.results.outputs, make_phantom()
    test.assertIsNotNone(outputs, form.statusLabel.text)
    test.assertEqual(outputs.record["method"], panel.logic.method)
    test.assertGreater(panel.metal.found.sliceCount, 0)
    errors = [
        np.abs(voxels(node) - phantom.clean)[~phantom.metal].mean() for node in (outputs.corrected, outputs.input)
    ]
    test.assertLess(*errors)

    press(form.segmentButton)
    test.assertEqual(list(outputs.segmentation.GetSegmentation().GetSegmentIDs()), ["Metal", "Bone"])

    form.controls["tau"].value = 0
    form.controls["attentionThreshold"].value = 1
    settle(panel)
    np.testing.assert_array_equal(voxels(outputs.corrected), voxels(outputs.input))
    form.controls["attentionThreshold"].value = 0.5
    form.controls["tau"].value = 1
    settle(panel)
    np.testing.assert_array_equal(voxels(outputs.corrected), voxels(outputs.unblended))


def runAll() -> None:
    """Run both modules' self-tests, then quit Slicer with status 0 if they passed."""
    suite = unittest.defaultTestLoader.loadTestsFromNames([f"{name}.{name}Test" for name in MODULES])
    slicer.util.exit(0 if unittest.TextTestRunner(verbosity=2).run(suite).wasSuccessful() else 1)
