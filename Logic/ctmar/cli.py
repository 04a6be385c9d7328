"""The `ctmar` command. Each subcommand imports what it needs when it runs, so that help and refusals are quick."""

from __future__ import annotations

import argparse
import signal
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from ctmar import METHODS, MarError, __version__

FAILED, MISUSED, INTERRUPTED = 1, 2, 130


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(MISUSED, f"ctmar: error: {message}. See '{self.prog} --help'.\n")


def _path(text: str) -> Path:
    return Path(text).expanduser()


def _add_device(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--device", default="auto", metavar="D", help="cpu, cuda, cuda:1, ... (default: CUDA when it is usable)"
    )


def _add_settings(parser: argparse.ArgumentParser) -> None:
    """The options that say how to correct, whichever scan it is."""
    parser.add_argument(
        "--method", choices=METHODS, default=METHODS[0], type=str.lower, help="how to correct (default: %(default)s)"
    )
    parser.add_argument("--weights", type=_path, metavar="FILE", help="weights to use in place of the shipped ones")
    _add_device(parser)
    parser.add_argument(
        "--metal-threshold",
        type=float,
        metavar="HU",
        help="take everything from this value up as metal (default: find it automatically)",
    )
    parser.add_argument("--overwrite", action="store_true", help="replace existing outputs (never an input)")


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(
        prog="ctmar",
        description="Reduce metal artifacts in CT scans, from the images alone.",
        epilog="Research software, not a medical device.",
    )
    parser.add_argument("--version", action="version", version=f"ctmar {__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND", title="commands")

    correct = commands.add_parser(
        "correct",
        help="correct one scan",
        description="Correct one scan. Files are NIfTI (.nii, .nii.gz), NRRD (.nrrd, .nhdr) or MetaImage (.mha, .mhd).",
    )
    correct.add_argument("input", type=_path, metavar="INPUT", help="a CT scan in Hounsfield units")
    correct.add_argument("output", type=_path, metavar="OUTPUT", help="the corrected scan")
    correct.add_argument("--labels", type=_path, metavar="FILE", help="also write 1 mild artifact, 2 severe, 3 metal")
    correct.add_argument(
        "--attention", type=_path, metavar="FILE", help="also write the artifact's size, from 0 to 1 at 200 HU"
    )
    correct.add_argument("--metal", type=_path, metavar="MASK", help="a label map that is non-zero on the metal")
    _add_settings(correct)
    correct.set_defaults(run=_correct)

    demo = commands.add_parser(
        "demo",
        help="correct a built-in phantom and draw the result",
        description="Correct a built-in phantom, print the error before and after, and draw the result.",
    )
    demo.add_argument(
        "picture", nargs="?", type=_path, default="demo.png", metavar="PICTURE", help="a PNG (default: %(default)s)"
    )
    demo.add_argument(
        "--method", choices=METHODS, action="append", type=str.lower, help="may be repeated (default: both networks)"
    )
    _add_device(demo)
    demo.add_argument("--overwrite", action="store_true", help="replace an existing picture")
    demo.set_defaults(run=_demo)
    return parser


def _correct(arguments: argparse.Namespace) -> None:
    from ctmar.files.job import Job
    from ctmar.progress_bar import progress_bar

    if arguments.metal is not None and arguments.metal_threshold is not None:
        raise MarError("--metal and --metal-threshold both say where the metal is. Give only one.")
    started = time.perf_counter()
    job = Job(**{name: value for name, value in vars(arguments).items() if name != "run"})
    with progress_bar(job.method) as progress:
        result = job.run(progress)
    for note in result.notes:
        print(note)
    has_metal = result.metal.any(axis=(-2, -1))
    print(
        f"Wrote {', '.join(map(str, job.outputs))} in {time.perf_counter() - started:.1f} s "
        f"({result.method} on {result.device}, metal in {has_metal.sum()} of {has_metal.size} slices)."
    )


def _demo(arguments: argparse.Namespace) -> None:
    from ctmar.demo import NETWORKS, run_demo

    run_demo(arguments.picture, arguments.method or NETWORKS, arguments.device, arguments.overwrite)


def _fail(message: str) -> int:
    print("ctmar: error:", " ".join(message.splitlines()), file=sys.stderr)
    return FAILED


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command and return its exit status."""
    arguments = _parser().parse_args(argv)
    # Being told to stop unwinds like Ctrl-C, which removes half-written files.
    previous_handler = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        arguments.run(arguments)
    except (MarError, OSError) as error:
        return _fail(str(error))
    except MemoryError:
        return _fail("There is not enough memory for this scan. Close other programs, or crop it around the metal.")
    except KeyboardInterrupt:
        print("ctmar: interrupted.", file=sys.stderr)
        return INTERRUPTED
    finally:
        signal.signal(signal.SIGTERM, previous_handler)
    return 0
