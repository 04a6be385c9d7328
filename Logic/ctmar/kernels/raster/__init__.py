"""Pixel geometry: the nearest point of a mask, and counting line segments."""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor

from ctmar.kernels.cpu import has_kernels, kernel

_FAR = 1 << 14
_PAIRS_AT_ONCE = 1 << 26  # Bounds the memory of the plain-torch paths.


def nearest_offsets(mask: Tensor) -> Tensor:
    """(B, 2, H, W): each pixel's row and column less those of the nearest true pixel of `mask` (B, H, W).

    Exact. Of equally near pixels the leftmost wins, then the upper, on every device. No mask may be empty.
    """
    rows = torch.arange(mask.shape[1], device=mask.device, dtype=torch.int32)[:, None]
    columns = mask.any(1).any(0).nonzero()[:, 0]
    narrow = mask[:, :, columns]
    above = rows - torch.where(narrow, rows, -_FAR).cummax(1).values
    below = rows - torch.where(narrow, rows, _FAR).flip(1).cummin(1).values.flip(1)
    vertical = torch.where(above <= -below, above, below)
    search = nearest_columns_cpu if has_kernels(mask.device) else nearest_columns_torch
    best = search(vertical * vertical, columns, mask.shape[2])
    horizontal = torch.arange(mask.shape[2], device=mask.device) - columns[best]
    return torch.stack([vertical.gather(2, best).float(), horizontal.float()], 1)


def nearest_columns_torch(heights: Tensor, columns: Tensor, width: int) -> Tensor:
    """For each x below `width`, the first k that minimises heights[..., k] + (x - columns[k]) ** 2."""
    across = (torch.arange(width, device=heights.device)[:, None] - columns).int() ** 2
    parts = heights.flatten(0, 1).split(max(1, _PAIRS_AT_ONCE // across.numel()))
    return torch.cat([(part[:, None] + across).argmin(2) for part in parts]).unflatten(0, heights.shape[:2])


def nearest_columns_cpu(heights: Tensor, columns: Tensor, width: int) -> Tensor:
    best = torch.empty(*heights.shape[:2], width, dtype=torch.int64)
    _lower_envelope(
        heights.flatten(0, 1).contiguous().numpy(), columns.contiguous().numpy(), best.view(-1, width).numpy()
    )
    return best


@kernel
def _lower_envelope(heights: np.ndarray, columns: np.ndarray, best: np.ndarray) -> None:
    owner, begins = np.empty(len(columns), np.int64), np.empty(len(columns), np.int64)
    for row in range(len(heights)):
        top = -1
        for new in range(len(columns)):
            begin = 0
            while top >= 0:
                old = owner[top]
                rise = heights[row, new] - heights[row, old] + columns[new] ** 2 - columns[old] ** 2
                begin = max(0, rise // (2 * (columns[new] - columns[old])) + 1)
                if begin > begins[top]:
                    break
                top -= 1
            top += 1
            owner[top], begins[top] = new, begin
        for x in range(best.shape[1] - 1, -1, -1):
            while begins[top] > x:
                top -= 1
            best[row, x] = owner[top]


def count_segments(ends: np.ndarray, weights: np.ndarray, height: int, width: int, device: torch.device) -> Tensor:
    """Add each segment's weight to one pixel per step along its longer axis. `ends` is (N, 4) in int32: y, x, y, x."""
    counts = torch.zeros(height, width, device=device)
    if has_kernels(device):
        _draw(ends, weights, counts.numpy())
        return counts
    longest = int(np.abs(ends[:, 2:] - ends[:, :2]).max(initial=0))
    steps = torch.arange(longest + 1, device=device, dtype=torch.int32)
    # One upload, with the weights' bits as a fifth column.
    table = torch.from_numpy(np.column_stack([ends, weights.view(np.int32)])).to(device)
    for part in table[..., None].split(max(1, _PAIRS_AT_ONCE // (8 * len(steps)))):
        start, span = part[:, :2], part[:, 2:4] - part[:, :2]
        length = span.abs().amax(1, keepdim=True)
        pixels = start + ((-(-span * 65536 // length.clamp_min(1)) * steps + 32768) >> 16)
        # Steps past a segment's end add zero, each somewhere else, since sums at one address would queue.
        index = (pixels[:, 0] * width + pixels[:, 1]) % (height * width)
        shares = part[:, 4].view(torch.float32) * (steps <= length[:, 0])
        counts.view(-1).index_add_(0, index.flatten(), shares.flatten())
    return counts


@kernel
def _draw(ends: np.ndarray, weights: np.ndarray, counts: np.ndarray) -> None:
    for segment in range(len(ends)):
        y, x, down, right = ends[segment, 0], ends[segment, 1], ends[segment, 2], ends[segment, 3]
        length = max(abs(down - y), abs(right - x))
        # Fixed-point slopes, rounded up so that halves round up.
        down, right = -((y - down) * 65536 // max(length, 1)), -((x - right) * 65536 // max(length, 1))
        for step in range(length + 1):
            counts[y + ((down * step + 32768) >> 16), x + ((right * step + 32768) >> 16)] += weights[segment]
