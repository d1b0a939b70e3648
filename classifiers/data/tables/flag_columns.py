"""Reads labels from yes/no columns, each of which is a class."""

import functools
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from classifiers.data.index.ambiguity import Ambiguous
from classifiers.data.index.label_map import LabelMap, column_key
from classifiers.data.index.names import class_name
from classifiers.data.tables.cells import (
    Labels,
    NoLabels,
    RowLabels,
    as_flag,
    is_blank,
    is_image_name,
    is_minus_one,
    is_sign_or_flag,
    is_unknown,
)
from classifiers.data.tables.other_columns import ENOUGH_ROWS
from classifiers.data.tables.sheet import Sheet
from classifiers.utils.errors import some_of


class LabelColumn(NamedTuple):
    """A column's title, how many rows have each cell, and the cells that `label_map` replaces."""

    title: str
    counts: Counter[str]
    renamed: dict[str, str | None]


class FlagMeanings:
    """Decides what each value means in a table's yes/no columns.

    Beside 1, a table may have one way of saying "no": 0, -1 as in CelebA, or a blank. If it has
    several, as CheXpert does, then a blank is unknown, and `label_map` must say what -1 means.

    Attributes:
        doubts: to be raised if the table is used.
    """

    def __init__(self, file: str, columns: Sequence[LabelColumn], label_map: LabelMap) -> None:
        cells = {cell for column in columns for cell in column.counts}
        names = {name for column in columns for name in column.renamed.values() if name}
        has_zero, has_blank = any(map(_is_zero, cells)), any(map(is_blank, cells))
        has_no = has_zero or any(map(_is_zero, names)) or any(map(is_minus_one, cells))
        self._blank = math.nan if has_no else 0.0
        self.doubts: list[Ambiguous] = []
        unmapped = {cell for each in columns for cell in each.counts if cell not in each.renamed}
        if (has_zero or has_blank) and any(map(is_minus_one, unmapped)):
            cause = f'{file} has -1 in its 0/1 columns. It may mean "unknown", "no" or "yes".'
            choices = (label_map.choice({"-1": meaning}) for meaning in (None, "0", "1"))
            self.doubts.append(Ambiguous(cause, choices))
        elif never_no := [column for column in columns if has_no and self._is_never_no(column)]:
            cause = (
                f"{file} has only 1s and blanks in {some_of(repr(c.title) for c in never_no)}. A "
                'blank may mean "no" there. If it is unknown, no image shows what "no" looks like.'
            )
            keys = [column_key(c.title, cell) for c in never_no for cell in _open_blanks(c)]
            choices = (label_map.choice(dict.fromkeys(keys, meaning)) for meaning in ("0", None))
            self.doubts.append(Ambiguous(cause, choices))

    def value(self, column: LabelColumn, cell: str) -> float | None:
        """Returns 1, 0, NaN for unknown, or None for a cell that does not belong there."""
        if cell in column.renamed:
            if (name := column.renamed[cell]) is None:
                return math.nan
            return None if (flag := as_flag(name)) is None else float(flag)
        if is_unknown(cell):
            return self._blank if is_blank(cell) else math.nan
        return float(bool(as_flag(cell))) if is_sign_or_flag(cell) else None

    def _is_never_no(self, column: LabelColumn) -> bool:
        counts = [(self.value(column, cell), count) for cell, count in column.counts.items()]
        has_evidence = sum(count for value, count in counts if value == 1) >= ENOUGH_ROWS
        return has_evidence and all(v != 0 for v, _ in counts) and bool(_open_blanks(column))


class FlagColumns:
    """Reads a row's labels from a table whose label columns all hold yes or no.

    Attributes:
        classes: the titles of the columns.
        mapped_cells: the values that `label_map` replaces.
        doubts: to be raised if the table is used.
    """

    def __init__(
        self, sheet: Sheet, path: int, positions: tuple[int, ...], label_map: LabelMap
    ) -> None:
        self._positions, self._label_map = positions, label_map
        self.classes = column_titles(sheet, positions)
        self._title_keys = label_map.matching(self.classes)
        self._read = functools.cache(self._read_flags)
        # A column that `label_map` drops may hold anything.
        self._is_kept = [label_map.rename(name) is not None for name in self.classes]
        self._kept = [n for n, is_kept in enumerate(self._is_kept) if is_kept]

        rows = Counter(cells_of_images(sheet, path, positions))
        self._columns = [LabelColumn(title, Counter(), {}) for title in self.classes]
        mapped: set[str] = set()
        for column, cells in zip(self._columns, zip(*rows) if label_map else ()):
            for cell in set(cells):
                if (key := self._key_of(column.title, cell)) is not None:
                    column.renamed[cell] = label_map[key]
                    mapped |= {cell} if key == label_map.key_of(cell) else {cell, key}
        self.mapped_cells: Labels = tuple(sorted(mapped))
        self._count_cells(rows)
        meanings = FlagMeanings(sheet.file, [self._columns[n] for n in self._kept], label_map)
        self._values = [
            functools.cache(functools.partial(meanings.value, c)) for c in self._columns
        ]
        self.doubts = meanings.doubts

    def read(self, cells: list[str]) -> RowLabels:
        return self._read(tuple([cells[n] for n in self._positions]))

    def _key_of(self, title: str, cell: str) -> str | None:
        """A key that matches a column's title renames that column instead."""
        key = self._label_map.key_in(title, cell)
        return None if key in self._title_keys else key

    def _count_cells(self, rows: Counter[tuple[str, ...]]) -> None:
        """Leaves out unlabelled rows, and those with a stray value, which is reported later."""
        fits = functools.cache(lambda cell: is_sign_or_flag(cell) or is_unknown(cell))
        columns = [self._columns[n] for n in self._kept]
        usable = []
        for row, count in rows.items():
            cells = [row[n] for n in self._kept]
            are_flags = all(map(fits, set(cells))) or all(
                fits(cell) or cell in column.renamed for cell, column in zip(cells, columns)
            )
            if are_flags and not all(map(is_blank, cells)):
                usable += [cells] * min(count, ENOUGH_ROWS)
        for column, column_cells in zip(columns, zip(*usable)):
            column.counts.update(column_cells)

    def _read_flags(self, cells: tuple[str, ...]) -> RowLabels:
        if all(is_blank(c) and not each.renamed.get(c) for c, each in zip(cells, self._columns)):
            return RowLabels(None, cells=cells)
        labels, unknown = [], []
        for n, cell in enumerate(cells):
            if (value := self._values[n](cell)) == 1:
                labels.append(self.classes[n])
            elif not self._is_kept[n]:
                continue
            elif value is None:
                return RowLabels(None, flag_fault(self._columns[n], cell), cells)
            elif value != 0:
                unknown.append(self.classes[n])
        if unknown and len(unknown) == len(self._kept):
            return RowLabels(None, cells=cells)
        return RowLabels(tuple(sorted(labels)), "", cells, tuple(unknown))


def flag_fault(column: LabelColumn, cell: str) -> str:
    """Says what is wrong with a cell that has no meaning in a yes/no column."""
    if (name := column.renamed.get(cell)) is not None:
        return f"label_map turns {cell!r} in the column {column.title!r} into {name!r}, not 0 or 1"
    return f"the column {column.title!r} holds {cell!r}, but must hold 0 or 1"


def column_titles(sheet: Sheet, positions: Sequence[int]) -> Labels:
    """A column with no title goes by its position."""
    titles = tuple(class_name(sheet.title(n) or str(n)) for n in positions)
    for twice in (name for name, count in Counter(titles).items() if count > 1):
        raise NoLabels(f"{sheet.file} has two columns titled {twice!r}. Rename one.")
    return titles


def cells_of_images(sheet: Sheet, path: int, positions: Sequence[int]) -> Iterator[tuple[str, ...]]:
    """Each row's cells at `positions`, without remarks and totals where those can be told."""
    width = 1 + max(path, *positions)
    rows = [
        cells + [""] * (width - len(cells)) if len(cells) < width else cells
        for _, cells in sheet.lines
    ]
    images = [cells for cells in rows if is_image_name(cells[path])]
    for cells in images if 2 * len(images) > len(rows) else rows:
        yield tuple([cells[n] for n in positions])


def _open_blanks(column: LabelColumn) -> list[str]:
    return sorted(cell for cell in column.counts if is_blank(cell) and cell not in column.renamed)


def _is_zero(cell: str) -> bool:
    return as_flag(cell) is False
