"""Verify every GPU path against the CPU, and time it.

python -m Testing.benchmarks.gpu [--weights FOLDER] [--profile] [options of Testing.benchmarks.scan]
"""

import argparse
import subprocess
import sys
import time
from pathlib import Path
from unittest import mock

import numpy as np
import torch

from ctmar import METHODS, find_metal
from ctmar.engine import CLASSICAL, Engine
from ctmar.kernels import gpu, projection
from ctmar.networks import weights
from ctmar.phantom import make_phantom


def seconds(work):
    torch.cuda.synchronize()
    start = time.perf_counter()
    work()
    torch.cuda.synchronize()
    return time.perf_counter() - start


def rms(difference):
    return float(np.sqrt(np.mean(np.square(difference, dtype=np.float64))))


def report(method, folder, hu, metal, repeats, profile):
    """Print a row for each back end. Returns whether both stay within 1 HU RMS of the CPU."""
    path = None if method in CLASSICAL else folder / f"{method}.safetensors"
    expected = Engine(method, path, "cpu").correct(hu, metal).corrected
    errors = [measure(method, Engine(method, path, "cuda"), hu, metal, expected, repeats, profile)]
    with mock.patch.object(gpu, "triton_problem", return_value="as in Slicer"):
        errors.append(measure("  no Triton", Engine(method, path, "cuda"), hu, metal, expected, repeats, profile))
    return max(errors) < 1


def measure(label, engine, hu, metal, expected, repeats, profile):
    found = []
    first = seconds(lambda: found.append(engine.correct(hu, metal)[0]))
    error = rms((found[0] - expected)[expected > -500])
    many = np.tile(hu.astype(np.int16), (repeats, 1, 1)), np.tile(metal, (repeats, 1, 1))
    times = [seconds(lambda: engine.correct(*many)) / len(many[0]) for _ in range(3)]
    print(f"{label:12}{error:14.3f}{first:14.1f}{1e3 * min(times):14.2f}", flush=True)
    if profile:
        with torch.profiler.profile() as profiler:
            engine.correct(*many)
        for key in ("self_cuda_time_total", "self_cpu_time_total"):
            print(profiler.key_averages().table(key, 14, max_name_column_width=50))
    return error


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--weights", type=Path, default=weights.SHIPPED)
    parser.add_argument("--methods", nargs="+", default=METHODS)
    parser.add_argument("--repeats", type=int, default=32)
    parser.add_argument("--profile", action="store_true")
    options, for_scan = parser.parse_known_args()

    phantom = make_phantom(size=512)
    metal = find_metal(phantom.corrupted, phantom.spacing)
    chosen = metal.any(axis=(1, 2))
    hu, metal = phantom.corrupted[chosen].astype(np.float32), metal[chosen]
    in_use = gpu.triton_passes(projection.check_triton, torch.device("cuda", 0))
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, Triton {'in use' if in_use else 'not in use'}")
    print(f"{len(hu) * options.repeats} slices of 512×512, all with metal")
    print(f"{'':12}{'HU from CPU':>14}{'first call, s':>14}{'ms per slice':>14}")
    passed = [
        report(method, options.weights, hu, metal, options.repeats, options.profile) for method in options.methods
    ]
    scan = [sys.executable, "-m", "Testing.benchmarks.scan", "--device", "cuda", "--network", *for_scan]
    subprocess.run(scan, check=True)
    if not all(passed):
        raise SystemExit("A GPU result is 1 HU RMS or more from the CPU's.")


if __name__ == "__main__":
    main()
