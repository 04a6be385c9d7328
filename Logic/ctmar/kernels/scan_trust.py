"""Optional GPU kernels prove themselves against plain torch before they are used."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence
from importlib.util import find_spec

import torch
from torch import Tensor

Operation = Callable[..., Tensor]

_verdicts: dict[tuple[str, torch.device], bool] = {}


def trusted(name: str, package: str, device: torch.device, check: Callable[[torch.device], float]) -> bool:
    """Whether `package` is installed and `check` finds a small error on this CUDA device. It is asked only once."""
    if (name, device) not in _verdicts:
        if device.type != "cuda" or find_spec(package) is None or torch.cuda.is_current_stream_capturing():
            return False
        _verdicts[name, device] = passes(name, device, check)
    return _verdicts[name, device]


def passes(name: str, device: torch.device, check: Callable[[torch.device], float]) -> bool:
    """Run a check, and warn if it fails."""
    try:
        error = check(device)
        if error < 1e-3:
            return True
        problem = f"its result is off by {error:.1e}"
    except Exception as failure:  # Compilers and drivers raise every kind.
        problem = f"{type(failure).__name__}: {failure}"
    warnings.warn(f"The {name} does not work on {device}, so a slower one is used ({problem})", stacklevel=2)
    return False


def disagreement(candidate: Operation, reference: Operation, inputs: Sequence[Tensor]) -> float:
    """The largest error in the result or in any gradient, relative to the largest value of that tensor."""

    def results(operation: Operation) -> list[Tensor]:
        leaves = [tensor.detach().clone().requires_grad_() for tensor in inputs]
        output = operation(*leaves)
        pull = torch.arange(output.numel(), device=output.device).remainder(61).sin().view(output.shape)
        return [output.detach(), *torch.autograd.grad(output, leaves, pull.to(output.dtype))]

    with torch.inference_mode(False), torch.enable_grad(), torch.autocast("cuda", enabled=False):
        pairs = zip(results(candidate), results(reference))
        errors = [(found - true).abs().max().float() / true.abs().max().clamp_min(1e-4) for found, true in pairs]
    return float(torch.stack(errors).max())


def constant_when_compiled(function: Callable[..., object]) -> Callable:
    """`torch.compiler.assume_constant_result`, without the second that importing the compiler takes."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function
