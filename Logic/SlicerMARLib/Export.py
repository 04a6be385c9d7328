"""The steps of writing a result as a DICOM series."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import slicer
from slicer.util import arrayFromVolume

from ctmar import MarError
from ctmar.files.outputs import check_outputs, staged_outputs
from SlicerMARLib.Nodes.Blender import Blender
from SlicerMARLib.Nodes.Geometry import placement
from SlicerMARLib.Nodes.OutputNodes import OutputNodes
from SlicerMARLib.Nodes.Volumes import VolumeNode
from SlicerMARLib.Steps import Steps
from SlicerMARLib.Translation import tr as _
from SlicerMARLib.Worker.Client import Worker
from SlicerMARLib.Worker.Run import Run


def noPatientWarning() -> str:
    return _(
        "The input was not loaded from DICOM files, so the series gets a new study and a made-up patient ID. To keep "
        "the patient and the study, load the scan in the DICOM module and correct that."
    )


def dicomFiles(node: VolumeNode | None) -> list[str]:
    """The DICOM files that a volume was loaded from, through the database or not. None, if it came another way."""
    from pydicom.misc import is_dicom

    if node is None:
        raise MarError(_("The input of this result was deleted. Load it and apply again."))
    if identifiers := (node.GetAttribute("DICOM.instanceUIDs") or "").split():
        database = getattr(slicer, "dicomDatabase", None)
        files = [database.fileForInstance(identifier) if database else "" for identifier in identifiers]
        if not all(files):
            raise MarError(_("The input's DICOM files were not found. Import them again in the DICOM module."))
        return list(dict.fromkeys(files))
    storage = node.GetStorageNode()
    first = storage.GetFullNameFromFileName() if storage else None
    if not (first and os.path.isfile(first) and is_dicom(first)):
        return []
    others = map(storage.GetFullNameFromNthFileName, range(storage.GetNumberOfFileNames()))
    return list(dict.fromkeys([first, *others]))


def exportDICOM(
    run: Run[Any], worker: Worker, outputs: OutputNodes, folder: Path, sources: Sequence[Path]
) -> Steps[list[Path]]:
    if outputs.isPreview:
        raise MarError(_("A preview holds one slice. Apply to the whole volume, and export that."))
    check_outputs([folder], sources, False, [folder])
    Blender.settle(outputs)
    options = {**placement(outputs.corrected), "source_files": [os.path.abspath(path) for path in sources]}
    options.update({name: outputs.record.get(name) for name in ("method", "network", "weights")})
    # Staged here and not only in the worker, which Cancel ends before it can tidy up.
    with staged_outputs(sources, False) as stage, run.job(worker) as job:
        options["folder"] = os.path.abspath(stage(folder))
        arrays = {"scan": arrayFromVolume(outputs.corrected)}
        written = yield from run.perform(job, "exportDICOM", arrays, options=options)
    return [folder / name for name in written["names"]]
