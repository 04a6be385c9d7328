"""Outputs that appear whole or not at all, and never in place of an input."""

from __future__ import annotations

import os
import secrets
import shutil
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

from ctmar.errors import MarError, OutputExistsError


def _identity(path: Path) -> tuple[int, int | str]:
    status = path.stat()
    return status.st_dev, status.st_ino or str(path.resolve())


def check_outputs(
    outputs: Sequence[Path], inputs: Iterable[Path], overwrite: bool, folders: Collection[Path] = ()
) -> None:
    """Refuse outputs that cannot be written, or that would cost the user a file. `folders` are the DICOM ones."""
    protected = {_identity(path) for path in inputs if path.exists()}
    claimed = set()
    for path in outputs:
        if not path.parent.is_dir():
            raise MarError(f"There is no folder {path.parent}. Create it, or choose another output.")
        if not os.access(path.parent, os.W_OK):
            raise MarError(f"The folder {path.parent} is read-only. Choose another output.")
        if path.exists() and _identity(path) in protected:
            raise MarError(f"{path} is an input, and inputs are never overwritten. Choose another output.")
        if path in folders:
            _check_folder(path, protected, overwrite)
        elif any(folder.resolve() in path.resolve().parents for folder in folders):
            raise MarError(f"{path} would lie inside the DICOM output. Put it beside that folder.")
        elif path.is_dir():
            raise MarError(f"{path} is a folder. Name a file to write.")
        elif path.exists() and not overwrite:
            raise OutputExistsError(f"{path} already exists. Choose another output.")
        # Windows and macOS do not tell names apart by case.
        place = str(path.resolve()).casefold()
        if place in claimed:
            raise MarError(f"Two outputs would both be written to {path}. Give each its own name.")
        claimed.add(place)


def _check_folder(path: Path, protected: Collection[tuple[int, int | str]], overwrite: bool) -> None:
    """A series takes its folder's place in one rename, so the folder may hold nothing but an earlier result."""
    from ctmar.files.dicom_series import read_headers

    if not path.exists():
        return
    if not path.is_dir():
        raise MarError(f"{path} is a file, and a DICOM series needs a folder. Choose another output.")
    if os.path.ismount(path.resolve()) or path.samefile(Path.cwd()):
        raise MarError(f"{path} is a drive or the current folder. Name a new folder inside it.")
    held = [file for file in path.iterdir() if file.name not in (".DS_Store", "Thumbs.db")]
    if any(file.exists() and _identity(file) in protected for file in held):
        raise MarError(f"{path} holds an input, and inputs are never overwritten. Choose another output.")
    if held and not overwrite:
        raise OutputExistsError(f"{path} already exists and is not empty. Choose another output.")
    if sum(header.corrected for header in read_headers(held)) != len(held):
        raise MarError(f"{path} holds files that ctmar did not write, so it is not replaced. Name a new folder.")


@contextmanager
def staged_outputs(inputs: Iterable[Path], overwrite: bool) -> Iterator[Callable[[Path], Path]]:
    """Yield a function that gives, for an output's path, the private path to write that file or folder to.

    When the block ends without an error, everything written there moves into place. Otherwise it is removed.
    """
    with ExitStack() as stack:
        staged: dict[Path, Path] = {}

        def stage(path: Path) -> Path:
            path = path.resolve() if path.is_dir() else path
            # Beside the output, because a rename is only atomic within one file system.
            folder = path.parent / f".ctmar-{secrets.token_hex(4)}"
            # On Windows, files keep the permissions of a private folder when they move out of it.
            folder.mkdir(0o777 if os.name == "nt" else 0o700)
            stack.callback(shutil.rmtree, folder, ignore_errors=True)
            staged[path] = folder / path.name
            return staged[path]

        yield stage
        # A header moves after the data file that it names.
        moves = [
            (part, path.with_name(part.name))
            for path, private in staged.items()
            for part in sorted(private.parent.iterdir(), key=private.__eq__)
        ]
        for part, _ in moves:
            for name in part.iterdir() if part.is_dir() else [part]:
                with name.open("r+b") as file:
                    os.fsync(file.fileno())
        folders = [target for part, target in moves if part.is_dir()]
        check_outputs([target for _, target in moves], inputs, overwrite, folders)
        for part, target in moves:
            if target.is_dir():
                _replace_folder(part, target)
            else:
                part.replace(target)


def _replace_folder(new: Path, target: Path) -> None:
    earlier = new.with_name(new.name + ".earlier")
    new.chmod(target.stat().st_mode)  # The user may have made the folder private.
    try:
        target.rename(earlier)
        new.rename(target)
    finally:
        if not target.exists():
            earlier.rename(target)
