"""DICOM values as they really come: read leniently, and passed on only when they are valid."""

from __future__ import annotations

import math
import re
from typing import Any

from pydicom import DataElement, Dataset, config
from pydicom.datadict import dictionary_has_tag, dictionary_VM, dictionary_VR, keyword_for_tag
from pydicom.multival import MultiValue
from pydicom.tag import Tag
from pydicom.uid import generate_uid
from pydicom.valuerep import MAX_VALUE_LEN, format_number_as_ds, validate_value

_TEXTS = ("LO", "SH", "PN", "LT", "ST", "UT", "UC")
_PARAGRAPHS = ("LT", "ST", "UT")
_CHOICES = {
    "PatientSex": ("M", "F", "O"),
    "Laterality": ("L", "R"),
    "ImageLaterality": ("L", "R", "U", "B"),
    "LossyImageCompression": ("00", "01"),
    "LongitudinalTemporalInformationModified": ("UNMODIFIED", "MODIFIED", "REMOVED"),
    **dict.fromkeys(
        ("BurnedInAnnotation", "RecognizableVisualFeatures", "PatientIdentityRemoved", "MultienergyCTAcquisition"),
        ("YES", "NO"),
    ),
}
_TIME_ZONE = re.compile(r"[+-](0\d|1[0-4])[0-5]\d")


def _listed(value: Any) -> list[Any]:
    return list(value) if isinstance(value, MultiValue | list) else [] if value is None else [value]


def words_of(dataset: Dataset, name: str | int) -> list[str]:
    """The values of an attribute that is plain ASCII. pydicom would stop at a bad one, and takes longer."""
    value = getattr(dataset.get_item(Tag(name)), "value", None)
    text = value.decode("latin-1") if isinstance(value, bytes) else "\\".join(map(str, _listed(value)))
    return [word.strip(" \0") for word in text.split("\\")] if text.strip(" \0\\") else []


def numbers_in(words: list[str]) -> tuple[float, ...]:
    """Also with decimal commas, or with commas between values that have points. None if any is not a number."""
    text = "\\".join(words)
    try:
        numbers = tuple(map(float, text.replace(",", "\\" if "." in text and len(words) == 1 else ".").split("\\")))
    except ValueError:
        return ()
    return numbers if all(map(math.isfinite, numbers)) else ()


def decimal(value: float) -> str:
    return str(int(value)) if value % 1 == 0 and abs(value) < 1e15 else format_number_as_ds(float(value))


def valid_uid(uid: str) -> str:
    """An invalid one always gets the same stand-in, so that what it joined stays together."""
    return uid if _is_valid("UI", uid) else generate_uid(entropy_srcs=[uid])


def fitted(text: str, kind: str) -> str:
    """`text` without the characters and the length that its kind of value does not allow."""
    text = re.sub(r"[\0-\x09\x0b\x0e-\x1f\x7f]" if kind in _PARAGRAPHS else r"[\0-\x1f\x7f\\]", " ", text).rstrip()
    if kind == "PN":
        return "=".join("^".join(group.split("^")[:5])[:64] for group in text.split("=")[:3])
    return text[: MAX_VALUE_LEN.get(kind)]


def valid_copy(dataset: Dataset, name: str | int) -> DataElement | None:
    """The attribute, mended where its meaning is plain. None if it is absent, empty or beyond mending."""
    tag = Tag(name)
    if tag not in dataset or not dictionary_has_tag(tag):
        return None
    kind, count = dictionary_VR(tag), dictionary_VM(tag)
    try:
        if kind == "SQ":
            items = [item for item in map(_valid_item, dataset[tag].value) if item]
            return DataElement(tag, kind, items) if items else None
        values = _mended(dataset, tag, kind, count)
        kind = dataset[tag].VR if " or " in kind else kind
    except Exception:  # pydicom raises whatever its parser runs into.
        return None
    keyword = keyword_for_tag(tag)
    if (
        not any(value != "" for value in values)
        or (count.isdigit() and len(values) != int(count))
        or not all(_is_valid(kind, value) for value in values)
        or values[0] not in _CHOICES.get(keyword, values)
        or (keyword == "TimezoneOffsetFromUTC" and not _TIME_ZONE.fullmatch(values[0]))
    ):
        return None
    return DataElement(tag, kind, values if len(values) > 1 else values[0])


def _valid_item(item: Dataset) -> Dataset:
    copies = (valid_copy(item, tag) for tag in item.keys())  # noqa: SIM118 (iterating would parse every element)
    return Dataset({copy.tag: copy for copy in copies if copy})


def _mended(dataset: Dataset, tag: int, kind: str, count: str) -> list[Any]:
    if kind in ("DS", "IS"):
        words = words_of(dataset, tag)
        if all(_is_valid(kind, word) for word in words) and "" not in words:
            return words
        return [decimal(number) for number in numbers_in(words)]
    if kind in ("DA", "TM"):
        words = [re.sub(r"^(\d{4})[-./](\d\d)[-./]|:", r"\1\2", word) for word in words_of(dataset, tag)]
        return [] if any("-" in word for word in words) else words  # Only a query may hold a range.
    if kind == "CS":
        return [word.upper() for word in words_of(dataset, tag)]
    if kind == "UI":
        return [valid_uid(word) for word in words_of(dataset, tag)]
    values = _listed(dataset[tag].value)
    if kind in _TEXTS:
        texts = list(map(str, values))
        return [fitted(text, kind) for text in ([" ".join(texts)] if count == "1" else texts)]
    return values


def _is_valid(kind: str, value: Any) -> bool:
    try:
        validate_value(kind, value, config.RAISE)
    except ValueError:
        return False
    return kind != "IS" or not value or abs(int(value)) < 2**31
