"""The adjacency of a graph whose nodes link to those nearest in some value, without a table of all pairs.

With the nodes sorted by that value, a node's `reach` nearest lie within `reach` places of it. So it is enough to know
how many of them come before it, and the links it makes plus those made to it form a band.
"""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor

from ctmar.kernels.cpu import has_kernels
from ctmar.kernels.graph import on_cpu, on_torch
from ctmar.kernels.graph.lines import Line


def adjacency(lines: Sequence[Line], roots: Tensor) -> tuple[Tensor, Tensor]:
    """Neighbours and weights, (nodes, 2 × all reaches) each, of the normalised D^-1/2 R (A + A') R D^-1/2.

    A holds the links along every line, weighted by a Gaussian of their gaps. R is the diagonal matrix of `roots`.
    """
    return (on_cpu if has_kernels(roots.device) else on_torch).adjacency(lines, roots)
