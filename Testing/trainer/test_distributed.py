import os
import socket
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
import torch

from training.fitting.recipe import read_recipe
from training.fitting.trainer import train
from training_data import QUICK, TINY_UNET

# GraphMoE brings batch norms, and a loss that averages over only some samples: both must see the whole batch.
CHANGES = [*QUICK, *TINY_UNET, "batch=4", "steps=12", "validations=6", "loss.alignment=3", "optimiser.rate=5e-4"]


def launch(cases, out):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    command += [f"--master-port={port}", "--local-addr=127.0.0.1", "-m", "training", "train", "graphmar"]
    command += ["--device=cpu", "--cases", cases, "--validation", cases, "--out", out, *(f"--set={c}" for c in CHANGES)]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    return subprocess.Popen(command, cwd=Path(__file__).parents[2], env=environment)


def kill(launcher):
    if launcher.poll() is None:
        for process in (*psutil.Process(launcher.pid).children(), launcher):
            process.kill()


@pytest.mark.skipif(sys.platform != "linux", reason="names Linux's loopback interface")
def test_two_processes_killed_and_resumed_match_one_with_the_whole_batch(cases, tmp_path):
    checkpoint, deadline = tmp_path / "two/checkpoint.pt", time.monotonic() + 240
    with launch(cases, checkpoint.parent) as launcher:
        while not checkpoint.exists() and launcher.poll() is None and time.monotonic() < deadline:
            time.sleep(0.01)
        kill(launcher)
    assert 0 < torch.load(checkpoint)["standing"]["step"] < 12
    with launch(cases, checkpoint.parent) as launcher:
        try:
            assert launcher.wait(240) == 0
        finally:
            kill(launcher)

    train(read_recipe("graphmar", CHANGES), cases, cases, tmp_path / "one", "cpu")
    two, one = torch.load(checkpoint), torch.load(tmp_path / "one/checkpoint.pt")
    torch.testing.assert_close(two["model"], one["model"], atol=2e-5, rtol=1e-4)
    # Adam's steps would hide a wrong scale of the gradient, but its moments do not.
    torch.testing.assert_close(two["optimisers"][0]["state"], one["optimisers"][0]["state"], atol=1e-5, rtol=1e-3)
