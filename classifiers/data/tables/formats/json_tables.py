"""The general ways to write a table as JSON: records, columns, and files mapped to labels."""

import json
from collections.abc import Iterable
from itertools import islice
from typing import Any

from classifiers.data.index.catalog import split_named
from classifiers.data.index.read_options import ReadOptions
from classifiers.data.tables.cells import (
    PATH_PLURALS,
    PATH_TITLES,
    SAMPLE,
    NoLabels,
    is_image_name,
    title_key,
)
from classifiers.data.tables.formats.records import Record, are_records, as_cell, sheet_of_records
from classifiers.data.tables.sheet import Sheet, sheet_of_rows

_PIECES = 100_000  # of a document that is no table, which are searched for the names of images


class NamesNoImages(NoLabels):
    """The file is valid JSON about something else, such as a list of the classes."""


def read_json_table(file: str, document: Any, options: ReadOptions) -> Sheet:
    """Reads the forms that docs/table-formats.md lists, which include all that pandas writes."""
    rows = _rows(document)
    if not any(isinstance(row, dict | list) for row in rows):
        error = NoLabels if _mentions_images(document) else NamesNoImages
        raise error(
            f"{file} is JSON, but not a table of labels. Write a list of records, such as "
            '[{"path": "a.jpg", "label": "cat"}].'
        )
    if all(isinstance(row, list) for row in rows):
        lines = ((number, list(map(as_cell, row))) for number, row in enumerate(rows, 1))
        return sheet_of_rows(file, lines, options)
    return sheet_of_records(file, enumerate(rows, 1))


def _mentions_images(document: Any) -> bool:
    pieces = islice(json.JSONEncoder().iterencode(document), _PIECES)
    return any(is_image_name(piece.rstrip('"')) for piece in pieces)


def _rows(document: Any) -> list[Any]:
    """Records or lists of values. There are none if the document is no table."""
    if not isinstance(document, dict):
        return document if isinstance(document, list) else []
    if isinstance(document.get("columns"), list) and _is_table(document.get("data")):
        records = [dict(zip(map(as_cell, document["columns"]), row)) for row in document["data"]]
        if _are_image_names(index := document.get("index", ())):
            return [{"path": path} | record for path, record in zip(index, records)]
        return records
    if _are_image_names(document):
        return _by_path(document)
    if tables := {name: value for name, value in document.items() if _is_table(value)}:
        return _named_tables(tables)
    values = list(document.values())
    if all(isinstance(value, dict) for value in values):
        return _nested_mappings(document)
    if all(isinstance(value, list) for value in values):
        return _named_lists(document)
    if any(isinstance(value, dict | list) for value in values):
        return []
    # Ids that each have their own name are a list of classes, as in `{"0": "cat", "1": "dog"}`.
    return _by_path(document) if len(set(values)) < len(values) else []


def _is_table(value: Any) -> bool:
    if not (isinstance(value, list) and value):
        return False
    return are_records(value) or all(isinstance(row, list) for row in value)


def _are_image_names(values: Iterable[Any]) -> bool:
    sample = list(islice(values, SAMPLE))
    return 2 * sum(isinstance(v, str) and is_image_name(v) for v in sample) > len(sample)


def _names_paths(titles: Iterable[str]) -> bool:
    return any(title_key(title) in (*PATH_TITLES, *PATH_PLURALS) for title in titles)


def _by_path(mapping: Record) -> list[Record]:
    """`{"a.jpg": "cat"}`, `{"a.jpg": ["cat", "dog"]}` or `{"a.jpg": {"label": "cat"}}`."""
    return [
        {"path": path} | (value if isinstance(value, dict) else {"label": value})
        for path, value in mapping.items()
    ]


def _named_tables(tables: dict[str, list[Any]]) -> list[Any]:
    """`{"data": [...]}`, or a table for each split."""
    if any(split_named(name) is None for name in tables):
        return next(iter(tables.values())) if len(tables) == 1 else []
    return [
        row | {"split": name} if isinstance(row, dict) else [*row, name]
        for name, rows in tables.items()
        for row in rows
    ]


def _nested_mappings(document: dict[str, Record]) -> list[Record]:
    """A mapping for each split, for each column or for each row."""
    if all(split_named(name) is not None for name in document):
        return [
            row | {"split": name}
            for name, mapping in document.items()
            for row in (_by_path if _are_image_names(mapping) else _named_lists)(mapping)
        ]
    first = next(iter(document.values()))
    has_paths_as_index = _are_image_names(first)
    has_path_column = any(_are_image_names(column.values()) for column in document.values())
    are_columns = has_paths_as_index or _names_paths(document)
    if are_columns or (has_path_column and not all(map(str.isdecimal, document))):
        rows: dict[str, Record] = {}
        for title, column in document.items():
            for index, value in column.items():
                rows.setdefault(index, {})[title] = value
        return _by_path(rows) if has_paths_as_index else list(rows.values())
    has_own_paths = _names_paths(first) or any(_are_image_names([v]) for v in first.values())
    return list(document.values()) if has_own_paths else _by_path(document)


def _named_lists(document: Record) -> list[Record]:
    """The files of each class, a list for each column, or the labels of each id."""
    if not all(isinstance(values, list) for values in document.values()):
        return []
    with_images = [name for name, values in document.items() if _are_image_names(values)]
    if len(with_images) > 1 and len(with_images) == sum(map(bool, document.values())):
        if all(split_named(name) is not None for name in document):
            return []  # the images of each split, without labels
        return [{"path": path, "label": name} for name in with_images for path in document[name]]
    if with_images or _names_paths(document):
        is_even = len(set(map(len, document.values()))) == 1
        return [dict(zip(document, row)) for row in zip(*document.values())] if is_even else []
    labels = [as_cell(label) for values in document.values() for label in values]
    return _by_path(document) if 2 * len(set(labels)) <= len(labels) else []
