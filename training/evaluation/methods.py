"""The things that can be scored: a built-in method, a weight file, or a folder of any method's outputs."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import torch

from ctmar import METHODS
from ctmar.engine import Engine
from ctmar.errors import MarError
from ctmar.metal.trace import trace_of
from ctmar.networks.inputs import Masks, as_slices, planes_for
from ctmar.networks.model import Model
from training.data.datasets import Sample

Method = Callable[[Sample], np.ndarray]


def open_engine(name: str, device: str) -> Engine:
    if name not in METHODS and not Path(name).is_file():
        raise MarError(f"{name!r} is neither a weight file nor a method. Check the path, or use {', '.join(METHODS)}.")
    return Engine(name, None, device) if name in METHODS else Engine("graphmar", name, device)


def open_method(name: str, device: str, bare: bool) -> Method:
    """With `bare`, a weight file runs as in the papers: on the whole slice, with nothing put back afterwards."""
    if name not in METHODS and Path(name).is_dir():
        return partial(_stored, Path(name))
    engine = open_engine(name, device)
    if bare and engine.model and name not in METHODS:
        return partial(_network_alone, engine.model)
    return lambda sample: engine.correct(sample.corrupted[None], sample.metal[None])[0][0]


def slice_planes(model: Model, hu: np.ndarray, metal: np.ndarray) -> torch.Tensor:
    slices = as_slices(hu[None], np.zeros_like(metal)[None], next(model.parameters()).device)
    return planes_for(model, slices, Masks.of(trace_of(hu, metal)[None], metal[None], slices.device))


@torch.inference_mode()
def _network_alone(model: Model, sample: Sample) -> np.ndarray:
    output = model(slice_planes(model, sample.pair.corrupted, sample.pair.metal)).hu[0, 0].cpu().numpy()
    return np.where(sample.pair.field, output, sample.corrupted)


def _stored(folder: Path, sample: Sample) -> np.ndarray:
    array, raw = (folder / f"{sample.name}{suffix}" for suffix in (".npy", ".raw"))
    if not array.is_file() and not raw.is_file():
        raise MarError(f"{folder} has no output for the case {sample.name}. Save it there as {array.name}, in HU.")
    try:
        output = np.squeeze(np.load(array)) if array.is_file() else np.fromfile(raw, "<f4").reshape(sample.clean.shape)
    except (ValueError, EOFError) as error:
        raise MarError(f"The output {sample.name} in {folder} is damaged or of another size. Save it again.") from error
    if output.shape != sample.clean.shape or not np.isfinite(output).all():
        raise MarError(f"{array} is not a finite image of shape {sample.clean.shape}. Save it again.")
    if output.min() > -100 and sample.clean.min() < -500:
        raise MarError(f"The output {sample.name} in {folder} has no air, so it is not in HU. Convert it to HU.")
    return output.astype(np.float32)
