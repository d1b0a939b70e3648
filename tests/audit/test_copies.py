"""Which images that look alike count as copies."""

import numpy as np
import pytest
from PIL import Image, ImageDraw

import classifiers
from classifiers.audit.check import Audit
from tests.helpers import encode, photo, write

MARKS = {
    "a thin crack": lambda draw: draw.line([(60, 40), (110, 100)], 130),
    "a speck": lambda draw: draw.rectangle([200, 200, 203, 203], 90),
    "a faint stain": lambda draw: draw.ellipse([60, 180, 90, 210], 193),
}


def solar_cell(mark=None):
    image = Image.new("L", (300, 300), 200)
    draw = ImageDraw.Draw(image)
    for y in (20, 150, 280):
        draw.line([(0, y), (300, y)], 60, 8)
    if mark:
        mark(draw)
    return image


def names(groups):
    return [[path.rpartition("/")[2] for path in group] for group in groups]


@pytest.mark.parametrize("mark", MARKS)
def test_a_small_defect_makes_another_picture(mark, tmp_path):
    root = tmp_path / "data"
    write(root / "train/sound/sound.png", encode(solar_cell(), "PNG"))
    write(root / "train/broken/other.png", encode(photo(), "PNG"))
    write(root / "val/broken/broken.png", encode(solar_cell(MARKS[mark]), "PNG"))
    checked = classifiers.check(root, html=tmp_path / "page.html")
    assert not checked.faults and not checked.findings["duplicates"] and not checked.proposals
    assert names(checked.findings["similar"]) == [["sound.png", "broken.png"]]
    assert "1 of them both in and outside training" in checked.summary
    assert checked.page.read_text().partition("Similar images")[2].count("data:image") == 2


def test_copies_are_found_among_similar_pictures(tmp_path):
    root = tmp_path / "data"
    for n in range(12):
        cell = solar_cell(lambda draw, x=20 + 20 * n: draw.line([(x, 50), (x + 9, 90)], 110))
        write(root / f"train/{n % 2}/{n}.png", encode(cell, "PNG"))
        if n % 4 == 0:
            write(root / f"val/0/{n}.jpg", encode(cell.resize((200, 200)), quality=70))
    found = classifiers.check(root, html=tmp_path / "page.html").findings
    assert names(found["leaks"]) == [[f"{n}.png", f"{n}.jpg"] for n in (0, 4, 8)]
    assert list(map(len, found["similar"])) == [15] and not found["conflicts"]


def test_a_tiny_copy_does_not_join_two_different_pictures(tmp_path):
    root = tmp_path / "data"
    write(root / "a/sound.png", encode(solar_cell(), "PNG"))
    write(root / "a/tiny.png", encode(solar_cell().resize((32, 32)), "PNG"))
    write(root / "b/broken.png", encode(solar_cell(MARKS["a speck"]), "PNG"))
    found = classifiers.check(root, html=tmp_path / "page.html").findings
    assert list(map(len, found["duplicates"])) == [2]


def test_comparisons_grow_in_step_with_a_dataset_that_all_looks_alike(tmp_path, monkeypatch):
    compared = []

    def none_are_copies(self, pairs, workers):
        compared.extend(pairs)
        return [False] * len(pairs)

    monkeypatch.setattr(Audit, "_are_copies", none_are_copies)
    pixels, rng = np.asarray(photo(32, 32)), np.random.default_rng(0)
    for n in range(100):
        noisy = Image.fromarray(pixels ^ rng.integers(0, 2, pixels.shape, np.uint8))
        write(tmp_path / f"data/{n % 2}/{n}.png", encode(noisy, "PNG"))
    found = classifiers.check(tmp_path / "data", html=tmp_path / "page.html").findings
    assert list(map(len, found["similar"])) == [100] and 50 <= len(compared) <= 400
