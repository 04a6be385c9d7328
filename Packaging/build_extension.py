"""Build the archive for Slicer's "Install from file", and the Extensions Index entry, without a Slicer build tree."""

from __future__ import annotations

import argparse
import json
import re
import shutil
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
NAME = "MetalArtifactReduction"
SLICER_VERSIONS = ("5.10", "5.11", "5.12", "5.13")
BRANCH = "main"
SCHEMA = (
    "https://raw.githubusercontent.com/Slicer/Slicer/main/Schemas/slicer-extension-catalog-entry-schema-v1.0.1.json#"
)


def listed_files() -> dict[str, Path]:
    """The source of each installed file, by its path inside qt-scripted-modules."""
    files = {}
    for entry in (ROOT / "Packaging/files.txt").read_text("utf-8").splitlines():
        if entry and not entry.startswith("#"):
            for path in sorted((ROOT / entry).rglob("*")) if (ROOT / entry).is_dir() else [ROOT / entry]:
                parts = path.relative_to(ROOT).parts[1:]
                if not (path.is_dir() or any(part.startswith((".", "__pycache__")) for part in parts)):
                    files["/".join(parts)] = path
    return files


def metadata() -> dict[str, str]:
    """The EXTENSION_ variables of CMakeLists.txt, under the keys of a description file."""
    found = re.findall(r'^set\(EXTENSION_([A-Z]+) "(.*)"\)', (ROOT / "CMakeLists.txt").read_text("utf-8"), re.M)
    values = {key.lower(): value for key, value in found}
    return {"scm": "git", "scmurl": values["homepage"] + ".git", "scmrevision": BRANCH, **values, "enabled": "1"}


def index_entry() -> dict[str, object]:
    values = metadata()
    return {
        "$schema": SCHEMA,
        "build_dependencies": values["depends"].split(),
        "build_subdirectory": ".",
        "category": values["category"],
        "scm_revision": BRANCH,
        "scm_url": values["scmurl"],
        "tier": 1,
    }


def build_archive(output: Path, versions: list[str], macos_revision: int | None) -> Path:
    """Slicer looks only in the folders named after its own version, so each version has a copy."""
    system = f"macosx-{macos_revision}" if macos_revision else "win-linux"
    name = f"{NAME}-Slicer-{'_'.join(versions)}-{system}"
    description = "".join(f"{key} {value}\n" for key, value in metadata().items())
    with tempfile.TemporaryDirectory() as staging:
        top = Path(staging, NAME)
        if macos_revision:
            top = top / f"Slicer.app/Contents/Extensions-{macos_revision}" / NAME
        for version in versions:
            for relative, source in listed_files().items():
                target = top / f"lib/Slicer-{version}/qt-scripted-modules" / relative
                target.parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(source, target)
            share = top / f"share/Slicer-{version}"
            share.mkdir(parents=True)
            (share / f"{NAME}.s4ext").write_text(description, "utf-8")
            shutil.copyfile(ROOT / "LICENSE", share / "LICENSE")
        return Path(shutil.make_archive(str(output / name), "zip", staging, NAME))


def _version(text: str) -> str:
    match = re.fullmatch(r"(\d+)\.(\d+)(\.\d+)?", text)
    if not match or (int(match[1]), int(match[2])) < (5, 10):
        raise argparse.ArgumentTypeError(f"{text} is not a Slicer version from 5.10 on, such as 5.12")
    return f"{match[1]}.{match[2]}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--slicer", type=_version, action="append", help=f"default: {', '.join(SLICER_VERSIONS)}")
    parser.add_argument("--macos-revision", type=int, help="build for macOS: the value of slicer.app.revision")
    parser.add_argument("--output", type=Path, default=ROOT / "dist")
    arguments = parser.parse_args()
    output = arguments.output.resolve()
    output.mkdir(parents=True, exist_ok=True)
    versions = list(dict.fromkeys(arguments.slicer or SLICER_VERSIONS))
    print(f"Wrote {build_archive(output, versions, arguments.macos_revision)}")
    (output / f"{NAME}.json").write_text(json.dumps(index_entry(), indent=2) + "\n", "utf-8")
    print(f"Wrote {output / NAME}.json, the Extensions Index entry")
    if "example.org" in metadata()["homepage"]:
        print("Before submitting that entry, set the addresses at the top of CMakeLists.txt.")


if __name__ == "__main__":
    main()
