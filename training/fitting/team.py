"""The processes that share a run. Under `torchrun` they average their gradients through Accelerate."""

from __future__ import annotations

import os
from typing import Any

import torch
from torch import Tensor, distributed, nn

from ctmar.devices import choose_device
from ctmar.errors import MarError


class Team:
    """Alone, it changes nothing and does not load Accelerate."""

    def __init__(self, device: str = "auto") -> None:
        self.size, self.rank = int(os.environ.get("WORLD_SIZE", 1)), int(os.environ.get("RANK", 0))
        self.accelerator: Any = None
        if self.size == 1:
            self.device, _ = choose_device(device)
            return
        if device not in ("auto", "cpu", "cuda"):
            raise MarError("Each process takes its own GPU. Choose auto, cpu or cuda, and set CUDA_VISIBLE_DEVICES.")
        from accelerate import Accelerator

        on_cpu = device == "cpu" or (device == "auto" and not torch.cuda.is_available())
        self.device, _ = choose_device("cpu" if on_cpu else f"cuda:{os.environ.get('LOCAL_RANK', 0)}")
        self.accelerator = Accelerator(cpu=on_cpu)

    @property
    def leads(self) -> bool:
        """Whether this is the process that validates and writes."""
        return self.rank == 0

    def share(self, batch: Tensor) -> Tensor:
        if len(batch) % self.size:
            raise MarError(f"A batch of {len(batch)} cannot be split over {self.size} processes. Set a multiple.")
        return batch.chunk(self.size)[self.rank]

    def join(self, model: nn.Module) -> nn.Module:
        """What to call in place of `model`, whose batch norms now see the whole batch."""
        if self.accelerator is None:
            return model
        if self.device.type == "cuda":
            nn.SyncBatchNorm.convert_sync_batchnorm(model)
        else:
            for layer in model.modules():
                if isinstance(layer, nn.BatchNorm2d):
                    layer.__class__ = _SharedBatchNorm
        return self.accelerator.prepare_model(model)

    def wait(self) -> None:
        if self.accelerator:
            self.accelerator.wait_for_everyone()

    def disband(self) -> None:
        if self.accelerator:
            self.accelerator.end_training()


def team_mean(values: Tensor) -> Tensor:
    """The mean over all processes, with a gradient. Each of them must make the call."""
    return _TeamMean.apply(values) if distributed.is_available() and distributed.is_initialized() else values


class _TeamMean(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, values: Tensor) -> Tensor:
        total = values.clone(memory_format=torch.contiguous_format)
        distributed.all_reduce(total)
        return total / distributed.get_world_size()

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Tensor:  # type: ignore[override]
        return _TeamMean.apply(gradient)


class _SharedBatchNorm(nn.BatchNorm2d):
    """torch's `SyncBatchNorm` does not run on CPUs."""

    running_mean: Tensor
    running_var: Tensor
    num_batches_tracked: Tensor
    momentum: float

    def forward(self, x: Tensor) -> Tensor:
        if not self.training:
            return super().forward(x)
        mean = team_mean(x.float().mean((0, 2, 3)))
        centred = x - mean[:, None, None]
        variance = team_mean(centred.square().mean((0, 2, 3)))
        with torch.no_grad():
            count = x[:, 0].numel() * distributed.get_world_size()
            self.running_mean.lerp_(mean, self.momentum)
            self.running_var.lerp_(variance * count / (count - 1), self.momentum)
            self.num_batches_tracked += 1
        scale = self.weight * torch.rsqrt(variance + self.eps)
        return (centred * scale[:, None, None] + self.bias[:, None, None]).to(x.dtype)
