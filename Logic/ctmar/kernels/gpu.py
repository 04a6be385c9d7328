"""Deciding whether a Triton kernel may be used."""

from __future__ import annotations

import functools
import importlib.util
import warnings
from collections.abc import Callable

import torch


@functools.cache
def triton_passes(self_check: Callable[[torch.device], None], device: torch.device) -> bool:
    """Whether Triton is present and `self_check` holds on this device. It runs once, and raises to fail."""
    if device.type != "cuda" or importlib.util.find_spec("triton") is None:
        return False
    try:
        self_check(device)
    except torch.cuda.OutOfMemoryError:
        raise
    except Exception as error:  # Triton needs a C compiler and a recent card, and fails in many ways without them.
        warnings.warn(f"A Triton kernel failed its check, so plain torch is used: {error}", stacklevel=2)
        return False
    return True
