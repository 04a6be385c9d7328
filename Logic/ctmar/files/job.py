"""One scan, from its files to its outputs."""

from __future__ import annotations

import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from ctmar import __version__
from ctmar.api import METHODS, Progress
from ctmar.errors import MarError
from ctmar.files import Scan, read_scan, regions
from ctmar.files.images import NIFTI, SUFFIXES, check_fits, files_of, suffix_of, write_image
from ctmar.files.outputs import check_outputs, staged_outputs
from ctmar.files.regrid import Grid
from ctmar.files.seg_nrrd import SEG_NRRD, segment_keys
from ctmar.files.stl import model_folder, write_stl
from ctmar.result import Result, check_blend
from ctmar.segments import BONE_HU, SEGMENTS, check_threshold
from ctmar.segments.region import correct_region
from ctmar.volume.calibration import Calibrate
from ctmar.volume.orientation import Orientation, mask_on_grid

NO_UNCERTAINTY = "This method or these weights give no uncertainty. Choose a shipped network, or do not ask for it."
ONLY_THE_REGION = "Only the region was corrected. Outside it the artifact remains, and attention and uncertainty are 0."

Stage = Callable[[Path], Path]


@dataclass(frozen=True)
class Outcome:
    """What a job did. It holds no voxels and no identifiers."""

    method: str
    device: str
    slices: int
    metal_slices: int
    seconds: float
    notes: tuple[str, ...]
    artifact_cm3: float
    uncertain_cm3: float | None
    maker: str
    """The software's version and the weights."""


@dataclass(frozen=True)
class Job:
    """What `ctmar correct` does. It holds only paths and settings, so it can be sent to another process."""

    input: Path
    output: Path
    labels: Path | None = None
    attention: Path | None = None
    report: Path | None = None
    metal: Path | None = None
    series: str | None = None
    dicom_files: tuple[Path, ...] = ()
    """The files of the series, where they are already known. `input` is then not searched."""
    stack: int = 0
    """Which stack of `dicom_files`, since one multi-frame file may hold several."""
    dicom_output: bool = False
    """Write DICOM even if the name of `output` has a dot in it."""
    method: str = METHODS[0]
    weights: Path | None = None
    device: str = "auto"
    metal_threshold: float | None = None
    calibrate: Calibrate = True
    overwrite: bool = False
    uncertainty: Path | None = None
    segments: Path | None = None
    models: Path | None = None
    """A folder."""
    bone_threshold: float = BONE_HU
    blend: tuple[float, float] | None = None
    """The arguments of `Result.blend`."""
    region: Path | tuple[float, ...] | None = None
    """A mask, a .mrk.json file, or two opposite corners in LPS."""
    kept: frozenset[Path] = frozenset()
    """Outputs that are already there, and are left as they are."""

    @property
    def parts(self) -> dict[str, Path]:
        """What is to be written, by its option's name or, for a model, its file's."""
        names = ("output", "labels", "attention", "uncertainty", "segments", "report")
        parts = {name: getattr(self, name) for name in names}
        parts |= {segment.model_name: self.models / segment.model_name for segment in SEGMENTS if self.models}
        return {name: path for name, path in parts.items() if path and path not in self.kept}

    @property
    def outputs(self) -> list[Path]:
        return list(self.parts.values())

    @property
    def images(self) -> dict[str, Path]:
        """The parts that are volume files."""
        names = ["labels", "attention", "uncertainty"]
        names += ["output"] * (not self.writes_dicom) + ["segments"] * (not self.writes_seg)
        return {name: path for name, path in self.parts.items() if name in names}

    @property
    def files(self) -> list[Path]:
        """The outputs, and the data files that go with them."""
        return [*self.outputs, *(file for path in self.images.values() for file in files_of(path)[1:])]

    @property
    def writes_dicom(self) -> bool:
        named = self.output.name.lower().endswith(SUFFIXES)
        is_folder = self.dicom_output or (not named and (self.output.is_dir() or not self.output.suffix))
        return is_folder and "output" in self.parts

    @property
    def writes_seg(self) -> bool:
        return "segments" in self.parts and self.parts["segments"].suffix.lower() == ".dcm"

    def check_settings(self) -> None:
        check_threshold(self.bone_threshold)
        if self.blend:
            check_blend(*self.blend)
        if self.uncertainty and not self._gives_uncertainty():
            raise MarError(NO_UNCERTAINTY)
        if self.report and self.report.suffix.lower() not in (".html", ".htm"):
            raise MarError(f"The report is a web page, but {self.report} is not named as one. End its name in .html.")

    def run(self, progress: Progress | None = None) -> Outcome:
        """Correct the scan and write the outputs. Whatever can be refused is refused before the correction starts."""
        started = time.perf_counter()
        self.check_settings()
        inputs = [path for path in (self.input, self.metal, self.weights, self.region) if isinstance(path, Path)]
        self._check_outputs(inputs)
        scan = self._read()
        inputs += scan.sources
        metal = None if self.metal is None else _read_mask(self.metal, scan, inputs)
        inside = self._read_region(scan, inputs)
        self._check_outputs(inputs)
        self._check_formats(scan)
        grids = {part: Grid(scan, shear=suffix_of(path) not in NIFTI) for part, path in self.images.items()}
        grids |= {"models": Grid(scan, shear=True)} if self.models else {}

        options = {
            name: getattr(self, name) for name in ("method", "weights", "device", "metal_threshold", "calibrate")
        }
        result = correct_region(scan, inside, metal=metal, progress=progress, **options)
        if self.blend:
            result = replace(result, corrected=result.blend(*self.blend))
        notes = [*result.notes, *[ONLY_THE_REGION] * (inside is not None)]
        notes += dict.fromkeys(note for part, grid in grids.items() for note in grid.notes if part != "models")

        with model_folder(self.models), staged_outputs(inputs, self.overwrite) as stage:
            notes += self._write(stage, result, scan, grids)
            if "report" in self.parts:
                page = self._page(replace(result, notes=tuple(notes)), time.perf_counter() - started)
                stage(self.parts["report"]).write_text(page, encoding="utf-8")
        if scan.left_out:  # After the report, which names no files.
            notes.append(f"Left out: {', '.join(map(str, scan.left_out))}.")
        has_metal = Orientation.of(scan.direction_zyx).view(result.metal).any(axis=(1, 2))
        artifact, uncertain = result.volumes_cm3()
        return Outcome(
            method=result.method,
            device=result.device,
            slices=has_metal.size,
            metal_slices=int(has_metal.sum()),
            seconds=time.perf_counter() - started,
            notes=tuple(notes),
            artifact_cm3=artifact,
            uncertain_cm3=uncertain,
            maker=f"ctmar {__version__} {result.weights or ''}".rstrip(),
        )

    def _gives_uncertainty(self) -> bool:
        if self.weights is None:
            return self.method not in ("li", "nmar")
        from ctmar.networks.weights import load

        return load(self.weights).scaling.fills_trace

    def _read(self) -> Scan:
        if not self.dicom_files:
            return read_scan(self.input, self.series)
        from ctmar.files.dicom_read import read_series
        from ctmar.files.dicom_series import only_series

        return read_series(only_series(self.dicom_files, self.stack))

    def _read_region(self, scan: Scan, inputs: list[Path]) -> np.ndarray | None:
        if not isinstance(self.region, Path):
            return None if self.region is None else regions.between_corners(self.region, scan)
        if self.region.suffix.lower() == ".json":
            return regions.inside_markup(self.region, scan)
        return _read_mask(self.region, scan, inputs)

    def _check_outputs(self, inputs: list[Path]) -> None:
        files = self.files
        if self.models and not self.models.is_dir():
            if self.models.exists():
                raise MarError(f"{self.models} is a file, and the models need a folder. Choose another name.")
            files = [self.models, *(file for file in files if file.parent != self.models or file.suffix != ".stl")]
        check_outputs(files, inputs, self.overwrite, [self.output] if self.writes_dicom else [])

    def _check_formats(self, scan: Scan) -> None:
        for path in self.images.values():
            check_fits(path, scan)
        if self.writes_dicom and scan.series is None:
            from ctmar.files.dicom_export import check_planar

            check_planar(scan.lps_affine[:3, :3])
        if self.writes_seg and not (scan.series and all(frame.instance for frame in scan.series.frames)):
            raise MarError(f"DICOM SEG refers to DICOM slices by their UIDs, and the input has none. Write {SEG_NRRD}.")
        if "report" in self.parts and scan.has_text:
            raise MarError("The series has text burnt into its pixels, which may name the patient. Ask for no report.")

    def _write(self, stage: Stage, result: Result, scan: Scan, grids: dict[str, Grid]) -> list[str]:
        """All but the report. It returns notes."""
        notes = []
        if self.writes_dicom:
            from ctmar.files.dicom_export import write_result

            notes += write_result(stage(self.output), result, scan)
        for part, path in self.images.items():
            if part != "segments":
                voxels = result.corrected if part == "output" else getattr(result, part)
                write_image(stage(path), grids[part].place(voxels, part == "labels"), grids[part].target)
        if "segments" in self.parts or any(segment.model_name in self.parts for segment in SEGMENTS):
            notes += self._write_segments(stage, result, scan, grids)
        return notes

    def _write_segments(self, stage: Stage, result: Result, scan: Scan, grids: dict[str, Grid]) -> list[str]:
        labels, path, notes = result.segment(self.bone_threshold), self.parts.get("segments"), []
        if path and self.writes_seg and scan.series:
            from ctmar.files.dicom_seg import write_seg

            write_seg(stage(path), labels, result, scan.series)
            if result.uncertainty is None:
                notes.append("This method or these weights give no uncertainty, so the SEG has no uncertain region.")
        elif path:
            placed = grids["segments"].place(labels, True)
            keys = segment_keys(placed.shape) if path.name.lower().endswith(SEG_NRRD) else None
            write_image(stage(path), placed, grids["segments"].target, keys)
        if grid := grids.get("models"):
            from ctmar.segments.surfaces import surfaces

            share = None if result.metal_share is None else grid.place(result.metal_share)
            for segment, mesh in surfaces(grid.place(labels, True), grid.target.lps_affine, share).items():
                if segment.model_name in self.parts:
                    write_stl(stage(self.parts[segment.model_name]), mesh)
                if not len(mesh.faces):
                    notes.append(f"There is no {segment.name.lower()}, so {segment.model_name} is empty.")
        return notes

    def _page(self, result: Result, seconds: float) -> str:
        from ctmar.report import report_page

        settings = {"Metal": "from a mask" if self.metal else "found automatically"}
        if self.metal_threshold is not None:
            settings["Metal"] = f"every value from {self.metal_threshold:g} up"
        if self.blend:
            settings["Blend"] = "threshold {:g}, tau {:g}".format(*self.blend)
        return report_page(result, settings={**settings, "Time": f"{seconds:.1f} s, with reading and writing"})


def _read_mask(path: Path, scan: Scan, inputs: list[Path]) -> np.ndarray:
    """Its files join `inputs`."""
    mask = read_scan(path)
    inputs += mask.sources
    return mask_on_grid(mask, scan, str(path))
