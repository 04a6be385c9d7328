"""Projection on the CPU. Four channels share one vector register, so they cost the same as one."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numba
import numpy as np
import torch
from llvmlite import ir
from numba.extending import intrinsic
from torch import Tensor
from torch.nn import functional

from ctmar.kernels.cpu import in_parallel, kernel

_LANES = 4
_NARROW, _WIDE = (0,) * _LANES, (0,) * 2 * _LANES
_MARGIN = 2  # Zeros beside each image row, so that rays leave it without a bounds check.
_BAND = 2  # Image rows that stay in cache while every view is added to them.
_ONE = 1 << 32  # Positions are fixed-point, which makes a step and a floor one integer instruction each.


@intrinsic
def _add_sample(typing_context: Any, target: Any, index: Any, source: Any, position: Any, lanes: Any) -> Any:
    """target[index] += source interpolated at a fixed-point position; both are addresses of rows of vectors.

    `lanes` is a tuple as long as a vector, which makes that length part of the type.
    """
    count = lanes.count

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        real, whole = ir.FloatType(), ir.IntType(64)
        vector = ir.VectorType(real, count)
        target, source = (builder.inttoptr(address, vector.as_pointer()) for address in arguments[:4:2])
        index, position = arguments[1::2]
        floor = builder.ashr(position, whole(32))
        left, right = (builder.load(builder.gep(source, [builder.add(floor, whole(k))]), align=4) for k in (0, 1))
        # The fraction's leading bits, under the exponent of 1.0, are 1 + fraction without a conversion.
        word = ir.IntType(32)
        words = ir.VectorType(word, count)
        bits = builder.insert_element(words(ir.Undefined), builder.trunc(position, word), word(0))
        bits = builder.shuffle_vector(bits, bits, words([0] * count))
        bits = builder.or_(builder.lshr(bits, words([9] * count)), words([0x3F800000] * count))
        fraction = builder.fsub(builder.bitcast(bits, vector), vector([1.0] * count))
        slot = builder.gep(target, [index])
        rise = builder.fmul(fraction, builder.fsub(right, left), flags=["contract"])
        total = builder.fadd(builder.fadd(builder.load(slot, align=4), left), rise, flags=["contract"])
        builder.store(total, slot, align=4)

    return numba.void(numba.uintp, numba.int64, numba.uintp, numba.int64, lanes), generate


@kernel
def _add_line(target: int, source: int, start: int, stop: int, origin: float, step: float, lanes: tuple) -> None:
    """target[i] += source(origin + i * step), for i from start to stop."""
    position, stride = np.int64((origin + start * step) * _ONE), np.int64(step * _ONE)
    for index in range(start, stop):
        _add_sample(target, index, source, position, lanes)  # type: ignore[call-arg]
        position += stride


@kernel
def _project(
    first: int, last: int, image: Any, transposed: Any, rays: Any, directions: Any, sinogram: np.ndarray
) -> None:
    bins = rays.shape[1]
    for view in range(first, last):
        cos, sin = np.float64(directions[view, 0]), np.float64(directions[view, 1])
        plane, across, along = (image, cos, sin) if abs(cos) >= abs(sin) else (transposed, sin, cos)
        rows, columns = plane.shape[:2]
        target = sinogram[view].ctypes.data
        reach = ((columns - 1) / 2 - _MARGIN + 1) * abs(across)
        stop = 0
        while stop < bins:
            start = stop
            while stop < bins and rays[view, stop]:
                stop += 1
            for row in range(rows if stop > start else 0):
                middle = (bins - 1) / 2 + (row - (rows - 1) / 2) * along
                low, high = max(start, int(middle - reach) + 1), min(stop, int(middle + reach) + 1)
                source = plane.ctypes.data + np.uintp(row * plane.strides[0])
                _add_line(target, source, low, high, (columns - 1) / 2 - middle / across, 1 / across, _NARROW)
            stop += 1
        sinogram[view] *= np.float32(1 / abs(across))


@kernel
def _backproject(
    first: int, last: int, sinogram: np.ndarray, directions: np.ndarray, height: int, image: np.ndarray
) -> None:
    width = image.shape[1]
    views, bins = sinogram.shape[:2]
    for top in range(first, last, _BAND):
        for view in range(views):
            cos, sin = np.float64(directions[view, 0]), np.float64(directions[view, 1])
            source = sinogram.ctypes.data + np.uintp(view * sinogram.strides[0])
            for row in range(top, min(top + _BAND, last)):
                origin = (bins - 1) / 2 + (row - (height - 1) / 2) * sin - (width - 1) / 2 * cos
                _add_line(image.ctypes.data + np.uintp(row * image.strides[0]), source, 0, width, origin, cos, _WIDE)


def _interleaved(planes: Tensor, margin: int = 0) -> Tensor:
    return functional.pad(
        planes.detach().float().permute(1, 2, 0), (0, _LANES - len(planes), margin, margin)
    ).contiguous()


def _groups(sources: Tensor, targets: Tensor) -> Iterator[tuple[int, Tensor, Tensor]]:
    """Each sample's channels, four at a time."""
    for sample in range(len(sources)):
        for source, target in zip(sources[sample].split(_LANES), targets[sample].split(_LANES)):
            yield sample, source, target


def project(images: Tensor, rays: Tensor, directions: Tensor) -> Tensor:
    sinograms = torch.empty(*images.shape[:2], *rays.shape[1:])
    for sample, planes, target in _groups(images, sinograms):
        both = (_interleaved(layout, _MARGIN).numpy() for layout in (planes, planes.mT))
        total = torch.zeros(*rays.shape[1:], _LANES)
        in_parallel(
            _project, len(directions), *both, rays[sample].contiguous().numpy(), directions.numpy(), total.numpy()
        )
        target.copy_(total.permute(2, 0, 1)[: len(target)])
    return sinograms


def backproject(sinograms: Tensor, height: int, width: int, directions: Tensor) -> Tensor:
    """A pixel and its opposite through the centre read mirrored bins, so one pass over the upper half serves both."""
    images, half = torch.empty(*sinograms.shape[:2], height, width), (height + 1) // 2
    for _, planes, target in _groups(sinograms, images):
        source = _interleaved(planes)
        both, total = torch.cat([source, source.flip(1)], 2), torch.zeros(half, width, 2 * _LANES)
        in_parallel(_backproject, half, both.numpy(), directions.numpy(), height, total.numpy())
        upper, lower = total.permute(2, 0, 1).split(_LANES)
        target[:, :half], target[:, -half:] = upper[: len(target)], lower[: len(target)].flip(1, 2)
    return images
