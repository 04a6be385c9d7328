"""Running the outline network around the proposed places, and following what it finds into the next slices."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import torch

from ctmar.filters import pad_to_multiple
from ctmar.metal.gaps import with_gaps_closed
from ctmar.metal.proposals import FAINT_HU, PROPOSED_HU, boxes_around
from ctmar.metal.trace import SATURATED_SHARE
from ctmar.metal.walls import with_walls
from ctmar.networks.inputs import HU_RANGE, as_slices
from ctmar.networks.scalings import outline_channels
from ctmar.networks.weights import shipped_model
from ctmar.threads import side_by_side
from ctmar.volume.field import Box, find_padding

_CPU = torch.device("cpu")  # So that every device corrects around the same outline.
_MOST_GROWTHS = 4
_BORDER = 6
_FOLLOW_MM = 10.0  # Slices further apart say nothing about each other.
# Added to the logits of share and kind: a broken or missed implant misleads more than kept bloom or iodine does.
_GENEROSITY = (0.5, 1.0)


class Sighting(NamedTuple):
    """What the network sees in one box of a slice."""

    box: Box
    share: np.ndarray
    """How much of each pixel a dense object fills."""
    evidence: np.ndarray
    """From 1 if that object is surely metal to -1 if it is surely bone, enamel or contrast agent."""

    @property
    def metal(self) -> np.ndarray:
        return (self.share >= 0.5) & (self.evidence > 0)


def examine(hu: np.ndarray, peaks: np.ndarray, proposed: list[int], slice_mm: float) -> dict[int, list[Sighting]]:
    """The sightings in the proposed slices, and in those where an implant goes on too faintly to be proposed."""
    seen: dict[int, list[Sighting]] = {}
    steps = (-1, 1) if slice_mm <= _FOLLOW_MM else ()

    def look(index: int) -> list[Sighting]:
        places = hu[index] >= PROPOSED_HU
        for sighting in (*seen.get(index - 1, ()), *seen.get(index + 1, ())):
            places[sighting.box] |= sighting.metal & (hu[index][sighting.box] >= FAINT_HU)
        return _in_slice(hu[index], float(peaks[index]), places)

    while proposed:
        seen.update(zip(proposed, list(side_by_side(look, proposed))))
        with_metal = [index for index in proposed if any(sighting.metal.any() for sighting in seen[index])]
        beside = {index + step for index in with_metal for step in steps} - seen.keys()
        proposed = sorted(index for index in beside if 0 <= index < len(hu) and peaks[index] >= FAINT_HU)
    return seen


def _in_slice(hu: np.ndarray, peak: float, places: np.ndarray) -> list[Sighting]:
    """A box grows while metal reaches its border, as a faint wire does that leaves a bright device."""
    padding, known = find_padding(hu), {}
    for _ in range(_MOST_GROWTHS):
        sightings, grew = [], False
        for box in boxes_around(places):
            corners = tuple((span.start, span.stop) for span in box)
            if corners not in known:
                known[corners] = _sighting(hu, padding, peak, box)
                leaving = known[corners].metal
                leaving[_BORDER:-_BORDER, _BORDER:-_BORDER] = False
                places[box] |= leaving
                grew |= bool(leaving.any())
            sightings.append(known[corners])
        if not grew:
            break
    return sightings


@torch.inference_mode()
def _sighting(hu: np.ndarray, padding: np.ndarray, peak: float, box: Box) -> Sighting:
    network, (height, width) = shipped_model("outline", _CPU).network, hu[box].shape
    image = pad_to_multiple(as_slices(hu[box][None], padding[box][None], _CPU), network.multiple)
    channels = outline_channels(image, image / min(peak, HU_RANGE[1]))
    # Where the network is unsure, its answer depends on which way the implant lies. A second view steadies it.
    direct, mirrored = (
        network(view.contiguous(memory_format=torch.channels_last)) for view in (channels, _mirrored(channels))
    )
    logits = (direct + _mirrored(mirrored))[0, :, :height, :width] / 2
    share, kind = torch.sigmoid(logits + torch.tensor(_GENEROSITY).view(2, 1, 1)).numpy()
    values = image[0, 0, :height, :width].numpy()
    share = with_gaps_closed(with_walls(share, values), values >= SATURATED_SHARE * peak)
    # Half precision, since a cone-beam scan may be bright all over for hundreds of slices.
    return Sighting(box, share.astype(np.float16), (2 * kind - 1).astype(np.float16))


def _mirrored(images: torch.Tensor) -> torch.Tensor:
    """In the rising diagonal, so that up, down, left and right all change."""
    return images.flip(2, 3).transpose(2, 3)
