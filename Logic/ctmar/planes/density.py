"""GraphMAR's geometric graph: lines between implants, counted per pixel."""

from __future__ import annotations

import numpy as np
import torch
from scipy import ndimage
from torch import Tensor

from ctmar.kernels.raster import count_segments
from ctmar.volume.field import bounds

MOST_NODES = 160


def boundary_nodes(metal: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The boundary pixels (N, 2) of the implants, each one's implant, and how many pixels it stands for.

    Long boundaries are thinned evenly, which bounds the number of edges.
    """
    box = bounds(metal, 0)
    implants, _ = ndimage.label(metal[box], np.ones((3, 3)))
    padded = np.pad(metal[box], 1)
    interior = padded[:-2, 1:-1] & padded[2:, 1:-1] & padded[1:-1, :-2] & padded[1:-1, 2:]
    pixels = np.argwhere(metal[box] & ~interior)
    owners = implants[pixels[:, 0], pixels[:, 1]]
    sizes = np.bincount(owners)
    chosen, weights = [], []
    for implant in np.argsort(-sizes, kind="stable")[: min(MOST_NODES, len(sizes) - 1)]:
        members = np.flatnonzero(owners == implant)
        count = min(len(members), -(-len(members) * MOST_NODES // len(pixels)))
        offsets = pixels[members] - pixels[members].mean(0)
        around = members[np.argsort(np.arctan2(*offsets.T), kind="stable")]
        chosen.append(around[np.arange(count) * len(members) // count])
        weights.append(np.full(count, len(members) / count, np.float32))
    nodes = np.concatenate(chosen)
    return pixels[nodes] + [box[0].start, box[1].start], owners[nodes], np.concatenate(weights)


def density_map(metal: np.ndarray, device: torch.device) -> Tensor:
    """How many edges between implants cross each pixel of (H, W) or (B, H, W), from 0 to 1.

    A single implant has no edges. Its map is all ones, which leaves the artifact graph's weights as they are.
    """
    height, width = metal.shape[-2:]
    # The slices are drawn as one tall image.
    edges = [_edges(mask, index * height) for index, mask in enumerate(metal.reshape(-1, height, width))]
    ends, weights = (np.concatenate(parts) for parts in zip(*edges))
    if not len(ends):
        return torch.ones(metal.shape, device=device)
    counts = count_segments(ends, weights, len(edges) * height, width, device).view(len(edges), -1)
    least, most = counts.amin(1, keepdim=True), counts.amax(1, keepdim=True)
    return counts.sub_(least).div_(most - least + 1e-8).add_(most == 0).view(metal.shape)


def _edges(metal: np.ndarray, top: int) -> tuple[np.ndarray, np.ndarray]:
    nodes, owners, weights = boundary_nodes(metal)
    nodes = np.add(nodes, (top, 0)).astype(np.int32)
    first, second = np.nonzero(owners[:, None] < owners)
    return np.hstack([nodes[first], nodes[second]]), weights[first] * weights[second]
