"""The adjacency on a CPU. Weights are worked out in sorted order, and each node's row is written once."""

# mypy: disable-error-code="no-untyped-def"

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from ctmar.kernels.cpu import as_arrays, in_parallel, kernel
from ctmar.kernels.graph.lines import LONGEST_GAP, SIGMA, Line
from ctmar.kernels.vectors import LANES, LOG2_E, exp2, load, routine, store, where_at_least


def adjacency(lines: Sequence[Line], roots: Tensor) -> tuple[Tensor, Tensor]:
    shape = len(roots), 2 * sum(line.reach for line in lines)
    neighbours, weights = np.empty(shape, np.int32), np.empty(shape, np.float32)
    column = 0
    for line in lines:
        in_parallel(_band, len(line.nodes), neighbours, weights, column, *as_arrays(*line[:2]), line.reach)
        column += 2 * line.reach
    scales = np.empty(len(roots), np.float32)
    in_parallel(_find_scales, len(roots), scales, neighbours.view(np.uint32), weights, *as_arrays(roots.float()))
    in_parallel(_apply_scales, len(roots), scales, neighbours.view(np.uint32), weights)
    return torch.from_numpy(neighbours), torch.from_numpy(weights)


@routine
def _count_links_back(links_back, values, reach):
    """The k-th place back and the (reach + 1 - k)-th ahead compete for a link. Ties go to the nearer, then back."""
    length = len(values) - 2 * reach
    own = values[reach:]
    for k in range(1, reach + 1):
        earlier, rivals, counts = values[reach - k :], values[2 * reach + 1 - k :], links_back[reach:]
        for place in range(length):
            back, ahead = own[place] - earlier[place], rivals[place] - own[place]
            counts[place] += np.float32((back < ahead) | ((back == ahead) & (2 * k <= reach + 1)))
    for place in range(reach):
        links_back[place] = links_back[reach + (place - reach) % length]
        links_back[reach + length + place] = links_back[reach + place % length]


@kernel
def _band(first, last, neighbours, weights, column, nodes, values, reach):
    places = values.shape[1]
    line, ahead = np.zeros(places + LANES, np.float32), np.empty((reach, places + LANES), np.float32)
    for sample in range(first, last):
        links_back = np.zeros(places + LANES, np.float32)
        _count_links_back(links_back, values[sample], reach)
        for place in range(places):
            line[place] = values[sample, place]
        for lag in range(1, reach + 1):
            for place in range(0, places - reach, LANES):
                gap = load(line, (place + lag,)) - load(line, (place,))
                weight = where_at_least(LONGEST_GAP, gap, exp2(gap * gap * (LOG2_E / (-2 * SIGMA**2))))
                made = where_at_least(np.float32(reach - lag), load(links_back, (place,)), weight)
                received = where_at_least(load(links_back, (place + lag,)), np.float32(lag), weight)
                store(ahead, (lag - 1, place), made + received)
        order = nodes[sample]
        for place in range(reach, places - reach):
            linked, row = neighbours[order[place], column:], weights[order[place], column:]
            for k in range(reach):
                before, here, after = np.uintp(place - k - 1), np.uintp(place), np.uintp(place + k + 1)
                linked[k], row[k] = order[before], ahead[k, before]
                linked[np.uintp(reach + k)], row[np.uintp(reach + k)] = order[after], ahead[k, here]


@kernel
def _find_scales(first, last, scales, neighbours, weights, roots):
    for node in range(np.uintp(first), np.uintp(last)):
        degree = np.float32(0)
        for k in range(weights.shape[1]):
            degree += weights[node, k] * roots[neighbours[node, k]]
        degree *= roots[node]
        scales[node] = roots[node] / np.sqrt(degree) if degree > 0 else 0


@kernel
def _apply_scales(first, last, scales, neighbours, weights):
    for node in range(np.uintp(first), np.uintp(last)):
        for k in range(weights.shape[1]):
            weights[node, k] *= scales[node] * scales[neighbours[node, k]]
