"""`ctmar demo`: correct the built-in phantom, measure the error and draw the result."""

from __future__ import annotations

import time
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont
from scipy import ndimage

from ctmar.api import correct
from ctmar.commands.progress_bar import progress_bar
from ctmar.errors import MarError
from ctmar.files.outputs import check_outputs, staged_outputs
from ctmar.names import TITLES
from ctmar.phantom import Phantom, make_phantom
from ctmar.report.colours import as_image, grey, heat
from ctmar.result import Result
from ctmar.volume.body import body_mask

NETWORKS = ("graphmar", "marmamba")
BLOOM_PIXELS = 2
_CAPTION_PIXELS = 30


def error_hu(phantom: Phantom, hu: np.ndarray) -> float:
    """RMSE in the body, over the slices with metal, leaving out the metal and the bloom around it."""
    in_plane = ndimage.generate_binary_structure(2, 1)[np.newaxis]
    scored = body_mask(phantom.clean) & ~ndimage.binary_dilation(phantom.metal, in_plane, BLOOM_PIXELS)
    scored &= phantom.metal.any(axis=(1, 2), keepdims=True)
    return float(np.sqrt(np.mean((hu[scored].astype(np.float64) - phantom.clean[scored]) ** 2)))


def draw(phantom: Phantom, results: Sequence[Result]) -> Image.Image:
    """One row for each slice with metal, and one column each for before, after, the truth and the attention."""
    columns = [
        (f"Before: error {error_hu(phantom, phantom.corrupted):.1f} HU", grey(phantom.corrupted)),
        *((f"{TITLES[r.method]}: error {error_hu(phantom, r.corrected):.1f} HU", grey(r.corrected)) for r in results),
        ("Without artifacts", grey(phantom.clean)),
        *((f"{TITLES[r.method]} attention: {r.attention_name}", heat(r.attention, r.corrected)) for r in results),
    ]
    size = phantom.clean.shape[-1]
    shown = phantom.metal.any(axis=(1, 2)), slice(size // 6, -size // 6)
    sheet = np.hstack([np.vstack(list(volume[shown][::-1])) for _, volume in columns])
    picture = as_image(np.pad(sheet, ((_CAPTION_PIXELS, 0), (0, 0), (0, 0))))
    pen, font = ImageDraw.Draw(picture), ImageFont.load_default(16)
    for index, (caption, _) in enumerate(columns):
        pen.text(((index + 0.5) * size, _CAPTION_PIXELS / 2), caption, fill="white", font=font, anchor="mm")
    return picture


def run_demo(picture: Path, methods: Sequence[str] = NETWORKS, device: str = "auto", overwrite: bool = False) -> None:
    """Print each method's error on the phantom, and save the picture."""
    if picture.suffix.lower() != ".png":
        raise MarError(f"The picture is a PNG, but {picture} is not named as one. End its name in .png.")
    check_outputs([picture], [], overwrite)
    phantom = make_phantom()
    print("A drawn pelvis and lumbar spine, with hip implants and pedicle screws. Error is RMSE in the body.")
    print(f"{'Before':<9}{error_hu(phantom, phantom.corrupted):6.1f} HU", flush=True)
    results = []
    for method in methods:
        started = time.perf_counter()
        with progress_bar(method) as progress:
            result = correct(phantom.corrupted, phantom.spacing, method, device=device, progress=progress)
        took = f"{time.perf_counter() - started:.1f} s on {result.device}"
        print(f"{TITLES[method]:<9}{error_hu(phantom, result.corrected):6.1f} HU  ({took})", *result.notes, flush=True)
        results.append(result)
    with staged_outputs([], overwrite) as stage:
        draw(phantom, results).save(stage(picture))
    print(f"Wrote {picture}.")
