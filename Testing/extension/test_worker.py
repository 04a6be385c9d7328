"""However a run ends, it leaves no half-written node, no process and no copy of the scan."""

import os
import signal
import stat
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import psutil
import pytest
from slicer.util import arrayFromVolume

from ctmar import MarError
from ctmar.phantom import make_phantom
from slicer_scene import add_phantom, open_scene
from SlicerMARLib import GraphMARLogic
from SlicerMARLib.Worker import Client as Worker
from SlicerMARLib.Worker.Run import Cancelled, Run

pytestmark = pytest.mark.skipif(os.name == "nt", reason="uses POSIX signals and permissions")


@pytest.fixture(scope="module")
def phantom():
    return make_phantom(size=96)


@pytest.fixture
def volume(tmp_path, phantom):
    with open_scene(tmp_path / "cache"):
        yield add_phantom(phantom)


@pytest.fixture
def logic():
    logic = GraphMARLogic(Worker.Worker())
    yield logic
    logic.worker.stop()


def wait_until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def warm(logic, volume):
    """The process id of a worker that has done a job."""
    logic.findMetal(volume, metalThreshold=2500)
    return int((logic.worker.folder / "pid").read_text())


def test_the_worker_stays_warm_and_keeps_no_scan(logic, volume):
    assert warm(logic, volume) == warm(logic, volume) != os.getpid()
    assert stat.S_IMODE(logic.worker.folder.stat().st_mode) == 0o700
    assert {path.name for path in logic.worker.folder.iterdir()} == {"pid", "log"}


@pytest.mark.parametrize("ending", ["cancel", "crash", "deleted", "closed"])
def test_an_interrupted_run_leaves_nothing(logic, volume, ending):
    scene, pid = volume.GetScene(), warm(logic, volume)
    run = logic.start(volume)
    assert not run.poll()
    {
        "cancel": run.cancel,
        "crash": lambda: os.kill(pid, signal.SIGKILL),
        "deleted": lambda: scene.RemoveNode(volume),
        "closed": scene.Clear,
    }[ending]()
    before = scene.GetNumberOfNodes()
    with pytest.raises(
        MarError if ending == "crash" else Cancelled, match="unexpectedly" if ending == "crash" else None
    ):
        run.wait()
    assert scene.GetNumberOfNodes() == before
    assert is_gone(pid)
    assert not logic.worker.folder.exists()
    if ending in ("cancel", "crash"):
        assert warm(logic, volume) != pid


def test_an_exception_in_progress_cancels(volume):
    def stop(done, total):
        raise InterruptedError

    before = volume.GetScene().GetNumberOfNodes()
    with pytest.raises(InterruptedError):
        GraphMARLogic().process(volume, method="li", progress=stop)
    assert volume.GetScene().GetNumberOfNodes() == before


def test_an_input_edited_during_the_run_gives_no_result(volume):
    run = GraphMARLogic().start(volume, method="li")
    run.poll()
    arrayFromVolume(volume)[:] = arrayFromVolume(volume)[:, ::-1]
    with pytest.raises(MarError, match="edited during the run"):
        run.wait()


def test_cancelling_one_run_spares_the_next_in_line(logic, volume):
    first, second = (logic.startFindMetal(volume, metalThreshold=2500) for _ in range(2))
    first.poll(), second.poll()
    first.cancel()
    assert second.wait().sliceCount == 4


def test_a_stuck_worker_behind_a_launcher_is_killed(logic, volume, tmp_path, monkeypatch):
    launcher = tmp_path / "PythonSlicer"
    launcher.write_text(f'#!/bin/sh\n"{sys.executable}" "$@"\nexit\n')
    launcher.chmod(0o700)
    monkeypatch.setattr(sys, "executable", str(launcher))
    monkeypatch.setattr(Worker, "_GRACE_SECONDS", 0.1)
    pid = warm(logic, volume)
    assert pid != logic.worker.process.pid
    os.kill(pid, signal.SIGSTOP)
    logic.worker.stop()
    wait_until(lambda: is_gone(pid))


def test_an_idle_worker_ends_by_itself(logic, volume, monkeypatch):
    monkeypatch.setattr(Worker, "IDLE_SECONDS", 1.0)
    pid = warm(logic, volume)
    wait_until(lambda: is_gone(pid))
    assert not logic.worker.folder.exists()
    assert warm(logic, volume) != pid


def test_the_worker_cleans_up_when_slicer_dies():
    script = """
import os, time, numpy
from SlicerMARLib.Worker.Client import sharedWorker as worker
list(worker.newJob().submit("sample", {"scan": numpy.ones(9)}, {}))
while not (worker.folder / "pid").exists() or not (pid := (worker.folder / "pid").read_text()): time.sleep(0.01)
print(pid, worker.folder, flush=True)
os._exit(0)
"""
    pid, folder = subprocess.check_output([sys.executable, "-c", script], text=True).strip().split(" ", 1)
    wait_until(lambda: is_gone(int(pid)))
    assert not Path(folder).exists()


def test_a_full_disk_is_named(logic, volume, monkeypatch):
    def full(*arguments):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(np.lib.format, "write_array_header_1_0", full)
    with pytest.raises(MarError, match=r"No space left.*free space"):
        logic.findMetal(volume)
    assert not logic.worker.running


def test_time_left_leaves_out_the_slow_first_slice():
    class SlowStart:
        result = None

        def submit(self, *request):
            return ()

        def poll(self):
            return [{"done": done, "total": 12, "time": when} for done, when in ((0, 0), (1, 60), (2, 62), (3, 64))]

    run = Run(lambda run: run.perform(SlowStart(), "correct"))
    run.poll()
    assert run.secondsLeft == 18
