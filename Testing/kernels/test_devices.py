import pytest
import torch

from ctmar import devices
from ctmar.kernels import gpu


@pytest.mark.parametrize(
    ("error", "expected"),
    [
        (torch.cuda.OutOfMemoryError("Tried to allocate 2 GiB"), True),
        (RuntimeError("cuFFT error: CUFFT_ALLOC_FAILED"), True),
        (RuntimeError("cuFFT error: CUFFT_INTERNAL_ERROR"), True),
        (RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"), True),
        (RuntimeError("CUDA error: out of memory"), True),
        (RuntimeError("cuFFT error: CUFFT_INVALID_SIZE"), False),
        (ValueError("out of memory"), False),
    ],
)
def test_running_out_of_memory_is_told_from_other_errors(error, expected):
    assert devices.is_out_of_memory(error) == expected


@pytest.mark.parametrize(("capability", "expected"), [((7, 5), False), ((8, 0), True), ((12, 0), True)])
def test_emulated_bfloat16_does_not_count(capability, expected, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    assert devices.has_bfloat16(torch.device("cuda:1")) == expected


@pytest.mark.parametrize(
    ("installed", "headers", "passes", "back_end"),
    [
        (False, True, True, "plain torch (Triton is not installed)"),
        (True, False, True, "plain torch (Triton needs Python's headers, which this Python lacks)"),
        (True, True, False, "plain torch (Triton failed its check)"),
        (True, True, True, "Triton kernels"),
    ],
)
def test_the_sentence_names_the_back_end(installed, headers, passes, back_end, tmp_path, monkeypatch):
    if headers:
        (tmp_path / "Python.h").touch()
    monkeypatch.setattr(gpu.sysconfig, "get_path", lambda *_: tmp_path)
    monkeypatch.setattr(gpu, "find_spec", lambda name: installed or None)
    monkeypatch.setattr(gpu, "triton_problem", gpu.triton_problem.__wrapped__)
    monkeypatch.setattr(gpu, "passes", lambda *_: passes)
    monkeypatch.setattr(devices, "cuda_problem", lambda name: None)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "Card")
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    assert devices.choose_device("auto")[1] == f"GPU: Card, with {back_end}."
