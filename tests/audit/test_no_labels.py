"""Checking images that have no labels."""

import shutil

import pytest

import classifiers
from tests.helpers import encode, photo, refused, succeeds, write


@pytest.fixture
def photos(tmp_path):
    for n, seed in enumerate([0, 1, 2, 2]):
        write(tmp_path / f"photos/{n}.jpg", encode(photo(seed=seed)))
    write(tmp_path / "photos/bad.jpg", "?")
    return tmp_path / "photos"


@pytest.mark.parametrize("form", ["folder", "wrapped", "zip"])
def test_a_plain_folder_needs_no_flag(form, photos, tmp_path):
    if form == "wrapped":
        (tmp_path / "outer").mkdir()
        photos = photos.rename(tmp_path / "outer/images").parent
    elif form == "zip":
        photos = shutil.make_archive(str(photos), "zip", photos)
    checked = classifiers.check(photos, html=tmp_path / "page.html")
    found = checked.findings
    assert (found["num_images"], found["task"], found["classes"]) == (5, None, {})
    assert [[path[-5:] for path in group] for group in found["duplicates"]] == [["2.jpg", "3.jpg"]]
    assert checked.faults == {"unreadable": 1} and not list(tmp_path.glob("*.csv"))
    assert "5 images without labels" in checked.summary and "Leaks" not in checked.summary
    assert checked.page.read_text().partition("A sample of")[2].count("data:image") == 4


def test_labels_that_cannot_be_read_are_ignored_only_on_request(photos, tmp_path):
    write(photos / "labels.csv", "path,label\n0.jpg,rose\n1.jpg,Rose\n2.jpg,tulip\n")
    write(photos / "more/4.jpg", encode(photo(seed=4)))
    check = "check", photos, "--html", tmp_path / "page.html"
    assert "Rose" in refused(*check)
    assert "6 images without labels" in succeeds(*check, "--no-labels")
    assert "no use for label_column" in refused(*check, "--no-labels", "label_column=1")


def test_folders_that_may_be_classes_are_refused_with_the_flag_as_a_way_out(tmp_path):
    for n in range(8):
        write(tmp_path / f"photos/{2023 + n % 2}/{n % 4}/{n}.jpg", encode(photo(seed=n)))
    check = "check", tmp_path / "photos", "--html", tmp_path / "page.html"
    assert "--no-labels" in refused(*check)
    assert "8 images without labels" in succeeds(*check, "--no-labels")


def test_a_key_for_labels_is_never_ignored(photos, tmp_path):
    assert "error:" in refused("check", photos, "label_column=1", "--html", tmp_path / "page.html")


def test_a_folder_without_images(tmp_path):
    write(tmp_path / "empty/notes.md", "text")
    check = "check", tmp_path / "empty", "--html", tmp_path / "page.html"
    assert "no images" in refused(*check, "--no-labels")
