"""A training run: its schedule, validation, logs, checkpoints and exports."""

from __future__ import annotations

import copy
import dataclasses
import json
import math
import os
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch.utils.tensorboard import SummaryWriter
from tqdm import tqdm

from ctmar import weights
from ctmar.devices import choose_device
from ctmar.errors import MarError
from ctmar.model import Model
from training import losses
from training.cases import Batch
from training.pool import CasePool
from training.recipe import Recipe
from training.step import Step

CHECKPOINT_VERSION = 1
CHECKPOINT_SECONDS = 120
_LOG_STEPS = 20


@dataclass
class Standing:
    step: int = 0
    seconds: float = 0.0
    validations: int = 0
    best: float = math.inf


def new_model(recipe: Recipe, start: Path | None = None) -> Model:
    """A seeded model that at first returns its input, or one that goes on from exported weights."""
    torch.manual_seed(recipe.seed)
    if start:
        model = weights.load(start)
        if model.spec != recipe.model:
            raise MarError(f"{start.name} holds {model.spec}, but the recipe trains {recipe.model}. Make them agree.")
        return model
    model = Model(recipe.model)
    if recipe.model.scaling != "attenuation":
        for parameter in model.network.head.parameters():
            torch.nn.init.zeros_(parameter)
    return model


class Trainer:
    """Writes `best.safetensors`, `last.safetensors`, `checkpoint.pt` and TensorBoard logs into its folder."""

    def __init__(
        self,
        recipe: Recipe,
        cases: Path,
        validation: Path,
        folder: Path,
        device: str = "auto",
        start: Path | None = None,
    ) -> None:
        self.recipe, self.folder = recipe, folder
        self.device, _ = choose_device(device)
        self.model = new_model(recipe, start).to(self.device, memory_format=torch.channels_last).train()  # type: ignore[call-overload]
        self.judged = copy.deepcopy(self.model).eval()  # Stays uncompiled.
        self.validation = self._validation_crops(validation)
        self.pool = CasePool(cases, recipe.pool_gigabytes, self.device)
        self.step = Step(self.model, recipe, self.pool)
        self.standing = Standing()
        if (folder / "checkpoint.pt").exists():
            self._resume()
        else:
            self.pool.fill()
        folder.mkdir(parents=True, exist_ok=True)

    @property
    def done(self) -> float:
        by_clock = self.standing.seconds / (60 * self.recipe.minutes) if self.recipe.minutes else 0.0
        return min(1.0, max(self.standing.step / self.recipe.steps, by_clock))

    def run(self) -> None:
        recipe, standing = self.recipe, self.standing
        saved = clock = time.monotonic()
        bar = tqdm(desc="Training", total=recipe.steps, initial=standing.step, unit="step", mininterval=2)
        with bar, SummaryWriter(str(self.folder), purge_step=standing.step) as log:
            while self.done < 1:
                warm = self.step.warm
                draws = self.pool.draw(np.random.default_rng([recipe.seed, standing.step]), recipe.batch)
                loss = self.step(draws, recipe.optimiser.rate_at(self.done))
                standing.step += 1
                if standing.step % _LOG_STEPS == 0:
                    if not loss.isfinite():
                        raise MarError(f"The loss is not finite at step {standing.step}. Lower optimiser.rate.")
                    log.add_scalar("train/loss", float(loss), standing.step)
                    log.add_scalar("train/rate", float(self.step.rate), standing.step)
                    self.pool.refresh(4 * _LOG_STEPS)
                now = time.monotonic()
                standing.seconds, clock = standing.seconds + (now - clock) * warm, now
                bar.update()
                due = self.done * recipe.validations >= standing.validations + 1
                if due:
                    self._validate(log)
                if due or now - saved > CHECKPOINT_SECONDS:
                    self._checkpoint()
                    saved = now

    def _validation_crops(self, folder: Path) -> list[torch.Tensor]:
        pool = CasePool(folder, min(1.0, self.recipe.pool_gigabytes), self.device)
        pool.fill()
        draws = pool.draw(np.random.default_rng(0), self.recipe.validation_crops).to(self.device)
        return [pool.crops(part, self.recipe.crop).half() for part in draws.split(self.recipe.batch)]

    @torch.no_grad()
    def _validate(self, log: SummaryWriter) -> None:
        standing = self.standing
        self.judged.load_state_dict(self.model.state_dict())
        rows = []
        for cases in self.validation:
            batch = Batch.of(cases.float())
            prediction = self.judged(batch.stack, self.step.precision)
            rows.append(torch.stack([losses.restoration(prediction, batch), losses.body_rmse(prediction, batch)], 1))
        loss, rmse = torch.cat(rows).mean(0).tolist()
        log.add_scalar("validation/loss", loss, standing.step)
        log.add_scalar("validation/rmse", rmse, standing.step)
        tqdm.write(f"step {standing.step}, {standing.seconds:.0f} s: validation loss {loss:.4f}, RMSE {rmse:.2f} HU")
        standing.validations = int(self.done * self.recipe.validations)
        record = {"recipe": dataclasses.asdict(self.recipe), "steps": standing.step, "cases": len(self.pool.seen)}
        for name in ("last", "best") if loss < standing.best else ("last",):
            weights.save(self.judged, self.folder / f"{name}.safetensors", validation_loss=loss, **record)
        standing.best = min(loss, standing.best)

    def _recipe_text(self) -> str:
        return json.dumps(dataclasses.asdict(self.recipe), sort_keys=True)

    def _checkpoint(self) -> None:
        state = {
            "format_version": CHECKPOINT_VERSION,
            "recipe": self._recipe_text(),
            "standing": dataclasses.asdict(self.standing),
            "model": self.model.state_dict(),
            "optimisers": [optimiser.state_dict() for optimiser in self.step.optimisers],
            "pool": self.pool.state(),
        }
        torch.save(state, self.folder / "checkpoint.partial")
        os.replace(self.folder / "checkpoint.partial", self.folder / "checkpoint.pt")

    def _resume(self) -> None:
        state = torch.load(self.folder / "checkpoint.pt", self.device, weights_only=True)
        if state["format_version"] > CHECKPOINT_VERSION:
            raise MarError(f"The checkpoint in {self.folder} is from a newer release. Update this checkout.")
        if state["recipe"] != self._recipe_text():
            raise MarError(f"{self.folder} holds a run of another recipe. Choose a new folder, and --start to go on.")
        self.standing = Standing(**state["standing"])
        self.model.load_state_dict(state["model"])
        self.step.restore(state["optimisers"])
        self.pool.restore(state["pool"])
