"""Random draws that the simulator uses throughout."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import TypeVar

import numpy as np

Choice = TypeVar("Choice")


class Chance(np.random.Generator):
    def __init__(self, *seed: int) -> None:
        super().__init__(np.random.PCG64(seed))

    def happens(self, probability: float) -> bool:
        return self.random() < probability

    def scale(self, low: float, high: float) -> float:
        """Uniform in the logarithm."""
        return math.exp(self.uniform(math.log(low), math.log(high)))

    def pick(self, weights: Mapping[Choice, float]) -> Choice:
        return list(weights)[self.index(np.array(list(weights.values())))]

    def index(self, weights: np.ndarray) -> int:
        """A flat index, drawn in proportion to the weights."""
        totals = np.cumsum(weights, dtype=np.float64)
        return int(np.searchsorted(totals, self.random() * totals[-1]))
