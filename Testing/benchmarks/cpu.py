"""Time every method per metal slice, beside the published MARMamba and scikit-image, in one run.

python -m Testing.benchmarks.cpu SCAN
"""

import argparse
import subprocess
import sys
import tempfile
import time
from functools import partial
from unittest import mock

import numpy as np
import SimpleITK as sitk
import torch
from mambapy.pscan import pscan
from skimage.transform import iradon, radon

import ctmar
from ctmar import planes
from ctmar.networks import mamba_block
from ctmar.networks.graphmoe import GraphMAR
from ctmar.networks.marmamba import MARMamba

FIRST_SLICE = """
import sys, time
start = time.perf_counter()
import torch
imported = time.perf_counter()
import ctmar.commands.cli, ctmar.engine
correct = ctmar.engine.Engine._correct_batch
def report(*arguments):
    correct(*arguments)
    print(f"{imported - start} {time.perf_counter() - imported} ", end="", flush=True)
    __import__("os")._exit(0)
ctmar.engine.Engine._correct_batch = report
sys.argv = ["ctmar", "correct", *sys.argv[1:]]
ctmar.commands.cli.main()
"""


def seconds(work, repeats=3):
    """The median of warm runs."""
    work()
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return float(np.median(times))


def mambapy_scan(u, delta, rates, bc):
    """As mambapy's own MambaBlock calls its parallel scan, one layer at a time."""
    outputs = []
    for values, step, matrix, (into, out_of) in zip(u, delta, rates, (part.chunk(2, -1) for part in bc)):
        states = pscan(torch.exp(step[..., None] * matrix), step[..., None] * into[:, :, None] * values[..., None])
        outputs.append((states @ out_of[..., None])[..., 0])
    return torch.stack(outputs)


def baseline_seconds(hu):
    network = MARMamba().eval()
    network.fused = False
    x = torch.from_numpy(2 * 0.192 * (1 + hu / 1000) - 1).float()[None, None]
    with torch.no_grad(), mock.patch.object(mamba_block, "selective_scan", mambapy_scan):
        return seconds(lambda: network(x), 2)


def round_trip_seconds(hu):
    degrees = np.arange(720) / 4
    image = (hu + 1000.0) * (np.hypot(*(np.indices(hu.shape) - len(hu) // 2)) < len(hu) // 2)
    return seconds(lambda: iradon(radon(image, degrees), degrees), 1)


def graph_share(correct):
    """The share of GraphMAR's processor time that goes into the nearest metal, the density and the graphs."""
    spent = []

    def timed(function):
        def wrapper(*arguments):
            start = time.thread_time()
            result = function(*arguments)
            spent.append(time.thread_time() - start)
            return result

        return wrapper

    with (
        mock.patch.object(GraphMAR, "graphs", timed(GraphMAR.graphs)),
        mock.patch.multiple(
            planes, density_map=timed(planes.density_map), nearest_offsets=timed(planes.nearest_offsets)
        ),
    ):
        start = time.process_time()
        correct()
        return sum(spent) / (time.process_time() - start)


def start_up(scan, method):
    """Seconds to import torch, and from there to the first corrected slice."""
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-c", FIRST_SLICE, scan, f"{folder}/out.nrrd", "--method", method, "--device", "cpu"]
        return [float(word) for word in subprocess.run(command, capture_output=True, check=True).stdout.split()[:2]]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scan", help="an axial volume of 512×512 slices with metal")
    scan = parser.parse_args().scan
    image = sitk.ReadImage(scan)
    hu, spacing = sitk.GetArrayFromImage(image), image.GetSpacing()[::-1]
    slices = ctmar.correct(hu, spacing, "li").metal.any(axis=(1, 2)).sum()
    network, round_trip = baseline_seconds(hu[0]), round_trip_seconds(hu[0])
    print(f"{slices} metal slices, {torch.get_num_threads()} threads, torch {torch.__version__}")
    print(f"published MARMamba on mambapy: {network:.2f} s; scikit-image round trip: {round_trip:.2f} s")
    for method in ctmar.METHODS:
        correct = partial(ctmar.correct, hu, spacing, method, device="cpu")
        each = seconds(correct) / slices
        peer = round_trip if method in ("nmar", "li") else network
        torch_import, first = start_up(scan, method)
        print(f"{method:9}{each:7.3f} s per slice {peer / each:6.1f}×; first slice {first:.1f} + {torch_import:.1f} s")
        if method == "graphmar":
            print(f"{'':9}graph building: {graph_share(correct):.0%} of its time")


if __name__ == "__main__":
    main()
