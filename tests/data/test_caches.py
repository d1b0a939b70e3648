import time
from itertools import islice

import pytest
import torch

from classifiers import build_data_loader
from classifiers.data import ImageDataset, TrainTransform
from classifiers.data.datasets import index_cache
from tests.data.test_layouts import names, touch_many
from tests.helpers import encode, photo, write, write_photos


@pytest.fixture
def large(tmp_path, monkeypatch):
    """A dataset whose index is cached, and the list of scans."""
    monkeypatch.setenv("CLASSIFIERS_CACHE", str(tmp_path / "cache"))
    scans, scan = [], index_cache.scan
    monkeypatch.setattr(
        index_cache, "scan", lambda root, *more: scans.append(root) or scan(root, *more)
    )
    root = touch_many(tmp_path / "data", {"a": 600, "b/nested": 600})
    time.sleep(0.05)
    return root, scans


def test_a_second_start_does_not_scan(large):
    root, scans = large
    before = sorted(root.rglob("*"))
    assert names(root, "val") == names(root, "val") and len(scans) == 1
    assert sorted(root.rglob("*")) == before


@pytest.mark.parametrize(
    "change",
    [
        lambda root: write(root / "b/nested/new.jpg", b""),
        lambda root: write(root / "c/new.jpg", b""),
        lambda root: (root / "a/7.jpg").unlink(),
        lambda root: (root / "a/7.jpg").rename(root / "a/seven.jpg"),
    ],
)
def test_changes_are_noticed(large, change):
    root, _ = large
    names(root, "all")
    change(root)
    assert names(root, "all") == set(map(str, root.rglob("*.jpg")))


def test_an_edited_table_is_noticed(large):
    root, scans = large
    rows = "path,label\n" + "".join(
        f"{f.relative_to(root)},{f.parent.name}\n" for f in root.rglob("*.jpg")
    )
    write(root / "labels.csv", rows)
    time.sleep(0.05)
    assert (
        ImageDataset(root).classes == ImageDataset(root).classes == ["a", "nested"]
        and len(scans) == 1
    )
    write(root / "labels.csv", rows.replace(",a", ",z"))
    assert ImageDataset(root).classes == ["nested", "z"]


def test_a_table_that_gave_no_labels_is_noticed_when_it_does(large):
    root, _ = large
    write(root / "notes.csv", "day,weather\nMonday,rain\n")
    time.sleep(0.05)
    assert ImageDataset(root).classes == ["a", "b"]
    files = sorted(root.rglob("*.jpg"))
    rows = "".join(f"{f.relative_to(root)},{f.parent.name}\n" for f in files)
    write(root / "notes.csv", f"path,label\n{rows}")
    assert ImageDataset(root).classes == ["a", "nested"]


def test_a_cached_list_keeps_its_label_map(large):
    root, scans = large
    rows = "".join(f"{f.relative_to(root)},{f.parent.name}\n" for f in root.rglob("*.jpg"))
    write(root / "labels.csv", f"path,label\n{rows}")
    time.sleep(0.05)
    for label_map, classes in [({"a": "nested", "nested": "z"}, "nested z"), ({}, "a nested")] * 2:
        assert ImageDataset(root, label_map=label_map).classes == classes.split()
    assert len(scans) == 2


def test_a_damaged_or_unwritable_cache_only_costs_time(large, tmp_path, monkeypatch):
    root, _ = large
    expected = names(root, "all")
    (file,) = (tmp_path / "cache").glob("*.index")
    write(tmp_path / "spoilt", file.read_bytes().replace(b"a/7.jpg", b"a/X.jpg")).replace(file)
    assert names(root, "all") == expected
    monkeypatch.setenv("CLASSIFIERS_CACHE", str(file / "not a folder"))
    assert names(root, "all") == expected


@pytest.mark.parametrize("megabytes", [0.2, 50])
def test_the_memory_cache_keeps_its_limit_and_changes_no_pixel(tmp_path, megabytes):
    write(write_photos(tmp_path, width=150, height=130) / "cat/other.png", encode(photo(), "PNG"))
    plain, cached = (
        ImageDataset(tmp_path, "all", TrainTransform(24), cache_mb=mb) for mb in (0, megabytes)
    )
    for one, other in islice(
        zip(*(build_data_loader(d, 9, 2, seed=0) for d in (plain, cached))), 12
    ):
        assert torch.equal(one[0], other[0])
    assert 100_000 < cached.cache.used <= megabytes * 1e6
    for file in tmp_path.glob("*/*"):
        file.unlink()
    if megabytes == 50:
        assert not next(iter(build_data_loader(cached, 9, 0))).unreadable
