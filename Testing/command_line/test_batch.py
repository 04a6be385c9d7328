"""`ctmar batch`, on a small cohort with good and bad scans."""

import csv
import os
import re
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import SimpleITK as sitk

import ctmar
from commands import folder, voxels
from ctmar.commands.batch.journal import sole_journal
from ctmar.commands.cli import main
from ctmar.files import job, read_scan
from ctmar.files.search import find_scans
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
    "more.zip": "skipped",
    "plain.mhd": "no metal",
    "stack/*.tif": "skipped",
}


@pytest.fixture(scope="module")
def hu():
    return make_phantom(size=96).corrupted[:2]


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
    Path("in/stack").mkdir()
    for name in ("more.zip", *(f"stack/{number}.tif" for number in range(12))):
        Path("in", name).write_text("Not read")


def batch(*options, output="out"):
    return main(["batch", "in", output, "--method", "li", "--metal-threshold", "2500", *options])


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
            np.testing.assert_array_equal(
                scan.voxels, ctmar.correct(hu, scan.spacing_zyx, "li", metal_threshold=2500).corrected
            )
            assert row["metal_slices"] == row["slices"] == "2"
    assert voxels("out/a/series-2.labels.nrrd").max() == 3 and Path("out/plain.report.html").exists()
    assert summary()["cut.nii"]["message"].startswith("cut.nii is incomplete")
    for name in ("summary.csv", "index.html", ".ctmar-journal.jsonl"):
        text = Path("out", name).read_text(encoding="utf-8")
        assert not any(secret in text for secret in (str(tmp_path), PATIENT_ID, "Müller", "1.2.826"))


def test_a_search_may_count_copies_once_and_take_more_kinds_of_file():
    Path("in/arrays.npz").touch()
    found = [scan for scan in find_scans(Path("in"), keep_copies=False, more_suffixes=[".npz"]) if not scan.problem]
    assert sum(bool(scan.series) for scan in found) == 2 and "arrays.npz" in [scan.name for scan in found]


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


def only(*names):
    """Shrinks the cohort."""
    for path in set(Path("in").iterdir()) - {Path("in", name) for name in names}:
        shutil.rmtree(path) if path.is_dir() else path.unlink()


def test_more_outputs_are_added_and_edited_ones_stay(runs):
    only("a", "=sum(1).nrrd")
    assert batch("--labels") == 0
    for path in ("out/=sum(1).labels.nrrd", "out/=sum(1).nrrd", "out/a/series-2/CT00001.dcm"):
        Path(path).write_text("edited")
    before = {path: content for path, content in folder().items() if "sum(1)" in path.name or "a" in path.parts}
    runs.stop_at = len(runs) + 2
    assert batch("--labels", "--report", "--segments", "--models") == 130
    assert batch("--labels", "--report", "--segments", "--models") == 0
    added = {"=sum(1).report.html", "=sum(1).seg.nrrd", "=sum(1).models/bone.stl", "a/series-2.seg.dcm"}
    assert {Path("out", name) for name in added} < set(folder()) and summary()["a/series-2"]["message"].count(
        "earlier"
    ) == 0
    Path("out/=sum(1).models/bone.stl").write_text("edited")
    os.remove("out/=sum(1).models/metal.stl")
    runs.clear()
    assert batch("--models") == batch() == 0 and len(runs) == 1 and Path("out/=sum(1).models/metal.stl").exists()
    assert batch("--models", "--bone-threshold", "300") == 1 and batch("--report", "--bone-threshold", "300") == 0
    assert before.items() <= folder().items() and Path("out/=sum(1).models/bone.stl").read_text() == "edited"


def test_an_output_that_other_settings_left_behind_is_not_taken_as_done():
    only("=sum(1).nrrd")
    assert batch("--labels") == batch("--overwrite", "--blend", "0.5", "0") == 0
    assert batch("--labels", "--blend", "0.5", "0") == 1 and "labels.nrrd exists" in str(summary())


def test_an_edit_after_an_interrupted_overwrite_stays(runs):
    only("=sum(1).nrrd")
    runs.stop_at = 2
    assert (batch(), batch("--overwrite")) == (0, 130)
    Path("out/=sum(1).nrrd").write_text("edited")
    assert batch() == 1 and Path("out/=sum(1).nrrd").read_text() == "edited"


def test_a_second_batch_on_one_folder_is_refused(capsys):
    only("=sum(1).nrrd")
    Path("out").mkdir()
    with sole_journal(Path("out")):
        before = folder()
        assert batch() == 1 and "Another batch" in capsys.readouterr().err and folder() == before
    assert batch() == 0


def test_a_summary_that_is_open_or_edited_is_left_alone(monkeypatch, capsys):
    only("=sum(1).nrrd")
    batch()
    move, first = Path.replace, Path("out/summary.csv").read_bytes()

    def as_under_excel(source, target):
        if target.name == "summary.csv":
            raise PermissionError(13, "Access is denied")
        return move(source, target)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", as_under_excel)
        assert batch() == 0 and "summary-2.csv" in capsys.readouterr().out
    assert Path("out/summary-2.csv").read_bytes() == first
    Path("out/summary.csv").write_bytes(first + b"my note")
    Path("out/index.html").write_text("mine")
    assert batch() == 0 and Path("out/index-2.html").exists() and not Path("out/summary-3.csv").exists()
    assert Path("out/summary.csv").read_bytes().endswith(b"my note") and Path("out/index.html").read_text() == "mine"


def test_doubtful_scans_come_first_in_the_index(hu, monkeypatch):
    only("=sum(1).nrrd", "cut.nii")
    shutil.copy("in/=sum(1).nrrd", "in/z <b>#1.nrrd")
    correct_region, doubt = job.correct_region, iter((20, 150))

    def with_uncertainty(*arguments, **options):
        result = correct_region(*arguments, **options)
        return replace(result, uncertainty=np.full(hu.shape, next(doubt), "f4"), notes=("Slice 1 is wrong.",))

    monkeypatch.setattr(job, "correct_region", with_uncertainty)
    batch("--report", "--labels")
    sure, doubtful = summary()["./=sum(1).nrrd"], summary()["z <b>#1.nrrd"]
    counts = np.bincount(voxels("out/=sum(1).labels.nrrd").ravel())
    assert float(sure["artifact_cm3"]) == pytest.approx(counts[1:3].sum() / 1000, abs=0.01)
    assert float(doubtful["uncertain_cm3"]) == pytest.approx(counts[:3].sum() / 1000, abs=0.01)
    assert float(sure["uncertain_cm3"]) == 0 and doubtful["message"] == "Slice 1 is wrong."
    page = Path("out/index.html").read_text(encoding="utf-8")
    assert page.index("cut.nii") < page.index("z &lt;b&gt;#1.nrrd") < page.index("=sum(1).nrrd")
    assert re.findall(r'<a href="(.*?)"', page)[0] == "./z%20%3Cb%3E%231.report.html"


def test_a_batch_of_the_first_release_carries_on(runs, monkeypatch):
    shutil.copytree(Path(__file__).with_name("batch_of_0.1.0"), "old")
    monkeypatch.chdir("old")
    for path in Path("in").iterdir():
        os.utime(path, (1_700_000_000, 1_700_000_000))  # As they were then.
    earlier, before = summary(), folder()
    assert batch("--labels") == 1 and [path.name for path in runs] == ["cut.mha"]
    assert earlier["pin.nii.gz"].items() <= summary()["pin.nii.gz"].items()
    assert Path("out/summary-old.csv").read_bytes() == before[Path("out/summary.csv")]
    batch("--report")
    assert statuses() == {"cut.mha": "failed", "pin.nii.gz": "corrected", "plain.nrrd": "no metal"}
    assert Path("out/pin.report.html").exists() and "earlier version" in summary()["pin.nii.gz"]["message"]
    assert all(path.read_bytes() == before[path] for path in before if path.name.startswith(("pin", "plain")))


def test_one_format_and_an_output_inside_the_input():
    shutil.copy("in/=sum(1).nrrd", "in/plain.nrrd")
    for _ in range(2):
        batch("--format", "nii.gz", output="in/out")
        assert statuses("in/out") == {**STATUSES, "plain.nrrd": "failed"}
    assert voxels("in/out/a/series-2.nii.gz").shape == (2, 96, 96)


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


def test_a_cluster_gives_the_same_outputs():
    distributed = pytest.importorskip("distributed")
    batch(output="here")
    options = {"n_workers": 1, "threads_per_worker": 2, "host": "127.0.0.1", "dashboard_address": None}
    with distributed.LocalCluster(processes=False, protocol="tcp://", **options) as cluster:
        assert batch("--cluster", cluster.scheduler_address) == 1
        assert cluster.workers[0].state.executed_count == 7
    assert statuses() == STATUSES
    for row in summary().values():
        if row["output"]:
            np.testing.assert_array_equal(*(read_scan(Path(top, row["output"])).voxels for top in ("here", "out")))
