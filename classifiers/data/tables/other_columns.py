"""Recognises the columns that hold no labels: ids, notes, boxes and a tool's own records."""

import re
from itertools import pairwise

from classifiers.data.tables.cells import NUMBER, is_image_name
from classifiers.data.tables.column_sample import SPLIT_FLAG, ColumnSample

ENOUGH_ROWS = 8  # among fewer, a label may well occur only once

_NUMBER_TITLE = re.compile(
    "|unnamed0|index|idx|row|id|imageid|width|height|[xy](min|max|[012])|confidence|agreement"
)
_RECORD_TITLE = re.compile(
    "annotationid|annotator|(created|updated|completed|reviewed)(at|by)|leadtime|timestamp|date"
    "|url|licen[cs]e|bbox"
)
_NOTES_TITLE = re.compile(r"(?i:(.*[\W_])?(note|comment|remark|memo)s?)|.*[a-z](Note|Comment)s?")
_ID_TITLE = re.compile(r"(?i:(.*[\W_])?(id|uu?id|index|idx))|.*[a-z](Id|ID)")
_SENTENCE = 5  # words


def is_bookkeeping(sample: ColumnSample, column: int) -> bool:
    """Whether the title says that a column is about the row or the file, and not a label."""
    key = sample.keys[column]
    if column >= len(sample.sheet.titles) or (column and not key):
        return False
    if key == "split" or SPLIT_FLAG.fullmatch(key):
        return True
    if _RECORD_TITLE.fullmatch(key) or _NOTES_TITLE.fullmatch(sample.sheet.title(column)[:100]):
        # A class may be called "note" or "date", too.
        is_number = key in ("annotationid", "annotator", "leadtime") or key.endswith("by")
        return is_number or not sample.holds_flags(column)
    if not _NUMBER_TITLE.fullmatch(key) or not sample.mostly(column, NUMBER.fullmatch):
        return False
    return not (key[:1] in ("x", "y") and sample.holds_flags(column))


def numbers_the_rows(sample: ColumnSample, column: int, path: int) -> bool:
    """Whether a column before the paths counts up, as in `1 001.gull/gull_0.jpg`."""
    cells = sample.columns[column]
    if column > path or not all(cell.isdecimal() and len(cell) < 19 for cell in cells):
        return False
    numbers = list(map(int, cells))
    counts_up = all(one < other for one, other in pairwise(numbers))
    return counts_up and numbers[-1] > 1 and len(numbers) > 1 and never_repeats(sample, column)


def never_repeats(sample: ColumnSample, column: int) -> bool:
    cells = list(filter(None, sample.columns[column]))
    if len(set(cells)) < len(cells):
        return False
    cells = sample.filled(column)
    return len(set(cells)) == len(cells)


def holds_ids(sample: ColumnSample, column: int) -> bool:
    """Whether each row has a value of its own, in more rows than would happen by chance."""
    has_title = _ID_TITLE.fullmatch(sample.sheet.title(column)[:100])
    has_rows = sum(map(bool, sample.columns[column])) >= (2 if has_title else ENOUGH_ROWS)
    is_list = any(
        cell[:1] in ("[", "{") or re.search("[;|]", cell) for cell in sample.columns[column]
    )
    return (has_rows and not is_list and never_repeats(sample, column)) or sample.mostly(
        column, is_image_name
    )


def holds_notes(sample: ColumnSample, column: int) -> bool:
    """Whether a column holds free text: by its title, its sentences or its lack of repeats."""
    if sample.keys[column] in ("description", "caption", "text"):
        return True
    cells = list(filter(None, sample.columns[column]))
    sentences = sum(len(cell.split()) >= _SENTENCE for cell in cells)
    return 2 * sentences > len(cells) or never_repeats(sample, column)


def holds_measurements(sample: ColumnSample, column: int) -> bool:
    """Whether a column holds numbers with fractions, which mostly differ from row to row."""
    cells = list(filter(None, sample.columns[column]))
    if not all(map(NUMBER.fullmatch, cells)):
        return False
    fractions = {cell for cell in cells if re.search(r"\.\d*[1-9]", cell)}
    return len(fractions) >= ENOUGH_ROWS and 2 * len(fractions) > len(cells)


def box_columns(sample: ColumnSample, columns: list[int]) -> list[int]:
    """The four numbers that follow a name in a list with no header, as in `a.jpg cat 0 5 40 62`."""
    if sample.sheet.titles or len(columns) != 5 or sample.mostly(columns[0], NUMBER.fullmatch):
        return []
    box = columns[1:]
    are_numbers = all(sample.mostly(n, NUMBER.fullmatch) for n in box)
    return box if are_numbers and not all(map(sample.holds_flags, box)) else []
