"""One training step, from drawing crops to updating weights."""

from __future__ import annotations

import functools
from contextlib import AbstractContextManager

import torch
from torch import Tensor

from ctmar.devices import has_bfloat16
from ctmar.networks.model import Model
from training.data.examples import Batch
from training.data.pool import DRAW_SIZE, CasePool
from training.fitting.losses import total_loss
from training.fitting.optimisers import build_optimisers
from training.fitting.recipe import Recipe
from training.fitting.soap import Soap
from training.fitting.team import Team

_STEPS_BEFORE_CAPTURE = 3


def _tuned_convolutions() -> AbstractContextManager:
    """For the step alone: cases come in many sizes, and cuDNN would tune their guidance anew for each."""
    return torch.backends.cudnn.flags(enabled=True, benchmark=True)


class Step:
    """Small networks spend a GPU step launching kernels, so a compiled step is captured once and then replayed."""

    def __init__(self, model: Model, recipe: Recipe, pool: CasePool, team: Team | None = None) -> None:
        self.model, self.recipe, self.pool = model, recipe, pool
        self.processes = team.size if team else 1
        self.forward = team.join(model) if team else model
        device = pool.pixels.device
        self.precision = torch.bfloat16 if has_bfloat16(device) else torch.float32
        if recipe.precision != "auto":
            self.precision = getattr(torch, recipe.precision)
        self.rate = torch.zeros((), device=device)
        self.draws = torch.zeros(recipe.batch // self.processes, DRAW_SIZE, dtype=torch.float64, device=device)
        self.optimisers = build_optimisers(model, recipe.optimiser, self.rate)
        self.loss_of = functools.partial(total_loss, recipe.loss)
        self.compiled = recipe.compile and device.type == "cuda" and self.processes == 1
        self.graph: torch.cuda.CUDAGraph | None = None
        self.taken = 0
        if self.compiled:
            torch.cuda.set_device(device.index or 0)  # Streams and graphs are made on the current device.
            torch.backends.cuda.matmul.allow_tf32 = True
            getattr(model.network, "compile_regions", model.network.compile)()
            self.stream = torch.cuda.Stream()

    @property
    def warm(self) -> bool:
        """Whether compiling is over."""
        return self.graph is not None or not self.compiled

    def restore(self, states: list[dict]) -> None:
        for optimiser, state in zip(self.optimisers, states):
            # These belong to the device, not to the run. They also decide where the step counts are put.
            own = {key: optimiser.defaults[key] for key in ("capturable", "fused") if key in optimiser.defaults}
            optimiser.load_state_dict(state | {"param_groups": [group | own for group in state["param_groups"]]})
            for group in optimiser.param_groups:
                group["lr"] = self.rate

    def __call__(self, draws: Tensor, rate: float) -> Tensor:
        self.draws.copy_(draws, non_blocking=True)
        self.rate.fill_(rate)
        self.taken += 1
        loss = self._launch()
        for optimiser in self.optimisers:
            if isinstance(optimiser, Soap):
                optimiser.realign()
        return loss

    def _launch(self) -> Tensor:
        if not self.compiled:
            return self._run()
        if self.taken <= _STEPS_BEFORE_CAPTURE:
            torch.cuda.synchronize()
            with torch.cuda.stream(self.stream), _tuned_convolutions():
                loss = self._run()
            torch.cuda.synchronize()
            return loss
        if self.graph is None:
            self.graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(self.graph, stream=self.stream), _tuned_convolutions():
                self.loss = self._run()
        self.graph.replay()
        return self.loss

    def _run(self) -> Tensor:
        self.model.zero_grad()
        batch = Batch.of(self.pool.crops(self.pool.with_twins(self.draws), self.recipe.crop))
        prediction = self.forward(batch.stack, self.precision)
        loss = self.loss_of(prediction, batch)
        if self.processes > 1 and prediction.attention is not None:
            loss = loss + 0 * prediction.attention.mean()  # The processes wait for a gradient of every weight.
        loss.backward()
        if self.recipe.optimiser.clip:
            torch.nn.utils.clip_grad_norm_(self.model.parameters(), self.recipe.optimiser.clip)
        for optimiser in self.optimisers:
            optimiser.step()
        return loss.detach()
