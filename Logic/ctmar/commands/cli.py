"""The `ctmar` command. Each subcommand imports what it needs when it runs, so that help and refusals are quick."""

from __future__ import annotations

import argparse
import io
import os
import signal
import sys
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn

from ctmar import METHODS, MarError, __version__
from ctmar.commands.advice import explain
from ctmar.volume.checks import OUT_OF_MEMORY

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
        metavar="VALUE",
        help="take everything from this value up, on the scan's own scale, as metal (default: find it automatically)",
    )
    scale = parser.add_mutually_exclusive_group()
    scale.add_argument(
        "--calibrate",
        nargs=2,
        type=float,
        metavar=("AIR", "TISSUE"),
        help="the values of air and soft tissue in a scan that is not in HU (default: from the histogram)",
    )
    scale.add_argument("--assume-hu", action="store_true", help="take the values as HU, whatever they look like")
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
        description="Correct one scan: a DICOM folder, NIfTI (.nii, .nii.gz), NRRD (.nrrd, .nhdr) or MetaImage "
        "(.mha, .mhd).",
    )
    correct.add_argument("input", type=_path, metavar="INPUT", help="a CT scan: a file, or a folder of DICOM files")
    correct.add_argument("output", metavar="OUTPUT", help="a file, or a folder or name without extension for DICOM")
    correct.add_argument("--series", metavar="N", help="the series number or UID, where the folder holds several")
    correct.add_argument("--labels", type=_path, metavar="FILE", help="also write 1 mild artifact, 2 severe, 3 metal")
    correct.add_argument(
        "--attention", type=_path, metavar="FILE", help="also write the artifact's size, from 0 to 1 at 200 HU"
    )
    correct.add_argument("--report", type=_path, metavar="FILE.html", help="also write a page that shows the result")
    correct.add_argument("--metal", type=_path, metavar="MASK", help="a label map that is non-zero on the metal")
    _add_settings(correct)
    correct.set_defaults(run=_correct)

    batch = commands.add_parser(
        "batch",
        help="correct every scan under a folder",
        description="Correct every scan under a folder, and write summary.csv. Run it again to resume.",
    )
    batch.add_argument("input", type=_path, metavar="IN_DIR", help="it is searched with its subfolders")
    batch.add_argument("output", type=_path, metavar="OUT_DIR", help="it mirrors the layout of IN_DIR")
    batch.add_argument(
        "--format", choices=("dicom", "nii.gz", "nii", "nrrd", "mha"), help="of the outputs (default: each input's own)"
    )
    for extra in ("labels", "attention", "report"):
        batch.add_argument(
            f"--{extra}", dest="extras", action="append_const", const=extra, help=f"also write each scan's {extra}"
        )
    batch.add_argument("--cluster", "--dask", metavar="ADDRESS", help="run on your Dask scheduler, with shared storage")
    _add_settings(batch)
    batch.set_defaults(run=_batch)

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


def _settings(arguments: argparse.Namespace) -> dict[str, Any]:
    """The fields of a `Job` that `_add_settings` has options for."""
    names = ("method", "weights", "device", "metal_threshold", "overwrite")
    calibrate = tuple(arguments.calibrate) if arguments.calibrate else not arguments.assume_hu
    return {"calibrate": calibrate, **{name: getattr(arguments, name) for name in names}}


def _correct(arguments: argparse.Namespace) -> None:
    from ctmar.commands.progress_bar import progress_bar
    from ctmar.files.job import Job

    if arguments.metal is not None and arguments.metal_threshold is not None:
        raise MarError("--metal and --metal-threshold both say where the metal is. Give only one.")
    job = Job(
        arguments.input,
        _path(arguments.output),
        dicom_output=arguments.output.endswith(("/", os.sep)),
        **{name: getattr(arguments, name) for name in ("labels", "attention", "report", "metal", "series")},
        **_settings(arguments),
    )
    with progress_bar(job.method) as progress:
        outcome = job.run(progress)
    for note in outcome.notes:
        print(note)
    print(
        f"Wrote {', '.join(map(str, job.outputs))} in {outcome.seconds:.1f} s "
        f"({outcome.method} on {outcome.device}, metal in {outcome.metal_slices} of {outcome.slices} slices)."
    )


def _batch(arguments: argparse.Namespace) -> None:
    from ctmar.commands.batch.journal import SUMMARY, Record
    from ctmar.commands.batch.run import run_batch
    from ctmar.files.job import Job

    def announce(row: Record, count: int, total: int) -> None:
        print(f"[{count}/{total}] {row['input']}: {row['status']}. {row['message']}".rstrip(), flush=True)

    form = arguments.format if arguments.format in (None, "dicom") else f".{arguments.format}"
    settings = Job(arguments.input, arguments.output, **_settings(arguments))
    rows = run_batch(settings, form, arguments.extras or (), arguments.cluster, announce)
    counts = Counter(row["status"] for row in rows)
    summary = arguments.output / SUMMARY
    print(f"Wrote {summary}: {', '.join(f'{count} {status}' for status, count in sorted(counts.items()))}.")
    if counts["failed"]:
        raise MarError(f"{counts['failed']} of {len(rows)} scans failed. {summary} gives each cause.")


def _demo(arguments: argparse.Namespace) -> None:
    from ctmar.commands.demo import NETWORKS, run_demo

    run_demo(arguments.picture, arguments.method or NETWORKS, arguments.device, arguments.overwrite)


def _fail(message: str) -> int:
    print("ctmar: error:", " ".join(message.splitlines()), file=sys.stderr)
    return FAILED


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command and return its exit status."""
    arguments = _parser().parse_args(argv)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # A console may lack the letters of a path.
    # Being told to stop unwinds like Ctrl-C, which removes half-written files.
    previous_handler = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        arguments.run(arguments)
    except (MarError, OSError) as error:
        return _fail(explain(error))
    except MemoryError:
        return _fail(OUT_OF_MEMORY)
    except KeyboardInterrupt:
        print("ctmar: interrupted.", file=sys.stderr)
        return INTERRUPTED
    finally:
        signal.signal(signal.SIGTERM, previous_handler)
    return 0
