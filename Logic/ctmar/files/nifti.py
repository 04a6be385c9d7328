"""NIfTI files. ITK makes and reads the header, but the voxels pass through here.

ITK reads a cut file as if the rest were zero, turns NaN into 0 HU, takes the voxels of scan.nii when asked for
scan.nii.gz, reports no error on a full disk, and compresses slowly on one core.
"""

from __future__ import annotations

import gzip
import os
import struct
import zlib
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import SimpleITK as sitk

from ctmar.errors import MarError

DAMAGE = (EOFError, gzip.BadGzipFile, zlib.error, struct.error)
MOST_PER_AXIS = 32767

_CHUNK_BYTES = 1 << 22
_HEADER_BYTES = 348
_DIM, _DATATYPE, _VOX_OFFSET = 40, 70, 108
_DTYPES = {2: "u1", 4: "i2", 8: "i4", 16: "f4", 64: "f8", 256: "i1", 512: "u2", 768: "u4", 1024: "i8", 1280: "u8"}
_GZIP_START = b"\x1f\x8b\x08\0\0\0\0\0\0\xff"


def _open(path: Path) -> Any:
    return gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb")


@contextmanager
def header_file(path: Path) -> Iterator[Path]:
    """A private copy of the header alone, under a name that ITK cannot mistake."""
    with TemporaryDirectory(prefix="ctmar-") as folder, _open(path) as file:
        copy = Path(folder, "header.nii")
        copy.write_bytes(file.read(_HEADER_BYTES) + bytes(4))
        yield copy


def read_voxels(path: Path, shape: tuple[int, ...]) -> np.ndarray:
    with _open(path) as file:
        header = file.read(_HEADER_BYTES)
        order = "<" if int.from_bytes(header[:4], "little") == _HEADER_BYTES else ">"
        (datatype,) = struct.unpack_from(order + "h", header, _DATATYPE)
        offset, slope, intercept = struct.unpack_from(order + "3f", header, _VOX_OFFSET)
        if datatype not in _DTYPES:
            raise MarError(f"{path} holds NIfTI data type {datatype}. Give a CT scan of integers or real numbers.")
        file.seek(max(int(offset), _HEADER_BYTES + 4))
        voxels = np.empty(shape, _DTYPES[datatype])
        for chunk in _chunks(voxels):
            if file.readinto(chunk) < len(chunk):
                raise EOFError
        file.read(1)  # Reaching the end is what makes gzip compare its checksum.
    if not np.dtype(order + _DTYPES[datatype]).isnative:
        voxels.byteswap(inplace=True)
    if slope and np.isfinite([slope, intercept]).all() and (slope, intercept) != (1, 0):
        voxels = voxels.astype(np.float64 if voxels.dtype == np.float64 else np.float32, copy=False)
        voxels *= slope
        voxels += intercept
    return voxels


def _chunks(voxels: np.ndarray) -> list[memoryview]:
    data = voxels.data.cast("B")
    return [data[start : start + _CHUNK_BYTES] for start in range(0, len(data), _CHUNK_BYTES)]


def write(path: Path, voxels: np.ndarray, corner: sitk.Image) -> None:
    """`corner` is a few voxels of the image, with its geometry."""
    with TemporaryDirectory(prefix="ctmar-") as folder:
        sitk.WriteImage(corner, str(Path(folder, "header.nii")))
        header = bytearray(Path(folder, "header.nii").read_bytes()[: _HEADER_BYTES + 4])
    struct.pack_into(f"={voxels.ndim}h", header, _DIM + 2, *voxels.shape[::-1])
    chunks = [memoryview(header), *_chunks(np.ascontiguousarray(voxels))]
    with path.open("wb") as file:
        file.writelines(_gzipped(chunks) if path.suffix == ".gz" else chunks)


def _gzipped(chunks: list[memoryview]) -> Iterator[bytes]:
    """One ordinary gzip stream, whose pieces are compressed side by side."""
    from isal import isal_zlib  # Several times as fast as zlib. Slicer lacks it, and only reads.

    def deflate(index: int) -> bytes:
        compressor = isal_zlib.compressobj(1, wbits=-zlib.MAX_WBITS)
        ending = zlib.Z_FINISH if index == len(chunks) - 1 else zlib.Z_SYNC_FLUSH
        return compressor.compress(chunks[index]) + compressor.flush(ending)

    yield _GZIP_START
    checksum, pool = 0, ThreadPoolExecutor(min(8, os.cpu_count() or 1))
    try:
        for chunk, packed in zip(chunks, pool.map(deflate, range(len(chunks)))):
            checksum = isal_zlib.crc32(chunk, checksum)
            yield packed
    finally:
        pool.shutdown(cancel_futures=True)
    yield struct.pack("<2I", checksum, sum(map(len, chunks)) % 2**32)
