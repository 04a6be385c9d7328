"""The papers' pictures of what a network does inside: GraphMoE's routing, and the directions of the FMB's branches."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import numpy as np
import torch
from matplotlib.figure import Figure

from ctmar import find_metal
from ctmar.errors import MarError
from ctmar.networks.mamba_block import BRANCHES
from ctmar.networks.model import Model
from ctmar.planes.guidance import AIR_HU
from ctmar.volume.field import find_padding
from training.data.volumes import StoredScan
from training.evaluation.methods import slice_planes
from training.evaluation.report import DISPLAY_HU

DIRECTIONS = 36
BAND = (0.1, 0.35)
"""In cycles per cell of the feature map. The paper says only that its band is of middle frequencies."""


def read_slice(scan: Path, index: int | None = None) -> tuple[np.ndarray, np.ndarray]:
    """A slice and its metal; by default the slice with the most."""
    hu, spacing = StoredScan(scan).read()
    metal = find_metal(hu, spacing, calibrate=False)
    index = int(metal.sum((1, 2)).argmax()) if index is None else index
    if not (0 <= index < len(hu) and metal[index].any()):
        raise MarError(f"{scan} has no metal in slice {index}. Choose another slice or scan.")
    return np.where(find_padding(hu[index]), AIR_HU, hu[index]), metal[index]


@torch.no_grad()
def routing_maps(model: Model, hu: np.ndarray, metal: np.ndarray) -> tuple[dict[int, np.ndarray], np.ndarray]:
    """Each expert's share (experts, h, w) at each stride, and the attention."""
    maps = {}

    def record(stride: int) -> Any:
        rows, columns = (-(-size // stride) for size in hu.shape)
        return lambda module, inputs, outputs: maps.update({stride: outputs[2][0, :, :rows, :columns].cpu().numpy()})

    hooks = [mixture.register_forward_hook(record(int(key))) for key, mixture in model.network.mixtures.items()]
    attention = model(slice_planes(model, hu, metal)).attention
    for hook in hooks:
        hook.remove()
    return maps, attention[0, 0].cpu().numpy()


@torch.no_grad()
def branch_features(model: Model, hu: np.ndarray, metal: np.ndarray, level: int = 1) -> dict[str, np.ndarray]:
    """(channels, h, w) for each branch of the last FMB of the encoder stage after `level` downsamplings."""
    network, inputs = model.network, []
    mixer = getattr(network, f"down{level + 1}_stage").blocks[-1].attn
    hook = mixer.register_forward_pre_hook(lambda module, arguments: inputs.append(arguments[0]))
    fused, network.fused = network.fused, False
    model(slice_planes(model, hu, metal))
    network.fused = fused
    hook.remove()
    names = [list(BRANCHES)[third] for third in mixer.thirds]
    return {name: branch[0].permute(2, 0, 1).cpu().numpy() for name, branch in zip(names, mixer.branches(inputs[0]))}


def directional_energy(features: np.ndarray) -> np.ndarray:
    """The band's share of power in each direction of frequency, from 0° along the rows to 180°."""
    height, width = features.shape[1:]
    # Without the window, the map's borders would show as peaks at 0° and 90°.
    centred = (features - features.mean((1, 2), keepdims=True)) * np.outer(np.hanning(height), np.hanning(width))
    power = (np.abs(np.fft.fft2(centred)) ** 2).sum(0)
    down, right = np.meshgrid(np.fft.fftfreq(height), np.fft.fftfreq(width), indexing="ij")
    radius = np.hypot(down, right)
    band = (radius >= BAND[0]) & (radius <= BAND[1])
    sector = np.rint(np.arctan2(down, right)[band] * DIRECTIONS / np.pi).astype(int) % DIRECTIONS
    energy = np.bincount(sector, power[band], DIRECTIONS) / np.bincount(sector, minlength=DIRECTIONS).clip(1) + 1e-30
    return energy / energy.sum()


def draw(model: Model, hu: np.ndarray, metal: np.ndarray, picture: Path, level: int = 1) -> None:
    figure = Figure(layout="constrained")
    if model.uses_graphs:
        _draw_routing(figure, hu, *routing_maps(model, hu, metal))
    elif model.spec.architecture == "marmamba":
        _draw_branches(figure, hu, branch_features(model, hu, metal, level))
    else:
        raise MarError(f"This {model.spec.architecture} has neither GraphMoE nor FMB branches. Give weights with one.")
    figure.savefig(picture, dpi=110)


def _show(axes: Any, title: str, image: np.ndarray, colours: str = "viridis", limits: Any = (None, None)) -> Any:
    axes.set_title(title, fontsize=10)
    axes.set_axis_off()
    return axes.imshow(image, cmap=colours, vmin=limits[0], vmax=limits[1])


def _draw_routing(figure: Figure, hu: np.ndarray, maps: dict[int, np.ndarray], attention: np.ndarray) -> None:
    rows, columns = max(2, len(maps)), 1 + len(next(iter(maps.values())))
    figure.set_size_inches(3 * columns + 1, 3 * rows)
    grid = figure.add_gridspec(rows, columns)
    _show(figure.add_subplot(grid[0, 0]), "input", hu, "gray", DISPLAY_HU)
    _show(figure.add_subplot(grid[1, 0]), "attention", attention, "inferno")
    for row, (stride, shares) in enumerate(maps.items()):
        for expert, share in enumerate(shares, 1):
            scale = _show(figure.add_subplot(grid[row, expert]), f"1/{stride}, expert {expert}", share, limits=(0, 1))
    figure.colorbar(scale, ax=figure.axes, shrink=0.5, label="Share")


def _draw_branches(figure: Figure, hu: np.ndarray, features: dict[str, np.ndarray]) -> None:
    figure.set_size_inches(3 * (1 + len(features)), 6.5)
    grid = figure.add_gridspec(2, 1 + len(features))
    _show(figure.add_subplot(grid[0, 0]), "input", hu, "gray", DISPLAY_HU)
    for column, (name, branch) in enumerate(features.items(), 1):
        _show(figure.add_subplot(grid[0, column]), f"{name} branch, mean of channels", branch.mean(0))
    (first, reference), *others = ((name, directional_energy(branch)) for name, branch in features.items())
    axes = figure.add_subplot(grid[1, :], xlabel="Direction of frequency, degrees", ylabel=f"log(P / P of {first})")
    axes.axhline(0, color="grey", label=first)
    for name, energy in others:
        axes.plot(np.arange(DIRECTIONS) * 180 / DIRECTIONS, np.log(energy / reference), label=name)
    axes.legend()
