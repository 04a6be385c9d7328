"""MetaImage files, with their voxels attached (.mha) or apart (.mhd)."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path

import numpy as np

from ctmar.files import streams
from ctmar.files.scan import Scan
from ctmar.files.text_headers import as_lines, data_file, data_files, lines_of, numbers, spelt, stored_grid
from ctmar.volume.checks import check_channels, one_volume
from ctmar.volume.orientation import affine_of_columns_first

_CODES = {
    **{"MET_LONG": "i4", "MET_ULONG": "u4", "MET_CHAR": "i1", "MET_UCHAR": "u1", "MET_SHORT": "i2", "MET_USHORT": "u2"},
    **{"MET_INT": "i4", "MET_UINT": "u4", "MET_LONG_LONG": "i8", "MET_ULONG_LONG": "u8"},
    **{"MET_FLOAT": "f4", "MET_DOUBLE": "f8"},
}
_TYPES = {code: name for name, code in _CODES.items()}


def read(path: Path) -> Scan:
    fields: dict[str, str] = {}

    def first(*keys: str, default: str = "") -> str:
        return next((fields[key] for key in keys if key in fields), default)

    def is_set(*keys: str, default: str = "False") -> bool:
        return first(*keys, default=default).startswith(("T", "t", "1"))

    with path.open("rb") as file:
        lines = lines_of(file)
        while "ElementDataFile" not in fields:
            key, _, value = next(lines).partition("=")
            fields[key.strip()] = value.strip()
        count = int(fields["NDims"])
        check_channels(int(first("ElementNumberOfChannels", default="1")))
        size = one_volume([int(length) for length in fields["DimSize"].split()[:count]])
        is_local = fields["ElementDataFile"].upper() == "LOCAL"
        files = [] if is_local else data_files(path, fields["ElementDataFile"], lines, size[-1])
        start, header_size = file.tell() if is_local else 0, int(first("HeaderSize", default="0"))
    order = ">" if is_set("BinaryDataByteOrderMSB", "ElementByteOrderMSB") else "<"
    voxels = streams.read_voxels(
        [(one, max(start, header_size)) for one in files or [path]],
        size[::-1],
        order + _CODES[fields["ElementType"]],
        "zlib" if is_set("CompressedData") else "raw" if is_set("BinaryData", default="True") else "text",
        min(header_size, 0),
    )
    spacing = numbers(first("ElementSpacing", "ElementSize", default="1 " * count))[:count]
    axes = numbers(first("TransformMatrix", "Rotation", "Orientation", default=spelt(np.eye(count).flat)))
    origin = numbers(first("Offset", "Origin", "Position", default="0 0 0"))
    affine = affine_of_columns_first(axes.reshape(count, count) * spacing[:, np.newaxis], origin)
    return Scan(voxels, affine, sources=(path, *files))


def write(path: Path, voxels: np.ndarray, like: Scan, keys: Mapping[str, str]) -> None:
    steps, origin = stored_grid(like.lps_affine, voxels.ndim)
    spacing, is_detached = np.linalg.norm(steps, axis=1), path.suffix.lower() == ".mhd"

    def header(packed_bytes: int) -> bytes:
        fields = {
            "ObjectType": "Image",
            "NDims": len(steps),
            "BinaryData": True,
            "BinaryDataByteOrderMSB": False,
            "CompressedData": not is_detached,
            **({} if is_detached else {"CompressedDataSize": f"{packed_bytes:<12}"}),
            "TransformMatrix": spelt((steps / spacing[:, np.newaxis]).flat),
            "Offset": spelt(origin),
            "ElementSpacing": spelt(spacing),
            "DimSize": spelt((*voxels.shape[::-1], 1)[: len(steps)]),
            **keys,
            "ElementType": _TYPES[voxels.dtype.str[1:]],
            "ElementDataFile": data_file(path).name if is_detached else "LOCAL",
        }
        return as_lines(fields, " = ")

    with path.open("wb") as file:
        file.write(header(0))
        if is_detached:
            with data_file(path).open("wb") as data:
                data.writelines(streams.bytes_of(voxels))
        else:
            packed_bytes = sum(map(file.write, streams.deflated(voxels)))
            file.seek(0)
            file.write(header(packed_bytes))
