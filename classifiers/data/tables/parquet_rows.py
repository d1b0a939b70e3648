"""The rows of Parquet files, read as those of one table."""

import dataclasses
import json
from itertools import chain
from typing import Any

from classifiers.data import limits
from classifiers.data.index.names import class_name
from classifiers.data.index.patterns import PathPattern
from classifiers.data.index.read_options import KEY_HINT, ReadOptions
from classifiers.data.tables.cells import LABEL_TITLES, title_key
from classifiers.data.tables.columns import Proposal, propose_columns
from classifiers.data.tables.parquet_file import ParquetFile
from classifiers.data.tables.sheet import Sheet
from classifiers.data.tables.table import Row, Table, table_of
from classifiers.utils.errors import UserError, require


def _cell(value: Any) -> str:
    """A long cell, such as a document, is cut. It stays too long to pass for a path or a label."""
    if isinstance(value, list):
        value = value[: limits.MAX_CELL_LENGTH]
        are_names = any(isinstance(item, str) for item in value)
        text = json.dumps(value, ensure_ascii=False, default=str) if are_names else str(value)
    else:
        text = "" if value is None else str(value).strip()
    return text[: limits.MAX_CELL_LENGTH + 1]


def _read_columns(
    files: list[ParquetFile], images: str | None, options: ReadOptions
) -> dict[str, list[Any]]:
    """Reads each column. One that cannot hold labels, such as embeddings, is filled with None."""
    stated = {title_key(str(column)) for _, column in options.columns()}
    columns: dict[str, list[Any]] = {title: [] for title in files[0].titles}
    for position, (title, values) in enumerate(columns.items()):
        is_wanted = title_key(title) in (*stated, *LABEL_TITLES) or str(position) in stated
        for file in files:
            kind = file.kind(title) if title in file.titles else "other"
            is_numbers = kind == "values" and not (is_wanted or file.class_names(title))
            if title == images:
                values += file.paths(title)
            elif kind in ("image", "other") or is_numbers:
                values += [None] * len(file)
            else:
                values += file.values(title)
    return columns


def read_parquet_rows(
    files: list[ParquetFile], images: str | None, place: str, options: ReadOptions, has_splits: bool
) -> Table:
    """Reads the rows of all `files` as one table. An unlabelled row's `labels` is None."""
    first, columns = files[0], _read_columns(files, images, options)
    titles, values = list(columns), list(columns.values())
    lines = [(n, list(map(_cell, row))) for n, row in enumerate(zip(*values), 1)]
    sheet = Sheet(place, ",", titles, lines)
    if images:
        options = dataclasses.replace(options, path_column=titles.index(images))
    if options.label_pattern:
        return _by_pattern(sheet, options, has_splits)
    named = [title for title in titles if first.class_names(title) and title_key(title) != "split"]
    is_titled = not {"label", "labels"}.isdisjoint(map(title_key, titles))
    if not options.names_labels and len(named) == 1 and not is_titled:
        options = dataclasses.replace(options, label_column=titles.index(named[0]))
    proposal = _propose(sheet, options, has_splits)
    if options.number_column is None and any(titles[n] in named for n in proposal.columns.numbers):
        options = dataclasses.replace(options, number_column=False)  # classes named like numbers
        proposal = _propose(sheet, options, has_splits)
    if isinstance(label := proposal.columns.label, tuple):
        return table_of(sheet, proposal, options.label_map)

    kind, classes = first.kind(titles[label]), first.class_names(titles[label])
    require(
        kind not in ("image", "other"),
        f"{place}: the column {titles[label]!r} holds no labels. Name another with label_column=."
        + KEY_HINT,
    )
    is_list, is_named = kind in ("texts", "values"), bool(classes) and not options.label_separator
    if is_list or is_named:  # the type says what a cell is, so nothing is guessed from its text
        whole = dataclasses.replace(options, multi_label=False, label_separator=None)
        proposal = _propose(sheet, dataclasses.replace(whole, label_column=label), has_splits)
        proposal = proposal._replace(columns=proposal.columns._replace(has_lists=is_list))
    table = table_of(sheet, proposal, options.label_map)
    may_be_empty = table.has_sets or options.says_several

    def labelled(row: Row, value: Any) -> Row:
        if value in (None, -1, [-1]) or value != value:
            is_mapped = table.label_map.key_of(_cell(value)) is not None
            return row if is_mapped else row._replace(labels=None)
        if is_named:
            return row._replace(labels=tuple(sorted(set(value))) if is_list else (value,))
        return row if row.labels or may_be_empty else row._replace(labels=None)

    declared = tuple(map(class_name, classes or ())) if is_named else ()
    return table._replace(rows=list(map(labelled, table.rows, values[label])), classes=declared)


def _propose(sheet: Sheet, options: ReadOptions, has_splits: bool) -> Proposal:
    """Proposes the columns. Splits in the files' names outrank a split column that is
    not stated."""
    proposal = propose_columns(sheet, options)
    settled = {"label_map"}  # the key for blank cells, but here a null differs from empty text
    if has_splits and options.split_column is None:
        settled.add("split_column")
        columns, keys = proposal.columns._replace(split=None), {"split_column": None}
        proposal = proposal._replace(columns=columns, keys=proposal.keys | keys)
    doubts = [doubt for doubt in proposal.doubts if settled.isdisjoint(chain(*doubt.choices))]
    return proposal._replace(doubts=doubts)


def _by_pattern(sheet: Sheet, options: ReadOptions, has_splits: bool) -> Table:
    """Labels the rows by `label_pattern`, whose matches are added as a further column."""
    for key in options.in_use(["label_column", "number_column"]):
        raise UserError(f"Give {key} or label_pattern, not both.")
    find_label = PathPattern("label_pattern", str(options.label_pattern)).find
    label = len(sheet.titles)
    sheet.titles.append("")
    multi_label = None if options.label_separator else False
    options = dataclasses.replace(
        options, label_column=label, number_column=False, multi_label=multi_label
    )
    proposal = _propose(sheet, options, has_splits)
    path = proposal.columns.path
    matches = [find_label(cells[path].replace("\\", "/")) for _, cells in sheet.lines]
    for (_, cells), match in zip(sheet.lines, matches):
        cells.append((match or "").strip())
    table = table_of(sheet, proposal, options.label_map)
    rows = [
        row if match is not None and (row.labels or table.has_sets) else row._replace(labels=None)
        for row, match in zip(table.rows, matches)
    ]
    return table._replace(rows=rows, keys=table.keys | {"label_column": None})
