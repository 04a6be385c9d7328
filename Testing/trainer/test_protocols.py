import re
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from scipy import linalg, ndimage
from torchmetrics.functional.image import structural_similarity_index_measure
from torchmetrics.image import fid

from training.__main__ import main
from training.data.datasets import Sample, open_dataset
from training.evaluation import report
from training.evaluation.aapm import AAPMProtocol
from training.evaluation.methods import open_method
from training.evaluation.protocols import GraphMARProtocol, MARMambaProtocol
from training.fitting import perceptual
from training_data import streaked

TEST_MASKS = [254, 890, 451, 53, 112, 35, 881, 2061, 118, 124]


@pytest.fixture
def pairs(tmp_path):
    """Two cases, and the outputs of methods that leave a half and a quarter of the error."""
    for name, pixels in (("a", 20), ("b", 100)):
        corrupted, clean, metal = streaked(64, pixels)
        np.savez(tmp_path / f"{name}.npz", corrupted=corrupted, clean=clean, metal=metal)
        for folder, share in (("half", 0.5), ("quarter", 0.25)):
            (tmp_path / folder).mkdir(exist_ok=True)
            np.save(tmp_path / folder / f"{name}.npy", clean + share * (corrupted - clean))
    return tmp_path


def rows_of(table):
    cells = [[cell.strip() for cell in line.split("|")[1:-1]] for line in table.splitlines()[2:]]
    return {row[0]: row[1:] for row in cells}


def test_graphmars_protocol_averages_two_windows():
    flat = np.zeros((40, 40))
    expected = (20 * np.log10(4096 / 10) + 20 * np.log10(500 / 10)) / 2
    assert GraphMARProtocol().measure(flat + 10, flat)["PSNR"] == pytest.approx(expected)
    # The oracle pads where the protocol crops, so the error is kept away from the border.
    clean = np.random.default_rng(0).normal(0, 150, (64, 64))
    output = clean + np.pad(np.random.default_rng(1).normal(0, 80, (40, 40)), 12)
    maps = []
    for low, high in ((-1024, 3072), (-200, 300)):
        images = (torch.from_numpy(hu.clip(low, high) - low)[None, None] for hu in (output, clean))
        maps.append(structural_similarity_index_measure(*images, data_range=high - low, return_full_image=True)[1])
    expected = 100 * float(torch.cat(maps)[..., 5:-5, 5:-5].mean())
    assert GraphMARProtocol().measure(output, clean)["SSIM %"] == pytest.approx(expected, abs=1e-3)


def test_marmambas_protocol_scores_grey_levels_and_zeroes_the_metal():
    metal = np.zeros((40, 40), bool)
    metal[:10] = True
    sample, level = Sample("flat", None, np.zeros((40, 40)), metal), 1000 / 0.192 / 255
    scores = MARMambaProtocol(None).score(sample, {"off": sample.clean + 2.3 * level})["off"]
    assert scores["RMSE, with metal"] == 2 and scores["RMSE, without metal"] == pytest.approx(3**0.5)
    assert scores["PSNR, with metal"] == pytest.approx(20 * np.log10(255 / 2) + 1.32, abs=0.005)


def test_size_groups_are_the_papers():
    def members(protocol):
        return [set(np.flatnonzero(chosen)) for chosen in protocol.groups(TEST_MASKS).values()]

    assert members(MARMambaProtocol(None)) == [{1, 6, 7}, {0, 2}, {4, 8, 9}, {3, 5}]
    assert members(GraphMARProtocol()) == [{3, 5}, {4, 8}, {9, 0}, {2, 6}, {1, 7}]


def test_the_normalised_gain_gives_the_papers_table_iv():
    assert report.normalised_gain(39.44, 37.35, 26.94, 50) == pytest.approx(9.1, abs=0.05)
    assert report.normalised_gain(98.83, 97.99, 92.63, 100) == pytest.approx(11.4, abs=0.05)


def test_the_authors_checkpoint_scores_as_in_its_paper(shared):
    entries = [e for e in open_dataset(shared / "data/paired", "test") if e.name.endswith(("299_m05", "299_m07"))]
    method = open_method(str(shared / "data/reference/MARMamba_ckpt"), "cpu", bare=True)
    rows = rows_of(report.evaluate(entries, {"authors": method}, MARMambaProtocol(None)))
    for group, published, deviation in (("large", 47.60, 1.65), ("tiny", 52.03, 0.95)):
        found = float(rows[f"PSNR, without metal, {group} (n = 1)"][1].split()[0])
        assert found == pytest.approx(published, abs=2 * deviation)


def test_folders_of_outputs_get_a_table_gains_and_a_sheet(pairs):
    half, quarter, table, sheet = (str(pairs / name) for name in ("half", "quarter", "table.md", "sheet.png"))
    options = ["--protocol=graphmar", "--baseline", half, "--table", table, "--sheet", sheet]
    main(["evaluate", str(pairs), half, quarter, "li", *options])
    cells = rows_of((pairs / "table.md").read_text(encoding="utf-8"))["PSNR, without metal, all (n = 2)"]
    before, halved, quartered, _ = (float(cell.split()[0]) for cell in cells)
    assert halved - before == pytest.approx(6, abs=0.5)
    gain = float(re.search(r"gain (.*)%", cells[2])[1])
    assert gain == pytest.approx(100 * (quartered - halved) / (50 - before), abs=0.1)
    assert (pairs / "sheet.png").stat().st_size > 10_000


@pytest.mark.parametrize(
    ("output", "cause"),
    [
        (None, "no output"),
        (np.zeros((3, 3)), "shape"),
        (np.full((64, 64), np.nan), "finite"),
        (np.eye(64), "not in HU"),
    ],
)
def test_an_unusable_output_is_named(pairs, output, cause):
    (pairs / "half/b.npy").unlink()
    if output is not None:
        np.save(pairs / "half/b.npy", output)
    with pytest.raises(SystemExit, match=cause):
        main(["evaluate", str(pairs), str(pairs / "half"), "--protocol=graphmar"])


def test_lpips_is_reported_or_stops_the_evaluation(pairs, monkeypatch, capsys):
    class Darkest(torch.nn.Module):
        """A stand-in, which shows the range that the library is given."""

        def forward(self, first, second):
            return second.min()

    command = ["evaluate", str(pairs), str(pairs / "half"), "--protocol=marmamba", "--device=cpu"]
    monkeypatch.setitem(sys.modules, "lpips", None)
    with pytest.raises(SystemExit, match="LPIPS needs a pretrained"):
        main(command)
    main([*command, "--no-lpips"])
    assert "LPIPS" not in capsys.readouterr().out
    monkeypatch.setitem(sys.modules, "lpips", SimpleNamespace(LPIPS=lambda **options: Darkest()))
    main(command)
    perceptual.lpips_network.cache_clear()
    assert rows_of(capsys.readouterr().out)["LPIPS, with metal, all (n = 2)"][1].startswith("-1.0000")


def test_fid_compares_slices_with_metal_to_those_without(tmp_path, monkeypatch, capsys):
    class Features(torch.nn.Module):
        """A stand-in for Inception: the library's statistics run, and its pretrained network does not."""

        num_features = 2

        def forward(self, pictures):
            return pictures[:, 0, 16, [15, 17]].double()

    slices = [streaked(32, seed=seed) for seed in range(8)]
    corrupted, clean = (np.stack([arrays[part] for arrays in slices]) for part in (0, 1))
    for name, hu in (("scans", [*corrupted, clean[0]]), ("perfect", [*clean, clean[0]]), ("clean", clean)):
        (tmp_path / name).mkdir()
        np.savez(tmp_path / name / "volume.npz", hu=hu, spacing=(10, 1, 1))
    command = ["evaluate", *(str(tmp_path / name) for name in ("scans", "perfect")), "--protocol=fid"]
    command += ["--reference", str(tmp_path / "clean"), "--device=cpu"]
    monkeypatch.setattr(fid, "_TORCH_FIDELITY_AVAILABLE", False)
    with pytest.raises(SystemExit, match="FID needs a pretrained"):
        main(command)

    metric = fid.FrechetInceptionDistance
    monkeypatch.setattr(fid, "FrechetInceptionDistance", lambda feature, **options: metric(Features(), **options))
    main(command)
    first, second = (np.rint((hu[:, 16, [15, 17]].clip(-200, 300) + 200.0) * 0.51).T for hu in (corrupted, clean))
    spread = np.cov(first) + np.cov(second) - 2 * linalg.sqrtm(np.cov(first) @ np.cov(second)).real
    expected = ((first.mean(1) - second.mean(1)) ** 2).sum() + np.trace(spread)
    found = rows_of(capsys.readouterr().out)["FID, -200 to 300 HU (n = 8 against 8)"]
    assert [float(cell) for cell in found] == pytest.approx([expected, 0], abs=0.02)


def test_aapm_scores_run_from_the_truth_through_nmar_to_the_input():
    sample = Sample("disc", *streaked(128, 40))
    outputs = {
        name: np.where(sample.metal, 5000, hu)
        for name, hu in {
            "truth": sample.clean,
            "nmar": sample.clean + 0.3 * (sample.corrupted - sample.clean),
            "input": sample.corrupted,
            "blurred": ndimage.gaussian_filter(sample.clean, 0.75),
        }.items()
    }
    scores = AAPMProtocol(lambda _: outputs["nmar"]).score(sample, outputs | {"no metal": sample.clean})
    assert scores["truth"]["Score, mean"] == pytest.approx(0, abs=1e-4)
    for row in ("CT number", "streaks", "overall integrity"):
        assert [scores[name][f"Score, {row}"] for name in ("nmar", "input")] == pytest.approx([2, 4])
    assert scores["input"]["RMSE, HU"] == pytest.approx(120 / 2**0.5, rel=0.02)
    assert scores["input"]["Streak amplitude, HU"] == pytest.approx(240, rel=0.02)
    assert scores["truth"]["Noise, HU"] == pytest.approx(10, rel=0.15) and scores["input"]["Score, noise"] == 4
    assert scores["blurred"]["Score, sharpness"] == pytest.approx(3)
    assert scores["input"]["Bone Dice"] < 1 and scores["no metal"]["Score, metal"] == 4
