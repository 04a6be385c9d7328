"""The adjacency in plain torch. Windows are (B, N, reach), nearest place first."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from ctmar.kernels.graph.lines import LONGEST_GAP, SIGMA, Line


def adjacency(lines: Sequence[Line], roots: Tensor) -> tuple[Tensor, Tensor]:
    neighbours, weights = (torch.cat(parts, 1) for parts in zip(*map(_band, lines)))
    degrees = roots * (weights * roots[neighbours]).sum(1)
    scales = torch.where(degrees > 0, roots * degrees.rsqrt(), 0.0)
    return neighbours, weights * scales[neighbours] * scales[:, None]


def _windows(row: Tensor, reach: int) -> tuple[Tensor, Tensor, Tensor]:
    """What lies before each place, at it, and after it."""
    before, own, after = row.unfold(1, 2 * reach + 1, 1).split([reach, 1, reach], 2)
    return before.flip(2), own, after


def _band(line: Line) -> tuple[Tensor, Tensor]:
    reach, device = line.reach, line.values.device
    lags = torch.arange(1, reach + 1, device=device)
    before, own, after = _windows(line.values, reach)
    gaps_back, gaps_ahead = own - before, after - own

    # The k-th place back and the (reach + 1 - k)-th ahead compete for one link. A tie goes to the nearer, then back.
    rivals = gaps_ahead.flip(2)
    links_back = torch.where(2 * lags <= reach + 1, gaps_back <= rivals, gaps_back < rivals).sum(2)

    length = links_back.shape[1]
    continued = links_back[:, torch.arange(-reach, length + reach, device=device) % length]
    back_of_earlier, back_of_own, back_of_later = _windows(continued, reach)
    made = torch.cat([back_of_own.expand_as(before), (reach - back_of_own).expand_as(after)], 2)
    received = torch.cat([reach - back_of_earlier, back_of_later], 2)
    lags, gaps = lags.repeat(2), torch.cat([gaps_back, gaps_ahead], 2)
    weights = ((lags <= made).float() + (lags <= received)) * (gaps * gaps / (-2 * SIGMA**2)).exp()

    earlier, nodes, later = _windows(line.nodes.int(), reach)
    tables = torch.cat([earlier, later], 2).flatten(0, 1), (weights * (gaps <= LONGEST_GAP)).flatten(0, 1)
    neighbours, weights = (torch.empty_like(table).index_copy_(0, nodes.flatten().long(), table) for table in tables)
    return neighbours, weights
