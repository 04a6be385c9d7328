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
    from ctmar.commands.demo import error_hu
    from ctmar.phantom import make_phantom

    panel = slicer.util.getModuleWidget(moduleName).panel
    form, voxels = panel.form, slicer.util.arrayFromVolume

    def press(button: Any) -> None:
        test.assertTrue(button.enabled, form.statusLabel.text)
        button.click()
        settle(panel)

    panel.settings.reset()
    panel.enter()
    press(form.sampleButton)
    test.assertGreater(panel.metal.sliceCount, 0)
    press(form.applyButton)
    outputs, phantom = panel.results.outputs, make_phantom()
    test.assertIsNotNone(outputs, form.statusLabel.text)
    test.assertEqual(outputs.record["method"], panel.logic.method)
    test.assertLess(error_hu(phantom, voxels(outputs.corrected)), error_hu(phantom, voxels(outputs.input)))

    press(form.segmentButton)
    test.assertEqual(list(outputs.part("Segmentation").GetSegmentation().GetSegmentIDs()), ["Metal", "Bone"])

    form.controls["attentionThreshold"].value = 1
    form.controls["tau"].value = 0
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
