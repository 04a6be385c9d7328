import h5py
import numpy as np
import pytest
from pydicom import Dataset, uid
from pydicom.dataset import FileMetaDataset

import ctmar
from ctmar.networks import weights
from training.__main__ import main
from training.data.cases import read_case
from training.data.datasets import open_dataset
from training.data.volumes import find_volumes, patients_of
from training.fitting import finetune
from training_data import QUICK, SMALL, metal_free, streaked

SLICES = {(image, metal): streaked(32, 12 + 20 * metal, image) for image in range(3) for metal in range(2)}
MASKS = np.stack([SLICES[0, metal][2] for metal in range(2)], -1).astype(np.uint8)


def attenuation(hu):
    return (0.192 + hu * 0.000192).astype(np.float32)


def write_syndeeplesion(root):
    folders = [f"00037{image}_16_02/299" for image in range(3)]
    (root / "train_640geo_dir.txt").write_bytes("".join(f"{folder}/gt.h5\r\n" for folder in folders).encode())
    np.save(root / "trainmask.npy", MASKS.repeat(2, 0).repeat(2, 1))
    for (image, metal), (corrupted, clean, _) in SLICES.items():
        folder = root / "apdcephfs/mardataset/train_640geo" / folders[image]
        folder.mkdir(parents=True, exist_ok=True)
        with h5py.File(folder / f"{metal}.h5", "w") as case, h5py.File(folder / "gt.h5", "w") as truth:
            case["ma_CT"], case["LI_CT"], truth["image"], truth["poly_CT"] = (
                attenuation(corrupted),
                0,
                attenuation(clean),
                0,
            )
    return "000372_16_02_299_1"


def write_quadnet(root):
    for kind in ("ma_ct", "gt_ct"):
        (root / "train" / kind).mkdir(parents=True)
    np.save(root / "train/mask.npy", MASKS)
    for (image, metal), (corrupted, clean, _) in SLICES.items():
        np.save(root / f"train/ma_ct/ma_ct_{image}_{metal}.npy", attenuation(corrupted))
        np.save(root / f"train/gt_ct/gt_ct_{image}.npy", attenuation(clean))
    return "2_1"


def write_aapm(root):
    kinds = {"Baseline": "metalart", "Target": "nometal", "Mask": "metalonlymask"}
    for number, arrays in enumerate(SLICES.values(), 8):
        for (folder, kind), array in zip(kinds.items(), arrays):
            (root / "body1" / folder).mkdir(parents=True, exist_ok=True)
            array.astype("<f4").tofile(root / "body1" / folder / f"training_body_{kind}_img{number}_32x32x1.raw")
    (root / "body1/Baseline/training_body_metalart_sino8_900x1000.raw").touch()
    return "body_img13"


@pytest.mark.parametrize("write", [write_syndeeplesion, write_quadnet, write_aapm])
def test_each_layout_is_read_in_hu_and_a_damaged_case_is_named(tmp_path, write):
    last = write(tmp_path)
    entries = open_dataset(tmp_path, "train")
    assert len(entries) == 6 and entries[-1].name == last
    for entry, (corrupted, clean, metal) in zip(entries, SLICES.values()):
        sample = entry.read()
        np.testing.assert_allclose([sample.corrupted, sample.clean], [corrupted, clean], atol=0.01)
        np.testing.assert_array_equal(sample.metal, metal)
    damaged = entries[-1].load.args[0]
    damaged.write_bytes(damaged.read_bytes()[:500])
    with pytest.raises(ctmar.MarError, match=last):
        entries[-1].read()


def test_a_folder_in_no_layout_is_refused(tmp_path):
    with pytest.raises(ctmar.MarError, match="holds no 'test' cases"):
        open_dataset(tmp_path, "test")


def test_converting_keeps_patients_apart_and_refuses_another_split(tmp_path):
    write_syndeeplesion(tmp_path)
    command = ["convert", str(tmp_path), str(tmp_path / "cases"), "--workers=1"]
    main(command)

    def patients(part):
        cleans = [read_case(path).clean for path in (tmp_path / "cases" / part).glob("*.npy")]
        return sorted(i for hu in cleans for i in range(3) if np.abs(hu - SLICES[i, 0][1])[8:24, 8:24].max() < 1)

    assert len(set(patients("val"))) == 1 and sorted(patients("train") + patients("val")) == [0, 0, 1, 1, 2, 2]
    assert not set(patients("val")) & set(patients("train"))
    with pytest.raises(SystemExit, match="another split"):
        main([*command, "--hold-out=0.6"])


def test_without_names_of_patients_slices_that_look_alike_stay_together(tmp_path):
    for number in range(8):
        corrupted, clean, metal = streaked(32, seed=number)
        np.savez(
            tmp_path / f"{number}.npz", corrupted=corrupted, clean=np.roll(clean, 8 * (number % 2), 1), metal=metal
        )
    main(["convert", str(tmp_path), str(tmp_path / "cases"), "--workers=1"])
    lines = (tmp_path / "cases/sources.txt").read_text().splitlines()
    assert [line[-1] for line in lines if line.startswith("val")] in (list("0246"), list("1357"))


def write_dicom(folder, patient, modality="CT"):
    (hu, spacing), series = metal_free(), uid.generate_uid()
    folder.mkdir(parents=True, exist_ok=True)
    for index, plane in enumerate(hu):
        image = Dataset()
        image.file_meta = FileMetaDataset()
        image.file_meta.TransferSyntaxUID = uid.ExplicitVRLittleEndian
        image.SOPClassUID, image.SeriesInstanceUID, image.Modality = uid.CTImageStorage, series, modality
        image.PatientID, image.PixelSpacing = patient, [round(mm, 4) for mm in spacing[1:]]
        image.ImagePositionPatient, image.ImageOrientationPatient = [0, 0, 3 * index], [1, 0, 0, 0, 1, 0]
        image.RescaleSlope, image.RescaleIntercept = 1, -1024
        image.set_pixel_data(plane.astype(np.int16) + np.int16(1024), "MONOCHROME2", 16)
        image.save_as(folder / image.SOPInstanceUID, enforce_file_format=True)


def test_dicom_series_are_found_read_and_given_to_their_patients(tmp_path):
    for folder, patient, modality in (("a/1", "P1", "CT"), ("b", "P1", "CT"), ("c", "P2", "CT"), ("d", "P3", "MR")):
        write_dicom(tmp_path / folder, patient, modality)
    volumes = find_volumes(tmp_path)
    np.testing.assert_array_equal(volumes[0].read()[0], metal_free()[0].astype(np.int16))
    assert patients_of(volumes, tmp_path) == ["P1", "P1", "P2"]
    assert patients_of(volumes[:2], tmp_path) == ["a", "b"]


def test_fine_tuning_starts_from_the_shipped_weights_and_leaves_no_images_behind(tmp_path):
    (hu, spacing), scans, out = metal_free(), tmp_path / "scans", tmp_path / "out"
    write_dicom(scans / "IDENTIFYING", "IDENTIFYING")
    options = {"count": 2, "device": "cpu", "overrides": [*QUICK, "steps=2", "validations=1"], "settings": SMALL}
    with pytest.raises(ctmar.MarError, match="fewer than two patients"):
        finetune.fine_tune(scans, out, **options)
    np.savez(scans / "other.npz", hu=hu, spacing=spacing)
    best = finetune.fine_tune(scans, out, **options)

    tuned, shipped = (
        weights.load(path).network.head.weight for path in (out / "last.safetensors", weights.shipped("graphmar"))
    )
    assert 0 < (tuned - shipped).abs().max() < 1e-3
    assert all(path.is_file() and b"IDENTIFYING" not in path.read_bytes() for path in out.iterdir())
    assert best in (None, out / "best.safetensors") and finetune.fine_tune(scans, out, **options) == best


@pytest.fixture
def two_patients(tmp_path):
    hu, spacing = metal_free()
    for name in "ab":
        np.savez(tmp_path / f"{name}.npz", hu=hu, spacing=spacing)
    return {"scans": tmp_path, "folder": tmp_path / "out", "count": 2, "device": "cpu", "settings": SMALL}


def test_fine_tuning_that_does_harm_offers_no_best_weights(two_patients):
    assert (
        finetune.fine_tune(**two_patients, overrides=[*QUICK, "steps=2", "validations=1", "optimiser.rate=0.02"])
        is None
    )
    assert not (two_patients["folder"] / "best.safetensors").exists()


def test_fine_tuning_that_fails_leaves_no_images_behind(two_patients):
    with pytest.raises(ctmar.MarError, match="no loss term"):
        finetune.fine_tune(**two_patients, overrides=[*QUICK, "loss.unknown=1"])
    assert not list(two_patients["folder"].iterdir())
