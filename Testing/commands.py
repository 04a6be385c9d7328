"""Running `ctmar correct` in the working folder."""

from pathlib import Path

import SimpleITK as sitk

from ctmar.commands.cli import main


def correct(*arguments):
    return main(["correct", "--method", "li", *map(str, arguments)])


def voxels(name):
    return sitk.GetArrayFromImage(sitk.ReadImage(name))


def folder():
    return {path: path.is_file() and path.read_bytes() for path in Path().rglob("*")}


def refused(capfd, cause, *arguments):
    """Checks that a command fails with one line that names the cause, and changes no file."""
    before = folder()
    capfd.readouterr()
    assert correct(*arguments) == 1
    (line,) = capfd.readouterr().err.splitlines()
    assert line.startswith("ctmar: error: ") and cause in line, line
    assert folder() == before
    return line
