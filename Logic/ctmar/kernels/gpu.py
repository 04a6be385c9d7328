"""Deciding whether an optional GPU kernel may be used."""

from __future__ import annotations

import functools
import os
import sysconfig
import warnings
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path

import torch

from ctmar.devices import is_out_of_memory

Check = Callable[[torch.device], None]


@functools.cache
def triton_problem() -> str | None:
    """Why Triton cannot build kernels here, as far as can be told without trying."""
    if find_spec("triton") is None:
        return "Triton is not installed"
    if not Path(sysconfig.get_path("include", "nt" if os.name == "nt" else "posix_prefix"), "Python.h").is_file():
        return "Triton needs Python's headers, which this Python lacks"
    return None


def triton_passes(self_check: Check, device: torch.device) -> bool:
    return device.type == "cuda" and triton_problem() is None and passes(self_check, device)


@functools.cache
def passes(self_check: Check, device: torch.device) -> bool:
    """Whether `self_check` holds on this device. It runs once, and raises to fail."""
    try:
        self_check(device)
    except Exception as error:  # Kernels need a compiler and a recent card, and fail in many ways without them.
        if is_out_of_memory(error):
            raise
        warnings.warn(f"A GPU kernel failed its check, so a slower one is used: {error}", stacklevel=2)
        return False
    return True
