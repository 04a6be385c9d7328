"""The HTML report, as text and in a browser."""

import base64
import io
import re
import shutil
import subprocess
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import ctmar
from commands import correct
from ctmar.phantom import make_phantom
from ctmar.report import report_page
from ctmar.report.implants import find_implants, worst_slices
from dicom_samples import PATIENT_ID, make_series, save


@pytest.fixture(scope="module")
def result():
    phantom = make_phantom(size=96)
    return ctmar.correct(phantom.corrupted, phantom.spacing, "li", metal=phantom.metal)


def pictures(page):
    return [np.asarray(Image.open(io.BytesIO(base64.b64decode(data)))) for data in re.findall(r'base64,([^"]+)', page)]


def test_the_page_is_complete_and_names_nobody(result, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    images = make_series(result.original)
    save(images, "Smith")
    assert correct("Smith", "Smith-out", "--report", "Smith.html", "--metal-threshold", "2500") == 0
    page = Path("Smith.html").read_text(encoding="utf-8")
    text = re.sub(r'base64,[^"]+', "", page)
    for secret in ("Smith", "Müller", PATIENT_ID, images[0].StudyInstanceUID, "Pelvis", str(tmp_path)):
        assert secret not in text
    for part in ("Before", "After", "Difference", "Attention", "Coronal", "Sagittal", "Implants found", "Time"):
        assert part in text
    assert all(link.startswith("data:") for link in re.findall(r'(?:src|href)="([^"]*)', page))
    assert len(pictures(page)) >= 7 * 6 and not np.array_equal(pictures(page)[0], pictures(page)[2])


def test_the_pictures_do_not_depend_on_the_layout(result):
    parts = ("original", "corrected", "metal", "attention")
    turned = replace(result, **{part: getattr(result, part).transpose(2, 0, 1)[::-1, ::-1] for part in parts})
    page = report_page(turned, (3, 4, 2), np.eye(3)[::-1][:, (2, 0, 1)] * (-1, -1, 1))
    for one, other in zip(pictures(page), pictures(report_page(result, (4, 2, 3))), strict=True):
        np.testing.assert_array_equal(one, other)


def test_implants_and_worst_slices():
    metal, attention = np.zeros((20, 30, 30), bool), np.zeros((20, 30, 30), np.float32)
    metal[2:4, 5:7, 5:7] = metal[3:15, 20:23, 10:14] = metal[18, 1, 1] = True
    attention[[5, 6, 12], 0] = np.array([[0.9], [0.8], [0.5]])
    implants = find_implants(metal)
    assert [implant.voxels for implant in implants] == [144, 8, 1] and implants[0].box == np.s_[3:15, 20:23, 10:14]
    assert all(metal[implant.inside] for implant in implants)
    assert worst_slices(metal, attention)[:2] == [5, 12] and worst_slices(metal, attention, attention[::-1])[1] == 14


def test_a_small_implant_is_enlarged_with_its_outline_and_uncertainty(result):
    metal, uncertainty = np.zeros_like(result.metal), np.zeros_like(result.attention)
    metal[1, 40:42, 50:54], uncertainty[1, 36:38, 50:54] = True, 300
    page = report_page(replace(result, metal=metal, metal_share=None, uncertainty=uncertainty), (0.4, 2, 2))
    assert "<td>8 × 4 × 0.4</td>" in page and "Piece 1, on slice 1" in page and "<b>0.01 cm³</b>" in page
    doubt = pictures(page)[5]  # The close-up starts at row 29 and column 40.
    assert doubt.shape == (24, 24, 3) and np.array_equal(doubt.min(axis=2) > 180, uncertainty[1, 29:53, 40:64] > 0)
    outline = np.array(re.findall(r"([\d.]+),([\d.]+)", re.search(r'<path d="(.*?)"', page)[1]), float)
    assert (*outline.min(axis=0), *outline.max(axis=0)) == (10, 11, 14, 13)


def test_one_slice_without_metal_and_text_that_looks_like_markup(result):
    plain = ctmar.correct(result.original[0].clip(None, 2000), method="li", metal_threshold=2500)
    page = report_page(replace(plain, weights="<script>alert(1)</script>"))
    assert "No metal was found" in page and "&lt;script" in page and "<script" not in page


def test_a_browser_draws_it(result, tmp_path):
    browser = shutil.which("chromium") or shutil.which("chromium-browser")
    if not browser:
        pytest.skip("Chromium is not installed")
    page, shot = tmp_path / "report.html", tmp_path / "shot.png"
    page.write_text(report_page(result), encoding="utf-8")
    options = ["--headless", "--no-sandbox", "--disable-background-networking", "--host-resolver-rules=MAP * ~NOTFOUND"]
    options += [f"--user-data-dir={tmp_path / 'profile'}", f"--screenshot={shot}", "--window-size=1200,900"]
    subprocess.run([browser, *options, page.as_uri()], check=True, capture_output=True, timeout=120)
    red, green, blue = np.asarray(Image.open(shot).convert("RGB"), int)[350:].transpose(2, 0, 1)
    tissue = (red == green) & (green == blue) & (red > 60)
    assert tissue[:, :600].mean() > 0.1 and (np.abs(red - blue)[:, 600:] > 40).mean() > 0.02
