"""Nodes in the order of a value."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

SIGMA = 2.0
LONGEST_GAP = 20.0
"""Links over a longer gap weigh nothing."""


class Line(NamedTuple):
    """Each sample's nodes in sorted order, continued round both ends by `reach` places: (B, N + 2 reach)."""

    nodes: Tensor
    """Numbered through the whole batch."""
    values: Tensor
    reach: int
    """How many links each node makes."""

    @classmethod
    def of(cls, values: Tensor, keys: Tensor, reach: int, period: float = 1e6) -> Line:
        """From values (B, N) and keys that sort them. The default period is too long for any link to wrap round."""
        batch, length = values.shape
        places = torch.arange(-reach, length + reach, device=values.device)
        nodes = keys.argsort(dim=1, stable=True)[:, places % length]
        laps = torch.div(places, length, rounding_mode="floor")
        firsts = torch.arange(0, batch * length, length, device=values.device)[:, None]
        return cls(nodes + firsts, values.gather(1, nodes) + laps * period, reach)
