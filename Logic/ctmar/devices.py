"""Choosing where to compute."""

from __future__ import annotations

import torch

from ctmar.errors import MarError


def cuda_problem(name: str = "cuda") -> str | None:
    """Why CUDA cannot be used, or None if it can."""
    if not torch.backends.cuda.is_built():
        return "this build of torch has no CUDA support"
    if not torch.cuda.is_available():
        return "no NVIDIA card with a recent enough driver was found"
    try:
        (torch.ones(1, device=name) + 1).item()  # A card can be listed and still be too old or new for this torch.
    except RuntimeError as error:
        return f"the card does not run this build of torch ({str(error).splitlines()[0]})"
    return None


def choose_device(name: str = "auto") -> tuple[torch.device, str]:
    """The device for a user's choice, and one sentence that says what it is and why."""
    try:
        device = torch.device("cuda" if name == "auto" else name)
    except RuntimeError as error:
        raise MarError(f"There is no device {name!r}. Choose auto, cpu, cuda or cuda:N.") from error
    if device.type == "cpu":
        return device, "CPU, as chosen."
    if device.type != "cuda":
        raise MarError(f"The device {name!r} is not supported. Choose auto, cpu, cuda or cuda:N.")
    problem = cuda_problem(str(device))
    if problem is None:
        return device, f"GPU: {torch.cuda.get_device_name(device)}."
    if name != "auto":
        raise MarError(f"The device {name!r} cannot be used: {problem}. Choose auto or cpu.")
    return torch.device("cpu"), f"CPU, because {problem}."
