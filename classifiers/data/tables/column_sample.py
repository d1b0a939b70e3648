"""A sample of a table's rows, from which the meaning of each column is judged."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from classifiers.data.index.catalog import TRAIN, split_named
from classifiers.data.index.names import class_name
from classifiers.data.index.read_options import (
    Column,
    format_keys,
)
from classifiers.data.tables.cells import (
    NUMBER,
    SAMPLE,
    NoLabels,
    as_mark,
    is_sign_or_flag,
    is_unknown,
    title_key,
)
from classifiers.data.tables.group_titles import (
    MIN_GROUPS,
    Level,
    group_title,
    is_code,
)
from classifiers.data.tables.sheet import Sheet
from classifiers.utils.errors import some_of, suggestion

_SPLIT_WORD = r"(train(ing)?|val(id(ation)?)?|test(ing)?)(image|img|set)?"
SPLIT_FLAG = re.compile(f"is{_SPLIT_WORD}")
SPLIT_NAME = re.compile(f"(in)?{_SPLIT_WORD}")  # which may as well be a class, or another fact


class GroupColumn(NamedTuple):
    """A column that looks like groups. Whether it is used depends on all of a dataset's tables."""

    position: int
    name: Column
    level: Level


class MissingColumn(NoLabels):
    """The table has labels, but not the stated column of splits or groups."""


class ColumnSample:
    """Rows taken evenly from a whole sheet, arranged by column."""

    def __init__(self, sheet: Sheet) -> None:
        self.sheet, self.keys = sheet, list(map(title_key, sheet.titles))
        rows = [cells for _, cells in sheet.lines[:: max(1, len(sheet.lines) // SAMPLE)]]
        self._title_counts = Counter(sheet.titles)
        self.width = max(len(self.keys), *map(len, rows))
        self.keys += [""] * (self.width - len(self.keys))
        self.columns = [[row[n] if n < len(row) else "" for row in rows] for n in range(self.width)]

    def titled(self, titles: Sequence[str]) -> list[int]:
        return [n for title in titles for n, key in enumerate(self.keys) if key == title]

    def mostly(self, column: int, test: Callable[[str], object]) -> bool:
        return 2 * sum(map(bool, map(test, self.columns[column]))) > len(self.columns[column])

    def values(self, column: int) -> set[str]:
        """The distinct non-empty cells of a column, in the whole sheet and not only the sample."""
        return {cells[column] for _, cells in self.sheet.lines if column < len(cells)} - {""}

    def filled(self, column: int) -> list[str]:
        """The non-empty cells of a column, in the whole sheet and in its order."""
        lines = self.sheet.lines
        return [cells[column] for _, cells in lines if column < len(cells) and cells[column]]

    def is_empty(self, column: int) -> bool:
        lines = self.sheet.lines
        return not any(column < len(cells) and cells[column] for _, cells in lines)

    def holds_flags(self, column: int, fits: Callable[[str], bool] = is_sign_or_flag) -> bool:
        """Whether a column holds yes/no values.

        A few stray words are tolerated here, and are later reported with their line. Any number
        that does not fit rules the column out.
        """
        cells = [c for c in self.columns[column] if not is_unknown(c)] or self.filled(column)
        cells = cells[:-1] if len(cells) > 2 else cells  # the last may be a total
        strays = [cell for cell in cells if not fits(cell)]
        return 2 * len(strays) < len(cells) and not any(map(NUMBER.fullmatch, strays))

    def holds_splits(self, column: int) -> bool:
        cells = {cell.lower() for cell in self.columns[column]}
        is_word = "dev" in cells and TRAIN not in map(split_named, cells)
        return not is_word and self.mostly(column, lambda cell: split_named(cell) is not None)

    def marks_a_split(self, column: int, title: re.Pattern[str] = SPLIT_FLAG) -> bool:
        has_title = bool(title.fullmatch(self.keys[column]))
        return has_title and self.holds_flags(column, lambda cell: as_mark(cell) is not None)

    def group_level(self, column: int) -> Level | None:
        """What the column identifies. None unless both its title and its cells suit identifiers."""
        title = group_title(self.sheet.title(column))
        if title is None or (not title.has_id_word and self.holds_flags(column)):
            return None
        if not title.may_be_a_kind:
            return title.level
        values = set(self.columns[column]) - {""}
        codes = [value for value in values if is_code(value)]
        return title.level if len(codes) >= MIN_GROUPS and 2 * len(codes) > len(values) else None

    def group_columns(self, columns: Iterable[int]) -> tuple[GroupColumn, ...]:
        levels = ((column, self.group_level(column)) for column in columns)
        return tuple(
            GroupColumn(n, self.name(n), level) for n, level in levels if level is not None
        )

    def name(self, column: int) -> Column:
        """The column as a key would give it: its title if that is unambiguous, or else its
        position.
        """
        title = self.sheet.title(column)
        is_clear = self._title_counts[title] == 1 and title.isprintable() and "$" not in title
        return title if title and is_clear else column

    def names(self, columns: Sequence[int]) -> list[Column]:
        return list(map(self.name, columns))

    def find(self, key: str, column: Column) -> int:
        file, titles = self.sheet.file, list(map(class_name, self.sheet.titles))
        error = (
            NoLabels if key in ("path_column", "label_column", "number_column") else MissingColumn
        )
        if isinstance(column, str):
            matches = [n for n, title in enumerate(titles) if title == class_name(column)]
            matches = matches or self.titled([title_key(column) or column])
            if len(matches) > 1:
                raise error(
                    f"{file} has {column!r} twice. Give a position: {key}={matches[0]}.",
                    suggests_key=True,
                )
            if matches:
                return matches[0]
        if str(column).isdecimal() and int(column) < self.width:
            return int(column)
        has = f"the columns {some_of(map(repr, titles), 12)}" if titles else "no header"
        raise error(
            f"{format_keys({key: column})} is no column of {file}, which has {has}. Positions go "
            f"from 0 to {self.width - 1}.{suggestion(str(column), titles)}",
            suggests_key=True,
        )


def find_column(sheet: Sheet, key: str, column: Column) -> int:
    """The position of the column that a key states."""
    return ColumnSample(sheet).find(key, column)


def possible_groups(sheet: Sheet) -> tuple[GroupColumn, ...]:
    """The columns that look like groups."""
    return ColumnSample(sheet).group_columns(range(len(sheet.titles)))
