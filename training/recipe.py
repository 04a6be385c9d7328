"""Recipes: TOML files that say what to train and how."""

from __future__ import annotations

import sys
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ctmar.errors import MarError
from ctmar.model import ModelSpec

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

RECIPES = Path(__file__).with_name("recipes")


@dataclass(frozen=True)
class Optimiser:
    name: str = "muon"
    rate: float = 2e-3
    betas: tuple[float, float] = (0.9, 0.99)
    weight_decay: float = 0.02
    clip: float = 2.0
    warm_up: float = 0.02
    """The share of the run over which the rate rises."""
    decay: float = 0.7
    """The share of the run, at its end, over which the rate falls to zero."""

    def rate_at(self, done: float) -> float:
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
    seed: int = 0
    loss: dict[str, float] = field(default_factory=lambda: {"restoration": 1.0})
    optimiser: Optimiser = field(default_factory=Optimiser)
    compile: bool = False
    """On CUDA: compile the network, and replay each step from a CUDA graph."""
    pool_gigabytes: float = 4.0
    validations: int = 10
    validation_crops: int = 256


def read_recipe(name: str, overrides: list[str] | None = None) -> Recipe:
    """A file, or a shipped recipe by name. Each override is a line of TOML, such as `optimiser.rate=1e-3`."""
    path = Path(name) if Path(name).is_file() else RECIPES / f"{name}.toml"
    if not path.is_file():
        shipped = ", ".join(sorted(recipe.stem for recipe in RECIPES.glob("*.toml")))
        raise MarError(f"There is no recipe {name!r}. Give a TOML file, or one of {shipped}.")
    try:
        table = tomllib.loads(path.read_text(encoding="utf-8-sig"))
        for override in overrides or []:
            _merge(table, tomllib.loads(override))
        parts: dict[str, Any] = {
            "model": ModelSpec(**table["model"]),
            "optimiser": Optimiser(**table.get("optimiser", {})),
        }
        return Recipe(**table | parts)
    except (ValueError, TypeError, KeyError) as error:
        raise MarError(f"The recipe {path.name} cannot be used: {error}. See docs/training.md.") from error


def _merge(table: dict[str, Any], changes: dict[str, Any]) -> None:
    for key, value in changes.items():
        if isinstance(value, dict) and isinstance(table.get(key), dict):
            _merge(table[key], value)
        else:
            table[key] = value
