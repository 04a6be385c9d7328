"""Keeping compiled kernels between runs."""

from __future__ import annotations

import functools
import getpass
import os
import stat
import sys
import tempfile
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba


def cached_jit(function: Callable[..., None], **options: Any) -> Any:
    """`numba.njit` with a cache beside the source, or in the user's home, or in a private temporary folder, or none."""
    # numba names a cache after the function, and notices edits to its own file but not to the helpers that it imports.
    function.__qualname__ += f"_{_checksum(function.__module__):08x}"
    try:
        return numba.njit(function, cache=True, **options)
    except RuntimeError:  # Neither of numba's places can be written.
        pass
    try:
        numba.config.CACHE_DIR = str(_private_folder())  # type: ignore[attr-defined]
        return numba.njit(function, cache=True, **options)
    except (OSError, RuntimeError):
        return numba.njit(function, **options)


def _private_folder() -> Path:
    """A cache holds code, so a folder that someone else could have filled is refused."""
    user = os.getuid() if hasattr(os, "getuid") else getpass.getuser()
    folder = Path(tempfile.gettempdir(), f"ctmar-kernels-{user}")
    folder.mkdir(0o700, exist_ok=True)
    status = folder.lstat()
    if os.name == "posix" and (status.st_uid != user or status.st_mode != stat.S_IFDIR | 0o700):
        raise PermissionError(folder)
    return folder


@functools.cache
def _checksum(module: str) -> int:
    """Of a module and of every kernel module that it imports names from."""
    own = sys.modules[module]
    homes = {str(getattr(value, "__module__", "")) for value in vars(own).values()} - {module, __name__}
    imported = [_checksum(home) for home in sorted(homes) if home.startswith(f"{__package__}.")]
    return zlib.crc32(Path(str(own.__file__)).read_bytes() + str(imported).encode())
