"""Click through the tutorial and save its pictures: python Testing/screenshots.py

The panel is the real one, drawn with the stand-in widgets. The slice views are rendered by Slicer's own slice logic.
"""

import tempfile
from pathlib import Path

import numpy as np
import slicer
from PIL import Image, ImageQt

from desktop import open_desktop
from desktop.pythonqt import unwrap
from slicer_scene import open_scene, render
from SlicerMARLib.SelfTest import settle

FOLDER = Path(__file__).parents[1] / "Resources/Screenshots"
VIEW_SIZE = 480, 340


def save(name, window, views, with_panel=True):
    window.resize(450, 1)
    slicer.app.processEvents()
    if not with_panel:
        sheet = Image.fromarray(np.hstack(views))
    else:
        panel = ImageQt.fromqpixmap(window.grab())
        sheet = Image.new("RGB", (panel.width + len(views) * VIEW_SIZE[0], panel.height))
        sheet.paste(panel)
        sheet.paste(Image.fromarray(np.hstack(views)), (panel.width, (panel.height - VIEW_SIZE[1]) // 2))
    sheet.quantize(128, Image.Quantize.MAXCOVERAGE, dither=Image.Dither.NONE).save(FOLDER / name, optimize=True)


def main():
    with tempfile.TemporaryDirectory() as cache, open_scene(cache) as (scene, logics), open_desktop(logics) as desktop:
        widget = desktop.widget("GraphMARModule")
        panel, form, window = widget.panel, widget.panel.form, unwrap(widget.parent)
        left, right = logics["Red"], logics["Yellow"]
        for view in (left, right):
            view.ResizeSliceNode(*VIEW_SIZE)
        widget.enter()

        def press(button):
            button.click()
            settle(panel)

        press(form.sampleButton)
        left.GetSliceNode().SetFieldOfView(350, 350 * VIEW_SIZE[1] / VIEW_SIZE[0], 1)
        save("1-metal.png", window, [render(left)])
        press(form.applyButton)
        save("2-compare.png", window, [render(left), render(right)])
        form.controls["showLabels"].checked = True
        form.controls["view"].currentIndex = 1
        save("3-difference.png", window, [render(left), render(right)], with_panel=False)
        form.controls["showLabels"].checked = False
        form.controls["view"].currentIndex = 0
        press(form.boneButton)
        press(form.segmentButton)
        # Segmentations are drawn by the desktop's views, so this one is shown as a label layer.
        labels = scene.AddNewNodeByClass("vtkMRMLLabelMapVolumeNode")
        outputs = panel.results.outputs
        logics["Segmentations"].ExportVisibleSegmentsToLabelmapNode(outputs.part("Segmentation"), labels)
        right.GetSliceCompositeNode().SetLabelVolumeID(labels.GetID())
        right.GetSliceCompositeNode().SetLabelOpacity(0.8)
        save("4-segments.png", window, [render(left), render(right)], with_panel=False)


if __name__ == "__main__":
    main()
