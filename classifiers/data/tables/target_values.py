"""Turns the cells of a dataset's label columns into targets, and into a value for each image."""

import math
from collections import Counter
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import numpy as np

from classifiers.checkpoint import Target
from classifiers.data.index.ambiguity import Ambiguous
from classifiers.data.index.label_map import LabelMap, column_key
from classifiers.data.index.names import class_name
from classifiers.data.index.read_options import ReadOptions
from classifiers.data.tables.cells import (
    MAX_CHOICES,
    NO_LABEL,
    as_flag,
    is_blank,
    is_quoted_list,
    is_record,
    whole_numbers,
)
from classifiers.data.tables.column_kinds import are_flags
from classifiers.data.tables.flag_columns import FlagMeanings, LabelColumn, flag_fault
from classifiers.data.tables.numbers import NotNumbers, as_written, read_numbers
from classifiers.data.tables.separators import Verdict, find_separator
from classifiers.data.tables.table import Row, doubts_about_names
from classifiers.utils.errors import UserError


class TargetValues(NamedTuple):
    targets: list[Target]
    values: np.ndarray  # rows x targets: a class number, a 0 or 1, a number, or NaN for unknown
    source_labels: list[str]  # what the keys of `label_map` can match, apart from numbers


def read_targets(
    rows: Sequence[tuple[str, Row]],
    titles: Sequence[str],
    numbers: Collection[int],
    options: ReadOptions,
) -> TargetValues:
    """Reads the rows of all of a dataset's tables together, so that they agree on each column.

    Args:
        rows: each with the file that it is in.
        titles: one for each of a row's `cells`.
        numbers: the positions in `titles` of the number columns.
    """
    return _Reader(rows, titles, numbers, options).read()


class _Reader:
    def __init__(
        self,
        rows: Sequence[tuple[str, Row]],
        titles: Sequence[str],
        numbers: Collection[int],
        options: ReadOptions,
    ) -> None:
        self.rows, self.numbers, self.options = rows, numbers, options
        self.label_map = options.label_map or LabelMap()
        self.cells = list(zip(*(row.cells for _, row in rows)))
        self.columns = [
            LabelColumn(title, Counter(cells), {}) for title, cells in zip(titles, self.cells)
        ]
        self.matched: set[str] = set()

    def read(self) -> TargetValues:
        others = [n for n in range(len(self.columns)) if n not in self.numbers]
        if self.label_map:
            self._apply_label_map(others)
        flags = [n for n in others if are_flags(self.columns[n].counts, self.columns[n].renamed)]
        meanings = FlagMeanings(self.rows[0][0], self._in_labelled_rows(flags), self.label_map)
        for doubt in meanings.doubts:
            raise doubt
        targets, values = [], np.empty((len(self.rows), len(self.columns)))
        for n, column in enumerate(self.columns):
            if n in self.numbers:
                target, value_of = Target(column.title, "regression"), self._read_numbers(n)
            elif n in flags:
                target, value_of = (
                    Target(column.title, "multi_label"),
                    self._read_flags(n, meanings),
                )
            else:
                target, value_of = self._read_classes(n)
            targets.append(target)
            values[:, n] = [value_of.get(cell, math.nan) for cell in self.cells[n]]
        labels = {class_name(cell) for n in others for cell in self.columns[n].counts}
        return TargetValues(targets, values, sorted(labels | self.matched))

    def _place(self, n: int, cell: str) -> str:
        file, row = self.rows[self.cells[n].index(cell)]
        return f"{file}, line {row.line}"

    def _where(self, n: int, cell: str) -> str:
        return f"{self._place(n, cell)}: {cell[:100]!r} in the column {self.columns[n].title!r}"

    def _choice(self, n: int, entries: dict[str, str | None]) -> dict[str, Any]:
        """Further entries of `label_map`, which apply only to the column `n`."""
        title = self.columns[n].title
        return self.label_map.choice({column_key(title, c): name for c, name in entries.items()})

    def _in_labelled_rows(self, positions: list[int]) -> list[LabelColumn]:
        """The blanks of an unlabelled row do not show how the table says "no"."""
        labelled = [row.cells for _, row in self.rows if not all(map(is_blank, row.cells))]
        return [
            self.columns[n]._replace(counts=Counter(cells[n] for cells in labelled))
            for n in positions
        ]

    def _apply_label_map(self, others: list[int]) -> None:
        """Fills in `renamed`. An entry that names no column is not let loose on all of them."""
        label_map = self.label_map
        keys = {
            n: {label_map.key_of(class_name(cell)) for cell in self.columns[n].counts}
            for n in others
        }
        classes = [n for n in others if not are_flags(self.columns[n].counts, {})]
        of_classes = set().union(*(keys[n] for n in classes))
        of_others = set().union(*keys.values())
        for n, column in enumerate(self.columns):
            for cell in column.counts:
                if (key := label_map.key_in(column.title, class_name(cell))) is None:
                    continue
                name, plain_key = label_map[key], label_map.key_of(class_name(cell))
                if key != plain_key or n in classes:
                    applies = True
                elif n in others:  # `0: healthy` is meant for a column of classes, if one has a 0
                    applies = name is None or as_flag(name) is not None or key not in of_classes
                else:
                    applies = not others or self._is_for_number(n, cell, key, key in of_others)
                if applies:
                    column.renamed[cell] = name
                    self.matched |= {key} if plain_key is None else {key, plain_key}

    def _is_for_number(self, n: int, cell: str, key: str, matches_others: bool) -> bool:
        """Whether an entry that names no column is meant for a number that stands beside labels."""
        name = self.label_map[key]
        if as_written(cell) is None or (name is None and not matches_others):
            return True
        if name is not None and matches_others:
            return False
        raise Ambiguous(
            f"{self._where(n, cell)} matches an entry of label_map, which may be meant only for "
            "the columns that hold no numbers.",
            [self._choice(n, {key: key}), self._choice(n, {key: name})],
        )

    def _texts(self, n: int) -> dict[str, str]:
        """Each cell's text after `label_map`, without the cells that it makes unknown."""
        column = self.columns[n]
        texts = {cell: column.renamed.get(cell, cell) for cell in column.counts}
        return {cell: text for cell, text in texts.items() if text is not None}

    def _read_numbers(self, n: int) -> dict[str, float]:
        column = self.columns[n]
        cells = [cell for cell in column.counts if cell not in column.renamed]
        try:
            values = read_numbers(cells, self.options.decimal_mark, lambda c: self._where(n, c))
        except NotNumbers as error:
            count = sum(column.counts[cell] for cell in error.cells)
            is_rare = len(error.cells) <= MAX_CHOICES and 2 * count < len(self.rows)
            raise Ambiguous(
                f"{self._where(n, error.cells[0])} {error}. Cells like that: {count:,}. Mend "
                "them, or leave them blank if their values are unknown.",
                [self._choice(n, dict.fromkeys(error.cells))] if is_rare else [],
            ) from None
        for cell, name in column.renamed.items():
            if name is not None:
                try:
                    values[cell] = read_numbers([name], ".", str)[name]
                except (NotNumbers, KeyError):
                    raise UserError(
                        f"{self._where(n, cell)} is turned into {name!r} by label_map, but must be "
                        "a number or null."
                    ) from None
        return values

    def _read_flags(self, n: int, meanings: FlagMeanings) -> dict[str, float]:
        column, values = self.columns[n], {}
        for cell in column.counts:
            if (value := meanings.value(column, cell)) is None:
                raise Ambiguous(
                    f"{self._place(n, cell)}: {flag_fault(column, cell)}, unless it has classes.",
                    [self._choice(n, {cell: None}), self._choice(n, {cell: cell})],
                )
            values[cell] = value
        return values

    def _read_classes(self, n: int) -> tuple[Target, dict[str, float]]:
        column = self.columns[n]
        names = {
            cell: class_name(text)
            for cell, text in self._texts(n).items()
            if cell in column.renamed or not NO_LABEL.fullmatch(text)
        }
        unsettled = [cell for cell in names if cell not in column.renamed]
        self._require_one_label(n, unsettled)
        digits = whole_numbers(set(names.values()))
        names = {cell: digits.get(name, name) for cell, name in names.items()}
        counts: Counter[str] = Counter()
        for cell, name in names.items():
            counts[name] += column.counts[cell]
        cell_of = {names[cell]: cell for cell in reversed(unsettled)}
        open_names = list(dict.fromkeys(names[cell] for cell in unsettled))
        for doubt in doubts_about_names(open_names, counts):
            raise Ambiguous(
                f"{self._where(n, cell_of[doubt.names[0]])} may "
                + (
                    f"be the same class as {doubt.names[1]!r}."
                    if len(doubt.names) > 1
                    else "mean that the label is unknown, or be the name of a class."
                ),
                [self._choice(n, entries) for entries in doubt.maps],
            )
        number = {name: float(index) for index, name in enumerate(sorted(counts))}
        target = Target(column.title, "single_label", tuple(number))
        return target, {cell: number[name] for cell, name in names.items()}

    def _require_one_label(self, n: int, cells: list[str]) -> None:
        if self.options.multi_label is False:
            return
        several = [cell for cell in cells if is_quoted_list(cell) or is_record(cell)]
        if (found := find_separator(set(cells))) and found.verdict is Verdict.SEVERAL:
            several += [cell for cell in cells if found.mark in cell]
        if several:
            raise Ambiguous(
                f"{self._where(n, several[0])} seems to be several labels, but beside other "
                "outputs a cell holds only one. Give each of those labels a 0/1 column.",
                [{"multi_label": False}],
            )
