"""Excel workbooks (.xlsx), which openpyxl reads."""

import contextlib
import datetime
import io
import re
import warnings
import zipfile
from collections.abc import Iterator
from typing import Any

from classifiers.data import limits
from classifiers.data.index.ambiguity import Ambiguous
from classifiers.data.index.catalog import TEST, split_named
from classifiers.data.index.read_options import ReadOptions
from classifiers.data.storage.base import Storage
from classifiers.data.tables.cells import (
    LABEL_TITLES,
    SAMPLE,
    Line,
    NoLabels,
    is_header,
    is_image_name,
    title_key,
)
from classifiers.data.tables.formats.records import as_cell, is_wanted
from classifiers.data.tables.sheet import Sheet, sheet_of_rows, within_limits
from classifiers.utils.errors import UserError, import_extra, some_of, suggestion

_SAVE_AS_CSV = "If it holds the labels, save that sheet as CSV."
_EXCEL_ROWS = 1_048_576
_MERGED_ROWS = re.compile(rb'mergeCell ref="([A-Z]{1,3})(\d{1,7}):[A-Z]{1,3}(\d{1,7})"')
_FORMULA_WITHOUT_VALUE = re.compile(
    rb'<c r="([A-Z]{1,3})(\d{1,7})"(?![^<>]*t="str")[^<>]*><f[^<>]*>(?:[^<]*</f>)?'
    rb"(?:<v ?/>|<v></v>)?</c>"
)


def read_workbook(storage: Storage, file: str, options: ReadOptions) -> Sheet:
    """The one sheet that lists images, or the sheets that are named after splits, joined."""
    excel = import_extra("openpyxl.reader.excel", "xlsx", "openpyxl defusedxml")
    size = storage.file_size(file)
    limits.check_limit(size, limits.MAX_WORKBOOK_BYTES, file, "bytes", _SAVE_AS_CSV)
    with storage.open_file(file) as stream:
        content = io.BytesIO(stream.read())  # a zip archive's member cannot seek
    with _explaining_errors(file):
        _check_unpacked_size(file, content, size)
        reader = excel.ExcelReader(content, read_only=True, data_only=True, keep_links=False)
        reader.read()
        sheets = {
            worksheet.title: _read_worksheet(file, reader, worksheet, options)
            for worksheet in _choose_worksheets(file, reader.wb.worksheets, options)
        }
    if len(sheets) == 1:
        return next(iter(sheets.values()))
    return _join_splits(file, sheets)


def _join_splits(file: str, sheets: dict[str, Sheet]) -> Sheet:
    """One table, with the sheets' names in a last column. `test` may lack some columns."""
    widest = max(sheets.values(), key=lambda sheet: len(sheet.titles))
    keys = list(map(title_key, widest.titles))
    width = len(keys) or max(len(cells) for sheet in sheets.values() for _, cells in sheet.lines)

    def rows() -> Iterator[Line]:
        for name, sheet in sheets.items():
            own = list(map(title_key, sheet.titles))
            may_differ = own and split_named(name) == TEST
            if not (set(own) <= set(keys) if may_differ else set(own) == set(keys)):
                raise NoLabels(
                    f"The sheets of {file} are named after splits, but have different columns. "
                    "Give them the same header."
                )
            order = [own.index(key) if key in own else -1 for key in keys]
            for number, cells in sheet.lines:
                by_position = dict(enumerate(cells))
                positions = range(width) if own == keys else order
                yield number, [*(by_position.get(n, "") for n in positions), name]

    titles = [*widest.titles, "split"] if keys else []
    return Sheet(file, ",", titles, within_limits(file, rows()))


@contextlib.contextmanager
def _explaining_errors(file: str) -> Iterator[None]:
    try:
        with warnings.catch_warnings(action="ignore"):  # about styles and other unread parts
            yield
    except UserError:
        raise
    except Exception as error:  # openpyxl passes on whatever its parsers raise
        raise NoLabels(
            f"{file} is damaged, has a password, or is no .xlsx workbook ({error}). {_SAVE_AS_CSV}"
        ) from error


def _check_unpacked_size(file: str, content: io.BytesIO, size: int) -> None:
    """`zipfile` never unpacks more than a member declares, so the declared sizes can be trusted."""
    with zipfile.ZipFile(content) as archive:
        unpacked = sum(part.file_size for part in archive.infolist())
    allowed = max(limits.MAX_WORKBOOK_EXPANSION * size, limits.WORKBOOK_ALLOWANCE_BYTES)
    limit = min(allowed, limits.MAX_WORKBOOK_BYTES)
    limits.check_limit(unpacked, limit, file, "bytes when it is unpacked", _SAVE_AS_CSV)


def _choose_worksheets(file: str, worksheets: list[Any], options: ReadOptions) -> list[Any]:
    for worksheet in worksheets:
        worksheet.reset_dimensions()  # some programs state them wrongly
    if options.sheet is not None:
        if stated := [sheet for sheet in worksheets if sheet.title == options.sheet]:
            return stated
        titles = [sheet.title for sheet in worksheets]
        raise NoLabels(
            f"{file} has no sheet {options.sheet!r}, only {some_of(map(repr, titles), 12)}."
            + suggestion(options.sheet, titles)
        )
    starts = {
        sheet: [row for _, row in _rows(file, sheet, SAMPLE) if sum(map(bool, row)) > 1]
        for sheet in worksheets
        if sheet.sheet_state == "visible"
    }
    filled = [sheet for sheet, rows in starts.items() if rows]
    chosen = [sheet for sheet in filled if any(map(_is_about_images, starts[sheet]))] or filled
    if not chosen:
        raise NoLabels(f"{file} has no rows of images and labels.")
    are_splits = all(split_named(sheet.title) is not None for sheet in chosen)
    if len(chosen) > 1 and not are_splits:
        choices = [{"sheet": sheet.title} for sheet in chosen]
        raise Ambiguous(f"{file} has several sheets that could hold the labels.", choices)
    return chosen


def _is_about_images(cells: list[str]) -> bool:
    return is_header(cells) or any(map(is_image_name, cells))


def _rows(file: str, worksheet: Any, last_row: int | None = None) -> Iterator[Line]:
    count = 0
    for number, row in enumerate(worksheet.iter_rows(max_row=last_row), 1):
        count += len(row)
        limits.check_limit(count, limits.MAX_WORKBOOK_CELLS, file, "cells", _SAVE_AS_CSV)
        limits.check_limit(number, _EXCEL_ROWS, file, "rows", _SAVE_AS_CSV)
        yield number, ["" if cell.value is None else _shown_text(cell) for cell in row]


def _shown_text(cell: Any) -> str:
    value = cell.value
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, int) and set(cell.number_format) == {"0"}:  # 7 is shown as 007
        return str(value).zfill(len(cell.number_format))
    if isinstance(value, float):
        return f"{value:.15g}"  # Excel's precision
    if isinstance(value, datetime.datetime):
        return str(value).removesuffix(" 00:00:00")
    return as_cell(value)


def _read_worksheet(file: str, reader: Any, worksheet: Any, options: ReadOptions) -> Sheet:
    """When openpyxl streams a sheet, it shows a formula that has no stored value, and the rest of
    a merged cell, as empty cells. They would pass for unlabelled rows, so the XML is consulted."""
    parts = {sheet.name: relation.target for sheet, relation in reader.parser.find_sheets()}
    xml = reader.archive.read(parts[worksheet.title])
    rows = dict(_rows(file, worksheet))
    filled = 0
    for letters, first, last in _MERGED_ROWS.findall(xml):
        column, top = _position(letters), rows.get(int(first), [])
        below = range(int(first) + 1, min(int(last), len(rows)) + 1)
        filled += len(below) * (column + 1)
        limits.check_limit(filled, limits.MAX_WORKBOOK_CELLS, file, "cells", _SAVE_AS_CSV)
        for cells in (rows[number] for number in below if column < len(top)):
            cells += [""] * (column + 1 - len(cells))
            cells[column] = top[column]
    sheet = sheet_of_rows(file, rows.items(), options)
    numbers = {number for number, cells in sheet.lines if not _is_total(cells, sheet)}
    for letters, number in _FORMULA_WITHOUT_VALUE.findall(xml):
        if int(number) in numbers and _may_be_read(sheet, _position(letters), options):
            raise UserError(
                f"{file}: the formula in {(letters + number).decode()} of the sheet "
                f"{worksheet.title!r} has no stored value. Open the workbook in a spreadsheet "
                "program and save it, which computes the values."
            )
    return sheet


def _position(letters: bytes) -> int:
    utils = import_extra("openpyxl.utils", "xlsx", "openpyxl defusedxml")
    return int(utils.column_index_from_string(letters.decode())) - 1


def _is_total(cells: list[str], sheet: Sheet) -> bool:
    has_images = any(map(is_image_name, sheet.lines[0][1]))
    return has_images and not any(map(is_image_name, cells))


def _may_be_read(sheet: Sheet, column: int, options: ReadOptions) -> bool:
    title = sheet.title(column)
    if not is_header(sheet.titles) or title_key(title) in LABEL_TITLES or is_wanted(title, options):
        return True
    return not any(map(is_image_name, sheet.lines[0][1]))  # then it may hold the paths
