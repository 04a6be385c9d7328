"""Weight files: safetensors that carry their architecture, input scaling and format version."""

from __future__ import annotations

import dataclasses
import functools
import json
import os
import pickle
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

from ctmar.errors import MarError
from ctmar.networks.model import Model, ModelSpec

FORMAT_VERSION = 2
SHIPPED = Path(__file__).parent / "shipped"
AUTHORS_MARMAMBA = ModelSpec("marmamba", "attenuation")


def shipped(method: str) -> Path:
    return SHIPPED / f"{method}.safetensors"


@functools.cache
def shipped_model(name: str, device: torch.device) -> Model:
    """One of the networks that serve every method: "outline" or "first-pass"."""
    with torch.inference_mode(False), torch.random.fork_rng([]):
        model = load(shipped(name)).requires_grad_(False)
        return model.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]


def save(model: Model, path: Path, **provenance: Any) -> None:
    """Write the model whole or not at all. Kernels are stored in half precision, which halves the file."""
    tensors = {
        name: (tensor.half() if tensor.ndim == 4 else tensor).detach().cpu().contiguous()
        for name, tensor in model.network.state_dict().items()
    }
    header = {"format_version": FORMAT_VERSION, "model": dataclasses.asdict(model.spec), "provenance": provenance}
    partial = path.with_name(path.name + ".partial")
    partial.write_bytes(safetensors.torch.save(tensors, {"ctmar": json.dumps(header)}))
    os.replace(partial, path)


def load(path: str | os.PathLike[str]) -> Model:
    """A file that `save` wrote, or the MARMamba authors' checkpoint as they released it. No code in it is run."""
    path = Path(path)
    if not path.is_file():
        raise MarError(f"The weights file {path} does not exist. Check the path.")
    try:
        spec, tensors = _read_safetensors(path) if path.suffix == ".safetensors" else _read_checkpoint(path)
        model = Model(spec)
        model.network.load_state_dict(tensors)
    except MarError:
        raise
    except _UNREADABLE as error:
        raise MarError(
            f"{path.name} is damaged or holds no weights for these networks. Use a .safetensors file from "
            "`python -m training train`, or the MARMamba authors' checkpoint."
        ) from error
    if not all(tensor.isfinite().all() for tensor in tensors.values()):
        raise MarError(f"{path.name} holds weights that are not finite numbers. Export or copy it again.")
    return model.eval()


_UNREADABLE = (
    safetensors.SafetensorError,
    pickle.UnpicklingError,
    AttributeError,
    EOFError,
    LookupError,
    OSError,
    RuntimeError,
    TypeError,
    ValueError,
)


def _read_safetensors(path: Path) -> tuple[ModelSpec, dict[str, torch.Tensor]]:
    with safetensors.safe_open(path, "pt") as file:
        header = json.loads(file.metadata()["ctmar"])
    if header["format_version"] > FORMAT_VERSION:
        raise MarError(f"{path.name} has weight format {header['format_version']}, which is newer. Update ctmar.")
    return ModelSpec(**header["model"]), safetensors.torch.load_file(path)


def _read_checkpoint(path: Path) -> tuple[ModelSpec, dict[str, torch.Tensor]]:
    state = torch.load(path, map_location="cpu", weights_only=True)
    return AUTHORS_MARMAMBA, {name.removeprefix("module."): tensor for name, tensor in state.items()}
