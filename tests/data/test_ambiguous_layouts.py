"""Layouts in which a wrong guess would give wrong labels without any error."""

import pytest

from classifiers.data import ImageDataset
from classifiers.utils.errors import UserError
from tests.data.test_layouts import names
from tests.data.test_pack import foreign_shards
from tests.helpers import write

PETS = "cat/0.jpg cat/1.jpg dog/0.jpg dog/1.jpg"
PETS_FOUND = "train:cat:cat/0.jpg train:cat:cat/1.jpg train:dog:dog/0.jpg train:dog:dog/1.jpg"


def found(root, files, tables):
    for name in files.split():
        write(root / name, b"")
    for name, text in tables.items():
        write(
            root / name,
            text.replace(" ", "\n").replace("_", " ")
            if name.endswith("txt")
            else text.replace(" ", "\n"),
        )
    catalog = ImageDataset(root, "all").catalog
    rows = enumerate(zip(catalog.splits, catalog.labels))
    return " ".join(
        f"{['train', 'val', 'test'][s]}:{catalog.classes[y]}:{catalog.name(n).decode()}"
        for n, (s, y) in rows
    )


@pytest.mark.parametrize(
    "files, tables, expected",
    [
        *(
            (
                "train/1.png train/2.png test/1.png test/2.png",
                {name: "id,label 1,a 2,b"},
                "train:a:train/1.png train:b:train/2.png",
            )
            for name in ("trainLabels.csv", "labels.csv")
        ),
        (
            "train/1.png train/2.png test/1.png test/2.png test/3.png",
            {"labels.csv": "id,label 1,a 2,b 3,b"},  # the third is missing, not the test image
            "train:a:train/1.png train:b:3.jpg train:b:train/2.png",
        ),
        (PETS, {"labels.csv": "file,label 0.jpg,cat 1.jpg,cat 0.jpg,dog 1.jpg,dog"}, PETS_FOUND),
        (
            "part1/a.jpg part2/b.jpg",
            {"metadata.csv": "image_id,label a,x b,y"},
            "train:x:part1/a.jpg train:y:part2/b.jpg",
        ),
        (
            "train_images/a.png train_images/b.png test_images/c.png",
            {"train.csv": "id_code,diagnosis a,0 b,1"},
            "train:0:train_images/a.png train:1:train_images/b.png",
        ),
        (
            "train/0.jpg val/0.jpg",
            {"labels.csv": "path,label train/0.jpg,a val/0.jpg,b"},
            "train:a:train/0.jpg val:b:val/0.jpg",
        ),
        (
            "train/a/0.jpg train/b/0.jpg val/0.jpg",
            {"labels.csv": "path,label val/0.jpg,a train/b/0.jpg,b"},
            "train:a:train/a/0.jpg train:b:train/b/0.jpg val:a:val/0.jpg",
        ),
        (
            "training_set/a/0.jpg test_set/a/0.jpg",
            {},
            "train:a:training_set/a/0.jpg test:a:test_set/a/0.jpg",
        ),
        (
            "bullet_train/0.jpg cat/0.jpg test_tube/0.jpg",
            {},
            "train:bullet_train:bullet_train/0.jpg train:cat:cat/0.jpg train:test_tube:test_tube/0.jpg",
        ),
        (
            "bus/0.jpg train/0.jpg train/1.jpg train/old/0.jpg",
            {},
            "train:bus:bus/0.jpg train:train:train/0.jpg train:train:train/1.jpg train:train:train/old/0.jpg",
        ),
        (PETS, {"test.txt": "cat/0.jpg_cat"}, PETS_FOUND),
        (
            " ".join(f"archive/pets/{name}" for name in [*PETS.split(), "preview.png"]),
            {},
            PETS_FOUND,
        ),
        (
            " ".join(f"images/{name}" for name in PETS.split()),
            {"annotations/0.xml": ""},
            PETS_FOUND,
        ),
        ("pets/images/a.jpg", {"pets/labels.csv": "path,label a.jpg,x"}, "train:x:images/a.jpg"),
        ("images/cat/1.png", {"meta/train.txt": "cat/1.png_0"}, "train:cat:images/cat/1.png"),
    ],
)
def test_what_is_found(tmp_path, files, tables, expected):
    assert found(tmp_path, files, tables) == expected


@pytest.mark.parametrize(
    "files, tables, message",
    [
        ("x/0.jpg y/0.jpg", {"labels.csv": "path,label 0.jpg,a"}, "could be x/0.jpg, y/0.jpg"),
        (
            "train_images/a.jpg test_images/b.jpg",
            {"train.csv": "image_id,crop,disease a,corn,rust"},
            "several columns",
        ),
        ("train/a/0.jpg val/0.jpg", {"val.txt": "0.jpg_a 0.jpg_b"}, "another label"),
        (PETS, {"to_review.csv": "path,label cat/0.jpg,dog"}, "layout=class_folders"),
        (
            PETS,
            {"labels.csv": "path,size,colour cat/0.jpg,1,red"},
            "labels.csv has several columns",
        ),
    ],
)
def test_what_is_refused(tmp_path, files, tables, message):
    with pytest.raises(UserError, match=message):
        found(tmp_path, files, tables)


def test_what_is_passed_over_is_named(tmp_path, caplog):
    found(tmp_path, "train/a/0.jpg val/a/0.jpg extra/a/0.jpg", {})
    assert "left out: extra" in caplog.text


def test_absolute_paths_keep_their_holdout_when_moved(tmp_path):
    files = [f"images/{n}.jpg" for n in range(50)]
    rows = "".join(f"{tmp_path}/here/{name},{len(name)}\n" for name in files)
    found(tmp_path / "here", " ".join(files), {"labels.csv": rows})
    before = {name.replace("/here/", "/there/") for name in names(tmp_path / "here", "val")}
    assert names((tmp_path / "here").rename(tmp_path / "there"), "val") == before


def test_shards_among_other_things(digits, tmp_path):
    root = foreign_shards(digits, tmp_path / "shards")
    write(root / "logs/0.log", "")
    write(root / "sample.png", b"")
    assert len(ImageDataset(tmp_path, "all")) == 200
