"""Time the API and the command line on shapes of input that nothing was tuned to.

python -m Testing.benchmarks.breadth [--method M] [--device D] [--memory]

The scans are drawn, so it needs no data. --memory measures the peak of 512×512×2000 scans instead (Linux only).
"""

import argparse
import os
import platform
import re
import shutil
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
from scipy import ndimage

import ctmar
from ctmar.files import Scan
from ctmar.files.dicom_export import export_series
from ctmar.files.images import write_image
from ctmar.phantom import make_phantom
from ctmar.volume.orientation import affine_of

SPACING = (1.0, 0.74, 0.74)
FEW = 4
SAGITTAL = (0, 0, 1, 1, 0, 0, 0, 1, 0)
# A child's ru_maxrss starts from its parent's, and VmHWM does not.
COMMAND = """
import pathlib, sys, ctmar.commands.cli
status = ctmar.commands.cli.main()
print(pathlib.Path("/proc/self/status").read_text() if sys.platform == "linux" else "")
sys.exit(status)
"""


def seconds(work, repeats=1):
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return float(np.median(times))


def with_discs(plane, places, radius):
    rows, columns = np.indices(plane.shape)
    plane = plane.copy()
    for row, column in places:
        plane[np.hypot(rows - row, columns - column) <= radius] = 3071
    return plane


def with_dense_bone(plane):
    return np.where(plane > 100, 100 + (plane - 100.0) * 2600 / (plane.max() - 100), plane).astype(plane.dtype)


def stack(plain, metal, count, with_metal):
    hu = np.repeat(plain[np.newaxis], count, axis=0)
    hu[(count - with_metal) // 2 :][:with_metal] = metal
    return hu


def save(hu, path, direction=(1, 0, 0, 0, 1, 0, 0, 0, 1)):
    scan = Scan(hu, affine_of(SPACING, np.reshape(direction, (3, 3))[:, ::-1]))
    if path.suffix:
        write_image(path, hu, scan)
    else:
        export_series(hu, SPACING, scan.direction_zyx, scan.origin, [], path)
    return path


def command(*arguments):
    """Runs `ctmar correct` in a new process."""
    line = [sys.executable, "-c", COMMAND, "correct", *map(str, arguments)]
    return subprocess.run(line, check=True, capture_output=True, text=True).stdout


def times(plain, metal, folder, method, device):
    run, options = (
        partial(ctmar.correct, spacing=SPACING, method=method, device=device),
        ["--method", method, "--device", device],
    )
    grid = [(190 + 35 * row, 130 + 50 * column) for row in range(5) for column in range(6)]
    cases = {
        "One slice": lambda: metal[np.newaxis],
        f"{FEW} slices": lambda: stack(plain, metal, FEW, FEW),
        "1,000 slices, little metal": lambda: stack(plain, metal, 1000, FEW),
        "1,000 slices, dense bone in 20": lambda: stack(plain, with_dense_bone(plain), 1000, 20),
        "1024×1024": lambda: stack(*(ndimage.zoom(part, 2, order=1) for part in (plain, metal)), FEW, FEW),
        "2048×2048": lambda: stack(*(ndimage.zoom(part, 4, order=1) for part in (plain, metal)), FEW, FEW),
        "A thin lead": lambda: stack(plain, with_discs(plain, [(256, 230)], 1.5), FEW, FEW),
        "Two hips": lambda: stack(plain, with_discs(plain, [(256, 150), (256, 360)], 20), FEW, FEW),
        "30 implants": lambda: stack(plain, with_discs(plain, grid, 4), FEW, FEW),
        "An implant 120 mm wide": lambda: stack(plain, with_discs(plain, [(256, 230)], 81), FEW, FEW),
        "300 slices, DICOM in and out": lambda: stack(plain, metal, 300, FEW),
    }
    run(metal)
    print("| Input | Slices with metal | API, warm (s) | Command, from its start (s) |\n|---|---|---|---|")
    for index, (name, make) in enumerate(cases.items()):
        hu, suffix = make(), "" if "DICOM" in name else ".nii.gz"
        api, found = seconds(partial(run, hu)), ctmar.find_metal(hu, SPACING).any(axis=(1, 2)).sum()
        source = save(hu, folder / f"in{index}{suffix}")
        whole = seconds(partial(command, source, folder / f"out{index}{suffix}", *options))
        print(f"| {name} | {found} | {api:.2f} | {whole:.1f} |", flush=True)

    print("\n| `Result.blend(0.5, 0.3)`, 512×512×300 | Median of 5 (s) |\n|---|---|")
    before, after = run(plain), run(metal)
    for count in (30, 300):
        parts = ("original", "corrected", "attention")
        result = replace(after, **{p: stack(getattr(before, p), getattr(after, p), 300, count) for p in parts})
        print(f"| {count} slices with metal | {seconds(partial(result.blend, 0.5, 0.3), 5):.3f} |")


def memory(plain, metal, folder, method, device):
    """The bound is 1.5 GB and three times the voxels that are read and written."""
    count = 2000
    extras = ["--labels", folder / "out" / "l.nrrd", "--attention", folder / "out" / "a.nrrd"]
    everything = [*extras, "--report", folder / "out" / "r.html"]
    # A narrow limb down every slice touches every page of the result, and LI keeps that run short.
    limb = np.full_like(plain, -1000)
    limb[:, 240:272] = np.resize(plain[200:300, 130:162], (512, 32))
    wire = with_discs(limb, [(256, 256)], 1)
    cases = [
        (f"NIfTI, 20 slices with metal, {method}", lambda: stack(plain, metal, count, 20), ".nii.gz", method, []),
        (
            f"DICOM, with labels, attention and report, {method}",
            lambda: stack(plain, metal, count, 20),
            "",
            method,
            everything,
        ),
        (
            "Sagittal NRRD, offset by 1024, metal in every slice, li",
            lambda: stack(plain + 1024, wire + 1024, count, count).transpose(2, 0, 1),
            ".nrrd",
            "li",
            [],
        ),
    ]
    print("| 512×512×2000, 16 bits | Peak (GB) | Bound (GB) |\n|---|---|---|")
    for name, make, suffix, used, more in cases:
        out = folder / "out"
        out.mkdir()
        source = save(make(), out / f"in{suffix}", *([SAGITTAL] if "Sagittal" in name else []))
        printed = command(source, out / f"out{suffix}", "--method", used, "--device", device, *more)
        peak = 1024 * int(re.search(r"VmHWM:\s*(\d+)", printed)[1])
        bound = 1.5e9 + 3 * count * plain.size * (2 + 2 + (5 if more else 0))
        print(f"| {name} | {peak / 1e9:.2f} | {bound / 1e9:.2f} |", flush=True)
        shutil.rmtree(out)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--method", default="graphmar", choices=ctmar.METHODS)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--memory", action="store_true")
    arguments = parser.parse_args()
    phantom = make_phantom(size=512)
    has_metal = phantom.metal.any(axis=(1, 2))
    plain, metal = phantom.corrupted[~has_metal][0], phantom.corrupted[has_metal][1]
    print(f"{arguments.method} on {arguments.device}, {os.cpu_count()} cores, {platform.platform()}\n")
    with tempfile.TemporaryDirectory() as folder:
        (memory if arguments.memory else times)(plain, metal, Path(folder), arguments.method, arguments.device)


if __name__ == "__main__":
    main()
