"""Time the panel on a large scan: python Testing/benchmarks/logic.py [--slices 1000] [--metal-slices 8]

It also runs in desktop Slicer, after --python-script. The scan is a 512×512 stack of the built-in phantom. A pause is
the longest that the window did not respond, by the clock and by the CPU time of its thread.
"""

import argparse
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import slicer
import slicer.util

sys.path.insert(0, str(Path(__file__).parents[1]))

from ctmar.phantom import make_phantom


def timed(title, panel, action):
    def clocks():
        return np.array([time.perf_counter(), time.thread_time()])

    started = clocks()
    action()
    pause = clocks() - started
    while panel.busy:
        before = clocks()
        slicer.app.processEvents()
        pause = np.maximum(pause, clocks() - before)
        time.sleep(0.002)
    assert not panel.form.statusLabel.styleSheet, panel.form.statusLabel.text
    print(f"{title:<28}{(clocks() - started)[0]:8.2f} s, pause {pause[0]:5.2f} s ({pause[1]:.2f} s of CPU)", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--slices", type=int, default=1000)
    parser.add_argument("--metal-slices", type=int, default=8)
    arguments = parser.parse_args()
    phantom, others = make_phantom(size=512), arguments.slices - arguments.metal_slices
    voxels = phantom.corrupted[[2] * (others // 2) + [3] * arguments.metal_slices + [2] * (others - others // 2)]
    volume = slicer.util.addVolumeFromArray(voxels, np.diag([-phantom.spacing[2], -phantom.spacing[1], 1, 1]))
    panel = slicer.util.getModuleWidget("GraphMARModule").panel
    form, logic = panel.form, panel.logic
    print(f"{arguments.slices} slices, {arguments.metal_slices} with metal")
    timed("Show the metal", panel, lambda: slicer.util.selectModule("GraphMARModule"))
    assert panel.settings["input"] is volume
    for title, action in (
        ("First preview", form.previewButton.click),
        ("Warm preview", form.previewButton.click),
        ("Apply", form.applyButton.click),
        ("First move of a slider", lambda: panel.edit("tau", 0.5)),
        ("Second move", lambda: panel.edit("tau", 0.6)),
        ("Show the difference", lambda: panel.edit("view", "difference")),
        ("Show in 3D", form.segmentButton.click),
    ):
        timed(title, panel, action)
    with tempfile.TemporaryDirectory() as folder:
        outputs, work = panel.results.outputs, panel.work
        timed("Save models", panel, lambda: work.start(lambda: logic.startSaveModels(outputs, folder), len))
        series = Path(folder, "series")
        timed("Export DICOM", panel, lambda: work.start(lambda: logic.startExportDICOM(outputs, series, []), len))


if hasattr(slicer, "app"):
    from desktop_user import run_and_quit

    run_and_quit(main)
else:
    from desktop import open_desktop
    from slicer_scene import open_scene

    with tempfile.TemporaryDirectory() as cache, open_scene(cache) as (_, logics), open_desktop(logics):
        main()
