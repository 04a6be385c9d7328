"""The options that answer the core's errors."""

from __future__ import annotations

from ctmar import errors

_ADVICE: dict[type, str] = {
    errors.UnknownScaleError: "Use --calibrate AIR TISSUE or --assume-hu.",
    errors.ClippedError: "Use --metal-threshold or, for one scan, --metal.",
    errors.SeriesChoiceError: "Use --series.",
    errors.GapError: "For DICOM, name a folder as the output, or use --format dicom in a batch.",
    errors.OutputExistsError: "To replace it, pass --overwrite.",
}


def explain(error: BaseException) -> str:
    return f"{error} {_ADVICE.get(type(error), '')}".rstrip()
