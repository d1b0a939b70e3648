"""A zip archive gives what its unpacked copy gives."""

import json
import pickle
import random
import shutil
import struct
import tracemalloc
import zipfile

import numpy as np
import pytest

from classifiers import Predictor, UserError
from classifiers.data import EvalTransform, ImageDataset
from classifiers.data.datasets import index_cache
from classifiers.data.images import inflate, render
from classifiers.data.loading.native import native_pass
from classifiers.data.loading.sampler import Step
from classifiers.data.storage import zip_storage
from classifiers.utils.errors import UnreadableImage
from tests.data.layouts import LAYOUTS
from tests.data.test_layouts import content
from tests.engine.test_resume import EVERYTHING, stop
from tests.helpers import assert_same, encode, photo, refused, succeeds, write, write_photos


def zipped(folder, file, prefix="", method=zipfile.ZIP_DEFLATED):
    """With no entries for folders, as many tools write it."""
    with zipfile.ZipFile(file, "w", method) as archive:
        for path in sorted(folder.rglob("*"), reverse=True):
            if path.is_file():
                archive.writestr(prefix + str(path.relative_to(folder)), path.read_bytes())
    return file


def with_raw_names(file, names):
    """As tools write them that do not flag UTF-8."""
    with zipfile.ZipFile(file, "w") as archive:
        for number, name in enumerate(names):
            archive.writestr(f"{number}".ljust(len(name), "@"), encode(photo(seed=number)))
    data = file.read_bytes()
    for number, name in enumerate(names):
        data = data.replace(f"{number}".ljust(len(name), "@").encode(), name)
    return write(file, data)


def native(dataset):
    """The pixels of the images that the native pass takes, by index."""
    indices = list(range(len(dataset)))
    pixels = np.zeros((len(indices), 3, 16, 16), np.uint8)
    fill = native_pass(dataset, EvalTransform(16), Step(0, indices, indices), pixels)
    left = set(fill(range(len(indices))))
    return {index: pixels[index].tobytes() for index in indices if index not in left}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_in_a_wrapping_folder(layout, digits, tmp_path):
    root = layout(digits, tmp_path / "messy")
    file = zipped(tmp_path / "messy", tmp_path / "a.ZIP", "data/")
    with zipfile.ZipFile(file, "a") as archive:
        archive.writestr("__MACOSX/data/._a.jpg", b"\0\5\26\7")
    for split in ("train", "val"):
        inside = file / "data" / root.name if root.is_file() else file
        assert content(inside, split) == content(digits, split)


def test_keys_and_the_holdout_are_the_folders(digits, tmp_path):
    file = zipped(digits / "train", tmp_path / "a.zip", "wrap/")
    fix = write(
        tmp_path / "fix.csv", f"path,label\n0/{min((digits / 'train/0').iterdir()).name},1\n"
    )
    for keys in ({}, {"folds": 3, "group_pattern": r"(\d)\.jpg"}, {"corrections": fix}):
        ours, theirs = (ImageDataset(root, "val", **keys) for root in (file, digits / "train"))
        assert ours.fingerprint() == theirs.fingerprint()
        assert ours.path(0) == theirs.path(0).replace(theirs.root, f"{file}/wrap")
    assert pickle.loads(pickle.dumps(ours)).read(3) == theirs.read(3)


def test_a_run_resumes_to_the_folders_weights(run, digits, tmp_path):
    expected = run.sibling("folder").train(*EVERYTHING)
    run.runs.data = zipped(digits, tmp_path / "a.zip")
    stop(run, *EVERYTHING, STOP_AT=11).train("--resume", *EVERYTHING).assert_equals(expected)


def test_check_pack_and_predict(trained, digits, tmp_path):
    file = zipped(digits, tmp_path / "a.zip")
    for root in (file, digits):
        succeeds("check", root, "--json", tmp_path / f"{root.stem}.json")
    ours, theirs = (json.loads((tmp_path / f"{n}.json").read_text()) for n in ("a", "digits"))
    assert all(ours[key] == theirs[key] for key in ("classes", "splits", "sizes", "unreadable"))
    succeeds("pack", file, tmp_path / "pack")
    assert content(tmp_path / "pack", "val") == content(digits, "val")
    assert b"format 3" in (tmp_path / "pack/classifiers.index").read_bytes()[:40]
    predictor = Predictor(trained.folder / "model_final.pth")
    ours, theirs = predictor(file), predictor(digits)
    assert [r.probabilities for r in ours] == [r.probabilities for r in theirs]
    assert predictor(ours[5].path)[0].prediction == ours[5].prediction
    assert "an input" in refused("check", file, "--json", file, "--overwrite")
    assert "Unpack" in refused("check", zipped(tmp_path / "pack", tmp_path / "pack.zip"))


def test_zip64_backslashes_and_data_before_the_archive(tmp_path, monkeypatch):
    folder = write_photos(tmp_path / "photos")
    monkeypatch.setattr(zipfile, "ZIP64_LIMIT", 100)
    with zipfile.ZipFile(file := tmp_path / "a.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        for path in folder.glob("*/*"):
            archive.writestr(f"./{path.parent.name}\\{path.name}", path.read_bytes())
    monkeypatch.undo()
    assert b"PK\6\6" in file.read_bytes()
    assert content(file, "all") == content(folder, "all")
    write(file, b"#!/bin/sh\n" + zipped(folder, file).read_bytes())
    assert content(file, "all") == content(folder, "all")


def test_names_that_are_not_ascii(tmp_path):
    names = ["花/一.jpg", "猫/二.jpg"]
    file = with_raw_names(tmp_path / "mac.zip", [name.encode() for name in names])
    assert ImageDataset(file, "all").classes == ["猫", "花"]
    assert not ImageDataset(file, "all").catalog.warnings
    file = with_raw_names(tmp_path / "windows.zip", [name.encode("cp932") for name in names])
    with pytest.raises(UserError, match="zip_encoding=cp932"):
        ImageDataset(file, "all")
    dataset = ImageDataset(file, "all", encoding="cp932")
    assert dataset.classes == ["猫", "花"] and dataset.read(1) == encode(photo(seed=0))


def test_a_bad_archive_is_refused_by_name(tmp_path):
    folder = write_photos(tmp_path / "photos")
    data = zipped(folder, tmp_path / "good.zip").read_bytes()
    flags = data.index(b"PK\1\2") + 8
    for cause, bad in [
        ("cut short", data[: len(data) // 2]),
        ("cut short", data[500:]),
        ("cut short", b"<html>Sign in</html>"),
        ("encrypted", data[:flags] + b"\1" + data[flags + 1 :]),
        ("method 12", zipped(folder, tmp_path / "b.zip", "", zipfile.ZIP_BZIP2).read_bytes()),
    ]:
        with pytest.raises(UserError, match=rf"bad\.zip .*{cause}"):
            ImageDataset(write(tmp_path / "bad.zip", bad))
    with pytest.raises(UserError, match="no dataset at"):
        ImageDataset(tmp_path / "good.zip/elsewhere")


@pytest.mark.parametrize(
    ("declared", "reason"),
    [(2_000_000_000, "would inflate"), (500_000_000, "would inflate"), (1000, "damaged")],
)
def test_an_entry_is_never_inflated_past_its_header_or_the_limit(tmp_path, declared, reason):
    with zipfile.ZipFile(file := tmp_path / "a.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("a/0.jpg", bytes(20_000_000))
        archive.writestr("b/0.jpg", encode(photo()))
    data = bytearray(file.read_bytes())
    struct.pack_into("<I", data, data.index(b"PK\1\2") + 24, declared)
    dataset = ImageDataset(write(file, bytes(data)), "all")
    tracemalloc.start()
    with pytest.raises(UnreadableImage, match=reason):
        dataset.read(0)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1e6 and 0 not in native(dataset)


@pytest.mark.skipif(not (render.kernel and inflate.addresses()), reason="needs libdeflate")
@pytest.mark.parametrize("method", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
def test_damage_never_passes_for_an_image(tmp_path, method):
    folder, rng = write_photos(tmp_path / "photos", width=24, height=20), random.Random(0)
    whole, file = ImageDataset(folder, "all"), zipped(folder, tmp_path / "a.zip", "", method)
    expected, data = native(whole), file.read_bytes()
    assert len(expected) == 8 and native(ImageDataset(file, "all")) == expected
    for _ in range(150):
        bad = bytearray(data)
        for place in rng.sample(range(data.index(b"PK\1\2")), 4):
            bad[place] ^= 1 << rng.randrange(8)
        dataset = ImageDataset(write(file, bytes(bad)), "all")
        taken = native(dataset)
        assert taken.items() <= expected.items()
        for index in range(8):
            try:
                assert dataset.read(index) == whole.read(index) and index in taken
            except UnreadableImage as error:
                assert "a.zip" in str(error) and index not in taken


def test_a_cached_list_needs_no_listing_and_notices_a_new_archive(tmp_path, digits, monkeypatch):
    monkeypatch.setattr(index_cache, "_WORTH_CACHING", 1)
    monkeypatch.setattr(index_cache, "_had_settled", lambda *_: True)
    file = zipped(digits, tmp_path / "a.zip")
    expected = content(file, "val")
    with monkeypatch.context() as patch:
        patch.setattr(zip_storage, "Archive", None)
        assert_same(content(file, "val"), expected)
    shutil.move(zipped(write_photos(tmp_path / "photos"), tmp_path / "b.zip"), file)
    assert ImageDataset(file, "all").classes == ["cat", "dog"]


@pytest.mark.drill
@pytest.mark.slow
def test_eggs_train_on_two_processes_to_the_folders_scores(run, real_data, tmp_path):
    run.runs.data = real_data / "eggs"
    expected = run.sibling("folder").spawn("--num-gpus", 2)
    run.runs.data = shutil.make_archive(tmp_path / "eggs", "zip", real_data, "eggs")
    run.spawn("--num-gpus", 2).assert_equals(expected)
    assert run.scores["per_class"] == expected.scores["per_class"]
