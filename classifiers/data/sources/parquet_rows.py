"""The rows of Parquet files, read as those of one table."""

import dataclasses
import json
import re
from typing import Any

from classifiers.data.labels import class_name
from classifiers.data.sources.cells import LABEL_TITLES, title_key
from classifiers.data.sources.columns import Proposal, propose_columns
from classifiers.data.sources.options import ReadOptions
from classifiers.data.sources.parquet_file import ParquetFile
from classifiers.data.sources.sheet import Sheet
from classifiers.data.sources.table import Row, Table, table_of
from classifiers.errors import require


def _cell(value: Any) -> str:
    if isinstance(value, list):
        are_names = any(isinstance(item, str) for item in value)
        return json.dumps(value, ensure_ascii=False) if are_names else str(value)
    return "" if value is None else str(value).strip()


def _read_columns(
    files: list[ParquetFile], images: str | None, options: ReadOptions
) -> dict[str, list[Any]]:
    """Those that cannot be labels, such as boxes and embeddings, keep only their positions."""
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
    """A row for each of the files'. Its labels are None if it has none."""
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
    if options.label_column is None and len(named) == 1 and not is_titled:
        options = dataclasses.replace(options, label_column=titles.index(named[0]))
    proposal = _propose(sheet, options, has_splits)
    if isinstance(label := proposal.columns.label, tuple):
        return table_of(sheet, proposal)

    kind, classes = first.kind(titles[label]), first.class_names(titles[label])
    require(
        kind not in ("image", "other"),
        f"{place}: the column {titles[label]!r} holds no labels. Name another with label_column=.",
    )
    is_list, is_named = kind in ("texts", "values"), bool(classes) and not options.label_separator
    if is_list or is_named:  # the type says what a cell is, so nothing is guessed from its text
        whole = dataclasses.replace(options, multi_label=False, label_separator=None)
        proposal = _propose(sheet, dataclasses.replace(whole, label_column=label), has_splits)
        proposal = proposal._replace(columns=proposal.columns._replace(has_lists=is_list))
    table = table_of(sheet, proposal)
    may_be_empty = table.has_sets or options.says_several

    def labelled(row: Row, value: Any) -> Row:
        if value in (None, -1, [-1]) or value != value:
            return row._replace(labels=None)
        if is_named:
            return row._replace(labels=tuple(sorted(set(value))) if is_list else (value,))
        return row if row.labels or may_be_empty else row._replace(labels=None)

    declared = tuple(map(class_name, classes or ())) if is_named else ()
    return table._replace(rows=list(map(labelled, table.rows, values[label])), classes=declared)


def _propose(sheet: Sheet, options: ReadOptions, has_splits: bool) -> Proposal:
    """Files that are named for several splits go before a column that nobody asked for."""
    proposal = propose_columns(sheet, options)
    if not has_splits or options.split_column is not None:
        return proposal
    columns, keys = proposal.columns._replace(split=None), proposal.keys | {"split_column": None}
    return proposal._replace(columns=columns, keys=keys)


def _by_pattern(sheet: Sheet, options: ReadOptions, has_splits: bool) -> Table:
    """What the pattern finds in each path becomes a further column."""
    require(options.label_column is None, "Give label_column or label_pattern, not both.")
    search, label = re.compile(class_name(str(options.label_pattern))).search, len(sheet.titles)
    sheet.titles.append("")
    multi_label = None if options.label_separator else False
    options = dataclasses.replace(options, label_column=label, multi_label=multi_label)
    proposal = _propose(sheet, options, has_splits)
    path = proposal.columns.path
    matches = [search(class_name(cells[path].replace("\\", "/"))) for _, cells in sheet.lines]
    for (_, cells), match in zip(sheet.lines, matches):
        cells.append((match[1] or "").strip() if match else "")
    table = table_of(sheet, proposal)
    rows = [
        row if match and (row.labels or table.has_sets) else row._replace(labels=None)
        for row, match in zip(table.rows, matches)
    ]
    return table._replace(rows=rows, keys=table.keys | {"label_column": None})
