"""The shipped weights on the phantom, whose physics shares no code with the simulator that trained them.

Each limit is about 10% above what was measured. Tighten them when the weights improve.
"""

import numpy as np
import pytest
from scipy import ndimage

import ctmar
from ctmar.commands.demo import error_hu
from ctmar.phantom import make_phantom

LIMITS = {
    "graphmar": {"error": 19, "nearby": 81, "outline": 5.6, "attention": 6.2, "uncertainty": 4, "understated": 5.5},
    "marmamba": {"error": 22.8, "nearby": 96, "attention": 6.6, "uncertainty": 5.4, "understated": 3.1},
    "nmar": {"error": 47.2},
}


@pytest.fixture(scope="module")
def phantom():
    return make_phantom(size=256)


def measure(phantom, result):
    def local(values):
        return ndimage.gaussian_filter(np.abs(values) * tissue, (0, 2, 2))[tissue]

    distance = np.stack([ndimage.distance_transform_edt(~metal) * metal.any() for metal in phantom.metal])
    tissue, clean = (phantom.clean > -500) & (distance > 1.5), phantom.clean.astype(float)
    error, artifact = result.corrected - clean, phantom.corrupted - clean
    figures = {
        "error": error_hu(phantom, result.corrected),
        "nearby": np.sqrt(np.mean(error[tissue & (distance < 8)] ** 2)),
        "outline": 100 * (result.metal ^ phantom.metal).sum() / (result.metal.sum() + phantom.metal.sum()),
        "attention": np.abs(local(200 * result.attention) - local(artifact).clip(None, 200)).mean(),
    }
    if result.uncertainty is not None:
        figures["uncertainty"] = np.abs(local(result.uncertainty) - local(error)).mean()
        figures["understated"] = 100 * np.mean((np.abs(error) > 2 * result.uncertainty)[tissue & (distance < 20)])
    return figures


@pytest.mark.parametrize("method", LIMITS)
def test_nothing_has_got_a_tenth_worse(phantom, method):
    figures = measure(phantom, ctmar.correct(phantom.corrupted, phantom.spacing, method))
    assert {name: figures[name] for name, limit in LIMITS[method].items() if figures[name] > limit} == {}
