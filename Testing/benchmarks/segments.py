"""How right the bone segment is, what its model is like, and how long it takes.

python -m Testing.benchmarks.segments DATA [dice] [model] [time]

DATA is the folder of outside data, with `paired` and `real` in it. All three parts run by default.
"""

import argparse
import os
import tempfile
import time
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

import numpy as np
from scipy import ndimage

import ctmar
from ctmar.files import read_scan
from ctmar.files.stl import save_models
from ctmar.names import TITLES
from ctmar.segments import BONE
from ctmar.segments.bone import segment
from ctmar.volume.orientation import affine_of
from Testing.meshes import measure, triangles_in

METHODS = ("nmar", "graphmar", "marmamba")
NEAR_MM = 20
LEAST_BONE_PIXELS = 100
PIXEL_MM = {"calimar": 0.33, "risemar_dental": 0.5, "": 0.8}  # Estimates, for sources that keep none.


def dice_of_case(path):
    """Within `NEAR_MM` of the true implant, against the same segmentation of the metal-free image."""
    case = np.load(path)
    pixel = float(case.get("pixel_mm", next(mm for start, mm in PIXEL_MM.items() if path.name.startswith(start))))
    spacing, implant, hu = (1.0, pixel, pixel), case["metal"] > 0, case["corrupted"].clip(-1024, 3071)
    near = ~implant & (ndimage.distance_transform_edt(~implant, pixel) <= NEAR_MM)
    truth = (segment(case["clean"], np.zeros_like(implant), spacing) == BONE.value) & near
    if truth.sum() < LEAST_BONE_PIXELS:
        return None
    results = [ctmar.correct(hu, spacing, method) for method in METHODS]
    found = [(r.segment() == BONE.value) & near for r in (replace(results[0], corrected=hu), *results)]
    return [2 * (bone & truth).sum() / (bone.sum() + truth.sum()) for bone in found]


def dice(data):
    sources = defaultdict(list)
    for path in sorted(data.glob("paired/*.npz")):
        sources[path.name.split("_")[0]].append(dice_of_case(path))
    sources["All"] = [scores for cases in sources.values() for scores in cases]
    print("| Source | Cases with bone nearby | Uncorrected |", " | ".join(TITLES[m] for m in METHODS), "|")
    print("|---" * (3 + len(METHODS)) + "|")
    for source, cases in sources.items():
        if scored := [scores for scores in cases if scores]:
            means = " | ".join(f"{mean:.2f}" for mean in np.mean(scored, axis=0))
            print(f"| {source} | {len(scored)} of {len(cases)} | {means} |", flush=True)


def canal_mm(labels, spacing):
    """The widest disc that can pass from the first slice to the last inside the spine's outline."""
    free = labels == 0
    rows, columns = np.rint(np.argwhere(labels == 1).mean(axis=0)[1:]).astype(int)
    spine = ~free[:, rows - 90 : rows + 30, columns - 50 : columns + 50]
    room = np.array([ndimage.distance_transform_edt(~plane, spacing[1:]) for plane in spine])
    # Between the bodies and the arches: there is bone within 25 mm both in front and behind.
    reach = round(25 / spacing[1])
    ends = np.array([(reach - 1) // 2, -(reach // 2)])
    room *= np.all([ndimage.maximum_filter1d(spine, reach, 1, mode="constant", origin=end) for end in ends], axis=0)
    for radius in np.arange(8, 0, -0.25):
        parts, _ = ndimage.label(room >= radius + spacing[1] / 2, np.ones((3, 3, 3)))
        if np.intersect1d(parts[0], parts[-1]).any():
            return 2 * radius
    return 0.0


def model(data):
    scan = read_scan(data / "real/spine_rods.nii.gz")
    print("| `spine_rods` | File | Closed manifold | Shells | Tunnels | Volume (cm³) | MB | Canal open to (mm) |")
    print("|---" * 8 + "|")
    for method in METHODS[1:]:
        result = ctmar.correct(scan, method=method)
        labels = result.segment()
        with tempfile.TemporaryDirectory() as folder:
            for path in save_models(folder, result.surfaces(labels)):
                closed, shells, tunnels, volume = measure(triangles_in(path))
                canal = canal_mm(labels, scan.spacing_zyx) if path.name == BONE.model_name else ""
                sizes = f"{volume / 1000:.1f} | {path.stat().st_size / 1e6:.1f} | {canal}"
                print(f"| {TITLES[method]} | {path.name} | {closed} | {shells} | {tunnels} | {sizes} |", flush=True)


def timing(data):
    """`spine_rods`, made finer so that the body fills the field, and mirrored to 300 slices."""
    result = ctmar.correct(read_scan(data / "real/spine_rods.nii.gz"), method="nmar")

    def enlarged(volume, order):
        fine = ndimage.zoom(volume[:, 76:442, 76:442], (3, 512 / 366, 512 / 366), order=order)
        return np.pad(fine, ((0, 300 - len(fine)), (0, 0), (0, 0)), "reflect")

    share = enlarged(result.metal * np.uint8(255), 1)
    parts = {"corrected": enlarged(result.corrected, 1), "metal": share > 127, "metal_share": share}
    large = replace(result, lps_affine=affine_of((1, 0.7, 0.7)), **parts)
    print(f"| From a result to both STL files, {os.cpu_count()} cores | Segment (s) | In all (s) | CPU time (s) | MB |")
    print("|---" * 5 + "|")
    for one in (result, large):
        with tempfile.TemporaryDirectory() as folder:
            start, used = time.perf_counter(), time.process_time()
            labels = one.segment()
            segmented = time.perf_counter() - start
            size = sum(path.stat().st_size for path in save_models(folder, one.surfaces(labels)))
            times = f"{segmented:.1f} | {time.perf_counter() - start:.1f} | {time.process_time() - used:.1f}"
        print(f"| {'×'.join(map(str, labels.shape[::-1]))} | {times} | {size / 1e6:.0f} |", flush=True)


if __name__ == "__main__":
    PARTS = {"dice": dice, "model": model, "time": timing}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("parts", nargs="*", default=list(PARTS))
    arguments = parser.parse_args()
    for name in arguments.parts:
        PARTS[name](arguments.data)
        print()
