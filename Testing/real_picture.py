"""Draw the model card's picture: python Testing/real_picture.py FOLDER_OF_SCANS

Only scans under a CC BY licence may be listed here, and the model card credits each.
"""

import sys
from pathlib import Path

from matplotlib.figure import Figure

import ctmar
from ctmar.files import read_scan
from ctmar.names import TITLES

TARGET = Path(__file__).parents[1] / "docs/real-scans.jpg"
# The slice, the top left corner and the side of the square that is shown.
SCANS = {
    "chest_port": (7, 128, 303, 64),
    "dental_heavy": (1, 40, 215, 130),
    "spine_rods": (4, 300, 195, 120),
    "iodine_no_metal": (4, 130, 60, 160),
}
METHODS = ("graphmar", "marmamba")
WINDOW_HU = (-500, 3100)


def main(folder):
    figure = Figure(figsize=(12, 3 * len(SCANS) + 0.3), layout="constrained")
    rows = figure.subplots(len(SCANS), 2 + len(METHODS))
    for row, (name, (index, top, left, side)) in zip(rows, SCANS.items()):
        scan, shown = read_scan(folder / f"{name}.nii.gz"), (index, slice(top, top + side), slice(left, left + side))
        results = [ctmar.correct(scan, method=method, slices=[index]) for method in METHODS]
        for axes, volume in zip(row, [scan.voxels, *(result.corrected for result in results)]):
            axes.imshow(volume[shown], "gray", clim=WINDOW_HU)
        row[0].contour(results[0].metal_share[shown], [127.5], colors="red", linewidths=0.7)
        row[-1].imshow(results[0].uncertainty[shown], "inferno", clim=(0, 300))
        for axes in row:
            axes.set_axis_off()
    for axes, title in zip(rows[0], ["Uncorrected, outlined", *map(TITLES.get, METHODS), "Uncertainty, 0 to 300 HU"]):
        axes.set_title(title)
    figure.savefig(TARGET, dpi=100, pil_kwargs={"quality": 88})


if __name__ == "__main__":
    main(Path(sys.argv[1]))
