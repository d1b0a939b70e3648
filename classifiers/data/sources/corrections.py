"""A CSV of `path,label` that relabels images or leaves them out, and never touches the data."""

import codecs
import csv
import dataclasses
import io
import os
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from classifiers.data.labels import class_name
from classifiers.data.sources.catalog import LEFT_OUT, Catalog, name_draw
from classifiers.data.sources.cells import (
    LABEL_TITLES,
    PATH_TITLES,
    is_header,
    is_image_name,
    title_key,
)
from classifiers.data.sources.store import is_url
from classifiers.errors import UserError, require, some_of, suggestion
from classifiers.files import cell_text

SEPARATOR = ";"  # of several labels. Alone, it means none of them


class Correction(NamedTuple):
    path: str
    label: str  # empty to leave the image out
    line: int = 0


class Corrections:
    """The rows of a file, or those that a checkpoint records. A config can hold it as it is."""

    def __init__(self, rows: Iterable[Correction], file: str | None = None) -> None:
        self.rows, self.file = list(rows), file

    def where(self, row: Correction) -> str:
        return f"{self.file}, line {row.line}" if self.file else "The checkpoint's corrections"


def read_corrections(source: str | os.PathLike[str] | Corrections) -> Corrections:
    if isinstance(source, Corrections):
        return source
    file = os.path.abspath(os.path.expanduser(source))
    try:
        data = Path(file).read_bytes()
        is_wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        text = data.decode("utf-16" if is_wide else "utf-8-sig", "surrogateescape")
        return Corrections(_parse(text, file), file)
    except csv.Error as error:
        raise UserError(f"{file} is not a table: {error}. Is a quote left open?") from error
    except (OSError, UnicodeError) as error:
        reason = getattr(error, "strerror", None) or error
        raise UserError(f"Cannot read corrections={file}: {reason}.") from error


def _parse(text: str, file: str) -> Iterator[Correction]:
    """Further columns are ignored, so that rows of suspects.csv can be pasted, header and all."""
    lines = text[:10_000].splitlines()
    marks = (mark for line in lines for mark in ",;\t" if is_header(line.split(mark)))
    # Strictly, since a quote left open would swallow the rows after it.
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=next(marks, ","), strict=True)
    columns = [0, 1]
    for cells in reader:
        if is_header(cells):
            keys = list(map(title_key, cells))
            columns = [
                next(keys.index(title) for title in titles if title in keys)
                for titles in (PATH_TITLES, LABEL_TITLES)
            ]
        elif "".join(cells).strip() and not _is_remark(cells):
            require(
                len(cells) > max(columns),
                f"{file}, line {reader.line_num}: corrections are rows of path,label. To leave an "
                "image out, end its row with the comma.",
            )
            path, label = (cell_text(cells[column]) for column in columns)
            yield Correction(path, label, reader.line_num)


def _is_remark(cells: list[str]) -> bool:
    return cells[0].startswith(("# ", "sep=")) and not is_image_name(cells[0])


def find_rows(catalog: Catalog, paths: Iterable[str]) -> dict[str, list[int]]:
    """The rows of each path that names an image. A table may list one image twice."""
    url = f"{catalog.base}/" if is_url(catalog.base) else ""  # which `normpath` would spoil
    spelt = {
        path: class_name(os.path.normpath(os.path.expanduser(path.removeprefix(url))))
        for path in paths
    }
    base = class_name(catalog.base)
    names = {}
    for path, spelling in spelt.items():
        full = os.path.normpath(os.path.join(base, spelling))
        names[path] = {os.path.relpath(full, base), full}
    draws = [name_draw(name) for own in names.values() for name in own]
    rows = defaultdict(list)
    for row in np.flatnonzero(np.isin(catalog.draws, np.array(draws, np.uint32))).tolist():
        rows[class_name(os.fsdecode(catalog.name(row)))].append(row)
    found = {path: [row for name in own for row in rows[name]] for path, own in names.items()}
    if missing := {
        path: spelt[path].strip().replace("\\", "/") for path in found if not found[path]
    }:
        found |= _search(catalog, missing)
    return {path: own for path, own in found.items() if own}


def _search(catalog: Catalog, spelt: dict[str, str]) -> dict[str, list[int]]:
    """The slow way, for a path that goes through a link or is only the end of one."""
    candidates: dict[str, list[int]] = {os.path.basename(path): [] for path in spelt.values()}
    for row in range(len(catalog)):
        name = class_name(os.fsdecode(catalog.name(row).rpartition(b"/")[2]))
        candidates.get(name, []).append(row)

    def is_meant(row: int, path: str) -> bool:
        own = catalog.path(row)
        if not os.path.isabs(path):
            return class_name(own).endswith(f"/{path}")
        return len({class_name(os.path.realpath(os.path.dirname(p))) for p in (own, path)}) == 1

    found = {}
    for path, spelling in spelt.items():
        rows = [row for row in candidates[os.path.basename(spelling)] if is_meant(row, spelling)]
        found[path] = rows if len(set(map(catalog.path, rows))) == 1 else []
    return found


def apply_corrections(catalog: Catalog, corrections: Corrections) -> Catalog:
    """A copy with `corrected` set, on top of the corrections that a pack may carry."""
    if not corrections.rows:
        return catalog
    found = find_rows(catalog, (row.path for row in corrections.rows))
    if lost := [row for row in corrections.rows if row.path not in found]:
        others = f" Nor do those of lines {some_of(row.line for row in lost[1:])}."
        raise UserError(
            f"{corrections.where(lost[0])}: {lost[0].path!r} does not name one image of "
            f"{catalog.base}.{others if lost[1:] else ''} Paths in corrections are absolute, or "
            "start from that folder."
        )
    classes = {name: number for number, name in enumerate(catalog.classes)}
    sets = None if catalog.label_sets is None else list(catalog.label_sets)
    set_numbers = {tuple(own): number for number, own in enumerate(sets or ())}
    labels = catalog.final_labels.copy()
    settled: dict[int, Correction] = {}
    for correction in corrections.rows:
        where, rows, label = corrections.where(correction), found[correction.path], LEFT_OUT
        if (cell := class_name(correction.label)).strip():
            if sets is None:
                label = _class_number(cell, classes, where)
            else:
                own = sorted({_class_number(n, classes, where) for n in _names(cell, classes)})
                if (label := set_numbers.setdefault(tuple(own), len(sets))) == len(sets):
                    sets.append(own)
            require(
                (catalog.final_labels[rows] != LEFT_OUT).all(),
                f"{where}: {correction.path} was left out of this pack. Pack its source again.",
            )
        earlier = settled.setdefault(rows[0], correction)
        require(
            earlier is correction or labels[rows[0]] == label,
            f"{where}: {correction.path} has another correction on line {earlier.line}. Keep one.",
        )
        labels[rows] = label
    return dataclasses.replace(catalog, corrected=labels, label_sets=sets)


def _names(cell: str, classes: dict[str, int]) -> Iterator[str]:
    """The labels in a cell. A label may itself hold the separator."""
    parts = cell.split(SEPARATOR)
    while parts:
        ends = range(len(parts), 1, -1)
        end = next((end for end in ends if SEPARATOR.join(parts[:end]) in classes), 1)
        name, parts = SEPARATOR.join(parts[:end]), parts[end:]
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
    """One of the catalog's labels, as a correction gives it."""
    return "" if label == LEFT_OUT else SEPARATOR.join(catalog.class_names(label)) or SEPARATOR


def corrections_in(catalog: Catalog) -> list[Correction]:
    """What would make `catalog.corrected` again, wherever the dataset lies."""
    if not len(catalog.corrected):
        return []
    cells = {
        os.fsdecode(catalog.name(row)): label_cell(catalog, catalog.corrected.item(row))
        for row in np.flatnonzero(catalog.corrected != catalog.labels).tolist()
    }
    return [Correction(*item) for item in cells.items()]
