"""One self-contained HTML page about a result. It is given no file name or header, so it can hold no identifier."""

from __future__ import annotations

import base64
import io
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from html import escape

import numpy as np
from numpy.typing import ArrayLike
from PIL import Image
from scipy import ndimage

from ctmar import __version__
from ctmar.names import TITLES
from ctmar.result import FULL_ATTENTION_HU, Result
from ctmar.volume.checks import checked_spacing
from ctmar.volume.orientation import Orientation

WORST_SLICES, LISTED_IMPLANTS = 4, 50
WINDOWS_HU = {"soft": (-260, 340), "bone": (-500, 1500)}
DIFFERENCE_HU = 200
_LONGEST_SIDE = 640
_VIEWS = (("Axial slice", "R", "A"), ("Coronal view", "R", "S"), ("Sagittal view", "A", "S"))

_STYLE = """
body { max-width: 90rem; margin: 0 auto; padding: 1rem 1.5rem; background: #16181c; color: #e4e6ea;
  font: 1rem/1.5 system-ui, sans-serif; overflow-wrap: break-word }
h1 { margin-bottom: .3rem; line-height: 1.2 } h3 { margin: 1.2rem 0 .3rem; font-size: 1rem }
.warning { color: #ffcf66; margin-top: 0 } figcaption, small { color: #aeb4bf; font-size: .875rem; font-weight: 400 }
.views { display: grid; gap: .5rem; grid-template-columns: repeat(4, 1fr) }
@media (max-width: 50rem) { .views { grid-template-columns: 1fr 1fr } }
figure { margin: 0 } img { display: block; width: 100%; max-height: 80vh; object-fit: contain; background: #000 }
.bone, #bone:checked ~ section .soft { display: none } #bone:checked ~ section .bone { display: block }
.table { overflow-x: auto } table { border-collapse: collapse; font-variant-numeric: tabular-nums }
th, td { padding: .2rem 1.5rem .2rem 0; border-bottom: 1px solid #343840; text-align: left }
@media print { body { background: #fff; color: #000 } .warning, figcaption { color: #000 } h3 { break-after: avoid } }
"""


@dataclass(frozen=True)
class Implant:
    """A connected piece of metal, in the voxels of the axial view."""

    box: tuple[slice, ...]
    voxels: int
    inside: tuple[int, ...]
    """One of its voxels, on its thickest slice."""


def find_implants(metal: np.ndarray) -> list[Implant]:
    """The largest first."""
    implants = []
    for (run,) in ndimage.find_objects(ndimage.label(metal.any(axis=(1, 2)))[0]):
        (plane,) = ndimage.find_objects(metal[run].any(axis=0).view(np.uint8))
        region = (run, *plane)
        parts, _ = ndimage.label(metal[region], np.ones((3, 3, 3)))
        for number, local in enumerate(ndimage.find_objects(parts), 1):
            own = parts[local] == number
            thickest = int(np.count_nonzero(own, axis=(1, 2)).argmax())
            points = np.argwhere(own[thickest])
            middle = points[np.abs(points - points.mean(axis=0)).sum(axis=1).argmin()]
            box = tuple(slice(a.start + b.start, a.start + b.stop) for a, b in zip(region, local))
            inside = tuple(int(span.start + step) for span, step in zip(box, (thickest, *middle)))
            implants.append(Implant(box, int(np.count_nonzero(own)), inside))
    return sorted(implants, key=lambda implant: -implant.voxels)


def worst_slices(attention: np.ndarray, metal: np.ndarray) -> list[int]:
    """Those with the most artifact, passing over near neighbours while there are others."""
    scores = {int(i): float(attention[i][~metal[i]].sum()) for i in np.flatnonzero(metal.any(axis=(1, 2)))}
    chosen: list[int] = []
    while scores and len(chosen) < WORST_SLICES:
        chosen.append(max(scores, key=lambda i: (all(abs(i - other) > 2 for other in chosen), scores[i])))
        del scores[chosen[-1]]
    return chosen


def _picture(colours: np.ndarray, size: tuple[int, int], alt: str, kind: str = "") -> str:
    image = Image.fromarray(np.rint(255 * colours.clip(0, 1)).astype(np.uint8)).resize(size, Image.Resampling.BILINEAR)
    encoded = io.BytesIO()
    image.save(encoded, "PNG", compress_level=2)
    return (
        f'<img class="{kind}" alt="{alt}" src="data:image/png;base64,{base64.b64encode(encoded.getvalue()).decode()}">'
    )


def _row(result: Result, orientation: Orientation, spacing: Sequence[float], axis: int, index: int, title: str) -> str:
    """Before, after, difference and attention on one plane, with the head or the front at the top."""
    planes = [
        np.moveaxis(orientation.view(part), axis, 0)[index, :: -1 if axis else 1].astype(np.float32)
        for part in (result.original, result.corrected, result.attention)
    ]
    before, after = ((plane - result.scale.water) / result.scale.per_hu for plane in planes[:2])
    extent = np.delete(spacing, axis) * before.shape
    height, width = np.ceil(extent / extent.max() * min(_LONGEST_SIDE, max(256, *before.shape))).astype(int).tolist()
    size = width, height

    def grey(hu: np.ndarray, name: str) -> str:
        return "".join(_picture(np.interp(hu, ends, (0, 1)), size, name, kind) for kind, ends in WINDOWS_HU.items())

    change = ((after - before) / DIFFERENCE_HU).clip(-1, 1)[..., np.newaxis]
    difference = np.abs(change) * np.where(change > 0, (1, 0.6, 0.15), (0.25, 0.6, 1))
    heat = (3 * planes[2][..., np.newaxis] - np.arange(3)).clip(0, 1)
    anatomy = np.interp(after, WINDOWS_HU["soft"], (0, 0.25))[..., np.newaxis]
    figures = {
        "Before": grey(before, "Before"),
        "After": grey(after, "After"),
        "Difference": _picture(difference, size, "Difference"),
        "Attention": _picture(0.75 * heat + anatomy, size, "Attention"),
    }
    name, left, top = _VIEWS[axis]
    cells = "".join(f"<figure>{image}<figcaption>{label}</figcaption></figure>" for label, image in figures.items())
    return (
        f'<h3>{name} {title} <small>{left} at the left, {top} at the top</small></h3><div class="views">{cells}</div>'
    )


def _table(rows: Iterable[Sequence[object]], head: Sequence[str] = ()) -> str:
    def line(cells: Sequence[object], tag: str) -> str:
        return "<tr>" + "".join(f"<{tag}>{escape(str(cell))}</{tag}>" for cell in cells) + "</tr>"

    body = "".join(line(row, "td") for row in rows)
    return f'<div class="table"><table>{line(head, "th") if head else ""}{body}</table></div>'


def report_page(
    result: Result,
    spacing: Sequence[float] = (1.0, 1.0, 1.0),
    direction: ArrayLike | None = None,
    settings: Mapping[str, str] | None = None,
) -> str:
    """`spacing` and `direction` are those given to `ctmar.correct`. `settings` adds rows to the table of settings."""
    orientation = Orientation.of(direction)
    spacing = orientation.arrange(checked_spacing(spacing, result.original.ndim))
    metal = orientation.view(result.metal)
    numbers = range(1, len(metal) + 1)[:: orientation.steps[0]]
    implants = find_implants(metal)
    centre = implants[0].inside if implants else tuple(size // 2 for size in metal.shape)

    worst = worst_slices(orientation.view(result.attention), metal) or [centre[0]]
    axial = "".join(_row(result, orientation, spacing, 0, i, f"{numbers[i]} of {len(metal)}") for i in worst)
    through = "through the largest implant" if implants else "through the middle"
    across = "<p>The scan has one slice, so there are none.</p>"
    if len(metal) > 1:
        across = "".join(_row(result, orientation, spacing, axis, centre[axis], through) for axis in (1, 2))

    listed = [
        (
            number,
            " to ".join(map(str, sorted({numbers[implant.box[0].start], numbers[implant.box[0].stop - 1]}))),
            f"{implant.voxels * np.prod(spacing):,.0f}",
            " × ".join(
                f"{(span.stop - span.start) * size:.0f}" for span, size in zip(implant.box[::-1], spacing[::-1])
            ),
        )
        for number, implant in enumerate(implants[:LISTED_IMPLANTS], 1)
    ]
    found = _table(listed, ("Piece", "Slices", "Volume (mm³)", "Width × depth × height (mm)")) if listed else ""
    if len(implants) > len(listed):
        found += f"<p>{len(implants) - len(listed)} smaller pieces are not listed.</p>"
    title = TITLES[result.method]
    facts = {
        "Method": title,
        "Weights": result.weights or "none",
        "Device": result.device,
        "Voxels": " × ".join(map(str, metal.shape[::-1])),
        "Voxel size": " × ".join(f"{size:.3g}" for size in spacing[::-1]) + " mm",
        "Values": "HU" if result.scale.is_hu else "calibrated to HU",
        **(settings or {}),
        "Software": f"ctmar {__version__}",
    }
    soft, bone = (f"{low} to {high} HU" for low, high in WINDOWS_HU.values())
    return f"""<!DOCTYPE html>
<html lang="en"><head><meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<link rel="icon" href="data:,"><title>Metal artifact reduction: {title}</title><style>{_STYLE}</style></head><body>
<h1>Metal artifact reduction with {title}</h1>
<p class="warning">Research use only, not for diagnosis or dose calculation.</p>
<p>Metal lies in {np.count_nonzero(metal.any(axis=(1, 2)))} of {len(metal)} axial slices.</p>
{"".join(f"<p>{escape(note)}</p>" for note in result.notes)}
<input type="checkbox" id="bone"> <label for="bone">Show bone ({bone}) in place of soft tissue ({soft})</label>
<section><h2>{"Worst slices" if implants else "Middle slice"}</h2>
<p><small>Difference is after minus before: orange is brighter and blue is darker, up to {DIFFERENCE_HU} HU.
Attention is the {escape(result.attention_name)}: from dark through red and yellow to white at
{FULL_ATTENTION_HU:.0f} HU.</small></p>{axial}</section>
<section><h2>Coronal and sagittal views</h2>{across}</section>
<section><h2>Implants found: {len(implants)}</h2>{found}</section>
<section><h2>Settings and time</h2>{_table(facts.items())}</section>
</body></html>
"""
