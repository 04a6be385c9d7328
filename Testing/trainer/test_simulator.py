import dataclasses
import json
import os

import numpy as np
import pytest
import torch
from scipy import ndimage

import ctmar
from training.data.cases import read_case, simulate_folder, write_case
from training.data.workers import in_workers
from training.simulator import spectra
from training.simulator.anatomy import Anatomy, read_sources
from training.simulator.chance import Chance
from training.simulator.fan import Fan, Paths
from training.simulator.physics import Beam
from training.simulator.scenes import SCENES, WITHOUT_METAL, Implant
from training.simulator.sections import cut
from training.simulator.shapes import bar, disc
from training.simulator.slices import simulate
from training_data import SMALL


@pytest.mark.parametrize("shift", [0, 0.25])
def test_fan_beam_round_trip_returns_the_image(shift):
    image = ndimage.gaussian_filter(np.pad(np.full((14, 22), 100, np.float32), ((10, 40), (30, 12))), 2)
    fan = Fan(64, 240, 70.0, 0.8, shift)
    rays = fan.rays(torch.arange(240)[:, None], fan.positions[None])
    sinogram = Paths(torch.from_numpy(image)[None], 1.0, 180).along(*rays)[0]
    assert np.abs(fan.reconstruct(sinogram) - image).max() < 4
    assert sinogram[~fan.shadow(-15, 9, 22)].max() < 1


def test_attenuation_matches_published_values():
    # NIST, in cm2/g at 70 keV.
    assert spectra.at_reference("water") == pytest.approx(0.01929, rel=0.01)
    assert spectra.at_reference("bone") == pytest.approx(0.02570 * 1.92, rel=0.02)


def test_stored_spectra_are_those_of_the_libraries():
    stored, fresh = json.loads(spectra.TABLES.read_text()), spectra.compute_tables()
    for kind, table in fresh.items():
        np.testing.assert_allclose([stored[kind][name] for name in table], list(table.values()), rtol=0.01, atol=1e-5)


def test_the_water_correction_is_exact_for_water_and_falls_short_for_metal():
    beam = Beam(spectra.spectrum(120, 4, False))
    depths = beam.as_water(beam.transmit(["water", "titanium"], torch.tensor([[200.0, 0], [200, 10], [200, 20]])))
    assert float(depths[0]) == pytest.approx(200, abs=0.1)
    assert 0 < depths[2] - depths[1] < 0.9 * (depths[1] - depths[0])


@pytest.fixture(scope="module")
def sources(clean):
    return read_sources(clean)


@pytest.mark.parametrize("scene", SCENES)
def test_each_scene_is_seeded_and_holds_metal_or_what_looks_like_it(sources, scene):
    settings = dataclasses.replace(SMALL, scenes={scene: 1}, faint=0, rough_masks=0)
    first, again = (simulate(sources, settings, Chance(3)) for _ in range(2))
    np.testing.assert_array_equal(first.corrupted, again.corrupted)
    if SCENES[scene] in WITHOUT_METAL:
        assert not first.outline.any() and first.corrupted.max() >= 1900
    else:
        assert first.corrupted[first.metal].max() >= 1400
        assert 0.2 < np.abs(first.corrupted - first.clean)[~first.metal].mean() < 1000


def outline_of(shape, centre, angle=0.0):
    anatomy = Anatomy(np.zeros((64, 64), np.float32), 0.8, np.zeros((4, 4)), 1.0, np.ones((64, 64), bool))
    whole = dataclasses.replace(SMALL, partial_volume=0)
    return cut(Implant(shape, np.array(centre), angle, "steel"), anatomy, whole, Chance(0)).outline(anatomy)


def test_an_outline_has_the_implants_area_and_place():
    outline = outline_of(disc(6), (3.3, -7.1))
    assert outline.sum() * 0.8**2 == pytest.approx(np.pi * 36, rel=0.02)
    np.testing.assert_allclose((np.array(ndimage.center_of_mass(outline)) - 31.5) * 0.8, (3.3, -7.1), atol=0.03)


@pytest.mark.parametrize("angle", [0, 0.3, 0.785, 1.2])
def test_a_wire_thinner_than_a_pixel_is_outlined_in_one_piece(angle):
    wire = outline_of(bar(30, 0.35), (0.1, 0.2), angle) >= 0.5
    assert ndimage.label(wire, np.ones((3, 3)))[1] == 1 and 25 < wire.sum() < 90


def test_a_case_is_read_as_it_was_written(sources, tmp_path):
    pair = simulate(sources, SMALL, Chance(1))
    write_case(pair, tmp_path / "case.npy")
    read = read_case(tmp_path / "case.npy")
    for name, tolerance in {"corrupted": 0, "clean": 2, "metal": 0, "field": 0, "outline": 0.002, "agent": 0}.items():
        np.testing.assert_allclose(getattr(read, name) * 1.0, getattr(pair, name) * 1.0, atol=tolerance, rtol=1e-3)


def test_a_used_folder_takes_only_more_of_the_same_cases(clean, tmp_path):
    for count in (1, 2):
        simulate_folder(clean, tmp_path / "cases", count, SMALL)
    assert len(list(tmp_path.glob("cases/*.npy"))) == 2
    (tmp_path / "other").mkdir()
    np.savez(tmp_path / "other/scan.npz", hu=np.load(clean / "phantom.npz")["hu"][:2], spacing=(1, 3, 3))
    for source, seed in ((clean, 1), (tmp_path / "other", 0)):
        with pytest.raises(ctmar.MarError, match="Choose a new folder"):
            simulate_folder(source, tmp_path / "cases", 3, SMALL, seed)


def test_a_killed_worker_is_an_error_and_not_a_hang():
    with pytest.raises(ctmar.MarError, match="worker was killed"):
        list(in_workers(os._exit, [1], 1))
