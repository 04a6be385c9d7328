"""One scan, from its file to its outputs."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

from ctmar.api import METHODS, Progress, correct
from ctmar.files.images import check_fits, files_of, read_image, write_image
from ctmar.files.outputs import check_outputs, staged_outputs
from ctmar.files.scan import mask_on_grid
from ctmar.result import Result


@dataclass(frozen=True)
class Job:
    """What `ctmar correct` does. It holds only paths and settings, so it can be sent to another process."""

    input: Path
    output: Path
    labels: Path | None = None
    attention: Path | None = None
    metal: Path | None = None
    method: str = METHODS[0]
    weights: Path | None = None
    device: str = "auto"
    metal_threshold: float | None = None
    overwrite: bool = False

    @property
    def outputs(self) -> list[Path]:
        return [path for path in (self.output, self.labels, self.attention) if path is not None]

    def run(self, progress: Progress | None = None) -> Result:
        """Correct the scan and write the outputs. Whatever can be refused is refused before the correction starts."""
        to_write = [file for path in self.outputs for file in files_of(path)]
        inputs = [path for path in (self.input, self.metal, self.weights) if path is not None]
        check_outputs(to_write, inputs, self.overwrite)
        scan = read_image(self.input)
        inputs += scan.sources
        metal = None
        if self.metal is not None:
            mask = read_image(self.metal)
            inputs += mask.sources
            metal = mask_on_grid(mask, scan)
            del mask
        check_outputs(to_write, inputs, self.overwrite)
        for path in self.outputs:
            check_fits(path, scan)

        result = correct(
            scan.voxels,
            scan.spacing_zyx,
            self.method,
            weights=self.weights,
            device=self.device,
            metal=metal,
            metal_threshold=self.metal_threshold,
            progress=progress,
        )

        with staged_outputs(inputs, self.overwrite) as stage:
            write_image(stage(self.output), result.corrected, scan)
            if self.labels is not None:
                write_image(stage(self.labels), result.labels, scan)
            if self.attention is not None:
                write_image(stage(self.attention), result.attention, scan)
        return result
