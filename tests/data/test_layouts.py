import shutil
import unicodedata
from collections import Counter

import pytest

from classifiers.data import ImageDataset
from classifiers.utils.errors import UserError
from tests.data.layouts import LAYOUTS, imagenet_with_numbers, spreadsheet
from tests.helpers import assert_same, encode, photo, write, write_photos


def content(root, split):
    dataset = ImageDataset(root, split)
    return dataset.classes, [(dataset.read(i), label) for i, label in enumerate(dataset.labels)]


def names(root, split, **options):
    dataset = ImageDataset(root, split, **options)
    return {dataset.path(index) for index in range(len(dataset))}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("data", ["digits", pytest.param("flowers", marks=pytest.mark.slow)])
def test_a_messy_copy_gives_the_clean_result(layout, data, request, run, tmp_path):
    clean = (
        request.getfixturevalue("digits")
        if data == "digits"
        else request.getfixturevalue("real_data") / data
    )
    messy = layout(clean, tmp_path / "messy")
    for split in ("train", "val"):
        assert content(messy, split) == content(clean, split)
    expected = run.sibling("clean").train(
        "train.max_iter=8", f"dataloader.train.dataset.root={clean}"
    )
    run.train("train.max_iter=8", f"dataloader.train.dataset.root={messy}")
    assert_same(run.checkpoint()["model"], expected.checkpoint()["model"])
    for key in ("accuracy", "loss", "num_images", "per_class"):
        assert run.scores[key] == expected.scores[key]


@pytest.mark.parametrize("layout", [LAYOUTS[0], spreadsheet])
def test_class_names_keep_their_identity(layout, run, tmp_path):
    classes = ["007", "10", "7", "crème brûlée", "two  words", "花"]
    for number, name in enumerate(classes):
        for index, split in enumerate(["train", "train", "val"]):
            image = encode(photo(seed=3 * number + index))
            write(tmp_path / f"clean/{split}/{name}/{number}{index}.jpg", image)
    run.runs.data = layout(tmp_path / "clean", tmp_path / "messy")
    assert run.train().checkpoint()["class_names"] == classes
    assert [row["label"] for row in run.predictions] == classes


def test_both_unicode_forms_are_one_class(tmp_path):
    write_photos(tmp_path, [unicodedata.normalize(form, "é") for form in ("NFC", "NFD")] + ["z"])
    assert ImageDataset(tmp_path, "all").classes == ["z", "é"]


def test_an_empty_class_folder_warns_and_shifts_nothing(tmp_path, caplog):
    (write_photos(tmp_path, ["a", "c"]) / "b").mkdir()
    assert ImageDataset(tmp_path, "all").labels.tolist() == [0] * 4 + [1] * 4
    assert "left out: b" in caplog.text


@pytest.mark.parametrize("classes", [["bus", "train"], ["car", "test", "train"]])
def test_a_class_may_be_named_like_a_split(tmp_path, classes):
    assert ImageDataset(write_photos(tmp_path, classes), "all").classes == classes


def test_links_are_followed_without_looping(tmp_path):
    root = write_photos(tmp_path / "data", ["a"])
    (root / "b").symlink_to(write_photos(tmp_path / "elsewhere", ["x"]) / "x")
    (root / "a/up").symlink_to(root)
    (root / "a/again").symlink_to(root / "a")
    assert Counter(ImageDataset(root, "all").labels.tolist()) == {0: 4, 1: 4}
    shutil.rmtree(tmp_path / "elsewhere")  # as when a disk is not mounted
    with pytest.raises(UserError, match="link to nothing"):
        ImageDataset(root)


def test_val_is_preferred_and_test_stands_in(tmp_path):
    for split in ("train", "Test"):
        write_photos(tmp_path / split)
    assert names(tmp_path, "val") == names(tmp_path, "test")
    write_photos(tmp_path / "validation")
    assert not names(tmp_path, "val") & names(tmp_path, "test")
    assert len(names(tmp_path, "all")) == 24


def touch_many(root, counts, start=0):
    for name, count in counts.items():
        for index in range(start, start + count):
            write(root / name / f"{index}.jpg", b"")
    return root


def test_the_holdout_is_stratified_and_stays_put(tmp_path):
    root = touch_many(tmp_path / "data", {"a": 500, "b": 200, "one": 1, "three": 3})
    train, val = names(root, "train"), names(root, "val")
    assert not train & val and len(train | val) == 704
    held = Counter(path.split("/")[-2] for path in val)
    assert (held["a"], held["b"]) == pytest.approx((100, 40), rel=0.3)
    assert held["one"] == 0 and held["three"] in (1, 2)

    touch_many(root, {"a": 100, "aa": 50}, start=1000)
    assert train <= names(root, "train") and val <= names(root, "val")
    moved = root.rename(tmp_path / "moved")
    assert {path.replace("/data/", "/moved/") for path in val} <= names(moved, "val")


def test_which_part_of_an_unsplit_root_is_scored(run, digits, tmp_path):
    run.runs.data = digits / "train"
    held = len(names(digits / "train", "val"))
    assert run.train().scores["num_images"] == held and "hold-out" in run.output

    def scored(root):
        arguments = [
            "dataloader.train.dataset.root=/nowhere",
            f"dataloader.test.dataset.root={root}",
        ]
        return run.train("--eval-only", "--resume", *arguments).scores["num_images"]

    assert scored(shutil.copytree(digits / "train", tmp_path / "moved")) == held
    assert scored(digits / "val") == 40 and "all of it" in run.output
    run.train("--overwrite", f"dataloader.test.dataset.root={digits}/val")
    assert run.checkpoint()["dataset"]["size"] == 160  # nothing is held out for no reason


def test_a_flat_folder_is_refused_with_the_fix(tmp_path):
    root = write_photos(tmp_path, ["val"])
    with pytest.raises(UserError, match=r"no labels.*one folder for each class"):
        ImageDataset(root / "val")
    write_photos(root / "train")
    assert len(ImageDataset(root, "train")) == 8
    with pytest.raises(UserError, match=r"val is a flat folder.*devkit"):
        ImageDataset(root, "val")


def test_an_unlabelled_test_folder_gives_way_to_a_holdout(tmp_path):
    write_photos(write_photos(tmp_path, ["test"]) / "train", count=10)
    assert all("/train/" in path for path in names(tmp_path, "val"))


def test_numbers_that_may_count_from_one_are_refused(tmp_path):
    for split in ("train", "val"):
        write_photos(tmp_path / "clean" / split)
    root = imagenet_with_numbers(tmp_path / "clean", tmp_path / "data")
    assert content(root, "val") == content(tmp_path / "clean", "val")
    write(root / "val.txt", (root / "val.txt").read_text().replace(" 1", " 2").replace(" 0", " 1"))
    with pytest.raises(UserError, match="from 0"):
        ImageDataset(root, "val")


def test_photo_credits_and_predictions_are_not_labels(tmp_path):
    root = write_photos(tmp_path)
    write(root / "LICENSE.txt", "cat/0.jpg CC-BY by A\ndog/0.jpg CC-BY by B\n")
    write(root / "metadata.csv", "file,author\ncat/0.jpg,A\ndog/0.jpg,B\n")
    write(root / "predictions.csv", "path,label,prediction\ncat/0.jpg,cat,dog\n")
    dataset = ImageDataset(root, "all")
    assert (dataset.classes, len(dataset)) == (["cat", "dog"], 8)
