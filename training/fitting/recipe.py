"""Recipes: TOML files that say what to train and how."""

from __future__ import annotations

import math
import re
import sys
from dataclasses import asdict, dataclass, field, fields, replace
from pathlib import Path
from typing import Any

from ctmar.errors import MarError
from ctmar.networks.model import ModelSpec

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

RECIPES = Path(__file__).parents[1] / "recipes"
DEFAULT_LOSS = {"restoration": 1.0}
_BARE_WORD = re.compile(r"^([^=]+=\s*)(?!(?:true|false|inf|nan)\s*$)([A-Za-z][\w-]*)\s*$")  # A shell eats the quotes.
ATTENTION_TERMS = ("attention", "alignment", "alignment_kl")


@dataclass(frozen=True)
class Optimiser:
    name: str = "muon"
    rate: float = 2e-3
    betas: tuple[float, float] = (0.9, 0.99)
    weight_decay: float = 0.02
    clip: float = 2.0
    """The largest norm of the gradient; 0 for no limit."""
    schedule: str = "linear"
    warm_up: float = 0.02
    """The share of the run over which the rate rises."""
    decay: float = 0.7
    """The share of the run, at its end, over which the rate falls to zero."""
    stages: int = 3
    """For "halving": the run has this many equal parts, each at half the rate of the one before."""
    half_period: int = 1000
    """For "cosine": the steps from the full rate to `least_rate`. It then rises again, and so on."""
    least_rate: float = 1e-8
    narrow: int = 0
    """Muon slows the layers that have more channels than this; 0 slows none. A U-Net's wide layers see few positions,
    and at the full rate their updates are so noisy that training switches their ReLUs off for good."""

    def __post_init__(self) -> None:
        _check_types(self, "optimiser.")
        if not (self.rate > 0 and self.stages >= 1 and self.half_period >= 1):
            raise ValueError("optimiser.rate, stages and half_period must be above 0")
        if not all(_is_number(beta) and 0 <= beta < 1 for beta in self.betas):
            raise ValueError("optimiser.betas must lie from 0 to under 1")
        _require("optimiser.name", self.name, "muon", "soap", "adamw")
        _require("optimiser.schedule", self.schedule, "linear", "halving", "cosine")

    def rate_at(self, done: float, step: int = 0) -> float:
        if self.schedule == "halving":
            return self.rate / 2 ** min(int(done * self.stages + 1e-9), self.stages - 1)
        if self.schedule == "cosine":
            return (
                self.least_rate + (self.rate - self.least_rate) * (1 + math.cos(math.pi * step / self.half_period)) / 2
            )
        return self.rate * max(
            0.0, min(1.0, (done + 1e-4) / max(self.warm_up, 1e-9), (1 - done) / max(self.decay, 1e-9))
        )


@dataclass(frozen=True)
class Recipe:
    model: ModelSpec
    steps: int
    crop: int
    batch: int
    minutes: float | None = None
    """A time limit. The schedule then follows the clock or the steps, whichever is further along."""
    stop: int = 0
    """End at this step, wherever the schedule stands; 0 for no early end."""
    seed: int = 0
    loss: dict[str, float] = field(default_factory=lambda: dict(DEFAULT_LOSS))
    optimiser: Optimiser = field(default_factory=Optimiser)
    compile: bool = False
    """On CUDA: compile the network, and replay each step from a CUDA graph."""
    freeze_norms: bool = False
    """Keep batch norms at their running statistics, which small batches of uneven severity would disturb."""
    revive: bool = False
    """Before the first step, draw new weights for the U-Net's units whose ReLUs never open."""
    pool_gigabytes: float = 4.0
    intake: float = 4.0
    """Cases that enter the pool at each step. Each costs its guidance, which on a CPU is a tenth of a step or more."""
    validations: int = 10
    validation_crops: int = 256
    near_metal: float = 0.65
    """The share of crops that are drawn near the metal."""
    precision: str = "auto"
    """By default bfloat16 on a GPU that has it, and float32 elsewhere."""
    then: list[dict[str, Any]] = field(default_factory=list)
    """Further phases, each with the keys that it changes. Only the weights carry over."""

    def __post_init__(self) -> None:
        _check_types(self)
        _require("precision", self.precision, "auto", "bfloat16", "float32")
        if not self.steps >= 1:
            raise ValueError("steps is less than 1")
        for key in ("crop", "batch", "validations", "validation_crops"):
            if not isinstance(getattr(self, key), int) or getattr(self, key) < 1:
                raise ValueError(f"{key} is not a whole number from 1 up")
        if self.pool_gigabytes == 0 or self.near_metal > 1:
            raise ValueError("pool_gigabytes must be above 0, and near_metal at most 1")
        if not all(0 < weight < math.inf for weight in self.loss.values()):
            raise ValueError("a loss term has a negative weight")
        if not self.loss:
            raise ValueError("its loss has no term")

    def phases(self) -> list[Recipe]:
        for key in {key for changes in self.then for key in changes} & {"model", "then"}:
            raise ValueError(f"a later phase cannot change {key}")
        phases = []
        for index, changes in enumerate([{}, *self.then]):
            optimiser = _optimiser_from(asdict(self.optimiser) | changes.get("optimiser", {}))
            loss = _usable_loss(self.loss | changes.get("loss", {}), self.model)
            parts: dict[str, Any] = {"seed": self.seed + index, **changes, "optimiser": optimiser, "loss": loss}
            phases.append(replace(self, then=[], **parts))
        return phases


def read_recipe(name: str, overrides: list[str] | None = None) -> Recipe:
    """A file, or a shipped recipe by name. Each override is a line of TOML, such as `optimiser.rate=1e-3`."""
    try:
        table = _read_table(_locate(name, Path()), ())
        table.setdefault("loss", dict(DEFAULT_LOSS))
        for override in overrides or []:
            _merge(table, tomllib.loads(_BARE_WORD.sub(r'\1"\2"', override)))
        return recipe_from(table)
    except MarError:
        raise
    except (ValueError, TypeError, KeyError, AttributeError) as error:
        raise MarError(f"The recipe {Path(name).name} cannot be used: {error}. See docs/training.md.") from error


def recipe_from(table: dict[str, Any]) -> Recipe:
    """From a recipe's TOML, or from the JSON that a checkpoint keeps of it."""
    if "model" not in table:
        raise ValueError("it has no [model] and no base")
    model = dict(table["model"])
    loss, graphmoe = table.get("loss", DEFAULT_LOSS), model.pop("graphmoe", None)
    if graphmoe is not None and graphmoe is not False:
        model["graphmoe"] = ({} if graphmoe is True else graphmoe) | (
            {} if float(loss.get("attention", 0)) else {"calibrated": False}
        )
    spec = ModelSpec(**model)
    parts: dict[str, Any] = {
        "model": spec,
        "loss": _usable_loss(loss, spec),
        "optimiser": _optimiser_from(table.get("optimiser", {})),
    }
    recipe = Recipe(**table | parts)
    recipe.phases()
    return recipe


def _usable_loss(table: dict[str, Any], model: ModelSpec) -> dict[str, float]:
    """Without the terms that weigh nothing, and those for an output that the model lacks."""
    lacking = set(ATTENTION_TERMS if model.graphmoe is None else ())
    if model.scaling not in ("remended", "halved"):
        lacking.add("uncertainty")
    return {name: float(weight) for name, weight in table.items() if float(weight) and name not in lacking}


def _optimiser_from(table: dict[str, Any]) -> Optimiser:
    optimiser = Optimiser(**table)
    first, second = optimiser.betas  # TOML and JSON give a list.
    return replace(optimiser, betas=(first, second))


def _locate(name: str, beside: Path, but: tuple[Path, ...] = ()) -> Path:
    for path in (beside / name, RECIPES / f"{name}.toml"):
        if path.is_file() and path.resolve() not in but:
            return path.resolve()
    if but:
        raise MarError(f"The base {name!r} of {but[-1].name} is missing, or leads back to it. Name another recipe.")
    shipped = ", ".join(sorted(recipe.stem for recipe in RECIPES.glob("*.toml")))
    raise MarError(f"There is no recipe {name!r}. Give a TOML file, or one of {shipped}.")


def _read_table(path: Path, derived: tuple[Path, ...]) -> dict[str, Any]:
    table, derived = tomllib.loads(path.read_text(encoding="utf-8-sig")), (*derived, path)
    base = _read_table(_locate(table.pop("base"), path.parent, derived), derived) if "base" in table else {}
    _merge(base, table)
    return base


def _is_number(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)


def _check_types(settings: Any, prefix: str = "") -> None:
    """No number in a recipe is negative."""
    for entry in fields(settings):
        key, value = prefix + entry.name, getattr(settings, entry.name)
        if entry.type == "bool" and not isinstance(value, bool):
            raise ValueError(f"{key} is {value!r}, not true or false")
        if entry.type in ("int", "float") or (entry.type == "float | None" and value is not None):
            # TOML reads 1e6 as a float, and steps are often written so.
            whole = isinstance(value, int) or entry.type != "int" or key == "steps"
            if not (_is_number(value) and whole and 0 <= value < math.inf):
                raise ValueError(f"{key} is {value!r}, not a {'whole ' * (entry.type == 'int')}number from 0 up")


def _require(key: str, value: object, *choices: str) -> None:
    if value not in choices:
        raise ValueError(f"{key} is {value!r}, not one of {', '.join(choices)}")


def _merge(table: dict[str, Any], changes: dict[str, Any]) -> None:
    for key, value in changes.items():
        if isinstance(value, dict) and isinstance(table.get(key), dict):
            _merge(table[key], value)
        else:
            table[key] = value
