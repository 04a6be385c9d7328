"""The Triton kernels without a GPU. Triton picks its interpreter at import, so each check has its own process."""

import os
import subprocess
import sys

import pytest
import torch

pytest.importorskip("torch", "2.4")
pytest.importorskip("triton")


def interpret_scan():
    from test_scan import error

    from ctmar.kernels.scan import on_triton, sample_inputs

    on_triton.LAUNCH = on_triton.Launch(chunk=4, rows=8)
    assert error("triton", sample_inputs(2, 2, 11, 2)) < 1e-5
    # More chunks than one block of the scan over chunks.
    on_triton.LAUNCH = on_triton.Launch(chunk=2, rows=64)
    assert error("triton", sample_inputs(1, 1, 263, 1, states=4)) < 1e-5


def interpret_block():
    from ctmar.kernels import scan
    from ctmar.kernels.mamba import layers
    from ctmar.kernels.scan import on_triton
    from ctmar.networks.marmamba import MARMamba

    layers.check_triton(torch.device("cpu"))
    torch.manual_seed(0)
    block = MARMamba().down1_stage.blocks[0]
    x = torch.randn(1, 2, 3, 12, requires_grad=True)

    def results(module, reduced):
        with torch.autocast("cpu", torch.float16, enabled=reduced):
            change = module(x) - x
            with torch.no_grad():
                inferred = block(x) - x
        return [change, inferred, *torch.autograd.grad(1e4 * change.square().sum(), [x, *block.parameters()])]

    expected = results(block, reduced=False)
    scan.triton_passes = layers.triton_passes = lambda *_: True
    on_triton.LAUNCH = on_triton.Launch(chunk=3, rows=16)
    found = results(torch.compile(block, backend="aot_eager", fullgraph=True), reduced=True)
    errors = [float(((a - b).norm() / b.norm()).detach()) for a, b in zip(found, expected)]
    assert max(errors) < 0.05, errors


def compile_for_hopper():
    import triton
    from triton.backends.compiler import GPUTarget

    import ctmar.kernels.mamba.on_triton
    import ctmar.kernels.scan.on_triton

    scans, layers = ctmar.kernels.scan.on_triton, ctmar.kernels.mamba.on_triton
    integers = {"length", "batch", "chunks", "channels", "backwards", "rows", "pixels", "height", "width"}
    reduced = {"u", "delta", "bc", "x", "y", "dx", "dy", "d_u", "d_delta", "d_bc"}
    scan = {"E": 8, "N": 16, "T": 32, "K": 4}
    linear = {"K": 12, "N": 12, "KP": 16, "NP": 16, "M": 128}
    norm = {"C": 12, "CP": 16, "M": 128}
    depthwise = {"KH": 3, "KW": 3, "LEFT": 1, **norm}
    for kernel, constants, warps in [
        (scans.sweep, {**scan, "OUTPUT": False}, 1),
        (scans.sweep, {**scan, "OUTPUT": True}, 1),
        (scans.carry, {"N": 16, "BLOCK": 128}, 4),
        (scans.carry, {"N": 16, "BLOCK": 8}, 4),
        (scans.gradient_forwards, scan, 1),
        (scans.gradient_backwards, scan, 1),
        (layers.linear_forward, linear, 4),
        (layers.linear_backward, {**linear, "TILES": 2, "BIAS": True}, 4),
        (layers.depthwise_forward, depthwise, 4),
        (layers.depthwise_backward, depthwise, 4),
        (layers.norm_forward, norm, 4),
    ]:
        signature = {
            name: "constexpr"
            if name in constants
            else "i32"
            if name in integers
            else "*bf16"
            if name in reduced
            else "*fp32"
            for name in kernel.arg_names
        }
        source = triton.compiler.ASTSource(kernel, signature, constants)
        assert triton.compile(source, GPUTarget("cuda", 90, 32), {"num_warps": warps}).asm["cubin"]


@pytest.mark.parametrize("check", ["interpret_scan", "interpret_block", "compile_for_hopper"])
def test_in_its_own_process(check):
    environment = {**os.environ, "TRITON_INTERPRET": str(int(check.startswith("interpret")))}
    done = subprocess.run([sys.executable, __file__, check], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


if __name__ == "__main__":
    torch.set_num_threads(1)
    globals()[sys.argv[1]]()
