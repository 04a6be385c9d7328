"""Click through the tutorial in desktop Slicer, and save its pictures. In a Slicer that has the modules:

Slicer --no-splash --python-script Testing/screenshots.py
"""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent))

import ctk
import slicer
from PIL import Image

from desktop_user import open_module, press, run_and_quit, wait

FOLDER = Path(__file__).parents[1] / "Resources/Screenshots"


def save(name, widget, margin=0.0):
    slicer.util.forceRenderAllViews()
    path = FOLDER / name
    ctk.ctkWidgetsUtils.grabWidget(widget).save(str(path))
    picture = Image.open(path).convert("RGB")
    picture = picture.crop((0, int(margin * picture.height), picture.width, int((1 - margin) * picture.height)))
    picture.quantize(256, dither=Image.Dither.NONE).save(path, optimize=True)


def main():
    window, views = slicer.util.mainWindow(), slicer.app.layoutManager().viewport()
    slicer.util.setDataProbeVisible(False)
    slicer.util.setApplicationLogoVisible(False)
    slicer.util.setStatusBarVisible(False)
    window.resize(1280, 720)
    panel = open_module()
    press(panel, "sample")
    save("1-metal.png", window)
    press(panel, "apply")
    save("2-compare.png", window)
    for name in ("showLabels", "showUncertainty"):
        panel.form.controls[name].click()
    wait(panel)
    save("3-overlays.png", views, margin=0.22)
    for name in ("showLabels", "showUncertainty"):
        panel.form.controls[name].click()
    press(panel, "bone")
    press(panel, "segment")
    save("4-models.png", window)


run_and_quit(main)
