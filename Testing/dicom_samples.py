"""Small DICOM series in the forms that scanners and archives write."""

import copy
import shutil
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import pydicom
import pytest
import SimpleITK as sitk
from pydicom import Dataset, uid
from pydicom.dataset import FileMetaDataset
from pydicom.encaps import encapsulate, generate_frames

NAME, PATIENT_ID = "Müller^Zoë", "ID-8675309"


def item(**tags):
    dataset = Dataset()
    for keyword, value in tags.items():
        setattr(dataset, keyword, value)
    return dataset


def store(image, hu, slope=1, intercept=-1024, signed=False, bits=16):
    stored = np.rint((hu.astype(float) - intercept) / slope).astype("<i2" if signed else "<u2")
    image.Rows, image.Columns = hu.shape[-2:]
    image.BitsAllocated, image.BitsStored, image.HighBit, image.PixelRepresentation = 16, bits, bits - 1, int(signed)
    image.RescaleSlope, image.RescaleIntercept = slope, intercept
    image.add_new("PixelData", "OW", stored.tobytes())


def make_series(hu, heights=None, tilt=0.0, **tags):
    """Slices of 2.5×3 mm pixels at the given heights, 4 mm apart by default."""
    common = {
        "SpecificCharacterSet": "ISO_IR 100",
        "PatientName": NAME,
        "PatientID": PATIENT_ID,
        "SOPClassUID": uid.CTImageStorage,
        "Modality": "CT",
        "ImageType": ["ORIGINAL", "PRIMARY", "AXIAL"],
        "SeriesNumber": 2,
        "SeriesDescription": "Pelvis",
        "PatientPosition": "HFS",
        "ImageOrientationPatient": [1, 0, 0, 0, round(np.cos(tilt), 6), round(-np.sin(tilt), 6)],
        "PixelSpacing": [2.5, 3],
        "SliceThickness": 4,
        "SamplesPerPixel": 1,
        "PhotometricInterpretation": "MONOCHROME2",
        **{name: uid.generate_uid() for name in ("StudyInstanceUID", "SeriesInstanceUID", "FrameOfReferenceUID")},
        **tags,
    }
    images = []
    for plane, height in zip(hu, 4.0 * np.arange(len(hu)) if heights is None else heights):
        image = item(**common, SOPInstanceUID=uid.generate_uid(), ImagePositionPatient=[-190, -160, float(height) - 50])
        image.file_meta = FileMetaDataset()
        image.file_meta.TransferSyntaxUID = uid.ExplicitVRLittleEndian
        store(image, plane)
        images.append(image)
    return images


def save(images, *folders):
    """Under shuffled names without extensions, dealt out among the folders."""
    paths = []
    for image, number in zip(images, np.random.default_rng(0).permutation(len(images))):
        folder = Path(folders[number % len(folders)])
        folder.mkdir(parents=True, exist_ok=True)
        paths.append(folder / f"{number}x{len(list(folder.iterdir()))}")
        pydicom.dcmwrite(paths[-1], image, enforce_file_format=True)
    return paths


def load(folder):
    return [pydicom.dcmread(path) for path in sorted(Path(folder).iterdir())]


def values(images):
    return np.array([image.pixel_array * float(image.RescaleSlope) + float(image.RescaleIntercept) for image in images])


def recode(image, form):
    if form == "RLE":
        image.compress(uid.RLELossless)
    elif form in ("JPEG", "JPEG2000"):
        frames = []
        for plane in image.pixel_array.reshape(-1, image.Rows, image.Columns):
            with tempfile.TemporaryDirectory() as folder:
                sitk.WriteImage(sitk.GetImageFromArray(plane), f"{folder}/a.dcm", True, compressor=form)
                packed = pydicom.dcmread(f"{folder}/a.dcm")
            frames += generate_frames(packed.PixelData, number_of_frames=1)
        image.file_meta.TransferSyntaxUID = packed.file_meta.TransferSyntaxUID
        image.add_new("PixelData", "OB", encapsulate(frames))
    else:
        if form == "ExplicitVRBigEndian":
            image.PixelData = image.pixel_array.byteswap().tobytes()
        image.file_meta.TransferSyntaxUID = getattr(uid, form)


def enhanced(images):
    """One multi-frame file of the slices."""
    whole = copy.deepcopy(images[0])
    whole.SOPClassUID, whole.NumberOfFrames = uid.EnhancedCTImageStorage, len(images)
    whole.PixelData = b"".join(image.PixelData for image in images)

    def group(image, **sequences):
        for names in sequences.values():
            for name in names:
                whole.pop(name, None)
        return item(**{key: [item(**{name: image.get(name) for name in names})] for key, names in sequences.items()})

    shared = {
        "PlaneOrientationSequence": ["ImageOrientationPatient"],
        "PixelMeasuresSequence": ["PixelSpacing", "SliceThickness"],
    }
    own = {
        "PlanePositionSequence": ["ImagePositionPatient"],
        "PixelValueTransformationSequence": ["RescaleSlope", "RescaleIntercept"],
    }
    whole.SharedFunctionalGroupsSequence = [group(images[0], **shared)]
    whole.PerFrameFunctionalGroupsSequence = [group(image, **own) for image in images]
    return whole


def validator_errors(series):
    if not shutil.which("dciodvfy"):
        pytest.skip("dicom3tools is not installed")
    files = sorted(Path(series).iterdir())
    commands = [*(["dciodvfy", file] for file in files), ["dcentvfy", *files]]
    printed = b"".join(subprocess.run(command, capture_output=True).stderr for command in commands)
    assert printed.count(b"CTImage") >= len(files)
    return [line for line in printed.splitlines() if b"Error" in line]
