"""Planes through a result, as the pictures of the report."""

from __future__ import annotations

import base64
import io
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from skimage.measure import find_contours

from ctmar.metal import WHOLE
from ctmar.report.colours import BONE_WINDOW_HU, as_image, grey, heat, signed
from ctmar.report.implants import Implant
from ctmar.result import DOUBTFUL_HU, Result
from ctmar.volume.orientation import Orientation

DIFFERENCE_HU = 200.0
FULL_UNCERTAINTY_HU = 3 * DOUBTFUL_HU  # So the heat map leaves red for yellow where a value becomes doubtful.
_LONGEST_SIDE = 640
_AROUND_IMPLANT_MM = 20.0
_SIDES = (("R", "A"), ("R", "S"), ("A", "S"))


@dataclass(frozen=True)
class View:
    pictures: dict[str, dict[str, str]]
    """By caption, then by window: PNG files in base 64."""
    outline: str
    """The metal's, as an SVG path in pixels."""
    shape: tuple[int, ...]
    size_mm: tuple[float, ...]
    sides: tuple[str, str]
    """The patient's sides at the left and at the top."""


@dataclass(frozen=True)
class Viewer:
    result: Result
    orientation: Orientation
    spacing: Sequence[float]
    """Of the axial view."""

    def close_up(self, implant: Implant) -> View:
        """A square round the implant's section on its thickest slice."""
        index, *_ = implant.inside
        metal = self.orientation.view(self.result.metal)[index]
        points = np.argwhere(metal[implant.box[1:]]) + [span.start for span in implant.box[1:]]
        low, high, pixel = points.min(axis=0), points.max(axis=0) + 1, np.array(self.spacing[1:])
        sides = np.ceil((((high - low) * pixel).max() + 2 * _AROUND_IMPLANT_MM) / pixel).astype(int)
        starts = ((low + high - sides) // 2).clip(0, np.maximum(0, metal.shape - sides))
        return self.plane(0, index, tuple(map(slice, starts, starts + sides)))

    def plane(self, axis: int, index: int, box: tuple[slice, ...] = ()) -> View:
        """With the head or the front at the top."""
        result = self.result

        def cut(part: np.ndarray) -> np.ndarray:
            return np.moveaxis(self.orientation.view(part), axis, 0)[index, :: -1 if axis else 1][box].astype("f4")

        before, after = (
            (cut(part) - result.scale.water) / result.scale.per_hu for part in (result.original, result.corrected)
        )
        colours = {
            "Before": {"soft": grey(before), "bone": grey(before, BONE_WINDOW_HU)},
            "After": {"soft": grey(after), "bone": grey(after, BONE_WINDOW_HU)},
            "Difference": {"": signed((after - before) / DIFFERENCE_HU)},
        }
        if not box or result.uncertainty is None:
            colours["Attention"] = {"": heat(cut(result.attention), after)}
        if result.uncertainty is not None:
            colours["Uncertainty"] = {"": heat(cut(result.uncertainty) / FULL_UNCERTAINTY_HU, after)}
        share = cut(result.metal) if result.metal_share is None else cut(result.metal_share) / WHOLE
        return View(
            {
                name: {window: _png(part, bool(window)) for window, part in parts.items()}
                for name, parts in colours.items()
            },
            "".join(
                "M" + " ".join(f"{x:.2f},{y:.2f}" for y, x in line - 0.5)
                for line in find_contours(np.pad(share, 1), 0.5)
            ),
            before.shape,
            tuple(np.delete(self.spacing, axis) * before.shape),
            _SIDES[axis],
        )


def _png(colours: np.ndarray, is_grey: bool) -> str:
    image, encoded = as_image(colours[..., 0] if is_grey else colours), io.BytesIO()
    image.thumbnail((_LONGEST_SIDE, _LONGEST_SIDE))
    image.save(encoded, "PNG", compress_level=2)
    return base64.b64encode(encoded.getvalue()).decode()
