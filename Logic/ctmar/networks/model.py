"""A network with its scaling: a stack of planes in, a corrected slice out."""

from __future__ import annotations

from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from ctmar import networks
from ctmar.errors import MarError
from ctmar.filters import pad_to_multiple
from ctmar.networks.scalings import SCALINGS
from ctmar.planes import Planes


@dataclass(frozen=True)
class ModelSpec:
    """Everything needed to rebuild a model, as recipes and weight files state it."""

    architecture: str
    scaling: str = "guided"
    settings: dict[str, Any] = field(default_factory=dict)
    graphmoe: dict[str, Any] | None = None


class Prediction(NamedTuple):
    hu: Tensor
    attention: Tensor | None
    """Not yet clipped to 0..1. None for networks that predict none."""
    second: Tensor | None = None
    """What the scaling decodes beside the slice: the uncertainty, or DuDoNet++'s slice after its sinogram stage."""


class Model(nn.Module):
    def __init__(self, spec: ModelSpec) -> None:
        super().__init__()
        if spec.scaling not in SCALINGS:
            raise MarError(f"There is no scaling {spec.scaling!r}. Choose one of {', '.join(SCALINGS)}.")
        self.spec, self.scaling = spec, SCALINGS[spec.scaling]
        channels = self.scaling.in_channels, self.scaling.out_channels
        self.network: Any = networks.build(spec.architecture, *channels, spec.settings, spec.graphmoe)

    @property
    def method(self) -> str:
        """The family that results are named after: MARMamba for networks on its trunk, otherwise GraphMAR."""
        return "marmamba" if self.spec.architecture.startswith("mar") else "graphmar"

    @property
    def uses_graphs(self) -> bool:
        return self.spec.graphmoe is not None

    @property
    def predicts_artifact(self) -> bool:
        """Whether the attention is the artifact's size, on the scale that results use."""
        return self.uses_graphs and self.network.calibrated

    def forward(self, stack: Tensor, precision: torch.dtype = torch.float32) -> Prediction:
        """Correct (B, PLANE_COUNT, H, W). `precision` is the network's; HU values always stay in float32."""
        height, width = stack.shape[2:]
        planes = Planes.of(pad_to_multiple(stack, getattr(self.network, "multiple", 1)))
        x = self.scaling.encode(planes).contiguous(memory_format=torch.channels_last)
        attention = None
        with nullcontext() if precision == torch.float32 else torch.autocast(stack.device.type, precision):
            if self.uses_graphs:
                output, attention = self.network(x, planes.geometry)
            else:
                output = self.network(x)
        if attention is not None:
            attention = functional.interpolate(attention.float(), scale_factor=4, mode="bilinear")[..., :height, :width]
        hu = self.scaling.decode(planes, output.float())[..., :height, :width]
        return Prediction(hu, attention) if hu.shape[1] == 1 else Prediction(hu[:, :1], attention, hu[:, 1:])
