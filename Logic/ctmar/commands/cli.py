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
from ctmar.segments import BONE_HU
from ctmar.volume.checks import OUT_OF_MEMORY

FAILED, MISUSED, INTERRUPTED = 1, 2, 130
_EXTRAS = {
    "labels": ("FILE", "a label map: 1 mild artifact, 2 severe, 3 metal"),
    "attention": ("FILE", "the artifact's size, from 0 to 1 at 200 HU"),
    "uncertainty": ("FILE", "the error that is expected to remain, in HU"),
    "segments": ("FILE", "1 metal and 2 bone: named in .seg.nrrd, or as DICOM SEG in .dcm"),
    "models": ("FOLDER", "bone.stl and metal.stl"),
    "report": ("FILE.html", "a page that shows the result"),
}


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
    parser.add_argument(
        "--blend",
        nargs=2,
        type=float,
        metavar=("THRESHOLD", "TAU"),
        help="correct fully where attention exceeds THRESHOLD, and by the share TAU elsewhere",
    )
    parser.add_argument(
        "--bone-threshold",
        type=float,
        default=BONE_HU,
        metavar="HU",
        help="for segments and models (default: %(default)g)",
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
        description="Correct one scan: a DICOM folder, NIfTI (.nii, .nii.gz), NRRD (.nrrd, .nhdr) or MetaImage "
        "(.mha, .mhd).",
    )
    correct.add_argument("input", type=_path, metavar="INPUT", help="a CT scan: a file, or a folder of DICOM files")
    correct.add_argument("output", metavar="OUTPUT", help="a file, or a folder or name without extension for DICOM")
    correct.add_argument("--series", metavar="N", help="the series number or UID, where the folder holds several")
    for extra, (value, meaning) in _EXTRAS.items():
        correct.add_argument(f"--{extra}", type=_path, metavar=value, help=f"also write {meaning}")
    region = correct.add_mutually_exclusive_group()
    region.add_argument(
        "--region",
        type=_path,
        metavar="FILE",
        help="correct only inside this mask, or this ROI from Slicer (.mrk.json)",
    )
    region.add_argument(
        "--box",
        nargs=6,
        type=float,
        metavar=("L1", "P1", "S1", "L2", "P2", "S2"),
        help="correct only between two opposite corners, in mm in LPS",
    )
    correct.add_argument("--metal", type=_path, metavar="MASK", help="a label map that is non-zero on the metal")
    _add_settings(correct)
    correct.set_defaults(run=_correct)

    batch = commands.add_parser(
        "batch",
        help="correct every scan under a folder",
        description="Correct every scan under a folder, and write summary.csv and index.html. Run it again to resume.",
    )
    batch.add_argument("input", type=_path, metavar="IN_DIR", help="it is searched with its subfolders")
    batch.add_argument("output", type=_path, metavar="OUT_DIR", help="it mirrors the layout of IN_DIR")
    batch.add_argument(
        "--format", choices=("dicom", "nii.gz", "nii", "nrrd", "mha"), help="of the outputs (default: each input's own)"
    )
    for extra, (_, meaning) in _EXTRAS.items():
        batch.add_argument(
            f"--{extra}", dest="extras", action="append_const", const=extra, help=f"also write {meaning}"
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
    names = ("method", "weights", "device", "metal_threshold", "bone_threshold", "overwrite")
    calibrate = tuple(arguments.calibrate) if arguments.calibrate else not arguments.assume_hu
    blend = arguments.blend and tuple(arguments.blend)
    return {"calibrate": calibrate, "blend": blend, **{name: getattr(arguments, name) for name in names}}


def _correct(arguments: argparse.Namespace) -> None:
    from ctmar.commands.progress_bar import progress_bar
    from ctmar.files.job import Job

    if arguments.metal is not None and arguments.metal_threshold is not None:
        raise MarError("--metal and --metal-threshold both say where the metal is. Give only one.")
    job = Job(
        arguments.input,
        _path(arguments.output),
        dicom_output=arguments.output.endswith(("/", os.sep)),
        region=tuple(arguments.box) if arguments.box else arguments.region,
        **{name: getattr(arguments, name) for name in (*_EXTRAS, "metal", "series")},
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
    from ctmar.commands.batch.journal import Record
    from ctmar.commands.batch.run import run_batch
    from ctmar.commands.batch.summary import INDEX, SUMMARY
    from ctmar.files.job import Job

    def announce(row: Record, count: int, total: int) -> None:
        print(f"[{count}/{total}] {row['input']}: {row['status']}. {row['message']}".rstrip(), flush=True)

    form = arguments.format if arguments.format in (None, "dicom") else f".{arguments.format}"
    settings = Job(arguments.input, arguments.output, **_settings(arguments))
    rows, (summary, index) = run_batch(settings, form, arguments.extras or (), arguments.cluster, announce)
    counts = Counter(row["status"] for row in rows)
    for path, name in ((summary, SUMMARY), (index, INDEX)):
        if path.name != name:
            print(f"{name} was edited or is open in another program, so it is left as it was.")
    print(f"Wrote {summary} and {index.name}: {', '.join(f'{n} {status}' for status, n in sorted(counts.items()))}.")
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
