"""python -m training models | simulate | train | evaluate"""

from __future__ import annotations

import argparse
import os
import sys
from pathlib import Path

from ctmar.errors import MarError


def list_models(arguments: argparse.Namespace) -> None:
    from ctmar.model import Model
    from training.recipe import RECIPES, read_recipe

    for path in sorted(RECIPES.glob("*.toml")):
        model = Model(read_recipe(str(path)).model)
        print(f"{path.stem:28}{sum(parameter.numel() for parameter in model.parameters()):>12,}")


def simulate(arguments: argparse.Namespace) -> None:
    from training.cases import simulate_folder
    from training.simulator.settings import PRESETS

    if arguments.preset not in PRESETS:
        raise MarError(f"There is no preset {arguments.preset!r}. Choose one of {', '.join(PRESETS)}.")
    options = arguments.seed, arguments.workers, arguments.keep
    simulate_folder(arguments.clean, arguments.cases, arguments.count, PRESETS[arguments.preset], *options)


def train(arguments: argparse.Namespace) -> None:
    from training.recipe import read_recipe
    from training.trainer import Trainer

    recipe = read_recipe(arguments.recipe, arguments.set)
    Trainer(recipe, arguments.cases, arguments.validation, arguments.out, arguments.device, arguments.start).run()


def evaluate(arguments: argparse.Namespace) -> None:
    from ctmar import METHODS
    from ctmar.engine import Engine
    from training import quality
    from training.simulator.settings import Settings

    engines = {
        name: Engine(name, None, arguments.device) if name in METHODS else Engine("graphmar", name, arguments.device)
        for name in arguments.methods
    }
    print(quality.evaluate(engines, arguments.clean, arguments.count, arguments.seed, Settings(), arguments.sheet))


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m training", description="Make and judge weights for ctmar.")
    commands = parser.add_subparsers(required=True)

    commands.add_parser("models", help="list the networks and their sizes").set_defaults(run=list_models)

    command = commands.add_parser("simulate", help="add metal to metal-free CT and write training cases")
    command.add_argument("clean", type=Path, help="a folder of metal-free CT volumes")
    command.add_argument("cases", type=Path, help="the folder to write")
    command.add_argument("--count", type=int, default=1000)
    command.add_argument("--seed", type=int, default=0)
    command.add_argument("--preset", default="varied")
    command.add_argument("--workers", type=int, default=os.cpu_count())
    command.add_argument("--keep", type=int, help="keep only the newest this many, for a trainer running beside it")
    command.set_defaults(run=simulate)

    command = commands.add_parser("train", help="train from a recipe; the same command resumes a stopped run")
    command.add_argument("recipe", help="a TOML file, or the name of one in training/recipes")
    command.add_argument("--cases", type=Path, required=True)
    command.add_argument("--validation", type=Path, required=True, help="cases made from other patients")
    command.add_argument("--out", type=Path, required=True)
    command.add_argument("--start", type=Path, help="weights to go on from")
    command.add_argument("--device", default="auto")
    command.add_argument("--set", action="append", metavar="KEY=VALUE", help="override a setting of the recipe")
    command.set_defaults(run=train)

    command = commands.add_parser("evaluate", help="measure methods on cases simulated from metal-free CT")
    command.add_argument("clean", type=Path, help="a folder of metal-free CT volumes that were not trained on")
    command.add_argument("methods", nargs="+", help="method names, or weight files")
    command.add_argument("--count", type=int, default=200)
    command.add_argument("--seed", type=int, default=2)
    command.add_argument("--device", default="auto")
    command.add_argument("--sheet", type=Path, help="also draw the first cases into this PNG")
    command.set_defaults(run=evaluate)
    return parser


def main() -> None:
    arguments = build_parser().parse_args()
    try:
        arguments.run(arguments)
    except MarError as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
