"""Turns records, each of which maps fields to values, into a `Sheet`."""

import json
import re
from collections.abc import Iterable, Iterator
from typing import Any, TypeGuard

from classifiers.data import limits
from classifiers.data.index.read_options import ReadOptions
from classifiers.data.tables.cells import Line, NoLabels, title_key
from classifiers.data.tables.group_titles import group_title
from classifiers.data.tables.sheet import Sheet, within_limits
from classifiers.data.tables.table_text import SMALLER_TABLE

Record = dict[str, Any]
_MAX_NESTING = 3  # of the objects whose fields become columns
# JSON can spell these out, but no file name or output file can hold them.
_NOT_TEXT = re.compile("[\0\ud800-\udc7f\udd00-\udfff]")


def sheet_of_records(file: str, records: Iterable[tuple[int, Any]]) -> Sheet:
    """A column for each field. Nested fields get titles such as `meta.label`, as in pandas."""
    positions: dict[str, int] = {}

    def rows() -> Iterator[Line]:
        for number, record in records:
            limits.check_limit(number, limits.MAX_ROWS, file, "records", SMALLER_TABLE)
            if not isinstance(record, dict):
                raise NoLabels(
                    f'{file}: record {number} is not an object such as {{"path": "a.jpg", '
                    '"label": "cat"}.'
                )
            cells = {
                positions.setdefault(title, len(positions)): as_cell(value)
                for title, value in _flatten(record)
            }
            if any(cells.values()):
                yield number, [cells.get(position, "") for position in range(len(positions))]

    lines = within_limits(file, rows())
    if not lines:
        raise NoLabels(f"{file} has no rows of images.")
    return Sheet(file, ",", list(map(as_cell, positions)), lines)


def _flatten(record: Record, prefix: str = "", depth: int = 0) -> Iterator[tuple[str, Any]]:
    """Yields the values and flat lists. What is nested otherwise, such as boxes, is no label."""
    for field, value in record.items():
        if isinstance(value, list) and any(isinstance(item, list | dict) for item in value):
            if not are_records(value):
                continue
            gathered: dict[str, list[Any]] = {}
            for item in value:
                for inner_field, inner_value in item.items():
                    gathered.setdefault(inner_field, []).append(inner_value)
            value = gathered
        if not isinstance(value, dict):
            yield prefix + field, value
        elif depth < _MAX_NESTING:
            yield from _flatten(value, f"{prefix}{field}.", depth + 1)


def are_records(value: Any) -> TypeGuard[list[dict[str, Any]]]:
    return isinstance(value, list) and bool(value) and all(isinstance(v, dict) for v in value)


def as_cell(value: Any) -> str:
    """The text that a CSV file would have for a value. A missing value is an empty cell."""
    if isinstance(value, str):
        return (value if value.isprintable() else _NOT_TEXT.sub("\ufffd", value)).strip()
    if value is None or value != value:  # NaN
        return ""
    if isinstance(value, list):
        # Quotes tell a list of one number from a name such as `[3]`.
        items = list(map(as_cell, value)) if len(value) == 1 else value
        return as_cell(json.dumps(items, ensure_ascii=False))
    return str(value)


def is_wanted(field: str, options: ReadOptions) -> bool:
    """Whether a field beside the path and the label is of use: as a split, a group, or by a key."""
    stated = [title_key(column) for _, column in options.columns() if isinstance(column, str)]
    return title_key(field) in ("split", *stated) or group_title(field) is not None
