"""Draw the model card's picture: python Testing/real_picture.py FOLDER_OF_SCANS

Only scans under a CC BY licence may be listed here, and the model card credits each.
"""

import sys
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

import ctmar
from ctmar.files import read_scan
from ctmar.metal.rules import METAL_HU
from ctmar.names import TITLES

TARGET = Path(__file__).parents[1] / "docs/real-scans.jpg"
# Each scan's window in HU, and the side of the square shown around its metal in pixels.
SCANS = {
    "spine_rods": ((-200, 300), 256),
    "chest_port": ((-200, 300), 200),
    "dental_heavy": ((-450, 1550), 200),
}
METHODS = ("nmar", "graphmar", "marmamba")


def main(folder):
    figure = Figure(figsize=(12, 3 * len(SCANS) + 0.3), layout="constrained")
    rows = figure.subplots(len(SCANS), 1 + len(METHODS))
    for row, (name, (window, side)) in zip(rows, SCANS.items()):
        scan = read_scan(folder / f"{name}.nii.gz")
        index = int((scan.voxels > METAL_HU).sum(axis=(1, 2)).argmax())
        results = [ctmar.correct(scan.voxels, scan.spacing_zyx, method, slices=[index]) for method in METHODS]
        body = np.argwhere(scan.voxels[index] > -300)
        centre = np.argwhere(results[0].metal[index]).mean(0)
        top, left = np.clip(centre - side / 2, body.min(0) - 10, body.max(0) + 10 - side).clip(0).astype(int)
        for axes, volume in zip(row, [scan.voxels, *(result.corrected for result in results)]):
            axes.imshow(volume[index, top : top + side, left : left + side], "gray", clim=window)
            axes.set_axis_off()
    for axes, title in zip(rows[0], ["Uncorrected", *(TITLES[method] for method in METHODS)]):
        axes.set_title(title)
    figure.savefig(TARGET, dpi=110, pil_kwargs={"quality": 90})


if __name__ == "__main__":
    main(Path(sys.argv[1]))
