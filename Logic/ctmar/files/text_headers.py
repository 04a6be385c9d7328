"""What NRRD and MetaImage share: lines of text that give the grid, and name the files that hold the voxels."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import IO

import numpy as np

_LONGEST_LINE = 1 << 20


def lines_of(file: IO[bytes]) -> Iterator[str]:
    """Decoded as file names are, since a line may hold one."""
    return (os.fsdecode(line).strip() for line in iter(lambda: file.readline(_LONGEST_LINE), b""))


def as_lines(fields: Mapping[str, object], separator: str) -> bytes:
    return os.fsencode("".join(f"{key}{separator}{value}\n" for key, value in fields.items()))


def numbers(text: str) -> np.ndarray:
    return np.array(re.findall(r"[^\s(),]+", text), float)


def spelt(values: Iterable[float], separator: str = " ") -> str:
    return separator.join(f"{value + 0:.17g}" for value in values)


def data_file(header: Path) -> Path:
    """Where a detached header's voxels are written. Readers take a name with % in it for a pattern."""
    return header.with_name(header.stem.replace("%", "_") + ".raw")


def data_files(header: Path, value: str, rest: Iterable[str], most: int) -> list[Path]:
    """One name, a numbered pattern, or LIST with the names in the `rest` of the header."""
    names = [value]
    if re.fullmatch(r"LIST( +\dD?)?", value):
        names = [line for line in rest if line]
    elif pattern := re.fullmatch(r"(.*%0?\d?d.*?) +(-?\d+) +(-?\d+) +(-?\d+)( +\d)?", value):
        first, last, step = map(int, pattern.group(2, 3, 4))
        names = [pattern[1] % number for number in range(first, last + (1 if step > 0 else -1), step)[:most]]
    return [header.parent / name for name in names]


def stored_grid(affine: np.ndarray, dimensions: int) -> tuple[np.ndarray, np.ndarray]:
    """A row for the step along each of the file's axes, and the origin. A flat image at height zero keeps two axes."""
    steps, origin = affine[:3, 2::-1].T, affine[:3, 3]
    is_flat = dimensions == 2 and not (steps[:2, 2].any() or origin[2])
    return (steps[:2, :2], origin[:2]) if is_flat else (steps, origin)
