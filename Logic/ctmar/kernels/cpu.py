"""How CPU kernels are compiled and spread over cores.

Kernels are serial and release the GIL. Threads come from here, not from numba, whose default pool may be entered by
only one caller at a time and knows nothing of torch's thread count.
"""

from __future__ import annotations

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from typing import Any

import numba
import numpy as np
import torch

_FAST_MATH = {"nsz", "arcp", "contract", "reassoc"}

kernel: Any = numba.njit(cache=True, nogil=True, fastmath=_FAST_MATH, error_model="numpy")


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


def is_plain_cpu(tensor: torch.Tensor) -> bool:
    """Whether the kernels can take this tensor."""
    return tensor.device.type == "cpu" and tensor.dtype == torch.float32 and tensor.numel() > 0


def as_arrays(*tensors: torch.Tensor) -> list[np.ndarray]:
    """Tensors as kernels take them. Only those that are contiguous share their memory, as outputs must."""
    return [tensor.detach().contiguous().numpy() for tensor in tensors]
