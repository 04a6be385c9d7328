"""LPIPS and FID from their libraries. Without their pretrained networks the work stops: nothing stands in."""

from __future__ import annotations

import functools
import io
import pickle
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from typing import Any

import torch
from torch import nn

from ctmar.errors import MarError


@contextmanager
def _pretrained(measure: str, network: str, way_round: str) -> Iterator[None]:
    try:
        with redirect_stdout(io.StringIO()), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    # A torchvision that does not match torch raises RuntimeError or AttributeError on import.
    except (ImportError, OSError, RuntimeError, AttributeError, pickle.UnpicklingError) as error:
        cause = (str(error) or type(error).__name__).splitlines()[0]
        raise MarError(
            f"{measure} needs a pretrained {network}, which could not be loaded ({cause}). Install the `perceptual` "
            f"extra and, if offline, copy the weights to {torch.hub.get_dir()}/checkpoints{way_round}."
        ) from error


@functools.cache
def lpips_network(device: torch.device) -> nn.Module:
    """Maps two batches of images to one distance each. It expects values from -1 to 1."""
    with _pretrained("LPIPS", "VGG-16", "; or do without: --set loss.lpips=0 to train, --no-lpips to evaluate"):
        import lpips

        return lpips.LPIPS(net="vgg", verbose=False).to(device).eval().requires_grad_(False)


def frechet_distance(device: torch.device) -> Any:
    """A metric that takes 8-bit colour images, and whose `reset` keeps the reference set."""
    with _pretrained("FID", "Inception-v3", ""):
        from torchmetrics.image import fid

        return fid.FrechetInceptionDistance(feature=2048, reset_real_features=False).to(device)
