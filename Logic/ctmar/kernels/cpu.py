"""How CPU kernels are compiled, chosen and spread over cores.

Kernels are serial and release the GIL. Threads come from here, not from numba, whose default pool may be entered by
only one caller at a time and knows nothing of torch's thread count.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import pairwise
from typing import Any

import numpy as np
import torch

from ctmar.kernels.cache import cached_jit

_FAST_MATH = {"nsz", "arcp", "contract", "reassoc"}
_switched_off: list[None] = []


def kernel(function: Callable[..., Any]) -> Any:
    return cached_jit(function, nogil=True, fastmath=_FAST_MATH, error_model="numpy")


@contextmanager
def plain_torch() -> Iterator[None]:
    """Switch the CPU kernels off, on every thread. What runs is then what a GPU without Triton runs."""
    _switched_off.append(None)
    try:
        yield
    finally:
        _switched_off.pop()


def has_kernels(device: torch.device) -> bool:
    return device.type == "cpu" and not _switched_off


def is_plain_cpu(tensor: torch.Tensor) -> bool:
    """Whether the kernels for float32 can take this tensor."""
    return has_kernels(tensor.device) and tensor.dtype == torch.float32 and tensor.numel() > 0


def as_arrays(*tensors: torch.Tensor) -> list[np.ndarray]:
    """Tensors as kernels take them. Only those that are contiguous share their memory, as outputs must."""
    return [tensor.detach().contiguous().numpy() for tensor in tensors]


def in_parallel(work: Callable[..., None], count: int, *arguments: object) -> None:
    """Call `work(start, stop, *arguments)` on shares of `range(count)`, on as many threads as torch may use."""
    threads = max(1, min(torch.get_num_threads(), count))
    if threads == 1:
        return work(0, count, *arguments)
    shares = list(pairwise(count * share // threads for share in range(threads + 1)))
    with ThreadPoolExecutor(threads) as pool:
        others = [pool.submit(work, *share, *arguments) for share in shares[1:]]
        work(*shares[0], *arguments)
        for other in others:
            other.result()
