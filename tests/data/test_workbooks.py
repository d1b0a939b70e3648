"""A workbook gives what its sheet gives as CSV."""

import sys
import zipfile

import pytest

from classifiers.data import limits
from classifiers.utils.errors import UserError
from tests.data.reading import contents, labels, make, read

openpyxl = pytest.importorskip("openpyxl")

FILES = ["a.jpg", "b.jpg", "c.jpg", "d.jpg"]
LABELS = ["cat", "cat", "猫", "猫"]
HEADER = ("path", "label")
ROWS = list(zip(FILES, LABELS))


def save(root, edit=lambda book: None, files=FILES, **sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    edit(book)
    book.save(make(root, files) / "labels.xlsx")
    return root


@pytest.mark.parametrize(
    "sheets",
    [
        {"Sheet1": [HEADER, *ROWS], "Sheet2": []},
        {"Sheet1": ROWS},
        {"Sheet1": [["Pets, May 2024"], [], *[(None, *row) for row in (HEADER, *ROWS)], []]},
        {"Sheet1": [HEADER, *ROWS, ("Total", "=COUNTA(B2:B5)")]},
        {"Sheet1": [(*HEADER, "size"), *((*row, "=1+1") for row in ROWS)]},
        {"About": [("Author", "the lab"), ("Year", 2024)], "Data": [HEADER, *ROWS]},
    ],
)
def test_forms_of_a_workbook(tmp_path, sheets):
    assert labels(save(tmp_path, **sheets)) == LABELS


def test_as_the_root_in_a_zip_and_while_excel_has_it_open(tmp_path):
    root = make(save(tmp_path / "data", Sheet1=ROWS), ["~$labels.xlsx"])
    with zipfile.ZipFile(tmp_path / "data.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        for file in root.iterdir():
            archive.write(file, file.name)
    assert labels(root) == labels(root / "labels.xlsx") == labels(tmp_path / "data.zip") == LABELS


def test_a_merged_cell_labels_all_its_rows(tmp_path):
    root = save(tmp_path, lambda book: book["S"].merge_cells("B2:B3"), S=[HEADER, *ROWS])
    assert labels(root) == LABELS


def test_numbers_are_read_as_they_are_shown(tmp_path):
    def pad(book):
        for cell in book["S"]["A"]:
            cell.number_format = "000"

    rows = [("id", "label"), (7, 1.0), (8, 0.1 + 0.2), (9, 1)]
    assert labels(save(tmp_path, pad, "007.jpg 008.jpg 009.jpg", S=rows)) == ["1", "0.3", "1"]


def test_a_formula_without_a_value_is_not_a_blank_label(tmp_path):
    with pytest.raises(UserError, match=r"the formula in B5 .* has no stored value"):
        read(save(tmp_path, S=[HEADER, *ROWS[:3], ("d.jpg", "=B4")]))


def test_of_several_sheets_a_key_chooses_one(tmp_path):
    sheets = {"old": [HEADER, *zip(FILES, "xyxy")], "2024": [HEADER, *ROWS]}
    with pytest.raises(UserError, match=r"(?s)several sheets.*sheet=old.*2024"):
        read(save(tmp_path, **sheets))
    assert labels(tmp_path, "sheet=2024") == LABELS
    with pytest.raises(UserError, match="has no sheet 'olde'"):
        read(tmp_path, "sheet=olde")
    save(tmp_path, lambda book: setattr(book["old"], "sheet_state", "hidden"), **sheets)
    assert labels(tmp_path) == LABELS


@pytest.mark.parametrize(
    "train, val",
    [
        ([HEADER, *ROWS[::2]], [HEADER, *ROWS[1::2]]),
        ([HEADER, *ROWS[::2]], [row[::-1] for row in (("Path", "Label"), *ROWS[1::2])]),
        ([row[::-1] for row in ROWS[::2]], [row[::-1] for row in ROWS[1::2]]),
    ],
)
def test_sheets_named_after_splits_are_joined(tmp_path, train, val):
    expected = zip(FILES, ["train", "val"] * 2, ([label] for label in LABELS))
    assert contents(read(save(tmp_path, Train=train, Validation=val))) == list(expected)


def test_sheets_of_splits_need_the_same_columns(tmp_path):
    with pytest.raises(UserError, match="have different columns"):
        read(save(tmp_path, train=[HEADER, *ROWS[::2]], val=[("path", "class"), *ROWS[1::2]]))


def test_a_damaged_workbook_is_named(tmp_path):
    content = (save(tmp_path, S=ROWS) / "labels.xlsx").read_bytes()
    with pytest.raises(UserError, match=r"labels\.xlsx is damaged"):
        read(make(tmp_path, [], labels_xlsx=content[:-100]))


def test_without_the_extra_the_folders_do_not_stand_in(tmp_path, monkeypatch):
    save(tmp_path, files="one/a.jpg one/c.jpg two/b.jpg two/d.jpg", S=[HEADER, *ROWS])
    monkeypatch.setitem(sys.modules, "openpyxl.reader.excel", None)
    with pytest.raises(UserError, match="openpyxl"):
        read(tmp_path)


@pytest.mark.parametrize(
    "lowered, message",
    [
        ({"MAX_WORKBOOK_BYTES": 100}, "100 bytes"),
        ({"MAX_WORKBOOK_EXPANSION": 1, "WORKBOOK_ALLOWANCE_BYTES": 1}, "when it is unpacked"),
        ({"MAX_WORKBOOK_CELLS": 7}, "7 cells"),
    ],
)
def test_limits(tmp_path, monkeypatch, lowered, message):
    for name, value in lowered.items():
        monkeypatch.setattr(limits, name, value)
    with pytest.raises(limits.OverLimit, match=message):
        read(save(tmp_path, S=ROWS))
