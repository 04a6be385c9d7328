"""The images of one series, sorted into stacks of parallel slices by their geometry."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple, TypeVar

import numpy as np

from ctmar.files.dicom_headers import Frame

Item = TypeVar("Item")

_SAME_PLACE_MM = 0.005
_ROUNDING = 0.0051  # Of pixel sizes and directions that were written with two decimals.
_PASSES: tuple[Callable[[Frame], Hashable], ...] = (
    lambda frame: frame.path.parent,
    lambda frame: frame.acquisition,
    lambda frame: (frame.path.parent, frame.acquisition),
    lambda frame: frame.path,
)


class Stack(NamedTuple):
    frames: tuple[Frame, ...]
    """In order along their normal, unless they have no positions."""
    guess: str
    """A note on how they were placed, if their files do not say where they lie."""


def grouped(items: Iterable[Item], key: Callable[[Item], Hashable]) -> list[list[Item]]:
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return list(groups.values())


def axes_of(frame: Frame) -> np.ndarray:
    """As columns: the normal, and the directions in which the row and the column index grow."""
    across, down = np.reshape(frame.orientation, (2, 3))
    axes = np.c_[np.cross(across, down), down, across]
    return axes / np.linalg.norm(axes, axis=0).clip(1e-9)


def _heights(frames: Sequence[Frame]) -> np.ndarray:
    return np.array([frame.position or (0, 0, 0) for frame in frames]) @ axes_of(frames[0])[:, 0]


def repeats(frames: Sequence[Frame]) -> bool:
    return bool((np.diff(np.sort(_heights(frames))) < _SAME_PLACE_MM).any())


def stacks_of(frames: Sequence[Frame], keep_copies: bool) -> tuple[list[Stack], list[Frame]]:
    """The stacks, and the images that fit none."""
    parts = [part for same in _parallel(frames) for part in grouped(same, lambda frame: bool(frame.position))]
    # A lone image beside a stack is most often the picture that shows where its slices lie.
    strays = [part[0] for part in parts if len(part) == 1] if any(len(part) > 1 for part in parts) else []
    stacks = []
    for part in (part for part in parts if len(part) > 1 or not strays):
        copies = grouped(
            part, lambda f: (f.instance, f.number, f.acquisition, f.position, f.index, keep_copies and f.path.parent)
        )
        placed, guess = _placed([same[0] for same in copies])
        for one in _passes(placed):
            stacks.append(Stack(tuple(one[index] for index in _heights(one).argsort(kind="stable")), guess))
    return stacks, strays


def _parallel(frames: Sequence[Frame]) -> list[list[Frame]]:
    """Slices that differ only by rounding take the pixel size and direction that most of them have."""

    def grid(frame: Frame) -> tuple[float, ...]:
        return (*frame.shape, *frame.pixel_spacing, *frame.orientation)

    stacks: list[list[Frame]] = []
    for same in sorted(grouped(frames, grid), key=len, reverse=True):
        match = next((stack for stack in stacks if np.allclose(grid(same[0]), grid(stack[0]), 0, _ROUNDING)), None)
        if match is None:
            stacks.append(same)
        else:
            match += [replace(f, pixel_spacing=match[0].pixel_spacing, orientation=match[0].orientation) for f in same]
    return stacks


def _placed(frames: list[Frame]) -> tuple[list[Frame], str]:
    """Cone-beam scanners leave the positions out, or give one to all slices. Then other attributes must serve."""
    first = frames[0]
    if first.position and (len(frames) == 1 or np.ptp(_heights(frames)) >= _SAME_PLACE_MM):
        return frames, ""
    pitch, locations = first.pitch or first.thickness, [frame.location for frame in frames]
    is_over_time = first.position and len({frame.acquisition for frame in frames}) > 1
    if None not in locations and len(set(locations)) > 1:
        heights = np.array(locations) - np.min(np.array(locations))
        means = "their slice locations"
    elif len(frames) == 1:
        return [replace(first, position=(0, 0, 0))], "The slice has no position, so it was put at the origin."
    elif pitch and not is_over_time and (order := _order(frames)) is not None:
        heights = order * pitch
        means = f"their numbers, {pitch:g} mm apart and from the feet up"
    else:
        return frames, "" if first.position else "The slices have no positions."
    positions = np.outer(heights, axes_of(first)[:, 0]) + (first.position or (0, 0, 0))
    note = f"The slices have no positions of their own, so they were placed by {means}. Check left and right."
    return [replace(frame, position=tuple(at)) for frame, at in zip(frames, positions.tolist())], note


def _order(frames: Sequence[Frame]) -> np.ndarray | None:
    """Each slice's place in its stack, by its frame or instance number."""
    if any(frame.index for frame in frames):
        return np.array([frame.index for frame in frames])
    numbers = [frame.number for frame in frames if frame.number is not None]
    if len(numbers) < len(frames) or len(set(numbers)) == 1:
        return None
    return np.subtract(numbers, min(numbers)) / np.diff(np.unique(numbers)).min()


def _passes(frames: list[Frame]) -> list[list[Frame]]:
    """One series may pass over the same place twice. Its passes are told apart where the files allow it."""
    if not repeats(frames):
        return [frames]
    for key in _PASSES:
        parts = grouped(frames, key)
        if all(len(part) > 1 and not repeats(part) for part in parts):
            return parts
    return [frames]
