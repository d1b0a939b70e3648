"""Datasets that release 0.2 read by a guess, and that today's code refuses or reads otherwise."""

import json
import shutil

import pytest

from classifiers.checkpoint import DatasetRecord
from classifiers.data.datasets.earlier_reading import earlier_keys
from classifiers.data.datasets.opening import DatasetOpener
from tests.compat import jobs
from tests.compat.releases import OLD_SPLIT
from tests.compat.test_second_release import write_table
from tests.compat.training import SHORT, assert_includes, assert_resumes, assert_same_training
from tests.data.reading import make
from tests.helpers import write

pytestmark = [pytest.mark.compat, pytest.mark.parametrize("release", ["f1a6b38"], indirect=True)]


def commas_in_cells(photos, root):
    write_table(photos, root, "labels", lambda n, name: f'"{name}{",a" * (n % 2)}"')


def images_on_two_rows(photos, root):
    file = write_table(photos, root, "label", lambda n, name: name)
    write(file, file.read_text() + "images/a/0.jpg,b\nimages/c/1.jpg,d\n")


def a_column_titled_train(photos, root):
    write_table(photos, root, "label,train", lambda n, name: f"{name},{int(n % 5 > 0)}")


def blanks_among_lists(photos, root):
    write_table(photos, root, "labels", lambda n, name: f"\"['{name}', 'x']\"" if n % 4 else "")


def a_cp1251_table(photos, root):
    file = write_table(photos, root, "label", lambda n, name: f"кошка {name}")
    write(file, file.read_text().encode("cp1251"))


def classes_that_hold_only_folders(photos, root):
    for number, folder in enumerate(sorted(photos.iterdir())):
        shutil.copytree(folder, root / ("fruit", "nuts")[number % 2] / folder.name)


def parts_beside_a_table(photos, root):
    rows = ["image_id,dx,sex"]
    for number, file in enumerate(sorted(photos.glob("*/*.jpg"))):
        write(root / f"part_{number % 2 + 1}/ISIC_{number:03d}.jpg", file.read_bytes())
        rows.append(f"ISIC_{number:03d},{file.parent.name},{'fm'[number % 2]}")
    write(root / "metadata.csv", "\n".join(rows) + "\n")


def copies_in_two_classes(photos, root):
    shutil.copytree(photos, root)
    shutil.copy(root / "a/0.jpg", root / "b/copy.jpg")
    return {"multi_label": True}


def photos_and_masks(photos, root):
    names = [f"{kind}_{n}" for kind in ("cat", "dog") for n in range(6)]
    files = [f"images/{n}.jpg" for n in names] + [f"annotations/trimaps/{n}.png" for n in names]
    rows = [f"{name} {1 + number // 6} 1 1\n" for number, name in enumerate(names)]
    make(root, files, annotations__list_txt="".join(rows))


def numbered_paths(photos, root):
    names = [f"00{n % 2}.bird/bird_{n}.jpg" for n in range(12)]
    rows = [f"{number} {name}\n" for number, name in enumerate(names, 1)]
    make(root, [f"images/{name}" for name in names], images_txt="".join(rows))


def batches_beside_records(photos, root):
    names = [f"batch{n % 2}/{n}.jpg" for n in range(12)]
    rows = [json.dumps({"file_name": name, "label": "abc"[n % 3]}) for n, name in enumerate(names)]
    make(root, [f"train/{name}" for name in names], train__metadata_jsonl="\n".join(rows))


def two_words_after_a_name(photos, root):
    rows = [f"{n}.png {n % 2}.0 {('mono', 'poly')[n // 6]}\n" for n in range(12)]
    make(root, [f"{n}.png" for n in range(12)], labels_txt="".join(rows))


def a_label_that_may_mean_none(photos, root):
    write_table(photos, root, "label", lambda n, name: name if n % 5 else "?")


def a_column_that_validation_lacks(photos, root):
    train = "".join(f"{n}.jpg,{n % 2},{n // 2 % 2},1\n" for n in range(8))
    val = "".join(f"{n}.jpg,{n % 2},{n // 2 % 2}\n" for n in range(8, 12))
    files = [f"{n}.jpg" for n in range(12)]
    make(root, files, train_csv=f"path,a,b,c\n{train}", val_csv=f"path,a,b\n{val}")


def a_list_of_test_images(photos, root):
    write_table(photos, root, "label", lambda n, name: name)
    write(root / "test.txt", "images/a/0.jpg\nimages/b/0.jpg\nimages/c/1.jpg\n")


def a_list_beside_commas_in_cells(photos, root):
    commas_in_cells(photos, root)
    write(root / "test.txt", "images/a/0.jpg\nimages/b/0.jpg\nimages/c/1.jpg\n")


def groups_in_a_second_table(photos, root):
    write_table(photos, root, "label", lambda n, name: name)
    files = sorted(root.glob("images/*/*.jpg"))
    rows = [f"{file.relative_to(root)},p{n // 2},{n}" for n, file in enumerate(files)]
    write(root / "facts.csv", "\n".join(["path,patient_id,width", *rows]) + "\n")


def folders_of_a_camera(photos, root):
    for number, folder in enumerate(sorted(photos.iterdir())):
        shutil.copytree(folder, root / f"10{number}CANON")


DATA = [
    *(commas_in_cells, images_on_two_rows, a_column_titled_train, blanks_among_lists),
    *(a_cp1251_table, classes_that_hold_only_folders, parts_beside_a_table, copies_in_two_classes),
    *(photos_and_masks, numbered_paths, batches_beside_records),
    *(two_words_after_a_name, a_label_that_may_mean_none),
    *(a_column_that_validation_lacks, a_list_of_test_images, a_list_beside_commas_in_cells),
    folders_of_a_camera,
]


@pytest.mark.parametrize("write_data", DATA)
def test_keys_are_found_for_the_reading_of_a_run(release, photos, tmp_path, write_data):
    stated = write_data(photos, root := tmp_path / "data") or {}
    fingerprint = release.call(jobs.catalog_fingerprint, root, stated)
    record = DatasetRecord(catalog=fingerprint, keys=stated)
    keys = earlier_keys(str(root), stated, record, DatasetOpener())
    assert keys and jobs.catalog_fingerprint(root, stated | keys) == fingerprint


@pytest.mark.parametrize(
    "write_data",
    [images_on_two_rows, blanks_among_lists, a_list_of_test_images, groups_in_a_second_table],
)
def test_a_run_keeps_its_reading(release, today, runs, photos, write_data):
    """It resumes, its weights are scored, and its config.yaml trains the same run again."""
    runs.data = runs.folder / "data"
    write_data(photos, runs.data)
    old = assert_resumes(release, today, runs, "demo", SHORT, steps=2)

    allowed = "train.score_training_images=true"
    weights = f"train.init_checkpoint={old.folder / 'model_final.pth'}"
    scored = today.train(runs.new("scored", "demo"), "--eval-only", weights, allowed, *SHORT)
    assert_includes(scored.predictions, old.predictions, "predictions.csv")

    repeated = today.train(runs.new("repeated", old.folder / "config.yaml"), *OLD_SPLIT, allowed)
    assert_same_training(repeated, old)
