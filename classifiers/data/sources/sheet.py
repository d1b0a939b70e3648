"""From a table's file to its titles and cells, as people and spreadsheets save it."""

import csv
import io
import math
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

from charset_normalizer import CharsetMatch, from_bytes

from classifiers.data.sources import spaced, storage
from classifiers.data.sources.catalog import split_in_name, split_named
from classifiers.data.sources.cells import (
    LABEL_TITLES,
    NUMBER,
    PATH_PLURALS,
    PATH_TITLES,
    SAMPLE,
    Line,
    NoLabels,
    as_flag,
    as_list,
    is_header,
    is_image_name,
    title_key,
)
from classifiers.data.sources.options import ReadOptions
from classifiers.errors import UserError

# The likeliest first.
_ENCODINGS = ["utf_8", "utf_16", "utf_32", "utf_16_le", "utf_16_be", "cp1252"]
_TITLE_ROWS = 10
_ID_TITLE = re.compile(r"(?i)id[_ ][a-z]+|[a-z]+[_ ]id")


@dataclass
class Sheet:
    file: str
    separator: str
    titles: list[str]  # empty without a header
    lines: list[Line]
    encoding: str | None = None  # if it was guessed, and is not Unicode
    is_joined: bool = False  # whether words that might be columns were taken as one label
    warnings: list[str] = field(default_factory=list)

    def title(self, column: int) -> str:
        return self.titles[column] if column < len(self.titles) else ""


def read_sheet(file: str, options: ReadOptions) -> Sheet:
    text, encoding = read_text(file, options.encoding)
    separator = _find_separator(text[:200_000])
    try:
        lines = list(_split(text, separator))
    except csv.Error as error:
        raise NoLabels(f"{file} is not a table: {error}. Is a quote left open?") from error
    titles, lines = _take_header(lines, separator, options)
    if not lines:
        raise NoLabels(f"{file} has no rows of images.")
    if _has_row_names(titles, lines, text, separator):
        titles = ["", *titles]
    sheet = Sheet(file, separator, titles, lines)
    if encoding == "cp1252" and not options.encoding:
        sheet.encoding = encoding
        sheet.warnings.append(
            f"{file} is not UTF-8, and is read as Windows-1252. If it is in another encoding, "
            "state it, as in encoding=cp1251."
        )
    if separator == " ":
        sheet.titles, sheet.lines, sheet.is_joined = spaced.arrange(
            file, text, titles, lines, options, sheet.warnings, lambda: _endings(file, options)
        )
    return sheet


def read_text(file: str, encoding: str | None) -> tuple[str, str]:
    """The text, and its encoding."""
    try:
        with storage.open_file(file) as stream:
            data = stream.read()
        if encoding:
            text = data.decode(encoding).removeprefix("\ufeff")
            if "\0" in text:
                raise UnicodeError("it holds NUL bytes")
            return text, encoding
    except OSError as error:
        raise UserError(f"Cannot read {file}: {error.strerror or error}.") from error
    except UnicodeError as error:
        raise NoLabels(f"{file} does not have encoding={encoding}: {error}.") from error
    # With no limits, it gives every reading that decodes. The one most like a table is taken.
    limits: dict[str, Any] = dict(
        threshold=math.inf, language_threshold=2, preemptive_behaviour=False
    )
    matches = from_bytes(data, cp_isolation=_ENCODINGS, **limits)
    readings = (reading for match in matches for reading in (match, *match.submatch))
    reading = max(readings, key=_likeness_to_a_table, default=None)
    if reading is None or (data and not _likeness_to_a_table(reading)[0]):
        raise NoLabels(
            f"{file} is not text, or holds NUL bytes. Save it as CSV in UTF-8, or state its "
            "encoding, as in encoding=shift_jis."
        )
    return str(reading), reading.encoding


def _likeness_to_a_table(reading: CharsetMatch) -> tuple[int, int]:
    text = str(reading)
    separators = 0 if "\0" in text else sum(map(text.count, ".,;\t\n"))
    return separators, -_ENCODINGS.index(reading.encoding)


def _split(text: str, separator: str) -> Iterator[Line]:
    """The lines that are neither empty nor comments."""
    if separator == " ":
        numbered = spaced.split(text)
    else:
        stream = io.StringIO(text, newline=None)
        reader = csv.reader(stream, delimiter=separator, skipinitialspace=True)
        numbered = ((reader.line_num, cells) for cells in reader)
    for number, cells in numbered:
        cells = [cell.strip().strip("\ufeff\u200b") for cell in cells]
        if any(cells) and not (cells[0].startswith("# ") and not is_header(cells)):
            yield number, cells


def _find_separator(text: str) -> str:
    """Titles and labels hold spaces too, so a space has to do better than any other separator."""
    scores = {separator: _score(text, separator) for separator in ",;\t| "}
    best = max(",;\t|", key=scores.__getitem__)
    decisive = 2 if best == "\t" else 3
    return " " if scores[" "][:decisive] > scores[best][:decisive] else best


def _score(text: str, separator: str) -> tuple[bool, bool, bool, int, int]:
    try:
        rows = [cells for _, cells in islice(_split(text, separator), SAMPLE)]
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
    """The titles, and the lines below them and below any title rows."""
    rows = [cells for _, cells in lines]
    first = _first_image(rows)
    known = [n for n, cells in enumerate(rows[:SAMPLE]) if is_header(cells)]
    at = next((n for n in known if n + 1 not in known), None)
    if at is None:
        stated = {title_key(c) for _, c in options.columns() if isinstance(c, str)}
        above = range(len(rows[:_TITLE_ROWS])) if first is None else range(first)[-_TITLE_ROWS:]
        likeness = {n: _likeness_to_titles(rows, n, stated) for n in above}
        at = max((n for n in above if any(likeness[n])), key=likeness.__getitem__, default=None)
    # Any words can be titles, but in a list with spaces they are more often a title row.
    if at is None and first and separator != " " and sum(map(bool, rows[first - 1])) > 1:
        at = first - 1
    if at is None:
        return [], lines[first:]
    return rows[at], [line for line in lines[at + 1 :] if line[1] != rows[at]]


def _likeness_to_titles(rows: list[list[str]], at: int, stated: set[str]) -> tuple[int, int]:
    """How many of a row's cells are words that headers use, and words above flags or lists."""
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
    return as_flag(cell) is not None or as_list(cell) is not None


def _has_row_names(titles: list[str], lines: list[Line], text: str, separator: str) -> bool:
    """R writes a name before each row, and no title above the names."""
    if not titles or any(len(cells) != len(titles) + 1 for _, cells in lines):
        return False
    first = lines[0][1]
    if not any(cells[-1] for _, cells in lines):
        return False
    if is_image_name(first[0]):  # the names may be the paths, as in CelebA's list of attributes
        is_titled = title_key(titles[0]) in (*PATH_TITLES, *PATH_PLURALS)
        are_values = len(titles) > 2 and all(map(NUMBER.fullmatch, first[1:]))
        return separator == " " and are_values and not is_titled
    is_quoted = f'"{titles[0]}"' in text[:200_000] and f'\n"{first[0]}"' in text[:200_000]
    is_shifted = title_key(titles[0]) in (*PATH_TITLES, *PATH_PLURALS) and is_image_name(first[1])
    return (is_quoted or is_shifted) and len({cells[0] for _, cells in lines}) == len(lines)


def _endings(file: str, options: ReadOptions) -> set[int | None]:
    """The splits that the last words of the other splits' lists name."""
    folder, own = os.path.split(file)
    endings = set()
    for name, _ in storage.children(folder or "."):
        is_alike = name != own and os.path.splitext(name)[1] == os.path.splitext(own)[1]
        if is_alike and split_in_name(name, dev=True) is not None:
            try:
                words = read_text(os.path.join(folder, name), options.encoding)[0][-100:].split()
            except UserError:
                continue
            endings |= set(map(split_named, words[-1:]))
    return endings
