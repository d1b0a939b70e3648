"""The images that the page shows of each class."""

import re

import classifiers
from classifiers.audit import views
from tests.helpers import encode, photo, write, write_photos


def shown(root):
    """The images under each heading."""
    page = classifiers.check(root, html=root.parent / "page.html").page.read_text()
    return {
        re.search(r"<h3>(.*?) <span", section)[1]: re.findall(r'title="(.*?),', section)
        for section in page.split("<section>")[1:]
    }


def test_each_class_shows_its_own_readable_images(tmp_path):
    root = tmp_path / "data"
    write_photos(root, ["cat"], count=20, width=16, height=16)
    write(root / "dog/good.jpg", encode(photo()))
    write(root / "dog/bad.jpg", "?")
    images = shown(root)
    assert images["dog"] == ["dog/good.jpg"]
    assert len(set(images["cat"])) == 8 and all(name[:4] == "cat/" for name in images["cat"])


def test_an_image_is_shown_under_each_of_its_labels(tmp_path):
    root = tmp_path / "data"
    for n in range(3):
        write(root / f"{n}.jpg", encode(photo(seed=n)))
    write(root / "labels.csv", "path,sea,sun\n0.jpg,1,0\n1.jpg,1,1\n2.jpg,0,1\n")
    assert shown(root) == {"sea": ["0.jpg", "1.jpg"], "sun": ["1.jpg", "2.jpg"]}


def test_very_many_classes_are_sampled(tmp_path, monkeypatch):
    monkeypatch.setattr(views, "_CLASSES_SAMPLED", 2)
    write_photos(tmp_path / "data", ["ant", "bee", "cat", "dog"], count=2, width=16, height=16)
    assert list(shown(tmp_path / "data")) == ["ant", "cat"]
    assert "2 of the 4 classes" in (tmp_path / "page.html").read_text()
