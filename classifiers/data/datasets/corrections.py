"""Applies a CSV of `path,label` that relabels or leaves out images, without changing the data."""

import csv
import dataclasses
import os
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from classifiers.data import limits
from classifiers.data.datasets.target_corrections import changes_in, values_cell
from classifiers.data.index.catalog import LEFT_OUT, Catalog, name_draw
from classifiers.data.index.label_map import column_key
from classifiers.data.index.names import class_name
from classifiers.data.storage.kinds import storage_at
from classifiers.data.storage.pack_paths import name_in_source
from classifiers.data.tables.cells import (
    LABEL_TITLES,
    PATH_TITLES,
    is_header,
    is_image_name,
    title_key,
)
from classifiers.data.tables.table_text import TableText
from classifiers.utils.csv_rows import csv_rows
from classifiers.utils.errors import UserError, require, some_of, suggestion
from classifiers.utils.files import cell_text
from classifiers.utils.urls import is_url

SEPARATOR = ";"  # between several labels. On its own it means that the image has no label


class Correction(NamedTuple):
    path: str
    label: str  # empty to leave the image out
    line: int = 0
    # These are columns of suspects.csv. They count only in a dataset that has targets.
    output: str = ""  # the one column that `label` is for
    unknown: str = ""  # the 0/1 labels that are not known


class Corrections:
    """The rows of a corrections file, or the corrections that a checkpoint records.

    An instance can be put in a config in place of the file's path.
    """

    def __init__(self, rows: Iterable[Correction], file: str | None = None) -> None:
        self.rows, self.file = list(rows), file

    def where(self, row: Correction) -> str:
        """Says where `row` came from, for an error message."""
        return f"{self.file}, line {row.line}" if self.file else "The checkpoint's corrections"


def read_corrections(source: str | os.PathLike[str] | Corrections) -> Corrections:
    """Reads a corrections file. Corrections that were already read are returned as they are."""
    if isinstance(source, Corrections):
        return source
    file = os.path.abspath(os.path.expanduser(source))
    try:
        storage = storage_at(file)
        storage.file_size(file)  # refuses a pipe, which would wait for a writer
        text = TableText(storage, file)
        advice = "To relabel that many images, give the dataset a new table of labels."
        limits.check_limit(text.num_lines, limits.MAX_CORRECTIONS, file, "corrections", advice)
        return Corrections(_parse(text, file), file)
    except csv.Error as error:
        raise UserError(f"{file} is not a table: {error}. Is a quote left open?") from error
    except OSError as error:
        reason = error.strerror or error
        raise UserError(f"Cannot read corrections={file}: {reason}.") from error


def _parse(text: TableText, file: str) -> Iterator[Correction]:
    """Yields the corrections. Other columns are ignored, so suspects.csv can be pasted in whole."""
    lines = text.start[:10_000].splitlines()
    marks = (mark for line in lines for mark in ",;\t" if is_header(line.split(mark)))
    # Parse strictly, because an unclosed quote would swallow the rows after it.
    rows = csv_rows(text.lines(newline=""), next(marks, ","), is_strict=True)
    columns, keys = [0, 1], list[str]()
    for number, cells in rows:
        if is_header(cells):
            keys = list(map(title_key, cells))
            columns = [
                next(keys.index(title) for title in titles if title in keys)
                for titles in (PATH_TITLES, LABEL_TITLES)
            ]
        elif "".join(cells).strip() and not _is_remark(cells):
            require(
                len(cells) > max(columns),
                f"{file}, line {number}: corrections are rows of path,label. To leave an "
                "image out, end its row with the comma.",
            )
            path, label = (cell_text(cells[column]) for column in columns)
            named = dict(zip(keys, map(cell_text, cells)))
            yield Correction(path, label, number, named.get("output", ""), named.get("unknown", ""))


def _is_remark(cells: list[str]) -> bool:
    return cells[0].startswith(("# ", "sep=")) and not is_image_name(cells[0])


def find_rows(catalog: Catalog, paths: Iterable[str]) -> dict[str, list[int]]:
    """Maps each of `paths` that names an image to its rows in the catalog.

    There can be several rows, because a table may list an image twice.
    """
    url = f"{catalog.base}/" if is_url(catalog.base) else ""  # `normpath` would break a URL
    normalised = {
        path: class_name(os.path.normpath(os.path.expanduser(path.removeprefix(url))))
        for path in paths
    }
    base = class_name(catalog.base)
    names = {}
    for path, spelling in normalised.items():
        full = os.path.normpath(os.path.join(base, spelling))
        names[path] = {os.path.relpath(full, base), full}
        if catalog.source_digest:
            names[path] |= {spelling, class_name(name_in_source(catalog, path) or spelling)}
    draws = [name_draw(name) for candidates in names.values() for name in candidates]
    rows = defaultdict(list)
    # A pack from another machine has renamed the images outside its source's folder. It still has
    # the hash of each original name, and the last part of it.
    originals = {
        (name_draw(name), os.path.basename(name)): name
        for candidates in (names.values() if catalog.source_digest else ())
        for name in candidates
    }
    for row in np.flatnonzero(np.isin(catalog.draws, np.array(draws, np.uint32))).tolist():
        name = class_name(os.fsdecode(catalog.name(row)))
        rows[originals.get((catalog.draws.item(row), os.path.basename(name)), name)].append(row)
    rows_by_path = {
        path: [row for name in candidates for row in rows[name]]
        for path, candidates in names.items()
    }
    if missing := {
        path: normalised[path].strip().replace("\\", "/")
        for path in rows_by_path
        if not rows_by_path[path]
    }:
        rows_by_path |= _search(catalog, missing)
    return {path: candidates for path, candidates in rows_by_path.items() if candidates}


def _search(catalog: Catalog, normalised: dict[str, str]) -> dict[str, list[int]]:
    """Scans the catalog for paths that go through a symbolic link or lack their first folders."""
    candidates: dict[str, list[int]] = {os.path.basename(path): [] for path in normalised.values()}
    for row in range(len(catalog)):
        name = class_name(os.fsdecode(catalog.name(row).rpartition(b"/")[2]))
        candidates.get(name, []).append(row)

    def is_meant(row: int, path: str) -> bool:
        image_path = catalog.path(row)
        if not os.path.isabs(path):
            return class_name(image_path).endswith(f"/{path}")
        return (
            len({class_name(os.path.realpath(os.path.dirname(p))) for p in (image_path, path)}) == 1
        )

    rows_by_path = {}
    for path, spelling in normalised.items():
        rows = [row for row in candidates[os.path.basename(spelling)] if is_meant(row, spelling)]
        rows_by_path[path] = rows if len(set(map(catalog.path, rows))) == 1 else []
    return rows_by_path


def apply_corrections(catalog: Catalog, corrections: Corrections) -> Catalog:
    """Returns a copy of the catalog with `corrected` set, on top of a pack's own corrections.

    Raises:
        UserError: if a row names no image or an unknown class, or contradicts another row.
    """
    if not corrections.rows:
        return catalog
    rows_by_path = find_rows(catalog, (row.path for row in corrections.rows))
    if unmatched := [row for row in corrections.rows if row.path not in rows_by_path]:
        others = f" Nor do those of lines {some_of(row.line for row in unmatched[1:])}."
        raise UserError(
            f"{corrections.where(unmatched[0])}: {unmatched[0].path!r} does not name one image of "
            f"{catalog.base}.{others if unmatched[1:] else ''} Paths in corrections are absolute, "
            "or start from that folder."
        )
    if catalog.targets:
        return _with_corrected_values(catalog, corrections, rows_by_path)
    classes = {name: number for number, name in enumerate(catalog.classes)}
    most_parts = 1 + max((name.count(SEPARATOR) for name in classes), default=0)
    sets = None if catalog.label_sets is None else list(catalog.label_sets)
    set_numbers = {tuple(label_set): number for number, label_set in enumerate(sets or ())}
    labels = catalog.final_labels.copy()
    first_for_row: dict[int, Correction] = {}
    for correction in corrections.rows:
        where, rows, label = corrections.where(correction), rows_by_path[correction.path], LEFT_OUT
        if (cell := class_name(correction.label)).strip():
            if sets is None:
                label = _class_number(cell, classes, where)
            else:
                names = _names(cell, classes, most_parts)
                label_set = sorted({_class_number(n, classes, where) for n in names})
                if (label := set_numbers.setdefault(tuple(label_set), len(sets))) == len(sets):
                    sets.append(label_set)
            require(
                (catalog.final_labels[rows] != LEFT_OUT).all(),
                f"{where}: {correction.path} was left out of this pack. Pack its source again.",
            )
        earlier = first_for_row.setdefault(rows[0], correction)
        require(
            earlier is correction or labels[rows[0]] == label,
            f"{where}: {correction.path} has another correction on line {earlier.line}. Keep one.",
        )
        labels[rows] = label
    return dataclasses.replace(catalog, corrected=labels, label_sets=sets)


def _with_corrected_values(
    catalog: Catalog, corrections: Corrections, rows_by_path: dict[str, list[int]]
) -> Catalog:
    """An image may have several corrections, if each is for other columns."""
    labels, values = catalog.final_labels.copy(), list(catalog.values)
    label_of = {row.tobytes(): label for label, row in enumerate(values)}
    changed: dict[tuple[int, int], tuple[str, Correction]] = {}  # by row and target
    for correction in corrections.rows:
        where, rows = corrections.where(correction), rows_by_path[correction.path]
        before = catalog.values[catalog.final_labels[rows[0]]]
        changes = dict.fromkeys(range(len(before)), np.nan)  # which leaves the image out
        if cell := _values_cell_of(correction):
            require(
                (catalog.final_labels[rows] != LEFT_OUT).all(),
                f"{where}: {correction.path} was left out of this pack. Pack its source again.",
            )
            changes = changes_in(catalog, cell, before, where)
        for target, value in changes.items():
            earlier_value, earlier = changed.setdefault(
                (rows[0], target), (repr(value), correction)
            )
            require(
                earlier_value == repr(value),
                f"{where}: {correction.path} has another correction on line {earlier.line}. Keep "
                "one.",
            )
        label = labels[rows[0]]
        new = np.full(len(before), np.nan) if label == LEFT_OUT else values[label].copy()
        new[list(changes)] = np.array(list(changes.values())) + 0.0  # which turns -0.0 into 0.0
        if np.isnan(new).all():
            labels[rows] = LEFT_OUT
        else:
            labels[rows] = label = label_of.setdefault(new.tobytes(), len(values))
            values += [new] if label == len(values) else []
    return dataclasses.replace(catalog, corrected=labels, values=np.array(values))


def _values_cell_of(correction: Correction) -> str:
    """Folds a row's `output` and `unknown` into its label."""
    cell = class_name(correction.label).strip()
    if correction.output:
        return column_key(class_name(correction.output), cell)
    unknown = filter(None, map(str.strip, class_name(correction.unknown).split(SEPARATOR)))
    # A label that the row lists is known, even if it still stands under `unknown`.
    listed = set(map(str.strip, cell.split(SEPARATOR)))
    blanks = [column_key(name, "") for name in unknown if name not in listed]
    return SEPARATOR.join([cell, *blanks]) if cell else ""


def _names(cell: str, classes: dict[str, int], most_parts: int) -> Iterator[str]:
    """Splits a cell into labels. A class name may itself contain the separator.

    `most_parts` is the largest number of separated parts in any class name.
    """
    parts, start = cell.split(SEPARATOR), 0
    while start < len(parts):
        ends = range(min(len(parts), start + most_parts), start + 1, -1)
        end = next((end for end in ends if SEPARATOR.join(parts[start:end]) in classes), start + 1)
        name, start = SEPARATOR.join(parts[start:end]), end
        if name.strip():
            yield name


def _class_number(name: str, classes: dict[str, int], where: str) -> int:
    number = classes.get(name, classes.get(name.strip()))
    if number is None:
        raise UserError(
            f"{where}: {name!r} is not a class of the dataset, and corrections choose among those "
            f"({some_of(classes)}).{suggestion(name, classes)}"
        )
    return number


def label_cell(catalog: Catalog, label: int) -> str:
    """Returns one of the catalog's labels as it is written in a corrections file."""
    if catalog.targets and label != LEFT_OUT:
        return values_cell(catalog, label)
    return "" if label == LEFT_OUT else SEPARATOR.join(catalog.class_names(label)) or SEPARATOR


def corrections_in(catalog: Catalog) -> list[Correction]:
    """Returns the corrections that reproduce `catalog.corrected`, wherever the dataset is."""
    if not len(catalog.corrected):
        return []
    cells = {
        os.fsdecode(catalog.name(row)): label_cell(catalog, catalog.corrected.item(row))
        for row in np.flatnonzero(catalog.corrected != catalog.labels).tolist()
    }
    return [Correction(*item) for item in cells.items()]
