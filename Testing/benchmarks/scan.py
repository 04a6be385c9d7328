"""Verify and time the selective scan's back ends at MARMamba's shapes.

python -m Testing.benchmarks.scan --device cuda [--sweep] [--network] [--inference] [--training]
"""

import argparse
import copy
import time
from functools import partial

import torch

from ctmar.kernels.scan import sample_inputs, selective_scan, working_backends
from ctmar.kernels.scan.trust import disagreement
from ctmar.networks.marmamba import MARMamba

BLOCKS_PER_LEVEL = (3, 4, 4, 4)
LAUNCHES = [(64, 32, 1), (16, 32, 1), (32, 64, 1), (32, 32, 4)]


def milliseconds(work, device):
    """The time of one call. On a GPU it is replayed from a graph, as in training, so launching costs nothing."""
    work()
    if device.type != "cuda":
        start = time.process_time()
        work()
        return 1e3 * (time.process_time() - start)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        work()
    graph.replay()
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(10):
        graph.replay()
    torch.cuda.synchronize()
    return 1e2 * (time.perf_counter() - start)


def level_inputs(level, batch, size, device, dtype):
    u, delta, rates, bc = sample_inputs(3, batch, (size >> level) ** 2, 8 << level, device)
    return [tensor.requires_grad_() for tensor in (u.to(dtype), delta.to(dtype), rates, bc.to(dtype))]


def report(backend, options):
    """Print each level's error against torch in float64, and its times."""
    operation = partial(selective_scan, backend=backend)

    def exact(*tensors):
        return selective_scan(*(tensor.double() for tensor in tensors), backend="torch")

    def forward(inputs):
        with torch.no_grad():
            operation(*inputs)

    def both(inputs):
        torch.autograd.grad(operation(*inputs), inputs, inputs[0].detach())

    totals = torch.zeros(2)
    for level, blocks in enumerate(BLOCKS_PER_LEVEL):
        error = disagreement(operation, exact, level_inputs(level, 1, 96, options.device, options.dtype))
        inputs = level_inputs(level, options.batch, options.size, options.device, options.dtype)
        times = [milliseconds(partial(work, inputs), options.device) for work in (forward, both)]
        totals += blocks * torch.tensor(times)
        print(f"  level {level}: error {error:.1e}, forward {times[0]:.3f} ms, with gradient {times[1]:.3f} ms")
    print(f"  all 15 blocks: forward {totals[0]:.2f} ms, with gradient {totals[1]:.2f} ms", flush=True)


def report_network(options):
    """Compare the whole network, and its gradient, on the device's kernels with plain torch in float64."""
    torch.manual_seed(0)
    network = MARMamba(residual=False).to(options.device)
    for name, parameter in network.named_parameters():
        if "layer_scale" in name:
            parameter.data.fill_(0.3)
    exact = copy.deepcopy(network).double()
    x = torch.randn(2, 1, 64, 64, device=options.device)

    def results(model, x):
        with torch.autocast(x.device.type, torch.bfloat16, enabled=options.dtype == torch.bfloat16):
            y = model(x)
        return [y.detach(), *torch.autograd.grad(y.float().square().mean(), list(model.parameters()))]

    errors = [float((a - b).norm() / b.norm()) for a, b in zip(results(network, x), results(exact, x.double()))]
    names = ["output", *(name for name, _ in network.named_parameters())]
    ranked = sorted(zip(errors, names))
    print(f"network: output error {errors[0]:.1e}, median gradient error {ranked[len(ranked) // 2][0]:.1e}")
    print("  largest:", ", ".join(f"{name} {error:.1e}" for error, name in ranked[-3:]))


def report_inference(options):
    """Time the whole network, in its guided form, on 512×512 slices."""
    network = MARMamba(in_channels=14, out_channels=6, residual=False).to(options.device)
    on_gpu = options.device.type == "cuda"
    x = torch.randn(8 if on_gpu else 1, 14, 512, 512, device=options.device)
    for network.fused in [True] if on_gpu else [True, False]:
        with torch.no_grad(), torch.autocast("cuda", torch.float16, enabled=on_gpu, cache_enabled=False):
            taken = min(milliseconds(partial(network, x), options.device) for _ in range(2)) / len(x)
        print(f"inference{'' if network.fused else ', not fused'}: {taken:.1f} ms per slice", flush=True)


def report_training(options):
    """Time the whole network and its gradient on four crops of 96×96, in float32."""
    network = MARMamba(in_channels=14, out_channels=6, residual=False).to(options.device)
    x = torch.randn(4, 14, 96, 96, device=options.device)

    def both():
        torch.autograd.grad(network(x).square().mean(), list(network.parameters()))

    for network.fused in [True] if x.is_cuda else [True, False]:
        taken = min(milliseconds(both, options.device) for _ in range(2))
        print(f"training{'' if network.fused else ', not fused'}: {taken:.1f} ms per step", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--batch", type=int, help="default: 16 on a GPU, otherwise 1")
    parser.add_argument("--size", type=int, default=192, help="side of the image")
    parser.add_argument("--backends", nargs="+", help="default: all that are present")
    parser.add_argument("--sweep", action="store_true", help="try other launch settings of the Triton scan")
    parser.add_argument("--network", action="store_true", help="also verify the whole network and its gradient")
    parser.add_argument("--inference", action="store_true", help="also time the whole network on 512×512 slices")
    parser.add_argument("--training", action="store_true", help="also time the whole network with its gradient")
    options = parser.parse_args()
    on_gpu = options.device.type == "cuda"
    options.batch = options.batch or (16 if on_gpu else 1)
    options.dtype = torch.bfloat16 if on_gpu else torch.float32
    if not on_gpu:
        torch.set_num_threads(1)

    present = list(working_backends(options.device, torch.float32, 8, 16))
    print(f"{options.batch} × {options.size}², {options.dtype}; the back end in use is {present[0]}")
    for backend in options.backends or present:
        print(backend)
        report(backend, options)
    if options.network:
        report_network(options)
    if options.inference:
        report_inference(options)
    if options.training:
        report_training(options)
    if options.sweep:
        from ctmar.kernels.scan import on_triton

        for launch in LAUNCHES:
            on_triton.LAUNCH = on_triton.Launch(*launch)
            print(on_triton.LAUNCH)
            report("triton", options)


if __name__ == "__main__":
    main()
