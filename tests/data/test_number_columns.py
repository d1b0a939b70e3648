"""How a table's numbers, several outputs and unknown labels are read."""

import json
import math

import numpy as np
import pytest

from tests.data.reading import make, notices, offers, open_with, read, refusal
from tests.helpers import encode, photo, write

FRACTIONS = [f"{n * 1.37 + 0.01:.2f}" for n in range(12)]


def table(root, header, rows, separator=",", name="labels.csv", start=0):
    """A table with one empty image file for each row."""
    files = [f"{n:03d}.jpg" for n in range(start, start + len(rows))]
    lines = [f"{file}{separator}{row}" for file, row in zip(["path", *files], [header, *rows])]
    write(make(root, files) / name, "\n".join(lines))
    return root


def rows_of(catalog):
    """Each image's values in the order of the names, with class names, and None for unknown."""

    def plain(target, value):
        if math.isnan(value):
            return None
        return target.classes[int(value)] if target.classes else value

    order = sorted(range(len(catalog)), key=catalog.name)
    values = catalog.values[catalog.labels[order]].tolist()
    return [tuple(map(plain, catalog.targets, row)) for row in values]


def numbers_of(catalog):
    assert [target.task for target in catalog.targets] == ["regression"]
    return [value for (value,) in rows_of(catalog)]


@pytest.mark.parametrize(
    "cells, expected",
    [
        ("1|-2.5|+.5|1e3|2.5E-02|7.", [1, -2.5, 0.5, 1000, 0.025, 7]),
        ("3,5|12|\u22120,25|1,250", [3.5, 12, -0.25, 1.25]),
        ("1,234.5|1,250|12,34,567", [1234.5, 1250, 1234567]),
        ("1.234,5|1.250|2.000.000", [1234.5, 1250, 2e6]),
        ("1 234,5|1\u00a0250|3", [1234.5, 1250, 3]),
        ("1'234.5|2", [1234.5, 2]),
        ("1.250|3.125|7.000", [1.25, 3.125, 7]),
        ("1.125|3|950", [1.125, 3, 950]),
        ("3.5|4,5", [3.5, 4.5]),
        ("12 kg|3.5kg|0", [12, 3.5, 0]),
        ("$1,200.50|-$3|$-4", [1200.5, -3, -4]),
        ("50%|12.5 %", [50, 12.5]),
        ("058Y|007Y", [58, 7]),
        ("1||NaN|n/a|NA|null|None|-|?|#N/A|2", [1, 2]),
    ],
)
def test_numbers_as_people_save_them(tmp_path, cells, expected):
    root = table(tmp_path, "y", cells.split("|"), "\t")
    assert numbers_of(read(root, "number_column=y")) == expected


@pytest.mark.parametrize(
    "cells, small, large",
    [(["1,250", "950"], ",", "."), (["1.250", "950"], ".", ",")],
)
def test_a_decimal_mark_that_the_cells_do_not_show_is_asked_for(tmp_path, cells, small, large):
    root = table(tmp_path, "y", cells, ";")
    assert "may be 1.25 or 1250" in refusal(root, "number_column=y")
    found = {keys.strip("'\"")[-1]: c for keys, c in offers(root, "number_column=y").items()}
    assert numbers_of(found[small]) == [1.25, 950] and numbers_of(found[large]) == [1250, 950]


@pytest.mark.parametrize(
    "cell", ["inf", "-Infinity", "<5", "1.2k", "50%", "1e30", "#DIV/0!", "2-3"]
)
def test_a_cell_that_is_no_number_is_named_and_can_be_made_unknown(tmp_path, cell):
    root = table(tmp_path, "y", ["1", "2", cell, "4"])
    assert f"line 4: {cell!r} in the column 'y'" in refusal(root, "number_column=y")
    assert list(map(numbers_of, offers(root, "number_column=y").values())) == [[1, 2, 4]]


def test_an_unquoted_decimal_comma_is_not_cut_off(tmp_path):
    root = table(tmp_path, "y", ["3,5", "4,25"])
    assert "more cells than the header" in refusal(root, "number_column=y")


@pytest.mark.parametrize("title", ["label", "score"])
@pytest.mark.parametrize("mark", [".", ","])
def test_many_fractions_need_no_key(tmp_path, title, mark):
    root = table(tmp_path, title, [cell.replace(".", mark) for cell in FRACTIONS], ";")
    for keys in ("", f"label_column={title}", f"label_column=[{title}]"):
        assert numbers_of(read(root, keys)) == list(map(float, FRACTIONS))
    as_classes = f"label_column={title} number_column=false multi_label=false"
    assert open_with(root, as_classes).task == "single_label"


def test_a_few_fractions_are_classes_and_some_more_are_asked_about(tmp_path):
    grades = table(tmp_path / "grades", "label", ["0", "0.33", "0.67", "1"] * 10)
    assert read(grades).classes == ["0", "0.33", "0.67", "1"]
    for name, cells in [("label", FRACTIONS * 3), ("age", [*range(20, 50)] * 2)]:
        found = offers(table(tmp_path / name, name, cells))
        assert list(found) == [f"number_column={name}", f"label_column={name}"]
    ratings = [f"{n / 10:g}" for n in range(10, 50)] * 5
    assert read(table(tmp_path / "ratings", "label", ratings)).targets


def test_a_refusal_offers_the_numbers_too(tmp_path):
    rows = [f"{n % 3},{'ab'[n % 2]},{cell}" for n, cell in enumerate(FRACTIONS)]
    found = offers(table(tmp_path / "titled", "grade,kind,score", rows))
    assert list(found)[2:] == ["number_column=score", "number_column=grade"]
    text = "a.png 0.33 mono\nb.png 1.0 poly\nc.png 0.0 mono"
    root = make(tmp_path / "bare", "a.png b.png c.png", labels_csv=text)
    assert numbers_of(offers(root)["number_column=1"]) == [0.33, 1, 0]
    assert rows_of(read(root, "number_column=1 label_column=2"))[0] == ("mono", 0.33)


def test_lists_of_class_numbers_are_not_decimals(tmp_path):
    pairs = [f"{a},{b}" for a in range(1, 7) for b in range(a + 1, 7)]
    root = table(tmp_path, "label", pairs, ";")
    assert "label_separator=','" in offers(root)


def test_a_table_of_measurements_does_not_replace_the_classes(tmp_path):
    files = [f"{'cat' if n % 2 else 'dog'}/{n}.jpg" for n in range(12)]
    text = "\n".join(["path,sharpness", *map(",".join, zip(files, FRACTIONS))])
    root = make(tmp_path / "folders", files, metadata_csv=text)
    assert read(root).classes == ["cat", "dog"]
    assert read(root, "number_column=sharpness").classes == ["sharpness"]
    root = table(tmp_path / "tables", "label", ["a", "b"] * 6)
    assert read(table(root, "sharpness", FRACTIONS, name="metadata.csv")).classes == ["a", "b"]


def test_a_small_table_follows_the_others(tmp_path):
    root = table(tmp_path / "a", "y", FRACTIONS, name="train.csv")
    table(root, "y", ["2", "2.5"], name="val.csv", start=100)
    table(root, "y", ["0", "0"], name="test.csv", start=200)  # a form to fill in
    assert numbers_of(read(root)) == [*map(float, FRACTIONS), 2, 2.5]
    root = table(tmp_path / "b", "a,b", ["0,1", "1,0", "2,1", "2,0"], name="train.csv")
    table(root, "a,b", ["1,", "0,1"], name="val.csv", start=100)
    assert rows_of(read(root, "label_column=[a,b]"))[-2:] == [("1", None), ("0", 1)]


MIX = "label_column=[kind,sick] number_column=age"


def test_any_mix_of_columns(tmp_path):
    rows = ["cat,1,3.5", "dog,,2", "n/a,0,", ",,", "cat,no,NaN"]
    root = table(tmp_path, "kind,sick,age", rows)
    assert rows_of(read(root, MIX)) == [
        ("cat", 1, 3.5),
        ("dog", None, 2),
        (None, 0, None),
        ("cat", 0, None),
    ]
    assert "have no label are left out: 1 (line 5)" in notices(root, MIX)
    dataset = open_with(root, MIX)
    assert (dataset.task, dataset.classes) == (
        "multi_output",
        ["kind=cat", "kind=dog", "sick", "age"],
    )
    assert (dataset.targets[2].mean, dataset.targets[2].std) == (2.75, 0.75)


@pytest.mark.parametrize(
    "rows, message, count",
    [
        (["a,1,1", "A a,0,2", "a a,0,2"], "may be the same class as", 2),
        (["a,1,1", "b,0,2", "?,0,2"], "may mean that the label is unknown", 2),
        (["a,1,1", "b,0,2", "a,2,2"], "line 4: the column 'sick' holds '2'", 2),
        (["a,1,1", "b,0,2", "a,-1,2"], "has -1 in its 0/1 columns", 3),
        (["a;b,1,1", "b,0,2", "a,0,2"], "seems to be several labels", 1),
    ],
)
def test_doubts_in_a_mix_have_keys_that_work(tmp_path, rows, message, count):
    root = table(tmp_path, "kind,sick,age", rows)
    assert message in refusal(root, MIX) and len(offers(root, MIX)) == count


def test_label_map_does_not_rename_numbers_by_accident(tmp_path):
    root = table(tmp_path, "kind,sick,age", ["0,-1,-1", "1,0,0", "2,1,99", "2,1,old"])

    def mapped(entries):
        return f"{MIX} label_map='{json.dumps({'old': 80} | entries)}'"

    assert rows_of(read(root, mapped({"-1": 1, "0": "fine", "99": None}))) == [
        ("fine", 1, -1),
        ("1", 0, 0),
        ("2", 1, None),
        ("2", 1, 80),
    ]
    assert rows_of(read(root, mapped({"sick=-1.0": None})))[0] == ("0", None, -1)
    first_rows = [rows_of(each)[0] for each in offers(root, mapped({"-1": None})).values()]
    assert first_rows == [("0", None, -1), ("0", None, None)]
    assert "may be meant only for" in refusal(root, mapped({"-1": 1, "99": 9}))
    assert "no such label" in refusal(root, mapped({"-1": 1, "agee=0": 9}))
    assert numbers_of(read(root, "number_column=age label_map='{old: 80, -1: null, 0: 1}'")) == [
        1,
        99,
        80,
    ]


def test_an_image_on_two_rows(tmp_path):
    text = "path,a,b\nx.jpg,1.5,\nx.jpg,,2\ny.jpg,3,4\ny.jpg,3.0,4\n"
    root = make(tmp_path, "x.jpg y.jpg", labels_csv=text)
    assert rows_of(read(root, "number_column=[a,b]")) == [(1.5, 2), (3, 4)]
    make(tmp_path, "", labels_csv=text + "y.jpg,5,4\n")
    assert "line 6: y.jpg has another value for 'a'" in refusal(root, "number_column=[a,b]")


def test_unknown_cells_among_0_and_1(tmp_path):
    root = table(tmp_path, "a,b,c", ["1,,0", "n/a,1,NaN", "0,-1,1", ",,", ",-1,"])
    found = offers(root)
    assert [rows_of(each)[2] for each in found.values()] == [(0, None, 1), (0, 0, 1), (0, 1, 1)]
    dataset = open_with(root, next(iter(found)))
    assert (dataset.task, dataset.targets, dataset.labels.dtype) == ("multi_label", (), "float32")
    assert rows_of(dataset.catalog) == [(1, None, 0), (None, 1, None), (0, None, 1)]
    merged = read(root, "label_map='{-1: 0, a: b}'")
    assert rows_of(merged) == [(1, 0), (1, None), (0, 1)]
    assert (
        open_with(root, """label_map='{-1: 0, "": 0, NaN: 0, n/a: 0}'""").labels.dtype == np.uint8
    )
    three_way = read(root, "label_column=[a,b] label_map='{-1: unsure}'")
    assert three_way.classes == ["a", "b=1", "b=unsure"]


def test_a_column_that_never_says_no_is_asked_about(tmp_path):
    root = table(tmp_path, "fine,edema", ["1,0", ",1"] * 8)
    as_no, as_unknown = offers(root).values()
    assert not as_no.targets and rows_of(as_unknown)[:2] == [(0, 1), (1, None)]


@pytest.mark.parametrize("suffix", ["jsonl", "xlsx", "parquet", "txt"])
def test_every_format_gives_the_same_values(tmp_path, suffix):
    expected = [("cat", 1, 3.5), ("dog", None, 2), ("cat", 0, None), (None, 0, 1250)]
    titles, data = ["path", "kind", "sick", "age"], encode(photo(8, 8, 0))
    rows = [(f"{n}.jpg", *row) for n, row in enumerate(expected)]
    records, file = [dict(zip(titles, row)) for row in rows], tmp_path / f"labels.{suffix}"
    make(tmp_path, [row[0] for row in rows] if suffix != "parquet" else [])
    if suffix == "jsonl":
        write(file, "\n".join(map(json.dumps, records)))
    elif suffix == "txt":
        write(
            file, "\n".join(" ".join(map(str, r)) for r in [titles, *rows]).replace("None", "nan")
        )
    elif suffix == "xlsx":
        workbook = pytest.importorskip("openpyxl").Workbook()
        for row in [titles, *rows]:
            workbook.active.append(row)
        workbook.save(file)
    else:
        arrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
        records = [{"image": {"bytes": data, "path": r.pop("path")}} | r for r in records]
        parquet.write_table(arrow.Table.from_pylist(records), file)
    assert rows_of(read(file, MIX)) == expected


@pytest.mark.parametrize("control", ["rating", "number"])
def test_label_studios_numbers_and_choices(tmp_path, control):
    def task(n, kind, stars):
        results = [
            {"from_name": "kind", "type": "choices", "value": {"choices": [kind]}},
            {"from_name": "stars", "type": control, "value": {control: stars}},
        ]
        return {"id": n, "data": {"image": f"{n}.jpg"}, "annotations": [{"result": results}]}

    text = json.dumps([task(0, "cat", 3), task(1, "dog", 5)])
    root = make(tmp_path, "0.jpg 1.jpg", labels_json=text)
    assert rows_of(read(root, "label_column=kind number_column=stars")) == [("cat", 3), ("dog", 5)]
