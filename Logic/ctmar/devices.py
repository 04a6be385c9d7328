"""Choosing where to compute."""

from __future__ import annotations

import torch

from ctmar.errors import MarError

# cuFFT, cuBLAS, cuDNN and the driver raise a plain RuntimeError. cuFFT calls some failed allocations internal errors.
_MEMORY_ERRORS = "out of memory", "_ALLOC_FAILED", "_ALLOCATION_FAILED", "CUFFT_INTERNAL_ERROR"


def is_out_of_memory(error: BaseException) -> bool:
    """Whether an error means that a GPU ran out of memory."""
    if isinstance(error, torch.cuda.OutOfMemoryError):
        return True
    return isinstance(error, RuntimeError) and any(text in str(error) for text in _MEMORY_ERRORS)


def has_bfloat16(device: torch.device) -> bool:
    """Whether this is a GPU with instructions for bfloat16. torch's own answer counts emulation, which is slow."""
    return device.type == "cuda" and torch.cuda.get_device_capability(device)[0] >= 8


def cuda_problem(name: str = "cuda") -> str | None:
    """Why CUDA cannot be used, or None if it can."""
    if not torch.backends.cuda.is_built():
        return "this build of torch has no CUDA support"
    if not torch.cuda.is_available():
        return "no NVIDIA card with a recent enough driver was found"
    try:
        (torch.ones(1, device=name) + 1).item()  # A card can be listed and still be too old or new for this torch.
    except RuntimeError as error:
        if is_out_of_memory(error):
            return "the card's memory is full"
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
        return device, f"GPU: {torch.cuda.get_device_name(device)}, with {_back_end(device)}."
    if name != "auto":
        raise MarError(f"The device {name!r} cannot be used: {problem}. Choose auto or cpu.")
    return torch.device("cpu"), f"CPU, because {problem}."


def _back_end(device: torch.device) -> str:
    from ctmar.kernels import gpu, projection

    index = torch.cuda.current_device() if device.index is None else device.index

    try:
        if gpu.triton_passes(projection.check_triton, torch.device("cuda", index)):
            return "Triton kernels"
    except RuntimeError:  # Only running out of memory gets here, and the work will meet that again and handle it.
        return "too little free memory to try Triton"
    return f"plain torch ({gpu.triton_problem() or 'Triton failed its check'})"
