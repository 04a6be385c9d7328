"""Projection on CUDA."""

# mypy: disable-error-code="no-untyped-def"

import torch
import triton
import triton.language as tl
from torch import Tensor


@triton.jit(do_not_specialize=["channels", "height", "width", "views", "bins"])
def project_kernel(
    images,
    transposed,
    rays,
    directions,
    sinograms,
    channels,
    height,
    width,
    views,
    bins,
    BLOCK: tl.constexpr,
):
    view, plane = tl.program_id(1), tl.program_id(2).to(tl.int64)
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    wanted = tl.load(rays + (plane // channels * views + view) * bins + index, index < bins, 0) != 0
    total = tl.zeros([BLOCK], tl.float32)
    if tl.max(wanted.to(tl.int32), 0) > 0:
        cos, sin = tl.load(directions + 2 * view), tl.load(directions + 2 * view + 1)
        if tl.abs(cos) >= tl.abs(sin):
            source, rows, columns, across, along = images, height, width, cos, sin
        else:
            source, rows, columns, across, along = transposed, width, height, sin, cos
        source += plane * height * width
        first = (index - (bins - 1) * 0.5 + (rows - 1) * 0.5 * along) / across + (columns - 1) * 0.5
        slope = along / across
        for row in range(rows):
            position = first - row * slope
            floor = tl.floor(position)
            column = floor.to(tl.int32)
            line = source + row * columns + column
            left = tl.load(line, wanted & (column >= 0) & (column < columns), 0.0)
            right = tl.load(line + 1, wanted & (column >= -1) & (column < columns - 1), 0.0)
            total += left + (position - floor) * (right - left)
        total /= tl.abs(across)
    tl.store(sinograms + (plane * views + view) * bins + index, total, index < bins)


@triton.jit(do_not_specialize=["height", "width", "views", "bins"])
def backproject_kernel(
    sinograms,
    directions,
    images,
    height,
    width,
    views,
    bins,
    BLOCK: tl.constexpr,
):
    plane = tl.program_id(1).to(tl.int64)
    pixel = tl.minimum(tl.program_id(0) * BLOCK + tl.arange(0, BLOCK), height * width - 1)
    x, y = pixel % width - (width - 1) * 0.5, pixel // width - (height - 1) * 0.5
    source = sinograms + plane * views * bins
    total = tl.zeros([BLOCK], tl.float32)
    for view in range(views):
        position = x * tl.load(directions + 2 * view) + y * tl.load(directions + 2 * view + 1) + (bins - 1) * 0.5
        floor = tl.floor(position)
        line = source + (view * bins + floor.to(tl.int32))
        left = tl.load(line)
        total += left + (position - floor) * (tl.load(line + 1) - left)
    tl.store(images + plane * height * width + pixel, total)


def project(images: Tensor, rays: Tensor, directions: Tensor) -> Tensor:
    batch, channels, height, width = images.shape
    views, bins = rays.shape[1:]
    sinograms = images.new_empty(batch, channels, views, bins)
    planes = images.contiguous(), images.mT.contiguous()
    with torch.cuda.device_of(images):
        project_kernel[triton.cdiv(bins, 32), views, batch * channels](
            *planes, rays.contiguous(), directions, sinograms, channels, height, width, views, bins, 32, num_warps=1
        )
    return sinograms


def backproject(sinograms: Tensor, height: int, width: int, directions: Tensor) -> Tensor:
    batch, channels, views, bins = sinograms.shape
    images = sinograms.new_empty(batch, channels, height, width)
    with torch.cuda.device_of(images):
        backproject_kernel[triton.cdiv(height * width, 512), batch * channels](
            sinograms.contiguous(), directions, images, height, width, views, bins, 512
        )
    return images
