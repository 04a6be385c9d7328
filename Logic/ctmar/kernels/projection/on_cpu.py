"""Projection on the CPU. Four channels share one vector, so they cost the same as one.

Both kernels work out 16 positions at once, and then add up the samples at them in registers.
"""

# mypy: disable-error-code="no-untyped-def"

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from ctmar.kernels.cpu import as_arrays, in_parallel, kernel
from ctmar.kernels.vectors import (
    LANES,
    floor,
    full,
    inlined,
    lane_numbers,
    load,
    load_one,
    lower_halves,
    maximum,
    minimum,
    routine,
    spread,
    store,
    store_one,
    store_whole,
    where_at_least,
    zeros,
)

_CHANNELS = 4
_MARGIN = 2  # Zeros beside each image row, where rays that have left it are held.
_BAND = 2 * LANES  # Image rows that stay in cache while every ray crosses them.


@inlined
def _locate(places, fractions, first, positions, rows, size):
    """Note where samples start among the floats of a table, whose entries hold `size` and whose `rows` are given."""
    whole = floor(positions)
    store_whole(places, (first,), (whole + rows) * size)
    store(fractions, (first,), positions - whole)


@kernel
def _follow_rays(first, last, sums, image, starts, slopes):
    """Ray r crosses row y at column starts[r] + y · slopes[r]. sums[r] is four parts of its sum."""
    height, width = image.shape[:2]
    places, fractions = np.zeros(_BAND, np.uint32), np.zeros(_BAND, np.float32)
    is_right = where_at_least(lower_halves(lane_numbers(), lane_numbers()), np.float32(_CHANNELS), 1.0)
    for top in range(0, height - 1, _BAND):
        for ray in range(first, last):
            start, slope = starts[ray] + top * slopes[ray], slopes[ray]
            if not -_BAND < start < width + _BAND:
                continue
            for y in range(0, _BAND, LANES):
                rows = lane_numbers() + np.float32(y)
                columns = minimum(np.float32(width - _MARGIN), maximum(0.0, start + rows * slope))
                _locate(places, fractions, y, columns, rows * np.float32(width), np.float32(_CHANNELS))
            # A vector holds the left and the right pixel of two samples.
            plain = weighted = full(0.0)
            for y in range(0, _BAND, 2):
                even, odd = load_one(places, (y,)), load_one(places, (y + 1,))
                pixels = lower_halves(load(image, (top, 0, even)), load(image, (top, 0, odd)))
                plain += pixels
                weighted += pixels * lower_halves(spread(fractions, (y,)), spread(fractions, (y + 1,)))
            crossed = is_right * weighted + (1.0 - is_right) * (plain - weighted)
            store(sums, (ray, 0), load(sums, (ray, 0)) + crossed)


@routine
def _mirror_views(table, sinograms, first):
    """For 16 views, what each bin gives a pixel and its three mirror images: (views × bins, 4 mirrors × 4 channels)."""
    channels, views, bins = sinograms.shape
    for view in range(first, first + LANES):
        for c in range(channels):
            for i in range(bins):
                own = mirrored = np.float32(0)
                if view < views:
                    own = load_one(sinograms, (c, view, i))
                    # Left and right are swapped in the view at the opposite angle, which for the first is itself.
                    mirrored = load_one(sinograms, (c, views - view, i) if view else (c, view, bins - 1 - i))
                row, opposite = (view - first) * bins + i, (view - first) * bins + bins - 1 - i
                store_one(table, (row, c), own)
                store_one(table, (row, _CHANNELS + c), mirrored)
                store_one(table, (opposite, 2 * _CHANNELS + c), mirrored)
                store_one(table, (opposite, 3 * _CHANNELS + c), own)


@inlined
def _sample(table, places, fractions, k):
    place = load_one(places, (k,))
    left = load(table, (0, place))
    return left + (load(table, (1, place)) - left) * spread(fractions, (k,))


@inlined
def _sum_samples(table, places, fractions, first):
    # Outside a kernel the compiler may not reorder sums, and so cannot chain these into one that is slow.
    even, odd = _sample(table, places, fractions, first), _sample(table, places, fractions, first + 1)
    for k in range(2, LANES, 2):
        even += _sample(table, places, fractions, first + k)
        odd += _sample(table, places, fractions, first + k + 1)
    return even + odd


@kernel
def _smear(first, last, quarter, sinograms, directions, centre_y, centre_x):
    """Add every view to the top left quarter, as (bands, columns, 16 rows, mirrors × channels), shared out by bands."""
    views, bins = sinograms.shape[1:]
    table, rows = zeros(LANES * bins, np.intp(LANES)), lane_numbers() * np.float32(bins)
    places, fractions = np.zeros(LANES * LANES, np.uint32), np.zeros(LANES * LANES, np.float32)
    for view in range(0, views, LANES):
        _mirror_views(table, sinograms, view)
        cos, sin = load(directions, (0, view)), load(directions, (1, view))
        for band in range(first, last):
            for x in range(quarter.shape[1]):
                at_top = cos * (x - centre_x) + sin * (band * LANES - centre_y) + (bins - 1) / 2
                count = min(LANES, int(centre_y) + 1 - band * LANES)
                for y in range(count):
                    _locate(places, fractions, y * LANES, at_top + sin * np.float32(y), rows, np.float32(LANES))
                for y in range(count):
                    samples = _sum_samples(table, places, fractions, y * LANES)
                    store(quarter, (band, x, y, 0), load(quarter, (band, x, y, 0)) + samples)


def _groups(sources: Tensor, targets: Tensor) -> Iterator[tuple[int, Tensor, Tensor]]:
    """Each sample's channels, four at a time."""
    for sample in range(len(sources)):
        for source, target in zip(sources[sample].split(_CHANNELS), targets[sample].split(_CHANNELS)):
            yield sample, source.detach().float(), target


def project(images: Tensor, rays: Tensor, directions: Tensor) -> Tensor:
    sinograms, (cos, sin) = torch.zeros(*images.shape[:2], *rays.shape[1:]), directions.double().numpy().T
    upright = np.abs(cos) >= np.abs(sin)
    for sample, planes, target in _groups(images, sinograms):
        for chosen, turned, across, along in (upright, planes, cos, sin), (~upright, planes.mT, sin, cos):
            view, index = np.divmod(np.flatnonzero(rays[sample].numpy() & chosen[:, None]), rays.shape[2])
            channels, height, width = turned.shape
            slopes = -along[view] / across[view]
            starts = (index - (rays.shape[2] - 1) / 2) / across[view] - slopes * (height - 1) / 2
            # Rows are filled up to whole bands, with one more for the last load to end in.
            image = torch.zeros(height + -height % _BAND + 1, width + 2 * _MARGIN, _CHANNELS)
            image[:height, _MARGIN:-_MARGIN, :channels] = turned.permute(1, 2, 0)
            sums = torch.zeros(len(view), LANES).numpy()
            in_parallel(_follow_rays, len(view), sums, image.numpy(), starts + (width - 1) / 2 + _MARGIN, slopes)
            for c in range(channels):
                target.numpy()[c, view, index] = sum(sums.T[c::_CHANNELS]) / np.abs(across[view])
    return sinograms


def backproject(sinograms: Tensor, height: int, width: int, directions: Tensor) -> Tensor:
    """Mirror images of a pixel fall on the same place in mirrored views, so one pass over a quarter serves all four."""
    images, rows, columns = torch.empty(*sinograms.shape[:2], height, width), (height + 1) // 2, (width + 1) // 2
    padded = functional.pad(directions.T, (0, LANES))
    for _, planes, target in _groups(sinograms, images):
        quarter = torch.zeros(-(-rows // LANES), columns, LANES, LANES)
        in_parallel(_smear, len(quarter), *as_arrays(quarter, planes, padded), (height - 1) / 2, (width - 1) / 2)
        mirrors = quarter.permute(3, 0, 2, 1).unflatten(0, (4, _CHANNELS))[:, : len(target)].flatten(2, 3)[:, :, :rows]
        target[:, :rows, :columns], target[:, :rows, -columns:] = mirrors[0], mirrors[1].flip(2)
        target[:, -rows:, :columns], target[:, -rows:, -columns:] = mirrors[2].flip(1), mirrors[3].flip(1, 2)
    return images
