"""NRRD files, with their voxels attached (.nrrd) or apart (.nhdr)."""

from __future__ import annotations

import re
from collections.abc import Mapping
from itertools import islice, takewhile
from pathlib import Path

import numpy as np

from ctmar.files import streams
from ctmar.files.scan import Scan
from ctmar.files.text_headers import as_lines, data_file, data_files, lines_of, numbers, spelt, stored_grid
from ctmar.volume.checks import check_channels, one_volume
from ctmar.volume.orientation import affine_of_columns_first

_TYPES = {
    "i1": "int8|signed char",
    "u1": "uint8|uchar|unsigned char",
    "i2": "int16|short|short int|signed short|signed short int",
    "u2": "uint16|ushort|unsigned short|unsigned short int",
    "i4": "int32|int|signed int",
    "u4": "uint32|uint|unsigned int",
    "i8": "int64|longlong|long long|long long int|signed long long|signed long long int",
    "u8": "uint64|ulonglong|unsigned long long|unsigned long long int",
    "f4": "float",
    "f8": "double",
}
_CODES = {name: code for code, names in _TYPES.items() for name in names.split("|")}
_ENCODINGS = {"gz": "gzip", "bz2": "bzip2", "txt": "text", "ascii": "text"}
_ALONG_SPACE = ("domain", "space", "time", "none", "???")


def read(path: Path) -> Scan:
    with path.open("rb") as file:
        lines = takewhile(bool, lines_of(file))
        if not next(lines, "").startswith("NRRD"):
            raise ValueError("no signature")
        fields = {}
        for key, _, value in (line.partition(": ") for line in lines):
            fields[key.replace(" ", "").lower()] = value.strip()
            if value.startswith("LIST") and key.replace(" ", "") == "datafile":
                break
        sizes = [int(size) for size in fields["sizes"].split()]
        kinds = fields.get("kinds", "domain " * len(sizes)).lower().split()
        axes = [axis for axis, kind in enumerate(kinds) if kind in _ALONG_SPACE]
        check_channels(np.prod(np.delete(sizes, axes)))
        size = one_volume([sizes[axis] for axis in axes])
        files = data_files(path, fields["datafile"], lines, size[-1]) if "datafile" in fields else []
        starts = [(one, 0) for one in files] or [(path, file.tell())]
    encoding = fields["encoding"].lower()
    voxels = streams.read_voxels(
        [(one, _after_lines(one, start, int(fields.get("lineskip", 0)))) for one, start in starts],
        size[::-1],
        (">" if fields.get("endian") == "big" else "<") + _CODES[fields["type"].removesuffix("_t")],
        _ENCODINGS.get(encoding, encoding),
        int(fields.get("byteskip", 0)),
    )
    return Scan(voxels, _affine(fields, axes[:3]), sources=(path, *files))


def _after_lines(path: Path, start: int, count: int) -> int:
    with path.open("rb") as file:
        file.seek(start)
        return start + sum(map(len, islice(file, count)))


def _affine(fields: Mapping[str, str], axes: list[int]) -> np.ndarray:
    if "spacedirections" not in fields:
        spacing, origin = (
            np.nan_to_num(numbers(fields[key])[axes], nan=default) if key in fields else np.full(len(axes), default)
            for key, default in (("spacings", 1.0), ("axismins", 0.0))
        )
        return affine_of_columns_first(np.diag(spacing), origin)
    vectors = re.findall(r"\(.*?\)|none", fields["spacedirections"])
    steps = np.array([numbers(vectors[axis]) for axis in axes])
    affine = affine_of_columns_first(steps, numbers(fields.get("spaceorigin", "0 0 0")))
    space = fields.get("space", "").lower()
    affine[0] *= -1 if space.startswith("r") else 1
    affine[1] *= -1 if space.startswith(("ras", "las")) or "anterior" in space else 1
    return affine


def write(path: Path, voxels: np.ndarray, like: Scan, keys: Mapping[str, str]) -> None:
    steps, origin = stored_grid(like.lps_affine, voxels.ndim)
    is_detached = path.suffix.lower() == ".nhdr"
    fields = {
        "type": _TYPES[voxels.dtype.str[1:]].split("|")[0],
        "dimension": len(steps),
        **({"space": "left-posterior-superior"} if len(steps) == 3 else {"space dimension": 2}),
        "sizes": spelt((*voxels.shape[::-1], 1)[: len(steps)]),
        "space directions": " ".join(f"({spelt(step, ',')})" for step in steps),
        "kinds": " ".join(["domain"] * len(steps)),
        "endian": "little",
        "encoding": "raw" if is_detached else "gzip",
        "space origin": f"({spelt(origin, ',')})",
        **({"data file": data_file(path).name} if is_detached else {}),
    }
    with path.open("wb") as file:
        file.write(b"NRRD0004\n" + as_lines(fields, ": ") + as_lines(keys, ":=") + b"\n")
        with data_file(path).open("wb") if is_detached else streams.gzipped(file) as stream:
            stream.writelines(streams.bytes_of(voxels))
