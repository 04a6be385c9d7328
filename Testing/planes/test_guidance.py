"""Guidance on streaks made by scikit-image, which shares no code with the projector or the simulator."""

import numpy as np
import pytest
import torch
from skimage.transform import iradon, radon

from ctmar.filters import shrink
from ctmar.planes import guidance
from ctmar.planes.guidance import guides, li_change, nmar_change
from ctmar.planes.remending import remended_guides


def disc(row, column, radius):
    y, x = np.indices((129, 129))
    return np.hypot(y - row, x - column) <= radius


def streaked(bone_hu):
    """A water disc with two rods and a bone: the slice, its metal, and the truth."""
    metal = disc(64, 40, 4) | disc(64, 88, 4)
    clean = np.where(disc(64, 64, 58), 0.0, -1000) + bone_hu * disc(90, 60, 9)
    degrees = np.arange(360) / 2
    hu = clean + iradon(-250 * radon(metal.astype(float), degrees) ** 2, degrees)
    return np.where(metal, 3071, hu), metal, clean


def error_after(change, bone_hu):
    hu, metal, clean = streaked(bone_hu)
    added = change(torch.from_numpy(hu).float()[None, None], torch.from_numpy(metal)[None, None])[0, 0].numpy()
    region = disc(64, 64, 52) & ~disc(64, 40, 8) & ~disc(64, 88, 8)
    return np.std((hu + added - clean)[region]) / np.std((hu - clean)[region])


@pytest.mark.parametrize("change", [li_change, nmar_change, lambda *slices: guides(*slices).hardening])
def test_the_dark_band_between_two_rods_goes(change):
    assert error_after(change, 0) < 0.35


def test_nmar_beats_li_when_the_trace_crosses_bone():
    assert error_after(nmar_change, 1500) < 0.7 * error_after(li_change, 1500)


def test_the_guides_hold_the_classical_methods_and_batches_do_not_mix():
    hu, metal, _ = streaked(800)
    slices, masks = (
        torch.from_numpy(np.stack([hu, hu.T])).float()[:, None],
        torch.from_numpy(np.stack([metal, metal.T]))[:, None],
    )
    together, alone = guides(slices, masks), guides(slices[1:], masks[1:])
    torch.testing.assert_close(torch.cat(together, 1)[1:], torch.cat(alone, 1), atol=0.05, rtol=1e-4)
    torch.testing.assert_close(together.rough * ~masks, li_change(slices, masks) * ~masks, atol=0.05, rtol=1e-4)
    torch.testing.assert_close(together.mended * ~masks, nmar_change(slices, masks) * ~masks, atol=0.05, rtol=1e-4)
    assert together.coverage[masks].min() == pytest.approx(1) and together.coverage[0, 0, 0, 0] < 0.2


def test_mending_again_gives_back_the_bone_that_the_first_pass_knows():
    truth = shrink(torch.from_numpy(streaked(1500)[2]).float()[None, None], 2)

    def remended(hu, metal):
        return remended_guides(hu, metal, metal, lambda *halved: (truth, 0 * truth)).mended

    assert error_after(remended, 1500) < 0.7 * error_after(nmar_change, 1500)


def test_a_slice_wider_than_the_grid_is_mended_as_well(monkeypatch):
    def at_twice_the_size(hu, metal):
        doubled = (image.repeat_interleave(2, 2).repeat_interleave(2, 3) for image in (hu, metal))
        return shrink(nmar_change(*doubled), 2)

    monkeypatch.setattr(guidance, "WIDEST_GRID", 129)
    assert error_after(at_twice_the_size, 0) < 0.35
