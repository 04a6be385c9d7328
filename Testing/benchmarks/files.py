"""Time reading, calibrating and writing a long scan in each format: python -m Testing.benchmarks.files [SCAN]

SCAN's slices are repeated. Without it, the phantom's are, with noise so that they compress as a real scan does.
"""

import argparse
import tempfile
import time
from pathlib import Path

import numpy as np

from ctmar.files import Scan, read_scan
from ctmar.files.dicom_export import export_series
from ctmar.files.images import write_image
from ctmar.phantom import make_phantom
from ctmar.volume.calibration import find_scale
from ctmar.volume.orientation import affine_of


def timed(name, work, *arguments):
    wall, processor = time.perf_counter(), time.process_time()
    outcome = work(*arguments)
    print(f"{name:24} {time.perf_counter() - wall:6.2f} s, {time.process_time() - processor:6.2f} s of CPU", flush=True)
    return outcome


def export(scan, folder):
    export_series(scan.voxels, scan.spacing_zyx, scan.direction_zyx, scan.origin, scan.sources, folder)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scan", nargs="?")
    parser.add_argument("--slices", type=int, default=1000)
    arguments = parser.parse_args()
    hu = read_scan(arguments.scan).voxels if arguments.scan else make_phantom().corrupted
    if not arguments.scan:
        hu = hu + np.random.default_rng(0).normal(0, 12, hu.shape).astype(hu.dtype)
    scan = Scan(hu[np.arange(arguments.slices) % len(hu)], affine_of((1, 0.8, 0.8)))
    timed("calibrate", find_scale, scan.voxels)
    with tempfile.TemporaryDirectory() as folder:
        for name in ("scan.nii", "scan.nii.gz", "scan.nrrd", "scan.mha"):
            timed(f"write {name}", write_image, Path(folder, name), scan.voxels, scan)
            timed(f"read {name}", read_scan, Path(folder, name))
            Path(folder, name).unlink()
        timed("write DICOM", export, scan, Path(folder, "new"))
        scan = timed("read DICOM", read_scan, Path(folder, "new"))
        timed("write derived DICOM", export, scan, Path(folder, "derived"))


if __name__ == "__main__":
    main()
