import json
import random
import shlex

import pytest
from PIL import Image

from classifiers.data import ImageDataset
from tests.helpers import command, encode, photo, read_rows, refused, succeeds, write, write_photos


def check(root, tmp_path, *more):
    output = succeeds("check", root, "--json", tmp_path / "found.json", *more)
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
    assert "&lt;b&gt;cat" in page and "<b>cat" not in page
    assert page.partition("Images of each class")[0].count("data:image/jpeg") == 6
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


@pytest.fixture
def faulty(tmp_path):
    root = tmp_path / "data"
    write_photos(root / "train", ["=cat", "dog"], count=6)
    copies = {"val/dog/leak.jpg": "dog/0", "train/=cat/tie.jpg": "dog/1"}
    copies |= {"train/=cat/outvoted.jpg": "dog/2", "train/dog/twin.jpg": "dog/2"}
    for name, original in copies.items():
        write(root / name, (root / f"train/{original}.jpg").read_bytes())
    for name in ("train/rare/only.jpg", "val/rare/only.jpg"):
        write(root / name, encode(photo(seed=999)))
    for n in range(5):
        write(root / f"train/dog/bad{n}.jpg", "?")
    return root


def test_its_corrections_settle_its_findings(faulty, tmp_path):
    result = command("check", faulty, "--json", tmp_path / "found.json", "--strict")
    assert result.code == 1 and "unreadable 5, leaks 2, conflicts 2" in result.output
    assert "... and 2 more" in result.output
    file = tmp_path / "found_corrections.csv"
    gone = ["train/dog/0.jpg", "train/dog/1.jpg", "train/=cat/tie.jpg", "val/rare/only.jpg"]
    expected = dict.fromkeys([*gone, *(f"train/dog/bad{n}.jpg" for n in range(5))], "")
    expected["train/=cat/outvoted.jpg"] = "dog"
    assert {row["path"]: row["label"] for row in read_rows(file)} == expected

    found, _ = check(faulty, tmp_path, f"corrections={file}", "--strict")
    assert found["splits"] == {"train": 13, "val": 1} and found["corrections"] is None
    assert [path.name for path in tmp_path.glob("*.csv")] == [file.name]


def test_edited_corrections_are_the_users(faulty, tmp_path):
    file = tmp_path / "found_corrections.csv"
    for _ in range(2):
        assert check(faulty, tmp_path)[0]["corrections"] == str(file)
    given = f"corrections={file}"
    assert "an input" in refused("check", faulty, given, "--corrections", file, "--overwrite")
    lines = file.read_bytes().splitlines(True)
    edited = write(file, b"".join([lines[0], *lines[2:], b"train/dog/5.jpg,=cat\n"])).read_bytes()
    assert given in refused("check", faulty, "--json", tmp_path / "found.json")

    second = check(faulty, tmp_path, given, "--overwrite")[0]["corrections"]
    assert file.read_bytes() == edited and len(read_rows(second)) == len(lines)
    found, _ = check(faulty, tmp_path, f"corrections={second}", "--strict")
    assert found["classes"]["=cat"]["train"] == 7
    check(faulty, tmp_path, "--overwrite")
    assert file.read_bytes() == b"".join(lines)


def test_groups_that_a_given_split_divides(tmp_path):
    root = tmp_path / "data"
    for n, name in enumerate(["train/a/p1_0", "train/a/p2_0", "train/b/p3_0", "val/a/p2_1"]):
        write(root / f"{name}.jpg", encode(photo(seed=n)))
    found, output = check(root, tmp_path, r"group_pattern=p\d")
    assert found["divided_groups"] == [[f"{root}/train/a/p2_0.jpg", f"{root}/val/a/p2_1.jpg"]]
    assert "1 of 3 groups" in output and "Divided groups" in (tmp_path / "found.html").read_text()
    strict = "check", root, "--json", tmp_path / "found.json", "--strict"
    assert command(*strict).code == 0 and "divided_groups 1" in refused(
        *strict, r"group_pattern=p\d"
    )


def test_bare_keys(digits, tmp_path):
    found, _ = check(digits / "train", tmp_path, "folds=8", "dataloader.train.dataset.fold=1")
    assert found["splits"] == {"train": 140, "val": 20} and found["task"] == "single_label"
    assert "Did you mean folds?" in refused("check", digits, "fodls=2")
    assert "folds must be a whole number" in refused("check", digits, "folds=two")
    assert "split has no meaning here" in refused("check", digits, "split=val")


def test_several_labels_an_image(tmp_path):
    root, rows = tmp_path / "data", ["path,sea,sun,split\n"]
    for n, cells in enumerate(["1,0", "1,1", "0,0", "1,1", "1,1", "0,1", "0,0"]):
        write(root / f"{n}.jpg", encode(photo(seed=min(n, 3) if n < 6 else n)))
        rows.append(f"{n}.jpg,{cells},{'val' if n == 6 else 'train'}\n")
    write(root / "labels.csv", "".join(rows))
    found, output = check(root, tmp_path)
    keys = shlex.split(output.partition("Read as:")[2].splitlines()[0])
    assert "label_column=[sea,sun]" in keys and check(root, tmp_path, *keys)[0] == found
    assert found["task"] == "multi_label" and found["splits"] == {"train": 6, "val": 1}
    assert found["classes"] == {name: {"train": 4, "val": 0} for name in ("sea", "sun")}
    assert list(map(sorted, found["conflicts"])) == [[f"{root}/{n}.jpg" for n in (3, 4, 5)]]
    assert "sea; sun" in (tmp_path / "found.html").read_text()
    corrected = ImageDataset(root, corrections=found["corrections"])
    assert corrected.labels.sum(0).tolist() == [5, 4]
