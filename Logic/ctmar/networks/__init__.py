"""The networks, by name. Each is imported only when it is built."""

from __future__ import annotations

import importlib
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from ctmar.errors import MarError

if TYPE_CHECKING:
    from torch import nn

ARCHITECTURES = {
    "unet": "unet.CompactUNet",
    "marmamba": "marmamba.MARMamba",
}


def build(
    architecture: str,
    in_channels: int,
    out_channels: int,
    settings: Mapping[str, Any],
    graphmoe: Mapping[str, Any] | None = None,
) -> nn.Module:
    """A network by name, with GraphMoE plugged in if that has settings, even empty ones."""
    from ctmar.networks.graphmoe import Backbone, GraphMAR

    if architecture not in ARCHITECTURES:
        raise MarError(f"There is no network {architecture!r}. Choose one of {', '.join(ARCHITECTURES)}.")
    module, name = ARCHITECTURES[architecture].split(".")
    network = getattr(importlib.import_module(f"{__name__}.{module}"), name)(in_channels, out_channels, **settings)
    if graphmoe is None:
        return network
    if not isinstance(network, Backbone):
        raise MarError(f"GraphMoE cannot be plugged into {architecture}. Remove it, or choose a backbone.")
    return GraphMAR(network, **graphmoe)
