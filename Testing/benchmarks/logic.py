"""Time the Slicer Logic and the panel's sliders: python Testing/benchmarks/logic.py [--slices 300] [--metal-slices 8]

The volumes are 512×512 stacks of the built-in phantom. The slider is timed with metal in every slice, from the move
until three orthogonal views have been rendered again.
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

import ctmar
from ctmar.phantom import make_phantom
from desktop import open_desktop
from slicer_scene import VIEWS, open_scene, render
from SlicerMARLib import GraphMARLogic, MARMambaLogic
from SlicerMARLib.SelfTest import settle


def timed(title, work):
    started = time.perf_counter()
    result = work()
    print(f"{title:<62}{time.perf_counter() - started:8.3f} s", flush=True)
    return result


def longest_pause(panel):
    """Keep the window running until the panel is idle. The result is the longest that it did not respond."""
    longest = 0.0
    while panel.busy:
        started = time.perf_counter()
        slicer.app.processEvents()
        longest = max(longest, time.perf_counter() - started)
        time.sleep(0.002)
    return longest


def time_logic(phantom, slices, metal_slices):
    voxels = phantom.corrupted[[3] * metal_slices + [2] * (slices - metal_slices)]
    spacing = (1.0, *phantom.spacing[1:])
    volume = slicer.util.addVolumeFromArray(voxels, np.diag([-spacing[2], -spacing[1], 1, 1]))
    print(f"{slices} slices, {metal_slices} with metal")
    timed("Find metal, starting the worker", lambda: GraphMARLogic().findMetal(volume))
    for logic in (GraphMARLogic(), MARMambaLogic()):
        name = logic.method
        timed(f"{name}: first preview", lambda logic=logic: logic.process(volume, onlySlice=0)).remove()
        timed(f"{name}: warm preview", lambda logic=logic: logic.process(volume, onlySlice=1)).remove()
        nodes = timed(f"{name}: process", lambda logic=logic: logic.process(volume))
        ctmar.correct(voxels[:1], spacing, name)
        timed(f"{name}: ctmar.correct, for comparison", lambda name=name: ctmar.correct(voxels, spacing, name))
    timed("Segment", lambda: logic.segment(nodes))
    slicer.mrmlScene.Clear()


def time_panel(phantom, slices, desktop):
    pixel = phantom.spacing[1]
    slicer.util.addVolumeFromArray(phantom.corrupted[[3] * slices], np.diag([-pixel, -pixel, 1, 1]))
    widget = desktop.widget("GraphMARModule")
    panel, controls = widget.panel, widget.panel.form.controls
    views = [desktop.logics[name] for name in VIEWS]
    print(f"{slices} slices, all with metal")
    widget.enter()
    controls["method"].currentIndex = controls["method"].findData("li")
    timed("Show the metal", lambda: settle(panel))
    panel.form.applyButton.click()
    pause = timed("Apply with LI", lambda: longest_pause(panel))
    print(f"{'  longest pause of the window':<62}{pause:8.3f} s")
    for view, orientation in zip(views, VIEWS.values()):
        view.GetSliceNode().SetOrientation(orientation)
        view.ResizeSliceNode(800, 800)
        view.FitSliceToAll()

    def move(name, value):
        started = time.perf_counter()
        controls[name].value = value
        for view in views:
            render(view)
        return time.perf_counter() - started

    for index, title in enumerate(("Slider", "Slider in the difference view")):
        controls["view"].currentIndex = index
        moves = [move(name, value) for value in (0.2, 0.4, 0.6, 0.8, 0.9) for name in ("tau", "attentionThreshold")]
        print(f"{title + ': median of 10 moves':<62}{np.median(moves):8.3f} s, slowest {max(moves):.3f} s")
        pause = timed("  until unseen slices have followed", lambda: longest_pause(panel))
        print(f"{'  longest pause of the window':<62}{pause:8.3f} s")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--slices", type=int, default=300)
    parser.add_argument("--metal-slices", type=int, default=8)
    arguments = parser.parse_args()
    phantom = make_phantom(size=512)
    with tempfile.TemporaryDirectory() as cache, open_scene(cache) as (_, logics), open_desktop(logics) as desktop:
        time_logic(phantom, arguments.slices, arguments.metal_slices)
        time_panel(phantom, arguments.slices, desktop)


if __name__ == "__main__":
    main()
