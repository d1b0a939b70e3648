"""Data as the `datasets` library and pandas have it, against the same images in folders."""

import shutil
import signal
from pathlib import Path

import fsspec
import numpy as np
import pandas as pd
import pytest

import classifiers
from classifiers import UserError
from classifiers.api.tables import as_root
from classifiers.data import ImageDataset
from tests.api.test_fit import fit, weights
from tests.helpers import Runs, assert_same, photo, write_photos
from tests.parts import Faults


@pytest.fixture(autouse=True)
def _own_folders(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CLASSIFIERS_CACHE", str(tmp_path / "cache"))


@pytest.fixture
def datasets(monkeypatch, tmp_path):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    import datasets  # which takes a while

    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    return datasets


def load(datasets, root, tmp_path):
    return datasets.load_dataset("imagefolder", data_dir=str(root), cache_dir=str(tmp_path / "hf"))


def as_on_the_hub(datasets, root, tmp_path):
    """Shuffled, in two files a split, with the images embedded as `push_to_hub` does it."""
    (folder := tmp_path / "hub/data").mkdir(parents=True)
    for name, split in load(datasets, root, tmp_path).items():
        for n in range(2):
            part = split.shuffle(seed=0).shard(2, n).with_format("arrow")
            part = part.map(datasets.table.embed_table_storage, batched=True)
            part.to_parquet(folder / f"{name}-{n:05d}-of-00002.parquet")
    return folder.parent


def fit_in_two_calls(data, monkeypatch):
    steps = []

    def note(hook):
        steps.append(hook.trainer.iter)
        if len(steps) == 3:
            signal.raise_signal(signal.SIGINT)

    with monkeypatch.context() as patch:
        patch.setattr(Faults, "before_step", note)
        with pytest.raises(KeyboardInterrupt):
            fit(data(), "run")
        run = fit(data(), "run")
    assert steps == list(range(6))
    return run


def labelled(root):
    dataset = ImageDataset(root, "all")
    rows = dataset.catalog.labels.tolist()
    return {Path(dataset.path(n)).name: dataset.catalog.class_names(k) for n, k in enumerate(rows)}


def test_files_of_the_real_library_continue_to_the_folders_weights(
    datasets, digits, tmp_path, monkeypatch
):
    root = as_on_the_hub(datasets, digits, tmp_path)
    assert ImageDataset(root).catalog.shards
    run, expected = fit_in_two_calls(lambda: root, monkeypatch), fit(digits, "folder")
    assert_same(weights(run.checkpoint), weights(expected.checkpoint))
    for score in ("accuracy", "f1_macro", "roc_auc"):
        assert run.metrics[score] == expected.metrics[score]
    shutil.rmtree(tmp_path / "cache")
    assert fit(root, "run").metrics == run.metrics


def test_parquet_in_a_store_is_a_root_of_fit(datasets, digits, tmp_path):
    store, url = fsspec.filesystem("memory"), f"memory://{tmp_path.name}/hub"
    store.put(str(root := as_on_the_hub(datasets, digits, tmp_path)), url, recursive=True)
    try:
        assert_same(weights(fit(url, "a").checkpoint), weights(fit(root, "b").checkpoint))
    finally:
        store.rm(url, recursive=True)


@pytest.mark.drill
@pytest.mark.slow
def test_flowers_train_as_the_folder_with_two_processes(datasets, real_data, tmp_path):
    roots = real_data / "flowers", as_on_the_hub(datasets, real_data / "flowers", tmp_path)
    folder, hub = (Runs(root, tmp_path).new(f"run{n}") for n, root in enumerate(roots))
    try:
        for run in (folder, hub):
            run.spawn("--num-gpus", 2, "train.max_iter=8")
    finally:
        folder.runs.close()
        hub.runs.close()
    assert_same(hub.checkpoint()["model"], folder.checkpoint()["model"])
    for score in ("accuracy", "f1_macro", "roc_auc"):
        assert hub.scores[score] == folder.scores[score]
    assert len(list((tmp_path / "cache").rglob("*.tar"))) == 4


def test_a_dataset_dict_is_an_ordinary_run(datasets, digits, tmp_path):
    expected = fit(digits, "folder")
    run = fit(load(datasets, digits, tmp_path))
    assert_same(weights(run.checkpoint), weights(expected.checkpoint))
    written = run.checkpoint.stat().st_mtime_ns
    shutil.rmtree(tmp_path / "cache")
    assert fit(load(datasets, digits, tmp_path)).checkpoint.stat().st_mtime_ns == written


def test_a_dataset_of_pictures_and_lists(datasets):
    tags = datasets.List(datasets.ClassLabel(names=["sun", "sea", "snow"]))
    data = datasets.Dataset.from_dict(
        {"image": [photo(24, 24, n) for n in range(4)], "tags": [[0, 1], [1], [], [0]]},
        datasets.Features(image=datasets.Image(), tags=tags),
    )
    root = as_root(data.select([3, 0, 2]).with_format("torch"))
    assert labelled(root) == {"000000": ["sun"], "000001": ["sea", "sun"], "000002": []}
    assert ImageDataset(root, "all").classes == ["sea", "snow", "sun"]
    assert as_root(data.select([3, 0, 2])) == root != as_root(data)
    with pytest.raises(UserError, match="streaming"):
        fit(data.to_iterable_dataset())


def test_a_pandas_table_continues_to_the_folders_weights(own_digits, tmp_path, monkeypatch):
    files = sorted(path.relative_to(tmp_path) for path in own_digits.glob("*/*/*"))
    table = pd.DataFrame(
        {
            "path": files,
            "label": pd.Categorical(file.parent.name for file in files),
            "split": [file.parts[1] for file in files],
        }
    )
    run = fit_in_two_calls(table.copy, monkeypatch)
    expected = fit(own_digits, "folder")
    assert_same(weights(run.checkpoint), weights(expected.checkpoint))
    with pytest.raises(UserError, match="already holds a run"):
        fit(table[1:], "run")


@pytest.mark.parametrize(
    ("labels", "expected"),
    [
        (["a", np.nan, "b"], [["a"], None, ["b"]]),
        ([1, np.nan, 2], [["1"], None, ["2"]]),
        (pd.array([1, pd.NA, 2], "Int64"), [["1"], None, ["2"]]),
        (["a", 1, None], [["a"], ["1"], None]),
        ([("a", "b"), {"b"}, np.nan], [["a", "b"], ["b"], None]),
        ([np.array(["a", "b"]), [], "a"], [["a", "b"], [], ["a"]]),
    ],
)
def test_labels_in_a_pandas_table(tmp_path, labels, expected):
    write_photos(tmp_path / "photos", ["x"], 3)
    files = sorted(map(str, Path("photos/x").iterdir()))
    table = pd.DataFrame({"file": files, "label": labels})
    expected = {Path(f).name: own for f, own in zip(files, expected) if own is not None}
    assert labelled(as_root(table)) == labelled(as_root(table.set_index("file"))) == expected


def test_check_takes_a_table_and_says_where_paths_start(tmp_path):
    write_photos(tmp_path / "photos")
    files = sorted((tmp_path / "photos").glob("*/*"))
    table = pd.DataFrame({"path": files, "label": [file.parent.name for file in files]})
    classes = classifiers.check(table).findings["classes"]
    assert {name: sum(own.values()) for name, own in classes.items()} == {"cat": 4, "dog": 4}
    with pytest.raises(UserError, match=f"no image 'lost.jpg'.* below {tmp_path}\\."):
        fit(table.assign(path="lost.jpg"))
