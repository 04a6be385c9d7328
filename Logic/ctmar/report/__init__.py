"""One self-contained HTML page about a result. It is given no file name or header, so it can hold no identifier."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike

from ctmar.names import TITLES
from ctmar.report import colours, views
from ctmar.report.implants import find_implants, worst_slices
from ctmar.report.pages import fill
from ctmar.result import DOUBTFUL_HU, FULL_ATTENTION_HU, MILD_HU, Result
from ctmar.volume.checks import checked_spacing
from ctmar.volume.orientation import Orientation, affine_of, direction_of, spacing_of

SHOWN_IMPLANTS, LISTED_IMPLANTS = 24, 50


def report_page(
    result: Result,
    spacing: Sequence[float] | None = None,
    direction: ArrayLike | None = None,
    settings: Mapping[str, str] | None = None,
) -> str:
    """`spacing` and `direction` default to the result's own. `settings` adds rows to the table of settings."""
    affine = affine_of(
        spacing_of(result.lps_affine) if spacing is None else checked_spacing(spacing, result.original.ndim),
        direction_of(result.lps_affine) if direction is None else direction,
    )
    result, orientation = replace(result, lps_affine=affine), Orientation.of(affine[:3, :3])
    voxel = np.array(orientation.arrange(spacing_of(affine)))
    viewer, metal = views.Viewer(result, orientation, voxel.tolist()), orientation.view(result.metal)
    numbers = range(len(metal))[:: orientation.steps[0]]
    implants = find_implants(metal)
    centre = implants[0].inside if implants else tuple(size // 2 for size in metal.shape)
    layers = [orientation.view(layer) for layer in (result.uncertainty, result.attention) if layer is not None]
    pieces = [
        {
            "slices": sorted({numbers[implant.box[0].start], numbers[implant.box[0].stop - 1]}),
            "volume": _sizes([implant.voxels * voxel.prod()]),
            "size": _sizes(([span.stop - span.start for span in implant.box] * voxel)[::-1]),
            "shown_slice": numbers[implant.inside[0]],
            "view": viewer.close_up(implant) if rank < SHOWN_IMPLANTS else None,
        }
        for rank, implant in enumerate(implants[:LISTED_IMPLANTS])
    ]
    return fill(
        "report.html",
        result=result,
        title=result.network or TITLES[result.method],
        volumes=result.volumes_cm3(),
        slices=len(metal),
        metal_slices=np.count_nonzero(metal.any(axis=(1, 2))),
        implants=len(implants),
        pieces=pieces,
        worst={numbers[index]: viewer.plane(0, index) for index in worst_slices(metal, *layers) or [centre[0]]},
        across=[viewer.plane(axis, centre[axis]) for axis in (1, 2) if len(metal) > 1],
        facts={
            "Voxels": " × ".join(map(str, metal.shape[::-1])),
            "Voxel size": " × ".join(f"{size:.3g}" for size in voxel[::-1]) + " mm",
            "Values": "HU" if result.scale.is_hu else "calibrated to HU",
            **(settings or {}),
        },
        hu={
            "soft": colours.SOFT_HU,
            "bone": colours.BONE_WINDOW_HU,
            "mild": MILD_HU,
            "doubtful": DOUBTFUL_HU,
            "difference": views.DIFFERENCE_HU,
            "attention": FULL_ATTENTION_HU,
            "uncertainty": views.FULL_UNCERTAINTY_HU,
        },
    )


def _sizes(values: Iterable[float]) -> str:
    """Whole numbers, or two figures for what would round away."""
    return " × ".join(f"{value:,.0f}" if value >= 10 else f"{value:.2g}" for value in values)
