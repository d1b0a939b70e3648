"""Splits a table's text into titles and cells, in the forms that people and spreadsheets save."""

import contextlib
import csv
import functools
import io
import os
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from itertools import chain, islice
from typing import TypeVar

from classifiers.data import limits
from classifiers.data.index.ambiguity import Ambiguous
from classifiers.data.index.catalog import split_in_name, split_named
from classifiers.data.index.read_options import ReadOptions
from classifiers.data.storage.base import Storage
from classifiers.data.tables import whitespace_table
from classifiers.data.tables.cells import (
    LABEL_TITLES,
    NUMBER,
    PATH_PLURALS,
    PATH_TITLES,
    SAMPLE,
    Line,
    NoLabels,
    as_list,
    is_header,
    is_image_name,
    is_sign_or_flag,
    title_key,
)
from classifiers.data.tables.table_text import SEPARATORS, SMALLER_TABLE, TableText
from classifiers.utils.csv_rows import csv_rows
from classifiers.utils.errors import UserError

T = TypeVar("T")
_SHARED_CELLS = 65_536
_TITLE_ROWS = 10
_ID_TITLE = re.compile(r"(?i)id[_ ][a-z]+|[a-z]+[_ ]id")


@dataclass
class Sheet:
    file: str
    separator: str
    titles: list[str]  # empty without a header
    lines: list[Line]
    is_joined: bool = False  # whether words that might be columns were taken as one label
    warnings: list[str] = field(default_factory=list)
    doubts: list[Ambiguous] = field(default_factory=list)  # about how words form columns
    is_decoded: bool = True  # as in `TableText`

    def title(self, column: int) -> str:
        return self.titles[column] if column < len(self.titles) else ""

    @property
    def num_lines(self) -> int:
        return len(self.lines)

    @property
    def start(self) -> str:
        """The header, as the first line of a CSV file."""
        return ",".join(self.titles)


TableSource = TableText | Sheet  # an opened table: text that is yet to be split, or cells


def sheet_of_rows(file: str, rows: Iterable[Line], options: ReadOptions) -> Sheet:
    """Finds the header among rows of cells, as in a text. Empty rows are dropped."""
    lines = within_limits(file, (line for line in rows if any(line[1])))
    titles, lines = _take_header(lines, ",", options)
    if not lines:
        raise NoLabels(f"{file} has no rows of images.")
    return Sheet(file, ",", titles, lines)


def read_sheet(text: TableSource, options: ReadOptions, step: int = 1) -> Sheet:
    """Splits a text into titles and rows of cells.

    With a `step` above 1 it reads only a sample: the first lines, and then every `step`-th line.
    """
    if isinstance(text, Sheet):
        return replace(text, lines=list(_sample(iter(text.lines), step)))
    file, separator = text.file, _find_separator(text.start)
    _check_cells(file, text.num_lines + text.separator_counts[separator])
    try:
        lines = within_limits(file, _split(text.lines(), separator, step))
    except csv.Error as error:
        raise NoLabels(f"{file} is not a table: {error}. Is a quote left open?") from error
    titles, lines = _take_header(lines, separator, options)
    if not lines:
        raise NoLabels(f"{file} has no rows of images.")
    if _has_row_names(titles, lines, text.start, separator):
        titles = ["", *titles]
    sheet = Sheet(file, separator, titles, lines, is_decoded=text.is_decoded)
    if text.num_skipped:
        sheet.warnings.append(
            f"{file}: {text.num_skipped:,} lines that repeat earlier ones are left out."
        )
    if separator == " ":
        sheet.titles, sheet.lines, sheet.is_joined = whitespace_table.arrange(
            file,
            text,
            titles,
            lines,
            options,
            sheet.doubts,
            lambda: _endings(text.storage, file, options),
        )
    return sheet


def count_values(text: TableSource, separator: str, column: int, enough: int) -> int:
    """How many different cells a column has. It keeps no rows, and stops above `enough`."""
    hashes: set[int] = set()
    with contextlib.suppress(csv.Error):  # which `read_sheet` explains
        for _, cells in text.lines if isinstance(text, Sheet) else _split(text.lines(), separator):
            hashes.update(map(hash, cells[column : column + 1]))
            if len(hashes) > enough:
                break
    return len(hashes)


def _check_cells(file: str, count: int) -> None:
    limits.check_limit(count, limits.MAX_CELLS, file, "cells (rows times columns)", SMALLER_TABLE)


def within_limits(file: str, rows: Iterator[Line]) -> list[Line]:
    """Collects the rows and checks the limits. Short rows count in full, as they are
    padded later."""
    lines: list[Line] = []
    width = 0
    # Labels, splits and flags repeat, and one string can then serve many cells.
    shared = functools.lru_cache(_SHARED_CELLS)(str)
    for number, cells in rows:
        if len(cells) > width:
            width = len(cells)
            subject = f"{file}, line {number}"
            limits.check_limit(width, limits.MAX_COLUMNS, subject, "columns", SMALLER_TABLE)
        lines.append((number, list(map(shared, cells))))
        if width * len(lines) > limits.MAX_CELLS:
            _check_cells(file, width * len(lines))
    return lines


def _split(lines: Iterator[tuple[int, str]], separator: str, step: int = 1) -> Iterator[Line]:
    """The lines that are neither empty nor comments, as cells."""
    if separator == " ":
        rows = whitespace_table.split(_sample(lines, step))
    else:
        rows = _sample(csv_rows(lines, separator), step)
    for number, cells in rows:
        cells = [cell.strip().strip("\ufeff\u200b") for cell in cells]
        if any(cells) and not (cells[0].startswith("# ") and not is_header(cells)):
            yield number, cells


def _sample(items: Iterator[T], step: int) -> Iterator[T]:
    return chain(islice(items, SAMPLE), islice(items, 0, None, step))


def _find_separator(text: str) -> str:
    """Picks the separator. Labels can contain spaces, so a space must fit clearly better than
    others.
    """
    scores = {separator: _score(text, separator) for separator in SEPARATORS}
    best = max(",;\t|", key=scores.__getitem__)
    decisive = 2 if best == "\t" else 3
    return " " if scores[" "][:decisive] > scores[best][:decisive] else best


def _score(text: str, separator: str) -> tuple[bool, bool, bool, int, int]:
    lines = enumerate(io.StringIO(text), 1)
    try:
        rows = [cells for _, cells in islice(_split(lines, separator), SAMPLE)]
    except csv.Error:
        rows = []
    header = next((n for n, cells in enumerate(rows) if is_header(cells)), None)
    rows = rows[(_first_image(rows) or 0) if header is None else header :]
    several = [cells for cells in rows if sum(map(bool, cells)) > 1]
    with_image = sum(any(map(is_image_name, cells)) for cells in several)
    is_table = 2 * len(several) > len(rows)
    has_images = 2 * with_image > len(rows) - (header is not None)
    return has_images, is_table, is_table and header is not None, with_image, len(several)


def _first_image(rows: list[list[str]]) -> int | None:
    return next((n for n, cells in enumerate(rows) if any(map(is_image_name, cells))), None)


def _take_header(
    lines: list[Line], separator: str, options: ReadOptions
) -> tuple[list[str], list[Line]]:
    """Returns the titles and the lines below them. Captions above the header are dropped."""
    rows = [cells for _, cells in lines]
    first = _first_image(rows)
    headers = [n for n, cells in enumerate(rows[:SAMPLE]) if is_header(cells)]
    at = next((n for n in headers if n + 1 not in headers), None)
    if at is None:
        stated = {title_key(c) for _, c in options.columns() if isinstance(c, str)}
        above = range(len(rows[:_TITLE_ROWS])) if first is None else range(first)[-_TITLE_ROWS:]
        likeness = {n: _likeness_to_titles(rows, n, stated) for n in above}
        at = max((n for n in above if any(likeness[n])), key=likeness.__getitem__, default=None)
    # Any words can be titles, but in a list with spaces they are more often a title row.
    if at is None and first and separator != " " and sum(map(bool, rows[first - 1])) > 1:
        at = first - 1
    if at is None and first == 2 and len(rows[0]) == 1 and rows[0][0].isdecimal():
        at = 1  # a count of the rows comes first, as in CelebA
    if at is None:
        return [], lines[first:]
    return rows[at], [line for line in lines[at + 1 :] if line[1] != rows[at]]


def _likeness_to_titles(rows: list[list[str]], at: int, stated: set[str]) -> tuple[int, int]:
    """Scores a row as a header: its usual title words, and its words above flags or lists."""
    cells, below = rows[at], [row for row in rows[at + 1 : at + SAMPLE] if row != rows[at]]
    if sum(map(bool, cells)) < 2:
        return 0, 0
    words, above_codes = 0, 0
    for n, cell in enumerate(cells):
        column = [row[n] for row in below if n < len(row) and row[n]]
        if not cell or not column or cell in column or NUMBER.fullmatch(cell) or _is_code(cell):
            continue
        words += title_key(cell) in (*stated, *LABEL_TITLES, *PATH_TITLES, *PATH_PLURALS)
        words += not n and bool(_ID_TITLE.fullmatch(cell))
        above_codes += all(map(_is_code, column[:-1] or column))  # the last may be a total
    # One odd value in the first row does not make it a header.
    return words, above_codes if words or above_codes > 1 else 0


def _is_code(cell: str) -> bool:
    return is_sign_or_flag(cell) or as_list(cell) is not None


def _has_row_names(titles: list[str], lines: list[Line], start: str, separator: str) -> bool:
    """Whether each row starts with a name that has no title, as R writes tables."""
    if not titles or any(len(cells) != len(titles) + 1 for _, cells in lines):
        return False
    first = lines[0][1]
    if not any(cells[-1] for _, cells in lines):
        return False
    if is_image_name(first[0]):  # the names may be the paths, as in CelebA's list of attributes
        is_titled = title_key(titles[0]) in (*PATH_TITLES, *PATH_PLURALS)
        is_header_row = len(titles) > 2 or start.partition("\n")[0].strip().isdecimal()
        are_values = is_header_row and all(map(NUMBER.fullmatch, first[1:]))
        return separator == " " and are_values and not is_titled
    is_quoted = f'"{titles[0]}"' in start and f'\n"{first[0]}"' in start
    is_shifted = title_key(titles[0]) in (*PATH_TITLES, *PATH_PLURALS) and is_image_name(first[1])
    return (is_quoted or is_shifted) and len({cells[0] for _, cells in lines}) == len(lines)


def _endings(storage: Storage, file: str, options: ReadOptions) -> set[int | None]:
    """Returns the splits named by the last word of each other split's list in the same folder."""
    folder, file_name = os.path.split(file)
    endings = set()
    for name, _ in storage.children(folder or "."):
        is_alike = name != file_name and os.path.splitext(name)[1] == os.path.splitext(file_name)[1]
        if is_alike and split_in_name(name, dev=True) is not None:
            try:
                words = TableText(storage, os.path.join(folder, name), options.encoding).end.split()
            except UserError:
                continue
            endings |= set(map(split_named, words[-1:]))
    return endings
