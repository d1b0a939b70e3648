"""Reads labels from one column, whose cells hold a label, a list or separated labels."""

import functools
import re

from classifiers.data import limits
from classifiers.data.index.label_map import LabelMap
from classifiers.data.index.names import class_name
from classifiers.data.tables.cells import (
    NO_LABEL,
    ROUND_TITLES,
    Labels,
    RowLabels,
    as_flag,
    as_list,
    is_blank,
    title_key,
    without_brackets,
)
from classifiers.data.tables.sheet import Sheet
from classifiers.utils.files import cell_text

_NO_LIST = ("none", "<na>")  # as pandas has them. An image with no labels has `[]`
_BIT = re.compile(r"[01](\.0+)?|true|false", re.IGNORECASE)


class LabelCells:
    """Reads a row's labels. Equal cells share one tuple.

    Attributes:
        mapped_cells: the blank cells read so far that `label_map` has settled.
    """

    classes: Labels = ()

    def __init__(
        self, sheet: Sheet, column: int, separator: str | None, has_lists: bool, label_map: LabelMap
    ) -> None:
        self._file, self._column, self._label_map = sheet.file, column, label_map
        self._separator, self._has_lists = separator, has_lists
        # Kaggle's form for ImageNet: a class, and then a box.
        self._has_boxes = title_key(sheet.title(column)) == "predictionstring"
        self._are_vectors = has_lists and _are_vectors(sheet, column)
        # In a table of `suggest`, a blank is a skipped image, and a formula has an apostrophe.
        self._is_ours = tuple(sheet.titles) == ROUND_TITLES
        self._read = functools.cache(self._read_cell)
        self.mapped_cells: Labels = ()

    def read(self, cells: list[str]) -> RowLabels:
        return self._read(cells[self._column])

    def _read_cell(self, cell: str) -> RowLabels:
        cell = cell_text(cell) if self._is_ours else cell
        return RowLabels(*self._labels_and_fault(cell), cells=(cell,))

    def _labels_and_fault(self, cell: str) -> tuple[Labels | None, str]:
        check_cell_length(self._file, cell)
        name = class_name(cell)
        is_missing = is_blank(cell) or (self._has_lists and cell.lower() in _NO_LIST)
        if self._label_map.key_of(name) is not None:
            target = self._label_map.rename(name)
            if is_missing and target in (None, "[]"):
                self.mapped_cells += (name,)
                return None if target is None else (), ""
            return (name,), ""  # even if it has separators
        if is_missing:
            return None if self._has_lists or self._is_ours else (), ""
        if NO_LABEL.fullmatch(cell):
            return None, ""
        items = as_list(cell) if self._has_lists else None
        if items is None and self._has_lists and cell.startswith("["):
            return None, f"{cell!r} is not a whole list"
        if items is None:
            items = self._split(cell.partition(" ")[0] if self._has_boxes else cell)
        elif self._are_vectors:
            items = [str(n) for n, item in enumerate(items) if as_flag(item)]
        return tuple(sorted({class_name(item.strip()) for item in items} - {""})), ""

    def _split(self, text: str) -> list[str]:
        return without_brackets(text).split(self._separator) if self._separator else [text]


def check_cell_length(file: str, cell: str) -> None:
    if len(cell) > limits.MAX_CELL_LENGTH:
        raise limits.OverLimit(
            f"{file} has a path or label of more than {limits.MAX_CELL_LENGTH:,} characters, "
            f"which is the limit. It starts with {cell[:40]!r}. Mend or remove that row."
        )


def _are_vectors(sheet: Sheet, column: int) -> bool:
    """Whether the cells are multi-hot vectors, in which `[0, 1, 1]` marks the classes 1 and 2."""
    cells = {cells[column] for _, cells in sheet.lines if len(cells) > column}
    lists = [items for items in map(as_list, cells) if items is not None]
    lengths = set(map(len, lists))
    are_flags = all(_BIT.fullmatch(item) for items in lists for item in items)
    return len(lengths) == 1 and min(lengths) > 1 and are_flags
