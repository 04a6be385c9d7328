"""`ctmar batch`, on a small cohort with good and bad scans."""

import csv
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import SimpleITK as sitk

import ctmar
from commands import folder, voxels
from ctmar.commands.cli import main
from ctmar.files import job, read_scan
from ctmar.phantom import make_phantom
from dicom_samples import PATIENT_ID, make_series, save

STATUSES = {
    "./=sum(1).nrrd": "corrected",
    "a/series-2": "corrected",
    "a/series-3": "skipped",
    "bad/series-2": "failed",
    "copy/series-2": "corrected",
    "cut.nii": "failed",
    "nested/Hüfte.nii.gz": "corrected",
    "plain.mhd": "no metal",
}


@pytest.fixture(scope="module")
def hu():
    return make_phantom(size=128).corrupted[:2]


@pytest.fixture(autouse=True)
def cohort(hu, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("in/nested").mkdir(parents=True)
    for name in ("=sum(1).nrrd", "nested/scan.nii.gz", "cut.nii"):
        sitk.WriteImage(sitk.GetImageFromArray(hu), f"in/{name}")
    Path("in/nested/scan.nii.gz").rename("in/nested/Hüfte.nii.gz")
    sitk.WriteImage(sitk.GetImageFromArray(np.where(hu > 1400, 0, hu)), "in/plain.mhd")
    os.truncate("in/cut.nii", 9000)
    save(make_series(hu), "in/a")
    shutil.copytree("in/a", "in/copy")
    save(make_series(hu, Modality="MR", SeriesNumber=3), "in/a")
    images = make_series(hu)
    os.truncate(save(images, "in/bad")[0].rename(f"in/bad/{images[0].SOPInstanceUID}"), 9000)
    Path("in/notes.txt").write_text("Cohort")


def batch(*options, output="out"):
    return main(["batch", "in", output, "--method", "li", *options])


def summary(output="out"):
    with open(f"{output}/summary.csv", encoding="utf-8", newline="") as file:
        return {row["input"]: row for row in csv.DictReader(file)}


def statuses(output="out"):
    return {name: row["status"] for name, row in summary(output).items()}


@pytest.fixture
def runs(monkeypatch):
    """The outputs of the jobs that were started. `stop_at` interrupts one."""

    class Runs(list):
        stop_at = None

    started, run = Runs(), job.Job.run

    def counted(self, *arguments):
        started.append(self.output)
        if len(started) == started.stop_at:
            raise KeyboardInterrupt
        return run(self, *arguments)

    monkeypatch.setattr(job.Job, "run", counted)
    return started


def test_every_scan_is_tried_and_summarised(hu, tmp_path):
    before = folder()
    assert batch("--labels", "--report") == 1
    assert statuses() == STATUSES and before.items() <= folder().items()
    for row in summary().values():
        if row["status"] == "corrected":
            scan = read_scan(Path("out", row["output"]))
            np.testing.assert_array_equal(scan.voxels, ctmar.correct(hu, scan.spacing_zyx, "li").corrected)
            assert row["metal_slices"] == row["slices"] == "2"
    assert voxels("out/a/series-2.labels.nrrd").max() == 3 and Path("out/plain.report.html").exists()
    assert summary()["cut.nii"]["message"].startswith("cut.nii is incomplete")
    for name in ("summary.csv", ".ctmar-journal.jsonl"):
        text = Path("out", name).read_text(encoding="utf-8")
        assert not any(secret in text for secret in (str(tmp_path), PATIENT_ID, "Müller", "1.2.826"))


def test_it_resumes_and_retries(runs, hu):
    runs.stop_at = 4
    assert batch() == 130
    assert statuses()["a/series-2"] == "corrected" and statuses()["plain.mhd"] == "waiting"
    done, runs.stop_at = runs[:2], None
    with open("out/.ctmar-journal.jsonl", "a") as file:
        file.write('\n{"input": "cut sh')
    runs.clear()
    assert batch() == 1
    assert statuses() == STATUSES and not set(done) & set(runs) and runs[-1].parent.name == "copy"
    shutil.rmtree("in/bad")
    sitk.WriteImage(sitk.GetImageFromArray(hu), "in/cut.nii")
    os.remove("out/plain.mhd")
    runs.clear()
    assert batch() == 0
    assert [path.name for path in runs] == ["cut.nii", "plain.mhd"]


def test_other_settings_replace_outputs_only_on_request(runs):
    batch()
    earlier = Path("out/nested/Hüfte.nii.gz").read_bytes()
    assert batch("--metal-threshold", "2000") == 1
    assert "--overwrite" in summary()["plain.mhd"]["message"]
    assert Path("out/nested/Hüfte.nii.gz").read_bytes() == earlier
    runs.stop_at = len(runs) + 2
    assert batch("--metal-threshold", "2000", "--overwrite") == 130
    batch("--metal-threshold", "2000")
    assert statuses() == STATUSES and Path("out/nested/Hüfte.nii.gz").read_bytes() != earlier


def test_the_users_files_are_safe():
    Path("out").mkdir()
    Path("out/summary.csv").write_text("mine")
    Path("out/plain.mhd").write_text("mine")
    before = folder()
    assert batch() == batch("--overwrite", output="in") == batch("--overwrite", output=".") == 1
    assert folder() == before
    os.remove("out/summary.csv")
    for _ in range(2):
        batch()
        assert statuses()["plain.mhd"] == "failed" and Path("out/plain.mhd").read_text() == "mine"


def test_one_format_and_an_output_inside_the_input():
    shutil.copy("in/=sum(1).nrrd", "in/plain.nrrd")
    for _ in range(2):
        batch("--format", "nii.gz", output="in/out")
        assert statuses("in/out") == {**STATUSES, "plain.nrrd": "failed"}
    assert voxels("in/out/a/series-2.nii.gz").shape == (2, 128, 128)


def test_a_closed_folder_and_an_unforeseen_error_stop_nothing_else(monkeypatch):
    scandir, read_scan = os.scandir, job.read_scan

    def closed(path="."):
        if str(path).endswith(os.path.join("in", "copy")):
            raise PermissionError(13, "Permission denied", path)
        return scandir(path)

    monkeypatch.setattr(os, "scandir", closed)
    monkeypatch.setattr(
        job, "read_scan", lambda path, series: {}[PATIENT_ID] if path.suffix == ".mhd" else read_scan(path)
    )
    assert batch() == 1
    assert (
        statuses()["copy"] == statuses()["plain.mhd"] == "failed" and statuses()["nested/Hüfte.nii.gz"] == "corrected"
    )
    assert "KeyError" in summary()["plain.mhd"]["message"] and PATIENT_ID not in str(summary())


def test_a_cluster_gives_the_same_outputs(runs):
    distributed = pytest.importorskip("distributed")
    batch(output="here")
    runs.clear()
    options = {"n_workers": 1, "threads_per_worker": 2, "host": "127.0.0.1", "dashboard_address": None}
    with distributed.LocalCluster(**options) as cluster:
        assert batch("--cluster", cluster.scheduler_address) == 1
    assert runs == []
    assert statuses() == STATUSES
    for row in summary().values():
        if row["output"]:
            np.testing.assert_array_equal(*(read_scan(Path(top, row["output"])).voxels for top in ("here", "out")))
