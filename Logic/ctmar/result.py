"""What a correction returns, and what can be made from it without running it again."""

from __future__ import annotations

import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from ctmar.errors import MarError
from ctmar.segments import BONE_HU, Segment
from ctmar.volume.foreign import repack
from ctmar.volume.orientation import affine_of, direction_of, spacing_of
from ctmar.volume.scale import Scale

if TYPE_CHECKING:
    from ctmar.segments.surfaces import Mesh

FULL_ATTENTION_HU = 200.0
MILD_HU, SEVERE_HU = 30.0, 100.0
MILD, SEVERE, METAL = 1, 2, 3
DOUBTFUL_HU = 100.0
"""From this uncertainty up, a value is not to be trusted."""
_BLOCK_VOXELS = 512 * 512  # Its temporaries stay in the cache.
_MOST_WORKERS = 4


def cast_like(values: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Convert to `dtype`, rounding and saturating where a plain cast would truncate or wrap."""
    if np.issubdtype(dtype, np.integer):
        limits = np.iinfo(dtype)
        values = np.rint(values).clip(limits.min, limits.max)
    return values.astype(dtype)


def check_blend(threshold: float, tau: float) -> None:
    if not (0 <= threshold <= 1 and 0 <= tau <= 1):
        raise MarError(f"The threshold ({threshold}) and tau ({tau}) must lie between 0 and 1.")


def blend(
    original: np.ndarray, corrected: np.ndarray, attention: np.ndarray, threshold: float = 0.5, tau: float = 1.0
) -> np.ndarray:
    """The full correction where attention exceeds `threshold`, and the share `tau` of it elsewhere."""
    check_blend(threshold, tau)
    if tau == 1 or corrected.size == 0:
        return corrected.copy()
    blended = np.empty(corrected.shape, corrected.dtype)
    exact = np.promote_types(corrected.dtype, np.float32)
    step = max(1, _BLOCK_VOXELS // corrected[0].size)

    def fill(starts: range) -> None:
        for start in starts:
            before, after, size, target = (
                part[start : start + step] for part in (original, corrected, attention, blended)
            )
            target[...] = after
            if not np.array_equal(before, after):
                mixed = np.subtract(after, before, dtype=exact)
                mixed *= tau
                mixed += before
                if target.dtype.kind != "f":
                    np.rint(mixed, out=mixed)
                np.copyto(target, mixed, "unsafe", where=(size <= threshold) & (before != after))

    starts = range(0, len(corrected), step)
    workers = min(os.cpu_count() or 1, _MOST_WORKERS, len(starts) // 8)
    if workers <= 1:
        fill(starts)
    else:
        with ThreadPoolExecutor(workers) as pool:
            list(
                pool.map(
                    fill,
                    (starts[n * len(starts) // workers : (n + 1) * len(starts) // workers] for n in range(workers)),
                )
            )
    return blended


class Volumes(NamedTuple):
    """How much of a scan, leaving out the metal, had an artifact of at least `MILD_HU`, and is still doubtful."""

    artifact: float
    uncertain: float | None


@dataclass(frozen=True)
class Result:
    """A corrected scan. Every array has the input's shape."""

    original: np.ndarray
    """The input itself, not a copy."""
    corrected: np.ndarray
    """The full correction, in the input's dtype."""
    metal: np.ndarray
    attention: np.ndarray
    """Local size of the artifact: 0 is none and 1 is 200 HU or more."""
    method: str
    attention_name: str
    """What the attention is: "predicted artifact" or "size of the correction"."""
    weights: str | None
    """File name and digest of the weights, or None for a classical method."""
    device: str
    notes: tuple[str, ...] = ()
    """Things the user should be told, such as that no metal was found."""
    scale: Scale = field(default_factory=Scale)
    """How the values of `original` and `corrected` relate to HU."""
    uncertainty: np.ndarray | None = None
    """The error that is expected to remain, in HU. None for classical methods and weights that predict none."""
    metal_share: np.ndarray | None = None
    """How much of each voxel is metal, from 0 to 255. `metal` is from 128 up. None for a user's mask or threshold."""
    lps_affine: np.ndarray = field(default_factory=lambda: affine_of((1, 1, 1)))
    """4×4, from the arrays' indices, in their own order, to mm in LPS. One slice counts as (1, rows, columns)."""
    network: str | None = None
    """The name of the network that ran, which other weights may change. None for a classical method."""
    source: Any = field(default=None, repr=False)
    """The input as it was passed."""

    def image(self, voxels: np.ndarray | None = None) -> Any:
        """The corrected scan, or `voxels` such as `labels`, as the kind of image that was passed in."""
        voxels = self.corrected if voxels is None else np.asarray(voxels)
        if voxels.shape != self.original.shape:
            raise MarError(f"The array has shape {voxels.shape}, but the scan has {self.original.shape}.")
        return repack(voxels, self.source)

    def blend(self, threshold: float = 0.5, tau: float = 1.0) -> np.ndarray:
        """The full correction where attention exceeds `threshold`, and the share `tau` of it elsewhere."""
        return blend(self.original, self.corrected, self.attention, threshold, tau)

    @property
    def labels(self) -> np.ndarray:
        """1 for mild artifact (from 30 HU), 2 for severe (from 100 HU) and 3 for metal."""
        labels = (self.attention >= MILD_HU / FULL_ATTENTION_HU).view(np.uint8)
        labels[self.attention >= SEVERE_HU / FULL_ATTENTION_HU] = SEVERE
        labels[self.metal] = METAL
        return labels

    @property
    def doubtful(self) -> np.ndarray | None:
        """Where the corrected tissue is probably still wrong by over 100 HU."""
        return None if self.uncertainty is None else (self.uncertainty > DOUBTFUL_HU) & ~self.metal

    def volumes_cm3(self) -> Volumes:
        def volume(layer: np.ndarray, exceeds: np.ufunc, limit: float) -> float:
            count = sum(np.count_nonzero(exceeds(part, limit) & ~metal) for part, metal in zip(layer, self.metal))
            return round(float(count * abs(np.linalg.det(self.lps_affine)) / 1000), 2)

        return Volumes(
            volume(self.attention, np.greater_equal, MILD_HU / FULL_ATTENTION_HU),
            None if self.uncertainty is None else volume(self.uncertainty, np.greater, DOUBTFUL_HU),
        )

    def segment(self, bone_threshold: float = BONE_HU) -> np.ndarray:
        """1 for metal and 2 for solid bone. The threshold is in HU, whatever the scan's scale."""
        from ctmar.segments.bone import segment

        geometry = spacing_of(self.lps_affine), direction_of(self.lps_affine)
        return segment(self.corrected, self.metal, *geometry, bone_threshold=bone_threshold, scale=self.scale)

    def surfaces(self, segments: np.ndarray | None = None) -> dict[Segment, Mesh]:
        """The meshes of metal and bone, in mm in LPS, from `segment()` or from the labels given."""
        from ctmar.segments.surfaces import surfaces

        return surfaces(self.segment() if segments is None else segments, self.lps_affine, self.metal_share)
