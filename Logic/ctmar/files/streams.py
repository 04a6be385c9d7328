"""Voxels as bytes. Every stream is read to its end, which is where its checksum is compared."""

from __future__ import annotations

import bz2
import io
import math
import os
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO, Any

import numpy as np
from isal import igzip, igzip_threaded, isal_zlib  # Several times as fast as zlib.
from numpy.typing import DTypeLike

DAMAGE: Any = (EOFError, OSError, isal_zlib.error, LookupError, OverflowError, StopIteration, ValueError)
"""What reading a cut or garbled file may raise."""
_CHUNK_BYTES = 1 << 22
_MOST_THREADS = 8


def read_voxels(
    parts: Sequence[tuple[Path, int]], shape: Sequence[int], dtype: DTypeLike, encoding: str, skip: int = 0
) -> np.ndarray:
    """The array that is dealt out evenly among `parts`, each a file and where its stream starts.

    `skip` bytes of each decoded stream come before the voxels. With -1, the voxels are the last bytes of a raw file.
    """
    voxels = np.empty(shape, dtype)
    for (path, start), target in zip(parts, voxels.reshape(len(parts), -1)):
        with path.open("rb") as file:
            file.seek(start if skip >= 0 else max(start, path.stat().st_size - target.nbytes))
            if encoding == "text":
                target[:] = np.fromfile(file, target.dtype.newbyteorder("="), len(target), " ").reshape(target.shape)
                continue
            stream = _DECODERS[encoding](file)
            stream.read(max(skip, 0))
            if any(stream.readinto(chunk) < len(chunk) for chunk in _chunks(target)):
                raise EOFError
            while encoding != "raw" and stream.read(_CHUNK_BYTES):
                pass
    return voxels if voxels.dtype.isnative else voxels.byteswap(inplace=True).view(voxels.dtype.newbyteorder("="))


class _Inflated(io.RawIOBase):
    """MetaImage's zlib stream, for which no library has a file class."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file, self._inflater = file, isal_zlib.decompressobj(zlib.MAX_WBITS + 32)

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = b""
        while not (data or self._inflater.eof):
            packed = self._inflater.unconsumed_tail or self._file.read(_CHUNK_BYTES // 16)
            data = self._inflater.decompress(packed, len(buffer))
            if not (packed or data or self._inflater.eof):
                raise EOFError
        buffer[: len(data)] = data
        return len(data)


_DECODERS: dict[str, Any] = {
    "raw": lambda file: file,
    "gzip": igzip.open,
    "zlib": lambda file: io.BufferedReader(_Inflated(file)),
    "bzip2": bz2.open,
    "hex": lambda file: io.BytesIO(bytes.fromhex(file.read().decode())),
}


def _chunks(voxels: np.ndarray) -> Iterator[memoryview]:
    data = voxels.reshape(-1).view(np.uint8).data
    return (data[start : start + _CHUNK_BYTES] for start in range(0, len(data), _CHUNK_BYTES))


def bytes_of(voxels: np.ndarray) -> Iterator[memoryview]:
    """In C order and little-endian, a few slices at a time, so that no whole copy is made."""
    step = math.ceil(_CHUNK_BYTES / voxels[0].nbytes)
    for start in range(0, len(voxels), step):
        yield from _chunks(np.ascontiguousarray(voxels[start : start + step], voxels.dtype.newbyteorder("<")))


def gzipped(file: IO[bytes]) -> IO[bytes]:
    """One ordinary gzip stream, whose pieces are compressed side by side."""
    return igzip_threaded.open(file, "wb", compresslevel=1, threads=min(_MOST_THREADS, os.cpu_count() or 1))


def deflated(voxels: np.ndarray) -> Iterator[bytes]:
    compressor = isal_zlib.compressobj(1)
    yield from map(compressor.compress, bytes_of(voxels))
    yield compressor.flush()
