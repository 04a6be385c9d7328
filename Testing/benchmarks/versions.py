"""Time the whole pipeline, warm, beside another checkout: python -m Testing.benchmarks.versions SCAN OTHER_CHECKOUT"""

import argparse
import json
import os
import subprocess
import sys
from pathlib import Path

TIMING = """
import json, sys, time
import ctmar, SimpleITK as sitk
from scipy import ndimage
image = sitk.ReadImage(sys.argv[1])
hu, (x, y, z) = sitk.GetArrayFromImage(image), image.GetSpacing()
large = ndimage.zoom(hu[:4], (1, 2, 2), order=1), (z, y / 2, x / 2)
jobs = {method: (hu, (z, y, x), method) for method in ("graphmar", "marmamba", "nmar")}
jobs["graphmar, twice as wide"] = (*large, "graphmar")
def seconds(job):
    start = time.perf_counter()
    slices = ctmar.correct(*job, device="cpu").metal.any(axis=(1, 2)).sum()
    return (time.perf_counter() - start) / slices
print(json.dumps({name: min(seconds(job) for _ in range(3)) for name, job in jobs.items()}))
"""


def timings(checkout, scan):
    environment = os.environ | {"PYTHONPATH": str(checkout / "Logic")}
    return json.loads(subprocess.check_output([sys.executable, "-c", TIMING, scan], env=environment))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scan", help="an axial volume with metal in its first four slices")
    parser.add_argument("other", type=Path)
    options = parser.parse_args()
    ours, theirs = (timings(checkout, options.scan) for checkout in (Path(__file__).parents[2], options.other))
    print(f"{'s per metal slice':26}{'here':>8}{'other':>8}{'ratio':>8}")
    for name in ours:
        print(f"{name:26}{ours[name]:8.3f}{theirs[name]:8.3f}{ours[name] / theirs[name]:8.2f}")


if __name__ == "__main__":
    main()
