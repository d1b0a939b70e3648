"""The patient is the default group of DICOM files."""

import shutil
import tarfile
from pathlib import Path

import numpy as np
import pytest

from classifiers import Predictor
from classifiers.data import ImageDataset
from classifiers.utils.errors import UserError
from tests.data.test_dicom import edited
from tests.helpers import Runs, encode, photo, succeeds, write, write_photos

PATIENTS = [[2 * n, 2 * n + 1] for n in range(8)]  # the numbers of each one's files


def scan(number, **tags):
    """Odd patients have a brighter image. Each file is a study of its own."""
    values = np.random.default_rng(number).integers(0, 500, (16, 16)) + 600 * (number // 2 % 2)
    tags = {"PatientID": f"secret{number // 2}", "StudyInstanceUID": f"1.{number}"} | tags
    return edited("MR_small.dcm", values.astype(np.int16), **tags)


def write_scans(root, tags=lambda number: {}, suffix=".dcm"):
    for n in range(16):
        write(root / "ab"[n // 2 % 2] / f"{n}{suffix}", scan(n, **tags(n)))
    return root


@pytest.fixture(scope="module")
def scans(tmp_path_factory):
    return write_scans(tmp_path_factory.mktemp("dicom") / "scans")


def groups(root, **keys):
    """The numbers of the files in each group."""
    catalog, members = ImageDataset(root, "all", **keys).catalog, {}
    for row, group in enumerate(catalog.groups.tolist()):
        members.setdefault(group, []).append(int(Path(catalog.path(row)).name.split(".")[0]))
    return sorted(map(sorted, members.values()))


def test_no_patient_is_on_both_sides_of_a_split(scans):
    for keys in ({"holdout": 0.4}, {"folds": 3, "fold": 0}, {"folds": 3, "fold": 1}):
        train, val = (
            {int(Path(part.path(n)).stem) // 2 for n in range(len(part))}
            for part in (ImageDataset(scans, split, **keys) for split in ("train", "val"))
        )
        assert train and val and not train & val


def test_a_stated_key_wins(scans):
    assert groups(scans) == groups(scans, group_column="PatientID") == PATIENTS
    assert groups(scans, group_column=False) == groups(scans, group_column="StudyInstanceUID") == []
    assert groups(scans, group_pattern="^[ab]")[0] == [0, 1, 4, 5, 8, 9, 12, 13]


def test_the_tag_is_no_group_column_of_other_images(tmp_path):
    with pytest.raises(UserError, match=r"group_column|PatientID"):
        ImageDataset(write_photos(tmp_path, count=1), group_column="PatientID")


def test_patients_are_found_in_every_kind_of_storage(scans, tmp_path):
    assert groups(write_scans(tmp_path / "bare", suffix="")) == PATIENTS
    assert groups(shutil.make_archive(tmp_path / "scans", "zip", scans)) == PATIENTS
    succeeds("pack", scans, tmp_path / "pack")
    assert groups(tmp_path / "pack") == groups(tmp_path / "pack", group_column="PatientID")
    assert groups(tmp_path / "pack") == PATIENTS
    (tmp_path / "shards").mkdir()
    with tarfile.open(tmp_path / "shards/0.tar", "w") as shard:
        for file in scans.glob("*/*"):
            shard.add(file, file.name)
            shard.add(write(tmp_path / "label", str(int(file.stem) % 2)), f"{file.stem}.cls")
    assert groups(tmp_path / "shards") == PATIENTS


@pytest.mark.parametrize("patient", [None, "", "Anonymous", "the same for all"])
def test_files_without_a_patient_are_grouped_by_study(tmp_path, patient):
    write_scans(tmp_path, lambda n: {"PatientID": patient, "StudyInstanceUID": f"1.{n // 2}"})
    assert groups(tmp_path) == groups(tmp_path, group_column="StudyInstanceUID") == PATIENTS
    assert "16 DICOM files have no PatientID" in ImageDataset(tmp_path).catalog.warnings[0]


def test_a_table_of_ids_and_its_own_groups(tmp_path):
    for number in range(16):
        write(tmp_path / f"images/{number}.dcm", scan(number))
    lesions = {1: "L1", 2: "L1"}  # which links the first two patients
    rows = [f"{n},{'ab'[n % 2]},{lesions.get(n, f'M{n}')}" for n in range(16)]
    write(tmp_path / "labels.csv", "\n".join(["image_id,label,lesion_id", *rows]))
    assert groups(tmp_path) == [[0, 1, 2, 3], *PATIENTS[2:]]
    assert groups(tmp_path, group_column="PatientID") == PATIENTS
    assert groups(tmp_path, group_column="lesion_id")[:3] == [[0], [1, 2], [3]]


def test_a_converted_copy_stays_with_its_patient_and_other_files_stand_alone(scans, tmp_path):
    root = Path(shutil.copytree(scans, tmp_path / "data"))
    for number, name in enumerate(["a/0.png", "b/2.dcm.png", "a/20.png"]):
        write(root / name, encode(photo(seed=number), "PNG"))
    write(root / "a/21.dcm", b"damaged")
    write(root / "a/DICOMDIR", scan(0))
    assert groups(root) == [[0, 0, 1], [2, 2, 3], *PATIENTS[2:], [20], [21]]
    assert not ImageDataset(root).catalog.warnings


def test_training_and_prediction_see_the_same_and_record_no_patient(scans, tmp_path):
    run = Runs(scans, tmp_path).new("run", config="demo")
    run.train("train.max_iter=4", "model.model.options.width=4", "dataloader.train.batch_size=4")
    assert "'PatientID' are kept on one side" in run.output and "own window" in run.output
    assert not any(b"secret" in f.read_bytes() for f in run.folder.rglob("*") if f.is_file())
    row = run.predictions[0]
    (prediction,) = Predictor(run.folder / "model_final.pth", device="cpu").predict([row["path"]])
    assert prediction.confidence == pytest.approx(float(row["confidence"]), abs=1e-3)
