"""Arrays pass between Slicer and the worker as .npy files. Both sides import this, so it needs only numpy."""

from __future__ import annotations

import os
from collections.abc import Generator
from pathlib import Path

import numpy as np
from numpy.lib import format as npy


def write(folder: Path, name: str, array: np.ndarray) -> Generator[None, None, None]:
    """One plane at each step. Planes of zeros, as most layers have away from the metal, are left as holes."""
    with open(folder / f"{name}.npy", "wb") as file:
        npy.write_array_header_1_0(file, {"descr": array.dtype.str, "fortran_order": False, "shape": array.shape})
        for plane in array if array.ndim > 2 else [array]:
            if plane.any():
                file.write(np.ascontiguousarray(plane).data)
            else:
                file.seek(plane.nbytes, os.SEEK_CUR)
            yield
        file.truncate()


def read(folder: Path, name: str, mapped: bool = False) -> np.ndarray | None:
    path = folder / f"{name}.npy"
    return np.load(path, mmap_mode="r" if mapped else None) if path.exists() else None
