"""Reading the rows of a table: paths with their labels, splits and groups."""

import functools
import os
import re
from collections.abc import Callable
from typing import Any, NamedTuple

from classifiers.data.labels import class_name
from classifiers.data.sources.catalog import TEST, TRAIN, VAL, split_in_name, split_named
from classifiers.data.sources.cells import (
    NO_LABEL,
    NoLabels,
    as_flag,
    as_list,
    as_mark,
    is_header,
    is_image_name,
    title_key,
    whole_numbers,
)
from classifiers.data.sources.columns import Columns, Proposal, propose_columns
from classifiers.data.sources.options import ReadOptions
from classifiers.data.sources.sheet import Sheet, read_sheet
from classifiers.errors import UserError, require, some_of

Labels = tuple[str, ...]
_Reading = tuple[Labels | None, str]  # of a row's labels, and what is wrong with them
_DOUBTFUL = ("na", "<na>", "null", "-", "?")  # as the name of a class
_BIT = re.compile(r"[01](\.0+)?|true|false", re.IGNORECASE)


class Row(NamedTuple):
    line: int
    path: str
    labels: Labels | None  # None where the table does not say, which is not "no label"
    split: int | None
    group: str | None
    fault: str  # which only matters if the row turns out to name an image

    @property
    def label(self) -> str:
        return ";".join(self.labels or ())


class Table(NamedTuple):
    file: str
    rows: list[Row]
    split: int | None  # by its name, or its folder
    has_header: bool  # that names the paths and the labels
    is_plain: bool  # see `Proposal`
    has_sets: bool  # whether its form allows any number of labels in a row
    classes: Labels  # the titles of 0/1 columns
    keys: dict[str, Any]  # that state how it was read
    warnings: list[str]


def read_table(file: str, options: ReadOptions | None = None) -> Table:
    """Reads by the stated keys, and by what is proposed for the others."""
    sheet = read_sheet(file, options := options or ReadOptions())
    return table_of(sheet, propose_columns(sheet, options))


def table_of(sheet: Sheet, proposal: Proposal) -> Table:
    file, (columns, keys, is_plain, warnings) = sheet.file, proposal
    try:
        rows = read_rows(sheet, columns)
    except UserError as error:
        if is_plain:
            raise
        raise NoLabels(str(error)) from error
    classes = _classes(sheet, columns)
    return Table(
        file,
        rows,
        split_in_name(os.path.basename(file)),
        is_header(sheet.titles),
        is_plain,
        bool(classes or columns.has_lists or columns.separator),
        classes,
        keys,
        sheet.warnings + warnings,
    )


def read_rows(sheet: Sheet, columns: Columns) -> list[Row]:
    path, label, split, group = columns[:4]
    splits = () if split is None else (split, *columns.more_splits)
    width = 1 + max(path, *splits, group or 0, *(label if isinstance(label, tuple) else [label]))
    read_labels, read_split = _label_reader(sheet, columns), _split_reader(sheet, splits)
    titled = len(sheet.titles) if is_header(sheet.titles) or isinstance(label, tuple) else None
    rows = []
    for number, cells in sheet.lines:
        cells += [""] * (width - len(cells))
        if titled and any(cells[titled:]) and is_image_name(cells[path]):
            raise UserError(
                f"{sheet.file}, line {number} has more cells than the header. Quote text that "
                f"contains {sheet.separator!r}."
            )
        labels, fault = read_labels(cells)
        if labels and "\n" in "".join(labels):
            raise UserError(
                f"{sheet.file}, line {number}: the label spans lines. Is a quote left open?"
            )
        code = None if split is None else read_split(*(cells[n] for n in splits))
        if split is not None and code is None:
            require(
                not (is_image_name(cells[path]) or (labels and cells[split])),
                f"{sheet.file}, line {number}: the split is {cells[split]!r}, but must be train, "
                "val or test.",
            )
        own = None if group is None else re.sub(r"(?<=\d)\.0$", "", cells[group])
        rows.append(Row(number, cells[path].replace("\\", "/"), labels, code, own, fault))
    return rows if isinstance(label, tuple) else _with_whole_numbers(rows)


def _classes(sheet: Sheet, columns: Columns) -> Labels:
    if isinstance(columns.label, int):
        return ()
    classes = tuple(class_name(sheet.title(n) or str(n)) for n in columns.label)
    for twice in (name for name in classes if classes.count(name) > 1):
        raise NoLabels(f"{sheet.file} has two columns titled {twice!r}. Rename one.")
    return classes


def _split_reader(sheet: Sheet, columns: tuple[int, ...]) -> Callable[..., int | None]:
    """Columns such as `is_train` and `is_test` hold flags, and the first that is set decides."""
    meanings = [_meaning_of_flags(title_key(sheet.title(n))) for n in columns]

    @functools.cache
    def read(*cells: str) -> int | None:
        if as_mark(cells[0]) is None or not meanings[0]:
            return split_named(cells[0])
        marked = (own[1] for own, cell in zip(meanings, cells) if as_mark(cell))
        return next(marked, max(own[0] for own in meanings))

    return read


def _meaning_of_flags(title: str) -> tuple[int, ...]:
    """The splits that 0 and 1 stand for, if the title says."""
    if re.search("train.*(val|test)|split", title):  # `train_test` does not say which is 1
        return ()
    words = {"train": (VAL, TRAIN), "val": (TRAIN, VAL), "test": (TRAIN, TEST)}
    return next((pair for word, pair in words.items() if re.match(f"(i[sn])?{word}", title)), ())


def _label_reader(sheet: Sheet, columns: Columns) -> Callable[[list[str]], _Reading]:
    """Rows with the same labels share one tuple."""
    label, classes = columns.label, _classes(sheet, columns)
    if isinstance(label, tuple):
        read_flags = functools.cache(functools.partial(_read_flags, classes))
        return lambda cells: read_flags(tuple(cells[n] for n in label))
    is_boxes = title_key(sheet.title(label)) == "predictionstring"  # Kaggle's: a class, a box
    are_vectors = columns.has_lists and _are_vectors(sheet, label)

    @functools.cache
    def read(cell: str) -> _Reading:
        cell = "" if columns.has_lists and cell in ("None", "<NA>") else cell  # as pandas has them
        if NO_LABEL.fullmatch(cell):
            return () if cell.lower() in ("", "nan") else None, ""
        items = as_list(cell) if columns.has_lists else None
        if items is None and columns.has_lists and cell.startswith("["):
            return None, f"{cell!r} is not a whole list"
        if items is None:
            text = cell.partition(" ")[0] if is_boxes else cell
            if columns.separator and re.fullmatch(r"\([^()]*\)|\{[^{}]*\}", text):
                text = text[1:-1]  # a tuple, or an array of SQL's
            items = text.split(columns.separator) if columns.separator else [text]
        elif are_vectors:
            items = [str(n) for n, item in enumerate(items) if as_flag(item)]
        return tuple(sorted({class_name(item.strip()) for item in items} - {""})), ""

    return lambda cells: read(cells[label])


def _are_vectors(sheet: Sheet, column: int) -> bool:
    """`[0, 1, 1]` marks the classes 1 and 2."""
    cells = {cells[column] for _, cells in sheet.lines if len(cells) > column}
    lists = [items for items in map(as_list, cells) if items is not None]
    lengths = set(map(len, lists))
    are_flags = all(_BIT.fullmatch(item) for items in lists for item in items)
    return len(lengths) == 1 and min(lengths) > 1 and are_flags


def _read_flags(classes: Labels, cells: tuple[str, ...]) -> _Reading:
    if not any(cells):
        return None, ""
    flags = list(map(as_flag, cells))
    if None in flags:
        at = flags.index(None)
        fix = "Mend it, or list the other columns in label_column=[...]"
        return None, f"the column {classes[at]!r} holds {cells[at]!r}, but must hold 0 or 1. {fix}"
    return tuple(sorted(name for name, flag in zip(classes, flags) if flag)), ""


def _with_whole_numbers(rows: list[Row]) -> list[Row]:
    sets = {row.labels for row in rows if row.labels}
    digits = whole_numbers({name for labels in sets for name in labels})
    if all(name == own for name, own in digits.items()):
        return rows
    renamed = {labels: tuple(sorted({digits[name] for name in labels})) for labels in sets}
    return [row._replace(labels=renamed[row.labels]) if row.labels else row for row in rows]


def check_spelling(table: Table) -> list[str]:
    """A typist turns rose into Rose. Returns warnings about what is less sure."""
    first_line = {name: row.line for row in reversed(table.rows) for name in row.labels or ()}
    seen: dict[str, str] = {}
    for label in () if table.classes else sorted(first_line, key=first_line.__getitem__):
        key = " ".join(label.casefold().rstrip(".").split()) if len(label) > 1 else label
        if re.fullmatch(r"[1-9]\d{0,2}(,\d{3})+", key):
            key = key.replace(",", "")
        other = seen.setdefault(key, label)
        require(
            other == label,
            f"{table.file} has the label {other!r} in line {first_line[other]} and {label!r} in "
            f"line {first_line[label]}. Spell them alike or, if they are two classes, further "
            "apart.",
        )
    warnings = []
    if doubtful := [label for label in seen.values() if label.lower() in _DOUBTFUL]:
        warnings.append(
            f"{table.file}: {some_of(map(repr, doubtful))} is taken as the name of a class."
        )
    for label in first_line:
        if label.endswith(".000") and label[:-4] in first_line:
            warnings.append(f"{table.file}: {label[:-4]!r} and {label!r} are two classes.")
    return warnings
