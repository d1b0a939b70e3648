"""Datasets of numbers, several outputs and unknown labels: splits, loaders, packs, corrections."""

import dataclasses
import json
import os
import tarfile

import numpy as np
import pytest
import torch
from detectron2.config import LazyCall, instantiate

from classifiers.checkpoint import DatasetRecord
from classifiers.config.nodes import literal, protect_lists
from classifiers.data import EvalTransform, ImageDataset, TrainTransform, build_data_loader, splits
from classifiers.data.datasets import index_cache
from classifiers.data.datasets.corrections import Corrections, corrections_in
from classifiers.data.datasets.earlier_reading import earlier_keys
from classifiers.data.datasets.labels import class_sizes, rarest_labels
from classifiers.data.datasets.opening import DatasetOpener
from classifiers.data.index.index_file import BadIndex, read_index, write_index
from classifiers.data.packing.write import pack_dataset
from classifiers.utils.errors import UserError
from tests.data.test_number_columns import FRACTIONS, table
from tests.helpers import encode, photo, write

MIX = {"label_column": ["kind", "sick"], "number_column": "age"}
KEYS = [MIX, {"number_column": "age"}, {"label_column": ["sick", "old"]}]


@pytest.fixture
def pets(tmp_path):
    rows = [
        f"{['cat', 'dog', 'eel'][n % 3]},{['0', '1', '', '0'][n % 4]},{n % 2},{n + 0.25}"
        for n in range(24)
    ]
    root = table(tmp_path / "pets", "kind,sick,old,age", rows)
    for n in range(24):
        write(root / f"{n:03d}.jpg", encode(photo(16, 16, n)))
    return root


def by_name(dataset):
    rows = np.where(np.isnan(dataset.labels), None, dataset.labels).tolist()
    return {os.path.basename(dataset.path(n)): row for n, row in enumerate(rows)}


def test_statistics_come_from_the_training_images(pets):
    train, val = (ImageDataset(pets, split, **MIX) for split in ("train", "val"))
    ages, target = train.labels[:, 2].astype(float), train.targets[2]
    assert len(val) and val.targets == train.targets and not target.is_whole
    assert (target.mean, target.std) == pytest.approx((ages.mean(), ages.std()))
    assert (target.lowest, target.highest) == (ages.min(), ages.max())
    assert class_sizes(ImageDataset(pets, "all", **MIX), 5).tolist() == [8, 8, 8, 6, 24]


def test_a_column_with_nothing_to_learn_is_refused(tmp_path):
    with pytest.raises(UserError, match="only one value in the column 'b'"):
        ImageDataset(
            table(tmp_path, "a,b", ["1,5", "2,5", "3,"]), holdout=0, number_column=["a", "b"]
        )


@pytest.mark.parametrize("keys", KEYS)
@pytest.mark.parametrize("transform", [EvalTransform(8), lambda image: torch.zeros(3, 8, 8)])
def test_loaders_keep_fractions_and_unknown_labels(pets, keys, transform):
    dataset = ImageDataset(pets, "all", transform, **keys)
    loader = build_data_loader(dataset, batch_size=5, num_workers=0, training=False)
    labels = torch.cat([labels for _, labels in loader])
    assert labels.dtype == torch.float32
    np.testing.assert_array_equal(labels, dataset.labels)


def test_the_gpu_pipeline_keeps_them_too(pets):
    dataset = ImageDataset(pets, "all", TrainTransform(8), **MIX)
    batch = next(iter(build_data_loader(dataset, 6, 0, seed=0, pipeline="gpu")))
    np.testing.assert_array_equal(batch[1], dataset.labels[batch.indices])


def test_folds_are_balanced_over_the_range_and_the_classes(tmp_path):
    random = np.random.default_rng(0)
    rows = [f"{'ab'[n % 10 == 0]},{y:.4f}" for n, y in enumerate(random.lognormal(size=200))]
    root = table(tmp_path, "kind,y", rows)
    for keys, slack in [({}, 0), ({"label_column": "kind"}, 2)]:
        keys |= {"number_column": "y", "folds": 5, "keep_copies": True}
        folds = [ImageDataset(root, "val", fold=n, **keys).labels for n in range(5)]
        edges = np.quantile(np.concatenate(folds)[:, -1], np.linspace(0, 1, 11))
        assert sum(map(len, folds)) == 200
        for labels in folds:
            assert np.abs(np.histogram(labels[:, -1], edges)[0] - 4).max() <= slack
            assert not slack or abs(labels[:, 0].sum() - 4) <= 1
    held = ImageDataset(root, "val", number_column="y", holdout=0.05, keep_copies=True).labels
    assert np.histogram(held, edges)[0].all()


@pytest.mark.parametrize("division", [{}, {"folds": 3}])
def test_groups_stay_together(tmp_path, division):
    root = table(tmp_path, "y,patient_id", [f"{n}.5,p{n // 4}" for n in range(80)])
    train, val = (ImageDataset(root, s, keep_copies=True, **division) for s in ("train", "val"))
    assert train.task == "regression" and len(val)
    assert set(train.labels[:, 0] // 4).isdisjoint(val.labels[:, 0] // 4)


def test_balanced_sampling_goes_by_the_rarest_stratum(tmp_path):
    root = table(tmp_path, "y,z", ["1,"] * 90 + ["50,"] * 10)
    for columns in ("y", ["y", "z"]):
        strata = rarest_labels(ImageDataset(root, "all", number_column=columns))
        assert sorted(np.unique(strata, return_counts=True)[1]) == [10, 90]


@pytest.mark.parametrize("keys", KEYS)
def test_a_pack_is_the_same_dataset(pets, tmp_path, keys):
    pack_dataset(str(pets), str(pack := tmp_path / "pack"), **keys)
    for split in ("train", "val"):
        packed, source = ImageDataset(pack, split), ImageDataset(pets, split, **keys)
        assert (packed.task, packed.targets) == (source.task, source.targets)
        assert by_name(packed) == by_name(source) and packed.fingerprint() == source.fingerprint()
    with tarfile.open(pack / "all-000000.tar") as shard:
        facts = [json.load(shard.extractfile(m)) for m in shard if m.name.endswith("json")]
    (third,) = (each for each in facts if each["path"] == "002.jpg")
    expected = [{"kind": "eel", "sick": None, "age": 2.25}, {"age": 2.25}, [0, None]]
    assert third.get("outputs", third.get("targets")) == expected[KEYS.index(keys)]


def test_label_map_and_a_pack(pets, tmp_path):
    label_map = {"eel": "dog", "age=0.25": None}
    pack_dataset(str(pets), str(pack := tmp_path / "pack"), label_map=label_map, **MIX)
    assert ImageDataset(pack, "all", label_map=label_map).targets[0].classes == ("cat", "dog")
    with pytest.raises(UserError, match="pack the table again"):
        ImageDataset(pack, label_map={"cat": "dog"})


def test_the_cache_keeps_values_and_a_changed_one_changes_the_dataset(pets, monkeypatch):
    before = ImageDataset(pets, "all", **MIX)
    monkeypatch.setattr(index_cache, "_WORTH_CACHING", 1)
    monkeypatch.setattr(index_cache, "_had_settled", lambda *_: True)
    cached = ImageDataset(pets, "all", **MIX)
    assert not cached.catalog.values.flags.writeable and by_name(cached) == by_name(before)
    write(pets / "labels.csv", (pets / "labels.csv").read_text().replace("23.25", "23.5"))
    after = ImageDataset(pets, "all", **MIX)
    assert after.fingerprint() != before.fingerprint()
    assert after.catalog.fingerprint != before.catalog.fingerprint


@pytest.mark.parametrize("column, value", [(0, 3), (1, 0.5), (2, np.inf)])
def test_an_index_with_impossible_values_is_damaged(pets, tmp_path, column, value):
    catalog = ImageDataset(pets, "all", **MIX).catalog
    values = catalog.values.copy()
    values[0, column] = value
    write_index(tmp_path / "index", dataclasses.replace(catalog, values=values))
    with pytest.raises(BadIndex):
        read_index(tmp_path / "index")


@pytest.mark.parametrize(
    "keys, text, expected",
    [
        (KEYS[1], "path,label\n002.jpg,7.5", [7.5]),
        (KEYS[1], "path,label\n002.jpg,", None),
        (MIX, "002.jpg,kind=cat; age=", [0, None, None]),
        (MIX, "002.jpg,kind=;age=", None),
        (MIX, "path,output,label\n002.jpg,sick,1\n002.jpg,age,9", [2, 1, 9]),
        (KEYS[2], "002.jpg,old", [1, None]),
        (KEYS[2], "002.jpg,sick=0", [0, 0]),
        (KEYS[2], "003.jpg,;", [0, 0]),
        (KEYS[2], "path,label,unknown\n002.jpg,sick,sick", [0, 1]),
        (KEYS[2], "path,label,unknown\n003.jpg,;,sick", [0, None]),
    ],
)
def test_corrections(pets, tmp_path, keys, text, expected):
    name = "003.jpg" if "003" in text else "002.jpg"
    dataset = ImageDataset(pets, "all", corrections=write(tmp_path / "fix.csv", text), **keys)
    corrected, original = by_name(dataset), by_name(ImageDataset(pets, "all", **keys))
    recorded = Corrections(corrections_in(dataset.catalog))
    assert by_name(ImageDataset(pets, "all", corrections=recorded, **keys)) == corrected
    assert corrected.pop(name, None) == expected != original.pop(name) and corrected == original


@pytest.mark.parametrize(
    "text, message",
    [
        ("002.jpg,cat", "names none of the dataset's columns"),
        ("002.jpg,kind=cow", "not a class of the column 'kind'"),
        ("002.jpg,age=inf", "takes a number"),
        ("002.jpg,sick=2", "takes 0 or 1"),
        ("002.jpg,age=1\n002.jpg,age=2", "another correction on line 1"),
        ("002.jpg,\n002.jpg,age=2", "another correction on line 1"),
    ],
)
def test_a_wrong_correction_is_explained(pets, tmp_path, text, message):
    with pytest.raises(UserError, match=message):
        ImageDataset(pets, "all", corrections=write(tmp_path / "fix.csv", text), **MIX)


@pytest.mark.parametrize("stated", [{}, {"label_column": "label"}])
def test_an_earlier_releases_run_keeps_fractions_as_classes(tmp_path, stated):
    file = str(table(tmp_path, "label", FRACTIONS) / "labels.csv")
    record = DatasetRecord(
        catalog=ImageDataset(file, "all", number_column=False).catalog.fingerprint
    )
    assert earlier_keys(file, stated, record, DatasetOpener()) == {"number_column": False}


def validation(root, train, **keys):
    """The dataset at `root`, as a model that was trained on `train` is scored on it."""
    dataset = LazyCall(ImageDataset)(root=str(root), split=None, transform=EvalTransform(8), **keys)
    loader = LazyCall(build_data_loader)(dataset=dataset, training=False, num_workers=0)
    splits.follow_training(loader, None, DatasetRecord(), train.targets)
    return splits.open_validation(
        loader, None, train.classes, DatasetRecord(), targets=train.targets
    ).dataset


def test_another_table_is_read_by_the_models_columns(pets, tmp_path):
    train = ImageDataset(pets, **MIX)
    other = table(tmp_path / "other", "age,note,sick,kind", ["2,x,1,eel", "3,y,0,dog"])
    val = validation(other, train)
    assert val.targets == train.targets
    assert by_name(val) == {"000.jpg": [2, 1, 2], "001.jpg": [1, 0, 3]}
    with pytest.raises(UserError, match="classes in the column 'kind' that the model does not"):
        validation(table(tmp_path / "cows", "age,sick,kind", ["2,1,cow"]), train)
    with pytest.raises(UserError, match="sick"):
        validation(table(tmp_path / "fewer", "age,kind", ["2,cat", "3,dog"]), train)


def test_names_in_targets_are_never_interpolated(tmp_path):
    root = table(tmp_path, "kind,age", ["${oc.env:HOME},1", "???,2"])
    train = ImageDataset(root, "all", label_column="kind", number_column="age")
    assert validation(root, train).classes == ["kind=${oc.env:HOME}", "kind=???", "age"]
    saved = LazyCall(ImageDataset)(root=str(root), split="all", **train.stated)
    saved.targets = literal([target.to_dict() for target in train.targets])  # as in config.yaml
    protect_lists(saved)
    assert instantiate(saved).targets == train.targets


def test_numbers_and_classes_are_not_scored_as_each_other(pets, tmp_path):
    ages, kinds = ImageDataset(pets, number_column="age"), ImageDataset(pets, label_column="kind")
    years = table(tmp_path / "years", "years", FRACTIONS)
    assert validation(years, ages, number_column="years").targets == ages.targets
    with pytest.raises(UserError, match="The model predicts 'age'"):
        validation(years, ages)
    with pytest.raises(UserError, match="is read as classes"):
        validation(pets, ages, label_column="kind")
    with pytest.raises(UserError, match="is read as the outputs 'years'"):
        validation(years, kinds)
