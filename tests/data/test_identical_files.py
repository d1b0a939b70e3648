"""Files are known by their content, and identical ones never cross a split."""

import dataclasses
import hashlib
import shutil
import time

import numpy as np
import pytest
import torch
from scipy.sparse.csgraph import connected_components
from torch.utils.data import ConcatDataset, Subset, TensorDataset
from torchvision.datasets import ImageFolder

from classifiers.data import ImageDataset, ImageSource
from classifiers.data.datasets import digest_cache
from classifiers.data.datasets.digests import content_digests
from classifiers.data.datasets.partition import Partition
from classifiers.data.index.connected_sets import connected_sets
from classifiers.data.index.index_file import read_index, write_index
from classifiers.utils.errors import UserError
from tests.helpers import succeeds, write, write_photos


def sha(data):
    return int(hashlib.sha256(data).hexdigest()[:16], 16)


def contents(root, split, **keys):
    dataset = ImageDataset(root, split, **keys)
    return [dataset.read(index) for index in range(len(dataset))]


def write_copies(root, count, copies):
    for n in range(count):
        for copy in range(copies):
            write(root / "ab"[n % 2] / f"{n}_{copy}.jpg", str(n))
    return root


def test_a_file_has_one_digest_in_every_container(tmp_path):
    root = write_photos(tmp_path / "data")
    expected = [sha(file.read_bytes()) for file in sorted(root.glob("*/*"))]
    archive = shutil.make_archive(str(tmp_path / "zipped"), "zip", root)
    succeeds("pack", root, small := tmp_path / "small", "--short-side", "16")
    succeeds("pack", small, again := tmp_path / "again")
    succeeds("pack", root, old := tmp_path / "old")
    index = read_index(file := old / "classifiers.index")
    write_index(file, dataclasses.replace(index, digests=index.digests[:0]))
    assert file.read_bytes().startswith(b"classifiers index, format 3")
    for place in (root, archive, small, again, old):
        assert content_digests(ImageDataset(place, "all")).tolist() == expected
    both = ConcatDataset([Subset(ImageFolder(root), [5, 1]), ImageDataset(root, "all")])
    assert content_digests(both).tolist() == [expected[5], expected[1], *expected]
    assert content_digests(ConcatDataset([both, TensorDataset(torch.zeros(2))])) is None


def test_a_source_of_ones_own():
    class Source(ImageSource):
        labels = np.zeros(2, int)

        def read(self, index):
            if index:
                raise OSError("gone")
            return b"image"

    assert content_digests(Source()).tolist() == [sha(b"image"), 0]


@pytest.mark.parametrize("is_large", [False, True])
def test_only_changed_files_are_read_again(tmp_path, monkeypatch, is_large):
    root, reads, real = write_copies(tmp_path, 20, 1), [], digest_cache.read_digests
    monkeypatch.setattr(digest_cache, "_WORTH_CACHING_FILES", 0)
    monkeypatch.setattr(digest_cache, "MAX_CHECKED_FILES", 5 if is_large else 100)
    monkeypatch.setattr(
        digest_cache, "read_digests", lambda read, rows: reads.extend(rows) or real(read, rows)
    )

    def count_reads():
        time.sleep(0.03)  # a file that was written just now is not cached
        reads.clear()
        expected = [sha(data) for data in contents(root, "all")]
        assert content_digests(ImageDataset(root, "all")).tolist() == expected
        return len(reads)

    assert [count_reads(), count_reads()] == [20, 0]
    write(root / "a/2_0.jpg", "x")  # in place, and of the same size
    assert [count_reads(), count_reads()] == [1, 0]
    write(root / "a/00.jpg", "new"), (root / "b/1_0.jpg").unlink()
    assert [count_reads(), count_reads()] == [1, 0]
    for file in digest_cache.cache_folder().glob("digests/*.npz"):
        file.write_bytes(file.read_bytes()[:100])
    assert count_reads() == 20


@pytest.mark.parametrize("keys", [{}, {"folds": 5, "fold": 3}, {"group_pattern": r"\d+_\d"}])
def test_copies_stay_on_one_side(tmp_path, keys):
    root = write_copies(tmp_path, 300, 4)
    train, val = contents(root, "train", **keys), contents(root, "val", **keys)
    assert not set(train) & set(val) and len(train) + len(val) == 1200
    assert 0.14 < len(val) / 1200 < 0.26
    train, val = (contents(root, split, keep_copies=True, **keys) for split in ("train", "val"))
    assert set(train) & set(val)


@pytest.mark.parametrize("keys", [{}, {"folds": 3, "fold": 1}])
@pytest.mark.parametrize("copies, keep_copies", [(1, None), (2, True)])
def test_names_alone_decide_without_copies(tmp_path, keys, copies, keep_copies):
    root = write_copies(tmp_path, 50, copies)
    by_names = Partition(**keys).select(ImageDataset(root, "all").catalog, "val")[1]
    rows = ImageDataset(root, "val", keep_copies=keep_copies, **keys).rows
    assert rows.tolist() == np.flatnonzero(by_names).tolist()


@pytest.mark.parametrize("num_values", [50, 200, 600])
def test_connected_sets_match_scipy(num_values):
    columns = np.random.default_rng(0).integers(num_values, size=(2, 300))
    _, expected = connected_components((columns[:, None] == columns[:, :, None]).any(0))
    assert connected_sets(list(columns)).tolist() == expected.tolist()


def test_groups_that_share_a_file_stay_together(tmp_path):
    for n in range(120):  # the last image of each even patient is the first of the next
        write(tmp_path / "ab"[n % 2] / f"p{n // 3}_{n}.jpg", str(n - (n % 6 == 3)))
    for keys in ({}, *({"folds": 4, "fold": fold} for fold in range(4))):
        val = ImageDataset(tmp_path, "val", group_pattern=r"p\d+", **keys)
        numbers = {int(val.path(n).rpartition("_")[2][:-4]) for n in range(len(val))}
        assert len(numbers) == 6 * len({n // 6 for n in numbers})


def test_training_goes_without_copies_of_val_and_test(tmp_path):
    root = tmp_path / "data"
    write_copies(root / "train", 8, 2), write_copies(root / "val", 2, 1)
    write(root / "test/a/other.jpg", "2")
    assert sorted(set(contents(root, "train"))) == [b"3", b"4", b"5", b"6", b"7"]
    assert ImageDataset(root).num_dropped_copies == 6 and len(ImageDataset(root, "val")) == 2
    assert not {b"0", b"1", b"2"} & set(contents(root, "train", folds=2))
    assert len(ImageDataset(root, keep_copies=True)) == 16
    fix = write(tmp_path / "fix.csv", "test/a/other.jpg,\n")
    assert b"2" in contents(root, "train", corrections=fix)
    write_copies(root / "val", 7, 1)
    with pytest.raises(UserError, match=r"Every training image of 'a' .*keep_copies=true"):
        ImageDataset(root)
    write_copies(root / "val", 8, 1)
    with pytest.raises(UserError, match="Every training image in"):
        ImageDataset(root)


def test_nothing_to_hold_out_but_copies(tmp_path):
    with pytest.raises(UserError, match=r"20 of the images have identical copies.*keep_copies"):
        ImageDataset(write_copies(tmp_path, 2, 10), "val")
