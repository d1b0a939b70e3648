import json
import random

import pytest
from PIL import Image

from tests.helpers import encode, photo, refused, succeeds, write, write_photos


def check(root, tmp_path):
    output = succeeds("check", root, "--json", tmp_path / "found.json")
    return json.loads((tmp_path / "found.json").read_text()), output


def shrunk(image, rng):
    scale, method = (
        rng.uniform(0.3, 0.9),
        rng.choice([Image.BILINEAR, Image.BICUBIC, Image.LANCZOS]),
    )
    size = [max(round(side * scale), 1) for side in image.size]
    return encode(image.convert("RGB").resize(size, method), quality=rng.randint(40, 90))


def test_it_finds_each_kind_of_fault_and_changes_nothing(tmp_path):
    root = tmp_path / "data"
    write_photos(root / "train", ["<b>cat", "dog"], count=6)
    write(root / "val/dog/own.jpg", encode(photo(seed=999)))
    original = root / "train/dog/0.jpg"
    leak = write(root / "val/dog/leak.jpg", shrunk(Image.open(original), random.Random(0)))
    conflict = write(
        root / "train/<b>cat/wrong.png", encode(Image.open(root / "train/dog/1.jpg"), "PNG")
    )
    twin = write(root / "train/dog/twin.jpg", (root / "train/dog/2.jpg").read_bytes())
    bad = write(root / "train/dog/cut.jpg", original.read_bytes()[:900])
    before = {file: file.stat().st_mtime_ns for file in [root, *root.rglob("*")]}

    found, output = check(root, tmp_path)
    assert found["unreadable"] == [str(bad)]
    assert found["leaks"] == [[str(original), str(leak)]]
    assert found["conflicts"] == [[str(conflict), str(root / "train/dog/1.jpg")]]
    assert found["exact_duplicates"] == [[str(root / "train/dog/2.jpg"), str(twin)]]
    assert len(found["duplicates"]) == 3
    assert found["classes"] == {"<b>cat": {"train": 7, "val": 0}, "dog": {"train": 8, "val": 2}}
    assert found["sizes"]["width"]["median"] == 96
    assert "val/dog/leak.jpg" in output
    page = (tmp_path / "found.html").read_text()
    assert "&lt;b&gt;cat" in page and "<b>cat" not in page and page.count("data:image/jpeg") == 6
    assert before == {file: file.stat().st_mtime_ns for file in [root, *root.rglob("*")]}


def test_it_writes_nothing_into_the_dataset(digits):
    assert "inside the dataset" in refused("check", digits, "--json", digits / "check.json")


def test_many_copies_of_one_picture_are_one_group(tmp_path):
    for index in range(300):
        write(tmp_path / f"data/{index % 2}/{index}.jpg", encode(Image.new("RGB", (20, 20))))
    assert list(map(len, check(tmp_path / "data", tmp_path)[0]["duplicates"])) == [300]


@pytest.mark.parametrize("data", ["drawn", "photographs"])
def test_planted_copies_are_found(data, request, tmp_path):
    root, rng = tmp_path / "data", random.Random(0)
    if data == "drawn":
        write_photos(root / "train", count=100, width=200, height=150)
    else:
        for number, file in enumerate(
            sorted(request.getfixturevalue("real_data").glob("imagenet-photos/*/*"))
        ):
            write(root / f"train/{number % 2}/{file.name}", file.read_bytes())
    planted = [
        [
            str(file),
            str(write(root / "val" / file.parent.name / file.name, shrunk(Image.open(file), rng))),
        ]
        for file in rng.sample(sorted(root.glob("train/*/*")), 50)
    ]
    found, _ = check(root, tmp_path)
    assert sum(pair in found["leaks"] for pair in planted) >= 48
    assert sum(group not in planted for group in found["duplicates"]) <= 1
