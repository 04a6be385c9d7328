"""Optional GPU kernels prove themselves against plain torch before they are used."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

Operation = Callable[..., Tensor]


def require_agreement(name: str, candidate: Operation, reference: Operation, inputs: Sequence[Tensor]) -> None:
    """Raise unless the two give the same result, and the same gradients if there are any."""
    error = disagreement(candidate, reference, inputs)
    if not error < 1e-3:
        raise ArithmeticError(f"{name} is off by {error:.1e}")


def disagreement(candidate: Operation, reference: Operation, inputs: Sequence[Tensor]) -> float:
    """The largest error in the result or in any gradient, relative to the largest value of that tensor."""

    def results(operation: Operation) -> list[Tensor]:
        leaves = [tensor.detach().clone().requires_grad_() for tensor in inputs]
        output = operation(*leaves)
        if not output.requires_grad:
            return [output]
        pull = torch.arange(output.numel(), device=output.device).remainder(61).sin().view(output.shape)
        return [output.detach(), *torch.autograd.grad(output, leaves, pull.to(output.dtype))]

    with torch.inference_mode(False), torch.enable_grad(), torch.autocast("cuda", enabled=False):
        pairs = zip(results(candidate), results(reference), strict=True)
        errors = [(found - true).abs().max().float() / true.abs().max().clamp_min(1e-4) for found, true in pairs]
    return float(torch.stack(errors).max())


def constant_when_compiled(function: Callable[..., object]) -> Callable:
    """`torch.compiler.assume_constant_result`, without the second that importing the compiler takes."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function
