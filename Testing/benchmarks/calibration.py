"""What calibration makes of scans that were put on other scales: python -m Testing.benchmarks.calibration FOLDER

It takes up to three slices, at half resolution, of each .nii.gz under FOLDER. They must be in HU.
"""

import sys
from collections import Counter
from pathlib import Path

import numpy as np

from ctmar import MarError
from ctmar.files import read_scan
from ctmar.volume.calibration import find_scale

LEVELS = [(-1000, 0), (24, 1024), (200, 800), (-2000, 0), (-1000, 300), (-1000, 200), (-700, 300), (-500, 0)]


def main(folder):
    whole = (read_scan(path).voxels for path in sorted(folder.rglob("*.nii.gz")))
    scans = [hu[:: max(1, len(hu) // 3)][:3, ::2, ::2].astype(np.float32) for hu in whole]
    for air, water in LEVELS:
        per_hu, outcomes, errors = (water - air) / 1000, Counter(), []
        for hu in scans:
            try:
                scale, notes = find_scale(np.rint(hu * per_hu + water), finding_metal=False)
            except MarError:
                outcomes["refused"] += 1
                continue
            outcomes["calibrated" if not scale.is_hu else "HU with a note" if notes else "HU"] += 1
            errors += [] if scale.is_hu else [abs(scale.per_hu / per_hu - 1)]
        print(
            f"air {air}, water {water}: {dict(outcomes)}, gain within {np.quantile(errors or [0], 0.9):.0%} in 9 of 10"
        )


if __name__ == "__main__":
    main(Path(sys.argv[1]))
