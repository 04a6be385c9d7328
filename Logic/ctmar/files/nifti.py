"""NIfTI-1 and NIfTI-2 files and .hdr/.img pairs, with nibabel's headers."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import nibabel
import numpy as np
from isal import igzip
from nibabel.spatialimages import HeaderDataError

from ctmar.files import streams
from ctmar.files.images import partner
from ctmar.files.scan import Scan
from ctmar.volume.checks import check_channels, one_volume
from ctmar.volume.foreign import nifti_to_lps
from ctmar.volume.orientation import SWAP_RAS_LPS, affine_of_columns_first

_MOST_PER_AXIS = 32767  # In NIfTI-1, which more programs read.
_SCANNER = 1
_GEOMETRY = """pixdim xyzt_units qform_code sform_code quatern_b quatern_c quatern_d qoffset_x qoffset_y qoffset_z
    srow_x srow_y srow_z"""


def _encoding(path: Path) -> str:
    """By the content, because browsers unpack a download and keep its name."""
    with path.open("rb") as file:
        return "gzip" if file.read(2) == b"\x1f\x8b" else "raw"


def read(path: Path) -> Scan:
    with igzip.open(path) if _encoding(path) == "gzip" else path.open("rb") as file:
        start = file.read(nibabel.Nifti2Header.sizeof_hdr)
    is_pair = path.suffix.lower() == ".hdr"
    kinds: Any = nibabel.Nifti2Header, nibabel.Nifti1Header, *([nibabel.Spm2AnalyzeHeader] if is_pair else [])
    kind = next(kind for kind in kinds if kind.may_contain_header(start))
    header = kind(start[: kind.sizeof_hdr], check=False)
    check_channels(len(header.get_data_dtype()))
    size = one_volume(header.get_data_shape())
    data = partner(path) if is_pair else path
    offset = header.get_data_offset() if is_pair else max(header.get_data_offset(), header.single_vox_offset)
    encoding = "raw" if is_pair else _encoding(data)
    voxels = streams.read_voxels([(data, 0)], size[::-1], header.get_data_dtype(), encoding, offset)
    try:
        slope, intercept = header.get_slope_inter()
    except HeaderDataError as error:
        raise ValueError from error
    if slope and (slope, intercept or 0) != (1, 0):
        voxels = voxels.astype(np.float32 if voxels.dtype.kind in "iu" else voxels.dtype, copy=False)
        voxels *= slope
        voxels += intercept or 0
    sources = tuple(dict.fromkeys((path, data)))
    return Scan(voxels, _affine(header), sources=sources, nifti_header=header if "qform_code" in header else None)


def _affine(header: Any) -> np.ndarray:
    """The scanner's space where the file has two, as in ITK. Streaks lie in its axial plane, not in an atlas's."""
    header = header.copy()
    header["pixdim"][0] = -1 if header["pixdim"][0] < 0 else 1
    header["pixdim"][1:4] = np.abs(header["pixdim"][1:4]) + (header["pixdim"][1:4] == 0)
    qform, sform = (header.get(key, 0) > 0 for key in ("qform_code", "sform_code"))
    if sform and (header["sform_code"] == _SCANNER or not qform) and np.linalg.det(header.get_sform()):
        ras = header.get_sform()
    elif qform:
        ras = header.get_qform()
    elif "qform_code" in header:
        ras = SWAP_RAS_LPS * [*header["pixdim"][1:4], 1]
    else:
        ras = header.get_base_affine()
    lps = nifti_to_lps(ras, header)
    return affine_of_columns_first(lps[:3, :3].T, lps[:3, 3])


def write(path: Path, voxels: np.ndarray, like: Scan, keys: Mapping[str, str]) -> None:
    """With the qform, the sform and the codes of `like`, if it is from NIfTI. The format has no place for `keys`."""
    is_pair, source = path.suffix.lower() == ".hdr", like.nifti_header
    kinds: tuple[Any, Any] = (nibabel.Nifti1Image, nibabel.Nifti1Pair)
    if max(voxels.shape) > _MOST_PER_AXIS:
        kinds = nibabel.Nifti2Image, nibabel.Nifti2Pair
    header = kinds[is_pair].header_class(endianness="<")
    header.set_data_dtype(voxels.dtype.newbyteorder("<"))
    header.set_data_shape(voxels.shape[::-1] if source is None else source.get_data_shape())
    header.set_slope_inter(1, 0)
    if source is None:
        header.set_xyzt_units("mm")
        for set_form in (header.set_qform, header.set_sform):
            set_form(SWAP_RAS_LPS @ like.lps_affine[:, (2, 1, 0, 3)], _SCANNER)
    else:
        for key in _GEOMETRY.split():
            header[key] = source[key]
    with path.open("wb") as file, streams.gzipped(file) if path.suffix.lower() == ".gz" else file as stream:
        header.write_to(stream)
        with partner(path).open("wb") if is_pair else nullcontext(stream) as data:
            data.writelines(streams.bytes_of(voxels))
