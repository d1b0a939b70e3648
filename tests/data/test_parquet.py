"""Parquet files as roots. `tests/api/test_fit_tables.py` has those that `datasets` itself writes."""

import json
import os
import shutil
import types
import zipfile
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from classifiers.data import ImageDataset
from classifiers.data.datasets import index_cache
from classifiers.data.datasets.unlabelled import LooseImages
from classifiers.data.layouts import parquet_cache
from classifiers.data.tables.parquet_file import ParquetFile
from classifiers.utils.errors import UserError
from tests.helpers import encode, photo, read_rows, succeeds, write, write_photos

IMAGES = [encode(photo(24, 24, seed)) for seed in range(12)]
IMAGE = pa.struct([("bytes", pa.binary()), ("path", pa.string())])
PETS = {"_type": "ClassLabel", "names": ["dog", "cat, tabby", "n/a"]}


@pytest.fixture(autouse=True)
def cache(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("CLASSIFIERS_CACHE", str(folder := tmp_path_factory.mktemp("cache")))
    return folder


def images(numbers, name="{}.jpg".format):
    return pa.array([{"bytes": IMAGES[n], "path": name(n)} for n in numbers], IMAGE)


def save(path, /, features=None, **columns):
    notes = {"huggingface": json.dumps({"info": {"features": features}})} if features else None
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table(columns, metadata=notes), path, row_group_size=2)
    return path


def contents(root, split="all", **keys):
    """The labels of each image, by its number in `IMAGES`."""
    dataset = ImageDataset(root, split, **keys)
    found = {
        IMAGES.index(dataset.read(n)): [c for c, on in zip(dataset.classes, label) if on]
        if label.ndim
        else dataset.classes[label]
        for n, label in enumerate(dataset.labels)
    }
    assert len(found) == len(dataset)
    return found


def shards(cache):
    return {file: file.stat().st_mtime_ns for file in cache.rglob("*.tar")}


@pytest.mark.parametrize(
    "names",
    [
        [
            "data/train-00000-of-00002-1f.parquet",
            "data/train-00001-of-00002-e2.parquet",
            "data/validation-00000-of-00001.parquet",
        ],
        ["default/train/0000.parquet", "default/train/0001.parquet", "default/test/0000.parquet"],
        ["train_1.parquet", "train_2.parquet", "dev.parquet"],
    ],
)
def test_files_are_split_by_their_names(tmp_path, names):
    write(tmp_path / "README.md", b"# Pets")
    write(tmp_path / "teaser.jpg", IMAGES[0])
    for name, rows in zip(names, ([0, 1, 2], [3], [4, 5])):
        save(tmp_path / name, {"label": PETS}, image=images(rows), label=[n % 3 for n in rows])
    assert contents(tmp_path, "train") == {0: "dog", 1: "cat, tabby", 2: "n/a", 3: "dog"}
    assert contents(tmp_path, "val") == {4: "cat, tabby", 5: "n/a"}
    catalog = ImageDataset(tmp_path).catalog
    assert catalog.warnings == []
    assert catalog.chosen == {"layout": "parquet", "path_column": "image", "label_column": "label"}


def test_other_sets_and_missing_parts_are_named(tmp_path):
    for n, name in enumerate(["train-00000-of-00003", "test", "test_hard", "extra"]):
        save(tmp_path / f"a/{name}.parquet", image=images([n]), label=["x"])
    assert contents(tmp_path) == {0: "x", 1: "x"}
    others, parts = ImageDataset(tmp_path).catalog.warnings
    assert "a/extra.parquet, a/test_hard.parquet" in others and "speak of 3" in parts
    shutil.copytree(tmp_path / "a", tmp_path / "b")
    with pytest.raises(UserError, match=f"(?s)root={tmp_path}/a\n.*root={tmp_path}/b\n"):
        ImageDataset(tmp_path)


@pytest.mark.parametrize(
    "feature", [{"_type": "Sequence", "feature": PETS}, {"_type": "List", "feature": PETS}, [PETS]]
)
def test_lists_of_classes(tmp_path, feature):
    tags = [[0, 1], [1, 0], [], None, [-1]]
    file = save(
        tmp_path / "a.parquet",
        {"tags": feature},
        image=images(range(5)),
        tags=tags,
        n=list("aabbc"),
    )
    assert contents(file) == {0: ["cat, tabby", "dog"], 1: ["cat, tabby", "dog"], 2: []}
    with pytest.raises(UserError, match="multi_label=true"):
        contents(file, multi_label=False)


@pytest.mark.parametrize(
    ("columns", "keys", "expected"),
    [
        ({"label": ["a", "b", None]}, {}, {0: "a", 1: "b"}),
        ({"label": [7, -1, 0]}, {}, {0: "7", 2: "0"}),
        ({"label": [1.0, float("nan"), 2.0]}, {}, {0: "1", 2: "2"}),
        ({"label": pa.array(["a", "b", "a"]).dictionary_encode()}, {}, {0: "a", 1: "b", 2: "a"}),
        ({"label": [["a", "b'"], [], ["a"]]}, {}, {0: ["a", "b'"], 1: [], 2: ["a"]}),
        ({"label": [[3], [4], [3]]}, {}, {0: "3", 1: "4", 2: "3"}),
        ({"label": [[0, 1], [1, 1], [0, 0]]}, {}, {0: ["1"], 1: ["0", "1"], 2: []}),
        ({"a": [1, 1, 0], "b": [True, False, False]}, {}, {0: ["a", "b"], 1: ["a"], 2: []}),
        ({"label": ["a+b", "a", ""]}, {"label_separator": "+"}, {0: ["a", "b"], 1: ["a"], 2: []}),
        ({"label": ["a", "b", "a"]}, {"multi_label": True}, {0: ["a"], 1: ["b"], 2: ["a"]}),
        ({}, {"label_pattern": r"^([01])\.jpg$"}, {0: "0", 1: "1"}),
        (
            {"x": [[0.5]] * 3, "box": [{"w": 1}] * 3, "kind": list("aba")},
            {},
            dict(enumerate("aba")),
        ),
    ],
)
def test_forms_of_labels(tmp_path, columns, keys, expected):
    file = save(tmp_path / "a.parquet", image=images(range(3)), **columns)
    assert contents(file, **keys) == expected


def test_an_unlabelled_split_does_not_validate_but_is_predicted(tmp_path, trained):
    root, labels = tmp_path / "data", [n % 2 for n in range(8)]
    save(root / "train.parquet", {"label": PETS}, image=images(range(8)), label=labels)
    save(root / "test-0.parquet", {"label": PETS}, image=images([8, 9]), label=[-1, -1])
    bare = save(root / "test-1.parquet", image=images([10, 11]))
    train, val = contents(root, "train"), contents(root, "val")
    assert sorted([*train, *val]) == list(range(8)) and val
    assert "2 of 2 in test-0.parquet" in ImageDataset(root).catalog.warnings[0]
    assert len(LooseImages(bare)) == 2

    for n, image in enumerate(IMAGES):
        write(tmp_path / f"loose/{n}.jpg", image)
    results = []
    for name in ("data", "loose"):
        output = tmp_path / f"{name}.csv"
        succeeds("predict", trained.folder / "model_final.pth", tmp_path / name, "--output", output)
        results.append({Path(row.pop("path")).name: row for row in read_rows(output)})
    assert results[0].keys() == results[1].keys()
    for name, row in results[0].items():
        assert row["prediction"] == results[1][name]["prediction"]
        assert float(row["confidence"]) == pytest.approx(
            float(results[1][name]["confidence"]), abs=1e-3
        )


def test_forms_of_images(tmp_path, cache):
    files = [str(write(tmp_path / f"loose/{n}.jpg", IMAGES[n])) for n in range(3)]
    named = [{"bytes": None, "path": file} for file in files]

    def check(name, column):
        file = save(tmp_path / f"{name}.parquet", image=column, label=list("aab"))
        assert contents(file) == dict(enumerate("aab"))
        loose = LooseImages(file)
        assert [loose.open(n).size for n in range(len(loose))] == [(24, 24)] * 3
        return [os.path.relpath(loose.path(n), tmp_path) for n in range(3)]

    paths = [f"loose/{n}.jpg" for n in range(3)]
    assert check("named", pa.array(named, IMAGE)) == check("text", paths) == paths
    assert not shards(cache)
    assert check("plain", IMAGES[:3])[2] == "plain.parquet/000002"
    assert check("nameless", images(range(3), lambda n: None))[0] == "nameless.parquet/000000"
    assert check("alike", images(range(3), lambda n: "a.jpg"))[2] == "alike.parquet/a.jpg#3"
    check("mixed", pa.array([{"bytes": IMAGES[0], "path": None}, *named[1:]], IMAGE))
    write(Path(files[2]), IMAGES[5])
    assert contents(tmp_path / "mixed.parquet") == {0: "a", 1: "a", 5: "b"}


def test_a_table_of_paths_labels_a_flat_folder_but_not_class_folders(tmp_path):
    paths = [f"images/{n}.jpg" for n in range(2)]
    for path, image in zip(paths, IMAGES):
        write(tmp_path / "flat" / path, image)
    save(tmp_path / "flat/labels.parquet", path=paths, label=["a", "b"])
    assert contents(tmp_path / "flat") == {0: "a", 1: "b"}
    write_photos(tmp_path / "classes")
    save(tmp_path / "classes/notes.parquet", path=paths, label=["a", "b"])
    assert ImageDataset(tmp_path / "classes").classes == ["cat", "dog"]


def test_rivals_name_their_key_and_share_one_copy(tmp_path, cache):
    file = save(
        tmp_path / "a.parquet",
        {"fine": PETS, "coarse": PETS},
        before=images(range(3)),
        after=images(range(3, 6)),
        fine=[0, 1, 2],
        coarse=[0, 0, 2],
    )
    with pytest.raises(UserError, match=r"(?s)path_column=before .*path_column=after "):
        contents(file)
    with pytest.raises(UserError, match=r"(?s)label_column=fine\n.*label_column=coarse\n"):
        contents(file, path_column="after")
    assert not shards(cache)
    assert contents(file, path_column="after", label_column="fine")[4] == "cat, tabby"
    before = shards(cache)
    assert contents(file, path_column=1, label_column=3)[4] == "dog"
    assert shards(cache) == before != {}


@pytest.mark.parametrize(
    "keys", [{"holdout": 0.4}, {"folds": 3, "fold": 1}, {"group_pattern": r"/p(\d)"}]
)
def test_it_is_divided_as_its_folder_is(tmp_path, keys):
    def name(n):
        return f"{'ab'[n % 2]}/p{n // 3}_{n}.jpg"

    for n, image in enumerate(IMAGES):
        write(tmp_path / "folder" / name(n), image)
    rows = list(range(12))[::-1]
    file = save(tmp_path / "a.parquet", image=images(rows, name), label=[name(n)[0] for n in rows])
    keys = keys | {"corrections": write(tmp_path / "fix.csv", b"a/p0_0.jpg,b\nb/p0_1.jpg,\n")}
    for split in ("train", "val"):
        ours, theirs = (contents(root, split, **keys) for root in (file, tmp_path / "folder"))
        assert list(ours.items()) == list(theirs.items())


def test_columns_of_splits_and_groups(tmp_path):
    columns = dict(label=list("ab") * 6, who=[n // 2 for n in range(12)])
    splits = ["train"] * 8 + ["val"] * 4
    file = save(tmp_path / "train.parquet", image=images(range(12)), part=splits, **columns)
    assert sorted(contents(tmp_path, "val", split_column="part")) == [8, 9, 10, 11]
    fold = sorted(contents(file, "val", group_column="who", folds=4))
    assert len(fold) == 2 and fold[0] // 2 == fold[1] // 2


def test_changes_and_lost_copies_are_noticed(tmp_path, cache, monkeypatch):
    monkeypatch.setattr(index_cache, "_WORTH_CACHING", 1)
    monkeypatch.setattr(index_cache, "_had_settled", lambda *_: True)
    file = save(tmp_path / "a.parquet", image=images([0, 1]), label=["a", "b"])
    assert contents(tmp_path) == {0: "a", 1: "b"} and list(cache.glob("*.index"))
    save(file, image=images([2, 3]), label=["a", "b"])
    assert contents(tmp_path) == {2: "a", 3: "b"}
    file.rename(tmp_path / "b.parquet")
    assert contents(tmp_path) == {2: "a", 3: "b"}
    (shard,) = shards(cache)
    os.truncate(shard, 600)
    assert contents(tmp_path) == {2: "a", 3: "b"}
    shutil.rmtree(cache / "parquet")
    assert contents(tmp_path) == {2: "a", 3: "b"}


def test_an_interrupted_conversion_keeps_only_whole_files(tmp_path, cache, monkeypatch):
    for n in range(2):
        save(tmp_path / f"{n}.parquet", image=images([2 * n, 2 * n + 1]), label=["a", "b"])
    read = ParquetFile.images

    def interrupted(file, title):
        for image in read(file, title):
            if image == IMAGES[3]:
                raise KeyboardInterrupt
            yield image

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(ParquetFile, "images", interrupted)
        patch.setattr(shutil, "rmtree", lambda *_, **__: None)  # as if it were killed
        contents(tmp_path)
    left = shards(cache)
    assert contents(tmp_path) == dict(enumerate("abab"))
    assert len(left) == 2 and len(left.items() & shards(cache).items()) == 1


def test_a_small_disk_is_refused_beforehand(tmp_path, cache, monkeypatch):
    file = save(tmp_path / "a.parquet", image=images(range(12)), label=list("ab") * 6)
    usage = types.SimpleNamespace(free=sum(map(len, IMAGES)))
    monkeypatch.setattr(parquet_cache.shutil, "disk_usage", lambda path: usage)
    with pytest.raises(UserError, match="CLASSIFIERS_CACHE"):
        contents(file)
    assert not shards(cache)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: data[:-100], "is cut short"),
        (lambda data: b"", "is cut short"),
        (lambda data: data[:4] + b"\xff" * 40 + data[44:], "is cut short, damaged"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1\nsize 1\n", "is only Git LFS"),
    ],
)
def test_damaged_files_are_refused_by_name(tmp_path, damage, message):
    for name in ("train", "test"):
        file = save(tmp_path / f"{name}.parquet", image=images([0, 1]), label=["a", "b"])
    file.write_bytes(damage(file.read_bytes()))
    for read in (ImageDataset, LooseImages):
        with pytest.raises(UserError, match=f"test.parquet {message}"):
            read(tmp_path)


def test_other_refusals(tmp_path):
    file = save(tmp_path / "a.parquet", {"label": PETS}, image=images([0, 1]), label=[0, 3])
    with pytest.raises(UserError, match="names only 3 classes"):
        contents(file)
    with pytest.raises(UserError, match=r"No row of .* has a label"):
        contents(save(file, image=images([0, 1]), label=[-1, -1]))
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.write(file, "data/train.parquet")
    with pytest.raises(UserError, match="Unpack the zip"):
        contents(tmp_path / "a.zip")


def test_check_and_pack(tmp_path):
    file = save(tmp_path / "in/a.parquet", image=images(range(12)), label=list("ab") * 6)
    assert "layout=parquet" in succeeds("check", file, "--json", tmp_path / "check.json")
    succeeds("pack", file, tmp_path / "pack")
    for split in ("train", "val"):
        assert contents(tmp_path / "pack", split) == contents(file, split)
