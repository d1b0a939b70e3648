"""Relabelling images and leaving them out, in datasets and their packs."""

import json
import shutil
import tarfile

import pytest

from classifiers.data import ImageDataset
from classifiers.data.index.index_file import BadIndex, read_index, write_index
from classifiers.utils.cache import cache_folder
from classifiers.utils.errors import UserError
from classifiers.utils.files import atomic_write, write_csv
from tests.helpers import refused, succeeds, write, write_photos


def content(root, split="all", **keys):
    """The labels of each image, by its name."""
    dataset, found = ImageDataset(root, split, **keys), {}
    for index, label in enumerate(dataset.labels):
        own = label.nonzero()[0] if label.ndim else [label]
        name = dataset.path(index).removeprefix(f"{dataset.catalog.base}/")
        found[name] = "+".join(dataset.classes[n] for n in own)
    return found


@pytest.fixture
def pets(tmp_path):
    return write_photos(tmp_path / "data", ["=cat", "dog", "café"], 4, width=16, height=16)


@pytest.fixture
def tagged(tmp_path):
    """Several labels an image, and groups."""
    root = write_photos(tmp_path / "tagged", ["images"], 24, width=16, height=16)
    rows = [f"{n}.jpg,{n % 2},{int(n % 3 == 0)},{int(n > 20)},p{n // 3}\n" for n in range(24)]
    return write(root / "labels.csv", "".join(["path,odd,third,late,patient\n", *rows])).parent


@pytest.mark.parametrize("keys", [{}, {"folds": 2}])
def test_no_correction_moves_an_image(pets, tmp_path, keys):
    before = {split: content(pets, split, **keys) for split in ("train", "val")}
    for name in content(pets):
        for label in ("dog", ""):
            file = write(tmp_path / "fix.csv", f"path,label\n{name},{label}\n")
            for split, images in before.items():
                expected = {k: label if k == name else v for k, v in images.items()}
                found = content(pets, split, corrections=file, **keys)
                assert found == {k: v for k, v in expected.items() if v}


@pytest.mark.parametrize(
    "text",
    [
        "sep=;\npath;label\ndog/0.jpg;café\n",
        "# my fixes\nFile Name,Class\ndog\\0.jpg,café\n",
        "why\tlabel\tpath\nblurred\tcafé\t dog/0.jpg \n",
    ],
)
def test_corrections_as_people_type_them(pets, tmp_path, text):
    file = write(tmp_path / "fix.csv", text)
    assert content(pets, corrections=file) == content(pets) | {"dog/0.jpg": "café"}


def test_an_open_quote_swallows_no_correction(pets, tmp_path):
    file = write(tmp_path / "fix.csv", 'path,label,why\ndog/0.jpg,,"dark\ndog/1.jpg,,blurred\n')
    with pytest.raises(UserError, match="quote left open"):
        content(pets, corrections=file)


def test_pasted_rows_and_other_spellings_of_a_path(pets, tmp_path):
    (link := tmp_path / "link").symlink_to(pets)
    file = write(tmp_path / "fix.csv", "\ufeffpath,label\n./cafe\u0301/0.jpg, dog\n\n")
    rows = [(pets / "dog/0.jpg", "=cat", "=cat", 0.9), ("=cat/1.jpg", ""), (link / "dog/1.jpg", "")]
    with atomic_write(pasted := tmp_path / "suspects.csv", text=True) as stream:
        write_csv(stream, ["path", "label", "prediction", "confidence"], rows)
    write(file, file.read_text() + pasted.read_text() + "data/dog/2.jpg,cafe\u0301\n")
    assert "'=cat" in file.read_text()
    expected = content(pets) | {"café/0.jpg": "dog", "dog/0.jpg": "=cat", "dog/2.jpg": "café"}
    del expected["=cat/1.jpg"], expected["dog/1.jpg"]
    assert content(pets, corrections=file) == expected
    write(file, "label;path\r\ndog;café/0.jpg\r\n".encode("utf-16"))
    assert content(pets, corrections=file)["café/0.jpg"] == "dog"


def test_a_class_can_be_merged_into_another(pets, tmp_path):
    file = write(tmp_path / "fix.csv", "".join(f"café/{n}.jpg,dog\n" for n in range(4)))
    assert ImageDataset(pets, corrections=file).classes == ["=cat", "dog"]


@pytest.mark.parametrize(
    "rows, message",
    [
        ("dog/0.jpg,\ndog/9.jpg,dog", "line 3: 'dog/9.jpg' does not name one image"),
        ("0.jpg,dog", "line 2: '0.jpg' does not name one image"),
        (",dog", "line 2: '' does not name one image"),
        ("dog/0.jpg,dogs", "line 2: 'dogs' is not a class.*Did you mean dog"),
        ("dog/0.jpg,dog;café", "not a class"),
        ("dog/0.jpg", "line 2: corrections are rows of path,label"),
        ("dog/0.jpg,\n./dog/0.jpg,café", "line 3.*another correction on line 2"),
        (None, "Cannot read corrections=.*No such file"),
    ],
)
def test_rows_that_cannot_apply(pets, tmp_path, rows, message):
    if rows:
        write(tmp_path / "fix.csv", f"path,label\n{rows}\n")
    with pytest.raises(UserError, match=message):
        ImageDataset(pets, corrections=tmp_path / "fix.csv")


def test_several_labels(tagged, tmp_path):
    file = write(tmp_path / "fix.csv", "0.jpg,third; late\n1.jpg,;\n2.jpg,\n")
    expected = content(tagged) | {"images/0.jpg": "late+third", "images/1.jpg": ""}
    del expected["images/2.jpg"]
    assert content(tagged, corrections=file) == expected


def test_corrections_inside_the_dataset_are_not_its_labels(pets, tagged):
    rows = "".join(["path,label\n", *(f"{name},dog\n" for name in list(content(pets))[:8])])
    assert len(content(pets, corrections=write(pets / "corrections.csv", rows))) == 12
    with pytest.raises(UserError, match="is read as the dataset's table"):
        ImageDataset(pets, corrections=write(pets / "my fixes.csv", rows))
    file = write(tagged / "check_corrections_2.csv", "path,label\nimages/0.jpg,\n")
    assert len(content(tagged, corrections=file)) == 23


def members(pack):
    with tarfile.open(pack / "all-000000.tar") as shard:
        return {member.name: shard.extractfile(member).read() for member in shard}


def test_a_pack_carries_corrections_and_keeps_every_split(pets, tmp_path):
    file = write(tmp_path / "fix.csv", "dog/0.jpg,\ndog/1.jpg,café\n")
    pack = tmp_path / "pack"
    assert "11 images" in succeeds("pack", pets, pack, f"corrections={file}")
    for keys in ({}, {"folds": 3, "fold": 1}):
        assert content(pack, "val", **keys) == content(pets, "val", corrections=file, **keys)
    stored = members(pack)
    facts = {k: json.loads(data) for k, data in stored.items() if k.endswith("json")}
    assert {own["path"]: own["class"] for own in facts.values()} == content(pets, corrections=file)
    for name, own in facts.items():
        assert ["=cat", "café", "dog"][int(stored[name.replace("json", "cls")])] == own["class"]
        assert stored[name.replace("json", "jpg")] == (pets / own["path"]).read_bytes()
    assert (pack / "classifiers.index").read_bytes().startswith(b"classifiers index, format 3\n")
    with pytest.raises(UserError, match="left out of this pack"):
        ImageDataset(pack, corrections=write(file, "dog/0.jpg,dog\n"))
    assert "Did you mean label_column" in refused("pack", pets, tmp_path / "b", "label_colum=1")


def test_a_pack_carries_several_labels_and_groups(tagged, tmp_path):
    for _ in range(2):
        succeeds("pack", tagged, pack := tmp_path / "pack", "group_column=patient", "--overwrite")
    for keys in ({}, {"folds": 4}):
        assert content(pack, "val", **keys) == content(tagged, "val", group_column=4, **keys)
    stored = members(pack)
    assert {name.partition(".")[2] for name in stored} == {"json", "jpg"}
    facts = [json.loads(data) for name, data in stored.items() if name.endswith("json")]
    assert {"path": "images/3.jpg", "classes": ["odd", "third"], "targets": [0, 1, 1]} in facts

    catalog = read_index(pack / "classifiers.index")
    sets, count = catalog.label_sets, len(catalog)
    faults = [{"groups": catalog.groups[1:]}, {"chosen": [1]}, {"label_sets": sets[:-1]}]
    faults += [{"label_sets": [*sets, own]} for own in ([3], [-1], [0.0], ["a"], [[]], 1)]
    faults += [{"corrected": [label] * count} for label in (-2, -1, len(sets))]
    for fault in faults:
        write_index(tmp_path / "index", type(catalog)(**vars(catalog) | fault))
        with pytest.raises(BadIndex):
            read_index(tmp_path / "index")


def pack_from_another_machine(source, pack):
    succeeds("pack", source, pack)
    shutil.rmtree(cache_folder() / "pack_paths")
    return pack


def test_a_pack_from_another_machine_knows_the_original_paths(pets, tmp_path):
    pack = pack_from_another_machine(pets, tmp_path / "pack")
    file = write(tmp_path / "fix.csv", f"{pets}/dog/0.jpg,\n{pets}/café/1.jpg,dog\n")
    assert content(pack, corrections=file) == content(pets, corrections=file) != content(pets)
    with pytest.raises(UserError, match="does not name one image"):
        ImageDataset(pack, corrections=write(file, f"{pets}-2/dog/0.jpg,\n"))


def test_recorded_corrections_apply_to_a_pack_from_another_machine(run, digits, tmp_path):
    for split in ("train", "val"):
        rows = [f"{path},{path.parent.name}\n" for path in sorted(digits.glob(f"{split}/*/*"))]
        write(tmp_path / f"tables/{split}.csv", "path,label\n" + "".join(rows))
    file = write(tmp_path / "fix.csv", rows[0].replace(",0\n", ",9\n"))
    run.runs.data, weights = tmp_path / "tables", run.folder / "model_final.pth"
    run.config = "demo"
    run.train("train.max_iter=1", f"dataloader.train.dataset.corrections={file}")
    run.runs.data = pack = pack_from_another_machine(tmp_path / "tables", tmp_path / "pack")
    scored = run.sibling("scored").train("--eval-only", f"train.init_checkpoint={weights}")
    assert [row["label"] for row in scored.predictions] == [row["label"] for row in run.predictions]
    # A calibrated checkpoint has only digests of the names, which that pack cannot match.
    succeeds("calibrate", weights, tmp_path / "tables", "--output", shared := tmp_path / "a.pth")
    again = ["calibrate", shared, pack, "--output", tmp_path / "b.pth"]
    assert "corrections=FILE" in refused(*again)
    succeeds(*again[:3], f"corrections={file}", *again[3:])
