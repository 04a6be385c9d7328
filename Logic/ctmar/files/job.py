"""One scan, from its files to its outputs."""

from __future__ import annotations

import time
from dataclasses import dataclass, replace
from pathlib import Path

from ctmar.api import METHODS, Progress, correct
from ctmar.errors import MarError
from ctmar.files import Scan, read_scan
from ctmar.files.images import NIFTI, SUFFIXES, check_fits, files_of, suffix_of, write_image
from ctmar.files.outputs import check_outputs, staged_outputs
from ctmar.files.regrid import Grid
from ctmar.result import Result
from ctmar.volume.calibration import Calibrate
from ctmar.volume.orientation import Orientation, mask_on_grid


@dataclass(frozen=True)
class Outcome:
    """What a job did. It holds no voxels and no identifiers."""

    method: str
    device: str
    slices: int
    metal_slices: int
    seconds: float
    notes: tuple[str, ...]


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

    @property
    def outputs(self) -> list[Path]:
        return [path for path in (self.output, self.labels, self.attention, self.report) if path is not None]

    @property
    def images(self) -> dict[str, Path]:
        """The outputs that are volume files, by their name in a `Result`."""
        parts = {
            "corrected": None if self.writes_dicom else self.output,
            "labels": self.labels,
            "attention": self.attention,
        }
        return {part: path for part, path in parts.items() if path}

    @property
    def files(self) -> list[Path]:
        """The outputs, and the data files that go with them."""
        return [*self.outputs, *(file for path in self.images.values() for file in files_of(path)[1:])]

    @property
    def writes_dicom(self) -> bool:
        named = self.output.name.lower().endswith(SUFFIXES)
        return self.dicom_output or (not named and (self.output.is_dir() or not self.output.suffix))

    def run(self, progress: Progress | None = None) -> Outcome:
        """Correct the scan and write the outputs. Whatever can be refused is refused before the correction starts."""
        started = time.perf_counter()
        inputs = [path for path in (self.input, self.metal, self.weights) if path is not None]
        self._check_outputs(inputs)
        scan = self._read()
        inputs += scan.sources
        metal = None
        if self.metal is not None:
            mask = read_scan(self.metal)
            inputs += mask.sources
            metal = mask_on_grid(mask, scan, str(self.metal))
            del mask
        self._check_outputs(inputs)
        self._check_formats(scan)
        grids = {part: Grid(scan, shear=suffix_of(path) not in NIFTI) for part, path in self.images.items()}

        result = correct(
            scan,
            method=self.method,
            weights=self.weights,
            device=self.device,
            metal=metal,
            metal_threshold=self.metal_threshold,
            calibrate=self.calibrate,
            progress=progress,
        )
        notes = [*result.notes, *dict.fromkeys(note for grid in grids.values() for note in grid.notes)]

        with staged_outputs(inputs, self.overwrite) as stage:
            if self.writes_dicom:
                from ctmar.files.dicom_export import write_result

                notes += write_result(stage(self.output), result, scan)
            for part, path in self.images.items():
                write_image(stage(path), grids[part].place(getattr(result, part), part == "labels"), grids[part].target)
            if self.report is not None:
                page = self._page(replace(result, notes=tuple(notes)), scan, time.perf_counter() - started)
                stage(self.report).write_text(page, encoding="utf-8")
        if scan.left_out:  # After the report, which names no files.
            notes.append(f"Left out: {', '.join(map(str, scan.left_out))}.")
        has_metal = Orientation.of(scan.direction_zyx).view(result.metal).any(axis=(1, 2))
        seconds = time.perf_counter() - started
        return Outcome(result.method, result.device, has_metal.size, int(has_metal.sum()), seconds, tuple(notes))

    def _read(self) -> Scan:
        if not self.dicom_files:
            return read_scan(self.input, self.series)
        from ctmar.files.dicom_read import read_series
        from ctmar.files.dicom_series import only_series

        return read_series(only_series(self.dicom_files, self.stack))

    def _check_outputs(self, inputs: list[Path]) -> None:
        if self.report is not None and self.report.suffix.lower() not in (".html", ".htm"):
            raise MarError(f"The report is a web page, but {self.report} is not named as one. End its name in .html.")
        check_outputs(self.files, inputs, self.overwrite, [self.output] if self.writes_dicom else [])

    def _check_formats(self, scan: Scan) -> None:
        for path in self.images.values():
            check_fits(path, scan)
        if self.writes_dicom and scan.series is None:
            from ctmar.files.dicom_export import check_planar

            check_planar(scan.lps_affine[:3, :3])
        if self.report is not None and scan.has_text:
            raise MarError("The series has text burnt into its pixels, which may name the patient. Leave out --report.")

    def _page(self, result: Result, scan: Scan, seconds: float) -> str:
        from ctmar.report import report_page

        metal = "from a mask" if self.metal else "found automatically"
        if self.metal_threshold is not None:
            metal = f"every value from {self.metal_threshold:g} up"
        settings = {"Metal": metal, "Time": f"{seconds:.1f} s, with reading and writing"}
        return report_page(result, scan.spacing_zyx, scan.direction_zyx, settings)
