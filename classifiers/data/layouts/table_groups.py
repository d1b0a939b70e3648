"""The groups of a dataset's tables, from the columns that look like groups."""

import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from classifiers.data.index.connected_sets import connected_sets
from classifiers.data.index.read_options import Column
from classifiers.data.tables.cells import title_key
from classifiers.data.tables.column_sample import GroupColumn
from classifiers.data.tables.group_titles import MIN_GROUPS, Level

_BLANK = re.compile(r"|na|n/a|nan|<na>|#n/a|null|none|unknown|missing|-1?|\?", re.IGNORECASE)


class GroupCells(NamedTuple):
    """The columns of one table that look like groups, and each row's cells in them."""

    columns: tuple[GroupColumn, ...]
    rows: list[tuple[str, ...]]


class TableGroups(NamedTuple):
    column: Column  # the one that mainly decides the groups
    by_image: dict[str, str]  # an image with blank cells is a group of its own


class _Candidate(NamedTuple):
    column: GroupColumn
    cells: list[str]  # of the rows of all tables
    numbers: np.ndarray  # the same for equal cells, and unique for a blank one
    num_values: int


def find_groups(tables: Sequence[GroupCells], images: list[str]) -> TableGroups | None:
    """Joins rows that share a value in any chosen column into groups.

    `images` has the image of each row. Returns None if no column of identifiers repeats a value.
    """
    columns = {_key(column): column for table in tables for column in table.columns}
    if not columns:
        return None
    same_image = _numbered(images)
    candidates = [_candidate(column, tables) for column in columns.values()]
    candidates = [one for one in candidates if _is_usable(one, same_image)]
    if not candidates:
        return None
    candidates = [one for one in candidates if one.num_values > 1] or candidates
    main, *others = sorted(candidates, key=lambda one: (one.column.level, -one.num_values))
    sets, names = connected_sets([same_image, main.numbers]), main.cells
    for other in others:
        joined = connected_sets([sets, other.numbers])
        if _may_join(main, other, joined):
            sets = joined
            prefix = _key(other.column)
            names = [
                name or (cell and f"{prefix} {cell}") for name, cell in zip(names, other.cells)
            ]
    # A group is named by its cells, so that adding rows does not move it to another split.
    name_of_set: dict[int, str] = {}
    for number, name in zip(sets.tolist(), names):
        if name:
            name_of_set[number] = min(name, name_of_set.get(number, name))
    by_image = {
        image: name_of_set.get(number, f"\0{image}") for image, number in zip(images, sets.tolist())
    }
    return TableGroups(main.column.name, by_image)


def _key(column: GroupColumn) -> str:
    return title_key(str(column.name))


def _numbered(cells: list[str]) -> np.ndarray:
    first_row: dict[str, int] = {}
    rows = (first_row.setdefault(cell, row) if cell else row for row, cell in enumerate(cells))
    return np.fromiter(rows, np.int64, len(cells))


def _candidate(column: GroupColumn, tables: Sequence[GroupCells]) -> _Candidate:
    cells: list[str] = []
    for columns, rows in tables:
        keys = list(map(_key, columns))
        if _key(column) in keys:
            position = keys.index(_key(column))
            cells += [row[position] for row in rows]
        else:
            cells += [""] * len(rows)
    values = {cell: "" if _BLANK.fullmatch(cell) else cell for cell in set(cells)}
    cells = [values[cell] for cell in cells]
    return _Candidate(column, cells, _numbered(cells), len(set(cells) - {""}))


def _is_usable(candidate: _Candidate, same_image: np.ndarray) -> bool:
    """Whether different images share a value."""
    if candidate.column.level == Level.BATCH and candidate.num_values < MIN_GROUPS:
        return False
    return bool((same_image[candidate.numbers] != same_image).any())


def _may_join(main: _Candidate, other: _Candidate, joined: np.ndarray) -> bool:
    """Whether to use `other` too. Visit numbers or a cohort's name would merge all the patients."""
    if other.column.level == Level.INDIVIDUAL:
        return True
    expected = main.num_values
    if other.column.level == main.column.level:  # it may be the coarser one, as videos are to clips
        expected = min(expected, other.num_values)
    remaining = len(np.unique(joined[np.array(main.cells, object) != ""]))
    return remaining > 1 and 2 * remaining > expected
