"""Finds out whether a table has numbers or several outputs, and collects the cells of those."""

import functools
from collections import Counter
from collections.abc import Iterator

from classifiers.data.index.ambiguity import Ambiguous
from classifiers.data.index.label_map import LabelMap, column_key
from classifiers.data.index.read_options import ReadOptions
from classifiers.data.tables.cells import Labels, RowLabels, as_flag, is_blank
from classifiers.data.tables.column_kinds import Numbers, are_flags, holds_numbers
from classifiers.data.tables.column_sample import ColumnSample
from classifiers.data.tables.flag_columns import cells_of_images, column_titles
from classifiers.data.tables.label_cells import check_cell_length
from classifiers.data.tables.sheet import Sheet


def find_numbers(
    sample: ColumnSample, labels: tuple[int, ...], options: ReadOptions, doubts: list[Ambiguous]
) -> tuple[int, ...]:
    """Returns the columns among `labels` that hold numbers, although no key says so."""
    if options.number_column is False or options.says_several:
        return ()
    candidates = [n for n in labels if not sample.holds_flags(n)]
    verdicts = {n: holds_numbers(sample, n, options.label_map) for n in candidates}
    if options.label_column is None:
        doubts += _doubts(sample, [n for n in candidates if verdicts[n] is Numbers.PERHAPS])
    return tuple(n for n in candidates if verdicts[n] is Numbers.YES)


def _doubts(sample: ColumnSample, columns: list[int]) -> Iterator[Ambiguous]:
    for name in sample.names(columns):
        yield Ambiguous(
            f"{sample.sheet.file}: the column {name!r} may hold numbers to predict, or the names "
            "of classes.",
            [{"number_column": name}, {"label_column": name}],
        )


def are_all_flags(sheet: Sheet, path: int, positions: tuple[int, ...], label_map: LabelMap) -> bool:
    """Whether each column of a stated list holds yes/no values."""
    titles = column_titles(sheet, positions)
    title_keys = label_map.matching(titles)
    for title, cells in zip(titles, zip(*cells_of_images(sheet, path, positions))):
        counts = Counter(cells)
        keys = {cell: label_map.key_in(title, cell) for cell in counts}
        renamed = {c: label_map[k] for c, k in keys.items() if not (k is None or k in title_keys)}
        is_dropped = label_map.rename(title) is None and any(map(as_flag, cells))
        if not (is_dropped or are_flags(counts, renamed)):
            return False
    return True


class TargetCells:
    """Collects a row's cells. Their meaning depends on all the tables of a dataset, so
    `target_values.py` decides it later. Until then, the labels serve only to compare tables.
    """

    classes: Labels = ()
    mapped_cells: Labels = ()

    def __init__(self, sheet: Sheet, positions: tuple[int, ...]) -> None:
        self._file, self._positions = sheet.file, positions
        self._titles = column_titles(sheet, positions)
        self._read = functools.cache(self._read_cells)

    def read(self, cells: list[str]) -> RowLabels:
        return self._read(tuple([cells[n] for n in self._positions]))

    def _read_cells(self, cells: tuple[str, ...]) -> RowLabels:
        check_cell_length(self._file, max(cells, key=len))
        labels = tuple(
            column_key(title, cell) if len(cells) > 1 else cell
            for title, cell in zip(self._titles, cells)
            if not is_blank(cell)
        )
        return RowLabels(labels, cells=cells)
