"""The connected components of a graph that is given by its links."""

from __future__ import annotations

import numpy as np
from scipy import sparse


def components(links: np.ndarray, count: int) -> np.ndarray:
    """For each of `count` nodes, the number of its component. `links` is (2, pairs of nodes)."""
    # Not a sparse array: SciPy 1.11.1 finds no components in one with 64-bit indices.
    graph = sparse.csr_matrix((np.ones(links.shape[1], bool), tuple(links)), shape=(count, count))
    return sparse.csgraph.connected_components(graph, directed=False)[1]
