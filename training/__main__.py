"""python -m training models | simulate | convert | train | finetune | evaluate | analyse"""

from __future__ import annotations

import argparse
import os
import sys
from pathlib import Path

from ctmar.errors import MarError
from training.simulator.settings import PRESETS


def list_models(arguments: argparse.Namespace) -> None:
    from ctmar.networks.model import Model
    from training.fitting.recipe import RECIPES, read_recipe

    for name in sorted(path.stem for path in RECIPES.glob("*.toml")):
        model = Model(read_recipe(name).model)
        print(f"{name:28}{sum(parameter.numel() for parameter in model.parameters()):>12,}")


def simulate(arguments: argparse.Namespace) -> None:
    from training.data.cases import simulate_folder

    options = arguments.seed, arguments.workers, arguments.keep
    simulate_folder(arguments.clean, arguments.cases, arguments.count, PRESETS[arguments.preset], *options)


def convert(arguments: argparse.Namespace) -> None:
    from training.data import datasets

    datasets.convert(arguments.data, arguments.cases, arguments.split, arguments.hold_out, arguments.workers)


def train(arguments: argparse.Namespace) -> None:
    from training.fitting import trainer
    from training.fitting.recipe import read_recipe

    recipe = read_recipe(arguments.recipe, arguments.set)
    trainer.train(recipe, arguments.cases, arguments.validation, arguments.out, arguments.device, arguments.start)


def finetune(arguments: argparse.Namespace) -> None:
    from training.fitting.finetune import fine_tune

    options = arguments.method, arguments.count, arguments.workers, arguments.device, arguments.set
    if best := fine_tune(arguments.scans, arguments.out, *options):
        print(f"The weights that did best on the held-out patients: {best}")
    else:
        print("Nothing did better than the shipped weights on the held-out patients. Keep using those.")


def evaluate(arguments: argparse.Namespace) -> None:
    _check_folders(arguments.table, arguments.sheet)
    for option, protocols in _PROTOCOL_OPTIONS.items():
        if getattr(arguments, option) and arguments.protocol not in protocols:
            raise MarError(f"--{option} does not go with this protocol. Choose --protocol {' or '.join(protocols)}.")
    table = {"simulated": _on_simulated, "fid": _on_real}.get(arguments.protocol, _on_pairs)(arguments)
    print(table)
    if arguments.table:
        arguments.table.write_text(table + "\n", encoding="utf-8")


_PROTOCOL_OPTIONS = {
    "baseline": ("graphmar",),
    "reference": ("fid",),
    "count": ("simulated", "graphmar", "marmamba", "aapm"),
    "sheet": ("simulated", "graphmar", "marmamba", "aapm"),
}


def _on_simulated(arguments: argparse.Namespace) -> str:
    from training.evaluation import quality
    from training.evaluation.methods import open_engine

    engines = {name: open_engine(name, arguments.device) for name in arguments.methods}
    options = arguments.count or 200, arguments.seed, PRESETS[arguments.preset], arguments.sheet
    return quality.evaluate(engines, arguments.data, *options)


def _on_pairs(arguments: argparse.Namespace) -> str:
    from ctmar.devices import choose_device
    from training.data.datasets import open_dataset
    from training.evaluation import aapm, protocols, report
    from training.evaluation.methods import open_method

    protocol: protocols.Protocol = protocols.GraphMARProtocol()
    if arguments.protocol == "marmamba":
        protocol = protocols.MARMambaProtocol(None if arguments.no_lpips else choose_device(arguments.device)[0])
    elif arguments.protocol == "aapm":
        protocol = aapm.AAPMProtocol(open_method("nmar", arguments.device, bare=False))
    entries = open_dataset(arguments.data, arguments.split)[: arguments.count]
    methods = {name: open_method(name, arguments.device, protocol.bare) for name in arguments.methods}
    return report.evaluate(entries, methods, protocol, arguments.baseline, arguments.sheet)


def _on_real(arguments: argparse.Namespace) -> str:
    from training.evaluation import fid

    if not arguments.reference:
        raise MarError("FID compares with metal-free scans. Name a folder of them with --reference.")
    return fid.evaluate(arguments.data, arguments.reference, arguments.methods, arguments.device)


def analyse(arguments: argparse.Namespace) -> None:
    from training.evaluation import analysis
    from training.evaluation.methods import open_engine

    _check_folders(arguments.picture)
    model = open_engine(arguments.weights, "cpu").model
    if model is None:
        raise MarError(f"{arguments.weights} is not a network. Give graphmar, marmamba or a weight file.")
    analysis.draw(model, *analysis.read_slice(arguments.scan, arguments.slice), arguments.picture, arguments.level)


def _check_folders(*outputs: Path | None) -> None:
    for path in outputs:
        if path and (path.is_dir() or not path.parent.is_dir()):
            raise MarError(f"{path} cannot be written. Name a file in a folder that exists.")


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError("give a whole number from 1 up")
    return int(text)


def _natural(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError("give a whole number from 0 up")
    return int(text)


def _picture(text: str) -> Path:
    if not text.lower().endswith((".png", ".jpg", ".pdf", ".svg")):
        raise argparse.ArgumentTypeError("name a .png, .jpg, .pdf or .svg file")
    return Path(text)


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m training", description="Make and judge weights for ctmar.")
    commands = parser.add_subparsers(required=True)
    workers, run = (argparse.ArgumentParser(add_help=False) for _ in range(2))
    workers.add_argument("--workers", type=_positive, default=os.cpu_count())
    run.add_argument("--out", type=Path, required=True)
    run.add_argument("--device", default="auto")
    run.add_argument("--set", action="append", metavar="KEY=VALUE", help="override a setting of the recipe")

    commands.add_parser("models", help="list the networks and their sizes").set_defaults(run=list_models)

    command = commands.add_parser("simulate", parents=[workers], help="add metal to metal-free CT, as training cases")
    command.add_argument("clean", type=Path, help="a folder of metal-free CT volumes")
    command.add_argument("cases", type=Path, help="the folder to write")
    command.add_argument("--count", type=_positive, default=1000)
    command.add_argument("--seed", type=_natural, default=0)
    command.add_argument("--preset", choices=PRESETS, default="varied")
    command.add_argument(
        "--keep", type=_positive, help="keep only the newest this many, for a trainer running beside it"
    )
    command.set_defaults(run=simulate)

    command = commands.add_parser("convert", parents=[workers], help="write a published data set as training cases")
    command.add_argument("data", type=Path, help="SynDeepLesion, a set in Quad-Net's layout, or AAPM CT-MAR")
    command.add_argument("cases", type=Path, help="the folder in which to write train and val")
    command.add_argument("--split", default="train")
    command.add_argument("--hold-out", type=float, default=0.02, help="the share of patients kept for validation")
    command.set_defaults(run=convert)

    command = commands.add_parser("train", parents=[run], help="train from a recipe, or resume a stopped run")
    command.add_argument("recipe", help="a TOML file, or the name of one in training/recipes")
    command.add_argument("--cases", type=Path, required=True)
    command.add_argument("--validation", type=Path, required=True, help="cases made from other patients")
    command.add_argument("--start", type=Path, help="weights to go on from")
    command.set_defaults(run=train)

    command = commands.add_parser("finetune", parents=[run, workers], help="adapt the shipped weights to your scans")
    command.add_argument("scans", type=Path, help="metal-free CT, with one file or folder for each patient")
    command.add_argument("--method", choices=("graphmar", "marmamba"), default="graphmar")
    command.add_argument("--count", type=_positive, default=1000, help="how many cases to simulate")
    command.set_defaults(run=finetune)

    command = commands.add_parser("evaluate", help="measure methods on simulated cases, or by a published protocol")
    command.add_argument("data", type=Path, help="metal-free CT to simulate from, a data set, or for FID real scans")
    command.add_argument("methods", nargs="+", help="method names, weight files, or folders of any method's outputs")
    command.add_argument(
        "--protocol", choices=("simulated", "graphmar", "marmamba", "aapm", "fid"), default="simulated"
    )
    command.add_argument(
        "--count", type=_positive, help="how many cases; by default 200 simulated ones, or a whole set"
    )
    command.add_argument("--seed", type=_natural, default=2)
    command.add_argument("--preset", choices=PRESETS, default="varied", help="the simulator's")
    command.add_argument("--split", default="test", help="the data set's")
    command.add_argument("--baseline", metavar="METHOD", help="also give the others' normalised gain over this one")
    command.add_argument("--reference", type=Path, help="for FID: a folder of metal-free CT")
    command.add_argument("--no-lpips", action="store_true", help="leave LPIPS out of MARMamba's protocol")
    command.add_argument("--device", default="auto")
    command.add_argument("--table", type=Path, help="also write the table into this Markdown file")
    command.add_argument("--sheet", type=_picture, help="also draw some cases into this PNG")
    command.set_defaults(run=evaluate)

    command = commands.add_parser("analyse", help="draw GraphMoE's routing maps, or the FMB's directional energy")
    command.add_argument("weights", help="graphmar, marmamba or a weight file")
    command.add_argument("scan", type=Path, help="a CT volume with metal")
    command.add_argument("picture", type=_picture)
    command.add_argument("--slice", type=int, help="from 0, feet first; by default the one with the most metal")
    command.add_argument("--level", type=int, choices=range(4), default=1, help="downsamplings before the FMB")
    command.set_defaults(run=analyse)
    return parser


def main(argv: list[str] | None = None) -> None:
    arguments = build_parser().parse_args(argv)
    try:
        arguments.run(arguments)
    except MarError as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        print("Stopped. The same command goes on from what was saved.", file=sys.stderr)
        sys.exit(130)


if __name__ == "__main__":
    main()
