"""A training run: its schedule, validation, logs, checkpoints and exports."""

from __future__ import annotations

import copy
import dataclasses
import json
import math
import os
import time
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils.tensorboard import SummaryWriter
from tqdm import tqdm

from ctmar.errors import MarError
from ctmar.networks import weights
from ctmar.networks.model import Model
from ctmar.networks.scalings import Guided
from training.data.examples import Batch
from training.data.pool import CasePool
from training.data.twins import CROPS_PER_TWIN
from training.fitting import losses
from training.fitting.recipe import Recipe, recipe_from
from training.fitting.reviving import revive
from training.fitting.step import Step
from training.fitting.team import Team, team_mean

CHECKPOINT_VERSION = 2
CHECKPOINT_SECONDS = 120
_LOG_STEPS = 20
_REVIVING_CROPS = 48
_FIRST_STEPS = 400  # Training starts once the pool holds as many cases as this many steps take in.


@dataclass
class Standing:
    step: int = 0
    seconds: float = 0.0
    validations: int = 0
    best: float = math.inf


def new_model(recipe: Recipe, start: Path | None = None) -> Model:
    """A seeded model that at first returns its input, or one that goes on from exported weights."""
    torch.manual_seed(recipe.seed)
    try:
        model = Model(recipe.model)
    except TypeError as error:
        raise MarError(f"The recipe's model cannot be built: {error}. See docs/training.md.") from error
    if start:
        _take_over(model, weights.load(start), start.name)
    elif recipe.model.scaling != "attenuation":
        for parameter in model.network.head.parameters():
            torch.nn.init.zeros_(parameter)
    return model


def _take_over(model: Model, donor: Model, name: str) -> None:
    """Copy the donor's weights. Channels that a wider scaling adds start at zero, and GraphMoE may come or go."""
    new, old = model.spec, donor.spec
    related = new.scaling == old.scaling or all(isinstance(one.scaling, Guided) for one in (model, donor))
    same_graphs = new.graphmoe is None or old.graphmoe is None or new.graphmoe == old.graphmoe
    if not (related and same_graphs and (new.architecture, new.settings) == (old.architecture, old.settings)):
        raise MarError(f"{name} holds {old}, but the recipe trains {new}. Make them agree.")
    given = {key.removeprefix("backbone."): tensor for key, tensor in donor.network.state_dict().items()}
    for key, tensor in model.network.state_dict().items():
        if (source := given.get(key.removeprefix("backbone."))) is not None:
            shared = tuple(slice(min(lengths)) for lengths in zip(tensor.shape, source.shape))
            tensor.zero_()[shared] = source[shared]


def train(
    recipe: Recipe, cases: Path, validation: Path, folder: Path, device: str = "auto", start: Path | None = None
) -> None:
    """Run, or resume, every phase. The last writes into `folder`, and each earlier one into a folder below it."""
    team, phases, earlier = Team(device), recipe.phases(), None
    for phase in phases[1:]:  # A mistake in a later one should not wait for its turn.
        _check_phase(phase, team)
    for number, phase in enumerate(phases, 1):
        place = folder if number == len(phases) else folder / f"phase-{number}"
        phase = as_started(phase, place)
        if not is_finished(phase, place):
            Trainer(phase, cases, validation, place, team, start, earlier).run()
        earlier = place
    team.disband()


def _check_phase(recipe: Recipe, team: Team) -> None:
    crops = len(team.share(torch.empty(recipe.batch)))
    if "response" in recipe.loss and crops < CROPS_PER_TWIN:
        raise MarError(f"The loss term `response` needs {CROPS_PER_TWIN} crops for each process. Raise batch.")
    losses.check_terms(recipe.loss, recipe.model.scaling, team.device)


def as_started(recipe: Recipe, folder: Path) -> Recipe:
    """Shipped recipes have changed since format 1, so such a run goes on with the recipe that it stores."""
    if (folder / "checkpoint.pt").exists() and (state := _read_checkpoint(folder))["format_version"] == 1:
        stored = recipe_from(json.loads(state["recipe"]))
        if stored != recipe and stored.model.architecture == recipe.model.architecture:
            tqdm.write(f"{folder} holds a run of release 0.1. It goes on with its own recipe.")
            return stored
    return recipe


def _done(recipe: Recipe, standing: Standing) -> float:
    if 0 < recipe.stop <= standing.step:
        return 1.0
    by_clock = standing.seconds / (60 * recipe.minutes) if recipe.minutes else 0.0
    return min(1.0, max(standing.step / recipe.steps, by_clock))


def is_finished(recipe: Recipe, folder: Path) -> bool:
    if not (folder / "checkpoint.pt").exists():
        return False
    return _done(recipe, Standing(**_read_checkpoint(folder, recipe)["standing"])) >= 1


def _read_checkpoint(folder: Path, recipe: Recipe | None = None, device: torch.device | str = "cpu") -> dict[str, Any]:
    state = torch.load(folder / "checkpoint.pt", device, weights_only=True)
    if state["format_version"] > CHECKPOINT_VERSION:
        raise MarError(f"The checkpoint in {folder} is from a newer release. Update this checkout.")
    if recipe and recipe_from(json.loads(state["recipe"])) != recipe_from(json.loads(_as_text(recipe))):
        raise MarError(f"{folder} holds a run of another recipe. Choose a new folder, and --start to go on.")
    return state


def _as_text(recipe: Recipe) -> str:
    return json.dumps(dataclasses.asdict(recipe), sort_keys=True)


class Trainer:
    """One phase. It writes `best.safetensors`, `last.safetensors`, `checkpoint.pt` and TensorBoard logs."""

    def __init__(
        self,
        recipe: Recipe,
        cases: Path,
        validation: Path,
        folder: Path,
        device: str | Team = "auto",
        start: Path | None = None,
        earlier_phase: Path | None = None,
    ) -> None:
        self.recipe, self.folder = recipe, folder
        self.team = Team(device) if isinstance(device, str) else device
        self.device = self.team.device
        _check_phase(recipe, self.team)
        resuming = (folder / "checkpoint.pt").exists()
        model = new_model(recipe, None if resuming else start)
        self.model = model.to(self.device, memory_format=torch.channels_last).train()  # type: ignore[call-overload]
        if earlier_phase:
            self.model.load_state_dict(_read_checkpoint(earlier_phase)["model"])
        if recipe.freeze_norms:
            for layer in self.model.modules():
                if isinstance(layer, torch.nn.BatchNorm2d):
                    layer.eval()
        self.judged = copy.deepcopy(self.model).eval()  # Stays uncompiled.
        self.validation = self._validation_crops(validation) if self.team.leads else []
        twins = "response" in recipe.loss
        self.pool = CasePool(cases, self.judged, recipe.pool_gigabytes, self.device, recipe.seed, twins)
        self.step = Step(self.model, recipe, self.pool, self.team)
        self.standing, self.format_version = Standing(), CHECKPOINT_VERSION
        if resuming:
            self._resume()
        else:
            self.pool.fill(_FIRST_STEPS * recipe.intake)
            if recipe.revive:
                self._revive()
        folder.mkdir(parents=True, exist_ok=True)

    @property
    def done(self) -> float:
        return _done(self.recipe, self.standing)

    def run(self, judge_start: bool = False) -> None:
        """With `judge_start`, `best.safetensors` is written only for weights that beat the starting ones."""
        recipe, standing, team = self.recipe, self.standing, self.team
        saved = clock = time.monotonic()
        bar = tqdm(
            desc="Training",
            total=recipe.steps,
            initial=standing.step,
            unit="step",
            mininterval=2,
            disable=not team.leads,
        )
        with bar, SummaryWriter(str(self.folder), purge_step=standing.step) if team.leads else nullcontext() as log:
            if log and judge_start and standing.step == 0:
                self._validate(log)
            while self.done < 1:
                warm = self.step.warm
                loss = self._take_step()
                standing.step += 1
                if arriving := int(recipe.intake * standing.step) - int(recipe.intake * (standing.step - 1)):
                    self.pool.refresh(arriving)
                if standing.step % _LOG_STEPS == 0:
                    loss = team_mean(loss)
                    if not loss.isfinite():
                        raise MarError(f"The loss is not finite at step {standing.step}. Lower optimiser.rate.")
                    if log:
                        log.add_scalar("train/loss", float(loss), standing.step)
                        log.add_scalar("train/rate", float(self.step.rate), standing.step)
                now = time.monotonic()
                standing.seconds, clock = standing.seconds + (now - clock) * warm, now
                if team.size > 1 and recipe.minutes:  # One clock for all, or their rates and last steps would differ.
                    standing.seconds = float(team_mean(torch.tensor(standing.seconds, device=self.device)))
                bar.update()
                if not log:
                    continue
                due = self.done * recipe.validations >= standing.validations + 1
                if due:
                    self._validate(log)
                if due or now - saved > CHECKPOINT_SECONDS:
                    self._checkpoint()
                    saved = now
        team.wait()

    def _take_step(self) -> torch.Tensor:
        """Every process draws the whole batch and takes its share, so that their number does not change the run."""
        recipe, step = self.recipe, self.standing.step
        random = np.random.default_rng([recipe.seed, step])
        draws = self.pool.draw(random, recipe.batch, recipe.near_metal)
        if not self.step.compiled:  # A resumed run then drops the same paths as an unbroken one.
            torch.manual_seed(int(random.integers(2**31)) + self.team.rank)
        return self.step(self.team.share(draws), recipe.optimiser.rate_at(self.done, step))

    def _revive(self) -> None:
        """Every process draws the same crops and the same new weights."""
        torch.manual_seed(self.recipe.seed)
        draws = self.pool.draw(np.random.default_rng(self.recipe.seed), _REVIVING_CROPS).to(self.device)
        revive(self.judged, Batch.of(self.pool.crops(draws, self.recipe.crop)).stack)
        self.model.load_state_dict(self.judged.state_dict())

    def _validation_crops(self, folder: Path) -> list[torch.Tensor]:
        pool = CasePool(folder, self.judged, min(1.0, self.recipe.pool_gigabytes), self.device)
        pool.fill()
        draws = pool.draw(np.random.default_rng(0), self.recipe.validation_crops).to(self.device)
        return [pool.crops(part, self.recipe.crop).half() for part in draws.split(self.recipe.batch)]

    @torch.no_grad()
    def _validate(self, log: SummaryWriter) -> None:
        standing = self.standing
        self.judged.load_state_dict(self.model.state_dict())
        rows, measures = [], losses.validation_measures(self.recipe.model.scaling)
        for cases in self.validation:
            batch = Batch.of(cases.float())
            prediction = self.judged(batch.stack, self.step.precision)
            rows.append(torch.stack([measure(prediction, batch) for measure in measures.values()], 1))
        scores = dict(zip(measures, torch.cat(rows).mean(0).tolist()))
        loss = scores["loss"]
        for name, score in scores.items():
            log.add_scalar(f"validation/{name}", score, standing.step)
        figures = ", ".join(f"{name} {score:.4f}" for name, score in scores.items())
        tqdm.write(f"step {standing.step}, {standing.seconds:.0f} s: validation {figures}")
        standing.validations = int(self.done * self.recipe.validations)
        record = {"recipe": dataclasses.asdict(self.recipe), "steps": standing.step, "cases": len(self.pool.seen)}
        for name in ("last", "best") if loss < standing.best and standing.step else ("last",):
            weights.save(self.judged, self.folder / f"{name}.safetensors", validation_loss=loss, **record)
        standing.best = min(loss, standing.best)

    def _checkpoint(self) -> None:
        state = {
            "format_version": self.format_version,
            "recipe": _as_text(self.recipe),
            "standing": dataclasses.asdict(self.standing),
            "model": self.model.state_dict(),
            "optimisers": [optimiser.state_dict() for optimiser in self.step.optimisers],
            "pool": self.pool.state(),
        }
        torch.save(state, self.folder / "checkpoint.partial")
        os.replace(self.folder / "checkpoint.partial", self.folder / "checkpoint.pt")

    def _resume(self) -> None:
        state = _read_checkpoint(self.folder, self.recipe, self.device)
        self.standing, self.format_version = Standing(**state["standing"]), state["format_version"]
        self.model.load_state_dict(state["model"])
        self.step.restore(state["optimisers"])
        self.pool.restore(state["pool"])
