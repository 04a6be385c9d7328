"""The networks, by name. Each is imported only when it is built."""

from __future__ import annotations

import importlib
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from ctmar.errors import MarError

if TYPE_CHECKING:
    from torch import nn

ARCHITECTURES = {
    "unet": "unet.CompactUNet",
    "fbpconvnet": "comparisons.fbpconvnet.FBPConvNet",
    "frednet": "comparisons.frednet.FredNet",
    "proct": "comparisons.proct.ProCT",
    "dudonet": "comparisons.dudonet.DuDoNet",
    "marmamba": "marmamba.MARMamba",
    "marvit": "comparisons.transformers.MARViT",
    "marpvt": "comparisons.transformers.MARPVT",
    "marformer": "comparisons.transformers.MARformer",
}
ENTRY_POINTS = "ctmar.networks"
"""The group under which installed packages offer their own. A weight file can name no other code."""


def _find(architecture: str) -> Callable[..., nn.Module]:
    if architecture in ARCHITECTURES:
        module, name = ARCHITECTURES[architecture].rsplit(".", 1)
        return getattr(importlib.import_module(f"{__name__}.{module}"), name)
    from importlib.metadata import entry_points

    offered = entry_points(group=ENTRY_POINTS)
    if architecture not in offered.names:
        names = ", ".join([*ARCHITECTURES, *sorted(offered.names)])
        raise MarError(
            f"There is no network {architecture!r}. Install the package that has it, or choose from {names}."
        )
    return offered[architecture].load()


def build(
    architecture: str,
    in_channels: int,
    out_channels: int,
    settings: Mapping[str, Any],
    graphmoe: Mapping[str, Any] | None = None,
) -> nn.Module:
    """A network by name, with GraphMoE plugged in if that has settings, even empty ones."""
    from ctmar.networks.graphmoe import Backbone, GraphMAR

    network = _find(architecture)(in_channels, out_channels, **settings)
    if graphmoe is None:
        return network
    if not isinstance(network, Backbone):
        raise MarError(f"GraphMoE cannot be plugged into {architecture}. Remove it, or choose a backbone.")
    return GraphMAR(network, **graphmoe)
