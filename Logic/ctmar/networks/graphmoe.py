"""GraphMoE (Li et al. 2026), and the one interface through which a backbone takes it."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.nn import functional

from ctmar.errors import MarError
from ctmar.kernels.convolution import convolve
from ctmar.kernels.experts import mix
from ctmar.networks.convolution import Conv3x3
from ctmar.planes.graphs import ArtifactGraph, Geometry, artifact_graph

Tap = Callable[[Tensor, int], Tensor]
"""Called by a backbone with a feature map and its stride; returns the map to go on with."""


def untapped(features: Tensor, stride: int) -> Tensor:
    return features


class Backbone(nn.Module):
    """An image-to-image network that offers some of its feature maps to a `Tap`."""

    taps: Mapping[int, int]
    """The width of the feature map offered at each stride."""
    multiple: int
    """Height and width must be multiples of this."""
    head: nn.Conv2d
    """The last layer."""

    def tap_stage_starts(self) -> None:
        """Offer the inputs of the encoder's stages. Only a backbone that offers their outputs by default has to act."""

    def forward(self, x: Tensor, tap: Tap = untapped) -> Tensor:
        raise NotImplementedError


class GraphMoE(nn.Module):
    """Experts mixed per pixel by a router that passes messages along the artifact graph.

    `router="convolution"` is the paper's ablation: a 3×3 convolution in place of the polar embedding and the graph.
    """

    def __init__(self, channels: int, most_channels: int = 128, experts: int = 3, router: str = "graph") -> None:
        super().__init__()
        width = min(channels, most_channels)
        self.reduce = nn.Conv2d(channels, width, 1)
        self.local = Conv3x3(width, width) if router == "convolution" else None
        if self.local is None:
            self.radial = nn.Sequential(nn.Linear(1, width), nn.ReLU(True), nn.Linear(width, width))
            self.graph_layer = nn.Linear(width, width)
        self.router = nn.Linear(width, experts)
        # The experts read the same input, so they run as one wide convolution.
        self.experts = nn.Sequential(Conv3x3(width, experts * width, bias=False), nn.BatchNorm2d(experts * width))
        self.restore = nn.Conv2d(width, channels, 1)
        self.density = nn.Linear(width, 1)
        for layer in (self.router, self.restore):
            nn.init.zeros_(layer.weight)
            nn.init.zeros_(layer.bias)  # type: ignore[arg-type]

    def forward(self, features: Tensor, graph: ArtifactGraph) -> tuple[Tensor, Tensor, Tensor]:
        """The enhanced features, the density estimate (B, 1, h, w) and the routing map (B, experts, h, w)."""
        reduced = _pointwise(self.reduce, features.permute(0, 2, 3, 1))
        nodes = self._embed(reduced, graph)
        # A softmax along so short a last axis is slow.
        routing = self.router(nodes).permute(0, 3, 1, 2).contiguous().softmax(1)
        shares = routing.permute(0, 2, 3, 1).flatten(0, 2)
        outputs = self._expert_outputs(reduced.permute(0, 3, 1, 2)).permute(0, 2, 3, 1).reshape(*shares.shape, -1)
        change = _pointwise(self.restore, mix(outputs, shares).view(reduced.shape))
        return features + change.permute(0, 3, 1, 2), self.density(nodes).permute(0, 3, 1, 2), routing

    def _expert_outputs(self, reduced: Tensor) -> Tensor:
        """Before their ReLU."""
        layer, norm = cast(Any, self.experts)
        if norm.training:
            return self.experts(reduced)
        scale = norm.weight * (norm.running_var + norm.eps).rsqrt()
        return convolve(reduced, layer.weight * scale[:, None, None, None], norm.bias - norm.running_mean * scale)

    def _embed(self, reduced: Tensor, graph: ArtifactGraph) -> Tensor:
        """What the router reads. Channels are last."""
        if self.local is not None:
            return reduced + self.local(reduced.permute(0, 3, 1, 2), relu=True).permute(0, 2, 3, 1)
        width = reduced.shape[3]
        # Sines and then cosines of the angle's multiples.
        channels = torch.arange(width, device=reduced.device)
        phases = torch.addcmul(
            (channels >= width // 2) * (math.pi / 2), graph.angle[..., None], channels % (width // 2) + 1.0
        )
        # A fixed unit of distance, so that crops and whole slices agree.
        nodes = self.radial(graph.radius.view(-1, 1) / 64).add_(reduced.flatten(0, 2)).add_(phases.sin_().flatten(0, 2))
        return (nodes + self.graph_layer(graph.propagate(nodes)).relu_()).view(reduced.shape)


def _pointwise(layer: nn.Conv2d, x: Tensor) -> Tensor:
    """A 1×1 convolution, channels last. As a matrix product its gradient is twice as fast on a CPU."""
    return functional.linear(x, layer.weight.flatten(1), layer.bias)


class GraphMAR(nn.Module):
    """A backbone with GraphMoE at its taps, and the attention map fused from their routers' embeddings.

    `angular` and `radial` count each node's edges. `calibrated` says that the attention was trained to be the
    artifact's size; the paper's alignment loss fixes only its shape. `stage_starts` puts the modules of FBPConvNet
    and DuDoNet++ before their encoder stages, as the paper does, and not after them.
    """

    def __init__(
        self,
        backbone: Backbone,
        strides: Sequence[int] | None = None,
        graph_width: int = 128,
        experts: int = 3,
        angular: int = 12,
        radial: int = 4,
        router: str = "graph",
        calibrated: bool = True,
        stage_starts: bool = False,
    ) -> None:
        super().__init__()
        if stage_starts:
            backbone.tap_stage_starts()
        taps = backbone.taps
        if strides is not None and not (strides and set(strides) <= set(taps)):
            raise MarError(f"GraphMoE cannot go at strides {list(strides)}. Choose some of {list(taps)}.")
        if router not in ("graph", "convolution"):
            raise MarError(f"There is no router {router!r}. Choose graph or convolution.")
        if experts < 1 or min(angular, radial) < 0:
            raise MarError("GraphMoE needs an expert, and no negative number of edges. Correct its settings.")
        if any(min(taps[stride], graph_width) % 2 for stride in strides or taps):
            raise MarError("GraphMoE embeds angles in pairs of channels. Make its width and the backbone's even.")
        self.backbone, self.angular, self.radial, self.calibrated = backbone, angular, radial, calibrated
        self.multiple = max(4, backbone.multiple)
        self.mixtures = nn.ModuleDict(
            {str(stride): GraphMoE(taps[stride], graph_width, experts, router) for stride in strides or taps}
        )
        self.fuse = nn.Conv2d(len(self.mixtures), 1, 1)
        nn.init.constant_(self.fuse.weight, 1 / len(self.mixtures))
        nn.init.zeros_(self.fuse.bias)  # type: ignore[arg-type]

    @property
    def head(self) -> nn.Conv2d:
        return self.backbone.head

    def graphs(self, geometry: Geometry) -> dict[int, ArtifactGraph]:
        return {int(key): self._graph(geometry, int(key)) for key in self.mixtures}

    def _graph(self, geometry: Geometry, stride: int) -> ArtifactGraph:
        if self.angular or self.radial:
            return artifact_graph(geometry, stride, self.angular, self.radial)
        isolated = artifact_graph(geometry, stride, 0, 1)
        return isolated._replace(weights=torch.zeros_like(isolated.weights))

    def forward(self, x: Tensor, geometry: Geometry, **inputs: Tensor) -> tuple[Tensor, Tensor]:
        """The backbone's output, and the attention at a quarter of its size. `inputs` go to the backbone."""
        return self.along(x, self.graphs(geometry), **inputs)

    def along(self, x: Tensor, graphs: dict[int, ArtifactGraph], **inputs: Tensor) -> tuple[Tensor, Tensor]:
        """`forward` on graphs that are already built."""
        quarter = (x.shape[2] // 4, x.shape[3] // 4)
        densities = []

        def tap(features: Tensor, stride: int) -> Tensor:
            if stride in graphs:
                features, density, _ = self.mixtures[str(stride)](features, graphs[stride])
                density = functional.avg_pool2d(density.float(), max(1, 4 // stride))
                densities.append(functional.interpolate(density, quarter, mode="bilinear"))
            return features

        output = self.backbone(x, tap, **inputs)
        return output, self.fuse(torch.cat(densities, 1))

    def compile_regions(self) -> None:
        """Compile for training. Building the graphs is mostly sorting, which gains little."""
        self.along = torch.compile(self.along, dynamic=False)  # type: ignore[method-assign]
