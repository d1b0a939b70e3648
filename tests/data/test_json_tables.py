"""A table in JSON or JSON Lines gives what the same table gives as CSV."""

import json
import zipfile

import pytest

from classifiers.data import ImageDataset, limits
from classifiers.data.tables.formats.unreadable import describe_unreadable, looks_like_labels
from classifiers.utils.errors import UserError
from tests.data.reading import contents, labels, make, read

FILES = ["a.jpg", "b.jpg", "c.jpg", "d.jpg"]
LABELS = ["cat", "кот", "cat", "кот"]
PAIRS = list(zip(FILES, LABELS))
RECORDS = [{"file_name": file, "label": label} for file, label in PAIRS]


def lines(records):
    return "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records)


@pytest.mark.parametrize(
    "document",
    [
        RECORDS,
        PAIRS,
        [("path", "label"), *PAIRS],
        dict(PAIRS),
        {file[0]: label for file, label in PAIRS},
        {file: {"label": label, "width": 3} for file, label in PAIRS},
        {"cat": FILES[::2], "кот": FILES[1::2]},
        {"version": 1, "data": RECORDS},
        {"labels": PAIRS},
        {"path": FILES, "label": LABELS},
        {"path": dict(enumerate(FILES)), "label": dict(enumerate(LABELS))},
        {"label": dict(PAIRS)},
        dict(enumerate(RECORDS)),
        {"columns": ["path", "label"], "index": [0, 1, 2, 3], "data": PAIRS},
        {"columns": ["label"], "index": FILES, "data": [[label] for label in LABELS]},
        {"schema": {"fields": [{"name": "label"}]}, "data": RECORDS},
        [{"image": {"path": file, "bytes": None}, "label": label} for file, label in PAIRS],
        [record | {"objects": {"bbox": [[0, 0, 1, 1]]}} for record in RECORDS],
    ],
)
def test_forms_of_json(tmp_path, document):
    assert labels(make(tmp_path, FILES, labels_json=json.dumps(document, indent=1))) == LABELS


@pytest.mark.parametrize("suffix", ["jsonl", "ndjson", "json"])
@pytest.mark.parametrize(
    "content",
    [
        lines(RECORDS),
        lines(RECORDS).replace("\n", "\r\n\r\n").encode("utf-8-sig"),
        lines(RECORDS).encode("utf-16"),
        lines(dict(reversed(r.items())) if n % 2 else r for n, r in enumerate(RECORDS)),
        json.dumps(RECORDS, indent=1),
    ],
    ids=["plain", "windows", "utf-16", "reordered", "one list"],
)
def test_json_lines(tmp_path, suffix, content):
    assert labels(make(tmp_path, FILES, **{f"metadata_{suffix}": content})) == LABELS


def test_the_root_may_be_the_table_or_a_zip(tmp_path):
    root = make(tmp_path / "data", FILES, metadata_jsonl=lines(RECORDS))
    with zipfile.ZipFile(tmp_path / "data.zip", "w") as archive:
        for file in root.iterdir():
            archive.write(file, file.name)
    assert labels(root / "metadata.jsonl") == labels(tmp_path / "data.zip") == LABELS


@pytest.mark.parametrize(
    "document",
    [
        {"train": RECORDS[:2], "val": RECORDS[2:]},
        {"train": PAIRS[:2], "val": PAIRS[2:]},
        {"train": dict(PAIRS[:2]), "validation": dict(PAIRS[2:])},
        [record | {"split": "val" if n > 1 else "train"} for n, record in enumerate(RECORDS)],
    ],
)
def test_splits(tmp_path, document):
    catalog = read(make(tmp_path, FILES, labels_json=json.dumps(document)))
    assert [split for _, split, _ in contents(catalog)] == ["train", "train", "val", "val"]


@pytest.mark.parametrize(
    "values, expected",
    [
        ([0, 1, 0.0, 1.0], ["0", "1", "0", "1"]),
        ([["a", "b, c"], ["a"], [], ["b, c"]], ["a+b, c", "a", "", "b, c"]),
        ([[3], [3, 5], [5], [5]], ["3", "3+5", "5", "5"]),
        ([[0, 1], [1, 1], [1, 0], [0, 0]], ["1", "0+1", "0", ""]),
        (["a", None, float("nan"), "b"], ["a", "b"]),
        ([["a", "b"], "a", "b", ["b"]], ["a+b", "a", "b", "b"]),
    ],
)
def test_values(tmp_path, values, expected):
    records = [{"file_name": file, "label": value} for file, value in zip(FILES, values)]
    assert labels(make(tmp_path, FILES, metadata_jsonl=lines(records))) == expected


def test_a_nested_field_can_be_the_label(tmp_path):
    records = [{"file": f, "meta": {"kind": label, "age": "old"}} for f, label in PAIRS]
    root = make(tmp_path, FILES, labels_json=json.dumps(records))
    assert labels(root, "label_column=meta.kind") == LABELS


@pytest.mark.parametrize(
    "name, content, message",
    [
        ("labels_jsonl", lines(RECORDS) + '\n{"file_name": ', "line 6, column"),
        ("labels_json", json.dumps(RECORDS, indent=1) + "]", "line 18, column 2"),
        ("labels_json", json.dumps(RECORDS)[:-9], "not valid JSON"),
        ("labels_json", '{"a.jpg": "cat", "b.jpg": "dog", "a.jpg": "dog"}', "given twice"),
        ("labels_json", json.dumps([*RECORDS, 3]), "record 5 is not an object"),
        ("labels_json", '{"0": "cat", "1": "dog"}', "not a table of labels"),
        ("labels_json", "[" * 100_000, "nested more deeply"),
        ("labels_json", "", "not valid JSON"),
    ],
    ids=range(8),
)
def test_bad_json_is_named(tmp_path, name, content, message):
    with pytest.raises(UserError, match=message):
        read(make(tmp_path, FILES, **{name: content}))


@pytest.mark.parametrize(
    "name, content",
    [
        ("labels_json", '{"0": "cat", "1": "dog"}'),
        ("labels_json", '["cat", "dog"]'),
        ("dataset_info_json", '{"name": "pets", "features": {"label": {"names": ["cat"]}}}'),
        ("config_json", "{broken"),
    ],
)
def test_other_json_does_not_disturb_class_folders(tmp_path, name, content):
    assert labels(make(tmp_path, "cat/a.jpg dog/b.jpg", **{name: content})) == ["cat", "dog"]


def test_json_of_an_unknown_form_that_names_images_is_not_ignored(tmp_path):
    content = json.dumps({"version": 2, "items": {"first": {"files": ["cat/a.jpg"]}}})
    with pytest.raises(UserError, match=r"(?s)not a table of labels.*layout=class_folders"):
        read(make(tmp_path, "cat/a.jpg dog/b.jpg", labels_json=content))


@pytest.mark.parametrize(
    "limit, needed, unit",
    [
        ("MAX_JSON_BYTES", len(json.dumps(RECORDS)), "bytes"),
        ("MAX_JSON_VALUES", 7, "values"),
        ("MAX_JSON_CONTAINERS", 5, "objects and lists"),
        ("MAX_ROWS", 4, "records"),
        ("MAX_COLUMNS", 2, "columns"),
    ],
)
def test_json_opens_at_a_limit_and_not_past_it(tmp_path, monkeypatch, limit, needed, unit):
    make(tmp_path, FILES, labels_json=json.dumps(RECORDS))
    monkeypatch.setattr(limits, limit, needed)
    assert len(ImageDataset(tmp_path, "all")) == 4
    monkeypatch.setattr(limits, limit, needed - 1)
    with pytest.raises(limits.OverLimit, match=f"more than {needed - 1} {unit}"):
        ImageDataset(tmp_path, "all")


@pytest.mark.parametrize(
    "name, advice",
    [
        ("annotations.xml", "From CVAT, export"),
        ("labels.npz", "numpy.load"),
        ("imagelabels.mat", "scipy.io.loadmat"),
        ("labels.xls", "Save it as .xlsx"),
        ("train.csv.gz", "Unpack it"),
    ],
)
def test_labels_in_another_format_are_named_with_advice(tmp_path, name, advice):
    make(tmp_path, [*FILES, name])
    for root in (tmp_path, tmp_path / name):
        with pytest.raises(UserError, match=f"{name} .*{advice}"):
            read(root)


def test_settings_and_weights_do_not_look_like_labels():
    assert not any(map(looks_like_labels, ["train.yaml", "best.pt", "library.xml", "labels.csv"]))
    (sentence,) = describe_unreadable(["a.xml", "b.xml", "notes.md", "c.xml"])
    assert sentence.startswith("a.xml (with 2 more like it) is XML")
