"""Outputs that appear whole or not at all, and never in place of an input."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from ctmar.errors import MarError


def check_outputs(outputs: Sequence[Path], inputs: Iterable[Path], overwrite: bool) -> None:
    """Refuse outputs that cannot be written, or that would cost the user a file."""
    inputs = [path for path in inputs if path.exists()]
    claimed = set()
    for path in outputs:
        if not path.parent.is_dir():
            raise MarError(f"There is no folder {path.parent}. Create it, or choose another output.")
        if not os.access(path.parent, os.W_OK):
            raise MarError(f"The folder {path.parent} is read-only. Choose another output.")
        if path.is_dir():
            raise MarError(f"{path} is a folder. Name a file to write.")
        if path.exists() and any(path.samefile(source) for source in inputs):
            raise MarError(f"{path} is an input, and inputs are never overwritten. Choose another output.")
        if path.exists() and not overwrite:
            raise MarError(f"{path} already exists. Choose another output, or pass --overwrite.")
        # Windows and macOS do not tell names apart by case.
        place = str(path.resolve()).casefold()
        if place in claimed:
            raise MarError(f"Two outputs would both be written to {path}. Give each its own name.")
        claimed.add(place)


@contextmanager
def staged_outputs(inputs: Iterable[Path], overwrite: bool) -> Iterator[Callable[[Path], Path]]:
    """Yield a function that gives, for an output's path, the private path to write it to.

    When the block ends without an error, everything written there moves into place. Otherwise it is removed.
    """
    with ExitStack() as stack:
        staged: dict[Path, Path] = {}

        def stage(path: Path) -> Path:
            # Beside the output, because a rename is only atomic within one file system.
            folder = stack.enter_context(TemporaryDirectory(prefix=".ctmar-", dir=path.parent))
            staged[path] = Path(folder, path.name)
            return staged[path]

        yield stage
        # A header moves after the data file that it names.
        moves = [
            (part, path.with_name(part.name))
            for path, private in staged.items()
            for part in sorted(private.parent.iterdir(), key=private.__eq__)
        ]
        for part, _ in moves:
            with part.open("r+b") as file:
                os.fsync(file.fileno())
        check_outputs([target for _, target in moves], inputs, overwrite)
        for part, target in moves:
            part.replace(target)
