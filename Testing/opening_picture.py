"""Draw the README's picture: python Testing/opening_picture.py FOLDER_OF_SCANS [PICTURE]

The scan is from the 4D-Lung collection of The Cancer Imaging Archive, under CC BY 3.0. The picture says so.
"""

import sys
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont

import ctmar
from ctmar.files import read_scan
from ctmar.names import TITLES
from ctmar.report.colours import as_image, grey
from ctmar.segments import BONE
from rendering import render

TARGET = Path(__file__).parents[1] / "docs/before-after-model.jpg"
CREDIT = (
    "Scan: 4D-Lung collection, The Cancer Imaging Archive, CC BY 3.0. Cropped, and corrected and modelled by ctmar."
)
SLICE, WINDOW_HU = 9, (-300, 500)
SIDE, SHOWN_PIXELS, CAPTION = 520, 150, 36


def draw(result):
    row, column = np.rint(np.argwhere(result.metal[SLICE]).mean(axis=0)).astype(int)
    top, left = row - 2 * SHOWN_PIXELS // 3, column - SHOWN_PIXELS // 2
    panels = {
        caption: as_image(grey(hu[SLICE, top : top + SHOWN_PIXELS, left : left + SHOWN_PIXELS], WINDOW_HU))
        for caption, hu in (("Before", result.original), (f"After {TITLES[result.method]}", result.corrected))
    }
    labels = result.segment()
    labels[:, :top][labels[:, :top] == BONE.value] = 0  # The front of the chest would show through.
    centre = (result.lps_affine @ (len(labels) / 2, row - 15, column, 1))[:3]
    panels["bone.stl and metal.stl"] = render(result.surfaces(labels), 165, 12, (SIDE, SIDE), centre, 170)
    picture = Image.new("RGB", (len(panels) * SIDE, SIDE + 2 * CAPTION))
    pen = ImageDraw.Draw(picture)
    for index, (caption, panel) in enumerate(panels.items()):
        picture.paste(panel.resize((SIDE, SIDE), Image.Resampling.BICUBIC), (index * SIDE, CAPTION))
        pen.text(((index + 0.5) * SIDE, CAPTION / 2), caption, "white", ImageFont.load_default(22), "mm")
    pen.text((picture.width / 2, SIDE + 1.5 * CAPTION), CREDIT, "silver", ImageFont.load_default(16), "mm")
    return picture


if __name__ == "__main__":
    corrected = ctmar.correct(read_scan(Path(sys.argv[1], "spine_rods.nii.gz")))
    draw(corrected).save(sys.argv[2] if len(sys.argv) > 2 else TARGET, quality=90)
